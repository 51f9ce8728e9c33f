"""A list of tokens and media chunks whose keys and values are in the cache."""

from forerun.cache.scope import EVERYONE, Scope
from forerun.errors import InputError
from forerun.graph.chunks import Cell, Chunk, Index, Kind, Position, boundary, has_chunks
from forerun.graph.state import State


class Sequence:
    """Made and changed by a `Cache`. Its length is the number of committed cells."""

    def __init__(self, scope: Scope = EVERYONE) -> None:
        self.scope = scope
        self._tokens: list[int] = []
        self.chunks: dict[Index, Chunk] = {}  # by their first cell, in order; the last may still be coming in
        self.pending: list[int] = []  # evaluated by the last step, and not yet committed
        self.pages: list[int] = []  # enough for both lists, and perhaps reserved further ahead
        self.published = 0  # how many of the first pages are in the prefix index
        self.edited = False  # its cells were moved, so they are no longer what its tokens alone would give
        self.lag = 0  # the positions that self-extend has saved
        self.state: State | None = None  # of recurrent layers; it may be behind or ahead of the committed tokens
        self.fallback: State | None = None  # a checkpoint that is kept for this sequence to step back to

    @property
    def tokens(self) -> list[int]:
        """An entry for each committed cell."""
        return self._tokens

    @tokens.setter
    def tokens(self, entries: list[int]) -> None:
        self._tokens, self.chunks = [], {}
        self.extend(entries)

    @property
    def next_position(self) -> Position:
        whole = (chunk for start, chunk in self.chunks.items() if start + chunk.length <= len(self))
        return Position(len(self) - self.lag - sum(chunk.length - chunk.positions for chunk in whole))

    @property
    def source_length(self) -> int:
        first = self.chunks.get(Index(0))
        return first.length if first and first.kind == Kind.SOURCE else 0

    @property
    def scales(self) -> tuple[float, ...] | None:
        return self.scope.scales

    def extend(self, entries: list[int]) -> None:
        for index, entry in enumerate(entries if has_chunks(entries) else (), len(self)):
            if isinstance(entry, Cell) and not entry.offset:
                self.chunks[Index(index)] = entry.chunk
        self._tokens += entries

    def cut(self, length: int) -> None:
        if not 0 <= length <= len(self):
            raise InputError(f"cannot cut a sequence of {len(self)} tokens to {length}")
        if (start := boundary(self._tokens, length)) != length:
            raise InputError(f"cannot cut a sequence at {length}, within the image that starts at {start}")
        del self._tokens[length:]
        self.chunks = {start: chunk for start, chunk in self.chunks.items() if start < length}

    def __len__(self) -> int:
        return len(self._tokens)

    def __bool__(self) -> bool:
        return True
