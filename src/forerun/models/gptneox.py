"""GPT-NeoX and Pythia: rope on part of each head, and usually both branches side by side."""

from forerun.graph.ops import Function, Op
from forerun.models.blocks import Block
from forerun.models.classic import MEGATRON_NAMES, Classic, ClassicCheckpoint
from forerun.models.settings import Metadata


class GptNeoXCheckpoint(ClassicCheckpoint):
    classes = ("GPTNeoXForCausalLM",)
    names = {
        "embed_in": "token_embd",
        "attention.query_key_value": "attn_qkv",
        "attention.dense": "attn_output",
        "final_layer_norm": "output_norm",
        "embed_out": "output",
        **MEGATRON_NAMES,
    }
    defaults = {"partial_rotary_factor": 0.25}
    grouped_qkv = partial_rope = True

    def metadata(self) -> Metadata:
        return super().metadata() | {"use_parallel_residual": bool(self.settings.get("use_parallel_residual", True))}


class GptNeoX(Classic):
    checkpoint = GptNeoXCheckpoint
    activation = Function("exact_gelu")

    def layer(self, block: Block, x: Op) -> Op:
        if not self.parameters.flag("use_parallel_residual", True):
            return super().layer(block, x)
        attended = self.attention(block, self.norm(f"{block}.attn_norm", x))
        return x + attended + self.feed_forward(block, self.norm(f"{block}.ffn_norm", x))
