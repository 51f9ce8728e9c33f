"""A list of tokens and media chunks whose keys and values are in the cache."""

import sys

from forerun.cache.scope import EVERYONE, Scope
from forerun.errors import InputError
from forerun.graph.chunks import Kind, Position
from forerun.graph.prompt import Prompt
from forerun.graph.state import State


class Sequence:
    """Made and changed by a `Cache`. Its length is the number of committed cells."""

    def __init__(self, scope: Scope = EVERYONE, groups: int = 1) -> None:
        self.scope = scope
        self.tokens = Prompt()  # the committed cells; the last chunk may still be coming in
        self.pending = Prompt()  # evaluated by the last step, and not yet committed
        self.tables: list[list[int]] = [[] for _ in range(groups)]  # of pages, for each group
        self.pages = self.tables[0]  # enough for both lists, and perhaps reserved further ahead
        self.published = 0  # how many of the first pages are in the prefix index
        self.grown = False  # it has cells that it did not take from the index
        self.edited = False  # its cells were moved, so they are no longer what its tokens alone would give
        self.lag = 0  # the positions that self-extend has saved
        self.state: State | None = None  # of recurrent layers; it may be behind or ahead of the committed tokens
        self.fallback: State | None = None  # a checkpoint that is kept for this sequence to step back to
        # The lengths whose windows it keeps, beside the regular ones, each with how many tokens before it are covered
        # too. None if it keeps no more than it needs.
        self.resume_points: dict[int, int] | None = {}
        self.anchor = sys.maxsize  # it keeps every window from this length on, while memory lasts
        self.pinned = 0  # the length whose window it keeps in any case, because a shift will need it

    @property
    def next_position(self) -> Position:
        if not self.tokens.chunks:
            return Position(len(self) - self.lag)
        whole = (chunk for start, chunk in self.tokens.chunks.items() if start + chunk.length <= len(self))
        return Position(len(self) - self.lag - sum(chunk.length - chunk.positions for chunk in whole))

    @property
    def source_length(self) -> int:
        first = self.tokens.chunks.get(0)
        return first.length if first and first.kind == Kind.SOURCE else 0

    @property
    def scales(self) -> tuple[float, ...] | None:
        return self.scope.scales

    def view(self, length: int) -> "Sequence":
        """Its first tokens over the same pages and state, for a batch that evaluates the others again."""
        earlier = Sequence(self.scope)
        earlier.tokens, earlier.tables, earlier.state = self.tokens[:length], self.tables, self.state
        return earlier

    def cut(self, length: int) -> None:
        if not 0 <= length <= len(self):
            raise InputError(f"cannot cut a sequence of {len(self)} tokens to {length}")
        if (start := self.tokens.boundary(length)) != length:
            raise InputError(f"cannot cut a sequence at {length}, within the image that starts at {start}")
        del self.tokens[length:]

    def __len__(self) -> int:
        return len(self.tokens.ids)

    def __bool__(self) -> bool:
        return True
