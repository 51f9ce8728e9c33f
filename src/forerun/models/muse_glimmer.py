"""Muse Glimmer: a norm after each branch too, a gate on attention, and rope only in the layers that have a window."""

from numbers import Real

import numpy as np

from forerun.errors import ModelError
from forerun.formats.dialects import supply_defaults
from forerun.formats.gguf import GGUFFile
from forerun.graph import ops
from forerun.graph.ops import Function, Op, Rotation
from forerun.models.blocks import Architecture, Block
from forerun.models.checkpoint import Checkpoint
from forerun.models.gemma2 import Gemma2Checkpoint
from forerun.models.lazy import LazyTensor
from forerun.models.settings import Metadata

_POST_NORM_EPSILON = 1e-8  # GGUF has no key for it


class MuseGlimmerCheckpoint(Checkpoint):
    classes = ("MuseGlimmerForConditionalGeneration",)
    names = {**Gemma2Checkpoint.names, "self_attn.gate_proj": "attn_gate"}
    defaults = {"num_key_value_heads": 2, "head_dim": 128, "max_position_embeddings": 131072, "rms_norm_eps": 1e-5}
    defaults |= {"sliding_window": 2048, "final_logit_softcapping": 20, "output_multiplier": 26**-0.5}
    interleave_rope = True

    def metadata(self) -> Metadata:
        settings, windowed = self.settings, self.windowed_layers()
        settings.require("post_norm_eps", _POST_NORM_EPSILON)
        if [bool(base) for base in settings.items("layer_rope_theta", self.layers, Real)] not in ([], windowed):
            raise ModelError("config.json: layer_rope_theta must be 0 in the layers without a window, and only there")
        return super().metadata() | {
            "attention.sliding_window": settings.count("sliding_window"),
            "attention.sliding_window_pattern": windowed,
            "final_logit_softcapping": settings.number("final_logit_softcapping"),
            "logit_scale": settings.number("output_multiplier"),
        }

    def windowed_layers(self) -> list[bool]:
        return super().windowed_layers() or [left % 4 != 0 for left in reversed(range(min(self.layers, 4096)))]

    def convert(self, name: str, tensor: LazyTensor) -> dict[str, LazyTensor]:
        """The norms of the heads have no weights. The GGUF gives them some, to hold the queries' scale."""
        converted = super().convert(name, tensor)
        for query in [target for target in converted if target.endswith(".attn_q.weight")]:
            ones = LazyTensor.vector(self.head_size, lambda: np.ones(self.head_size))
            scale = np.float32(self.settings.number("qk_scale_factor", 3.87))
            converted[query.replace("attn_q", "attn_q_norm")] = ones.map(scale.__mul__)
            converted[query.replace("attn_q", "attn_k_norm")] = ones
        return converted

    def rename(self, name: str) -> list[str]:
        return [] if name.startswith("model.vision_") else super().rename(name)

    def adapt(self, name: str, tensor: LazyTensor) -> LazyTensor:
        if name.endswith("norm.weight") and name != "output_norm.weight":
            return tensor.map(lambda weight: weight + np.float32(1))
        return super().adapt(name, tensor)


class MuseGlimmer(Architecture):
    checkpoint = MuseGlimmerCheckpoint
    head_norms = True
    window_period = 4

    @staticmethod
    def standardize(file: GGUFFile) -> None:
        supply_defaults(file, {"final_logit_softcapping": 30.0})

    def embed(self) -> Op:
        self.parameters.size("attention.sliding_window")  # without it, no layer would have rope
        return ops.Norm(super().embed(), np.ones(self.width, np.float32), self.epsilon)

    def layer(self, block: Block, x: Op) -> Op:
        x += self._post_norm(f"{block}.post_attention_norm", self.attention(block, self.norm(f"{block}.attn_norm", x)))
        hidden = self.dense(block, self.norm(f"{block}.ffn_norm", x), block.hidden_width)
        return x + self._post_norm(f"{block}.post_ffw_norm", hidden)

    def attention(self, block: Block, x: Op) -> Op:
        query, key, value = self.queries_keys_values(block, x, self.heads * block.head_size)
        mixed = self.attend(block, query, self.store(block, key, value))
        gate = self.linear(f"{block}.attn_gate", x, mixed.width)
        return self.linear(f"{block}.attn_output", ops.Gated(gate, mixed, Function("sigmoid")), self.width)

    def rotation(self, block: Block) -> Rotation | None:
        return super().rotation(block) if block.window else None

    def logits(self, x: Op) -> Op:
        return super().logits(x * self.parameters.number("logit_scale"))

    def _post_norm(self, name: str, x: Op) -> Op:
        return ops.Norm(x, self.parameters.vector(f"{name}.weight", self.width), _POST_NORM_EPSILON)
