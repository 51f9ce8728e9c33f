"""Qwen3: Llama with a norm on each query and key head, and rope pairs half a head apart."""

from forerun.graph.ops import Op
from forerun.models.checkpoint import Checkpoint
from forerun.models.llama import Llama


class Qwen3(Llama):
    checkpoint = Checkpoint(classes=("Qwen3ForCausalLM",))

    def queries_keys_values(self, block: str, x: Op) -> tuple[Op, Op, Op]:
        query, key, value = super().queries_keys_values(block, x)
        return (
            self.norm(f"{block}.attn_q_norm", query, self.head_size),
            self.norm(f"{block}.attn_k_norm", key, self.head_size),
            value,
        )
