"""Gemma 3: one square view, whose patches are averaged in squares. Its cells all see each other in the text model."""

import math

import numpy as np

from forerun.formats.gguf import Tensor
from forerun.graph import ops
from forerun.graph.chunks import Kind
from forerun.graph.ops import Floats, Op
from forerun.models.lazy import LazyTensor
from forerun.models.settings import Metadata
from forerun.models.vision.checkpoint import NAMES, TowerCheckpoint
from forerun.models.vision.tower import Tower, View

_NORM, _PROJECTION = "mm.soft_emb_norm.weight", "mm.input_projection.weight"


class Gemma3Checkpoint(TowerCheckpoint):
    projector = "gemma3"
    classes = ("Gemma3ForConditionalGeneration",)
    names = {**NAMES, "mm_soft_emb_norm": "mm.soft_emb_norm", "mm_input_projection_weight": _PROJECTION}

    def own_metadata(self) -> Metadata:
        patches = self.settings.count("image_size") // self.settings.count("patch_size")
        return {"projector.scale_factor": patches // math.isqrt(self.outer.count("mm_tokens_per_image", 256))}

    def convert(self, name: str, tensor: LazyTensor) -> dict[str, LazyTensor]:
        return {name: tensor.map(lambda weight: weight + np.float32(1)) if name == _NORM else tensor}


class Gemma3(Tower):
    checkpoint = Gemma3Checkpoint
    placeholder = "<start_of_image>"
    resample = "bilinear"
    kind = Kind.MUTUAL
    merge = 4

    def layout(self, width: int, height: int) -> list[str | View]:
        return ["\n\n<start_of_image>", *super().layout(width, height), "<end_of_image>\n\n"]

    def merged(self, features: Floats) -> Floats:
        return self.averaged(features)

    def project(self, x: Op) -> Op:
        weight = self.parameters.tensor(_PROJECTION, self.width, None).to_float().T
        normed = ops.Norm(x, self.parameters.vector(_NORM, self.width), self.epsilon)
        return ops.MatMul(normed, Tensor.of(_PROJECTION, weight))
