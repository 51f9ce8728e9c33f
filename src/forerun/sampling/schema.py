"""Prepares a JSON schema so that the model writes what its author expects."""

import json
import re
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

_BRANCHING = {"$ref", "anyOf", "oneOf"}
_OPENING = {"additionalProperties", "patternProperties", "minProperties"}
_TYPING = {"type", "const", "enum", "$ref"}
_STRING_FORMATS = re.compile(r"date|time|date-time|uuid[1-5]?")  # those that llama.cpp knows
_SAME_VALUE = ("allOf", "anyOf", "oneOf")
_MAPS = ("properties", "patternProperties", "$defs", "definitions")
_CHILDREN = ("items", "prefixItems", "additionalItems", "additionalProperties", *_SAME_VALUE)


def closed(text: str) -> str:
    """Narrows a schema as llama.cpp does.

    A part without a type gets the one that its keywords imply. Each object keeps to the properties that it lists,
    unless it allows more or the schema combines such lists.
    """
    parts = _all_parts(schema := json.loads(text))
    _infer_types(parts)
    if not any(
        "allOf" in part or (part.keys() & _BRANCHING and part.keys() & {"properties", "required"}) for part in parts
    ):
        for part in parts:
            _close(part)
    return json.dumps(schema)


def _infer_types(parts: list[dict[str, Any]]) -> None:
    """`parts` lists parents before their children."""
    # A branch such as {"minLength": 1} under the type ["string", "null"] refines that type, and must not replace it.
    settled = set[int]()
    for part in parts:
        if id(part) not in settled and not any(one.keys() & _TYPING for one in (part, *_branches(part, "allOf"))):
            kind = _implied_type(part)
            if not kind or any(branch.keys() & _TYPING for branch in _branches(part, "anyOf", "oneOf")):
                continue
            part["type"] = kind
        settled.update(map(id, _branches(part, *_SAME_VALUE)))


def _implied_type(part: dict[str, Any]) -> str | None:
    if part.keys() & {"properties", "required"} or part.get("additionalProperties", True) is not True:
        return "object"
    if part.keys() & {"items", "prefixItems"}:
        return "array"
    if part.keys() & {"pattern", "minLength", "maxLength"} or _STRING_FORMATS.fullmatch(str(part.get("format"))):
        return "string"
    return None


def _close(part: dict[str, Any]) -> None:
    listed, required = part.get("properties"), part.get("required", [])
    if not isinstance(listed, dict) or not isinstance(required, list) or part.keys() & _OPENING:
        return
    if listed and all(str(name) in listed for name in required):
        part["additionalProperties"] = False


def _branches(part: dict[str, Any], *keys: str) -> Iterator[dict[str, Any]]:
    for key in keys:
        if isinstance(branches := part.get(key), list):
            yield from (branch for branch in branches if isinstance(branch, dict))


def _all_parts(schema: object) -> list[dict[str, Any]]:
    """A reference may lead outside `$defs`, as OpenAPI's do."""
    parts, seen = list[dict[str, Any]](), set[int]()
    pending = [schema]
    while pending:
        for part in _parts(pending.pop(), seen):
            parts.append(part)
            if isinstance(reference := part.get("$ref"), str) and reference.startswith("#/"):
                pending.append(_target(schema, reference))
    return parts


def _target(schema: object, reference: str) -> object:
    for step in unquote(reference).split("/")[1:]:
        schema = schema.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(schema, dict) else None
    return schema if isinstance(schema, dict) else None


def _parts(schema: object, seen: set[int]) -> Iterator[dict[str, Any]]:
    if isinstance(schema, list):
        for item in schema:
            yield from _parts(item, seen)
    elif isinstance(schema, dict) and id(schema) not in seen:
        seen.add(id(schema))
        yield schema
        for key, value in schema.items():
            if key in _MAPS and isinstance(value, dict):
                yield from _parts(list(value.values()), seen)
            elif key in _CHILDREN:
                yield from _parts(value, seen)
