"""Tools as programs give them: typed functions, pydantic classes, and definitions in OpenAI's or Anthropic's shape."""

import inspect
import json
from collections.abc import Mapping
from typing import Any

from forerun.chat.conversation import Tool
from forerun.errors import InputError
from forerun.options import expect

_LONGEST_NAME = 256


def tools_of(given: Any) -> list[Tool]:
    expect(given, isinstance(given, list | tuple), "a list")
    return [_tool(one, index) for index, one in enumerate(given)]


def parse_tools(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"it is not JSON: {error}") from None


def tool_choice_of(given: Any) -> str | Mapping[str, str]:
    """A mode, or an object with the name of one tool, which may itself be called `auto`."""
    match given:
        case "auto" | "none" | "required":
            return str(given)
        case "any":
            return "required"
        case str(name) | Tool(name=name) | {"function": {"name": str(name)}} | {"name": str(name)}:
            return {"name": name}
    return {"name": expect(given, callable(given) and hasattr(given, "__name__"), "a mode or a tool").__name__}


def _tool(given: Any, index: int) -> Tool:
    if isinstance(given, Tool):
        return given
    if callable(given) and hasattr(given, "__name__"):
        return _from_signature(given)
    fields = given.get("function", given) if isinstance(given, Mapping) else None
    if isinstance(fields, Mapping) and given.get("type", "function") in ("function", "custom"):
        name, description = fields.get("name"), fields.get("description") or ""
        schema = fields.get("parameters") or fields.get("input_schema") or {}
        named = isinstance(name, str) and 0 < len(name) <= _LONGEST_NAME
        if named and isinstance(description, str) and isinstance(schema, Mapping):
            return Tool(str(name), description, _plain(schema, str(name)))
    raise InputError(f"must be functions, or objects with a name and a schema, but number {index} is {given!r:.60}")


def _plain(schema: Mapping[str, Any], name: str) -> dict[str, Any]:
    try:
        json.dumps(plain := dict(schema))
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"has {name}, whose schema is not JSON: {error}") from None
    return plain


def _from_signature(function: Any) -> Tool:
    from pydantic import PydanticUndefinedAnnotation, PydanticUserError, TypeAdapter

    name = function.__name__
    try:
        adapter = TypeAdapter[Any](function)
        schema = adapter.json_schema()
    except (PydanticUserError, PydanticUndefinedAnnotation) as error:
        raise InputError(f"has {name}, whose parameters have no JSON schema: {error.message:.200}") from None
    if schema.get("type", "object") != "object":
        raise InputError(f"has {name}, whose parameters cannot all be passed by name")
    own = schema.pop("description", "") if isinstance(function, type) else inspect.getdoc(function)
    return Tool(name, own or "", schema, adapter.validate_json)
