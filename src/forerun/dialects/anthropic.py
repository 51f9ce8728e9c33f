"""Anthropic's messages."""

import json
from collections.abc import AsyncIterator, Iterator
from typing import Annotated, Any, Literal

from pydantic import Field
from pydantic_core import from_json

from forerun.api.choice import new_id
from forerun.api.events import Completion, Finished
from forerun.api.generation import Generation
from forerun.api.options import Messages
from forerun.dialects.chat_fields import ChatBody, ToolName, checked_format, unsupported
from forerun.dialects.errors import ApiError
from forerun.dialects.fields import Body, Json
from forerun.dialects.parts import Part, Reply
from forerun.dialects.service import Client, EventStream
from forerun.dialects.usage import first_timings, token_counts

_DELTAS = {
    "content": ("text_delta", "text"),
    "reasoning": ("thinking_delta", "thinking"),
    "call": ("input_json_delta", "partial_json"),
}


class TextBlock(Body):
    type: str = "text"
    text: str = ""
    source: Any = None  # of an image


class Block(TextBlock):
    thinking: str = ""
    id: str = ""
    name: str = ""
    input: Any = Field(default_factory=dict)
    tool_use_id: str = ""
    content: str | list[TextBlock] = ""


class Message(Body):
    role: Literal["user", "assistant", "system"]
    content: str | list[Block]


class ToolDefinition(Body):
    name: ToolName
    type: str = "custom"  # the others are Anthropic's own, which it runs itself or has trained its models on
    description: str = ""
    input_schema: dict[str, Any] = Field(default_factory=dict)


class ToolChoice(Body):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool = False


class Thinking(Body):
    type: str


class OutputConfig(Body):
    format: Json | None = None
    effort: str | None = None


class MessagesBody(ChatBody):
    messages: Annotated[list[Message], Field(min_length=1)]
    n: Literal[1] = 1
    system: str | list[TextBlock] = ""
    tools: list[ToolDefinition] = Field(default_factory=list)
    tool_choice: ToolChoice | None = None
    thinking: Thinking | None = None
    output_config: OutputConfig = OutputConfig()
    output_format: Json | None = None

    def conversation(self) -> Messages:
        messages = [{"role": "system", "content": _parts(self.system, "system")}] if self.system else []
        for index, message in enumerate(self.messages):
            messages += _messages(message, f"messages[{index}].content")
        return messages

    def own_options(self) -> Json:
        choice = self.tool_choice
        if choice and choice.type == "tool":
            choice.require("tool_choice", "name")
        for index, tool in enumerate(self.tools):
            tool.require(f"tools[{index}]", *["input_schema"] * (tool.type == "custom"))
        return {
            "tools": [tool.model_dump() for tool in self.tools if tool.type == "custom"] or None,
            "tool_choice": choice and ({"name": choice.name} if choice.type == "tool" else choice.type),
            "parallel_tool_calls": False if choice and choice.disable_parallel_tool_use else None,
            "response_format": checked_format(self.output_config.format or self.output_format, "output_config.format"),
            "reasoning_effort": self.output_config.effort,
            "enable_thinking": self.thinking and self.thinking.type != "disabled",
        }


async def messages(body: MessagesBody, client: Client) -> Json | EventStream:
    if body.max_tokens is None:
        raise ApiError(400, "max_tokens: Field required", "max_tokens")
    generation, reply = await client.chat(body), Reply()
    head = {"id": new_id("msg_"), "type": "message", "role": "assistant", "model": client.service.name}
    if body.stream:
        return EventStream(_events(generation, reply, head), ApiError.anthropic_body, named=True)
    async for event in generation:
        reply.take(event)
    assert isinstance(event, Finished)
    content = [_block(part, part.text) for part in reply.parts]
    return head | {"content": content} | _ending(event.completion) | _totals(generation)


async def count_tokens(body: MessagesBody, client: Client) -> Json:
    return {"input_tokens": len((await client.prepare_chat(body)).prompt)}


async def _events(generation: Generation, reply: Reply, head: Json) -> AsyncIterator[Json]:
    started = False
    async for event in generation:
        if not started:  # only now is it known how much of the prompt was cached
            started, usage = True, _usage(generation) | {"output_tokens": 0}
            empty: Json = {"content": [], "stop_reason": None, "stop_sequence": None, "usage": usage}
            yield {"type": "message_start", "message": head | empty}
        for what, part, text in reply.take(event):
            if what == "open":
                yield {"type": "content_block_start", "index": part.index, "content_block": _block(part, "")}
            elif what == "text":
                kind, key = _DELTAS[part.kind]
                yield {"type": "content_block_delta", "index": part.index, "delta": {"type": kind, key: text}}
            else:
                yield {"type": "content_block_stop", "index": part.index}
        if isinstance(event, Finished):
            yield {"type": "message_delta", "delta": _ending(event.completion)} | _totals(generation)
    yield {"type": "message_stop"}


def _messages(message: Message, field: str) -> Iterator[Json]:
    """In OpenAI's shape, where the result of each tool is a message of its own."""
    if isinstance(message.content, str):
        yield {"role": message.role, "content": message.content}
        return
    texts, thoughts, calls = [], [], []
    for index, block in enumerate(message.content):
        match block.type:
            case "text" | "image":
                texts.append(_part(block, f"{field}[{index}]"))
            case "thinking" | "redacted_thinking":
                thoughts.append(block.thinking)
            case "tool_use":
                block.require(f"{field}[{index}]", "id", "name", "input")
                function = {"name": block.name, "arguments": json.dumps(block.input, ensure_ascii=False)}
                calls.append({"id": block.id, "type": "function", "function": function})
            case "tool_result":
                block.require(f"{field}[{index}]", "tool_use_id")
                content = _parts(block.content, f"{field}[{index}].content")
                yield {"role": "tool", "tool_call_id": block.tool_use_id, "content": content}
            case other:
                raise unsupported(f"{field}[{index}]", other)
    if texts or thoughts or calls or not message.content:
        optional = {"reasoning_content": "\n".join(thoughts), "tool_calls": calls}
        yield {"role": message.role, "content": texts} | {key: value for key, value in optional.items() if value}


def _parts(content: str | list[TextBlock], field: str) -> str | list[Json]:
    return content if isinstance(content, str) else [_part(block, f"{field}[{at}]") for at, block in enumerate(content)]


def _part(block: TextBlock, field: str) -> Json:
    if block.type not in ("text", "image"):
        raise unsupported(field, block.type)
    block.require(field, "text" if block.type == "text" else "source")
    return {"type": block.type, "text": block.text, "source": block.source, "field": field}


def _block(part: Part, text: str) -> Json:
    if part.kind == "content":
        return {"type": "text", "text": text}
    if part.kind == "reasoning":
        return {"type": "thinking", "thinking": text, "signature": ""}
    try:
        arguments = from_json(text, allow_partial=True, allow_inf_nan=False)  # the limit may have cut them short
        json.dumps(arguments, allow_nan=False)
    except ValueError:
        arguments = {}
    return {"type": "tool_use", "id": f"toolu_{part.id}", "name": part.name, "input": arguments}


def _ending(completion: Completion) -> Json:
    reasons = {"length": "max_tokens", "tool_calls": "tool_use", "stop": "end_turn"}
    reason = "stop_sequence" if completion.stop_string else reasons[completion.finish_reason]
    return {"stop_reason": reason, "stop_sequence": completion.stop_string}


def _totals(generation: Generation) -> Json:
    return {"usage": _usage(generation), "timings": first_timings(generation)}


def _usage(generation: Generation) -> Json:
    prompt, cached, new = token_counts(generation)
    return {"input_tokens": prompt - cached, "cache_read_input_tokens": cached, "output_tokens": new}
