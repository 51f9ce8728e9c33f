"""LLaVA 1.5: CLIP, without its last layer, sees the square in the middle of a picture."""

import re

import numpy as np
from numpy.typing import NDArray

from forerun.errors import ModelError
from forerun.formats.gguf import Tensor
from forerun.graph.ops import Floats, Op
from forerun.models.settings import Metadata
from forerun.models.vision.checkpoint import NAMES, TowerCheckpoint
from forerun.models.vision.tower import Tower, View

_LAYER = re.compile(r"v\.blk\.(\d{1,9})\.")
_LONGEST = 16  # times the shorter side; a longer picture is cut before it is scaled, or it could grow huge


class LlavaCheckpoint(TowerCheckpoint):
    projector = "mlp"
    classes = ("LlavaForConditionalGeneration",)
    names = {**NAMES, "embeddings.class_embedding": "v.class_embd", "pre_layrnorm": "v.pre_ln"}
    names |= {"linear_1": "mm.0", "linear_2": "mm.2"}
    defaults = {"rms_norm_eps": 1e-5}
    activations = ("quick_gelu",)
    wraps_any_model = True

    def own_metadata(self) -> Metadata:
        self.settings.require("model_type", "clip_vision_model")
        self.outer.require("vision_feature_select_strategy", "default")
        self.outer.require("projector_hidden_act", "gelu")
        return {"block_count": self._layers, "feature_layer": [self._layers]}

    def rename(self, name: str) -> str | None:
        target = super().rename(name) or "v.post_ln"
        late = target.startswith("v.blk.") and int(target.split(".")[2]) >= self._layers
        return None if late or target.startswith("v.post_ln") else target

    @property
    def _layers(self) -> int:
        if not isinstance(layer := self.outer.get("vision_feature_layer", -2), int):
            raise ModelError(f"config.json: vision_feature_layer must be one layer, not {layer!r:.40}")
        return layer % (self.settings.count("num_hidden_layers") + 1)


class Llava(Tower):
    checkpoint = LlavaCheckpoint
    harmless_tensors = ("model.image_newline",)  # it parts rows of tiles

    @property
    def most_patches(self) -> int:
        return super().most_patches + 1  # the first stands for the whole picture

    def layout(self, width: int, height: int) -> list[str | View]:
        side, short = self.side, min(width, height)
        if max(width, height) > _LONGEST * short:
            left, top = (width - short) // 2, (height - short) // 2
            return [((left, top, left + short, top + short), (side, side))]
        width, height = int(side * width / short), int(side * height / short)
        left, top = (width - side) // 2, (height - side) // 2
        return [((width, height), (left, top, left + side, top + side))]

    def rows(self, patches: Floats, places: NDArray[np.int32]) -> tuple[Floats, NDArray[np.int32]]:
        return np.pad(patches, ((1, 0), (0, 0))), np.pad(places + 1, ((1, 0), (0, 0)))

    def merged(self, features: Floats) -> Floats:
        return features[1:]

    def positions(self) -> Tensor:
        table = super().positions().to_float().copy()
        table[0] += self.parameters.vector("v.class_embd", self.width)
        return Tensor.of("v.position_embd.weight", table)

    def forward(self) -> Op:
        layers = self.parameters.numbers("vision.feature_layer") or [self.layers]
        if (
            len(layers) > 1
            or self.parameters.numbers("vision.image_grid_pinpoints")
            or "mm.3.weight" in self.parameters
        ):
            raise self.parameters.error("of LLaVA's projectors, only that of version 1.5 is supported")
        x = self.norm("v.pre_ln", self.embed())
        for index in range(used := int(layers[0])):
            x = self.layer(index, x)
        for name in self.parameters.unused:
            if (layer := _LAYER.match(name)) and used <= int(layer[1]) < self.layers:
                self.parameters.ignore(name)
        return self.norm("v.post_ln", x) if "v.post_ln.weight" in self.parameters else x
