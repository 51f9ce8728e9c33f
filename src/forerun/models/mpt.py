"""MPT: ALiBi or learned positions, and perhaps a clamp and a norm on what attention is given."""

from forerun.graph import ops
from forerun.graph.ops import Function, Op
from forerun.models.blocks import Block
from forerun.models.gpt_style import GptStyle, GptStyleCheckpoint
from forerun.models.settings import Metadata


class MptCheckpoint(GptStyleCheckpoint):
    classes = ("MPTForCausalLM", "MptForCausalLM")
    names = {
        "wte": "token_embd",
        "wpe": "position_embd",
        "norm_1": "attn_norm",
        "attn.Wqkv": "attn_qkv",
        "attn.q_ln": "attn_q_norm",
        "attn.k_ln": "attn_k_norm",
        "attn.out_proj": "attn_output",
        "norm_2": "ffn_norm",
        "ffn.up_proj": "ffn_up",
        "ffn.down_proj": "ffn_down",
        "norm_f": "output_norm",
        "lm_head": "output",
    }

    def count_key_heads(self) -> int:
        return self.settings.section("attn_config").count("kv_n_heads", self.heads)

    def position_metadata(self) -> Metadata:
        attention = self.settings.section("attn_config")
        attention.require("rope", False)
        self.settings.require("logit_scale", None)
        bias = attention.number("alibi_bias_max", 8) if attention.get("alibi", True) else 0.0
        others = attention.numbers_if_set({"attention.clamp_kqv": "clip_qkv", "attention.scale": "softmax_scale"})
        hidden = int(self.settings.number("expansion_ratio", 4) * self.width)
        return others | {"attention.max_alibi_bias": bias, "feed_forward_length": hidden}


class Mpt(GptStyle):
    checkpoint = MptCheckpoint
    activation = Function("exact_gelu")

    def queries_keys_values(self, block: Block, x: Op, query_width: int) -> list[Op]:
        parts = super().queries_keys_values(block, x, query_width)
        if limit := self.parameters.number("attention.clamp_kqv", 0.0):
            parts = [ops.Apply(part, Function("clamp", limit)) for part in parts]
        if f"{block}.attn_q_norm.weight" in self.parameters:
            parts[:2] = self.norm(f"{block}.attn_q_norm", parts[0]), self.norm(f"{block}.attn_k_norm", parts[1])
        return parts

    @property
    def alibi_bias(self) -> float:
        return self.parameters.number("attention.max_alibi_bias", 0.0)

    def rotation(self, block: Block) -> None:
        return None
