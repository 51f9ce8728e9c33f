"""Anthropic's messages."""

import json
from collections.abc import AsyncIterator, Iterator
from typing import Annotated, Any, Literal

from fastapi import APIRouter
from fastapi.responses import JSONResponse, Response
from pydantic import Field
from pydantic_core import from_json

from forerun.chat.conversation import Chat, Tool
from forerun.server.chats import ChatFields, Format, chosen_tool, unsupported
from forerun.server.fields import Body
from forerun.server.reply import Part, Reply, new_id
from forerun.server.run import Json, Run, timings
from forerun.server.service import Caller
from forerun.server.streams import event_stream

router = APIRouter()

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
    name: Annotated[str, Field(min_length=1, max_length=256)]
    type: str = "custom"  # the others are Anthropic's own, which it runs itself or has trained its models on
    description: str = ""
    input_schema: dict[str, Any] = Field(default_factory=dict)


class ToolChoice(Body):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool = False


class Thinking(Body):
    type: str


class OutputConfig(Body):
    format: Format | None = None
    effort: str | None = None


class MessagesRequest(ChatFields):
    messages: Annotated[list[Message], Field(min_length=1)]
    n: Literal[1] = 1
    system: str | list[TextBlock] = ""
    tools: list[ToolDefinition] = Field(default_factory=list)
    tool_choice: ToolChoice = ToolChoice()
    thinking: Thinking | None = None
    output_config: OutputConfig = OutputConfig()
    output_format: Format = Format()

    def chat(self) -> Chat:
        messages = [{"role": "system", "content": _parts(self.system, "system")}] if self.system else []
        for index, message in enumerate(self.messages):
            messages += _messages(message, f"messages[{index}].content")
        tools = [Tool(tool.name, tool.description, tool.input_schema) for tool in self.tools if tool.type == "custom"]
        kind = self.tool_choice.type
        return Chat(
            messages,
            tools,
            chosen_tool(tools, self.tool_choice.name) if kind == "tool" else "required" if kind == "any" else kind,
            not self.tool_choice.disable_parallel_tool_use,
            (self.output_config.format or self.output_format).to_schema("output_config.format"),
            variables=self.variables(
                self.output_config.effort, self.thinking.type != "disabled" if self.thinking else None
            ),
        )


@router.post("/v1/messages")
async def messages(body: MessagesRequest, client: Caller) -> Response:
    run, exchange = await client.chat(body, body.chat())
    reply = Reply(exchange.parser())
    head = {"id": new_id("msg_"), "type": "message", "role": "assistant", "model": client.service.name}
    if body.stream:
        return event_stream(_events(run, reply, head), lambda error: error.body(client.path), named=True)
    async for update in run.updates():
        reply.take(update)
    content = [_block(part, part.text) for part in reply.parts]
    totals = {"usage": _usage(run), "timings": timings(run.jobs[0].request.timings)}
    return JSONResponse(head | {"content": content} | _ending(run, reply) | totals)


@router.post("/v1/messages/count_tokens")
async def count_tokens(body: MessagesRequest, client: Caller) -> Response:
    return JSONResponse({"input_tokens": len((await client.exchange(body.chat())).prompt)})


async def _events(run: Run, reply: Reply, head: Json) -> AsyncIterator[Json]:
    started = False
    async for update in run.updates():
        if not started:  # only now is it known how much of the prompt was cached
            started, usage = True, _usage(run) | {"output_tokens": 0}
            empty: Json = {"content": [], "stop_reason": None, "stop_sequence": None, "usage": usage}
            yield {"type": "message_start", "message": head | empty}
        for what, part, text in reply.take(update):
            if what == "open":
                yield {"type": "content_block_start", "index": part.index, "content_block": _block(part, "")}
            elif what == "text":
                kind, key = _DELTAS[part.kind]
                yield {"type": "content_block_delta", "index": part.index, "delta": {"type": kind, key: text}}
            else:
                yield {"type": "content_block_stop", "index": part.index}
    totals = {"usage": _usage(run), "timings": timings(run.jobs[0].request.timings)}
    yield {"type": "message_delta", "delta": _ending(run, reply)} | totals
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
                function = {"name": block.name, "arguments": json.dumps(block.input, ensure_ascii=False)}
                calls.append({"id": block.id, "type": "function", "function": function})
            case "tool_result":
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


def _ending(run: Run, reply: Reply) -> Json:
    request = run.jobs[0].request
    if request.result().finish_reason == "length":
        return {"stop_reason": "max_tokens", "stop_sequence": None}
    reason = "stop_sequence" if request.stopping_word else "tool_use" if reply.calls else "end_turn"
    return {"stop_reason": reason, "stop_sequence": request.stopping_word}


def _usage(run: Run) -> Json:
    prompt, cached, new = run.usage()
    return {"input_tokens": prompt - cached, "cache_read_input_tokens": cached, "output_tokens": new}
