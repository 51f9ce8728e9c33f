"""Prepares a JSON schema so that the model writes what its author expects."""

import json
from collections.abc import Iterator
from typing import Any

_BRANCHING = {"$ref", "anyOf", "oneOf"}
_OPENING = {"additionalProperties", "patternProperties", "minProperties"}


def closed(text: str) -> str:
    """Keeps each object to the properties that it lists, unless it allows more or the schema combines such lists."""
    parts = list(_parts(schema := json.loads(text)))
    if any(
        "allOf" in part or (part.keys() & _BRANCHING and part.keys() & {"properties", "required"}) for part in parts
    ):
        return text
    for part in parts:
        listed, required = part.get("properties"), part.get("required", [])
        if not isinstance(listed, dict) or not isinstance(required, list) or part.keys() & _OPENING:
            continue
        if listed and all(str(name) in listed for name in required):
            part["additionalProperties"] = False
    return json.dumps(schema)


def _parts(schema: object) -> Iterator[dict[str, Any]]:
    if isinstance(schema, list):
        for item in schema:
            yield from _parts(item)
    elif isinstance(schema, dict):
        yield schema
        for key, value in schema.items():
            if key in ("properties", "patternProperties", "$defs", "definitions") and isinstance(value, dict):
                yield from _parts(list(value.values()))
            elif key in ("items", "prefixItems", "additionalProperties", "anyOf", "oneOf"):
                yield from _parts(value)
