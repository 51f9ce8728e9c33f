"""Lets threads share an engine that has no thread of its own: whoever is waiting for a result runs the next step."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager


class Turns:
    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._busy = False
        self._queued = 0  # threads that want a turn of their own; they go before the next step

    def work_until(self, done: Callable[[], object], step: Callable[[], None]) -> None:
        """Runs steps, or waits for another thread's, until `done`."""
        while True:
            with self._changed:
                self._changed.wait_for(lambda: done() or not (self._busy or self._queued))
                if done():
                    return
                self._busy = True
            try:
                step()
            finally:
                self._end_turn()

    @contextmanager
    def alone(self) -> Iterator[None]:
        """A turn between two steps."""
        with self._changed:
            self._queued += 1
            try:
                self._changed.wait_for(lambda: not self._busy)
            finally:
                self._queued -= 1
                self._changed.notify_all()
            self._busy = True
        try:
            yield
        finally:
            self._end_turn()

    def _end_turn(self) -> None:
        with self._changed:
            self._busy = False
            self._changed.notify_all()
