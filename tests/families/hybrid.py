"""Qwen3-Next, LFM and Granite 4.0-H, whose layers are mostly recurrent."""

import torch

from tests.families import EXPERTS, STRETCHED, WINDOW, Family
from tests.families.classic import HYBRID


def bias_the_routers(model):
    """The biases that steer the choice of experts are buffers, and start as zeros."""
    generator = torch.Generator().manual_seed(1)
    for name, buffer in model.named_buffers():
        if name.endswith(("expert_bias", "e_score_correction_bias")):
            buffer.copy_(0.3 * torch.randn(buffer.shape, generator=generator))


LFM = {"num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"], "rms_norm_eps": None}
LFM3 = {"num_hidden_layers": 4, "layer_types": ["conv", "sliding_attention", "conv", "full_attention"]}
LFM3_ROPES = {
    "sliding_attention": {"rope_type": "default", "rope_theta": 500.0},
    "full_attention": {"rope_type": "default", "rope_theta": 1e5},
}
MAMBA = {"num_hidden_layers": 3, "layer_types": ["linear_attention", "full_attention", "linear_attention"]}
MAMBA |= {"mamba_n_heads": 8, "mamba_d_state": 16, "shared_intermediate_size": 64, "num_local_experts": 0}
MAMBA |= {"embedding_multiplier": 3.0, "attention_multiplier": 0.2, "residual_multiplier": 0.6, "logits_scaling": 2.0}
REAL_LAYER_TYPES = {"layer_types": ["mamba", "attention", "mamba"]}

FAMILIES = {
    "qwen3next": Family(
        "qwen3_next",
        HYBRID | EXPERTS | {"shared_expert_intermediate_size": 64, "rope_parameters": None},
        {
            "wide values": {"linear_key_head_dim": 24, "linear_value_head_dim": 84, "linear_num_value_heads": 2},
            "yarn rope": {"rope_parameters": STRETCHED | {"rope_type": "yarn", "partial_rotary_factor": 0.25}},
        },
    ),
    "lfm2": Family(
        "lfm2",
        LFM | {"intermediate_size": 110, "block_multiple_of": 32, "norm_eps": 1e-3},
        {"biases": {"conv_bias": True, "conv_L_cache": 5, "block_auto_adjust_ff_dim": False}},
    ),
    "lfm2moe": Family(
        "lfm2_moe",
        LFM | EXPERTS | {"num_dense_layers": 1},
        {"only experts": {"num_dense_layers": 0, "use_expert_bias": False}},
        prepare=bias_the_routers,
    ),
    "lfm3": Family(
        "lfm3",
        LFM | LFM3 | WINDOW | {"head_dim": 32, "pad_token_id": 0},
        {"plain": {"use_sandwich_norm": False, "rope_parameters": LFM3_ROPES, "tie_word_embeddings": False}},
        newer=True,
    ),
    "granitehybrid": Family(
        "granitemoehybrid",
        MAMBA | {"num_experts_per_tok": 0, "intermediate_size": 64},
        {
            "rope": {"position_embedding_type": "rope"},
            "groups": {"mamba_n_groups": 2, "mamba_d_state": 20, "mamba_conv_bias": False, "mamba_proj_bias": True},
        },
        for_converter=REAL_LAYER_TYPES,
    ),
    "granitehybrid-moe": Family(
        "granitemoehybrid",
        MAMBA | {"num_local_experts": 8, "num_experts_per_tok": 3, "intermediate_size": 32},
        for_llama_cpp={"mamba_n_groups": 2},
        for_converter=REAL_LAYER_TYPES,
    ),
}
