"""What the families from before Llama share: layer norm, one product for attention, and a feed-forward with no gate."""

from typing import ClassVar

import numpy as np

from forerun.graph import ops
from forerun.graph.ops import Function, Op
from forerun.models.blocks import Architecture, Block
from forerun.models.checkpoint import GELUS, Checkpoint, Names
from forerun.models.lazy import LazyTensor

# The spelling of Megatron's descendants.
MEGATRON_NAMES: Names = {
    "word_embeddings": "token_embd",
    "input_layernorm": "attn_norm",
    "self_attention.query_key_value": "attn_qkv",
    "self_attention.dense": "attn_output",
    "post_attention_layernorm": "ffn_norm",
    "mlp.dense_h_to_4h": "ffn_up",
    "mlp.dense_4h_to_h": "ffn_down",
    "ln_f": "output_norm",
    "lm_head": "output",
}


class GptStyleCheckpoint(Checkpoint):
    defaults = {"tie_word_embeddings": True}
    activations: ClassVar[tuple[str, ...]] = GELUS
    layer_norm = True
    grouped_qkv = False  # the checkpoint keeps each key head with its queries and value, where GGUF has queries first

    def adapt(self, name: str, tensor: LazyTensor) -> LazyTensor:
        if not (self.grouped_qkv and name.startswith("attn_qkv.")):
            return tensor
        rows = np.arange(tensor.shape[0]).reshape(self.kv_heads, self.heads // self.kv_heads + 2, self.head_size)
        return tensor.take(np.r_[rows[:, :-2].ravel(), rows[:, -2].ravel(), rows[:, -1].ravel()])


class GptStyle(Architecture):
    activation = Function("gelu")
    needs_16_bits = True

    def embed(self) -> Op:
        if "position_embd.weight" not in self.parameters:
            return super().embed()
        return super().embed() + ops.EmbedPositions(self.parameters.tensor("position_embd.weight", None, self.width))

    def feed_forward(self, block: Block, x: Op) -> Op:
        hidden = ops.Apply(self.linear(f"{block}.ffn_up", x, block.hidden_width), self.activation)
        return self.linear(f"{block}.ffn_down", hidden, self.width)
