"""Llama, and the many models with its layout: Mistral has a window, and Mixtral has experts."""

from forerun.formats.gguf import GGUFFile
from forerun.models.blocks import Architecture
from forerun.models.checkpoint import NAMES, Checkpoint
from forerun.models.quant_mix import QuantMix

# What transformers assumes for a text model whose config is nested in another's.
LLAMA_7B = {"vocab_size": 32000, "hidden_size": 4096, "intermediate_size": 11008}
LLAMA_7B |= {"num_hidden_layers": 32, "num_attention_heads": 32}
_LLAMA_3_END_OF_TURN = 128009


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
    quant_mix = QuantMix(is_70b=lambda layers, grouped_queries: layers == 80 and grouped_queries)  # the 65B has none

    @staticmethod
    def standardize(file: GGUFFile) -> None:
        """The first files of Llama 3 name no rule for splitting text. The default one would also leave out BOS."""
        is_llama_3 = file.get("tokenizer.ggml.tokens", list, [])[_LLAMA_3_END_OF_TURN:][:1] == ["<|eot_id|>"]
        if is_llama_3 and file.get("tokenizer.ggml.pre", str, "") in ("", "default"):
            file.metadata["tokenizer.ggml.pre"] = "llama-bpe"
