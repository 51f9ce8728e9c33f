"""A checkpoint's rope settings, as GGUF's keys and tensors."""

import math
from numbers import Real

import numpy as np

from forerun.errors import ModelError
from forerun.models.lazy import LazyTensor
from forerun.models.rope import yarn_scale
from forerun.models.settings import Metadata, Settings

_ORIGINAL = "original_max_position_embeddings"


def rope_settings(settings: Settings, layers: str = "full_attention") -> Settings:
    """In transformers 5's spelling, which gathers what earlier versions kept in several places."""
    key = "rope_scaling" if settings.get("rope_scaling") else "rope_parameters"
    outer = settings.section(key)
    given = settings.get(key, {})
    if outer.get("full_attention") or outer.get("sliding_attention"):
        if not settings.get("rope_local_base_freq"):
            raise ModelError(f"config.json: {key} must be one set of settings for all layers")
        outer.section(layers)
        given = outer.get(layers, {})
    elif layers != "full_attention":
        return Settings({"rope_theta": settings.get("rope_local_base_freq")})
    inherited = {key: settings.get(key) for key in ("rope_theta", "partial_rotary_factor")}
    inherited |= {"rope_type": given.get("type", "default"), _ORIGINAL: settings.get("max_position_embeddings")}
    return Settings({**given, _ORIGINAL: settings.get(_ORIGINAL)} if settings.get(_ORIGINAL) else given, inherited)


def rope_metadata(settings: Settings, head_size: int) -> Metadata:
    settings.require("rope_interleaved", False)
    rope = rope_settings(settings)
    if (size := _turned(rope, head_size)) % 2:
        raise ModelError(f"config.json: rope cannot turn {size} dimensions of a head, only an even number")
    base: Metadata = {"rope.dimension_count": size, "rope.freq_base": rope.number("rope_theta", 10000)}
    if sections := rope.items("mrope_section", 3, int):
        base["rope.dimension_sections"] = [*sections, 0]
    stretch = settings.count("max_position_embeddings", 2048) / rope.count(_ORIGINAL, 2048)
    match rope.get("rope_type"):
        case "default" | "mrope" | "llama3" | "proportional":
            return base
        case "linear":
            return base | {"rope.scaling.type": "linear", "rope.scaling.factor": rope.number("factor")}
        case "yarn":
            return base | _yarn_metadata(rope, rope.number("factor", stretch))
        case "longrope" | "su":
            original = rope.count(_ORIGINAL)
            scale = math.sqrt(1 + math.log(max(rope.number("factor", stretch), 1)) / math.log(max(original, 2)))
            return base | {
                "rope.scaling.original_context_length": original,
                "rope.scaling.attn_factor": rope.number("attention_factor", scale),
            }
    known = "linear, yarn, llama3, longrope and proportional"
    raise ModelError(f"config.json: rope type {rope.get('rope_type')!r:.40} is not supported, only {known}")


def rope_tensors(settings: Settings, head_size: int) -> dict[str, LazyTensor]:
    """The divisors of the frequencies, for the scalings that have them."""
    rope = rope_settings(settings)
    pairs = _turned(rope, head_size) // 2
    match rope.get("rope_type"):
        case "llama3":
            return {"rope_freqs.weight": LazyTensor.vector(pairs, lambda: _llama3_divisors(rope, pairs))}
        case "proportional":  # the slowest pairs stand still
            turning, factor = int(rope.number("partial_rotary_factor", 1) * pairs), rope.number("factor", 1)
            return {
                "rope_freqs.weight": LazyTensor.vector(
                    pairs, lambda: np.where(np.arange(pairs) < turning, factor, 1e30)
                )
            }
        case "longrope" | "su":
            return {f"rope_factors_{kind}.weight": _listed(rope, f"{kind}_factor", pairs) for kind in ("long", "short")}
    return {}


def _turned(rope: Settings, head_size: int) -> int:
    proportional = rope.get("rope_type") == "proportional"
    return head_size if proportional else int(head_size * min(rope.number("partial_rotary_factor", 1), 1))


def _listed(rope: Settings, key: str, length: int) -> LazyTensor:
    if not (values := rope.items(key, length, Real)) or not all(0 < value < 1e38 for value in values):
        raise ModelError(f"config.json: {key} must list {length} positive numbers")
    return LazyTensor.vector(length, lambda: np.array(values, float))


def _llama3_divisors(rope: Settings, pairs: int) -> np.ndarray:
    low, high = rope.number("low_freq_factor", 1), rope.number("high_freq_factor", 4)
    if low >= high:
        raise ModelError("config.json: low_freq_factor must be below high_freq_factor")
    frequencies = rope.number("rope_theta", 10000) ** (-np.arange(pairs) / pairs)
    turns = rope.count(_ORIGINAL) * frequencies / (2 * math.pi)
    return np.asarray(1 / np.interp(turns, [low, high], [1 / rope.number("factor"), 1]))


def _yarn_metadata(rope: Settings, factor: float) -> Metadata:
    metadata: Metadata = {"type": "yarn", "factor": factor, "original_context_length": rope.count(_ORIGINAL)}
    if rope.get("truncate") is not None:
        metadata["yarn_truncate"] = bool(rope.get("truncate"))
    scale = usual = yarn_scale(factor)
    if rope.get("mscale") and rope.get("mscale_all_dim"):  # another way to state attention_factor, which wins
        scale = yarn_scale(factor, rope.number("mscale")) / yarn_scale(factor, rope.number("mscale_all_dim"))
    if (scale := rope.number("attention_factor", scale)) != usual:
        metadata["attn_factor"] = scale / usual  # llama.cpp applies this key, and ignores yarn_attn_factor
    keys = {"yarn_beta_fast": "beta_fast", "yarn_beta_slow": "beta_slow"}
    return {f"rope.scaling.{key}": value for key, value in (metadata | rope.numbers_if_set(keys)).items()}
