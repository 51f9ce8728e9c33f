"""Writes the seeds, gives each target its share of the time, and sums up. `fuzz/run` starts it."""

import importlib.util
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from fuzz.seeds import make_models, seeds
from fuzz.targets import TARGETS

_SHARES = {"model": 6, "tokenizer": 2, "state": 2}  # their inputs are slow; the others get 1
_LIMITS = "-timeout=10", "-malloc_limit_mb=128", "-rss_limit_mb=2048", "-max_len=32768"


def write_seeds(work: Path) -> None:
    (work / "scratch").mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as folder:
        found = list(seeds(work / "scratch", make_models(Path(folder))))
    for number, (target, data) in enumerate(found):
        (work / "corpus" / target).mkdir(parents=True, exist_ok=True)
        (work / "corpus" / target / f"seed-{number}").write_bytes(data)


def fuzzer(work: Path, target: str, *arguments: str, log: int | None = None) -> int:
    atheris = importlib.util.find_spec("atheris")
    if not atheris or not atheris.origin:
        sys.exit("fuzzing needs atheris: pip install atheris")
    environment = os.environ | {
        # ASan must find the C++ library when it starts, or no exception can be thrown.
        "LD_PRELOAD": f"{Path(atheris.origin).parents[1] / 'asan_with_fuzzer.so'} libstdc++.so.6",
        "ASAN_OPTIONS": "detect_leaks=0:quarantine_size_mb=64:malloc_context_size=0",
        "UBSAN_OPTIONS": "print_stacktrace=1",
        "OPENBLAS_NUM_THREADS": "1",
    }
    command = [sys.executable, "-m", "fuzz.fuzzer", target, str(work / "scratch"), *_LIMITS, *arguments]
    return subprocess.run(command, cwd=work / "code", env=environment, stdout=log, stderr=log).returncode


def fuzz(work: Path, target: str, seconds: int) -> tuple[bool, str]:
    """Whether the target was clean, and its row of the table."""
    for folder in "findings", "logs":
        (work / folder).mkdir(exist_ok=True)
    options = f"-max_total_time={seconds}", "-print_final_stats=1", f"-artifact_prefix={work}/findings/{target}-"
    with (path := work / "logs" / f"{target}.log").open("w") as log:
        failed = fuzzer(work, target, *options, str(work / "corpus" / target), log=log.fileno())
    text = path.read_text(errors="replace")
    patterns = r"number_of_executed_units: (\d+)", r" cov: (\d+)", r"Test unit written to (\S+)"
    runs, edges, finding = (["?", *re.findall(pattern, text)][-1] for pattern in patterns)
    return not failed, f"| {target} | {seconds} | {runs} | {edges} | {f'{finding}; see {path}' if failed else 'none'} |"


def main(work: Path, minutes: float, chosen: list[str]) -> int:
    if not (work / "corpus").exists():
        write_seeds(work)
    if chosen and (path := Path(chosen[0])).is_file():  # a finding, whose name starts with its target
        return fuzzer(work, path.name.partition("-")[0], str(path.resolve()))
    if unknown := set(chosen) - TARGETS.keys():
        sys.exit(f"unknown target {min(unknown)}; known: {', '.join(TARGETS)}")
    shares, status = {target: _SHARES.get(target, 1) for target in chosen or TARGETS}, 0
    print("| Target | Seconds | Inputs | Edges | Finding |\n|---|---|---|---|---|", flush=True)
    for target, share in shares.items():
        clean, row = fuzz(work, target, max(round(60 * minutes * share / sum(shares.values())), 1))
        print(row, flush=True)
        status |= not clean
    return status


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]), float(sys.argv[2]), sys.argv[3:]))
