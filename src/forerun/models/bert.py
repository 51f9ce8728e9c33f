"""BERT and its kin: every token sees all others, norms follow the sums, and a head may score a pair of texts."""

import base64
import re
from contextlib import suppress
from typing import ClassVar

import numpy as np

from forerun.formats.gguf import GGUFFile
from forerun.graph import ops
from forerun.graph.ops import Function, Op, Rotation
from forerun.models.blocks import Block
from forerun.models.gpt_style import GptStyle, GptStyleCheckpoint
from forerun.models.lazy import LazyTensor
from forerun.models.settings import Config, Metadata

_UNUSED = re.compile(r"(cls|lm_head)\..*|vocab_.*|.*\.(position|token_type)_ids")


class BertCheckpoint(GptStyleCheckpoint):
    classes: ClassVar[tuple[str, ...]] = tuple(
        family + task
        for family in ("Bert", "DistilBert", "Roberta", "XLMRoberta")
        for task in ("Model", "ForMaskedLM", "ForSequenceClassification")
    )
    names = {
        "embeddings.word_embeddings": "token_embd",
        "embeddings.position_embeddings": "position_embd",
        "embeddings.token_type_embeddings": "token_types",
        "embeddings.LayerNorm": "token_embd_norm",
        **dict.fromkeys(("attention.self.query", "attention.q_lin"), "attn_q"),
        **dict.fromkeys(("attention.self.key", "attention.k_lin"), "attn_k"),
        **dict.fromkeys(("attention.self.value", "attention.v_lin"), "attn_v"),
        **dict.fromkeys(("attention.output.dense", "attention.out_lin"), "attn_output"),
        **dict.fromkeys(("attention.output.LayerNorm", "sa_layer_norm"), "attn_output_norm"),
        **dict.fromkeys(("intermediate.dense", "ffn.lin1"), "ffn_up"),
        **dict.fromkeys(("output.dense", "ffn.lin2"), "ffn_down"),
        **dict.fromkeys(("output.LayerNorm", "output_layer_norm"), "layer_output_norm"),
        **dict.fromkeys(("pooler.dense", "classifier.dense", "pre_classifier"), "cls"),
        **dict.fromkeys(("classifier", "classifier.out_proj"), "cls.output"),
    }
    defaults = {"tie_word_embeddings": True, "rms_norm_eps": 1e-12}

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        if (kind := str(config.get("model_type"))).endswith(("roberta", "camembert")):
            self.tokenizer_class = "Camembert" if kind == "camembert" else "Roberta"

    @property
    def _skipped_positions(self) -> int:
        """RoBERTa counts from after its padding token's id."""
        return self.settings.count("pad_token_id", 1) + 1 if "roberta" in str(self.settings.get("model_type")) else 0

    @property
    def _classifies(self) -> bool:
        return "Classification" in str(self.settings.get("architectures"))

    def position_metadata(self) -> Metadata:
        self.settings.require("position_embedding_type", "absolute")
        return {"context_length": self.settings.count("max_position_embeddings", 512) - self._skipped_positions}

    def metadata(self) -> Metadata:
        self.settings.require("is_decoder", False)
        metadata = super().metadata() | {"attention.causal": False}
        if self._classifies:
            labels = self.settings.get("id2label")
            metadata["classifier.output_labels"] = list(map(str, labels.values() if isinstance(labels, dict) else "01"))
            metadata["pooling_type"] = 4
        if self.settings.get("model_type") == "distilbert":
            metadata["classifier.relu"] = True
        return metadata | {"tokenizer.ggml.token_type_count": self.settings.count("type_vocab_size", 1)}

    def rename(self, name: str) -> list[str]:
        if _UNUSED.fullmatch(name) or ("pooler." in name and (self._skipped_positions or not self._classifies)):
            return []
        return super().rename(re.sub(r"\.beta$", ".bias", re.sub(r"\.gamma$", ".weight", name)))

    def adapt(self, name: str, tensor: LazyTensor) -> LazyTensor:
        positions = name == "position_embd.weight"
        return tensor.take(np.arange(self._skipped_positions, tensor.shape[0])) if positions else tensor


class Bert(GptStyle):
    checkpoint = BertCheckpoint
    activation = Function("exact_gelu")
    causal = False
    needs_16_bits = False
    harmless_keys = ("classifier.relu",)  # of a head that the file lacks
    neutral_keys = {"attention.causal": (False,)}

    @staticmethod
    def standardize(file: GGUFFile) -> None:
        """Ollama's Arctic Embed 2 lists the letters of its charsmap in Base64."""
        key = "tokenizer.ggml.precompiled_charsmap"
        if isinstance(letters := file.metadata.get(key), list):
            with suppress(TypeError, ValueError):  # the tokenizer names what is wrong with any other list
                file.metadata[key] = np.frombuffer(base64.b64decode("".join(letters), validate=True), np.uint8)

    def forward(self) -> Op:
        x = self.embed()
        if "token_types.weight" in self.parameters:
            types = self.parameters.matrix("token_types.weight", self.width)
            x += ops.EmbedPositions(types, part=1) if types.shape[0] > 1 else ops.Constant(types.to_float()[0].copy())
        x = self.norm("token_embd_norm", x)
        for block in self.blocks():
            x = self.norm(f"{block}.attn_output_norm", x + self.attention(block, x))
            x = self.norm(f"{block}.layer_output_norm", x + self.feed_forward(block, x))
        return x

    def logits(self, x: Op) -> Op:
        if "cls.weight" in self.parameters:
            relu = self.parameters.flag("classifier.relu", False)
            x = ops.Apply(self._head("cls", x), Function("relu") if relu else Function("soft_cap", 1))  # tanh
        return self._head("cls.output", x) if "cls.output.weight" in self.parameters else x

    def rotation(self, block: Block) -> Rotation | None:
        self.parameters.tensor("position_embd.weight", None, self.width)
        return None

    def _head(self, name: str, x: Op) -> Op:
        weight = self.parameters.matrix(f"{name}.weight", x.width)
        return ops.MatMul(x, weight, self.parameters.optional(f"{name}.bias", weight.shape[0]))
