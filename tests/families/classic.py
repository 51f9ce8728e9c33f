"""Llama, Qwen, Gemma, gpt-oss, Phi, and the GPT-like families."""

from tests.families import EXPERTS, STRETCHED, WINDOW, Family

MIXTRAL = {"num_local_experts": 4, "num_experts_per_tok": 2}
HYBRID = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "linear_attention", "full_attention"],
    "head_dim": 32,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "rope_parameters": {"rope_theta": 1e4, "partial_rotary_factor": 0.25, "mrope_section": [2, 1, 1]},
}
GEMMA = WINDOW | {"head_dim": 32, "layer_types": ["sliding_attention", "full_attention"]}
GEMMA4 = GEMMA | {"global_head_dim": 64, "vocab_size_per_layer_input": 320, "final_logit_softcapping": 5.0}
OLD = {"intermediate_size": None, "num_key_value_heads": None, "rms_norm_eps": None}
LLAMA3 = STRETCHED | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = STRETCHED | {"rope_type": "yarn"}
LINEAR = {"rope_type": "linear", "rope_theta": 10000.0, "factor": 2.0}
LONG = {
    "rope_type": "longrope",
    "partial_rotary_factor": 0.75,
    "short_factor": [1] * 6,
    "long_factor": [1, 2, 3, 4, 6, 9],
}

FAMILIES = {
    "llama": Family(
        "llama",
        variants={
            "tied": {"tie_word_embeddings": True},
            "odd sizes": {"hidden_size": 54, "intermediate_size": 77, "num_attention_heads": 3}
            | {"num_key_value_heads": 1},
            "linear rope": {"rope_parameters": LINEAR},
            "llama3 rope": {"rope_parameters": LLAMA3},
        },
        for_llama_cpp={"attention_bias": True, "mlp_bias": True, "rope_parameters": LLAMA3},
    ),
    "mistral": Family(
        "mistral",
        WINDOW,
        {"window of several segments": {"sliding_window": 280}, "window of one token": {"sliding_window": 1}},
        for_llama_cpp={"sliding_window": 512},  # llama.cpp ignores Mistral's window
    ),
    "mixtral": Family("mixtral", MIXTRAL),
    "qwen2": Family("qwen2", {}, {"yarn rope": {"rope_parameters": YARN}}, for_llama_cpp={"rope_parameters": YARN}),
    "qwen3": Family(
        "qwen3",
        {"head_dim": 32},  # wider than hidden_size / heads, as in its real models
        for_llama_cpp={"tie_word_embeddings": True, "rope_parameters": LINEAR},
    ),
    "qwen3moe": Family("qwen3_moe", EXPERTS | {"norm_topk_prob": True}),
    "qwen35": Family(
        "qwen3_5_text",
        HYBRID,
        {"wide values": {"linear_key_head_dim": 24, "linear_value_head_dim": 84, "linear_conv_kernel_dim": 3}},
    ),
    "qwen35moe": Family("qwen3_5_moe_text", HYBRID | EXPERTS | {"shared_expert_intermediate_size": 64}),
    "gemma2": Family(
        "gemma2",
        GEMMA | {"query_pre_attn_scalar": 32, "attn_logit_softcapping": 3.0},
        {"irregular windows": {"layer_types": ["full_attention", "sliding_attention"], "query_pre_attn_scalar": 9}},
        gelu=True,
    ),
    "gemma3": Family(
        "gemma3_text",
        GEMMA | {"query_pre_attn_scalar": 32},
        {"stretched full layers": {"rope_scaling": {"rope_type": "linear", "factor": 8.0}}},
        for_llama_cpp={"num_hidden_layers": 6, "layer_types": None},  # its converter assumes the usual pattern
        gelu=True,
    ),
    "gemma4": Family(
        "gemma4_text",
        GEMMA4
        | {"num_hidden_layers": 4, "layer_types": 2 * GEMMA["layer_types"], "num_kv_shared_layers": 2}
        | {"hidden_size_per_layer_input": 32, "use_double_wide_mlp": True},
        gelu=True,
    ),
    "gemma4-moe": Family(
        "gemma4_text",
        GEMMA4
        | {"enable_moe_block": True, "num_experts": 8, "top_k_experts": 3, "moe_intermediate_size": 32}
        | {"hidden_size_per_layer_input": 0, "attention_k_eq_v": True, "num_global_key_value_heads": 1},
        gelu=True,
    ),
    "gpt-oss": Family(
        "gpt_oss",
        WINDOW | MIXTRAL | {"head_dim": 16, "max_position_embeddings": 131072},
        for_llama_cpp={
            "rope_parameters": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
            | {"truncate": True},
            "max_position_embeddings": 512,
        },
    ),
    "phi3": Family(
        "phi3",
        {"pad_token_id": 0, "original_max_position_embeddings": 512},
        {"long rope": {"original_max_position_embeddings": 128, "rope_parameters": LONG, "sliding_window": 99}},
        for_llama_cpp={
            "original_max_position_embeddings": 128,
            "rope_parameters": {"rope_type": "longrope", "short_factor": [1] * 8, "long_factor": [*range(1, 9)]},
        },
    ),
    "gpt2": Family("gpt2", OLD, for_converter={"n_ctx": 512}, gelu=True),
    "starcoder": Family("gpt_bigcode", OLD, {"many key heads": {"multi_query": False}}, gelu=True),
    "gptneox": Family(
        "gpt_neox",
        OLD | {"intermediate_size": 96},
        {"branches in turn": {"use_parallel_residual": False}},
        for_converter={"rotary_pct": 0.25},
        gelu=True,
    ),
    "falcon": Family(
        "falcon",
        OLD,
        {"two norms": {"new_decoder_architecture": True, "num_kv_heads": 2}},
        for_converter={"num_kv_heads": 1},
        gelu=True,
    ),
    "bloom": Family(
        "bloom", OLD | {"hidden_size": 96, "num_attention_heads": 6, "max_position_embeddings": None}, gelu=True
    ),
    "mpt": Family(
        "mpt", OLD | {"max_position_embeddings": None, "max_seq_len": 512, "attn_config": {"clip_qkv": 2.0}}, gelu=True
    ),
}
