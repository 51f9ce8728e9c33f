"""The cache against a backend whose cells hold the prefix that was written to them."""

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from forerun import CacheFullError
from forerun.cache import windowed
from forerun.cache.pages import Cache
from forerun.graph.layout import NO_PAGE, CacheLayout, PageGroup
from forerun.graph.prompt import Prompt

runs = st.lists(st.tuples(st.integers(0, 1), st.sampled_from([1, 3, 31, 32, 64])), max_size=4).map(
    lambda pairs: Prompt(token for token, count in pairs for _ in range(count))
)


class Ledger:
    """A page takes one byte."""

    copy_state = discard_state = None

    def __init__(self, pages, windows=(), cap=None):
        groups = [PageGroup(window, pages, 1, 1) for window in (0, *windows)]
        cap = cap or pages * len(groups)
        self.layout = CacheLayout(groups, [], 256, cap, promised=cap)
        self.cells = [[[None] * 64 for _ in range(pages)] for _ in groups]

    def copy_page(self, group, source, target):
        self.cells[group][target] = self.cells[group][source][:]

    def discard_page(self, group, index):
        self.cells[group][index] = [None] * 64

    def write(self, sequence, tokens, start):
        for index in range(start, len(tokens)):
            for cells, table in zip(self.cells, sequence.tables, strict=True):
                assert table[index // 64] != NO_PAGE
                cells[table[index // 64]][index % 64] = hash(tuple(tokens[: index + 1]))

    def check(self, sequence):
        expected = [hash(tuple(sequence.tokens.ids[: index + 1])) for index in range(len(sequence))]
        assert len(sequence.pages) * 64 >= len(sequence)
        for cells, table in zip(self.cells, sequence.tables, strict=True):
            for at, page in enumerate(table):
                own = expected[at * 64 : (at + 1) * 64]
                assert page == NO_PAGE or cells[page][: len(own)] == own


class Pool(RuleBasedStateMachine):
    PAGES, WINDOWS, CAP = 7, (), None

    def __init__(self):
        super().__init__()
        self.backend = Ledger(self.PAGES, self.WINDOWS, self.CAP)
        self.cache, self.sequences = Cache(self.backend), []

    def pick(self, data):
        return data.draw(st.sampled_from(self.sequences))

    @rule(prefix=runs)
    def start(self, prefix):
        self.sequences.append(self.cache.start(prefix))
        assert self.sequences[-1].tokens == prefix[: len(self.sequences[-1])]
        assert not self.cache.is_behind(self.sequences[-1])

    @precondition(lambda self: self.sequences)
    @rule(data=st.data(), tokens=runs, spare=st.integers(0, 3), publishes=st.booleans())
    def step(self, data, tokens, spare, publishes):
        sequence, cache = self.pick(data), self.cache
        whole = sequence.tokens.ids + tokens.ids
        try:
            cache.reserve({sequence: len(whole)})
            start = cache.rewind(sequence) if cache.is_behind(sequence) else len(sequence)
            for first in range(start, len(whole), 100):
                cache.slide({sequence: range(first, min(first + 100, len(whole)))})
                self.backend.write(sequence, whole[: first + 100], first)
        except CacheFullError:
            assert self.WINDOWS or cache.audit() + len(tokens) // 64 + 2 > self.PAGES
            cache.cut_windows(sequence, 0)
            return
        sequence.pending = tokens
        cache.commit(sequence, max(len(tokens) - spare, 0))
        if publishes:
            cache.publish(sequence)

    @precondition(lambda self: self.sequences)
    @rule(data=st.data())
    def fork(self, data):
        self.sequences.append(self.cache.fork(self.pick(data)))

    @precondition(lambda self: self.sequences)
    @rule(data=st.data())
    def truncate(self, data):
        sequence = self.pick(data)
        self.cache.truncate(sequence, data.draw(st.integers(0, len(sequence))))

    @precondition(lambda self: self.sequences)
    @rule(data=st.data())
    def forget(self, data):
        sequence = self.pick(data)
        self.cache.forget(sequence.tokens, sequence.scope)

    @rule(excess=st.integers(1, 4))
    def give_way(self, excess):
        self.cache.memory.shrink(excess)

    @precondition(lambda self: self.sequences)
    @rule(data=st.data(), goes_on=st.booleans())
    def finish(self, data, goes_on):
        sequence = self.pick(data)
        tokens, resumes = sequence.tokens[:], sequence.grown and not self.cache.is_behind(sequence)
        self.cache.publish(sequence, finished=True)
        if not goes_on:
            self.cache.release(sequence)
            self.sequences.remove(sequence)
        again = self.cache.start(tokens + Prompt([9]))
        if not self.WINDOWS:
            assert again.tokens == tokens
        self.backend.check(again)
        assert not resumes or len(again) > len(tokens) - 64
        self.cache.release(again)

    @invariant()
    def every_sequence_reads_its_own_prefixes(self):
        self.cache.audit()
        assert self.cache.memory.resident <= self.backend.layout.cap
        for sequence in self.sequences:
            self.backend.check(sequence)


class WindowedPool(Pool):
    PAGES, WINDOWS, CAP = 24, (20, 70), 40

    def __init__(self):
        super().__init__()
        self.patch = pytest.MonkeyPatch()
        self.patch.setattr(windowed, "WINDOW_MARGIN", 64)

    def teardown(self):
        self.patch.undo()


TestPool, TestWindowedPool = Pool.TestCase, WindowedPool.TestCase
TestPool.settings = settings(max_examples=150, stateful_step_count=40)
TestWindowedPool.settings = settings(max_examples=60, stateful_step_count=50)


def test_the_least_recently_used_prefix_goes_first():
    cache = Cache(Ledger(4))

    def use(tokens):
        sequence = cache.start(tokens)
        reused = len(sequence)
        cache.reserve({sequence: len(tokens)})
        sequence.pending = tokens[reused:]
        cache.commit(sequence, len(tokens) - reused)
        cache.publish(sequence, finished=True)
        cache.release(sequence)
        return reused

    assert [use(Prompt([token] * 128)) for token in (1, 2, 1, 3, 1, 2)] == [0, 0, 128, 0, 128, 0]
    with pytest.raises(CacheFullError):
        use(Prompt([4] * 257))


def test_with_spare_pages_old_prefixes_stop_at_what_sequences_have_needed():
    cache, touched = Cache(Ledger(1000), spare=3), set()
    for number in range(50):
        sequence = cache.start(tokens := Prompt([7] * 128 + [100 + number] * 128))
        assert len(sequence) == (128 if number else 0)
        cache.reserve({sequence: 256})
        sequence.pending = tokens[len(sequence) :]
        cache.commit(sequence, len(sequence.pending))
        cache.publish(sequence, finished=True)
        touched.update(sequence.pages)
        cache.release(sequence)
    assert cache.audit() == 0
    assert len(touched) <= 4 + 3 + 2  # it makes room after it has taken its two new pages
