import asyncio
import json
import re
import socket
import subprocess
import sys
import time
from concurrent.futures import Future
from ipaddress import ip_address
from types import SimpleNamespace

import psutil
import pytest

from forerun import ForerunError
from forerun.batch import cluster
from forerun.batch.rows import Row
from tests.batch.files import answers, chat, write


@pytest.mark.slow
def test_two_workers_of_which_one_is_killed_give_the_results_of_one_process(forerun, tiny, tmp_path):
    pytest.importorskip("ray")
    source, target = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    write(source, [chat(number, max_tokens=30) for number in range(120)])
    flags = ["batch", "-m", tiny(), "-i", source, "-np", "2", "--json"]
    command = [sys.executable, "-m", "forerun", *flags, "-o", target, "--ray", "--workers", "2"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as job:
        ready = (found for line in job.stderr if (found := re.match(r"worker (\d+)", line)))
        victim = psutil.Process(int(next(ready)[1]))
        while job.poll() is None and not (target.exists() and target.stat().st_size):
            time.sleep(0.002)
        victim.kill()
        assert len(target.read_bytes().splitlines()) < 120

        for process in psutil.Process(job.pid).children():  # a local Ray keeps to this machine
            if "dashboard.py" in " ".join(process.cmdline()):
                assert {process.environ()[f"{kind}_proxy"][:17] for kind in ("http", "https")} == {"http://127.0.0.1:"}
            if process.name() in ("gcs_server", "raylet"):
                hosts = {one.laddr.ip.removeprefix("::ffff:") for one in process.net_connections()}
                assert all(ip_address(host).is_loopback for host in hosts)
        totals, log = job.communicate()
    assert job.returncode == 0, log
    assert json.loads(totals)["answered"] == 120
    forerun(*flags, "-o", tmp_path / "alone.jsonl", "-t", 1)
    assert answers(target) == answers(tmp_path / "alone.jsonl")


def test_an_address_where_nothing_listens_is_refused_at_once(forerun, tiny, tmp_path):
    pytest.importorskip("ray")
    write(tmp_path / "in.jsonl", [chat(1)])
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed.getsockname()[1]}"
        done = forerun("batch", "-m", tiny(), "-i", tmp_path / "in.jsonl", "-o", tmp_path / "out", "--ray", address)
    assert (done.returncode, done.stderr.count("\n")) == (1, 1)
    assert f"cannot reach Ray at {address}" in done.stderr


class LostError(Exception):
    pass


class Actor:
    """Answers its first calls, and is then lost. With None, Ray never finds a place for it."""

    def __init__(self, calls, record="same"):
        self.calls = calls
        self.ready = SimpleNamespace(remote=lambda: self.call(("1 on here", {"model_file": record})))
        self.answer = SimpleNamespace(remote=lambda row: self.call(row.line))

    def call(self, result):
        reply = Future()
        if self.calls is not None:
            self.calls -= 1
            reply.set_result(result) if self.calls >= 0 else reply.set_exception(LostError())
        return SimpleNamespace(future=lambda: reply)


def dispatch(actors, count, killed=None):
    async def work():
        dispatcher = cluster.Dispatcher(iter(actors).__next__, (killed or []).append, (LostError,), count, places=2)
        await dispatcher.record()
        return await asyncio.gather(*(dispatcher.answer(Row(line, "")) for line in range(1, 21)))

    return asyncio.run(work())


def test_rows_leave_a_worker_that_is_never_replaced():
    killed = [None]
    assert dispatch([Actor(999), Actor(None), gone := Actor(2), Actor(None)], 3, killed) == list(range(1, 21))
    assert killed == [None, gone]


def test_a_job_ends_when_its_workers_keep_dying():
    with pytest.raises(LostError):
        dispatch((Actor(1) for _ in range(999)), 1)


def test_workers_with_different_models_are_refused():
    with pytest.raises(ForerunError, match="the workers differ"):
        dispatch([Actor(999), Actor(999, "other")], 2)


@pytest.mark.parametrize(
    ("nodes", "workers", "threads", "expected"),
    [
        ([8, 8, 16], None, None, (4, 8)),
        ([8, 8], None, 4, (4, 4)),
        ([8, 8], 3, None, (3, 4)),
        ([8, 8], 2, 2, (2, 2)),
        ([2], 5, None, (5, 0.333)),
        ([], 3, 8, (3, 8)),
    ],
)
def test_workers_fit_the_nodes(nodes, workers, threads, expected):
    assert cluster.share_out(nodes, workers, threads) == expected
