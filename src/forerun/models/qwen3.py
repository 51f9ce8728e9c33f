"""Qwen3: Llama with a norm on each query and key head, and rope pairs half a head apart."""

from forerun.models.blocks import Architecture
from forerun.models.checkpoint import Checkpoint


class Qwen3Checkpoint(Checkpoint):
    classes = ("Qwen3ForCausalLM", "Qwen3Model")
    tokenizer_class = "Qwen2"


class Qwen3(Architecture):
    checkpoint = Qwen3Checkpoint
    head_norms = True
