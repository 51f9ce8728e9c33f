"""Llama, and the many models with its layout."""

from forerun.graph.ops import Op
from forerun.models.blocks import Architecture
from forerun.models.checkpoint import Checkpoint


class Llama(Architecture):
    checkpoint = Checkpoint(classes=("LlamaForCausalLM",), interleave_rope=True)

    def forward(self) -> Op:
        x = self.embed()
        for layer in range(self.layers):
            block = f"blk.{layer}"
            x += self.attention(block, self.norm(f"{block}.attn_norm", x))
            x += self.feed_forward(block, self.norm(f"{block}.ffn_norm", x))
        return self.logits(self.norm("output_norm", x))
