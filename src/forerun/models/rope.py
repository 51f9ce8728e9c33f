"""What attention knows of positions: rotary frequencies with the scalings that stretch a context, and ALiBi."""

import math
from dataclasses import replace
from typing import Literal

import numpy as np

from forerun.graph.ops import Floats, Rotation
from forerun.models.parameters import Parameters

Sections = Literal["blocks", "alternating"] | None


def rotation(
    parameters: Parameters, head_size: int, n_ctx: int, *, interleaved: bool, truncate: bool, base: float = 0.0
) -> Rotation:
    """`truncate` is whether YaRN's ramp starts and ends on whole pairs, where the file does not say."""
    base = base or parameters.number("rope.freq_base", 10000.0)
    frequencies = _frequencies(parameters, parameters.size("rope.dimension_count", head_size), head_size, base)
    pairs = len(frequencies)
    trained = parameters.size("rope.scaling.original_context_length", parameters.size("context_length"))
    # Llama 3's and Gemma 4's scalings, and LongRoPE, are worked out at conversion.
    for name in "rope_factors_long.weight", "rope_factors_short.weight":
        parameters.ignore(name)
    for name in "rope_freqs.weight", f"rope_factors_{'long' if n_ctx > trained else 'short'}.weight":
        if name in parameters:
            frequencies /= parameters.vector(name, pairs)

    kind = parameters.text("rope.scaling.type", "linear")
    factor = parameters.number("rope.scaling.factor", parameters.number("rope.scale_linear", 1.0))
    scale = parameters.number("rope.scaling.attn_factor", 1.0)
    if kind != "yarn":
        parameters.ignore_keys("rope.scaling.yarn_*")
    if kind == "linear":
        frequencies /= factor
    elif kind == "yarn":

        def pair_that_turns(times: float) -> float:
            return pairs * math.log(trained / (times * 2 * math.pi)) / math.log(base)

        # Pairs that turn often within the trained context keep their frequency; slow ones are stretched.
        first = max(pair_that_turns(parameters.number("rope.scaling.yarn_beta_fast", 32.0)), 0)
        last = min(pair_that_turns(parameters.number("rope.scaling.yarn_beta_slow", 1.0)), 2 * pairs - 1)
        if parameters.flag("rope.scaling.yarn_truncate", truncate):
            first, last = math.floor(first), math.ceil(last)
        stretched = np.clip((np.arange(pairs) - first) / max(last - first, 0.001), 0, 1)
        frequencies *= 1 - stretched + stretched / factor
        usual = yarn_scale(factor) / yarn_scale(factor, parameters.number("rope.scaling.yarn_log_multiplier", 0.0))
        scale *= parameters.number("rope.scaling.yarn_attn_factor", usual)
    elif kind not in ("none", "longrope"):
        raise parameters.error(f"unknown rope scaling {kind!r}; known: none, linear, yarn, longrope")
    return Rotation(frequencies.astype(np.float32), interleaved, scale)


def yarn_scale(factor: float, multiplier: float = 1.0) -> float:
    """What YaRN multiplies queries and keys by, for a context that is stretched by `factor`."""
    return 1 + 0.1 * multiplier * math.log(max(factor, 1))


def with_parts(parameters: Parameters, turns: Rotation, sections: Sections) -> Rotation:
    """M-RoPE: some pairs turn by a picture's row, and some by its column."""
    if not sections:
        return turns
    listed = parameters.numbers("rope.dimension_sections") or parameters.numbers("rope.mrope_section")  # Ollama's
    first, rows, columns = [*listed, 0, 0, 0][:3]
    pairs = np.arange(len(turns.frequencies))
    if sections == "blocks":
        parts = np.select([pairs < first, pairs < first + rows, pairs < first + rows + columns], [0, 1, 2])
    else:
        parts = np.where(pairs < 3 * np.array([0, rows, columns])[pairs % 3], pairs % 3, 0)
    return replace(turns, parts=tuple(parts.tolist()))


def window_rotation(parameters: Parameters, head_size: int) -> Rotation:
    """For the windowed layers of a model that gives them a base of their own. They need no stretching."""
    size, base = parameters.size("rope.dimension_count_swa", head_size), parameters.number("rope.freq_base_swa", 1e4)
    return Rotation(_frequencies(parameters, size, head_size, base).astype(np.float32), interleaved=False)


def alibi_slopes(heads: int, largest_bias: float) -> Floats:
    """A geometric series for the largest power of two among the heads. The others take values in between."""
    whole = 1 << (heads.bit_length() - 1)
    steps = [*range(2, 2 * whole + 1, 2), *range(1, 2 * (heads - whole), 2)]
    return np.array([2 ** (-largest_bias * step / (2 * whole)) for step in steps], np.float32)


def _frequencies(parameters: Parameters, size: int, head_size: int, base: float) -> np.ndarray:
    if size % 2 or size > head_size or base <= 1:
        raise parameters.error(f"rope cannot turn {size} of a head's {head_size} dimensions with base {base}")
    return np.array([base ** (-2 * pair / size) for pair in range(size // 2)])
