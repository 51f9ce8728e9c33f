"""Copies a sequence out of the pool and back, for one whose cells were edited and so cannot be computed again."""

from forerun.cache.pages import Cache
from forerun.cache.sequence import Sequence
from forerun.graph.layout import NO_PAGE, pages_for


class SwappedSequence:
    def __init__(self, cache: Cache, sequence: Sequence) -> None:
        self._tokens, self._scope = sequence.tokens[:], sequence.scope
        self._lag, self._pinned = sequence.lag, sequence.pinned
        self._pages = [
            {
                at: cache.backend.read_page(group, page)
                for at, page in enumerate(table[: pages_for(len(sequence))])
                if page != NO_PAGE
            }
            for group, table in enumerate(sequence.tables)
        ]

    def restore(self, cache: Cache) -> Sequence:
        """May raise CacheFullError."""
        sequence = cache.allocate(self._tokens, self._scope, self._pages[1:])
        sequence.edited, sequence.resume_points, sequence.lag, sequence.pinned = True, None, self._lag, self._pinned
        for group, contents in enumerate(self._pages):
            for at, content in contents.items():
                cache.backend.write_page(group, sequence.tables[group][at], content)
        return sequence
