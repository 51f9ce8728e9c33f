"""How a ModernBERT checkpoint maps to GGUF."""

from gguf import PoolingType

from forerun.graph.ops import Function
from forerun.models.checkpoint import Checkpoint
from forerun.models.rope_settings import rope_settings
from forerun.models.settings import Config, Metadata

PATTERN = "attention.sliding_window_pattern"
# By transformers' names, which the file keeps.
ACTIVATIONS = {
    "gelu": Function("exact_gelu"),
    **dict.fromkeys(("gelu_pytorch_tanh", "gelu_new", "gelu_fast"), Function("gelu")),
    **dict.fromkeys(("silu", "swish"), Function("silu")),
    "tanh": Function("soft_cap", 1),
}


class ModernBertCheckpoint(Checkpoint):
    classes = ("ModernBertModel", "ModernBertForMaskedLM", "ModernBertForSequenceClassification")
    names = {
        "embeddings.tok_embeddings": "token_embd",
        "embeddings.norm": "token_embd_norm",
        "attn_norm": "attn_norm",
        "attn.Wqkv": "attn_qkv",
        "attn.Wo": "attn_output",
        "mlp_norm": "ffn_norm",
        "mlp.Wi": "ffn_up",
        "mlp.Wo": "ffn_down",
        "final_norm": "output_norm",
        "head.dense": "cls",
        "head.norm": "cls.norm",
        "classifier": "cls.output",
    }
    defaults = {"max_position_embeddings": 8192, "hidden_activation": "gelu", "classifier_activation": "gelu"}
    activations = tuple(name for name in ACTIVATIONS if name != "tanh")
    layer_norm = True

    def __init__(self, config: Config) -> None:
        respelled = {
            "rope_theta": config.get("global_rope_theta", 160000),
            "rope_local_base_freq": config.get("local_rope_theta", 10000),
            "rms_norm_eps": config.get("norm_eps", 1e-5),
        }
        super().__init__({**config, **respelled, "sliding_window": None, "tie_word_embeddings": True})
        self._classifies = "Classification" in str(config.get("architectures"))

    def position_metadata(self) -> Metadata:
        settings, local = self.settings, rope_settings(self.settings, "sliding_attention")
        for rope in rope_settings(settings), local:
            rope.require("rope_type", "default")
        windowed = self.windowed_layers()
        period = [*windowed, False].index(False, 1) if windowed else settings.count("global_attn_every_n_layers", 3)
        regular = windowed == [layer % period != 0 for layer in range(len(windowed))]
        return super().position_metadata() | {
            "rope.freq_base_swa": local.number("rope_theta"),
            "attention.sliding_window": settings.count("local_attention", 128),
            PATTERN: period if regular else windowed,
        }

    def metadata(self) -> Metadata:
        settings = self.settings
        metadata = super().metadata() | {"attention.causal": False}
        metadata["hidden_activation"] = settings.get("hidden_activation")
        if not self._classifies:
            return metadata
        settings.require("classifier_pooling", "cls", "mean")
        settings.require("classifier_activation", "gelu", "silu", "tanh")
        labels = settings.get("id2label")
        return metadata | {
            "pooling_type": PoolingType.RANK.value,
            "classifier.pooling_type": PoolingType[settings.get("classifier_pooling", "cls").upper()].value,
            "classifier.activation": settings.get("classifier_activation", "gelu"),
            "classifier.output_labels": list(map(str, labels.values() if isinstance(labels, dict) else "01")),
        }

    def rename(self, name: str) -> list[str]:
        return [] if name.startswith(("head.", "decoder.")) and not self._classifies else super().rename(name)
