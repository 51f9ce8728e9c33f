"""One target under libFuzzer. Usage: python -m fuzz.fuzzer TARGET FOLDER [libFuzzer's arguments]."""

import logging
import os
import sys
import warnings
from contextlib import suppress
from pathlib import Path
from random import Random

import atheris  # type: ignore[import-untyped]

with atheris.instrument_imports(include=["forerun"], enable_loader_override=False):
    from forerun import ForerunError, models
    from forerun.backends import resources
    from fuzz import framing, headers, targets

    name, folder = sys.argv[1], Path(sys.argv[2])
    if name in ("model", "state"):
        models.architectures()


def run(data: bytes) -> None:
    with suppress(ForerunError):
        targets.TARGETS[name](data, folder)


def mutate(data: bytes, limit: int, seed: int) -> bytes:
    def mutate_bytes(part: bytes) -> bytes:
        return bytes(atheris.Mutate(part, len(part) + 16))

    random = Random(seed)
    if data.startswith(b"GGUF") and random.random() < (0.8 if name in ("model", "tokenizer") else 0.3):
        with suppress(ForerunError):
            header = headers.mutated(data + framing.WEIGHTS, random, mutate_bytes)
            return (header + framing.WEIGHTS[: 512 if name in ("gguf", "importance") else 0])[:limit]
    return bytes(atheris.Mutate(data, limit))


logging.disable()
os.fsync = lambda _: None  # waiting for the disk would take most of the time of the targets that write
# An encoder's pool is sized by free memory. The product only reserves it, but under ASan it is allocated.
resources.free_memory = lambda: 4 << 20  # type: ignore[attr-defined]
warnings.simplefilter("ignore", RuntimeWarning)  # NumPy's, about numbers that are not finite
atheris.Setup([sys.argv[0], *sys.argv[3:]], run, custom_mutator=mutate)
atheris.Fuzz()
