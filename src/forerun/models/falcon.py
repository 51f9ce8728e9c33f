"""Falcon: both branches side by side, behind one norm or, from the 40B model on, two."""

from forerun.graph.ops import Function, Op
from forerun.models.blocks import Block
from forerun.models.gpt_style import MEGATRON_NAMES, GptStyle, GptStyleCheckpoint
from forerun.models.quant_mix import QuantMix
from forerun.models.settings import Metadata


class FalconCheckpoint(GptStyleCheckpoint):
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


class Falcon(GptStyle):
    checkpoint = FalconCheckpoint
    activation = Function("exact_gelu")
    quant_mix = QuantMix(
        output="Q8_0",
        attention_output={"Q3_K_L": "Q4_K"},
        down={"Q2_K": "Q3_K", "Q3_K_L": "Q4_K"},
        favoured_down={"Q3_K_M": "Q4_K", "Q4_K_M": "Q5_K", "Q5_K_M": "Q6_K"},
        early_down={"Q2_K_S": "Q4_K", "Q4_K_S": "Q4_K"},
    )

    def layer(self, block: Block, x: Op) -> Op:
        normed = self.norm(f"{block}.attn_norm", x)
        own = self.norm(f"{block}.attn_norm_2", x) if f"{block}.attn_norm_2.weight" in self.parameters else normed
        return x + self.attention(block, own) + self.feed_forward(block, normed)
