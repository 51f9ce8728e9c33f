"""The thread that runs the engine's steps for all clients, and tells each what has come of its own."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from forerun.engine.engine import Engine
from forerun.engine.request import Piece, Request
from forerun.graph.prompt import Prompt
from forerun.server.errors import ApiError
from forerun.server.metrics import Metrics
from forerun.server.slots import Slot, choose_slot


@dataclass(eq=False)
class Job:
    """One choice of one prompt. Its request is the worker's until the last report."""

    index: int
    request: Request
    prompt: Prompt
    report: Callable[["Report"], None]  # called in the worker's thread
    slot: int | None = None  # before it runs, the one that it asks for


class Report(NamedTuple):
    job: Job
    pieces: list[Piece]
    last: bool


class Worker:
    """Jobs wait here for a slot, in the order that they came. From then on the engine's scheduler has them."""

    def __init__(self, engine: Engine, slots: int, queue: int) -> None:
        self._engine, self._most_jobs = engine, slots + queue
        self.slots = [Slot(index) for index in range(slots)]
        self._waiting: list[Job] = []
        self._running: list[Job] = []
        self.metrics = Metrics(lambda: len(self._running), lambda: len(self._waiting))
        self._changed, self._stopping = threading.Condition(), False
        self._thread = threading.Thread(target=self._serve, name="engine", daemon=True)
        self._thread.start()

    def check_room(self, count: int) -> None:
        if count > self._most_jobs:
            raise ApiError(400, f"n: {count} choices are more than the {self._most_jobs} that may run or wait", "n")
        if len(self._waiting) + len(self._running) + count > self._most_jobs:
            raise ApiError(429, "the queue is full: try again later, or raise --max-queue")

    def submit(self, jobs: Sequence[Job]) -> None:
        with self._changed:
            self.check_room(len(jobs))
            self._waiting += jobs
            self._changed.notify()

    def cancel(self, jobs: Sequence[Job]) -> None:
        """A job that is running stops at the end of the present step."""
        with self._changed:
            for job in jobs:
                job.request.cancelled = True
            self._waiting = [job for job in self._waiting if not job.request.cancelled]

    def close(self) -> None:
        with self._changed:
            self._stopping = True
            self._changed.notify()
        self._thread.join()

    def _serve(self) -> None:
        while self._wait_for_work():
            with self._engine.lock.alone():
                self._admit()
                try:
                    self._engine.step()
                except Exception as error:  # out of memory, most likely; later requests may well fit
                    for job in self._running:
                        job.request.outcome = job.request.outcome or error
                self.metrics.count_step()
                self._report()

    def _wait_for_work(self) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: self._stopping or self._waiting or self._running)
            return not self._stopping

    def _admit(self) -> None:
        with self._changed:
            for job in self._waiting[:]:
                if len(self._running) == len(self.slots):
                    break
                if slot := choose_slot(self.slots, job.slot):
                    slot.begin(job.request)
                    job.slot = slot.id
                    self._waiting.remove(job)
                    self._running.append(job)
                    self._engine.submit([job.request])

    def _report(self) -> None:
        ended = {job for job in self._running if job.request.outcome or job.request.cancelled}
        self._engine.sweep()
        for job in self._running[:]:
            request = job.request
            if job in ended:  # before its client hears of it, and perhaps asks for the slot
                assert job.slot is not None
                self.slots[job.slot].end()
                self._running.remove(job)
                self.metrics.count_request(request.timings)
            if (request.pieces or job in ended) and not request.cancelled:
                job.report(Report(job, [request.pieces.popleft() for _ in range(len(request.pieces))], job in ended))
