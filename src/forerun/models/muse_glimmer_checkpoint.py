"""Muse Glimmer's spelling in transformers."""

from functools import partial
from numbers import Real

import numpy as np

from forerun.errors import ModelError
from forerun.models.checkpoint import Checkpoint
from forerun.models.gemma2 import Gemma2Checkpoint
from forerun.models.lazy import LazyTensor
from forerun.models.settings import Metadata

POST_NORM_EPSILON = 1e-8  # GGUF has no key for it


class MuseGlimmerCheckpoint(Checkpoint):
    classes = ("MuseGlimmerForConditionalGeneration",)
    names = {**Gemma2Checkpoint.names, "self_attn.gate_proj": "attn_gate"}
    defaults = {"num_key_value_heads": 2, "head_dim": 128, "max_position_embeddings": 131072, "rms_norm_eps": 1e-5}
    defaults |= {"sliding_window": 2048, "final_logit_softcapping": 20, "output_multiplier": 26**-0.5}
    interleave_rope = True

    def metadata(self) -> Metadata:
        settings, windowed = self.settings, self.windowed_layers()
        settings.require("post_norm_eps", POST_NORM_EPSILON)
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
            converted[query.replace("attn_q", "attn_q_norm")] = ones.map(partial(np.multiply, scale))
            converted[query.replace("attn_q", "attn_k_norm")] = ones
        return converted

    def rename(self, name: str) -> list[str]:
        return [] if name.startswith("model.vision_") else super().rename(name)

    def adapt(self, name: str, tensor: LazyTensor) -> LazyTensor:
        if name.endswith("norm.weight") and name != "output_norm.weight":
            return tensor.map(lambda weight: weight + np.float32(1))
        return super().adapt(name, tensor)
