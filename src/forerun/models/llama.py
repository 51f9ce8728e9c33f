"""Llama, and the many models with its layout: Mistral has a window, and Mixtral has experts."""

from forerun.models.blocks import Architecture
from forerun.models.checkpoint import NAMES, Checkpoint


class LlamaCheckpoint(Checkpoint):
    classes = ("LlamaForCausalLM", "MistralForCausalLM", "MixtralForCausalLM", "LlamaModel", "MistralModel")
    names = {
        **NAMES,
        "block_sparse_moe.gate": "ffn_gate_inp",
        "block_sparse_moe.experts.w1": "ffn_gate_exps.weight",
        "block_sparse_moe.experts.w2": "ffn_down_exps.weight",
        "block_sparse_moe.experts.w3": "ffn_up_exps.weight",
    }
    interleave_rope = True


class Llama(Architecture):
    checkpoint = LlamaCheckpoint
