"""gpt-oss: experts with biases and a clamped gate, a window in every other layer, and attention sinks."""

from forerun.formats.dialects import rename_architecture, rename_tensors, supply_defaults
from forerun.formats.gguf import GGUFFile
from forerun.graph import ops
from forerun.graph.ops import Floats, Function, Op
from forerun.models.blocks import Architecture, Block
from forerun.models.checkpoint import NAMES, Checkpoint
from forerun.models.lazy import LazyTensor
from forerun.models.settings import Metadata

_LIMIT = 7.0
_OLLAMAS_NAMES = {
    ".attn_out.weight": ".attn_output.weight",
    ".attn_out.bias": ".attn_output.bias",
    ".attn_sinks": ".attn_sinks.weight",
    ".ffn_norm.weight": ".post_attention_norm.weight",
}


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

    @staticmethod
    def is_relative(file: GGUFFile) -> bool:
        """Ollama's files, but for its first, whose gates alternate with the other product's rows in one tensor."""
        return file.get("general.architecture", str, "") == "gptoss" and "blk.0.ffn_gate_exps.weight" in file.tensors

    @staticmethod
    def standardize(file: GGUFFile) -> None:
        if GptOss.is_relative(file):
            rename_architecture(file, "gpt-oss")
            for old, new in _OLLAMAS_NAMES.items():
                rename_tensors(file, old, new)
            hidden = (1, 1, *file.tensors["blk.0.ffn_gate_exps.weight"].shape)[-2]
            supply_defaults(file, {"expert_feed_forward_length": hidden, "rope.scaling.type": "yarn"})
            file.metadata["tokenizer.ggml.pre"] = "gpt-4o"  # they name the default rule, which is not the model's

    def attend(self, block: Block, query: Op, cells: ops.Cells, sinks: Floats | None = None) -> Op:
        return super().attend(block, query, cells, self.parameters.vector(f"{block}.attn_sinks.weight", self.heads))
