"""EmbeddingGemma: Gemma 3 as an encoder, with windows on both sides and two dense layers after pooling."""

from collections.abc import Sequence

from forerun.errors import ModelError
from forerun.formats.dialects import rename_architecture, rename_tensors
from forerun.formats.gguf import GGUFFile
from forerun.graph.program import Program, trace
from forerun.models.encoder import PROJECTED, WindowedEncoder
from forerun.models.gemma3 import Gemma3, Gemma3Checkpoint
from forerun.models.lazy import LazyTensor
from forerun.models.settings import Config, Metadata

_DENSE = "dense_2", "dense_3"


class GemmaEmbeddingCheckpoint(Gemma3Checkpoint):
    classes = ("Gemma3TextModel",)

    def __init__(self, config: Config) -> None:
        if config.get("use_bidirectional_attention") is not True:
            raise ModelError("config.json: a Gemma3TextModel is supported only with use_bidirectional_attention")
        super().__init__({**config, "use_bidirectional_attention": False})
        self._dense: dict[str, LazyTensor] = {}

    def add_dense_layers(self, layers: Sequence[LazyTensor]) -> None:
        inner = layers[0].shape[0]
        if [layer.shape for layer in layers] != [(inner, self.width), (self.width, inner)]:
            raise ModelError(f"modules.json must have two Dense modules, from {self.width} values and back, or none")
        self._dense = dict(zip(_DENSE, layers, strict=True))

    def metadata(self) -> Metadata:
        metadata = super().metadata() | {"attention.causal": False}
        for name, layer in self._dense.items():
            metadata |= {f"{name}_feat_in": layer.shape[1], f"{name}_feat_out": layer.shape[0]}
        return metadata

    def derived_tensors(self) -> dict[str, LazyTensor]:
        return super().derived_tensors() | {f"{name}.weight": layer for name, layer in self._dense.items()}


class GemmaEmbedding(WindowedEncoder, Gemma3):
    checkpoint = GemmaEmbeddingCheckpoint
    harmless_keys = ("attention.causal", "dense_[23]_feat_*")  # llama.cpp does not heed the first either
    harmless_tensors = ("output.weight",)

    @staticmethod
    def is_relative(file: GGUFFile) -> bool:
        """Ollama's file calls itself gemma3."""
        return file.get("general.architecture", str, "") == "gemma3" and "dense.0.weight" in file.tensors

    @staticmethod
    def standardize(file: GGUFFile) -> None:
        if not GemmaEmbedding.is_relative(file):
            return
        Gemma3.standardize(file)
        rename_architecture(file, "gemma-embedding")
        file.metadata.pop("gemma-embedding.attention.sliding_window_pattern", None)
        for index, name in enumerate(_DENSE):
            rename_tensors(file, f"dense.{index}.weight", f"{name}.weight")
        if "norm.weight" in file.tensors:
            file.tensors["output_norm.weight"] = file.tensors.pop("norm.weight")

    def trace(self) -> Program:
        hidden = self.forward()
        if not any(f"{name}.weight" in self.parameters for name in _DENSE):
            return trace(hidden)
        # They are linear, so they may come before the pooling.
        inner = self.parameters.tensor("dense_2.weight", None, self.width).shape[0]
        projected = self.linear("dense_3", self.linear("dense_2", hidden, inner), self.width)
        return trace(projected, hidden, **{PROJECTED: projected})
