"""GPT-NeoX and Pythia: rope on part of each head, and usually both branches side by side."""

from forerun.formats.gguf import GGUFFile
from forerun.graph.ops import Function, Op
from forerun.models.blocks import Block
from forerun.models.gpt_style import MEGATRON_NAMES, GptStyle, GptStyleCheckpoint
from forerun.models.settings import Metadata


class GptNeoXCheckpoint(GptStyleCheckpoint):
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


class GptNeoX(GptStyle):
    checkpoint = GptNeoXCheckpoint
    activation = Function("exact_gelu")

    @staticmethod
    def standardize(file: GGUFFile) -> None:
        """GPT-NeoX's tokenizer normalizes to NFC, which a file with the `gpt-2` rule or with none does not imply."""
        if GptNeoX.is_relative(file):
            file.metadata.setdefault("tokenizer.ggml.normalizer.nfc", True)

    @staticmethod
    def is_relative(file: GGUFFile) -> bool:
        """MPT and others have GPT-NeoX's vocabulary."""
        tokens = file.metadata.get("tokenizer.ggml.tokens")
        return isinstance(tokens, list) and list(map(str, tokens[:2])) == ["<|endoftext|>", "<|padding|>"]

    def layer(self, block: Block, x: Op) -> Op:
        if not self.parameters.flag("use_parallel_residual", True):
            return super().layer(block, x)
        attended = self.attention(block, self.norm(f"{block}.attn_norm", x))
        return x + attended + self.feed_forward(block, self.norm(f"{block}.ffn_norm", x))
