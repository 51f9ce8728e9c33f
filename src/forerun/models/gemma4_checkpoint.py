"""Gemma 4's spelling in transformers. Its full layers have wider heads than its windowed ones, and may have fewer."""

from forerun.models.gemma3 import Gemma3Checkpoint
from forerun.models.settings import Config, Metadata

_ROPE = {
    "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
    "sliding_attention": {"rope_theta": 1e4},
}


class Gemma4Checkpoint(Gemma3Checkpoint):
    classes = tuple(
        f"Gemma4{kind}For{use}" for kind in ("", "Unified") for use in ("CausalLM", "ConditionalGeneration")
    )
    names = {
        **Gemma3Checkpoint.names,
        "embed_tokens_per_layer": "per_layer_token_embd",
        "per_layer_model_projection": "per_layer_model_proj",
        "per_layer_projection_norm": "per_layer_proj_norm",
        "per_layer_input_gate": "inp_gate",
        "per_layer_projection": "proj",
        "post_per_layer_input_norm": "post_norm",
        "layer_scalar": "layer_output_scale.weight",
        "router.proj": "ffn_gate_inp",
        "router.scale": "ffn_gate_inp.scale",
        "router.per_expert_scale": "ffn_down_exps.scale",
        "experts.gate_up_proj": "ffn_gate_up_exps.weight",
        "experts.down_proj": "ffn_down_exps.weight",
        "pre_feedforward_layernorm_2": "pre_ffw_norm_2",
        "post_feedforward_layernorm_1": "post_ffw_norm_1",
        "post_feedforward_layernorm_2": "post_ffw_norm_2",
    }
    defaults = {
        **Gemma3Checkpoint.defaults,
        "query_pre_attn_scalar": 1,
        "sliding_window": 512,
        "rope_parameters": _ROPE,
    }
    partial_rope = True
    norm_offset = 0.0
    byte_fallback_model = "gemma4"

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        settings = self.settings
        self._windowed = self.windowed_layers() or [
            (layer + 1) % 6 != 0 for layer in range(min(self.layers, 4096) - 1)
        ] + [False]
        overrides = settings.section("per_layer_config")
        own = overrides.section(next(iter(settings.get("per_layer_config", {})), ""))
        fewer = settings.get("num_global_key_value_heads") if settings.get("attention_k_eq_v") else None
        self._full_kv_heads = own.count("num_key_value_heads", fewer or self.kv_heads)
        self._window_head_size = self.head_size
        unlisted = self.head_size if settings.get("per_layer_config") is not None else 512
        self.head_size = own.count("head_dim", settings.count("global_head_dim", unlisted))

    def metadata(self) -> Metadata:
        settings, metadata = self.settings, super().metadata()
        optional = {
            "attention.shared_kv_layers": "num_kv_shared_layers",
            "embedding_length_per_layer_input": "hidden_size_per_layer_input",
        }
        counts = {target: settings.count(key) if settings.get(key) else 0 for target, key in optional.items()}
        if settings.get("use_double_wide_mlp"):
            hidden, first = settings.count("intermediate_size"), self.layers - counts["attention.shared_kv_layers"]
            metadata["feed_forward_length"] = [hidden * (1 + (layer >= first)) for layer in range(len(self._windowed))]
        if self._full_kv_heads != self.kv_heads:
            metadata["attention.head_count_kv"] = [self.kv_heads if w else self._full_kv_heads for w in self._windowed]
        if not settings.get("enable_moe_block"):
            metadata = {key: value for key, value in metadata.items() if not key.startswith("expert_")}
        sizes = "attention.key_length_swa", "attention.value_length_swa", "rope.dimension_count_swa"
        return {
            **metadata,
            **counts,
            "final_logit_softcapping": metadata.get("final_logit_softcapping", 0.0),  # llama.cpp's default is 30
            **dict.fromkeys(sizes, self._window_head_size),
            "attention.sliding_window": settings.count("sliding_window"),
            "attention.sliding_window_pattern": self._windowed,
        }
