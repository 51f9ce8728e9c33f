"""Turns the clues for several candidates into calibrated chances: a multinomial logistic model that learns on line."""

import math
from collections import defaultdict
from collections.abc import Mapping
from importlib.resources import files
from json import loads

Clues = dict[int, list[tuple[str, float]]]  # for each candidate token, the named strengths that speak for it

_RATE = 0.03


class Chances:
    """A candidate's score is the weighted sum of its clues. "None of them" competes with a score of 0."""

    def __init__(self, weights: Mapping[str, float] | None = None) -> None:
        """`benchmarks/fit_chances.py` makes the default weights."""
        given = loads(files(__package__).joinpath("chances.json").read_bytes()) if weights is None else weights
        self.weights: defaultdict[str, float] = defaultdict(float, given)

    def of(self, clues: Clues) -> dict[int, float]:
        weights, odds = self.weights, {}
        for token, named in clues.items():
            score = weights["candidate"]
            for name, strength in named:
                score += weights[name] * strength
            odds[token] = math.exp(min(score, 20))
        total = 1 + sum(odds.values())
        return {token: value / total for token, value in odds.items()}

    def learn(self, clues: Clues, chances: dict[int, float], truth: int, rate: float = _RATE) -> None:
        """One step down the gradient of the log loss, where `chances` is what `of` made of `clues`."""
        weights = self.weights
        for token, chance in chances.items():
            step = rate * ((token == truth) - chance)
            weights["candidate"] += step
            for name, strength in clues[token]:
                weights[name] += step * strength
