"""Two ways to go on past what positions allow. Both edit a sequence's cells when it reaches a boundary.

No span crosses a boundary, so an edit comes at the same token however the work was cut into steps.
"""

from dataclasses import dataclass

from forerun.cache.pages import Cache
from forerun.cache.sequence import Sequence
from forerun.errors import InputError


@dataclass(frozen=True)
class Shift:
    """When the context is full, drops the older half of what follows the first `keep` tokens."""

    n_ctx: int
    keep: int
    moves_cells: bool = True  # if not, the newer half is evaluated again
    discard: int = 0  # how many to drop, if not half

    def __post_init__(self) -> None:
        if self.keep > self.n_ctx - 3:
            raise InputError(f"keeping {self.keep} tokens leaves nothing to drop from a context of {self.n_ctx}")

    def boundary(self, lag: int) -> int:
        return self.n_ctx - 1

    def pinned(self, sliding_window: int) -> int:
        """The length whose window a sequence must keep, if a shift brings the kept tokens back into view."""
        left = self.n_ctx - 1 - self.keep - self._count(self.n_ctx - 1)
        return self.keep if left < sliding_window or not self.moves_cells else 0

    def edit(self, cache: Cache, sequence: Sequence) -> slice:
        """Returns the tokens that it dropped."""
        count = self._count(len(sequence))
        if self.moves_cells:
            cache.drop_cells(sequence, self.keep, count)
        else:
            cache.truncate(sequence, self.keep)
        return slice(self.keep, self.keep + count)

    def _count(self, length: int) -> int:
        return min(self.discard, length - self.keep) or (length - self.keep) // 2


@dataclass(frozen=True)
class SelfExtend:
    """Divides the positions of each finished group of `width` tokens by `factor`. No cell is freed."""

    factor: int
    width: int

    def __post_init__(self) -> None:
        if self.width % self.factor:
            raise InputError(f"the self-extend width {self.width} must be a multiple of its factor {self.factor}")

    def boundary(self, lag: int) -> int:
        return (lag // self._saved + 1) * self.width

    def pinned(self, sliding_window: int) -> int:
        return 0

    def edit(self, cache: Cache, sequence: Sequence) -> slice:
        first = len(sequence) - self.width
        cache.edit(sequence, first)
        deltas = [index // self.factor - (index - sequence.lag) for index in range(first, len(sequence))]
        cache.backend.move_cells(0, sequence.pages, first, first, deltas)
        sequence.lag += self._saved
        return slice(0)

    @property
    def _saved(self) -> int:
        """The positions that a group gives up."""
        return self.width - self.width // self.factor


Window = Shift | SelfExtend


def without_edits(window: Window | None) -> Window | None:
    """Cells that came from an encoder cannot be moved, so a text that has any ends when the context is full."""
    if isinstance(window, SelfExtend):
        raise InputError("self-extend does not work with images, or with an encoder-decoder model")
    return None
