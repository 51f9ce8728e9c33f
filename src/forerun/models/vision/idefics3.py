"""SmolVLM and Idefics3: a picture is enlarged and cut into tiles, and a small view of the whole follows them."""

import math

from forerun.graph.ops import Op
from forerun.models.settings import Metadata
from forerun.models.vision.checkpoint import NAMES, TowerCheckpoint
from forerun.models.vision.tower import Size, Tower, View

_AROUND = "<fake_token_around_image>"
_MOST_TILES = 6  # along a side; the vocabulary names no more


class Idefics3Checkpoint(TowerCheckpoint):
    projector = "idefics3"
    classes = ("Idefics3ForConditionalGeneration", "SmolVLMForConditionalGeneration")
    names = {**NAMES, "modality_projection.proj": "mm.model.fc"}
    defaults = {"hidden_size": 1152, "intermediate_size": 3072, "num_hidden_layers": 12, "num_attention_heads": 16}
    wraps_any_model = True

    def own_metadata(self) -> Metadata:
        side = self.settings.count("image_size")
        tiled = self.processor.get("do_image_splitting", True)
        longest = self.processor.section("size").count("longest_edge", 4 * side) if tiled else side
        return {"projector.scale_factor": self.outer.count("scale_factor", 2), "preproc_image_size": longest}


class Idefics3(Tower):
    checkpoint = Idefics3Checkpoint
    resample = "lanczos"
    heeds = ("most",)

    def layout(self, width: int, height: int) -> list[str | View]:
        side, each = self.side, self.most_patches // self.merge**2
        edge = min(self.parameters.size("vision.preproc_image_size", side), _MOST_TILES * side)
        for longest in range(edge, side, -side):
            scaled = _scaled(width, height, longest)
            columns, rows = (math.ceil(length / side) for length in scaled)
            if (rows * columns + 1) * each > (self.limits.most or math.inf):
                continue
            whole, parts = (scaled, (columns * side, rows * side)), list[str | View]()
            for row in range(rows):
                for column in range(columns):
                    box = column * side, row * side, (column + 1) * side, (row + 1) * side
                    parts += f"{_AROUND}<row_{row + 1}_col_{column + 1}>", (*whole, box)
                parts.append("\n")
            return [*parts, f"\n{_AROUND}<global-img>", (*whole, (side, side)), _AROUND]
        return [f"{_AROUND}<global-img>", ((side, side),), _AROUND]

    def project(self, x: Op) -> Op:
        return self.linear("mm.model.fc", x)


def _scaled(width: int, height: int, longest: int) -> Size:
    """With that longest side, and an even shorter one."""
    ratio = width / height
    short = int(longest / ratio if width >= height else longest * ratio)
    short = max(short + short % 2, 1)
    return (longest, short) if width >= height else (short, longest)
