"""A text that a request evaluates, and the cells that it has for it."""

import sys
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from forerun.engine.runner import Runner
from forerun.engine.sequence import Sequence
from forerun.engine.windows import Window
from forerun.graph.backend import pages_for


@dataclass(frozen=True)
class _Swapped:
    length: int
    lag: int
    pages: list[NDArray[np.uint8]]


class Lane:
    """A request has one, or two under guidance. `tokens` is always at least one ahead of the sequence."""

    def __init__(self, tokens: list[int], window: Window | None = None) -> None:
        self.tokens, self.window = tokens[:], window
        self.dropped = 0  # tokens that shifts have taken out
        self.sequence = Sequence()  # in the cache from `enter` to `leave`
        self._swapped: _Swapped | None = None

    @property
    def backlog(self) -> int:
        return len(self.tokens) - len(self.sequence)

    @property
    def room(self) -> int:
        """The most rows that its next span may have."""
        return (self.window.boundary(self.sequence.lag) if self.window else sys.maxsize) - len(self.sequence)

    def enter(self, runner: Runner) -> None:
        """Gets a sequence, with what is already known of the tokens. May raise CacheFullError."""
        if swapped := self._swapped:
            self.sequence = runner.cache.allocate(self.tokens[: swapped.length])
            self.sequence.edited, self.sequence.lag, self._swapped = True, swapped.lag, None
            for page, content in zip(self.sequence.pages, swapped.pages, strict=True):
                runner.backend.page(page)[:] = content
        elif self.sequence not in runner.cache:
            # The last token is always evaluated, since logits are not kept.
            self.sequence = runner.cache.start(self.tokens[: min(len(self.tokens) - 1, self.room)])

    def make_room(self, runner: Runner) -> None:
        """Edits a sequence that has reached its boundary. May raise CacheFullError."""
        if self.window and not self.room:
            dropped = self.window.edit(runner, self.sequence)
            self.dropped += len(self.tokens[dropped])
            del self.tokens[dropped]

    def leave(self, runner: Runner, *, swap: bool) -> None:
        """Frees the pages. Edited cells cannot be computed again, so `swap` keeps a copy of them."""
        sequence = self.sequence
        if sequence not in runner.cache:
            return
        if swap and sequence.edited:
            pages = [runner.backend.page(page).copy() for page in sequence.pages[: pages_for(len(sequence))]]
            self._swapped = _Swapped(len(sequence), sequence.lag, pages)
        runner.cache.publish(sequence, finished=True)
        runner.cache.release(sequence)
        self.sequence = Sequence()
