"""Refact: Llama with ALiBi in place of rope, and one key head."""

from forerun.models.blocks import Architecture
from forerun.models.checkpoint import Checkpoint
from forerun.models.settings import Metadata


class RefactCheckpoint(Checkpoint):
    classes = ("GPTRefactForCausalLM",)
    names = {
        "wte": "token_embd",
        "ln_1": "attn_norm",
        "attn.q": "attn_q",
        "attn.kv": ("attn_k", "attn_v"),
        "attn.c_proj": "attn_output",
        "ln_2": "ffn_norm",
        "mlp.gate_up_proj": ("ffn_gate", "ffn_up"),
        "mlp.c_proj": "ffn_down",
        "ln_f": "output_norm",
        "lm_head": "output",
    }

    def count_key_heads(self) -> int:
        return 1

    def position_metadata(self) -> Metadata:
        return {}

    def metadata(self) -> Metadata:
        return super().metadata() | {"feed_forward_length": -(-(8 * self.width // 3) // 256) * 256}


class Refact(Architecture):
    checkpoint = RefactCheckpoint
    alibi_bias = 8.0
