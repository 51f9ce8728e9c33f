"""Qwen2 and Qwen2.5: Llama with biases on the queries, keys and values, and rope pairs half a head apart."""

from forerun.models.blocks import Architecture
from forerun.models.checkpoint import Checkpoint
from forerun.models.quant_mix import QuantMix


class Qwen2Checkpoint(Checkpoint):
    classes = ("Qwen2ForCausalLM", "Qwen2Model")
    tokenizer_class = "Qwen2"


class Qwen2(Architecture):
    checkpoint = Qwen2Checkpoint
    quant_mix = QuantMix(is_70b=lambda layers, grouped_queries: layers == 80)
