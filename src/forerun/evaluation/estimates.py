"""Means with their standard errors."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike


class Estimate(NamedTuple):
    value: float
    error: float

    @classmethod
    def mean(cls, samples: ArrayLike) -> "Estimate":
        values = np.asarray(samples, np.float64)
        return cls(float(values.mean()), float(values.std()) / math.sqrt(max(values.size - 1, 1)))

    def exp(self) -> "Estimate":
        value = float(np.exp(self.value))
        return Estimate(value, value * self.error)

    def percent(self) -> "Estimate":
        return Estimate(100 * self.value, 100 * self.error)

    def __format__(self, layout: str) -> str:
        return f"{self.value:{layout}} ± {self.error:{layout}}"
