"""Phi-3 and Phi-4: Llama with its products fused, and often LongRoPE."""

from forerun.formats.gguf import GGUFFile
from forerun.graph import ops
from forerun.graph.ops import Op
from forerun.models.blocks import Architecture, Block
from forerun.models.checkpoint import NAMES, Checkpoint
from forerun.text.tokenizer import RSTRIP_KEY


class Phi3Checkpoint(Checkpoint):
    classes = ("Phi3ForCausalLM",)
    names = {**NAMES, "self_attn.qkv_proj": "attn_qkv", "mlp.gate_up_proj": "ffn_up"}
    partial_rope = True


class Phi3(Architecture):
    checkpoint = Phi3Checkpoint

    @staticmethod
    def standardize(file: GGUFFile) -> None:
        """Phi-3's special tokens swallow the blanks after them. Phi-4 has another kind of tokenizer."""
        if Phi3.is_relative(file) or file.get("tokenizer.ggml.model", str, "") == "llama":
            file.metadata.setdefault(RSTRIP_KEY, True)

    @staticmethod
    def is_relative(file: GGUFFile) -> bool:
        """Phi-3's weights are also published in Llama's layout, and with experts."""
        name = str(file.metadata.get("general.name")).lower()
        return "phi-3" in name or "phi3" in name

    def feed_forward(self, block: Block, x: Op) -> Op:
        hidden = self.parameters.size("feed_forward_length")
        gate, up = self.linear(f"{block}.ffn_up", x, 2 * hidden).split(hidden, hidden)
        return self.linear(f"{block}.ffn_down", ops.Gated(gate, up, self.activation), self.width)
