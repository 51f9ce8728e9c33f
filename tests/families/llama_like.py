"""SmolLM3, Granite, OLMo and Mistral 3."""

from tests.families import STRETCHED, WINDOW, Family

YARN = STRETCHED | {"rope_type": "yarn"}
SCALES = {"embedding_multiplier": 3.0, "attention_multiplier": 0.2, "residual_multiplier": 0.6, "logits_scaling": 4.0}
MIXTURE = {"num_local_experts": 4, "num_experts_per_tok": 2}
# Granite 4 without Mamba layers. llama.cpp's converter knows only their real configs' word for attention.
GRANITE4 = {"layer_types": ["full_attention"] * 2, "position_embedding_type": "rope", "mamba_n_heads": 4}
GRANITE4 |= {"num_local_experts": 0, "num_experts_per_tok": 0, "shared_intermediate_size": 96}
MINISTRAL = YARN | {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.4}
MINISTRAL |= {"factor": 16.0, "original_max_position_embeddings": 32}


def olmo_ropes(full, local_base):
    return {"full_attention": full, "sliding_attention": {"rope_type": "default", "rope_theta": local_base}}


FAMILIES = {
    "smollm3": Family(
        "smollm3",
        {"num_hidden_layers": 4, "pad_token_id": 0},
        {"other layers without rope": {"no_rope_layers": [0, 1, 1, 0]}},
    ),
    "granite": Family("granite", SCALES, for_llama_cpp={"attention_bias": True, "mlp_bias": True}),
    "granite4": Family(
        "granitemoehybrid",
        SCALES | GRANITE4,
        {
            "no rope": {"position_embedding_type": "nope"},
            "a width of its own": {"shared_intermediate_size": 32},
            "experts": MIXTURE,
        },
        for_converter={"layer_types": ["attention"] * 2},
    ),
    "granitemoe": Family("granitemoe", SCALES | MIXTURE),
    "granitemoe-shared": Family("granitemoeshared", SCALES | MIXTURE | {"shared_intermediate_size": 32}),
    "olmo2": Family("olmo2"),
    "olmo3": Family(
        "olmo3",
        WINDOW | {"num_hidden_layers": 4, "rope_parameters": olmo_ropes(YARN, 1e4)},
        {
            "irregular windows": {"layer_types": ["full_attention", "sliding_attention"] * 2},
            "two bases": {"rope_parameters": olmo_ropes(YARN, 300.0)},
        },
    ),
    "ministral3": Family(
        "ministral3",
        {"head_dim": 32, "pad_token_id": 0, "rope_parameters": MINISTRAL},
        {"unequal scales": {"rope_parameters": MINISTRAL | {"mscale": 0.7, "mscale_all_dim": 1.3}}},
    ),
}
