"""Qwen2 and Qwen2.5: Llama with biases on the queries, keys and values, and rope pairs half a head apart."""

from forerun.models.blocks import Architecture
from forerun.models.checkpoint import Checkpoint


class Qwen2Checkpoint(Checkpoint):
    classes = ("Qwen2ForCausalLM", "Qwen2Model")


class Qwen2(Architecture):
    checkpoint = Qwen2Checkpoint
