"""OpenAI's completions."""

import time
from collections.abc import AsyncIterator

from fastapi import APIRouter
from fastapi.responses import JSONResponse, Response

from forerun.engine.generation import Scoring
from forerun.graph.prompt import Prompt
from forerun.sampling.scores import Score
from forerun.server import prompts
from forerun.server.chats import Format
from forerun.server.errors import ApiError
from forerun.server.fields import Alternatives, Body, Generation
from forerun.server.infill import infill_prompt
from forerun.server.reply import new_id
from forerun.server.run import Json, Run, timings
from forerun.server.service import Caller
from forerun.server.streams import event_stream
from forerun.server.worker import Job
from forerun.text import TextStream, Tokenizer

router = APIRouter()


class StreamOptions(Body):
    include_usage: bool = False


class CompletionRequest(Generation):
    prompt: prompts.Prompts
    suffix: str = ""
    echo: bool = False
    logprobs: Alternatives | None = None
    response_format: Format = Format()
    stream_options: StreamOptions = StreamOptions()


class _Choice:
    """Spells one job's text and scores, each time those that are new."""

    def __init__(self, job: Job, tokenizer: Tokenizer, *, echo: bool, scored: bool) -> None:
        self._job, self._tokenizer, self._echo, self._scored = job, tokenizer, echo, scored
        self._offset, self._decoder = 0, TextStream(tokenizer)

    def take(self, text: str, scores: list[Score], *, last: bool) -> Json:
        job, entries = self._job, list[tuple[int, Score | None]]()
        if self._echo:  # nothing comes before the first token, so it has no score
            self._echo, text = False, self._tokenizer.decode(job.prompt.text()) + text
            entries += zip(job.prompt, [None, *job.request.prompt_scores], strict=False)
        entries += ((score.token, score) for score in scores)
        reason = job.request.result().finish_reason if last else None
        return {
            "index": job.index,
            "text": text,
            "logprobs": self._logprobs(entries) if self._scored else None,
            "finish_reason": reason,
        }

    def _logprobs(self, entries: list[tuple[int, Score | None]]) -> Json:
        offsets = []
        for token, _ in entries:
            offsets.append(self._offset)
            self._offset += len(self._decoder.push(token))
        return {
            "tokens": [self._spell(token) for token, _ in entries],
            "token_logprobs": [score and score.logprob for _, score in entries],
            "top_logprobs": [score and self._alternatives(score) for _, score in entries],
            "text_offset": offsets,
        }

    def _alternatives(self, score: Score) -> dict[str, float]:
        """The chosen token is always among them. Of two that are spelled alike, the likelier counts."""
        found: dict[str, float] = {}
        for token, logprob in *score.top, score[:2]:
            found.setdefault(self._spell(token), logprob)
        return found

    def _spell(self, token: int) -> str:
        piece = self._tokenizer.piece(token, special=True)
        try:
            return piece.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)


@router.post("/v1/completions")
async def completions(body: CompletionRequest, client: Caller) -> Response:
    scored = body.logprobs is not None or body.n_probs > 0
    scoring = Scoring(body.logprobs or body.n_probs, body.echo, body.post_sampling_probs) if scored else None
    if (schema := body.response_format.to_schema("response_format")) is not None:
        body.json_schema = schema
    read = prompts.reader(client.service, body.prompt)
    if body.suffix:
        if not isinstance(prefix := body.prompt, str) or body.echo:
            raise ApiError(400, "suffix needs one text as the prompt, and no echo", "suffix")
        read = lambda: [Prompt(infill_prompt(client.service, prefix, body.suffix))]  # noqa: E731
    run = await client.start(body, read, "prompt", scoring)
    choices = [_Choice(job, client.runtime.tokenizer, echo=body.echo, scored=scored) for job in run.jobs]
    head = {
        "id": new_id("cmpl-"),
        "object": "text_completion",
        "created": int(time.time()),
        "model": client.service.name,
    }
    if body.stream:
        return event_stream(_chunks(body, run, choices, head), ApiError.body, done=True)

    await run.wait()
    whole = [choices[job.index].take(job.request.result().text, job.request.scores, last=True) for job in run.jobs]
    return JSONResponse(head | {"choices": whole, "usage": usage(run), "timings": timings(run.jobs[0].request.timings)})


async def _chunks(body: CompletionRequest, run: Run, choices: list[_Choice], head: Json) -> AsyncIterator[Json]:
    async for job, text, _, scores, drafted, last in run.updates():
        extras = (
            {"timings": timings(job.request.timings)} if last else {"drafted": drafted} if body.return_drafts else {}
        )
        yield head | {"choices": [choices[job.index].take(text, scores, last=last)]} | extras
    if body.stream_options.include_usage:
        yield head | {"choices": [], "usage": usage(run)}


def usage(run: Run) -> Json:
    prompt, cached, new = run.usage()
    totals = {"prompt_tokens": prompt, "completion_tokens": new, "total_tokens": prompt + new}
    return totals | {"prompt_tokens_details": {"cached_tokens": cached}}
