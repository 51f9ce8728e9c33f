"""The only generation loop: schedule, draft, run, sample, commit, emit."""

import time
from collections.abc import Generator, Iterator
from collections.abc import Sequence as Items

from forerun.drafting.policy import DraftPolicy
from forerun.drafting.protocols import DraftSession, DraftSource
from forerun.engine.request import Completion, Piece, Request
from forerun.engine.runner import Runner
from forerun.engine.scheduler import Scheduler
from forerun.engine.turns import Turns
from forerun.errors import ModelError
from forerun.graph.batch import Batch
from forerun.graph.ops import Floats


class Engine:
    """Threads may share one. Their requests then share its steps."""

    def __init__(self, runner: Runner, drafts: DraftSource | None = None, longest_draft: int = 16) -> None:
        self.runner, self.turns = runner, Turns()
        self._scheduler = Scheduler(runner.cache, runner.step_rows)
        self._drafts, self._longest_draft, self._policy = drafts, longest_draft, DraftPolicy()
        self._sessions: dict[Request, DraftSession] = {}

    def complete(self, requests: Items[Request]) -> list[Completion]:
        self._scheduler.waiting.extend([request for request in requests if not request.outcome])
        try:
            return [self._wait(request) for request in requests]
        finally:
            for request in requests:
                request.cancelled = True

    def stream(self, request: Request) -> Generator[Piece, None, None]:
        """Yields the text as it comes. Closing the iterator ends the request."""
        if not request.outcome:
            self._scheduler.waiting.append(request)
        try:
            while request.pieces or not (request.outcome or request.cancelled):
                self.turns.work_until(lambda: request.pieces or request.outcome or request.cancelled, self._step)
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
            self._sessions.pop(request).finish(request.tokens)

    def _wait(self, request: Request) -> Completion:
        self.turns.work_until(lambda: request.outcome, self._step)
        return request.result()

    def _step(self) -> None:
        self.sweep()
        if not (rows := self._scheduler.plan()):
            return
        drafts = self._draft(rows)
        batch = Batch(self.runner.limits, self.runner.step_rows)
        for request, count in rows.items():
            sequence, draft = self._scheduler.running[request], drafts.get(request, [])
            end = len(sequence) + count
            outputs = 1 + len(draft) if end == len(request.tokens) else 0
            batch.add(sequence, request.tokens[len(sequence) : end] + draft, outputs)

        started = time.perf_counter()
        logits = self.runner.decode(batch)
        if len(drafts) == len(batch) - sum(map(len, drafts.values())):  # no prompt took part
            self._policy.record(len(batch), time.perf_counter() - started)

        for request, count in rows.items():
            sequence = self._scheduler.running[request]
            accepted = self._sample(request, drafts.get(request, []), logits[sequence])
            self.runner.cache.commit(sequence, count + accepted)
            self.runner.cache.publish(sequence)
        self.sweep()

    def _draft(self, rows: dict[Request, int]) -> dict[Request, list[int]]:
        """A draft, perhaps empty, for each request that is past its prompt."""
        if not self._drafts:
            return {}
        ready = [request for request, count in rows.items() if count == 1 and request in self._sessions]
        ready = [request for request in ready if len(self._scheduler.running[request]) + 1 == len(request.tokens)]
        known = sum(rows.values())
        chosen = self._policy.choose(list(map(self._guesses, ready)), known, self.runner.step_rows - known)
        return {
            request: draft if draft and self._scheduler.reserve(request, len(draft)) else []
            for request, draft in zip(ready, chosen, strict=True)
        }

    def _guesses(self, request: Request) -> Iterator[tuple[int, float]]:
        limit = min(self._longest_draft, request.max_length - len(request.tokens) - 1)
        try:
            if limit > 0:
                yield from self._sessions[request].propose(request.tokens, limit)
        except Exception as error:  # a user's drafter; its failure belongs to this request, whoever runs the step
            request.outcome = error

    def _sample(self, request: Request, draft: list[int], logits: Floats) -> int:
        """Samples each row as if it had had a step of its own, until a token differs from the draft.

        Returns how many drafted tokens to commit. The request's last token is never among them, as in plain decoding.
        """
        if request.outcome or not len(logits):
            return 0
        if self._drafts and request not in self._sessions:
            self._sessions[request] = self._drafts.begin()
        known = len(request.tokens)
        request.timings.draft_n += len(draft)
        for row, guess in zip(logits, [*draft, None], strict=True):
            try:
                token = request.sampler.sample(row)
            except ModelError as error:
                request.outcome = error
                return 0
            request.emit(token, drafted=token == guess)
            if request.outcome or token != guess:
                break
        accepted = len(request.tokens) - known - 1
        if self._drafts:
            self._sessions[request].observe(request.tokens, draft, accepted, logits)
        return accepted
