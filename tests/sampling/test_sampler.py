import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from forerun import InputError, _native
from forerun.sampling import Sampler, SamplingOptions

CHANCES = np.array([0.1, 0.4, 0.05, 0.25, 0.2])
OFF = {"temperature": 1, "top_k": 0, "top_p": 1, "min_p": 0, "seed": 1}


def frequencies(chances, draws=4000, **options):
    sampler, logits = Sampler(SamplingOptions(**OFF | options), end_tokens={1}), np.log(chances).astype(np.float32)
    return np.bincount([sampler.sample(logits.copy()) for _ in range(draws)], minlength=len(chances)) / draws


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({}, CHANCES),
        ({"temperature": 0}, [0, 1, 0, 0, 0]),
        ({"temperature": 1e-310}, [0, 1, 0, 0, 0]),
        ({"temperature": 0.5}, CHANCES**2),
        ({"top_k": 2}, [0, 0.4, 0, 0.25, 0]),
        ({"top_k": 10**9}, CHANCES),
        ({"top_p": 0.7}, [0, 0.4, 0, 0.25, 0.2]),
        ({"top_p": 0}, [0, 1, 0, 0, 0]),
        ({"top_k": 3, "top_p": 0.7}, [0, 0.4, 0, 0.25, 0]),  # top-p sees the chances among what top-k leaves
        ({"min_p": 0.2}, [0.1, 0.4, 0, 0.25, 0.2]),
        ({"min_p": 0.55, "temperature": 2}, np.sqrt([0, 0.4, 0, 0.25, 0])),  # the filters come before temperature
        ({"ignore_eos": True}, [0.1, 0, 0.05, 0.25, 0.2]),
    ],
    ids=str,
)
def test_tokens_are_drawn_as_often_as_the_filters_say(options, weights):
    seen, expected = frequencies(CHANCES, **options), np.divide(weights, np.sum(weights))
    assert np.array_equal(seen > 0, expected > 0)
    np.testing.assert_allclose(seen, expected, atol=0.025)


def test_top_p_alone_can_keep_thousands():
    seen = np.flatnonzero(frequencies(np.linspace(1.001, 1, 2000), top_p=0.5))
    assert 950 < seen.max() < 1000


@given(
    st.lists(st.sampled_from([-np.inf, -1.0, 0.0, 0.5, 2.0]) | st.floats(-9, 9, width=32), max_size=200),
    st.integers(0, 50),
)
def test_top_k_is_the_start_of_a_stable_sort(values, k):
    values = np.array(values, np.float32)
    assert _native.top_k(values, k) == np.argsort(-values, kind="stable")[:k].tolist()


@pytest.mark.parametrize(
    "options", [{"temperature": float("nan")}, {"top_p": 1.5}, {"min_p": -1}, {"top_k": 0.5}, {"seed": "a"}]
)
def test_impossible_options_are_named(options):
    with pytest.raises(InputError, match=next(iter(options))):
        SamplingOptions(**options)
