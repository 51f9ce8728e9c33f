"""GPT-2: positions are learned, and added to the embeddings."""

from forerun.graph.ops import Op
from forerun.models.blocks import Block
from forerun.models.gpt_style import GptStyle, GptStyleCheckpoint
from forerun.models.lazy import LazyTensor
from forerun.models.settings import Metadata


class Gpt2Checkpoint(GptStyleCheckpoint):
    classes = ("GPT2LMHeadModel",)
    names = {
        "wte": "token_embd",
        "wpe": "position_embd",
        "ln_1": "attn_norm",
        "attn.c_attn": "attn_qkv",
        "attn.c_proj": "attn_output",
        "ln_2": "ffn_norm",
        "mlp.c_fc": "ffn_up",
        "mlp.c_proj": "ffn_down",
        "ln_f": "output_norm",
        "lm_head": "output",
    }
    transposed: tuple[str, ...] = ("attn_qkv.weight", "attn_output.weight", "ffn_up.weight", "ffn_down.weight")

    def position_metadata(self) -> Metadata:
        self.settings.require("scale_attn_weights", True)
        self.settings.require("scale_attn_by_inverse_layer_idx", False)
        return {}

    def adapt(self, name: str, tensor: LazyTensor) -> LazyTensor:
        return tensor.transposed() if name in self.transposed else super().adapt(name, tensor)


class Gpt2(GptStyle):
    checkpoint = Gpt2Checkpoint

    def embed(self) -> Op:
        self.parameters.tensor("position_embd.weight", None, self.width)
        return super().embed()

    def rotation(self, block: Block) -> None:
        return None
