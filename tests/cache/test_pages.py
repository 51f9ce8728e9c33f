"""The cache against a pool whose cells hold the prefix that was written to them."""

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from forerun import CacheFullError
from forerun.cache.pages import Cache
from forerun.graph.prompt import Prompt

PAGES = 7
runs = st.lists(st.tuples(st.integers(0, 1), st.sampled_from([1, 3, 31, 32, 64])), max_size=4).map(
    lambda pairs: Prompt(token for token, count in pairs for _ in range(count))
)


class Pool(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.cells = [[None] * 64 for _ in range(PAGES)]
        self.cache = Cache(PAGES, lambda source, target: self.cells.__setitem__(target, self.cells[source][:]))
        self.sequences = []

    def pick(self, data):
        return data.draw(st.sampled_from(self.sequences))

    @rule(prefix=runs)
    def start(self, prefix):
        self.sequences.append(self.cache.start(prefix))
        assert self.sequences[-1].tokens == prefix[: len(self.sequences[-1])]

    @precondition(lambda self: self.sequences)
    @rule(data=st.data(), tokens=runs, spare=st.integers(0, 3))
    def step(self, data, tokens, spare):
        sequence = self.pick(data)
        try:
            self.cache.reserve({sequence: len(sequence) + len(tokens)})
        except CacheFullError:
            assert self.cache.audit() + len(tokens) // 64 + 2 > PAGES
            return
        whole = sequence.tokens + tokens
        for index in range(len(sequence), len(whole)):
            self.cells[sequence.pages[index // 64]][index % 64] = whole[: index + 1]
        sequence.pending = tokens
        self.cache.commit(sequence, max(len(tokens) - spare, 0))
        self.cache.publish(sequence)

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
    def finish(self, data):
        sequence = self.pick(data)
        tokens = sequence.tokens[:]
        self.cache.publish(sequence, finished=True)
        self.cache.release(sequence)
        self.sequences.remove(sequence)
        again = self.cache.start(tokens + Prompt([9]))
        assert again.tokens == tokens
        self.cache.release(again)

    @invariant()
    def every_sequence_reads_its_own_prefixes(self):
        self.cache.audit()
        for sequence in self.sequences:
            for index in range(len(sequence)):
                assert self.cells[sequence.pages[index // 64]][index % 64] == sequence.tokens[: index + 1]


TestPool = Pool.TestCase
TestPool.settings = settings(max_examples=150, stateful_step_count=40)


def test_the_least_recently_used_prefix_goes_first():
    cache = Cache(4, lambda source, target: None)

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
    cache, touched = Cache(1000, lambda *_: None, spare=3), set()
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
