"""Media in a list of tokens.

A list has an entry for each KV cell: a token's id, or a `Cell` of a chunk. A cell is a negative number that its chunk's
content decides, so whatever compares lists of ids compares media too.

An index counts cells, and a position is what rope sees. They part after a picture that is laid out as a grid.
"""

from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from enum import IntEnum
from hashlib import sha256
from typing import NewType, Self

import numpy as np
from numpy.typing import NDArray

from forerun.errors import InputError
from forerun.graph.ops import Floats
from forerun.text.tokens import common_length

Index = NewType("Index", int)
Position = NewType("Position", int)
Places = NDArray[np.int32]  # (rows, 3): the parts of each row's position


class Kind(IntEnum):
    """What a chunk's rows are. Saved states hold these numbers."""

    CAUSAL = 0  # embeddings, each of which sees those before it
    MUTUAL = 1  # embeddings that all see each other, and so are evaluated together
    SOURCE = 2  # an encoder's keys and values for cross-attention, which open a sequence and are only stored


def _absent(owner: int) -> "Future[Floats]":
    raise InputError("a saved state holds only the cells of an image or an encoded text: give it again")


@dataclass(frozen=True, eq=False)
class Chunk:
    """Cells that come from one run of an encoder."""

    id: int
    length: int
    kind: Kind = Kind.CAUSAL
    columns: int = 0  # of its grid, if its positions have parts
    encode: Callable[[int], "Future[Floats]"] = _absent  # starts to make its rows, for an owner
    text: Sequence[int] = ()  # what a drafter may read in its place

    @property
    def positions(self) -> int:
        """How far it advances the position."""
        return max(self.columns, self.length // self.columns) if self.columns else self.length

    def cells(self) -> list[int]:
        return [Cell(self, offset) for offset in range(self.length)]

    def places(self, origin: Position) -> Places | None:
        """None if its cells advance like text."""
        if not self.columns:
            return None
        rows, columns = np.divmod(np.arange(self.length, dtype=np.int32), self.columns)
        return np.array([0 * rows + origin, rows + origin, columns + origin], np.int32).T


class Cell(int):
    chunk: Chunk
    offset: int

    def __new__(cls, chunk: Chunk, offset: int) -> Self:
        cell = super().__new__(cls, chunk.id)
        cell.chunk, cell.offset = chunk, offset
        return cell


def content_id(*parts: bytes) -> int:
    """A chunk's id: 62 bits of a hash, below -1."""
    return -2 - (int.from_bytes(sha256(b"".join(sha256(part).digest() for part in parts)).digest()[:8]) >> 2)


def boundary(entries: Sequence[int], index: int) -> Index:
    """The nearest place at or before `index` where the list can be cut."""
    entry = entries[index] if index < len(entries) else None
    return Index(index - entry.offset if isinstance(entry, Cell) else index)


def common_prefix(first: Sequence[int], second: Sequence[int]) -> Index:
    """Chunks match only whole."""
    length = common_length(first, second)
    return min(boundary(first, length), boundary(second, length))


def has_chunks(entries: Sequence[int]) -> bool:
    return min(entries, default=0) < -1


def text_of(entries: Iterable[int], *, sources: bool = False) -> list[int]:
    """The ids of the text. With `sources`, those of a text that was encoded too."""
    ids: list[int] = []
    for entry in entries:
        if not isinstance(entry, Cell):
            ids.append(entry)
        elif sources and not entry.offset:
            ids += entry.chunk.text
    return ids
