"""LFM2: most layers mix their last few tokens by a gated convolution. The others, which have key heads, attend."""

from typing import ClassVar

from forerun.formats.gguf import GGUFFile
from forerun.graph.ops import Function, Op
from forerun.models.blocks import Architecture, Block
from forerun.models.checkpoint import Checkpoint
from forerun.models.lfm2_checkpoint import Lfm2Checkpoint
from forerun.models.recurrent import convolution
from forerun.models.streams import product


class Lfm2(Architecture):
    checkpoint: ClassVar[type[Checkpoint]] = Lfm2Checkpoint
    head_norms = True
    output_norm = "token_embd_norm"

    @staticmethod
    def standardize(file: GGUFFile) -> None:
        if "output_norm.weight" in file.tensors:  # Ollama's, whose hidden width may be the config's unadjusted one
            file.tensors.setdefault("token_embd_norm.weight", file.tensors.pop("output_norm.weight"))
            file.metadata.pop(f"{file.architecture}.feed_forward_length", None)
            file.metadata["tokenizer.ggml.pre"] = "lfm2"

    def norm(self, name: str, x: Op, size: int | None = None) -> Op:
        return super().norm(self.output_norm if name == "output_norm" else name, x, size)

    def attention(self, block: Block, x: Op) -> Op:
        if block.kv_heads:
            return super().attention(block, x)
        name, taps = f"{block}.shortconv", self.parameters.size("shortconv.l_cache")
        before, after, x = self.linear(f"{name}.in_proj", x, 3 * self.width).split(*[self.width] * 3)
        mixed = convolution(self.parameters, f"{name}.conv", product(before, x), taps, Function("identity"))
        return self.linear(f"{name}.out_proj", product(after, mixed), self.width)
