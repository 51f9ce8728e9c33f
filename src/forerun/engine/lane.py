"""A text that a request evaluates, and the cells that it has for it."""

import sys
from collections.abc import Container
from concurrent.futures import Future
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from forerun.cache.scope import EVERYONE, Scope
from forerun.cache.sequence import Sequence
from forerun.engine.windows import Window
from forerun.graph.backend import pages_for
from forerun.graph.batch import Batch
from forerun.graph.chunks import Kind
from forerun.graph.ops import Floats
from forerun.graph.prompt import Prompt
from forerun.graph.state import LOGGED_ROWS
from forerun.runner import Runner

_CHECKPOINT_EVERY = 2048  # tokens of a prompt


@dataclass(frozen=True)
class _Swapped:
    length: int
    lag: int
    pages: list[NDArray[np.uint8]]


class Lane:
    """A request has one, or two under guidance. `tokens` is always at least one ahead of the sequence."""

    def __init__(
        self,
        prompt: Prompt,
        window: Window | None = None,
        message_ends: Container[int] = (),
        scope: Scope = EVERYONE,
    ) -> None:
        self.tokens, self.window, self.scope, self._message_ends = Prompt(prompt), window, scope, message_ends
        self.reusable = sys.maxsize  # the most that it may take from the cache
        self._marks: list[int] = []  # the lengths ahead at which a recurrent state is to be kept, descending
        self.dropped = 0  # tokens that shifts have taken out
        self.sequence = Sequence()  # in the cache from `enter` to `leave`
        self._swapped: _Swapped | None = None
        self._encodings: dict[int, Future[Floats]] = {}  # of the chunks that come next, by their ids

    @property
    def backlog(self) -> int:
        return len(self.tokens.ids) - len(self.sequence)

    @property
    def room(self) -> int:
        """The most rows that its next span may have."""
        return (self.window.boundary(self.sequence.lag) if self.window else sys.maxsize) - len(self.sequence)

    @property
    def stride(self) -> int:
        """The most rows of its prompt that it should evaluate at once."""
        return min(self.room, self._marks[-1] - len(self.sequence)) if self._marks else self.room

    @property
    def moved(self) -> bool:
        """Whether a shift or self-extend has made it something other than the text that it was given."""
        return self.sequence.edited or bool(self.dropped)

    def fitting(self, rows: int) -> int:
        """`rows`, or the nearest count that does not end within a chunk whose cells are evaluated together."""
        end = len(self.sequence) + rows
        for start, chunk in self.tokens.chunks_within(end, end + 1).items():
            if chunk.kind != Kind.CAUSAL and start < end:
                return start - len(self.sequence) or chunk.length
        return rows

    def encode_ahead(self, rows: int) -> list[Future[Floats]]:
        """Starts to encode the chunks among its next rows, and lets go of any others."""
        ahead = self.tokens.chunks_within(len(self.sequence), len(self.sequence) + rows)
        chunks = {chunk.id: chunk for chunk in ahead.values()}
        started, self._encodings = self._encodings, {}
        for key, chunk in chunks.items():
            self._encodings[key] = started.pop(key) if key in started else chunk.encode(self.scope.owner)
        for unneeded in started.values():
            unneeded.cancel()
        return list(self._encodings.values())

    def add_to(self, batch: Batch, rows: int, draft: list[int], outputs: int) -> None:
        """Adds its next rows and a draft. The last `outputs` of these want logits."""
        ids, at, end = self.tokens.ids, len(self.sequence), len(self.sequence) + rows
        for start, chunk in self.tokens.chunks_within(at, end).items() if self._encodings else ():
            if at < start:
                batch.add(self.sequence, ids[at:start], 0)
            cells = range(max(at - start, 0), min(end - start, chunk.length))
            batch.add_cells(self.sequence, chunk, cells, self._encodings[chunk.id].result())
            at = start + cells.stop
        if at < end:
            batch.add(self.sequence, ids[at:end] + draft, outputs)

    def enter(self, runner: Runner) -> None:
        """Gets a sequence, with what is already known of the tokens. May raise CacheFullError."""
        if swapped := self._swapped:
            self.sequence = runner.cache.allocate(self.tokens[: swapped.length], self.scope)
            self.sequence.edited, self.sequence.lag, self._swapped = True, swapped.lag, None
            for page, content in zip(self.sequence.pages, swapped.pages, strict=True):
                runner.backend.write_page(page, content)
        elif self.sequence not in runner.cache:
            # The last token is always evaluated, since logits are not kept.
            most = self.tokens.boundary(min(len(self.tokens) - 1, self.room, self.reusable))
            self.sequence = runner.cache.start(self.tokens[:most], self.scope)
            self._marks = self._choose_marks(runner) if runner.cache.states else []

    def make_room(self, runner: Runner) -> None:
        """Edits a sequence that has reached its boundary. May raise CacheFullError."""
        if self.window and not self.room:
            dropped = self.window.edit(runner, self.sequence)
            self.dropped += len(self.tokens[dropped])
            del self.tokens[dropped]
            self._marks = []

    def commit(self, runner: Runner, count: int) -> None:
        runner.cache.commit(self.sequence, count)
        runner.cache.publish(self.sequence)
        if self.backlog <= 1:
            self._encodings = {}
        self.reusable = max(self.reusable, len(self.sequence))  # what it has evaluated itself, should it be preempted
        while self._marks and self._marks[-1] <= len(self.sequence):
            self._marks.pop()
            runner.cache.states.checkpoint(self.sequence)

    def leave(self, runner: Runner, *, swap: bool) -> None:
        """Frees the pages. Edited cells cannot be computed again, so `swap` keeps a copy of them."""
        sequence = self.sequence
        self.encode_ahead(0)
        if sequence not in runner.cache:
            return
        if swap and sequence.edited:
            pages = [runner.backend.read_page(page) for page in sequence.pages[: pages_for(len(sequence))]]
            self._swapped = _Swapped(len(sequence), sequence.lag, pages)
        runner.cache.publish(sequence, finished=True)
        runner.cache.release(sequence)
        self.sequence = Sequence()

    def _choose_marks(self, runner: Runner) -> list[int]:
        """Where a later prompt is likely to part from this one.

        That is where this one parts from an earlier one, after the first message, before the last, and near the end.
        A checkpoint also serves for the few tokens before it, so a mark that close to the next is not worth a step.
        """
        end, messages = (
            len(self.tokens),
            [at + 1 for at, token in enumerate(self.tokens) if token in self._message_ends],
        )
        likely = {
            runner.cache.known(self.tokens, self.scope),
            *messages[:1],
            *messages[-2:-1],
            *range(0, end, _CHECKPOINT_EVERY),
        }
        marks = [end]
        for mark in sorted((self.tokens.boundary(mark) for mark in likely), reverse=True):
            if len(self.sequence) + LOGGED_ROWS < mark < marks[-1] - LOGGED_ROWS:
                marks.append(mark)
        return marks
