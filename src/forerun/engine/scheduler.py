"""Decides which requests run in a step, and with how many rows. It handles only integers."""

from collections import deque
from concurrent.futures import FIRST_COMPLETED, Future, wait

from forerun.engine.request import Request
from forerun.errors import CacheFullError, InputError
from forerun.graph.backend import PAGE_TOKENS, pages_for
from forerun.graph.ops import Floats
from forerun.runner import Runner

# A prompt shares a step with streams in pieces this small, so that they do not stall. Products are still near their
# best speed at this size.
PROMPT_ROWS_BESIDE_STREAMS = 96
_SCORED_PROMPT_ROWS = 96  # each has a row of logits, which may take a megabyte
_IDLE_SECONDS = 0.02  # how long a step waits for an encoder before it looks for new requests


class Scheduler:
    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self.waiting: deque[Request] = deque()  # any thread may append
        self.running: list[Request] = []  # oldest first

    def plan(self) -> dict[Request, list[int]]:
        """How many of its known tokens each lane of each request evaluates next. Their pages are reserved."""
        for request in self.running[:]:
            while request in self.running and not self.reserve(request, 0):
                self._set_aside(self.running[-1])
        rows = {request: [1] * len(request.lanes) for request in self.running if request.is_decoding}
        room = self._runner.step_rows - sum(map(sum, rows.values()))
        if rows:
            room = min(room, PROMPT_ROWS_BESIDE_STREAMS)
        prompts = deque(request for request in self.running if request not in rows)
        awaited: list[Future[Floats]] = []
        while room > 0 and (next_up := prompts.popleft() if prompts else self._admit()):
            if unfinished := self._encode_ahead(next_up):
                awaited += unfinished
            elif not next_up.outcome:
                rows[next_up] = _share_out(next_up, room)
                room -= sum(rows[next_up])
        if not rows:
            wait(awaited, _IDLE_SECONDS, FIRST_COMPLETED)
        return rows

    def reserve(self, request: Request, extra: int) -> bool:
        """Tries to find pages for all the request's tokens and `extra` more, as far as its next boundary."""
        try:
            for lane in request.lanes:
                lane.enter(self._runner)
                lane.make_room(self._runner)
            ends = {lane.sequence: len(lane.sequence) + min(lane.backlog + extra, lane.room) for lane in request.lanes}
            self._runner.cache.reserve(ends)
        except CacheFullError:
            return False
        return True

    def retire(self, request: Request) -> None:
        """Stops running a request. Its pages stay in the prefix index until their room is needed."""
        self.running.remove(request)
        for lane in request.lanes:
            if not (request.lends_lanes and lane.sequence.edited):
                lane.leave(self._runner, swap=False)

    def _encode_ahead(self, request: Request) -> list[Future[Floats]]:
        """What its next step waits for. Encoders have a thread of their own, so that streams go on meanwhile."""
        try:
            encodings = [one for lane in request.lanes for one in lane.encode_ahead(self._runner.step_rows)]
        except InputError as error:
            request.outcome = error
            return []
        unfinished = [one for one in encodings if not one.done()]
        for one in encodings:
            if one not in unfinished and isinstance(failure := one.exception(), Exception):
                request.outcome = failure
        return unfinished

    def _set_aside(self, request: Request) -> None:
        self.running.remove(request)
        for lane in request.lanes:
            lane.leave(self._runner, swap=True)
        self.waiting.appendleft(request)

    def _admit(self) -> Request | None:
        while self.waiting and len(self.running) < self._runner.step_rows:
            request = self.waiting.popleft()
            if request.cancelled:
                continue
            self.running.append(request)
            if self.reserve(request, 0) and not self._can_soon_reuse_more(request):
                request.start()
                return request
            self._set_aside(request)
            if self.running:
                break
            self.waiting.popleft()
            request.outcome = CacheFullError(f"the KV cache has no room for a sequence of {len(request.tokens)} tokens")
        return None

    def _can_soon_reuse_more(self, request: Request) -> bool:
        """Whether another prompt is about to compute this request's next page."""
        done = len(request.lanes[0].sequence)
        end = pages_for(done + 1) * PAGE_TOKENS
        for start, chunk in request.tokens.chunks_within(end - 1, end).items():
            end = pages_for(start + chunk.length) * PAGE_TOKENS
        return end < len(request.tokens) and any(
            other is not request
            and not other.is_decoding
            and len(other.lanes[0].sequence) < end
            and other.tokens.ids[:end] == request.tokens.ids[:end]
            for other in self.running
        )


def _share_out(request: Request, room: int) -> list[int]:
    """The lanes evaluate their last tokens in one step, since the sampler needs their logits together."""
    counts = []
    room = min(room, _SCORED_PROMPT_ROWS) if request.scores_prompt else room
    for lane in request.lanes:
        counts.append(lane.fitting(min(lane.backlog - 1, lane.stride, room)))
        room = max(room - counts[-1], 0)
    if room and all(lane.backlog - 1 == count < lane.room for lane, count in zip(request.lanes, counts, strict=True)):
        return [count + 1 for count in counts]
    return counts
