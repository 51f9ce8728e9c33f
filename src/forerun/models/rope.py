"""Rotary frequencies, with the scalings that stretch a model's context."""

import math

import numpy as np

from forerun.graph.ops import Rotation
from forerun.models.parameters import Parameters


def rotation(parameters: Parameters, head_size: int, *, interleaved: bool) -> Rotation:
    size = parameters.size("rope.dimension_count", head_size)
    base = parameters.number("rope.freq_base", 10000.0)
    if size % 2 or size > head_size or base <= 1:
        raise parameters.error(f"rope cannot turn {size} of a head's {head_size} dimensions with base {base}")
    pairs = np.arange(size // 2)
    frequencies = np.array([base ** (-2 * pair / size) for pair in range(size // 2)])
    if "rope_freqs.weight" in parameters:  # Llama 3's scaling, worked out at conversion
        frequencies /= parameters.vector("rope_freqs.weight", size // 2)

    kind = parameters.text("rope.scaling.type", "linear")
    factor = parameters.number("rope.scaling.factor", parameters.number("rope.scale_linear", 1.0))
    scale = parameters.number("rope.scaling.attn_factor", 1.0)
    if kind == "linear":
        frequencies /= factor
    elif kind == "yarn":
        trained = parameters.size("rope.scaling.original_context_length", parameters.size("context_length"))

        def pair_that_turns(times: float) -> float:
            return size * math.log(trained / (times * 2 * math.pi)) / (2 * math.log(base))

        # Pairs that turn often within the trained context keep their frequency; slow ones are stretched.
        first = max(math.floor(pair_that_turns(parameters.number("rope.scaling.yarn_beta_fast", 32.0))), 0)
        last = min(math.ceil(pair_that_turns(parameters.number("rope.scaling.yarn_beta_slow", 1.0))), size - 1)
        stretched = np.clip((pairs - first) / max(last - first, 0.001), 0, 1)
        frequencies *= 1 - stretched + stretched / factor
        scale *= parameters.number("rope.scaling.yarn_attn_factor", 1 + 0.1 * math.log(max(factor, 1)))
    elif kind != "none":
        raise parameters.error(f"unknown rope scaling {kind!r}; known: none, linear, yarn")
    return Rotation(frequencies.astype(np.float32), interleaved, scale)
