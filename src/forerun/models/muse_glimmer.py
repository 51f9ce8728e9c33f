"""Muse Glimmer: a norm after each branch too, a gate on attention, and rope only in the layers that have a window."""

import numpy as np

from forerun.formats.dialects import supply_defaults
from forerun.formats.gguf import GGUFFile
from forerun.graph import ops
from forerun.graph.ops import Op, Rotation
from forerun.models.blocks import Architecture, Block
from forerun.models.muse_glimmer_checkpoint import POST_NORM_EPSILON, MuseGlimmerCheckpoint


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
        return self.gated_attention(block, x, self.heads * block.head_size)

    def rotation(self, block: Block) -> Rotation | None:
        return super().rotation(block) if block.window else None

    def logits(self, x: Op) -> Op:
        return super().logits(x * self.parameters.number("logit_scale"))

    def _post_norm(self, name: str, x: Op) -> Op:
        return ops.Norm(x, self.parameters.vector(f"{name}.weight", self.width), POST_NORM_EPSILON)
