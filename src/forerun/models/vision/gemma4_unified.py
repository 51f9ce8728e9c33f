"""Gemma 4's unified models have no encoder: one product makes a token of each square of patches."""

import numpy as np
from numpy.typing import NDArray

from forerun.graph import ops
from forerun.graph.ops import Floats, Op
from forerun.models.vision.gemma4 import Gemma4
from forerun.models.vision.gemma4_checkpoint import Gemma4UnifiedCheckpoint

_EPSILON = 1e-5  # PyTorch's; the file's is that of the last norm


class Gemma4Unified(Gemma4):
    checkpoint = Gemma4UnifiedCheckpoint

    def read_sizes(self) -> None:
        self.patch, self.merge = self.patch * self.merge, 1
        if any(self.parameters.count(f"vision.{key}") for key in ("block_count", "attention.head_count")):
            raise self.parameters.error("a projector of this type has no layers and no heads")

    def rows(self, patches: Floats, places: NDArray[np.int32]) -> tuple[Floats, NDArray[np.int32]]:
        return np.hstack([patches, self.learned_places(places)]), places

    def forward(self) -> Op:
        x = self.linear("v.patch_embd", self._norm(1, ops.Given(0, 3 * self.patch**2)), self.width)
        return self._norm(3, self._norm(2, x) + self.given_places())

    def merged(self, features: Floats) -> Floats:
        return features

    def _norm(self, number: int, x: Op) -> Op:
        weight, bias = (self.parameters.vector(f"v.patch_norm.{number}.{part}", x.width) for part in ("weight", "bias"))
        return ops.Norm(x, weight, _EPSILON, True, bias)
