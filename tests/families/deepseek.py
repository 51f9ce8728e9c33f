"""The families with latent attention."""

import transformers

from tests.families import STRETCHED, Family
from tests.families.hybrid import bias_the_routers

LATENT = {"num_key_value_heads": 4, "q_lora_rank": 32, "kv_lora_rank": 64, "first_k_dense_replace": 1}
LATENT |= {"qk_nope_head_dim": 32, "qk_rope_head_dim": 16, "v_head_dim": 24, "rms_norm_eps": 1e-6}
LATENT |= {"n_routed_experts": 12, "num_experts_per_tok": 3, "moe_intermediate_size": 32}
GROUPS = {"n_group": 4, "topk_group": 2}


def yarn(**scales):
    return {"rope_parameters": STRETCHED | {"rope_type": "yarn"} | scales}


def with_whole_queries(config):
    """As DeepSeek-V2-Lite is."""
    config.q_lora_rank = None
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")


FAMILIES = {
    "deepseek2": Family(
        "deepseek_v2",
        LATENT | yarn(mscale=0.707, mscale_all_dim=0.707),
        {
            "groups": GROUPS | {"topk_method": "group_limited_greedy", "routed_scaling_factor": 3.0},
            "plain yarn": yarn(),
            "odd sizes": {"kv_lora_rank": 26, "qk_nope_head_dim": 14, "qk_rope_head_dim": 6, "v_head_dim": 19},
        },
        build=with_whole_queries,
    ),
    "deepseek3": Family(
        "deepseek_v3",
        LATENT | GROUPS | yarn(mscale=1.0, mscale_all_dim=1.0),
        {"weights as they are": {"norm_topk_prob": False, "attention_bias": True, "tie_word_embeddings": True}},
        for_converter={"scoring_func": "sigmoid"},
        prepare=bias_the_routers,
    ),
    "glm-flash": Family("glm4_moe_lite", LATENT, prepare=bias_the_routers),
}
