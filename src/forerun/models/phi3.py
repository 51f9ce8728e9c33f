"""Phi-3 and Phi-4: Llama with its products fused, and often LongRoPE."""

from forerun.graph import ops
from forerun.graph.ops import Op
from forerun.models.blocks import Architecture, Block
from forerun.models.checkpoint import NAMES, Checkpoint


class Phi3Checkpoint(Checkpoint):
    classes = ("Phi3ForCausalLM",)
    names = {**NAMES, "self_attn.qkv_proj": "attn_qkv", "mlp.gate_up_proj": "ffn_up"}
    partial_rope = True


class Phi3(Architecture):
    checkpoint = Phi3Checkpoint

    def feed_forward(self, block: Block, x: Op) -> Op:
        hidden = self.parameters.size("feed_forward_length")
        gate, up = self.linear(f"{block}.ffn_up", x, 2 * hidden).split(hidden, hidden)
        return self.linear(f"{block}.ffn_down", ops.Gated(gate, up, self.activation), self.width)
