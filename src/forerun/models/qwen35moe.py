"""Qwen3.5 with experts, and beside them one that every token uses."""

from typing import ClassVar

from forerun.formats.gguf import Tensor
from forerun.graph import ops
from forerun.graph.ops import Function, Op
from forerun.models.blocks import Block
from forerun.models.lazy import LazyTensor
from forerun.models.qwen35 import Qwen35, Qwen35Checkpoint
from forerun.models.settings import Metadata


class Qwen35MoeCheckpoint(Qwen35Checkpoint):
    classes: ClassVar[tuple[str, ...]] = ("Qwen3_5MoeForCausalLM", "Qwen3_5MoeForConditionalGeneration")
    names = {
        **Qwen35Checkpoint.names,
        **{f"mlp.shared_expert.{part}_proj": f"ffn_{part}_shexp" for part in ("gate", "up", "down")},
        "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
    }

    def metadata(self) -> Metadata:
        shared = {"expert_shared_feed_forward_length": "shared_expert_intermediate_size"}
        return super().metadata() | self.settings.counts(shared)

    def adapt(self, name: str, tensor: LazyTensor) -> LazyTensor:
        if name == "ffn_gate_inp_shexp.weight":
            return tensor.transposed().map(lambda column: column.squeeze(1))
        return super().adapt(name, tensor)


class Qwen35Moe(Qwen35):
    checkpoint = Qwen35MoeCheckpoint

    def feed_forward(self, block: Block, x: Op) -> Op:
        name = f"{block}.ffn_gate_inp_shexp"
        row = Tensor.of(f"{name}.weight", self.parameters.vector(f"{name}.weight", self.width)[None])
        gate = self.adapted(name, x, ops.MatMul(x, row))
        shared = self.dense(block, x, self.parameters.count("expert_shared_feed_forward_length"), "_shexp")
        return self.experts(block, x) + ops.Gated(gate, shared, Function("sigmoid"))
