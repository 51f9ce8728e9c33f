"""OpenAI's chat completions."""

import time
from collections.abc import AsyncIterator
from typing import Annotated, Any, Literal

from fastapi import APIRouter
from fastapi.responses import JSONResponse, Response
from pydantic import Field

from forerun.chat.conversation import Chat
from forerun.engine.generation import Scoring
from forerun.server.chats import ChatFields, Format, Function, chosen_tool
from forerun.server.errors import ApiError
from forerun.server.fields import Alternatives, Body
from forerun.server.reply import Change, Part, Reply, new_id
from forerun.server.routes.completions import StreamOptions, usage
from forerun.server.run import Json, Run, timings
from forerun.server.service import Caller
from forerun.server.streams import event_stream
from forerun.server.worker import Job

router = APIRouter()


class ToolEntry(Body):
    type: Literal["function"] = "function"
    function: Function


class ChatRequest(ChatFields):
    messages: Annotated[list[dict[str, Any]], Field(min_length=1)]
    tools: list[ToolEntry] = Field(default_factory=list)
    tool_choice: Literal["auto", "none", "required", "any"] | ToolEntry = "auto"
    parallel_tool_calls: bool = True
    response_format: Format = Format()
    logprobs: bool = False
    top_logprobs: Alternatives = 0
    stream_options: StreamOptions = StreamOptions()
    reasoning_effort: str | None = None
    reasoning_format: str = "auto"
    add_generation_prompt: bool = True

    def chat(self) -> Chat:
        tools, choice = [entry.function.tool() for entry in self.tools], self.tool_choice
        return Chat(
            self.messages,
            tools,
            chosen_tool(tools, choice.function.name)
            if isinstance(choice, ToolEntry)
            else "required"
            if choice == "any"
            else choice,
            self.parallel_tool_calls,
            self.response_format.to_schema("response_format"),
            variables=self.variables(self.reasoning_effort),
            add_generation_prompt=self.add_generation_prompt,
            reasoning_apart=self.reasoning_format != "none",
        )


@router.post("/v1/chat/completions")
@router.post("/chat/completions")
async def chat_completions(body: ChatRequest, client: Caller) -> Response:
    top = body.top_logprobs or body.n_probs
    scoring = Scoring(top, filtered=body.post_sampling_probs) if body.logprobs or top else None
    run, exchange = await client.chat(body, body.chat(), scoring)
    replies = [Reply(exchange.parser()) for _ in run.jobs]
    head = {"id": new_id("chatcmpl-"), "created": int(time.time()), "model": client.service.name}
    if body.stream:
        chunks = _chunks(body, run, replies, head | {"object": "chat.completion.chunk"}, bool(scoring))
        return event_stream(chunks, ApiError.body, done=True)

    async for update in run.updates():
        replies[update.job.index].take(update)
    choices = [
        {
            "index": job.index,
            "message": _message(reply),
            "logprobs": {"content": run.logprobs(job.request.scores)} if scoring else None,
            "finish_reason": _finish_reason(job, reply),
        }
        for job, reply in zip(run.jobs, replies, strict=True)
    ]
    totals = {"usage": usage(run), "timings": timings(run.jobs[0].request.timings)}
    return JSONResponse(head | {"object": "chat.completion", "choices": choices} | totals)


@router.post("/apply-template")
async def apply_template(body: ChatRequest, client: Caller) -> Response:
    return JSONResponse({"prompt": (await client.exchange(body.chat())).text()})


async def _chunks(body: ChatRequest, run: Run, replies: list[Reply], head: Json, scored: bool) -> AsyncIterator[Json]:
    def chunk(job: Job, delta: Json, **others: Any) -> Json:
        return head | {
            "choices": [{"index": job.index, "delta": delta, "logprobs": None, "finish_reason": None} | others]
        }

    for job in run.jobs:
        yield chunk(job, {"role": "assistant", "content": ""})
    async for update in run.updates():
        job, reply = update.job, replies[update.job.index]
        deltas = [delta for change in reply.take(update) if (delta := _delta(change, reply))]
        scores = {"logprobs": {"content": run.logprobs(update.scores)}} if scored and update.scores else {}
        for at, delta in enumerate(deltas or [{}] * bool(scores)):
            yield chunk(job, delta, **({} if at else scores)) | (
                {"drafted": update.drafted} if body.return_drafts else {}
            )
        if update.last:
            yield chunk(job, {}, finish_reason=_finish_reason(job, reply)) | {"timings": timings(job.request.timings)}
    if body.stream_options.include_usage:
        yield head | {"choices": [], "usage": usage(run), "timings": timings(run.jobs[0].request.timings)}


def _delta(change: Change, reply: Reply) -> Json | None:
    what, part, text = change
    if part.kind != "call":
        return {"content" if part.kind == "content" else "reasoning_content": text} if what == "text" else None
    call = _call(part, "") if what == "open" else {"function": {"arguments": text}}
    return None if what == "close" else {"tool_calls": [{"index": reply.calls.index(part), **call}]}


def _call(part: Part, arguments: str) -> Json:
    return {"id": f"call_{part.id}", "type": "function", "function": {"name": part.name, "arguments": arguments}}


def _message(reply: Reply) -> Json:
    content, calls = reply.text("content"), [_call(part, part.text) for part in reply.calls]
    optional = {"reasoning_content": reply.text("reasoning"), "tool_calls": calls}
    message = {"role": "assistant", "content": None if calls and not content else content}
    return message | {key: value for key, value in optional.items() if value}


def _finish_reason(job: Job, reply: Reply) -> str:
    reason = job.request.result().finish_reason
    return "tool_calls" if reply.calls and reason == "stop" else reason
