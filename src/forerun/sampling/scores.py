"""How likely the model found a token, and what it found likeliest."""

from typing import NamedTuple

import numpy as np

from forerun import _native
from forerun.graph.ops import Floats
from forerun.sampling.candidates import Candidates

_NEVER = -9999.0  # stands for minus infinity, which JSON lacks


class Score(NamedTuple):
    token: int
    logprob: float
    top: list[tuple[int, float]]  # tokens and their log-probabilities, likeliest first


def score(candidates: Candidates | Floats, token: int, count: int) -> Score:
    """Among a whole row of logits, or among what the samplers have left of one."""
    if not isinstance(candidates, Candidates):
        candidates = Candidates(candidates)
    logits = candidates.logits
    places = _native.top_k(logits, max(count, 1))
    with np.errstate(invalid="ignore"):
        largest = logits[places[0]]
        total = float(largest) + float(np.log(np.exp(logits - largest).sum(dtype=np.float64)))

    def logprob(place: int) -> float:
        value = float(logits[place]) - total
        return value if value > _NEVER else _NEVER

    own = candidates.find(np.array([token]))[0]
    top = [(candidates.token(place), logprob(place)) for place in places[:count]]
    return Score(token, logprob(int(own[0])) if len(own) else _NEVER, top)
