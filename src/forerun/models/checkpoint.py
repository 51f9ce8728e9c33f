"""How a transformers checkpoint maps to GGUF. The keys, names and row order are llama.cpp's."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from forerun.errors import ModelError

Config = Mapping[str, Any]  # the contents of config.json
Metadata = dict[str, int | float | str]

_LAYER = re.compile(r"(?<=\.)\d+(?=\.)")

# Module names, with {} for the layer. A module's weight and bias keep their suffixes.
DENSE_TENSORS: Mapping[str, str] = MappingProxyType(
    {
        "model.embed_tokens": "token_embd",
        "model.layers.{}.input_layernorm": "blk.{}.attn_norm",
        "model.layers.{}.self_attn.q_proj": "blk.{}.attn_q",
        "model.layers.{}.self_attn.k_proj": "blk.{}.attn_k",
        "model.layers.{}.self_attn.v_proj": "blk.{}.attn_v",
        "model.layers.{}.self_attn.q_norm": "blk.{}.attn_q_norm",
        "model.layers.{}.self_attn.k_norm": "blk.{}.attn_k_norm",
        "model.layers.{}.self_attn.o_proj": "blk.{}.attn_output",
        "model.layers.{}.post_attention_layernorm": "blk.{}.ffn_norm",
        "model.layers.{}.mlp.gate_proj": "blk.{}.ffn_gate",
        "model.layers.{}.mlp.up_proj": "blk.{}.ffn_up",
        "model.layers.{}.mlp.down_proj": "blk.{}.ffn_down",
        "model.norm": "output_norm",
        "lm_head": "output",
    }
)


@dataclass(frozen=True)
class Checkpoint:
    """One architecture's spelling in transformers. A family that differs in more than names overrides the methods."""

    classes: tuple[str, ...]  # as listed under "architectures" in config.json
    tensors: Mapping[str, str] = field(default_factory=lambda: DENSE_TENSORS)
    interleave_rope: bool = False  # the GGUF rotates neighbouring dimensions, where transformers pairs two halves

    def metadata(self, config: Config) -> Metadata:
        """The hyperparameters, under GGUF's keys less the architecture's prefix."""
        _refuse_unsupported(config)
        heads, kv_heads, head_dim = _heads(config)
        return {
            "vocab_size": _count(config, "vocab_size"),
            "block_count": _count(config, "num_hidden_layers"),
            "context_length": _count(config, "max_position_embeddings", 2048),
            "embedding_length": _count(config, "hidden_size"),
            "feed_forward_length": _count(config, "intermediate_size"),
            "attention.head_count": heads,
            "attention.head_count_kv": kv_heads,
            "attention.key_length": head_dim,
            "attention.value_length": head_dim,
            "attention.layer_norm_rms_epsilon": _number(config, "rms_norm_eps", 1e-6),
            "rope.dimension_count": head_dim,
            **_rope_metadata(config),
        }

    def rename(self, name: str) -> str:
        """The GGUF name of a weight or bias of one of the modules in `tensors`."""
        module, _, suffix = name.rpartition(".")
        return self.tensors[_LAYER.sub("{}", module)].format(*_LAYER.findall(module)) + "." + suffix

    def shapes(self, config: Config) -> dict[str, tuple[int, ...]]:
        """The shape of each module's weight, by the last part of its GGUF name. A bias has one entry for each row."""
        heads, kv_heads, head_dim = _heads(config)
        width, hidden, vocabulary = (_count(config, key) for key in ("hidden_size", "intermediate_size", "vocab_size"))
        return {
            **dict.fromkeys(("token_embd", "output"), (vocabulary, width)),
            **dict.fromkeys(("attn_norm", "ffn_norm", "output_norm"), (width,)),
            **dict.fromkeys(("attn_q_norm", "attn_k_norm"), (head_dim,)),
            **dict.fromkeys(("attn_k", "attn_v"), (kv_heads * head_dim, width)),
            **dict.fromkeys(("ffn_gate", "ffn_up"), (hidden, width)),
            "attn_q": (heads * head_dim, width),
            "attn_output": (width, heads * head_dim),
            "ffn_down": (width, hidden),
        }

    def row_order(self, name: str, config: Config) -> NDArray[np.intp] | None:
        """For each row of the GGUF tensor `name`, the checkpoint's row that it holds; None if no row moves."""
        heads, kv_heads, head_dim = _heads(config)
        count = {"attn_q": heads, "attn_k": kv_heads}.get(name.split(".")[-2])
        if count is None or not self.interleave_rope:
            return None
        return np.arange(count * head_dim).reshape(count, 2, head_dim // 2).swapaxes(1, 2).ravel()

    def derived_tensors(self, config: Config) -> dict[str, NDArray[np.float32]]:
        """Tensors that the GGUF holds and the checkpoint does not: Llama 3's divisors of the rope frequencies."""
        rope = _rope(config)
        if rope["rope_type"] != "llama3":
            return {}
        head_dim = _heads(config)[2]
        low, high = _number(rope, "low_freq_factor", 1), _number(rope, "high_freq_factor", 4)
        if low >= high:
            raise ModelError("config.json: low_freq_factor must be below high_freq_factor")
        frequencies = _number(rope, "rope_theta", 10000) ** (-np.arange(0, head_dim, 2) / head_dim)
        turns = _count(rope, "original_max_position_embeddings") * frequencies / (2 * math.pi)
        kept = np.interp(turns, [low, high], [1 / _number(rope, "factor"), 1])
        return {"rope_freqs.weight": (1 / kept).astype(np.float32)}


def _number(config: Config, key: str, default: float | None = None) -> float:
    value = default if config.get(key) is None else config[key]
    if value is None:
        raise ModelError(f"config.json lacks {key}")
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < 1e38:
        raise ModelError(f"config.json: {key} must be a positive number, not {value!r}")
    return float(value)


def _count(config: Config, key: str, default: int | None = None) -> int:
    value = _number(config, key, default)
    if not value.is_integer() or value >= 2**31:
        raise ModelError(f"config.json: {key} must be a whole number below 2**31, not {value:g}")
    return int(value)


def _heads(config: Config) -> tuple[int, int, int]:
    """The number of query heads, the number of key heads, and the width of one."""
    heads = _count(config, "num_attention_heads")
    kv_heads = _count(config, "num_key_value_heads", heads)
    head_dim = _count(config, "head_dim", _count(config, "hidden_size") // heads)
    if heads % kv_heads:
        raise ModelError(f"config.json: num_key_value_heads ({kv_heads}) must divide num_attention_heads ({heads})")
    if head_dim % 2:
        raise ModelError(f"config.json: head_dim must be even, not {head_dim}")
    return heads, kv_heads, head_dim


def _refuse_unsupported(config: Config) -> None:
    """Stops at settings that change the arithmetic and that the GGUF would not record."""
    if config.get("quantization_config") or config.get("quantization"):
        raise ModelError("config.json has a quantization_config: convert the original, unquantised checkpoint")
    if (activation := config.get("hidden_act", "silu")) not in ("silu", "swish"):
        raise ModelError(f"config.json: hidden_act {activation!r} is not supported, only 'silu'")
    if config.get("rope_interleaved"):
        raise ModelError("config.json: rope_interleaved is not supported")
    # Qwen's configs name a window even when it is switched off, or starts past the last layer.
    if config.get("use_sliding_window") and config.get("sliding_window", 4096) is not None:
        first_windowed, layer_types = config.get("max_window_layers", 28), config.get("layer_types")
        if isinstance(layer_types, list):
            windowed = "sliding_attention" in layer_types
        else:
            windowed = not isinstance(first_windowed, int) or first_windowed < _count(config, "num_hidden_layers")
        if windowed:
            raise ModelError("config.json: use_sliding_window is not supported")


def _rope(config: Config) -> Config:
    """The rope settings in transformers 5's spelling, which gathers what earlier versions kept in several places."""
    given = config.get("rope_scaling") or config.get("rope_parameters") or {}
    if not isinstance(given, dict) or any(isinstance(value, dict) for value in given.values()):
        raise ModelError("config.json: rope_scaling or rope_parameters must be one set of settings for all layers")
    rope = {
        "rope_type": given.get("type", "default"),
        "rope_theta": config.get("rope_theta"),
        "partial_rotary_factor": config.get("partial_rotary_factor"),
        "original_max_position_embeddings": config.get("max_position_embeddings"),
        **given,
    }
    if "original_max_position_embeddings" in config:
        rope["original_max_position_embeddings"] = config["original_max_position_embeddings"]
    return rope


def _rope_metadata(config: Config) -> Metadata:
    rope = _rope(config)
    if _number(rope, "partial_rotary_factor", 1) != 1:
        raise ModelError("config.json: partial_rotary_factor is not supported")
    base: Metadata = {"rope.freq_base": _number(rope, "rope_theta", 10000)}
    match rope["rope_type"]:
        case "default" | "llama3":
            return base
        case "linear":
            return base | {"rope.scaling.type": "linear", "rope.scaling.factor": _number(rope, "factor")}
        case "yarn":
            return base | _yarn_metadata(rope, _count(config, "max_position_embeddings", 2048))
    raise ModelError(f"config.json: rope type {rope['rope_type']!r} is not supported, only linear, yarn and llama3")


def _yarn_metadata(rope: Config, context_length: int) -> Metadata:
    if not rope.get("truncate", True):
        raise ModelError("config.json: YaRN with truncate set to false is not supported")
    original = _count(rope, "original_max_position_embeddings")
    factor = _number(rope, "factor", context_length / original)
    metadata: Metadata = {
        "rope.scaling.type": "yarn",
        "rope.scaling.factor": factor,
        "rope.scaling.original_context_length": original,
    }
    if rope.get("mscale") and rope.get("mscale_all_dim"):  # another way to state attention_factor, which wins
        above, below = (1 + 0.1 * _number(rope, key) * math.log(max(factor, 1)) for key in ("mscale", "mscale_all_dim"))
        metadata["rope.scaling.yarn_attn_factor"] = above / below
    for key, target in (("attention_factor", "attn_factor"), ("beta_fast", "beta_fast"), ("beta_slow", "beta_slow")):
        if rope.get(key):
            metadata[f"rope.scaling.yarn_{target}"] = _number(rope, key)
    return metadata
