"""BLOOM: ALiBi, and a norm on the embeddings."""

from forerun.graph.ops import Op
from forerun.models.gpt_style import MEGATRON_NAMES, GptStyle, GptStyleCheckpoint
from forerun.models.settings import Metadata


class BloomCheckpoint(GptStyleCheckpoint):
    classes = ("BloomForCausalLM", "BloomModel")
    names = {**MEGATRON_NAMES, "word_embeddings_layernorm": "token_embd_norm"}
    grouped_qkv = True

    def position_metadata(self) -> Metadata:
        self.settings.require("apply_residual_connection_post_layernorm", False)
        return {}


class Bloom(GptStyle):
    checkpoint = BloomCheckpoint
    alibi_bias = 8.0

    def embed(self) -> Op:
        return self.norm("token_embd_norm", super().embed())
