"""Lets a command remove its partial files when it is told to end."""

import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_ENDINGS = [number for number in signal.Signals if number.name in ("SIGTERM", "SIGHUP")]  # Windows has no SIGHUP


class _Terminated(SystemExit):
    """Neither asyncio nor a handler of Ctrl+C swallows a SystemExit."""

    def __init__(self, number: int) -> None:
        super().__init__(128 + number)
        self.number = number


def _unwind(number: int, _: object) -> None:
    if not isinstance(sys.exception(), _Terminated):  # `timeout` signals twice, and the cleanup must finish
        raise _Terminated(number)


@contextmanager
def cleanup_on_termination() -> Iterator[None]:
    """SIGTERM and SIGHUP unwind the block, and only then end the process. One that is ignored or handled stays so."""
    is_main = threading.current_thread() is threading.main_thread()
    numbers = [number for number in _ENDINGS if is_main and signal.getsignal(number) == signal.SIG_DFL]
    for number in numbers:
        signal.signal(number, _unwind)
    try:
        yield
    except _Terminated as stop:
        signal.signal(stop.number, signal.SIG_DFL)
        signal.raise_signal(stop.number)
        raise
    finally:
        for number in numbers:
            signal.signal(number, signal.SIG_DFL)
