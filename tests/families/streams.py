"""Families with several residual streams."""

from tests.families import EXPERTS, WINDOW, Family

WINDOWS = ["sliding_attention", "full_attention"]
GEMMA3N = WINDOW | {
    "num_hidden_layers": 4,
    "layer_types": 2 * WINDOWS,
    "num_kv_shared_layers": 2,
    "head_dim": 32,
    "vocab_size_per_layer_input": 320,
    "hidden_size_per_layer_input": 32,
    "laurel_rank": 8,
    "activation_sparsity_pattern": [0.95, 0.6, 0.0, 0.0],
    "final_logit_softcapping": 5.0,
}
# llama.cpp has all of these built in. It divides a variance by n - 1, which matters less in a wide layer.
GEMMA3N_AS_RELEASED = {
    "num_hidden_layers": 25,
    "layer_types": None,
    "num_kv_shared_layers": 5,
    "hidden_size_per_layer_input": 256,
    "laurel_rank": 64,
    "activation_sparsity_pattern": None,
    "final_logit_softcapping": 30.0,
    "intermediate_size": 2048,
}
LAYERS = ["linear_attention", "full_attention", "linear_attention", "full_attention"]
QWEN4EXP = EXPERTS | {
    "num_hidden_layers": 4,
    "layer_types": LAYERS,
    "head_dim": 32,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "output_gate_type": "sigmoid",
    "rope_parameters": {"rope_theta": 1e4, "partial_rotary_factor": 0.25, "mrope_section": [2, 1, 1]},
    "shared_expert_intermediate_size": 64,
    "hc_lowrank": 32,
    "indexer_n_heads": 16,  # with few, many blocks score 0, and each engine breaks such ties in its own way
    "indexer_kv_heads": 1,
    "indexer_head_dim": 32,
    "indexer_budget": 48,
    "indexer_compress_ratio": 4,
    "ple_layer_ids": [3],
    "ple_embed_dim": 128,
    "heads_per_ngram": 2,
    "ngram_vocab_size_base": 200,
    "split_ngram_parts": 14,
}


def steer_the_streams(model):
    """The router's input is divided by the width, so weights of the usual size would leave the streams apart."""
    for layer in model.model.layers:
        layer.altup.modality_router.weight.data *= 16
        altup, branches = layer.altup, [part for name, part in layer.named_children() if name.startswith("post_")]
        for part in *branches, layer.self_attn.q_norm, layer.laurel.post_laurel_norm, altup.prediction_coefs:
            part.weight.data *= 0.2  # or a deep model magnifies every rounding
        altup.correction_coefs.weight.data *= 0.2


FAMILIES = {
    "gemma3n": Family(
        "gemma3n_text",
        GEMMA3N,
        variants={
            "layers of several widths": {"intermediate_size": [96, 64, 128, 32], "altup_num_inputs": 3},
            "tokens without a row for each layer": {"vocab_size_per_layer_input": 256},
        },
        for_llama_cpp=GEMMA3N_AS_RELEASED,
        gelu=True,
        prepare=steer_the_streams,
    ),
    "qwen4exp": Family(
        "qwen4_exp_text",
        QWEN4EXP,
        variants={
            "no n-grams and two streams": {"ple_layer_ids": [], "hc_count": 2},
            "longer n-grams": {"ngram_size": 4, "ple_embed_dim": 60, "ple_conv_kernel_size": 3, "eos_token_id": 97},
            "blocks that straddle pages": {"indexer_compress_ratio": 3, "indexer_budget": 6, "indexer_head_dim": 8},
        },
        for_llama_cpp={"ple_embed_dim": 64},  # it takes that for the width
        for_converter={"layer_types": LAYERS},
        newer=True,
    ),
}
