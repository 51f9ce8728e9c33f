"""The checkpoints of DeepSeek V2 and V3, and of GLM-4.7-Flash, which has V3's layout."""

from gguf import ExpertGatingFuncType

from forerun.errors import ModelError
from forerun.models.checkpoint import NAMES, SOURCE_NAME, Checkpoint
from forerun.models.lazy import LazyTensor
from forerun.models.rope_settings import rope_settings
from forerun.models.settings import Config, Metadata

_V2 = "DeepseekV2ForCausalLM"


class Deepseek2Checkpoint(Checkpoint):
    classes = (_V2, "DeepseekV3ForCausalLM", "Glm4MoeLiteForCausalLM")
    names = {
        **NAMES,
        **{f"self_attn.{part}_proj": f"attn_{part}" for part in ("q_a", "q_b")},
        **{f"self_attn.{part}_layernorm": f"attn_{part}_norm" for part in ("q_a", "kv_a")},
        "self_attn.kv_a_proj_with_mqa": "attn_kv_a_mqa",
        "self_attn.kv_b_proj": ("attn_k_b", "attn_v_b"),
        **{f"mlp.shared_experts.{part}_proj": f"ffn_{part}_shexp" for part in ("gate", "up", "down")},
        "mlp.gate.e_score_correction_bias": "exp_probs_b.bias",
    }
    interleave_rope = True  # in the checkpoint too

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.head_size = self.settings.count("qk_rope_head_dim")  # all that rope sees of a head

    def count_key_heads(self) -> int:
        return 1

    def metadata(self) -> Metadata:
        settings = self.settings
        settings.require("rope_interleave", True)
        settings.require("moe_layer_freq", 1)
        rank = settings.count("kv_lora_rank")
        return (
            super().metadata()
            | self._routing()
            | {
                "attention.q_lora_rank": settings.count("q_lora_rank") if settings.get("q_lora_rank") else 0,
                "attention.kv_lora_rank": rank,
                "attention.key_length": rank + self.head_size,
                "attention.value_length": rank,
                "attention.key_length_mla": settings.count("qk_nope_head_dim") + self.head_size,
                "attention.value_length_mla": settings.count("v_head_dim"),
            }
        )

    def position_metadata(self) -> Metadata:
        metadata, rope = super().position_metadata(), rope_settings(self.settings)
        if rope.get("rope_type") != "default" and rope.get("mscale_all_dim"):
            # GGUF has one number for all of YaRN's scales.
            rope.require("rope_type", "yarn")
            rope.require("attention_factor", 1)
            if rope.get("mscale") != rope.get("mscale_all_dim"):
                raise ModelError("config.json: an mscale that differs from mscale_all_dim is not supported")
            metadata.pop("rope.scaling.attn_factor", None)
            metadata["rope.scaling.yarn_log_multiplier"] = 0.1 * rope.number("mscale_all_dim")
        return metadata

    def rename(self, name: str) -> list[str]:
        parts = SOURCE_NAME.fullmatch(name)
        if parts and int(parts["layer"] or 0) >= self.layers and self.settings.get("num_nextn_predict_layers"):
            return []  # a layer that predicts further tokens
        return super().rename(name)

    def convert(self, name: str, tensor: LazyTensor) -> dict[str, LazyTensor]:
        if not name.endswith("kv_b_proj.weight"):
            return super().convert(name, tensor)
        plain, heads = self.settings.count("qk_nope_head_dim"), LazyTensor.stack(tensor.split(self.heads))
        keys, values = heads.map(lambda run: run[:, :plain]).transposed(), heads.map(lambda run: run[:, plain:])
        return dict(zip(self.rename(name), (keys, values), strict=True))

    def adapt(self, name: str, tensor: LazyTensor) -> LazyTensor:
        return tensor

    def _routing(self) -> Metadata:
        settings = self.settings
        first_version = settings.get("architectures") == [_V2]
        gating = "softmax" if first_version else "sigmoid"
        settings.require("scoring_func", gating)
        settings.require("topk_method", *(("greedy", "group_limited_greedy") if first_version else ("noaux_tc",)))
        if first_version:
            settings.require("norm_topk_prob", False)
        counts = {"expert_count": "n_routed_experts", "expert_used_count": "num_experts_per_tok"}
        counts |= {"expert_shared_count": "n_shared_experts", "expert_feed_forward_length": "moe_intermediate_size"}
        grouped = not first_version or settings.get("topk_method") == "group_limited_greedy"
        if grouped and settings.count("topk_group", 1) < settings.count("n_group", 1):
            counts |= {"expert_group_count": "n_group", "expert_group_used_count": "topk_group"}
        return settings.counts(counts) | {
            "leading_dense_block_count": self._dense_layers(),
            "expert_gating_func": ExpertGatingFuncType[gating.upper()].value,
            "expert_weights_norm": bool(settings.get("norm_topk_prob", not first_version)),
            "expert_weights_scale": settings.number("routed_scaling_factor", 1),
        }

    def _dense_layers(self) -> int:
        settings = self.settings
        if not (kinds := settings.items("mlp_layer_types", self.layers, str)):
            return settings.count("first_k_dense_replace") if settings.get("first_k_dense_replace") else 0
        if kinds != sorted(kinds):
            raise ModelError("config.json: mlp_layer_types must list the dense layers first")
        return kinds.count("dense")
