"""The pages of layers that see only a window of tokens.

A sequence frees those that its window has left behind. They cannot be computed again one by one, since each layer's
window rests on the one below. So a sequence can go on only from a point whose whole window is there. To provide such
points, a sequence keeps the window at each of its `resume_points`, and leaves what it holds as checkpoints at its end.

A page here is found through the page of the first group that holds the same tokens, its node in the prefix index.
"""

from collections import Counter
from collections.abc import Mapping
from itertools import groupby

from forerun.cache.pool import Pool
from forerun.cache.sequence import Sequence
from forerun.graph.backend import Backend
from forerun.graph.layout import NO_PAGE, PAGE_TOKENS, WINDOW_MARGIN, pages_for

_WINDOWS_APART, _LEAST_APART = 16, 2048  # of the resume points that every long sequence has

Writes = Mapping[Sequence, range]  # the cells that each is about to write


class WindowedPages:
    """One page group. A page with several holders is never written: the writer gets a copy."""

    def __init__(self, backend: Backend, group: int, pool: Pool) -> None:
        self._backend, self.group, self.pool = backend, group, pool
        self.window = backend.layout.groups[group].window
        self._stride = max(_WINDOWS_APART * pages_for(self.window), pages_for(_LEAST_APART))  # in pages
        self._holders: Counter[int] = Counter()  # sequences and checkpoints
        self._known: dict[int, tuple[int, int]] = {}  # by node: a page that someone holds, and how many cells it has
        self._node_of: dict[int, int] = {}
        self._checkpoints: dict[int, list[int]] = {}  # consecutive pages, by the last one's node; oldest first

    def first_page(self, index: int) -> int:
        """The first that the token at `index` sees."""
        return max(index + 1 - self.window, 0) // PAGE_TOKENS

    def reaches(self, table: list[int], length: int) -> bool:
        """Whether a sequence of that length can go on with these pages."""
        end = pages_for(length)
        return end <= len(table) and NO_PAGE not in table[self.first_page(length) : end]

    def completed(self, table: list[int], nodes: list[int], length: int) -> list[int]:
        """A table for the first `length` cells of these nodes, with what others hold where `table` has nothing."""
        pages = (table + [NO_PAGE] * pages_for(length))[: pages_for(length)]
        for at, node in enumerate(nodes[: len(pages)]):
            page, cells = self._known.get(node, (NO_PAGE, 0))
            if pages[at] == NO_PAGE and cells >= min(length - at * PAGE_TOKENS, PAGE_TOKENS):
                pages[at] = page
        return pages

    def assign(self, sequence: Sequence, pages: list[int]) -> None:
        """Gives the sequence a share in these pages, in place of those that it had."""
        table = sequence.tables[self.group]
        self._holders.update(page for page in pages if page != NO_PAGE)
        self._drop(table)
        table[:] = pages

    def cut(self, sequence: Sequence, length: int) -> None:
        table = sequence.tables[self.group]
        self._drop(table[pages_for(length) :])
        del table[pages_for(length) :]

    def is_open(self, sequence: Sequence, length: int, end: int) -> bool:
        """Whether the sequence can write up to `end` within its last page, as it is."""
        table, at = sequence.tables[self.group], length // PAGE_TOKENS
        return (
            end <= (at + 1) * PAGE_TOKENS <= len(table) * PAGE_TOKENS
            and self._holders[table[at]] == 1
            and table[at] not in self._node_of
        )

    def needed(self, writes: Writes) -> int:
        """How many pages `open` will take."""
        missing, writers = 0, Counter[int]()
        for sequence, cells in writes.items():
            wanted = _pages_of(cells)
            held = [page for page in sequence.tables[self.group][wanted.start : wanted.stop] if page != NO_PAGE]
            missing += len(wanted) - len(held)
            writers.update(page for page in held if self._holders[page] > 1)
        # When all of a page's holders write, the last one keeps it.
        return missing + sum(count - (count == self._holders[page]) for page, count in writers.items())

    def open(self, sequence: Sequence, cells: range) -> None:
        """Gives the sequence pages of its own for these cells."""
        table = sequence.tables[self.group]
        for at in _pages_of(cells):
            table += [NO_PAGE] * (at + 1 - len(table))
            if self._holders[shared := table[at]] == 1:
                self._unlist(shared)
                continue
            table[at] = self.pool.take()
            self._holders[table[at]] = 1
            if shared != NO_PAGE:
                self._backend.copy_page(self.group, shared, table[at])
                self._drop([shared])

    def trim(self, sequence: Sequence, index: int) -> None:
        """Frees what the sequence no longer needs, now that it is about to evaluate the token at `index`."""
        table, points = sequence.tables[self.group], sequence.resume_points
        # Within a long batch, the caller may yet commit none of it.
        kept = set(range(self.first_page(len(sequence) - WINDOW_MARGIN), pages_for(len(sequence))))
        for point, margin in [(sequence.pinned, 0), *(points or {}).items()]:
            kept.update(range(self.first_page(point - margin), pages_for(point)))
        for at, page in enumerate(table[: self.first_page(min(index - WINDOW_MARGIN, sequence.anchor))]):
            if page != NO_PAGE and at not in kept:
                regular = (at // self._stride + 1) * self._stride * PAGE_TOKENS
                if points is None or at < self.first_page(regular):
                    table[at] = NO_PAGE
                    self._drop([page])

    def publish(self, sequence: Sequence, at: int) -> None:
        """Lets others find one of its pages for as long as anyone holds it."""
        table, node = sequence.tables[self.group], sequence.pages[at]
        if at >= len(table) or (own := table[at]) == NO_PAGE:
            return
        cells = min(len(sequence) - at * PAGE_TOKENS, PAGE_TOKENS)
        known, known_cells = self._known.get(node, (NO_PAGE, 0))
        if known_cells < cells:
            self._unlist(known)
            self._unlist(own)
            self._known[node], self._node_of[own] = (own, cells), node
        elif known != own and not sequence.pending:  # equal tokens give equal bits, so one copy will do
            table[at] = known
            self._holders[known] += 1
            self._drop([own])

    def checkpoint(self, sequence: Sequence, count: int) -> None:
        """Keeps what it holds of its first `count` pages, in place of the earlier checkpoints on its path."""
        for at in range(count):
            self.publish(sequence, at)
        nodes, table = sequence.pages[:count], sequence.tables[self.group][:count]
        superseded = [page for node in nodes for page in self._checkpoints.pop(node, ())]
        for is_held, run in groupby(zip(nodes, table, strict=False), lambda pair: pair[1] != NO_PAGE):
            if is_held:
                pages = dict(run)
                self._checkpoints[next(reversed(pages))] = list(pages.values())
                self._holders.update(pages.values())
        self._drop(superseded)

    def forget(self, node: int, parent: int | None) -> None:
        """The node leaves the index, so a checkpoint that ended there now ends at its parent."""
        if node in self._known:
            self._unlist(self._known[node][0])
        if pages := self._checkpoints.pop(node, None):
            if parent is not None and len(pages) - 1 > len(self._checkpoints.get(parent, ())):
                pages, self._checkpoints[parent] = [*self._checkpoints.get(parent, ()), pages[-1]], pages[:-1]
            self._drop(pages)

    def evict(self) -> bool:
        """Forgets the oldest checkpoint, if there is one."""
        if not self._checkpoints:
            return False
        self._drop(self._checkpoints.pop(next(iter(self._checkpoints))))
        return True

    def audit(self, sequences: set[Sequence]) -> None:
        tables = [*(sequence.tables[self.group] for sequence in sequences), *self._checkpoints.values()]
        held = Counter(page for table in tables for page in table if page != NO_PAGE)
        listed = {page: node for node, (page, _) in self._known.items()}
        if held != self._holders or listed != self._node_of or not listed.keys() <= held.keys():
            raise AssertionError("the cache has lost count of its windowed pages")
        self.pool.audit(set(held))

    def _unlist(self, page: int) -> None:
        if page in self._node_of:
            del self._known[self._node_of.pop(page)]

    def _drop(self, pages: list[int]) -> None:
        for page in reversed(pages):
            if page != NO_PAGE:
                self._holders[page] -= 1
                if not self._holders[page]:
                    del self._holders[page]
                    self._unlist(page)
                    self.pool.give(page)


def _pages_of(cells: range) -> range:
    return range(cells.start // PAGE_TOKENS, pages_for(cells.stop)) if cells else range(0)
