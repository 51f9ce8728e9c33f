"""Gemma 3n's spelling in transformers."""

import math
import re
from numbers import Real
from statistics import NormalDist

import numpy as np

from forerun.errors import ModelError
from forerun.models.gemma3 import Gemma3Checkpoint
from forerun.models.gemma4_checkpoint import Gemma4Checkpoint
from forerun.models.lazy import LazyTensor
from forerun.models.parts import Parts, concatenate
from forerun.models.settings import Config, Metadata

SPARSITY, SPARSE_LAYERS = 0.95, 10  # the share of gates that are closed in the first layers, unless stated

_PROJECTION = re.compile(r"(.*\baltup_(?:unembed_)?projections)\.(\d{1,9})\.weight")


def deviations(sparsity: float) -> float:
    """The z-score that this share of a normal distribution lies below."""
    return NormalDist().inv_cdf(sparsity) if sparsity else -math.inf


class Gemma3nCheckpoint(Gemma3Checkpoint):
    classes = ("Gemma3nForCausalLM", "Gemma3nForConditionalGeneration")
    names = {
        **Gemma3Checkpoint.names,
        **{module: name for module, name in Gemma4Checkpoint.names.items() if "per_layer" in module},
        "altup_projections": "altup_proj",
        "altup_unembed_projections": "altup_unembd_proj",
        "altup.correct_output_scale": "altup_correct_scale.weight",
        "altup.correction_coefs": "altup_correct_coef",
        "altup.prediction_coefs": "altup_predict_coef",
        "altup.modality_router": "altup_router",
        "altup.router_norm": "altup_router_norm",
        "laurel.linear_left": "laurel_l",
        "laurel.linear_right": "laurel_r",
        "laurel.post_laurel_norm": "laurel_post_norm",
    }
    defaults = {
        **Gemma3Checkpoint.defaults,
        "vocab_size": 262400,
        "intermediate_size": 16384,
        "num_key_value_heads": 2,
        "max_position_embeddings": 32768,
        "sliding_window": 512,
        "final_logit_softcapping": 30.0,
        "hidden_size_per_layer_input": 256,
        "altup_num_inputs": 4,
        "num_kv_shared_layers": 15,
    }
    norm_offset = 0.0

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self._hidden_widths: list[int] = []
        if isinstance(self.settings.get("intermediate_size"), list):  # the shared metadata takes only one
            self._hidden_widths = self.settings.items("intermediate_size", self.layers, int)
            text = config.get("text_config", {})
            super().__init__({**config, "text_config": {**text, "intermediate_size": None}})
        self._shared = self.settings.count("num_kv_shared_layers") if self.settings.get("num_kv_shared_layers") else 0
        self._projections: dict[str, Parts] = {}

    def metadata(self) -> Metadata:
        settings, metadata = self.settings, super().metadata()
        kinds = self.windowed_layers()
        if self._shared >= self.layers or set(kinds[: self.layers - self._shared]) != set(kinds):
            raise ModelError("config.json: num_kv_shared_layers leaves some layers with no keys to share")
        settings.require("altup_active_idx", 0)
        settings.require("altup_correct_scale", True)
        del metadata["attention.scale"]  # it is always 1
        usual = [SPARSITY * (layer < SPARSE_LAYERS < self.layers) for layer in range(len(kinds))]
        sparsities = settings.items("activation_sparsity_pattern", self.layers, Real) or usual
        if not all(0 <= sparsity < 1 for sparsity in sparsities):
            raise ModelError("config.json: activation_sparsity_pattern must list shares from 0 to below 1")
        if widths := self._hidden_widths:
            metadata["feed_forward_length"] = widths if len(set(widths)) > 1 else widths[0]
        return metadata | {
            "embedding_length_per_layer_input": settings.count("hidden_size_per_layer_input"),
            "altup.num_inputs": settings.count("altup_num_inputs"),
            "altup.active_idx": 0,
            "activation_sparsity_scale": list(map(deviations, sparsities)),
            "attention.shared_kv_layers": self._shared,
            "attention.sliding_window_pattern": kinds,
        }

    def windowed_layers(self) -> list[bool]:
        return super().windowed_layers() or [(layer + 1) % 5 != 0 for layer in range(min(self.layers, 4096))]

    def derived_tensors(self) -> dict[str, LazyTensor]:
        """llama.cpp wants key and value weights even in the layers that never use them. Later checkpoints have none."""
        row = LazyTensor.vector(self.head_size, lambda: np.zeros(self.head_size))
        shape = self.kv_heads * self.head_size, self.width
        matrix = LazyTensor(shape, lambda rows: np.broadcast_to(np.float32(0), shape)[rows].copy())
        return super().derived_tensors() | {
            f"blk.{layer}.attn_{name}.weight": zeros
            for layer in range(self.layers - self._shared, len(self.windowed_layers()))
            for name, zeros in (("k", matrix), ("v", matrix), ("k_norm", row))
        }

    def rename(self, name: str) -> list[str]:
        return super().rename(f"{part[1]}.weight" if (part := _PROJECTION.fullmatch(name)) else name)

    def convert(self, name: str, tensor: LazyTensor) -> dict[str, LazyTensor]:
        if not (part := _PROJECTION.fullmatch(name)):
            return super().convert(name, tensor)
        if tensor.shape != (self.width, self.width):
            raise ValueError("a projection is square")
        parts = self._projections.setdefault(part[1], Parts(self.settings.count("altup_num_inputs") - 1))
        matrices = parts.add(name, int(part[2]), tensor)
        return super().convert(name, LazyTensor.stack(matrices)) if matrices else {}

    def adapt(self, name: str, tensor: LazyTensor) -> LazyTensor:
        """Tokens for images and audio have no row for each layer, and use the first token's."""
        rows, vocab_size = self.settings.count("vocab_size_per_layer_input", 262144), self.settings.count("vocab_size")
        if name == "per_layer_token_embd.weight" and tensor.shape[0] == rows < vocab_size:
            return concatenate([tensor, tensor.take(np.zeros(vocab_size - rows, np.intp))])
        return tensor
