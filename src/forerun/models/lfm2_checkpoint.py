"""The checkpoints of LFM2, which those of its relatives build on."""

from typing import ClassVar

from forerun.errors import ModelError
from forerun.models.checkpoint import NAMES, Checkpoint
from forerun.models.lazy import LazyTensor
from forerun.models.recurrent import adapt_recurrent, layer_types
from forerun.models.settings import Config, Metadata


class Lfm2Checkpoint(Checkpoint):
    classes: ClassVar[tuple[str, ...]] = ("Lfm2ForCausalLM", "LFM2ForCausalLM", "Lfm2VlForConditionalGeneration")
    names = {
        **NAMES,
        **{f"conv.{part}": f"shortconv.{part}" for part in ("in_proj", "conv", "out_proj")},
        **{"feed_forward.w1": "ffn_gate", "feed_forward.w3": "ffn_up", "feed_forward.w2": "ffn_down"},
        **{"self_attn.q_layernorm": "attn_q_norm", "self_attn.k_layernorm": "attn_k_norm"},
        **{"operator_norm": "attn_norm", "self_attn.out_proj": "attn_output", "ffn_norm": "ffn_norm"},
        "embedding_norm": "token_embd_norm",
    }
    defaults = {
        **{"rope_theta": 1e6, "max_position_embeddings": 128000, "tie_word_embeddings": True, "conv_L_cache": 3},
        **{"block_auto_adjust_ff_dim": True, "block_ffn_dim_multiplier": 1, "block_multiple_of": 256},
    }
    known_layers: ClassVar[tuple[str, ...]] = ("conv", "full_attention")

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.tied = bool(self.settings.get("tie_embedding", self.tied))

    def metadata(self) -> Metadata:
        settings = self.settings
        return super().metadata() | {
            "feed_forward_length": self.hidden_width(),
            "attention.head_count_kv": [self.kv_heads * (kind != "conv") for kind in self.layer_kinds()],
            "attention.layer_norm_rms_epsilon": settings.number("norm_eps", 1e-5),
            "shortconv.l_cache": settings.count("conv_L_cache"),
        }

    def hidden_width(self) -> int:
        settings = self.settings
        width = settings.count("block_ff_dim" if settings.get("block_ff_dim") else "intermediate_size")
        if not settings.get("block_auto_adjust_ff_dim"):
            return width
        if not settings.get("block_ffn_dim_multiplier"):
            return 2 * width // 3
        width = int(settings.number("block_ffn_dim_multiplier") * (2 * width // 3))
        return width + -width % settings.count("block_multiple_of")

    def layer_kinds(self) -> list[str]:
        attending = self.settings.get("full_attn_idxs", range(self.layers))  # as the first configs say it
        if not isinstance(attending, list | range):
            raise ModelError("config.json: full_attn_idxs must list layers")
        listed = layer_types(self, *self.known_layers)
        return listed or ["full_attention" if layer in attending else "conv" for layer in range(self.layers)]

    def adapt(self, name: str, tensor: LazyTensor) -> LazyTensor:
        return adapt_recurrent(name, tensor)
