"""Who owns which KV page. The bytes are the backend's.

A page is held by sequences, by the prefix index, or by both. A page with several holders is never written: a sequence
that is about to write to one gets a copy.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import chain, takewhile

from forerun.cache.prefixes import PrefixIndex
from forerun.cache.scope import EVERYONE, Scope
from forerun.cache.sequence import Sequence
from forerun.cache.states import States
from forerun.errors import CacheFullError, InputError
from forerun.graph.backend import PAGE_TOKENS, pages_for
from forerun.graph.prompt import EMBEDDED, Prompt
from forerun.graph.state import State


class Cache:
    def __init__(
        self,
        page_count: int,
        copy_page: Callable[[int, int], None],
        states: States | None = None,
        spare: int | None = None,
    ) -> None:
        """With `spare`, old prefixes get only that many pages beyond the most that sequences have held at once."""
        self._page_count, self._copy_page = page_count, copy_page
        self._spare, self._most_held = spare, 0
        self.states = states or States()
        self._users: Counter[int] = Counter()  # how many sequences hold a page
        self._index = PrefixIndex()
        self._free = list(reversed(range(page_count)))  # a stack, so that memory already touched is used first
        self._sequences: set[Sequence] = set()

    def __contains__(self, sequence: Sequence) -> bool:
        return sequence in self._sequences

    @property
    def held(self) -> int:
        """How many pages sequences hold."""
        return len(self._users)

    def start(self, prefix: Prompt | None = None, scope: Scope = EVERYONE) -> Sequence:
        """A new sequence, with as much of `prefix` committed as every layer can go on from."""
        prefix = prefix or Prompt()
        pages, length = self._index.match(prefix, scope)
        length, state = self.states.resumable(prefix[:length], scope)
        return self._share(scope, prefix[:length], pages, length // PAGE_TOKENS, state)

    def known(self, prefix: Prompt, scope: Scope) -> int:
        """How much of `prefix` has its cells in the index."""
        return self._index.match(prefix, scope)[1]

    def forget(self, prefix: Prompt, scope: Scope) -> None:
        """Takes out of the index as much of `prefix` as no other text there goes on from."""
        for page in takewhile(self._index.is_leaf, reversed(self._index.match(prefix, scope)[0])):
            self._forget(page)

    def fork(self, sequence: Sequence) -> Sequence:
        """A new sequence with the same committed tokens. No bytes are copied until one of the two grows."""
        return self._share(sequence.scope, sequence.tokens[:], sequence.pages, sequence.published, sequence.state)

    def reserve(self, ends: Mapping[Sequence, int]) -> None:
        """Lets each sequence write from its committed length up to its end, or raises and changes none of them."""
        while self._pages_needed(ends) > len(self._free):
            self._evict(ends)
        for sequence in ends:
            self.states.reserve(sequence)
        for sequence, end in ends.items():
            if self._page_to_copy(sequence) is not None:
                self._unshare(sequence, len(sequence) // PAGE_TOKENS)
            sequence.pages += [self._allocate() for _ in range(len(sequence.pages), pages_for(end))]
        if self._spare is not None:
            self._most_held = max(self._most_held, self.held)
            self._shrink_to(self._most_held + self._spare)

    def edit(self, sequence: Sequence, first: int) -> None:
        """Lets a sequence rewrite its cells from index `first` on. It will publish no more pages."""
        for at in reversed(range(first // PAGE_TOKENS, len(sequence.pages))):
            page = sequence.pages[at]
            if self._users[page] == 1 and self._index.is_leaf(page):
                self._forget(page)
            elif self._users[page] > 1 or page in self._index:
                while not self._free:
                    self._evict(())
                self._unshare(sequence, at)
            sequence.published = min(sequence.published, at)
        sequence.edited = True

    def allocate(self, tokens: Prompt, scope: Scope = EVERYONE) -> Sequence:
        """A new sequence with these tokens committed, whose pages the caller must fill."""
        sequence = self.start(scope=scope)
        try:
            self.reserve({sequence: len(tokens)})
        except CacheFullError:
            self.release(sequence)
            raise
        sequence.tokens = tokens[:]
        return sequence

    def commit(self, sequence: Sequence, count: int) -> None:
        """Keeps the first `count` pending tokens and forgets the others."""
        if not 0 <= count <= len(sequence.pending):
            raise InputError(f"cannot commit {count} tokens: {len(sequence.pending)} are decoded and not committed")
        sequence.tokens += sequence.pending[:count]
        sequence.pending = Prompt()

    def truncate(self, sequence: Sequence, length: int) -> None:
        sequence.cut(length)
        self._drop(sequence.pages[pages_for(length) :])
        del sequence.pages[pages_for(length) :]
        sequence.pending = Prompt()
        sequence.published = min(sequence.published, length // PAGE_TOKENS)

    def publish(self, sequence: Sequence, *, finished: bool = False) -> None:
        """Offers the sequence's full pages to later ones. With `finished`, its last page and its state too."""
        if finished:
            self.states.checkpoint(sequence)
        while sequence.published < (pages_for(len(sequence)) if finished else len(sequence) // PAGE_TOKENS):
            at = sequence.published
            tokens = tuple(sequence.tokens.ids[at * PAGE_TOKENS : (at + 1) * PAGE_TOKENS])
            if sequence.edited or EMBEDDED in tokens:
                break
            parent, own = sequence.pages[at - 1] if at else sequence.scope, sequence.pages[at]
            shared, known = self._index.closest(parent, tokens)
            if shared == len(tokens):  # equal tokens give equal bits, so one copy will do
                sequence.pages[at] = known
                self._users[known] += 1
                self._drop([own])
            else:
                if shared and shared == self._index.length(known):
                    self._forget(known)  # the end of an earlier turn, which this page extends
                self._index.add(parent, tokens, own)
            sequence.published += 1

    def release(self, sequence: Sequence) -> None:
        """Ends a sequence. What it has published stays until its room is needed."""
        self._index.touch(sequence.pages)
        self.truncate(sequence, 0)
        self.states.assign(sequence, None)
        self._sequences.discard(sequence)

    def audit(self) -> int:
        """Checks that every page is accounted for, and returns how many are held by sequences."""
        held = Counter(page for sequence in self._sequences for page in sequence.pages)
        unused = [page for page in range(self._page_count) if page not in held and page not in self._index]
        if held != self._users or sorted(self._free) != unused:
            raise AssertionError("the cache has lost count of its pages")
        self.states.audit(self._sequences)
        return len(held)

    def _share(self, scope: Scope, tokens: Prompt, pages: list[int], published: int, state: State | None) -> Sequence:
        sequence = Sequence(scope)
        sequence.tokens, sequence.pages, sequence.published = tokens, pages[: pages_for(len(tokens))], published
        self._users.update(sequence.pages)
        self.states.assign(sequence, state)
        self._sequences.add(sequence)
        return sequence

    def _page_to_copy(self, sequence: Sequence) -> int | None:
        at, used = divmod(len(sequence), PAGE_TOKENS)
        if used and (self._users[page := sequence.pages[at]] > 1 or page in self._index):
            return page
        return None

    def _pages_needed(self, ends: Mapping[Sequence, int]) -> int:
        writers = Counter(page for page in map(self._page_to_copy, ends) if page is not None)
        # When all of a page's holders write, the last one keeps it.
        copies = sum(n - (n == self._users[page] and page not in self._index) for page, n in writers.items())
        return copies + sum(max(pages_for(end) - len(sequence.pages), 0) for sequence, end in ends.items())

    def _evict(self, writers: Iterable[Sequence]) -> None:
        """Forgets the least recently used page. Failing that, one that only forces a writer to make a copy."""
        copied = {page for page in map(self._page_to_copy, writers) if page is not None and self._users[page] == 1}
        victim = next(chain(self._unused(), (page for page in self._index.leaves() if page in copied)), None)
        if victim is None:
            size = self._page_count * PAGE_TOKENS
            raise CacheFullError(f"the KV cache of {size} tokens is full: release a sequence or raise its cap")
        self._forget(victim)

    def _shrink_to(self, pages: int) -> None:
        while self._page_count - len(self._free) > pages and (victim := next(self._unused(), None)) is not None:
            self._forget(victim)

    def _unused(self) -> Iterator[int]:
        """The pages that can be freed, least recently used first."""
        return (page for page in self._index.leaves() if page not in self._users)

    def _unshare(self, sequence: Sequence, at: int) -> None:
        shared, sequence.pages[at] = sequence.pages[at], self._allocate()
        self._copy_page(shared, sequence.pages[at])
        self._drop([shared])

    def _forget(self, leaf: int) -> None:
        self._index.remove(leaf)
        if leaf not in self._users:
            self._free.append(leaf)

    def _allocate(self) -> int:
        page = self._free.pop()
        self._users[page] = 1
        return page

    def _drop(self, pages: list[int]) -> None:
        for page in reversed(pages):
            self._users[page] -= 1
            if not self._users[page]:
                del self._users[page]
                if page not in self._index:
                    self._free.append(page)
