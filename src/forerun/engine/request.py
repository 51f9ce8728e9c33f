"""One generation: what was asked for, what has come of it so far, and when it ends."""

import time
from collections import deque
from collections.abc import Callable
from collections.abc import Sequence as Items
from dataclasses import dataclass
from typing import Literal, NamedTuple

from forerun.engine.lane import Lane
from forerun.sampling import Sampler
from forerun.text import TextStream, Tokenizer
from forerun.text.stops import StopMatcher


@dataclass
class Timings:
    cache_n: int = 0  # prompt tokens that were reused
    prompt_n: int = 0  # prompt tokens that were evaluated
    prompt_ms: float = 0.0  # until the first token
    predicted_n: int = 0
    predicted_ms: float = 0.0  # from the first token to the last
    draft_n: int = 0
    draft_n_accepted: int = 0


@dataclass(frozen=True)
class Completion:
    text: str
    tokens: list[int]  # with the token that ended the text, if one did
    finish_reason: Literal["stop", "length"]
    timings: Timings


class Piece(NamedTuple):
    text: str
    drafted: bool


class Request:
    def __init__(
        self,
        lanes: list[Lane],
        budget: int,
        sampler: Sampler,
        tokenizer: Tokenizer,
        *,
        stop: Items[str] = (),
        until: Callable[[int], bool] | None = None,
        special: bool = False,
        lends_lanes: bool = False,
    ) -> None:
        """`until` sees each new token, and may end the request. With `lends_lanes`, edited cells outlive it."""
        self.lanes, self.budget, self.lends_lanes = lanes, budget, lends_lanes
        self.tokens = lanes[0].tokens  # the prompt, then the output too, less what shifts have dropped
        self.output: list[int] = []
        self.sampler, self.timings = sampler, Timings()
        self.pieces: deque[Piece] = deque()  # for the caller to take, from any thread
        self.outcome: Completion | Exception | None = None
        self.cancelled = False
        self._end_tokens, self._until = tokenizer.end_of_generation, until
        self._decoder, self._stops = TextStream(tokenizer, special), StopMatcher(stop)
        self._text: list[str] = []
        self._started = self._first_token = 0.0
        if budget <= 0:
            self._finish("length")

    @property
    def is_decoding(self) -> bool:
        return all(lane.backlog == 1 for lane in self.lanes)

    def start(self) -> None:
        """Called whenever the request is admitted. Only the first time counts."""
        if not self._started:
            self._started = time.perf_counter()
            self.timings.cache_n, self.timings.prompt_n = len(self.lanes[0].sequence), self.lanes[0].backlog

    def emit(self, token: int, *, drafted: bool) -> None:
        now, timings = time.perf_counter(), self.timings
        self._first_token = self._first_token or now
        timings.prompt_ms = 1e3 * (self._first_token - self._started)
        timings.predicted_ms = 1e3 * (now - self._first_token)
        timings.predicted_n += 1
        timings.draft_n_accepted += drafted
        self.budget -= 1
        self.output.append(token)
        for lane in self.lanes:
            lane.tokens.append(token)
        self._write(self._stops.push(self._decoder.push(token)), drafted)
        if (self._until and self._until(token)) or token in self._end_tokens or self._stops.stopped is not None:
            self._finish("stop")
        elif not self.budget:
            self._finish("length")

    def result(self) -> Completion:
        if isinstance(self.outcome, Completion):
            return self.outcome
        raise self.outcome or RuntimeError("the request has not finished")

    def _finish(self, reason: Literal["stop", "length"]) -> None:
        self._write(self._stops.push(self._decoder.flush()) + self._stops.flush(), False)
        self.outcome = Completion("".join(self._text), self.output, reason, self.timings)

    def _write(self, text: str, drafted: bool) -> None:
        if text:
            self._text.append(text)
            self.pieces.append(Piece(text, drafted))
