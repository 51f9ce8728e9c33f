"""Qwen3-VL and Qwen3.5: Qwen2-VL with a table of positions stretched over the view, and rows from inner layers too."""

import math
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from forerun.errors import ModelError
from forerun.graph import ops
from forerun.graph.ops import Floats, Function, Op
from forerun.models.settings import Metadata
from forerun.models.vision.qwen2vl import QWEN_NAMES, Qwen2Vl, Qwen2VlCheckpoint

_DEEP = "deepstack_merger_list."


class Qwen3VlCheckpoint(Qwen2VlCheckpoint):
    projector = "qwen3vl_merger"
    classes = tuple(f"{name}ForConditionalGeneration" for name in ("Qwen3VL", "Qwen3VLMoe", "Qwen3_5", "Qwen3_5Moe"))
    names = {**QWEN_NAMES, "pos_embed": "v.position_embd", "mlp.linear_fc1": "ffn_up", "mlp.linear_fc2": "ffn_down"}
    names |= {"merger.norm": "v.post_ln", "merger.linear_fc1": "mm.0", "merger.linear_fc2": "mm.2"}
    activations = ("gelu_pytorch_tanh",)
    splits_attention = False

    def own_metadata(self) -> Metadata:
        side = math.isqrt(self.settings.count("num_position_embeddings", 2304)) * self.settings.count("patch_size")
        flags = [layer in self._deep for layer in range(min(self.settings.count("num_hidden_layers"), 1024))]
        return super().own_metadata() | {"image_size": side, "is_deepstack_layers": flags}

    def rename(self, name: str) -> str | None:
        for number, layer in enumerate(self._deep):
            if part := name.partition(f"{_DEEP}{number}.")[2]:
                return f"v.deepstack.{layer}.{part.removeprefix('linear_')}"
        return super().rename(name)

    @property
    def _deep(self) -> list[int]:
        layers = self.settings.get("deepstack_visual_indexes", [])
        if not isinstance(layers, list) or not all(type(layer) is int for layer in layers) or layers != sorted(layers):
            raise ModelError("config.json: deepstack_visual_indexes must list layers in order")
        return layers


class Qwen3Vl(Qwen2Vl):
    checkpoint = Qwen3VlCheckpoint

    def rows(self, patches: Floats, places: NDArray[np.int32]) -> tuple[Floats, NDArray[np.int32]]:
        """Each patch brings its row of the table, which is interpolated from corner to corner."""
        table = self._table()
        for axis in 0, 1:
            at = np.linspace(0, table.shape[axis] - 1, places[:, 1 + axis].max() + 1, dtype=np.float32)
            below, above = np.floor(at).astype(np.intp), np.ceil(at).astype(np.intp)
            share = np.expand_dims(at - np.floor(at), (1 - axis, 2))
            table = table.take(below, axis) * (1 - share) + table.take(above, axis) * share
        return np.hstack([patches, table[places[:, 1], places[:, 2]]]), places

    def forward(self) -> Op:
        x, inner = self.embed() + ops.Given(3 * self.patch**2, self._table().shape[2]), []
        for index in range(self.layers):
            x = self.layer(index, x)
            inner += [x] * (index in self._deep)
        return ops.Join([self.norm("v.post_ln", x), *inner])

    def project(self, x: Op) -> Op:
        last, *inner = x.split(*[self.width] * (1 + len(self._deep)))
        slices = [super().project(last)]
        for name, features in zip((f"v.deepstack.{layer}" for layer in self._deep), inner, strict=True):
            normed = self.norm(f"{name}.norm", features)
            slices.append(self.mlp(f"{name}.fc1", f"{name}.fc2", normed, Function("exact_gelu"), slices[0].width))
        return ops.Join(slices)

    def _table(self) -> Floats:
        side = self.side // self.patch
        return self.parameters.tensor("v.position_embd.weight", side**2, self.width).to_float().reshape(side, side, -1)

    @cached_property
    def _deep(self) -> list[int]:
        """llama.cpp goes by the tensors alone. The key tells when they are missing."""
        flags = self.parameters.numbers("vision.is_deepstack_layers")
        return [
            layer
            for layer in range(min(self.layers, 1024))
            if any(flags[layer : layer + 1]) or f"v.deepstack.{layer}.fc1.weight" in self.parameters
        ]
