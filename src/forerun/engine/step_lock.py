"""Lets threads share an engine that has no thread of its own: whoever is waiting for a result runs the next step."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

from forerun.errors import ForkedError, InputError


class StepLock:
    """First come, first served."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._queue: list[int] = []  # of threads; the first has the turn
        self.interrupted = False  # by a fork, which left this process half of another thread's work

    @property
    def entered(self) -> bool:
        """Whether this thread is within a turn or waits for one, as it is in a drafter or in a signal handler."""
        return threading.get_ident() in self._queue

    def work_until(self, done: Callable[[], object], step: Callable[[], None]) -> None:
        """Runs steps, or waits for another thread's, until `done`."""
        while not done():
            with self.alone(unless=done) as needed:
                if needed:
                    step()

    @contextmanager
    def alone(self, unless: Callable[[], object] = lambda: False) -> Iterator[bool]:
        """A turn between two steps. Yields False, without the turn, once `unless` holds."""
        if self.entered:
            raise InputError("the model cannot be used from within its own step, by a drafter or a signal handler")
        if self.interrupted:
            raise ForkedError
        me = threading.get_ident()
        try:
            with self._changed:
                self._queue.append(me)
                self._changed.wait_for(lambda: unless() or self._queue[0] == me)
                needed = self._queue[0] == me and not unless()
            with _ctrl_c_deferred():
                yield needed
        finally:
            with self._changed:
                self._queue = [thread for thread in self._queue if thread != me]
                self._changed.notify_all()

    def if_free(self) -> AbstractContextManager[bool]:
        """Like `alone`, but it never waits."""
        return self.alone(unless=lambda: self._queue[0] != threading.get_ident())

    def after_fork(self, *, interrupted: bool) -> None:
        """The other threads are gone, and one of them may have had the turn."""
        me = threading.get_ident()
        self.interrupted |= interrupted or self._queue[:1] not in ([], [me])
        self._changed, self._queue = threading.Condition(), [thread for thread in self._queue if thread == me]


@contextmanager
def _ctrl_c_deferred() -> Iterator[None]:
    """Half a step would leave the cache and other requests' samplers out of order. A second Ctrl+C does not wait."""
    usual = signal.default_int_handler
    if threading.current_thread() is not threading.main_thread() or signal.getsignal(signal.SIGINT) is not usual:
        yield
        return
    signal.signal(signal.SIGINT, lambda *_: signal.signal(signal.SIGINT, usual))
    try:
        yield
    finally:
        if signal.signal(signal.SIGINT, usual) is usual:
            raise KeyboardInterrupt
