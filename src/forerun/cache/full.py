"""The pages of layers that see all tokens, and the prefix index over them.

A page is held by sequences, by the prefix index, or by both. A page with several holders is never written: a sequence
that is about to write to one gets a copy.
"""

from collections import Counter
from collections.abc import Iterable, Mapping

from forerun.cache.pool import Pool
from forerun.cache.prefixes import PrefixIndex
from forerun.cache.sequence import Sequence
from forerun.cache.windowed import WindowedPages
from forerun.graph.backend import Backend
from forerun.graph.layout import PAGE_TOKENS, pages_for
from forerun.graph.prompt import EMBEDDED


class FullPages:
    """The first page group. The windowed groups are told when a page enters or leaves the index."""

    def __init__(self, backend: Backend, pool: Pool, windowed: list[WindowedPages]) -> None:
        self._backend, self.pool, self._windowed = backend, pool, windowed
        self.users: Counter[int] = Counter()  # how many sequences hold a page
        self.index = PrefixIndex()

    def cut(self, sequence: Sequence, length: int) -> None:
        self._drop(sequence.pages[pages_for(length) :])
        del sequence.pages[pages_for(length) :]
        sequence.published = min(sequence.published, length // PAGE_TOKENS)

    def is_open(self, sequence: Sequence, end: int) -> bool:
        """Whether `open` would have nothing to do."""
        return end <= len(sequence.pages) * PAGE_TOKENS and self._page_to_copy(sequence) is None

    def needed(self, ends: Mapping[Sequence, int]) -> int:
        """How many pages `open` will take."""
        count = sum(max(pages_for(end) - len(sequence.pages), 0) for sequence, end in ends.items())
        if shared := [page for page in map(self._page_to_copy, ends) if page is not None]:
            # When all of a page's holders write, the last one keeps it.
            count += sum(n - (n == self.users[page] and page not in self.index) for page, n in Counter(shared).items())
        return count

    def open(self, sequence: Sequence, end: int) -> None:
        """Gives the sequence pages of its own from its length up to `end`."""
        if self._page_to_copy(sequence) is not None:
            self.unshare(sequence, len(sequence) // PAGE_TOKENS)
        sequence.pages += [self._allocate() for _ in range(len(sequence.pages), pages_for(end))]

    def claim(self, page: int) -> bool:
        """Makes a page its one user's own, if that takes no copy."""
        if self.users[page] == 1 and self.index.is_leaf(page):
            self.forget(page)
        return self.users[page] == 1 and page not in self.index

    def unshare(self, sequence: Sequence, at: int) -> None:
        shared, sequence.pages[at] = sequence.pages[at], self._allocate()
        self._backend.copy_page(0, shared, sequence.pages[at])
        self._drop([shared])

    def publish(self, sequence: Sequence, count: int) -> int:
        """Puts the sequence's first `count` pages in the index. Returns how many are there."""
        for at in range(sequence.published, count):
            tokens = tuple(sequence.tokens.ids[at * PAGE_TOKENS : (at + 1) * PAGE_TOKENS])
            if EMBEDDED in tokens:
                return at
            parent, own = sequence.pages[at - 1] if at else sequence.scope, sequence.pages[at]
            shared, known = self.index.closest(parent, tokens)
            if shared == len(tokens):  # equal tokens give equal bits, so one copy will do
                sequence.pages[at] = known
                self.users[known] += 1
                self._drop([own])
            else:
                if shared and shared == self.index.length(known):
                    self.forget(known)  # the end of an earlier turn, which this page extends
                if own in self.index:
                    self.forget(own)  # a shorter fork has published it
                self.index.add(parent, tokens, own)
            for group in self._windowed:
                group.publish(sequence, at)
            sequence.published += len(tokens) == PAGE_TOKENS
        return count

    def evict(self) -> bool:
        """Frees the page that was used longest ago, if there is one that no sequence holds."""
        return self._forget_first(page for page in self.index.leaves() if page not in self.users)

    def spare_a_copy(self, writers: Iterable[Sequence]) -> bool:
        """Takes out of the index a page that only its presence there forces a writer to copy."""
        copied = {page for page in map(self._page_to_copy, writers) if page is not None and self.users[page] == 1}
        return self._forget_first(page for page in self.index.leaves() if page in copied)

    def forget(self, leaf: int) -> None:
        parent = self.index.remove(leaf)
        for group in self._windowed:
            group.forget(leaf, parent if isinstance(parent, int) else None)
        if leaf not in self.users:
            self.pool.give(leaf)

    def audit(self, sequences: set[Sequence]) -> None:
        if Counter(page for sequence in sequences for page in sequence.pages) != self.users:
            raise AssertionError("the cache has lost count of its pages")
        self.pool.audit({*self.users, *self.index})

    def _forget_first(self, leaves: Iterable[int]) -> bool:
        if (leaf := next(iter(leaves), None)) is not None:
            self.forget(leaf)
        return leaf is not None

    def _page_to_copy(self, sequence: Sequence) -> int | None:
        at, used = divmod(len(sequence), PAGE_TOKENS)
        if used and (self.users[page := sequence.pages[at]] > 1 or page in self.index):
            return page
        return None

    def _allocate(self) -> int:
        page = self.pool.take()
        self.users[page] = 1
        return page

    def _drop(self, pages: list[int]) -> None:
        for page in reversed(pages):
            self.users[page] -= 1
            if not self.users[page]:
                del self.users[page]
                if page not in self.index:
                    self.pool.give(page)
