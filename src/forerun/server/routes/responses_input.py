"""A request to OpenAI's responses, and the chat that it stands for."""

from typing import Annotated, Any, Literal

from pydantic import Field

from forerun.chat.conversation import Chat, Tool
from forerun.server.chats import ChatFields, Format, chosen_tool, unsupported
from forerun.server.errors import ApiError
from forerun.server.fields import Alternatives, Body
from forerun.server.run import Json

_TEXTS = "input_text", "output_text", "text", "reasoning_text", "summary_text", "refusal"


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
    format: Format = Format()


class Reasoning(Body):
    effort: str | None = None


class ResponsesRequest(ChatFields):
    input: str | Annotated[list[Item], Field(min_length=1)]
    n: Literal[1] = 1
    instructions: str | None = None
    tools: list[ResponseTool] = Field(default_factory=list)
    tool_choice: Literal["auto", "none", "required"] | ResponseTool = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions = TextOptions()
    reasoning: Reasoning = Reasoning()
    include: list[str] = Field(default_factory=list)
    top_logprobs: Alternatives = 0
    metadata: dict[str, str] = Field(default_factory=dict)
    previous_response_id: str | None = None
    conversation: Any = None

    def chat(self) -> Chat:
        for field in "previous_response_id", "conversation":
            if getattr(self, field):
                raise ApiError(
                    400, f"{field} is not supported, since no response is stored: send the whole input", field
                )
        messages: list[Json] = [{"role": "system", "content": self.instructions}] if self.instructions else []
        for index, item in enumerate([Item(content=self.input)] if isinstance(self.input, str) else self.input):
            _add(messages, item, f"input[{index}]")
        tools = [Tool(tool.name, tool.description, tool.parameters) for tool in self.tools if tool.type == "function"]
        if not all(tool.name for tool in tools):
            raise ApiError(400, "tools has a function without a name", "tools")
        choice = self.tool_choice
        return Chat(
            messages,
            tools,
            chosen_tool(tools, choice.name) if isinstance(choice, ResponseTool) else choice,
            self.parallel_tool_calls,
            self.text.format.to_schema("text.format"),
            variables=self.variables(self.reasoning.effort),
            prefill=False,
        )


def _add(messages: list[Json], item: Item, field: str) -> None:
    """The items of one turn of the assistant's become one message."""

    def assistants() -> Json:
        if not messages or messages[-1]["role"] != "assistant":
            messages.append({"role": "assistant", "content": ""})
        return messages[-1]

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
    return part.text or part.refusal
