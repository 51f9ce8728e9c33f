"""A request to OpenAI's responses, and the chat that it stands for."""

from typing import Annotated, Any, Literal

from pydantic import Field

from forerun.api.options import Messages
from forerun.dialects.chat_fields import ChatBody, checked_format, unsupported
from forerun.dialects.errors import ApiError
from forerun.dialects.fields import Body, Json

_TEXTS = "input_text", "output_text", "text", "reasoning_text", "summary_text", "refusal"
_REQUIRED = {
    "message": ("content",),
    "function_call": ("call_id", "name", "arguments"),
    "function_call_output": ("call_id", "output"),
}


class ContentPart(Body):
    type: str = "input_text"
    text: str = ""
    refusal: str = ""
    image_url: Any = None


class Item(Body):
    type: str = "message"
    role: str = "user"
    content: str | list[ContentPart] = ""
    summary: list[ContentPart] = Field(default_factory=list)
    call_id: str = ""
    name: str = ""
    arguments: str = "{}"
    output: str | list[ContentPart] = ""


class ResponseTool(Body):
    type: str = "function"  # the others are run by OpenAI itself
    name: Annotated[str, Field(max_length=256)] = ""
    description: str = ""
    parameters: dict[str, Any] = Field(default_factory=dict)


class TextOptions(Body):
    format: Json | None = None


class Reasoning(Body):
    effort: str | None = None


class ResponsesBody(ChatBody):
    input: str | Annotated[list[Item], Field(min_length=1)]
    n: Literal[1] = 1
    instructions: str | None = None
    tools: list[ResponseTool] = Field(default_factory=list)
    tool_choice: Literal["auto", "none", "required"] | ResponseTool = "auto"
    text: TextOptions = TextOptions()
    reasoning: Reasoning = Reasoning()
    include: list[str] = Field(default_factory=list)
    metadata: dict[str, str] = Field(default_factory=dict)
    previous_response_id: str | None = None
    stored_conversation: Any = Field(None, alias="conversation")
    prompt: Any = None

    def conversation(self) -> Messages:
        stored = {"previous_response_id": self.previous_response_id, "conversation": self.stored_conversation}
        for field, value in (stored | {"prompt": self.prompt}).items():
            if value:
                raise ApiError(400, f"{field} is not supported, since nothing is stored: send the whole input", field)
        messages: list[Json] = [{"role": "system", "content": self.instructions}] if self.instructions else []
        for index, item in enumerate([Item(content=self.input)] if isinstance(self.input, str) else self.input):
            _add(messages, item, f"input[{index}]")
        return messages

    def own_options(self) -> Json:
        tools = [tool.model_dump() for tool in self.tools if tool.type == "function"]
        if not all(tool["name"] for tool in tools):
            raise ApiError(400, "tools has a function without a name", "tools")
        choice = self.tool_choice if "tool_choice" in self.model_fields_set else None
        return {
            "tools": tools or None,
            "tool_choice": {"name": choice.name} if isinstance(choice, ResponseTool) else choice,
            "response_format": checked_format(self.text.format, "text.format"),
            "reasoning_effort": self.reasoning.effort,
            "logprobs": "message.output_text.logprobs" in self.include or None,
        }


def _add(messages: list[Json], item: Item, field: str) -> None:
    """The items of one turn of the assistant's become one message."""

    def assistants() -> Json:
        if not messages or messages[-1]["role"] != "assistant":
            messages.append({"role": "assistant", "content": ""})
        return messages[-1]

    item.require(field, *_REQUIRED.get(item.type, ()))
    match item.type:
        case "message" if item.role == "assistant":
            turn = assistants()
            turn["content"] += "\n\n" * bool(turn["content"]) + _text(item.content, f"{field}.content")
        case "message":
            messages.append({"role": item.role, "content": _parts(item.content, f"{field}.content")})
        case "reasoning":
            assistants()["reasoning_content"] = _text(item.content or item.summary, f"{field}.content")
        case "function_call":
            function = {"name": item.name, "arguments": item.arguments}
            assistants().setdefault("tool_calls", []).append(
                {"id": item.call_id, "type": "function", "function": function}
            )
        case "function_call_output":
            messages.append(
                {"role": "tool", "tool_call_id": item.call_id, "content": _parts(item.output, f"{field}.output")}
            )
        case other:
            raise unsupported(field, other)


def _parts(content: str | list[ContentPart], field: str) -> str | list[Json]:
    def part(given: ContentPart, field: str) -> Json:
        if given.type == "input_image":
            return {"type": "image", "image_url": given.image_url, "field": field}
        return {"type": "text", "text": _text_of(given, field)}

    return content if isinstance(content, str) else [part(one, f"{field}[{at}]") for at, one in enumerate(content)]


def _text(content: str | list[ContentPart], field: str) -> str:
    if isinstance(content, str):
        return content
    return "\n".join(_text_of(part, f"{field}[{index}]") for index, part in enumerate(content))


def _text_of(part: ContentPart, field: str) -> str:
    if part.type not in _TEXTS:
        raise unsupported(field, part.type)
    part.require(field, "refusal" if part.type == "refusal" else "text")
    return part.text or part.refusal
