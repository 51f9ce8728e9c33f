"""OpenAI's responses."""

import time
from collections.abc import AsyncIterator, Iterator
from itertools import count

from fastapi import APIRouter
from fastapi.responses import JSONResponse, Response

from forerun.engine.generation import Scoring
from forerun.server.errors import ApiError
from forerun.server.reply import Change, Part, Reply, new_id
from forerun.server.routes.responses_input import ResponsesRequest
from forerun.server.run import Json, Run, timings
from forerun.server.service import Caller
from forerun.server.streams import event_stream

router = APIRouter()

# For each kind of part: the prefix of its id, and the name of its text's events.
_SPELLINGS = {
    "reasoning": ("rs_", "reasoning_text"),
    "content": ("msg_", "output_text"),
    "call": ("fc_", "function_call_arguments"),
}


@router.post("/v1/responses")
@router.post("/responses")
async def responses(body: ResponsesRequest, client: Caller) -> Response:
    scored = body.top_logprobs or "message.output_text.logprobs" in body.include
    run, exchange = await client.chat(body, body.chat(), Scoring(body.top_logprobs) if scored else None)
    echoed = body.model_dump(include={"instructions", "tools", "tool_choice", "parallel_tool_calls", "metadata"})
    settings = {
        "temperature": run.sampling.temperature,
        "top_p": run.sampling.top_p,
        "max_output_tokens": body.max_tokens,
    }
    head = {"id": new_id("resp_"), "object": "response", "created_at": int(time.time()), "model": client.service.name}
    writer = _Writer(run, Reply(exchange.parser()), head | echoed | settings)
    if body.stream:
        return event_stream(writer.events(), writer.failure, named=True)
    async for _ in writer.events():
        pass
    return JSONResponse(writer.finished())


class _Writer:
    def __init__(self, run: Run, reply: Reply, head: Json) -> None:
        self._run, self._reply, self._numbers = run, reply, count()
        self._head: Json = head | {"status": "in_progress", "output": [], "error": None, "incomplete_details": None}
        self._logprobs: dict[Part, list[Json]] = {}

    async def events(self) -> AsyncIterator[Json]:
        for name in "created", "in_progress":
            yield self._event(name, response=self._head)
        held: list[Json] = []  # of tokens whose text the parser has not yet given out
        async for update in self._run.updates():
            held += self._run.logprobs(update.scores)
            for change in self._reply.take(update):
                logprobs, held = (held, []) if change.what == "text" else ([], held)
                for event in self._events_of(change, logprobs):
                    yield event
        response = self.finished()
        yield self._event(response["status"], response=response)

    def failure(self, error: ApiError) -> Json:
        cause = {"code": "invalid_prompt" if error.status == 400 else "server_error", "message": error.message}
        return self._event("failed", response=self._head | {"status": "failed", "error": cause})

    def finished(self) -> Json:
        request, (prompt, cached, new) = self._run.jobs[0].request, self._run.usage()
        cut = request.result().finish_reason == "length"
        usage = {"input_tokens": prompt, "output_tokens": new, "total_tokens": prompt + new}
        details = {
            "input_tokens_details": {"cached_tokens": cached, "cache_write_tokens": 0},
            "output_tokens_details": {"reasoning_tokens": self._reply.reasoning_tokens},
        }
        return self._head | {
            "status": "incomplete" if cut else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if cut else None,
            "output": [self._item(part, done=True) for part in self._reply.parts],
            "usage": usage | details,
            "timings": timings(request.timings),
        }

    def _event(self, name: str, /, **fields: object) -> Json:
        return {"type": f"response.{name}", "sequence_number": next(self._numbers), **fields}

    def _events_of(self, change: Change, logprobs: list[Json]) -> Iterator[Json]:
        (what, part, text), (prefix, name) = change, _SPELLINGS[change.part.kind]
        call, scores = part.kind == "call", self._logprobs.setdefault(part, [])
        where: Json = {"item_id": prefix + part.id, "output_index": part.index} | ({} if call else {"content_index": 0})
        if what == "open":
            yield self._event("output_item.added", output_index=part.index, item=self._item(part, done=False))
            if not call:
                yield self._event("content_part.added", **where, part=self._content(part, "", []))
        elif what == "text":
            scores += logprobs
            yield self._event(
                f"{name}.delta", **where, delta=text, **({"logprobs": logprobs} if part.kind == "content" else {})
            )
        else:
            whole = {"name": part.name, "arguments": part.text} if call else {"text": part.text, "logprobs": scores}
            yield self._event(f"{name}.done", **where, **whole)
            if not call:
                yield self._event("content_part.done", **where, part=self._content(part, part.text, scores))
            yield self._event("output_item.done", output_index=part.index, item=self._item(part, done=True))

    def _item(self, part: Part, *, done: bool) -> Json:
        outcome = self._run.jobs[0].request
        cut = done and part is self._reply.parts[-1] and outcome.outcome and outcome.result().finish_reason == "length"
        item = {
            "id": _SPELLINGS[part.kind][0] + part.id,
            "status": "incomplete" if cut else "completed" if done else "in_progress",
        }
        if part.kind == "call":
            return item | {
                "type": "function_call",
                "call_id": f"call_{part.id}",
                "name": part.name,
                "arguments": part.text * done,
            }
        own: Json = (
            {"type": "message", "role": "assistant"} if part.kind == "content" else {"type": "reasoning", "summary": []}
        )
        return item | own | {"content": [self._content(part, part.text, self._logprobs[part])] * done}

    @staticmethod
    def _content(part: Part, text: str, logprobs: list[Json]) -> Json:
        extras = {"annotations": [], "logprobs": logprobs} if part.kind == "content" else {}
        return {"type": _SPELLINGS[part.kind][1], "text": text, **extras}
