"""Falcon: both branches side by side, behind one norm or, from the 40B model on, two."""

from forerun.graph.ops import Function, Op
from forerun.models.blocks import Block
from forerun.models.classic import MEGATRON_NAMES, Classic, ClassicCheckpoint
from forerun.models.settings import Metadata


class FalconCheckpoint(ClassicCheckpoint):
    classes = ("FalconForCausalLM", "RWForCausalLM")
    names = {**MEGATRON_NAMES, "ln_mlp": "attn_norm", "ln_attn": "attn_norm_2"}
    grouped_qkv = True

    def count_key_heads(self) -> int:
        settings = self.settings
        if settings.get("new_decoder_architecture") or settings.get("n_head_kv"):
            return settings.count("num_kv_heads", settings.get("n_head_kv", self.heads))
        return 1 if settings.get("multi_query", True) else self.heads

    def metadata(self) -> Metadata:
        for key, value in ("alibi", False), ("parallel_attn", True), ("bias", False):
            self.settings.require(key, value)
        return super().metadata()


class Falcon(Classic):
    checkpoint = FalconCheckpoint
    activation = Function("exact_gelu")

    def layer(self, block: Block, x: Op) -> Op:
        normed = self.norm(f"{block}.attn_norm", x)
        own = self.norm(f"{block}.attn_norm_2", x) if f"{block}.attn_norm_2.weight" in self.parameters else normed
        return x + self.attention(block, own) + self.feed_forward(block, normed)
