"""OpenAI's responses."""

import time
from collections.abc import AsyncIterator, Iterator
from itertools import count

from forerun.api.choice import new_id
from forerun.api.generation import Generation
from forerun.dialects.errors import ApiError
from forerun.dialects.fields import Json
from forerun.dialects.parts import Change, Part, Reply
from forerun.dialects.responses_input import ResponsesBody
from forerun.dialects.service import Client, EventStream
from forerun.dialects.usage import first_timings, logprobs, token_counts

# For each kind of part: the prefix of its id, and the name of its text's events.
_SPELLINGS = {
    "reasoning": ("rs_", "reasoning_text"),
    "content": ("msg_", "output_text"),
    "call": ("fc_", "function_call_arguments"),
}


async def responses(body: ResponsesBody, client: Client) -> Json | EventStream:
    generation = await client.chat(body)
    options: Json = {**generation.options}
    echoed = body.model_dump(include={"instructions", "tools", "tool_choice", "metadata"})
    settings = {name: options[name] for name in ("temperature", "top_p", "parallel_tool_calls")}
    head = {"id": new_id("resp_"), "object": "response", "created_at": int(time.time()), "model": client.service.name}
    writer = _Writer(generation, head | echoed | settings | {"max_output_tokens": body.max_tokens})
    if body.stream:
        return EventStream(writer.events(), writer.failure, named=True)
    async for _ in writer.events():
        pass
    return writer.finished()


class _Writer:
    def __init__(self, generation: Generation, head: Json) -> None:
        self._generation, self._reply, self._numbers = generation, Reply(), count()
        self._head: Json = head | {"status": "in_progress", "output": [], "error": None, "incomplete_details": None}
        self._logprobs: dict[Part, list[Json]] = {}

    @property
    def _cut(self) -> bool:
        completion = self._generation.choices[0].completion
        return bool(completion and completion.finish_reason == "length")

    async def events(self) -> AsyncIterator[Json]:
        for name in "created", "in_progress":
            yield self._event(name, response=self._head)
        async for event in self._generation:
            for change in self._reply.take(event):
                for spelled in self._events_of(change, logprobs(event.logprobs)):
                    yield spelled
        response = self.finished()
        yield self._event(response["status"], response=response)

    def failure(self, error: ApiError) -> Json:
        cause = {"code": "invalid_prompt" if error.status == 400 else "server_error", "message": error.message}
        return self._event("failed", response=self._head | {"status": "failed", "error": cause})

    def finished(self) -> Json:
        (prompt, cached, new), cut = token_counts(self._generation), self._cut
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
            "timings": first_timings(self._generation),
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
        cut = done and part is self._reply.parts[-1] and self._cut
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
