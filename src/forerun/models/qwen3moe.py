"""Qwen3 with experts."""

from forerun.models.blocks import Architecture
from forerun.models.checkpoint import Checkpoint


class Qwen3MoeCheckpoint(Checkpoint):
    classes = ("Qwen3MoeForCausalLM",)
    tokenizer_class = "Qwen2"
    defaults = {"norm_topk_prob": False}


class Qwen3Moe(Architecture):
    checkpoint = Qwen3MoeCheckpoint
    head_norms = True
