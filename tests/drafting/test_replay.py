import random

import pytest

from forerun.drafting.replay import replay
from forerun.drafting.tiers import Tiers
from forerun.errors import InputError
from tests.drafting import ngram_twin as twin


def slow_replay(chunks, limit, static):
    drafted, accepted, dynamic = 0, 0, {}
    for chunk in chunks:
        known = 1
        while known < len(chunk):
            draft = twin.draft(chunk[:known], limit, dynamic, static)
            drafted += len(draft)
            while draft and known < len(chunk) and draft.pop(0) == chunk[known]:
                accepted += 1
                known += 1
            known += 1
        dynamic = twin.merge(dynamic, twin.count(chunk))
    return drafted, accepted


@pytest.mark.parametrize("limit", [0, 1, 8])
@pytest.mark.parametrize(("length", "chunks"), [(200, 3), (201, 4), (249, 4)])
def test_counts_equal_the_twins_and_leave_out_the_last_chunk(length, chunks, limit, tmp_path):
    rng = random.Random(length)
    tokens = rng.choices(range(5), [8, 4, 2, 1, 1], k=length)
    static = twin.count(rng.choices(range(5), k=50), [2])
    result = replay(Tiers(5, b"test", static=twin.write(tmp_path / "static", static)), tokens, 50, limit)
    expected = slow_replay([tokens[50 * i : 50 * i + 50] for i in range(chunks)], limit, static)
    assert (result.drafted, result.accepted) == expected


def test_a_replay_that_could_not_be_done_as_asked_is_refused():
    with pytest.raises(InputError, match="has 50 tokens, and a replay needs more than one context of 50"):
        replay(Tiers(5, b"test"), [1] * 50, 50, 8)
    with pytest.raises(InputError, match="at most 1024 tokens"):
        replay(Tiers(5, b"test"), [1] * 51, 50, 1025)
