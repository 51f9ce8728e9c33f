"""Granite: Llama with a scale on the embedding, the scores, each branch and the logits. Rope can be switched off."""

from typing import ClassVar

from forerun.graph.ops import Op, Rotation
from forerun.models.blocks import Architecture, Block
from forerun.models.checkpoint import NAMES, Checkpoint
from forerun.models.settings import Metadata, Settings

HYBRID_CLASS = "GraniteMoeHybridForCausalLM"  # every Granite 4 has it, with or without experts and Mamba layers
_MAMBA_SIZES = "conv_kernel", "state_size", "group_count", "inner_size", "time_step_rank"
_SCALES = {
    "embedding_scale": "embedding_multiplier",
    "attention.scale": "attention_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
}


def attends_everywhere(settings: Settings) -> bool:
    """Whether a config has no Mamba layer. One of `HYBRID_CLASS` that lists no layers has nothing else."""
    if HYBRID_CLASS not in str(settings.get("architectures")):
        return True
    kinds = settings.items("layer_types", settings.count("num_hidden_layers"), str)
    return bool(kinds) and set(kinds) <= {"attention", "full_attention"}


class GraniteCheckpoint(Checkpoint):
    classes: ClassVar[tuple[str, ...]] = ("GraniteForCausalLM", HYBRID_CLASS)
    names = {
        **NAMES,
        **dict.fromkeys(("block_sparse_moe.router.layer", "block_sparse_moe.router"), "ffn_gate_inp"),
        "block_sparse_moe.input_linear": ("ffn_gate_exps", "ffn_up_exps"),
        "block_sparse_moe.output_linear": "ffn_down_exps",
        "block_sparse_moe.experts.gate_up_proj": NAMES["mlp.experts.gate_up_proj"],
        "block_sparse_moe.experts.down_proj": NAMES["mlp.experts.down_proj"],
        "shared_mlp.input_linear": ("ffn_gate_shexp", "ffn_up_shexp"),
        "shared_mlp.output_linear": "ffn_down_shexp",
    }
    interleave_rope = True

    @classmethod
    def fits(cls, settings: Settings) -> bool:
        return attends_everywhere(settings) and not settings.get("num_experts")

    def metadata(self) -> Metadata:
        settings = self.settings
        metadata = super().metadata() | {key: settings.number(name, 1) for key, name in _SCALES.items()}
        if HYBRID_CLASS in str(settings.get("architectures")):
            metadata["rope.scaling.finetuned"] = settings.get("position_embedding_type") == "rope"
        if settings.get("shared_intermediate_size"):  # without experts, the shared one is the feed-forward
            key = "expert_shared_feed_forward_length" if settings.get("num_experts") else "feed_forward_length"
            metadata[key] = settings.count("shared_intermediate_size")
        return metadata

    def rename(self, name: str) -> list[str]:
        targets = super().rename(name)
        return targets if self.settings.get("num_experts") else [target.replace("_shexp", "") for target in targets]


class Granite(Architecture):
    checkpoint: ClassVar[type[Checkpoint]] = GraniteCheckpoint
    # llama.cpp's converter writes Mamba's sizes for a Granite 4 without such layers. The last is for images.
    harmless_keys: ClassVar[tuple[str, ...]] = (*(f"ssm.{size}" for size in _MAMBA_SIZES), "deepstack_mapping")

    def embed(self) -> Op:
        return super().embed() * self.parameters.number("embedding_scale", 1.0)

    def layer(self, block: Block, x: Op) -> Op:
        scale = self.parameters.number("residual_scale", 1.0)
        x += self.attention(block, self.norm(f"{block}.attn_norm", x)) * scale
        return x + self.feed_forward(block, self.norm(f"{block}.ffn_norm", x)) * scale

    def feed_forward(self, block: Block, x: Op) -> Op:
        y, shared = super().feed_forward(block, x), self.parameters.count("expert_shared_feed_forward_length")
        return y + self.dense(block, x, shared, "_shexp") if shared and self.parameters.count("expert_count") else y

    def logits(self, x: Op) -> Op:
        logits = super().logits(x)
        return logits * (1 / self.parameters.number("logit_scale", 1.0)) if self.causal else logits

    def rotation(self, block: Block) -> Rotation | None:
        return super().rotation(block) if self.parameters.flag("rope.scaling.finetuned", True) else None
