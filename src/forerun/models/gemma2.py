"""Gemma 2: a norm after each branch too, a window in every other layer, and capped scores and logits."""

from typing import ClassVar

import numpy as np

from forerun.formats.dialects import supply_defaults
from forerun.formats.gguf import GGUFFile
from forerun.graph import ops
from forerun.graph.ops import Function, Op
from forerun.models.blocks import Architecture, Block
from forerun.models.checkpoint import GELUS, NAMES, Checkpoint
from forerun.models.lazy import LazyTensor
from forerun.models.settings import Metadata

GEMMA_DEFAULTS = {"tie_word_embeddings": True, "head_dim": 256, "sliding_window": 4096, "query_pre_attn_scalar": 256}
_CAPS = {"attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0}


class Gemma2Checkpoint(Checkpoint):
    classes: ClassVar[tuple[str, ...]] = ("Gemma2ForCausalLM",)
    names = {
        **NAMES,
        "post_attention_layernorm": "post_attention_norm",
        "pre_feedforward_layernorm": "ffn_norm",
        "post_feedforward_layernorm": "post_ffw_norm",
    }
    defaults = {**GEMMA_DEFAULTS, **_CAPS}
    activations = GELUS
    norm_offset = 1.0  # what the model adds to a norm's stored weights

    def metadata(self) -> Metadata:
        self.settings.require("use_bidirectional_attention", False, "vision")
        caps = self.settings.numbers_if_set({key: key for key in _CAPS})
        scale = self.settings.number("query_pre_attn_scalar") ** -0.5
        # A file that names no window is taken to have the usual one.
        return {"attention.sliding_window": 0, **super().metadata(), **caps, "attention.scale": scale}

    def activation(self) -> str | None:
        """The first configs also have a `hidden_act`, which is wrong and which the model ignores."""
        name: str | None = self.settings.without_aliases("hidden_activation")
        return name

    def adapt(self, name: str, tensor: LazyTensor) -> LazyTensor:
        return tensor.map(lambda weight: weight + np.float32(self.norm_offset)) if "norm" in name else tensor


class Gemma2(Architecture):
    checkpoint: ClassVar[type[Checkpoint]] = Gemma2Checkpoint
    activation = Function("gelu")
    window_period = 2
    largest_layers = 46  # of the 27B model, whose scale differs and is not in llama.cpp's files

    @staticmethod
    def standardize(file: GGUFFile) -> None:
        if "gemma2.attention.sliding_window" not in file.metadata:  # one of the first files
            supply_defaults(file, {"attention.sliding_window": 4096, **_CAPS})

    def embed(self) -> Op:
        return ops.Embed(self.table, self.width**0.5)

    def layer(self, block: Block, x: Op) -> Op:
        x += self.norm(f"{block}.post_attention_norm", self.attention(block, self.norm(f"{block}.attn_norm", x)))
        return x + self.norm(f"{block}.post_ffw_norm", self.feed_forward(block, x))

    def feed_forward(self, block: Block, x: Op) -> Op:
        return self.dense(block, self.norm(f"{block}.ffn_norm", x), block.hidden_width)

    @property
    def attention_scale(self) -> float:
        size = self.width / self.heads if self.layers == self.largest_layers else self.head_size
        return self.parameters.number("attention.scale", size**-0.5)
