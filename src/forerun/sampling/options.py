"""How to choose tokens, with llama.cpp's names and defaults."""

import math
from dataclasses import dataclass
from numbers import Integral, Real

from forerun.errors import InputError


@dataclass(frozen=True)
class SamplingOptions:
    temperature: float = 0.8  # 0 or less: always the likeliest token
    top_k: int = 40  # 0 or less: off
    top_p: float = 0.95
    min_p: float = 0.05
    seed: int | None = None  # None or -1: a new one for each request
    ignore_eos: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.temperature, Real) or not math.isfinite(self.temperature):
            raise InputError(f"temperature must be a finite number, not {self.temperature!r}")
        for name, share in ("top_p", self.top_p), ("min_p", self.min_p):
            if not isinstance(share, Real) or not 0 <= float(share) <= 1:
                raise InputError(f"{name} must be a number from 0 to 1, not {share!r}")
        for name, number in ("top_k", self.top_k), ("seed", 0 if self.seed is None else self.seed):
            if not isinstance(number, Integral):
                raise InputError(f"{name} must be a whole number, not {number!r}")
