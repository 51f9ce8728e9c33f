"""What the three chat dialects have in common in a request: tools, formats and the template's variables."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import Field

from forerun.chat.conversation import Tool
from forerun.media.attachments import NOT_YET
from forerun.server.errors import ApiError
from forerun.server.fields import Body, Generation

_RESERVED = "messages", "tools", "add_generation_prompt", "self"


class Function(Body):
    name: Annotated[str, Field(min_length=1, max_length=256)]
    description: str = ""
    parameters: dict[str, Any] = Field(default_factory=dict)

    def tool(self) -> Tool:
        return Tool(self.name, self.description, self.parameters)


class NamedSchema(Body):
    schema_: dict[str, Any] | None = Field(default=None, alias="schema")


class Format(NamedSchema):
    """The schema stands beside the type or, in chat completions, one level down."""

    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: NamedSchema | None = None

    def to_schema(self, field: str) -> dict[str, Any] | None:
        schema = self.json_schema.schema_ if self.json_schema and self.schema_ is None else self.schema_
        if self.type == "json_schema" and schema is None:
            raise ApiError(400, f"{field} has the type json_schema, but no schema", field)
        return None if self.type == "text" else {"type": "object"} if schema is None else schema


class ChatFields(Generation):
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)

    def variables(self, effort: str | None = None, thinking: bool | None = None) -> dict[str, Any]:
        if reserved := [name for name in _RESERVED if name in self.chat_template_kwargs]:
            raise ApiError(400, f"chat_template_kwargs cannot set {reserved[0]}", "chat_template_kwargs")
        given = (
            {"enable_thinking": False}
            if effort == "none"
            else {"enable_thinking": thinking, "reasoning_effort": effort}
        )
        return {name: value for name, value in given.items() if value is not None} | self.chat_template_kwargs


def chosen_tool(tools: Sequence[Tool], name: str | None) -> Tool:
    for tool in tools:
        if tool.name == name:
            return tool
    raise ApiError(400, f"tool_choice names {name!r:.80}, which is not among the tools", "tool_choice")


def unsupported(field: str, kind: object) -> ApiError:
    """For a part of a message."""
    status = 501 if kind in NOT_YET else 400
    return ApiError(status, f"{field}.type is {kind!r:.40}, which this server does not take there", field)
