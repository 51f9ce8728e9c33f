"""LFM3: LFM2 with a gate on each attention head, a norm after each branch, and a window in some layers."""

import numpy as np

from forerun.errors import ModelError
from forerun.graph.ops import Op
from forerun.models.blocks import Architecture, Block
from forerun.models.lazy import LazyTensor
from forerun.models.lfm2 import Lfm2
from forerun.models.lfm2_checkpoint import Lfm2Checkpoint
from forerun.models.rope_settings import rope_settings
from forerun.models.settings import Metadata


class Lfm3Checkpoint(Lfm2Checkpoint):
    classes = ("Lfm3ForCausalLM", "Lfm3VlForConditionalGeneration")
    names = {
        **Lfm2Checkpoint.names,
        **{"post_operator_norm": "post_attention_norm", "post_ffn_norm": "post_ffw_norm"},
        **dict.fromkeys(("self_attn.gate_proj", "self_attn.g_proj"), "attn_gate"),
        "embedding_norm": "output_norm",
    }
    defaults = {**Lfm2Checkpoint.defaults, "block_auto_adjust_ff_dim": False, "rope_local_base_freq": 1e4}
    known_layers = ("conv", "full_attention", "sliding_attention")
    partial_rope = True

    def metadata(self) -> Metadata:
        settings = self.settings
        settings.require("use_attention_gate", True)
        if missing := [key for key in ("layer_types", "rope_parameters") if not settings.get(key)]:
            raise ModelError(f"config.json lacks {missing[0]}")
        local = rope_settings(settings, "sliding_attention")
        local.require("rope_type", "default")
        if (full := rope_settings(settings)).get("rope_type") != "proportional":
            full.require("partial_rotary_factor", 1)
        return super().metadata() | {
            "attention.sliding_window_pattern": self.windowed_layers(),  # llama.cpp takes only a list here
            "rope.freq_base_swa": local.number("rope_theta"),
        }

    def derived_tensors(self) -> dict[str, LazyTensor]:
        pairs = self.head_size // 2  # llama.cpp needs the divisors even where they change nothing
        return super().derived_tensors() or {"rope_freqs.weight": LazyTensor.vector(pairs, lambda: np.ones(pairs))}


class Lfm3(Lfm2):
    checkpoint = Lfm3Checkpoint
    output_norm = "output_norm"
    plain_rope_in_windows = True
    standardize = staticmethod(Architecture.standardize)

    def layer(self, block: Block, x: Op) -> Op:
        if "blk.0.post_attention_norm.weight" not in self.parameters:
            return super().layer(block, x)
        x += self.norm(f"{block}.post_attention_norm", self.attention(block, self.norm(f"{block}.attn_norm", x)))
        return x + self.norm(f"{block}.post_ffw_norm", self.feed_forward(block, self.norm(f"{block}.ffn_norm", x)))

    def attention(self, block: Block, x: Op) -> Op:
        return self.gated_attention(block, x, self.heads) if block.kv_heads else super().attention(block, x)
