"""How transformers spells T5."""

import re

from forerun.errors import ModelError
from forerun.models.checkpoint import Checkpoint
from forerun.models.settings import Metadata

_NAME = re.compile(
    r"(?:(?P<half>enc|dec)oder\.)?(?:block\.(?P<layer>\d+)\.layer\.(?P<part>\d)\.)?(?P<module>.*)\.weight"
)


class T5Checkpoint(Checkpoint):
    classes = ("T5ForConditionalGeneration", "T5WithLMHeadModel", "MT5ForConditionalGeneration")
    names = {
        "shared": "token_embd",
        "lm_head": "output",
        "final_layer_norm": "output_norm",
        **{f"SelfAttention.{part}": f"attn_{part}" for part in "qkvo"},
        **{f"EncDecAttention.{part}": f"cross_attn_{part}" for part in "qkvo"},
        "SelfAttention.relative_attention_bias": "attn_rel_b",
        "DenseReluDense.wi": "ffn_up",
        "DenseReluDense.wi_0": "ffn_gate",
        "DenseReluDense.wi_1": "ffn_up",
        "DenseReluDense.wo": "ffn_down",
    }
    defaults = {"tie_word_embeddings": True, "max_position_embeddings": 512}

    def position_metadata(self) -> Metadata:
        self.settings.require("relative_attention_max_distance", 128)
        return {"attention.relative_buckets_count": self.settings.count("relative_attention_num_buckets", 32)}

    def metadata(self) -> Metadata:
        settings = self.settings
        settings.require("feed_forward_proj", "relu", "gated-gelu")
        if not isinstance(start := settings.get("decoder_start_token_id", 0), int):
            raise ModelError(f"config.json: decoder_start_token_id must be a whole number, not {start!r:.40}")
        return super().metadata() | {
            "decoder_block_count": settings.count("num_decoder_layers", self.layers),
            "decoder_start_token_id": start,
            "logit_scale": self.width**-0.5 if settings.get("scale_decoder_outputs", self.tied) else 1.0,
        }

    def rename(self, name: str) -> list[str]:
        parts = _NAME.fullmatch(name)
        if parts and parts["module"] in ("embed_tokens", "EncDecAttention.relative_attention_bias"):
            return []  # a copy of `shared`, and a table that the first checkpoints saved but never used
        crossing = parts and parts["half"] == "dec" and parts["part"] == "1"
        norm = "attn_norm" if parts and parts["part"] == "0" else "cross_attn_norm" if crossing else "ffn_norm"
        if not parts or not (found := {**self.names, "layer_norm": norm}.get(parts["module"])):
            raise ModelError(f"unknown tensor {name:.200}: config.json describes a model without it")
        half, block = f"{parts['half']}." if parts["half"] else "", f"blk.{parts['layer']}." if parts["layer"] else ""
        return [f"{half}{block}{found}.weight"]
