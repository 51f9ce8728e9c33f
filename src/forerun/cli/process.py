"""The options that act on the whole process: its cores, its priority, its log and its access to the hub."""

import argparse
import logging
import os
import re
import sys
from pathlib import Path

from forerun.errors import InputError

log = logging.getLogger(__name__)

_NICENESS = {-1: 5, 0: 0, 1: -5, 2: -10, 3: -20}
_WINDOWS_CLASSES = {-1: "BELOW_NORMAL", 1: "ABOVE_NORMAL", 2: "HIGH", 3: "REALTIME"}
_MOST_CORES = 4096


def _mask(text: str) -> list[int]:
    if not re.fullmatch(r"(0x)?[0-9a-f]+", text, re.IGNORECASE):
        raise argparse.ArgumentTypeError(f"expected hexadecimal digits, not {text!r}")
    mask = int(text, 16)
    return [core for core in range(_MOST_CORES) if mask >> core & 1]


def _range(text: str) -> list[int]:
    found = re.fullmatch(r"(\d{0,4})-(\d{0,4})", text)
    if not found or not (cores := range(int(found[1] or 0), int(found[2] or _MOST_CORES) + 1)):
        raise argparse.ArgumentTypeError(f"expected FIRST-LAST, not {text!r}")
    return list(cores)


def add_process_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("process").add_argument
    add("-C", "--cpu-mask", dest="cores", type=_mask, action="extend", metavar="HEX", help="the cores to run on")
    add("-Cr", "--cpu-range", dest="cores", type=_range, action="extend", metavar="FIRST-LAST", help="the same")
    add("--prio", type=int, choices=_NICENESS, default=0, help="from low to highest; above 0 needs privileges (0)")
    add("--log-disable", action="store_true", help="write only errors to stderr")
    add("--log-file", type=Path, metavar="FILE", help="write the log to a file too")
    add("--offline", action="store_true", help="never download")
    add("-hft", "--hf-token", metavar="TOKEN", help="for a private repository (default: $HF_TOKEN)")


def apply_process_options(args: argparse.Namespace) -> None:
    """Call it before any thread starts, since threads inherit their cores and priority. `main` sets the log up."""
    if args.offline:
        os.environ["HF_HUB_OFFLINE"] = "1"
    if args.hf_token:
        os.environ["HF_TOKEN"] = args.hf_token
    if args.cores:
        _bind(set(args.cores))
    if args.prio:
        _set_priority(args.prio)


def _bind(wanted: set[int]) -> None:
    if sys.platform == "linux":
        if not (cores := wanted & os.sched_getaffinity(0)):
            raise InputError(f"none of those cores is among ours: {sorted(os.sched_getaffinity(0))}")
        os.sched_setaffinity(0, cores)
    else:
        raise InputError("a process can be bound to cores only on Linux")


def _set_priority(level: int) -> None:
    if sys.platform == "win32":  # which lowers a class that needs privileges by itself
        import psutil

        psutil.Process().nice(getattr(psutil, f"{_WINDOWS_CLASSES[level]}_PRIORITY_CLASS"))
    else:
        try:
            os.setpriority(os.PRIO_PROCESS, 0, _NICENESS[level])
        except PermissionError:
            log.warning("--prio %d needs more privileges; the priority stays as it is", level)
