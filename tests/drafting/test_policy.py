"""The policy, on a made-up machine whose step costs are known."""

from itertools import repeat

import pytest

from forerun.drafting.policy import DraftPolicy, StepCosts


def settle(cost, chances, rows=None):
    """Runs many steps, and returns the usual length of each request's draft."""
    policy, lengths, rows = DraftPolicy(), [], rows or len(chances)
    for _ in range(300):
        drafts = policy.choose([repeat((7, chance), 16) for chance in chances], rows, 100, [1] * len(chances))
        policy.record(rows + sum(map(len, drafts)), cost(rows + sum(map(len, drafts))))
        lengths.append([len(draft) for draft in drafts])
    return max(lengths[-50:], key=lengths[-50:].count)


def memory_bound(rows):
    return max(10 + 0.1 * rows, 2 * rows)


def test_costs_are_learned_from_steps():
    costs = StepCosts()
    for rows in [1, 2, 4, 8, 16] * 60:
        costs.record(rows, memory_bound(rows))
    for rows in 1, 4, 8, 16:
        assert costs.seconds(rows) == pytest.approx(memory_bound(rows), rel=0.06)


def test_drafts_grow_with_their_chances():
    (hopeless,), (even,), (sure,) = (settle(memory_bound, [chance]) for chance in (0.001, 0.5, 0.99))
    assert hopeless == 0
    assert 2 <= even <= 4
    assert sure > even


def test_nothing_doubtful_is_drafted_where_every_row_costs_a_step():
    assert settle(lambda rows: 10.0 * rows, [0.5]) == [0]


def test_a_busy_batch_drafts_less():
    assert sum(settle(memory_bound, [0.5] * 12)) == 0


def test_the_likelier_request_gets_the_rows():
    doubtful, likely = settle(memory_bound, [0.1, 0.9])
    assert likely > doubtful


def test_certain_guesses_are_checked_as_far_as_there_is_room():
    assert DraftPolicy().choose([repeat((7, 1.0))], 1, 3, [1]) == [[7, 7, 7]]
