"""Decides which requests run in a step, and with how many rows. It handles only integers."""

from collections import deque

from forerun.engine.cache import Cache
from forerun.engine.request import Request
from forerun.engine.sequence import Sequence
from forerun.errors import CacheFullError
from forerun.graph.backend import PAGE_TOKENS

# A prompt shares a step with streams in pieces this small, so that they do not stall. Products are still near their
# best speed at this size.
_PROMPT_ROWS_BESIDE_STREAMS = 96


class Scheduler:
    def __init__(self, cache: Cache, step_rows: int) -> None:
        self._cache, self._step_rows = cache, step_rows
        self.waiting: deque[Request] = deque()  # any thread may append
        self.running: dict[Request, Sequence] = {}  # oldest first

    def plan(self) -> dict[Request, int]:
        """How many of its known tokens each request evaluates next. Their pages are reserved."""
        for request in list(self.running):
            while request in self.running and not self.reserve(request, 0):
                self._preempt_youngest()
        rows = {request: 1 for request in self.running if self._backlog(request) == 1}
        room = self._step_rows - len(rows)
        if rows:
            room = min(room, _PROMPT_ROWS_BESIDE_STREAMS)
        prompts = deque(request for request in self.running if request not in rows)
        while room > 0 and (next_up := prompts.popleft() if prompts else self._admit()):
            rows[next_up] = min(self._backlog(next_up), room)
            room -= rows[next_up]
        return rows

    def reserve(self, request: Request, extra: int) -> bool:
        """Tries to find pages for all the request's tokens and `extra` more."""
        try:
            self._cache.reserve({self.running[request]: len(request.tokens) + extra})
        except CacheFullError:
            return False
        return True

    def retire(self, request: Request) -> None:
        """Stops running a request. Its pages stay in the prefix index until their room is needed."""
        sequence = self.running.pop(request)
        self._cache.publish(sequence, finished=True)
        self._cache.release(sequence)

    def _backlog(self, request: Request) -> int:
        return len(request.tokens) - len(self.running[request])

    def _preempt_youngest(self) -> None:
        request = next(reversed(self.running))
        self.retire(request)
        self.waiting.appendleft(request)

    def _admit(self) -> Request | None:
        while self.waiting and len(self.running) < self._step_rows:
            request = self.waiting.popleft()
            if request.cancelled:
                continue
            # The last token is always evaluated, since logits are not kept.
            sequence = self.running[request] = self._cache.start(request.tokens[:-1])
            if not self._can_soon_reuse_more(request) and self.reserve(request, 0):
                request.start(cached=len(sequence))
                return request
            self.retire(request)
            if self.running:
                self.waiting.appendleft(request)
                break
            request.outcome = CacheFullError(f"the KV cache has no room for a sequence of {len(request.tokens)} tokens")
        return None

    def _can_soon_reuse_more(self, request: Request) -> bool:
        """Whether another prompt is about to compute this request's next page."""
        end = (len(self.running[request]) // PAGE_TOKENS + 1) * PAGE_TOKENS
        return end < len(request.tokens) and any(
            other is not request
            and len(sequence) < end <= other.prompt_length
            and other.tokens[:end] == request.tokens[:end]
            for other, sequence in self.running.items()
        )
