"""How to choose tokens, with llama-server's names and defaults. docs/sampling.md defines them."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from numbers import Integral, Real
from typing import Any, Literal

from forerun.errors import InputError

# The default order, with each sampler's letter.
SAMPLERS = {
    "penalties": "e",
    "dry": "d",
    "top_n_sigma": "s",
    "top_k": "k",
    "typ_p": "y",
    "top_p": "p",
    "min_p": "m",
    "xtc": "x",
    "temperature": "t",
}
_ALIASES = {"typical_p": "typ_p", "typical": "typ_p", "typ": "typ_p", "temp": "temperature", "nucleus": "top_p"}

_LARGE = 1e6  # keeps all arithmetic on logits finite
_RANGES: dict[str, tuple[float, float]] = {
    **dict.fromkeys(("top_p", "min_p", "typical_p", "xtc_probability", "xtc_threshold", "mirostat_eta"), (0, 1)),
    **dict.fromkeys(("dry_multiplier", "dynatemp_range", "dynatemp_exponent", "mirostat_tau"), (0, _LARGE)),
    **dict.fromkeys(("repeat_last_n", "dry_penalty_last_n"), (-1, 2**31)),
    **dict.fromkeys(("min_keep", "dry_allowed_length"), (0, 2**31)),
    "top_k": (-(2**31), 2**31),
    "repeat_penalty": (1 / _LARGE, _LARGE),
    "dry_base": (1, _LARGE),
    "mirostat": (0, 2),
}

Bias = float | Literal[False]


@dataclass(frozen=True)
class SamplingOptions:
    temperature: float = 0.8
    top_k: int = 40
    top_p: float = 0.95
    min_p: float = 0.05
    seed: int | None = None
    ignore_eos: bool = False
    typical_p: float = 1.0
    top_n_sigma: float = -1.0
    min_keep: int = 0
    xtc_probability: float = 0.0
    xtc_threshold: float = 0.1
    dynatemp_range: float = 0.0
    dynatemp_exponent: float = 1.0
    repeat_last_n: int = 64
    repeat_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    dry_multiplier: float = 0.0
    dry_base: float = 1.75
    dry_allowed_length: int = 2
    dry_penalty_last_n: int = -1
    dry_sequence_breakers: Sequence[str] = ("\n", ":", '"', "*")
    mirostat: int = 0
    mirostat_tau: float = 5.0
    mirostat_eta: float = 0.1
    samplers: Sequence[str] = tuple(SAMPLERS)
    logit_bias: Mapping[int, Bias] | Sequence[tuple[int, Bias]] = ()
    grammar: str | None = None
    json_schema: Mapping[str, Any] | None = None
    cfg_scale: float = 1.0

    def __post_init__(self) -> None:
        for field in fields(self):
            if field.type in (int, float):
                value, (low, high) = getattr(self, field.name), _RANGES.get(field.name, (-_LARGE, _LARGE))
                kind, noun = (Integral, "a whole number") if field.type is int else (Real, "a number")
                if not isinstance(value, kind) or not low <= value <= high:  # type: ignore[operator]
                    raise InputError(f"{field.name} must be {noun} from {low:.10g} to {high:.10g}, not {value!r:.40}")
        if not isinstance(self.seed, Integral | None):
            raise InputError(f"seed must be a whole number, not {self.seed!r:.40}")
        for name, texts in ("samplers", self.samplers), ("dry_sequence_breakers", self.dry_sequence_breakers):
            if not isinstance(texts, list | tuple) or not all(isinstance(text, str) and text for text in texts):
                raise InputError(f"{name} must be a list of strings that are not empty, not {texts!r:.60}")
        if unknown := [name for name in self.order if name not in SAMPLERS]:
            raise InputError(f"samplers names {unknown[0]!r:.40}, which is unknown; known: {', '.join(SAMPLERS)}")
        if not isinstance(self.grammar, str | None):
            raise InputError(f"grammar must be a string, not {self.grammar!r:.60}")
        if self.grammar and self.json_schema is not None:
            raise InputError("give either a grammar or a JSON schema, not both")
        self.biases()

    @property
    def constrained(self) -> bool:
        return bool(self.grammar) or self.json_schema is not None

    @property
    def order(self) -> list[str]:
        return list(map(_canonical, self.samplers))

    def biases(self) -> list[tuple[int, float]]:
        """False bans a token, as does minus infinity."""
        given = self.logit_bias
        pairs = list(given.items()) if isinstance(given, Mapping) else given
        for pair in pairs if isinstance(pairs, list | tuple) else [pairs]:
            token, bias = pair if isinstance(pair, list | tuple) and len(pair) == 2 else (None, None)
            if not (isinstance(token, Integral) and isinstance(bias, Real) and -math.inf <= float(bias) <= math.inf):
                raise InputError(f"logit_bias must pair token ids with numbers, not {pair!r:.60}")
        return [
            (int(token), -math.inf if bias is False or bias < -_LARGE else min(bias, _LARGE)) for token, bias in pairs
        ]


def is_sampler(name: str) -> bool:
    return _canonical(name) in SAMPLERS


def _canonical(name: str) -> str:
    name = name.strip().lower().replace("-", "_")
    return _ALIASES.get(name, name)
