"""A checkpoint's tensor, and rearrangements of it that read nothing until a run of its first axis is asked for."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from gguf import GGMLQuantizationType
from numpy.typing import NDArray

from forerun.graph.ops import Floats


@dataclass(frozen=True)
class LazyTensor:
    """A method that the shape does not allow raises ValueError at once."""

    shape: tuple[int, ...]
    read: Callable[[slice], Floats]
    type: GGMLQuantizationType | None = None  # one that holds the values exactly, and that the GGUF should keep

    @classmethod
    def vector(cls, length: int, compute: Callable[[], np.ndarray]) -> Self:
        return cls((length,), lambda rows: compute().astype(np.float32)[rows])

    @classmethod
    def stack(cls, parts: Sequence["LazyTensor"]) -> Self:
        whole = slice(0, parts[0].shape[0])
        return cls((len(parts), *parts[0].shape), lambda rows: np.stack([part.read(whole) for part in parts[rows]]))

    def map(self, function: Callable[[Floats], Floats]) -> Self:
        """`function` is given runs of the first axis, and must keep their length."""
        shape = function(np.zeros((0, *self.shape[1:]), np.float32)).shape[1:]
        return replace(self, shape=(self.shape[0], *shape), read=lambda rows: function(self.read(rows)))

    def take(self, order: NDArray[np.intp]) -> Self:
        """These entries of the first axis."""

        def read(rows: slice) -> Floats:
            wanted = order[rows]
            first = int(wanted.min())
            return self.read(slice(first, int(wanted.max()) + 1))[wanted - first]

        return replace(self, shape=(len(order), *self.shape[1:]), read=read)

    def interleaved(self, heads: int) -> Self:
        """In each head, the rows of its two halves in turn: rope's pairs become neighbours."""
        return self.take(np.arange(self.shape[0]).reshape(heads, 2, -1).swapaxes(1, 2).ravel())

    def regroup(self, groups: int, members: int, entries: int, *, start: int = 0, columns: bool = False) -> Self:
        """Sees the rows or columns from `start` on as groups of members of entries, and orders them by member."""
        length = self.shape[columns]
        if start + groups * members * entries != length:
            raise ValueError("the sizes do not make up the axis")
        order = np.r_[:start, np.arange(start, length).reshape(groups, members, entries).swapaxes(0, 1).ravel()]
        return self.map(lambda run: run[:, order]) if columns else self.take(order)

    def split(self, count: int) -> list[Self]:
        """Equal shares of the outputs."""
        if len(self.shape) == 3:
            return [self.map(lambda run, at=at: np.split(run, count, axis=1)[at]) for at in range(count)]  # type: ignore[misc]
        return [self.take(order) for order in np.split(np.arange(self.shape[0]), count)]

    def transposed(self) -> Self:
        """With its last two axes swapped. Any part of a matrix reads all of it."""
        if len(self.shape) != 2:
            return self.map(lambda run: run.swapaxes(1, 2))
        return replace(self, shape=self.shape[::-1], read=lambda rows: self.read(slice(0, self.shape[0])).T[rows])
