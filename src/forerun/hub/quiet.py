"""Keeps a check before a download from saying what the real load will say again."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def quietly() -> Iterator[None]:
    logs = [logging.getLogger(f"forerun.{layer}") for layer in ("convert", "media", "models", "backends", "text")]
    levels = [log.level for log in logs if log.level != logging.CRITICAL]
    if len(levels) < len(logs):  # another thread's check has silenced them, and will restore them
        yield
        return
    try:
        for log in logs:
            log.setLevel(logging.CRITICAL)
        yield
    finally:
        for log, level in zip(logs, levels, strict=True):
            log.setLevel(level)
