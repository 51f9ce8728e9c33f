"""The only generation loop: schedule, draft, run, sample, commit, emit."""

import time
from collections.abc import Callable, Generator, Iterator
from collections.abc import Sequence as Items

import numpy as np

from forerun.drafting.policy import DraftPolicy
from forerun.drafting.protocols import DraftSession, DraftSource
from forerun.engine.request import Completion, Piece, Request
from forerun.engine.scheduler import Scheduler
from forerun.engine.step_lock import StepLock
from forerun.graph.batch import Batch
from forerun.graph.ops import Floats
from forerun.runner import Runner

_NO_ROWS = np.empty((0, 0), np.float32)


class Engine:
    """Threads may share one. Their requests then share its steps."""

    def __init__(
        self, runner: Runner, drafts: Callable[[int], DraftSource] | None = None, longest_draft: int = 16
    ) -> None:
        """`drafts` gives the source of each owner."""
        self.runner, self.lock = runner, StepLock()
        self._scheduler = Scheduler(runner)
        self._drafts, self._longest_draft, self._policy = drafts, longest_draft, DraftPolicy()
        self._sessions: dict[Request, tuple[DraftSession, int]] = {}  # and the tokens dropped before it began

    @property
    def is_busy(self) -> bool:
        return bool(self._scheduler.running or self._scheduler.waiting)

    def submit(self, requests: Items[Request]) -> None:
        """Queues requests for the steps that someone runs. Any thread may call it."""
        self._scheduler.waiting.extend([request for request in requests if not request.outcome])

    def complete(self, requests: Items[Request]) -> list[Completion]:
        self.submit(requests)
        try:
            return [self._wait(request) for request in requests]
        finally:
            for request in requests:
                request.cancelled = True

    def stream(self, request: Request) -> Generator[Piece, None, None]:
        """Yields the text as it comes. Closing the iterator ends the request."""
        self.submit([request])
        try:
            while request.pieces or not (request.outcome or request.cancelled):
                self.lock.work_until(lambda: request.pieces or request.outcome or request.cancelled, self.step)
                if request.pieces:
                    yield request.pieces.popleft()
            yield from request.pieces  # another thread may have ended the request between the loop's two looks
            if not request.cancelled:
                request.result()
        finally:
            request.cancelled = True  # only a flag: the garbage collector may bring us here in the middle of a step

    def sweep(self) -> None:
        """Frees what ended requests hold. The caller must have the turn."""
        for request in [request for request in self._scheduler.running if request.outcome or request.cancelled]:
            self._scheduler.retire(request)
        for request in [request for request in self._sessions if request.outcome or request.cancelled]:
            self._end_session(request)

    def _wait(self, request: Request) -> Completion:
        self.lock.work_until(lambda: request.outcome, self.step)
        return request.result()

    def step(self) -> None:
        """Advances the requests that there are. The caller must have the turn."""
        self.sweep()
        if not (rows := self._scheduler.plan()):
            self.sweep()
            return
        drafts = self._draft(rows)
        known = sum(map(sum, rows.values()))
        batch = Batch(self.runner.limits, max(known, self.runner.step_rows))
        for request, counts in rows.items():
            draft = drafts.get(request, [])
            for lane, count in zip(request.lanes, counts, strict=True):
                if count:
                    wanted = count if request.scores_prompt else 1 + len(draft) if count == lane.backlog else 0
                    lane.add_to(batch, count, draft, wanted)

        started = time.perf_counter()
        logits = self.runner.decode(batch)
        if len(drafts) == len(rows):  # no prompt took part
            self._policy.record(len(batch), time.perf_counter() - started)

        for request, counts in rows.items():
            outputs = [logits.get(lane.sequence, _NO_ROWS) for lane in request.lanes]
            if request.scores_prompt:
                request.score_prompt(len(request.lanes[0].sequence), outputs[0])
                outputs = [rows[lane.backlog - 1 :] for lane, rows in zip(request.lanes, outputs, strict=True)]
            accepted = self._sample(request, drafts.get(request, []), outputs)
            for lane, count in zip(request.lanes, counts, strict=True):
                lane.commit(self.runner, count + accepted)
        self.sweep()

    def _draft(self, rows: dict[Request, list[int]]) -> dict[Request, list[int]]:
        """A draft, perhaps empty, for each request that is past its prompt."""
        if not self._drafts:
            return {}
        for request, (_, dropped) in list(self._sessions.items()):
            if dropped != request.lanes[0].dropped:
                self._end_session(request)  # its text has shifted, and a new session will read what is left
        ready = [request for request in rows if request in self._sessions and request.is_decoding]
        known, widths = sum(map(sum, rows.values())), [len(request.lanes) for request in ready]
        chosen = self._policy.choose(list(map(self._guesses, ready)), known, self.runner.step_rows - known, widths)
        return {
            request: draft if draft and self._scheduler.reserve(request, len(draft)) else []
            for request, draft in zip(ready, chosen, strict=True)
        }

    def _guesses(self, request: Request) -> Iterator[tuple[int, float]]:
        limit = min(self._longest_draft, request.budget - 1, *(lane.room - 1 for lane in request.lanes))
        try:
            if limit > 0:
                yield from self._sessions[request][0].propose(request.readable, limit)
        except Exception as error:  # a user's drafter; its failure belongs to this request, whoever runs the step
            request.outcome = error

    def _sample(self, request: Request, draft: list[int], logits: list[Floats]) -> int:
        """Samples each row as if it had had a step of its own, until a token differs from the draft.

        Returns how many drafted tokens to commit. The request's last token is never among them, as in plain decoding.
        """
        if request.outcome or not len(logits[0]):
            return 0
        if self._drafts and request not in self._sessions and request.budget > 0:
            self._sessions[request] = self._drafts(request.lanes[0].scope.owner).begin(), request.lanes[0].dropped
        known = len(request.tokens)
        request.timings.draft_n += len(draft)
        try:
            for index, guess in enumerate([*draft, None]):
                if not request.advance([rows[index] for rows in logits], guess):
                    break
        except Exception as error:  # its options or its grammar; the step's other requests go on
            request.outcome = error
            return 0
        accepted = max(len(request.tokens) - known - 1, 0)
        if request in self._sessions:
            self._sessions[request][0].observe(request.readable, draft, accepted, logits[0])
        return accepted

    def _end_session(self, request: Request) -> None:
        self._sessions.pop(request)[0].finish(request.readable)
