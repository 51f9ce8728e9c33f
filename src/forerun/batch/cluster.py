"""Workers as Ray's actors. Ray places them and tells when one is lost, whose rows then go to the others."""

import asyncio
import logging
import os
import socket
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from forerun.backends.machine import usable_cores
from forerun.batch.job import Workers
from forerun.batch.ray_session import LOCAL, PROXY_VARIABLES, ray_session
from forerun.batch.record import Record, difference
from forerun.batch.results import Result
from forerun.batch.rows import Row
from forerun.batch.worker import Worker, rows_at_once
from forerun.dialects.config import ServiceConfig
from forerun.errors import ForerunError, InputError

_log = logging.getLogger(__name__)

_ATTEMPTS = 10  # at one row


@contextmanager
def on_ray(address: str, workers: int | None, config: ServiceConfig, rows: int) -> Iterator[Workers]:
    config = replace(config, alias=config.name)
    proxies = {name: os.environ.get(name) for name in PROXY_VARIABLES if address == LOCAL}
    with ray_session(address) as ray:
        nodes = [node["Resources"].get("CPU", 0) for node in ray.nodes() if node["Alive"]]
        count, cpus = share_out([int(cpus) for cpus in nodes if cpus], workers, config.load.get("threads"))
        count = min(count, rows)
        start = partial(
            ray.remote(num_cpus=cpus, max_concurrency=2**16)(_Actor).remote, config, cpus, Path.cwd(), proxies
        )
        places = min(rows_at_once(config), -(-rows // count))  # the first to be ready does not take them all
        lost = ray.exceptions.RayActorError, ray.exceptions.OutOfMemoryError
        _log.info("waiting for %d workers, with %g CPUs each", count, cpus)
        try:
            yield Dispatcher(start, ray.kill, lost, count, places)
        except ray.exceptions.RayError as error:
            if isinstance(cause := getattr(error, "cause", None), ForerunError):
                raise cause from None
            reason = str(error).strip().rpartition("\n")[2]
            raise ForerunError(f"Ray gave up on a worker, so run the job again to resume: {reason}") from None


def share_out(nodes: list[int], workers: int | None, threads: int | None) -> tuple[int, float]:
    """How many workers there are, and the CPUs of each, given those of each node.

    Engines on one machine compete for its memory's bandwidth, so by default the smallest node gets one.
    """
    if not nodes:  # the autoscaler has yet to start one
        return workers or 1, threads or 1
    if not workers:
        if (cpus := threads or min(nodes)) > max(nodes):
            raise InputError(f"-t {threads} is more than the {max(nodes)} CPUs of Ray's largest node")
        return sum(node // cpus for node in nodes), cpus
    for cpus in range(threads or max(nodes), 0, -1):
        if sum(node // cpus for node in nodes) >= workers:
            return workers, cpus
    return workers, max(int(1000 / -(-workers // sum(nodes))), 1) / 1000


class _Actor:
    def __init__(self, config: ServiceConfig, cpus: float, folder: Path, variables: Mapping[str, str | None]) -> None:
        for name, value in variables.items():  # a download goes the way that the user's would
            os.environ.pop(name, None)
            os.environ |= {} if value is None else {name: value}
        with suppress(OSError):  # relative paths work where the nodes share the folder
            os.chdir(folder)
        threads = config.load.get("threads") or max(min(int(cpus), usable_cores()), 1)
        self._opened: Worker | ForerunError
        try:
            self._opened = Worker(replace(config, load=config.load | {"threads": threads}))
        except (ForerunError, OSError, MemoryError) as error:  # Ray would bury it in a traceback
            self._opened = ForerunError(f"on {socket.gethostname()}: {str(error) or 'out of memory'}")

    async def ready(self) -> tuple[str, Record]:
        return f"{os.getpid()} on {socket.gethostname()}", await self._worker().record()

    async def answer(self, row: Row) -> Result:
        return await self._worker().answer(row)

    def _worker(self) -> Worker:
        if isinstance(self._opened, ForerunError):
            raise self._opened
        return self._opened


@dataclass(eq=False)
class _Member:
    actor: Any
    ready: asyncio.Future[tuple[str, Record]]
    is_lost: bool = False


class Dispatcher:
    """Gives rows only to actors that are ready, and starts a new actor for each that Ray reports `lost`.

    Ray could restart an actor itself. But it would hold the actor's rows until it has a place for it, which on a
    cluster that has shrunk may be never.
    """

    def __init__(
        self,
        start: Callable[[], Any],
        kill: Callable[[Any], None],
        lost: tuple[type[Exception], ...],
        count: int,
        places: int,
    ) -> None:
        self._start, self._kill, self._lost, self._count, self._places = start, kill, lost, count, places
        self.rows_at_once = count * places
        self._free = asyncio.Queue[_Member]()  # once for each row that it can take
        self._record: Record = {}

    async def record(self) -> Record:
        """Starts the actors, and waits for the first."""
        for _ in range(self._count):
            self._enlist()
        self._record |= await self._on_a_member(lambda _: None)
        return self._record

    async def answer(self, row: Row) -> Result:
        result: Result = await self._on_a_member(lambda actor: actor.answer.remote(row))
        return result

    async def _on_a_member(self, call: Callable[[Any], Any]) -> Any:
        """The result of the call or, if there is none, the member's record."""
        attempts = 0
        while True:
            if (member := await self._free.get()).is_lost:
                continue
            try:
                name, record = member.ready.result()  # raises what kept it from starting
                if self._record and record != self._record:
                    raise ForerunError(f"the workers differ: {name} has {difference(record, self._record)}")
                result = record if (reply := call(member.actor)) is None else await _future(reply)
            except self._lost:
                self._replace(member)
                if (attempts := attempts + 1) == _ATTEMPTS:
                    raise
            else:
                self._free.put_nowait(member)
                return result

    def _enlist(self) -> None:
        actor = self._start()
        member = _Member(actor, _future(actor.ready.remote()))

        def offer(ready: asyncio.Future[tuple[str, Record]]) -> None:
            if not ready.cancelled() and not ready.exception():
                _log.info("worker %s is ready", ready.result()[0])
            for _ in range(self._places):
                self._free.put_nowait(member)

        member.ready.add_done_callback(offer)

    def _replace(self, member: _Member) -> None:
        if not member.is_lost:
            _log.warning("a worker was lost: its rows go to the others, and a new one is started")
            member.is_lost = True
            self._kill(member.actor)  # one that was only out of reach still holds its CPUs
            self._enlist()


def _future(call: Any) -> asyncio.Future[Any]:
    """It may be abandoned, without a complaint about an error that nobody has read."""
    future = asyncio.wrap_future(call.future())
    future.add_done_callback(lambda done: done.cancelled() or done.exception())
    return future
