"""Runs the programs that the benchmarks compare."""

import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

FORERUN = [sys.executable, "-m", "forerun"]


@dataclass
class Run:
    seconds: float
    first_output_seconds: float
    peak_bytes: int
    stdout: str
    stderr: str


def run(*arguments: object, environment: dict[str, str] | None = None) -> Run:
    command = [str(argument) for argument in arguments]
    print("running", *command, file=sys.stderr)
    with tempfile.TemporaryFile() as log:
        start = time.perf_counter()
        with subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=log, env=os.environ | (environment or {})
        ) as process:
            assert process.stdout
            output = process.stdout.read(1)
            first_output_seconds = time.perf_counter() - start
            output += process.stdout.read()
            _, status, usage = os.wait4(process.pid, 0)  # unlike Popen.wait, it gives this one child's peak memory
        seconds = time.perf_counter() - start
        log.seek(0)
        stderr = log.read().decode(errors="replace")
    if status:
        sys.exit(f"{command[0]} failed:\n{stderr}")
    peak_bytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return Run(seconds, first_output_seconds, peak_bytes, output.decode(errors="replace"), stderr)


def warm(path: Path) -> None:
    """Brings a file into the page cache, so that the first program to read it is not the slowest."""
    with path.open("rb") as file:
        while file.read(1 << 24):
            pass
