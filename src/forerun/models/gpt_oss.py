"""gpt-oss: experts with biases and a clamped gate, a window in every other layer, and attention sinks."""

from forerun.graph import ops
from forerun.graph.ops import Floats, Function, Op
from forerun.models.blocks import Architecture, Block
from forerun.models.checkpoint import NAMES, Checkpoint
from forerun.models.lazy import LazyTensor
from forerun.models.settings import Metadata

_LIMIT = 7.0


class GptOssCheckpoint(Checkpoint):
    classes = ("GptOssForCausalLM",)
    names = {
        **NAMES,
        "post_attention_layernorm": "post_attention_norm",
        "self_attn.sinks": "attn_sinks.weight",
        "mlp.router": "ffn_gate_inp",
        "mlp.experts.gate_up_proj_bias": ("ffn_gate_exps.bias", "ffn_up_exps.bias"),
        "mlp.experts.down_proj_bias": "ffn_down_exps.bias",
    }

    def metadata(self) -> Metadata:
        self.settings.require("swiglu_limit", _LIMIT)
        return super().metadata()

    def convert(self, name: str, tensor: LazyTensor) -> dict[str, LazyTensor]:
        """The experts are kept with their outputs last, and there the gate's alternate with the other product's."""
        if ".experts." not in name:
            return super().convert(name, tensor)
        targets = self.rename(name)
        parts = [tensor.map(lambda run, at=at: run[..., at :: len(targets)]) for at in range(len(targets))]  # type: ignore[misc]
        return {
            target: part if name.endswith("bias") else part.transposed()
            for target, part in zip(targets, parts, strict=True)
        }


class GptOss(Architecture):
    checkpoint = GptOssCheckpoint
    activation = Function("clamped_silu", _LIMIT)
    ffn_norm = "post_attention_norm"
    window_period = 2
    truncate_yarn = False

    def attend(self, block: Block, query: Op, cells: ops.Cells, sinks: Floats | None = None) -> Op:
        return super().attend(block, query, cells, self.parameters.vector(f"{block}.attn_sinks.weight", self.heads))
