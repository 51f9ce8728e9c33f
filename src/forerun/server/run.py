"""One HTTP request's generations, as they come, and what every dialect reports about them."""

import asyncio
from collections.abc import AsyncIterator, Iterable
from contextlib import suppress
from dataclasses import asdict
from typing import Any, NamedTuple

from forerun.engine.generation import GenerationOptions
from forerun.engine.request import Timings
from forerun.sampling import SamplingOptions
from forerun.sampling.scores import Score
from forerun.server.metrics import rate
from forerun.server.worker import Job, Report
from forerun.text import Tokenizer

Json = dict[str, Any]


class Update(NamedTuple):
    """Whole characters, and the tokens that have come since the job's last update."""

    job: Job
    text: str
    tokens: list[int]
    scores: list[Score]
    drafted: bool = False
    last: bool = False  # it has no text, and the job's request has its outcome


class Run:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self.jobs: list[Job] = []
        self.sampling, self.options = SamplingOptions(), GenerationOptions()
        self._tokenizer = tokenizer
        self._loop, self._reports = asyncio.get_running_loop(), asyncio.Queue[Report]()

    def report(self, report: Report) -> None:
        with suppress(RuntimeError):  # the server has stopped
            self._loop.call_soon_threadsafe(self._reports.put_nowait, report)

    async def updates(self) -> AsyncIterator[Update]:
        """Raises the error of any job that fails."""
        heard = dict.fromkeys(self.jobs, 0)

        def update(job: Job, text: str, end: int, **flags: bool) -> Update:
            new, heard[job] = slice(heard[job], end), end
            return Update(job, text, job.request.output[new], job.request.scores[new], **flags)

        while heard:
            job, pieces, last = await self._reports.get()
            for piece in pieces:
                yield update(job, piece.text, piece.end, drafted=piece.drafted)
            if last:
                yield update(job, "", len(job.request.result().tokens), last=True)
                del heard[job]

    async def wait(self) -> None:
        async for _ in self.updates():
            pass

    def usage(self) -> tuple[int, int, int]:
        """The prompts' tokens, those that were reused, and the new ones. A prompt counts once for its choices."""
        firsts = {id(job.prompt): job for job in reversed(self.jobs)}.values()
        prompt, cached = sum(len(job.prompt) for job in firsts), sum(job.request.timings.cache_n for job in firsts)
        return prompt, cached, sum(len(job.request.output) for job in self.jobs)

    def spelling(self, token: int) -> Json:
        """A token's text, and its true bytes, which may be part of a character."""
        piece = self._tokenizer.piece(token, special=True)
        return {"id": token, "token": piece.decode(errors="replace"), "bytes": list(piece)}

    def logprobs(self, scores: Iterable[Score]) -> list[Json]:
        return [
            self.spelling(token)
            | {"logprob": logprob, "top_logprobs": [self.spelling(other) | {"logprob": value} for other, value in top]}
            for token, logprob, top in scores
        ]


def timings(counted: Timings) -> Json:
    result = asdict(counted)
    for phase in "prompt", "predicted":
        count, milliseconds = result[f"{phase}_n"], result[f"{phase}_ms"]
        # The first token comes with the prompt, so the time from it to the last is that of the others.
        timed = max(count - 1, 0) if phase == "predicted" else count
        result |= {
            f"{phase}_per_token_ms": milliseconds / timed if timed else 0.0,
            f"{phase}_per_second": rate(timed, milliseconds),
        }
    return result
