"""Workers as Ray's actors. Ray places them, restarts those that die, and sends their rows again."""

import asyncio
import logging
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from forerun.backends.resources import usable_cores
from forerun.batch.job import Crew
from forerun.batch.ray_session import ray_session
from forerun.batch.results import Result
from forerun.batch.rows import Row
from forerun.batch.worker import Worker, rows_at_once
from forerun.errors import ForerunError, InputError
from forerun.server.blueprint import Blueprint

_log = logging.getLogger(__name__)

_RETRIES = 10  # of one call
_PATIENCE_SECONDS = 20.0  # a worker answers a ping at once, however busy its engine


@contextmanager
def on_ray(address: str, workers: int | None, blueprint: Blueprint, rows: int) -> Iterator[Crew]:
    blueprint = replace(blueprint, settings=replace(blueprint.settings, alias=blueprint.name))
    with ray_session(address) as ray:
        nodes = [node["Resources"].get("CPU", 0) for node in ray.nodes() if node["Alive"]]
        count, cpus = share_out([int(cpus) for cpus in nodes if cpus], workers, blueprint.backend.threads)
        kind = ray.remote(num_cpus=cpus, max_restarts=-1, max_task_retries=_RETRIES, max_concurrency=2**16)(_Actor)
        actors = [kind.remote(blueprint, cpus, Path.cwd()) for _ in range(min(count, rows))]
        places = min(rows_at_once(blueprint), -(-rows // len(actors)))  # the first to be ready does not take them all
        _log.info("waiting for %d workers, with %g CPUs each", len(actors), cpus)
        try:
            yield Crew(Dispatcher(actors, places).answer, places * len(actors))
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
    def __init__(self, blueprint: Blueprint, cpus: float, folder: Path) -> None:
        with suppress(OSError):  # relative paths work where the nodes share the folder
            os.chdir(folder)
        threads = blueprint.backend.threads or max(min(int(cpus), usable_cores()), 1)
        self._opened: Worker | ForerunError
        try:
            self._opened = Worker(replace(blueprint, backend=replace(blueprint.backend, threads=threads)))
        except (ForerunError, OSError, MemoryError) as error:  # Ray would bury it in a traceback
            self._opened = ForerunError(f"on {socket.gethostname()}: {str(error) or 'out of memory'}")

    async def ping(self) -> str:
        self._worker()
        return f"{os.getpid()} on {socket.gethostname()}"

    async def answer(self, row: Row) -> Result:
        return await self._worker().answer(row)

    def _worker(self) -> Worker:
        if isinstance(self._opened, ForerunError):
            raise self._opened
        return self._opened


class Dispatcher:
    """Gives rows only to actors that are ready, and takes them back from one that is silent.

    Ray holds an actor's calls until it has a place for the actor, which on a cluster that has shrunk may be never.
    """

    def __init__(self, actors: list[Any], places: int) -> None:
        self._new, self._places = list(actors), places
        self._free = asyncio.Queue[tuple[Any, asyncio.Future[str]]]()  # for each row that an actor can take, its ping

    async def answer(self, row: Row) -> Result:
        while self._new:
            self._enlist(self._new.pop(), self._places).add_done_callback(_announce)
        while True:
            actor, ping = await self._free.get()
            ping.result()  # raises what kept it from starting
            reply: asyncio.Future[Result] = _future(actor.answer.remote(row))
            if await _arrives(reply, actor):
                self._free.put_nowait((actor, ping))
                return reply.result()
            _log.warning("line %d: its worker is silent, so it goes to the next that is free", row.line)
            self._enlist(actor, 1)

    def _enlist(self, actor: Any, places: int) -> asyncio.Future[str]:
        ping = _future(actor.ping.remote())
        for _ in range(places):
            ping.add_done_callback(lambda _: self._free.put_nowait((actor, ping)))
        return ping


async def _arrives(reply: asyncio.Future[Result], actor: Any) -> bool:
    """Waits for as long as the actor answers pings."""
    while not (await asyncio.wait([reply], timeout=_PATIENCE_SECONDS))[0]:
        signs = reply, _future(actor.ping.remote())
        if not (await asyncio.wait(signs, timeout=_PATIENCE_SECONDS, return_when=asyncio.FIRST_COMPLETED))[0]:
            return False
    return True


def _announce(ping: asyncio.Future[str]) -> None:
    if not ping.cancelled() and not ping.exception():
        _log.info("worker %s is ready", ping.result())


def _future(call: Any) -> asyncio.Future[Any]:
    """It may be abandoned, without a complaint about an error that nobody has read."""
    future = asyncio.wrap_future(call.future())
    future.add_done_callback(lambda done: done.cancelled() or done.exception())
    return future
