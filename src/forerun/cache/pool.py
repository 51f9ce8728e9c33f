"""Numbers for blocks of a backend's memory: the pages of one group, or the slots of recurrent state."""

from collections.abc import Callable, Iterable


class Pool:
    """A block takes host memory from its first use until it is discarded, so free blocks are used again first."""

    def __init__(self, count: int, block_bytes: int, discard: Callable[[int], None]) -> None:
        self.count, self._block_bytes, self._discard = count, block_bytes, discard
        self.peak = 0  # the most that were ever in use at once; no block from this number on has been touched
        self._free: list[int] = []
        self._discarded: list[int] = []

    @property
    def used(self) -> int:
        return self.peak - len(self._free) - len(self._discarded)

    @property
    def available(self) -> int:
        return self.count - self.used

    @property
    def resident(self) -> int:
        return (self.peak - len(self._discarded)) * self._block_bytes

    def cost(self, blocks: int) -> int:
        """The bytes that taking so many would add."""
        return max(blocks - len(self._free), 0) * self._block_bytes

    def take(self) -> int:
        if unused := self._free or self._discarded:
            return unused.pop()
        self.peak += 1
        return self.peak - 1

    def give(self, block: int) -> None:
        self._free.append(block)

    def discard_one(self, *, keep: int = 0) -> bool:
        """Gives the system a free block's memory, if more than `keep` are free."""
        if len(self._free) <= keep or not self._block_bytes:
            return False
        self._discarded.append(self._free.pop())
        self._discard(self._discarded[-1])
        return True

    def audit(self, used: Iterable[int]) -> None:
        if sorted([*used, *self._free, *self._discarded]) != [*range(self.peak)] or self.peak > self.count:
            raise AssertionError("the cache has lost count of its pages or states")
