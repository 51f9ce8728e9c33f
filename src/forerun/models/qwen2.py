"""Qwen2 and Qwen2.5: Llama with biases on the queries, keys and values, and rope pairs half a head apart."""

from forerun.models.checkpoint import Checkpoint
from forerun.models.llama import Llama


class Qwen2(Llama):
    checkpoint = Checkpoint(classes=("Qwen2ForCausalLM",))
