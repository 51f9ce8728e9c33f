"""The only step loop: schedule, draft, run, sample, commit, emit."""

import threading
import time
import weakref
from collections.abc import Callable, Iterator
from collections.abc import Sequence as Items
from contextlib import contextmanager
from functools import partial

import numpy as np

from forerun.backends.resources import tell_of_forks
from forerun.drafting.policy import DraftPolicy
from forerun.drafting.protocols import DraftSession, DraftSource
from forerun.engine.draft_model import ModelSession
from forerun.engine.embedding import EmbeddingTask
from forerun.engine.request import Request
from forerun.engine.scheduler import IDLE_SECONDS, Scheduler
from forerun.engine.step_lock import StepLock
from forerun.engine.task import Task
from forerun.graph.batch import Batch
from forerun.graph.ops import Floats
from forerun.runner import Runner

_NO_ROWS = np.empty((0, 0), np.float32)
_UNATTENDED_SECONDS = 0.25  # without a step, after which its callers are taken to be busy elsewhere


class Engine:
    """Threads may share one. Their requests then share its steps."""

    def __init__(
        self, runner: Runner, drafts: Callable[[int], DraftSource] | None = None, longest_draft: int = 16
    ) -> None:
        """`drafts` gives the source of each owner."""
        self.runner, self.lock = runner, StepLock()
        self._drafts, self._longest_draft, self._policy = drafts, longest_draft, DraftPolicy()
        self._sessions: dict[Request, tuple[DraftSession, int]] = {}  # and the tokens dropped before it began
        self._scheduler = Scheduler(runner, partial(_free_draft_pages, self._sessions))
        self._stepped = 0.0
        runner.cache.memory.preempt = weakref.WeakMethod(self._preempt_for_another_model)
        tell_of_forks(self)

    @property
    def is_busy(self) -> bool:
        return bool(self._scheduler.running or self._scheduler.waiting)

    def submit(self, requests: Items[Task]) -> None:
        """Queues requests for the steps that someone runs. Any thread may call it."""
        self._scheduler.waiting.extend([request for request in requests if not request.outcome])

    def sweep(self) -> None:
        """Frees what ended requests hold. The caller must have the turn."""
        for request in [request for request in self._scheduler.running if request.outcome or request.cancelled]:
            self._scheduler.retire(request)
        for request in [request for request in self._sessions if request.outcome or request.cancelled]:
            self._end_session(request)

    def free_draft_pages(self) -> None:
        """Lets what a draft model holds be evicted. The caller must have the turn."""
        for request in list(self._sessions):
            _free_draft_pages(self._sessions, request)

    @contextmanager
    def borrowing(self) -> Iterator[None]:
        """A turn for a call that frees all the pages that it takes. Other models wait for it, and then go first."""
        while self._scheduler.is_yielding:
            time.sleep(IDLE_SECONDS)
        with self.lock.alone():
            try:
                self.runner.cache.memory.borrower = threading.get_ident()
                yield
            finally:
                self.runner.cache.memory.borrower = None

    def after_fork(self) -> None:
        self.runner.cache.memory.borrower = None
        encoding = any(lane.encodings for task in self._scheduler.running for lane in task.lanes)
        self.lock.after_fork(interrupted=encoding)

    def _preempt_for_another_model(self) -> bool:
        """Returns whether it has work under way, which will end or be preempted."""
        under_way = self._scheduler.running or self.runner.cache.memory.borrower
        if not under_way or self.lock.entered or self.lock.interrupted:
            return False
        self._scheduler.yield_memory()
        if time.monotonic() - self._stepped > _UNATTENDED_SECONDS:  # its caller may be the one who waits
            with self.lock.if_free() as free:
                if free:
                    self.sweep()
                    if self._scheduler.running:
                        self._scheduler.preempt()
        return True

    def step(self) -> None:
        """Advances the requests that there are. The caller must have the turn."""
        self.sweep()
        rows = self._scheduler.plan()
        # Only the rows that want logits should pay for the model's head, so each output gets a batch of its own.
        for name in dict.fromkeys(task.output_name for task in rows):
            self._run({task: counts for task, counts in rows.items() if task.output_name == name}, name)
        self.sweep()
        self._stepped = time.monotonic()

    def _run(self, rows: dict[Task, list[int]], name: str) -> None:
        drafts = self._draft(rows)
        known = sum(map(sum, rows.values()))
        batch = Batch(self.runner.limits, max(known, self.runner.step_rows))
        for task, counts in rows.items():
            task.add_to(batch, counts, drafts.get(task, []))

        started = time.perf_counter()
        results = self.runner.run(batch, (name,))[name]
        if len(drafts) == len(rows):  # no prompt took part
            self._policy.record(len(batch), time.perf_counter() - started)

        for task, counts in rows.items():
            outputs, accepted = [results.get(lane.sequence, _NO_ROWS) for lane in task.lanes], 0
            if isinstance(task, EmbeddingTask):
                task.collect(outputs[0])
            elif isinstance(task, Request):
                if task.scores_prompt:
                    task.score_prompt(len(task.lanes[0].sequence), outputs[0])
                    outputs = [rows[lane.backlog - 1 :] for lane, rows in zip(task.lanes, outputs, strict=True)]
                accepted = self._sample(task, drafts.get(task, []), outputs)
            for lane, count in zip(task.lanes, counts, strict=True):
                lane.commit(self.runner.cache, count + accepted)

    def _draft(self, rows: dict[Task, list[int]]) -> dict[Task, list[int]]:
        """A draft, perhaps empty, for each request that is past its prompt."""
        if not self._drafts:
            return {}
        for request, (_, dropped) in list(self._sessions.items()):
            if dropped != request.lanes[0].dropped:
                self._end_session(request)  # its text has shifted, and a new session will read what is left
        ready = [task for task in rows if isinstance(task, Request) and task in self._sessions and task.is_decoding]
        if not ready:
            return {}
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


def _free_draft_pages(sessions: dict[Request, tuple[DraftSession, int]], task: Task) -> None:
    """Ends a draft model's session. The next one finds in its prefix cache whatever has not been evicted."""
    if isinstance(task, Request) and task in sessions and isinstance(sessions[task][0], ModelSession):
        sessions.pop(task)[0].finish(task.readable)
