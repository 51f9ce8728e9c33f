"""The tokens that are still in the running, and the filters that narrow them down."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from forerun import _native
from forerun.graph.ops import Floats

Places = NDArray[np.intp]

_FIRST_LOOK = 256  # a filter by mass nearly always stops within this many candidates


class Candidates(NamedTuple):
    logits: Floats
    ids: Places | None = None  # None: the whole vocabulary, in order

    def take(self, places: Places) -> "Candidates":
        return Candidates(self.logits[places], places if self.ids is None else self.ids[places])

    def token(self, place: int) -> int:
        return int(place if self.ids is None else self.ids[place])

    def chances(self) -> NDArray[np.float64]:
        weights: NDArray[np.float64] = np.exp(self.logits - self.logits.max(), dtype=np.float64)
        weights /= weights.sum()
        return weights

    def find(self, tokens: Places) -> tuple[Places, Places]:
        """The places of those of the distinct `tokens` that are here, and their places in `tokens`."""
        if self.ids is None:
            return tokens, np.arange(len(tokens))
        return np.intersect1d(self.ids, tokens, assume_unique=True, return_indices=True)[1:]


def top_k(candidates: Candidates, k: int) -> Candidates:
    return candidates.take(_best(candidates.logits, k))


def top_p(candidates: Candidates, p: float, min_keep: int) -> Candidates:
    return candidates.take(_best_with_mass(candidates.logits, candidates.chances(), p, min_keep))


def min_p(candidates: Candidates, p: float, min_keep: int) -> Candidates:
    return _at_least(candidates, float(candidates.logits.max()) + math.log(p), min_keep)


def top_n_sigma(candidates: Candidates, n: float) -> Candidates:
    finite = candidates.logits[np.isfinite(candidates.logits)]
    return _at_least(candidates, float(finite.max() - n * finite.std(dtype=np.float64)), 1)


def typical(candidates: Candidates, p: float, min_keep: int) -> Candidates:
    chances = candidates.chances()
    with np.errstate(divide="ignore"):
        nearness = -np.abs(np.log(chances) + _entropy(chances)).astype(np.float32)
    return candidates.take(_best_with_mass(nearness, chances, math.nextafter(p, 2), min_keep))


def exclude_top_choices(candidates: Candidates, threshold: float, min_keep: int) -> Candidates:
    count = int((candidates.chances() >= threshold).sum()) - 1
    count = min(count, int(np.isfinite(candidates.logits).sum()) - 1)
    if count < 1 or len(candidates.logits) - count < min_keep:
        return candidates
    return candidates.take(np.delete(np.arange(len(candidates.logits)), _best(candidates.logits, count)))


def temper(candidates: Candidates, temperature: float, spread: float = 0.0, exponent: float = 1.0) -> Candidates:
    if spread and len(candidates.logits) > 1:
        low, high = max(temperature - spread, 0), temperature + spread
        disorder = min(_entropy(candidates.chances()) / math.log(len(candidates.logits)), 1)
        temperature = low + (high - low) * disorder**exponent
    if temperature < 1e-9:  # less would overflow, and leave only the best anyway
        return top_k(candidates, 1)
    return Candidates(candidates.logits / np.float32(temperature), candidates.ids)


def mirostat_1(candidates: Candidates, mu: float) -> Candidates:
    """Keeps as many as give a surprise of `mu`, if chances fall with rank as Zipf's law and the top 100 say."""
    top = top_k(candidates, 100).logits.astype(np.float64)
    top = top[np.isfinite(top)]
    steps, size = np.log1p(1 / np.arange(1, len(top))), len(candidates.logits)
    with np.errstate(all="ignore"):
        zipf = (steps * -np.diff(top)).sum() / (steps * steps).sum()
        k = ((zipf - 1) * np.exp2(mu) / (1 - size ** (1 - zipf))) ** (1 / zipf)
    return candidates if k >= size else top_k(candidates, int(k) if k >= 1 else 1)


def mirostat_2(candidates: Candidates, mu: float) -> Candidates:
    best_chance = candidates.chances().max()
    return _at_least(candidates, float(candidates.logits.max()) - math.log(best_chance) - mu * math.log(2), 1)


def _best(keys: Floats, count: int) -> Places:
    return np.array(_native.top_k(keys, count))


def _at_least(candidates: Candidates, lowest: float, min_keep: int) -> Candidates:
    places = np.flatnonzero(candidates.logits >= lowest)
    return candidates.take(places) if len(places) >= max(min_keep, 1) else top_k(candidates, max(min_keep, 1))


def _best_with_mass(keys: Floats, chances: NDArray[np.float64], mass: float, min_keep: int) -> Places:
    """The fewest places, best key first, whose chances add up to `mass`."""
    count = max(_FIRST_LOOK, min_keep)
    while True:
        places = _best(keys, count)
        kept = max(int(chances[places].cumsum().searchsorted(mass)) + 1, min_keep)
        if kept <= count or count >= len(keys):
            return places[:kept]
        count *= 16


def _entropy(chances: NDArray[np.float64]) -> float:
    possible = chances[chances > 0]
    return max(float(-(possible * np.log(possible)).sum()), 0.0)
