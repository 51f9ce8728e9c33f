"""Qwen2-VL: one view of about the picture's own size, whose patches know their row and column through rope."""

import math
from functools import cached_property
from typing import ClassVar

import numpy as np

from forerun.graph.ops import Op, Rotation
from forerun.models.lazy import LazyTensor
from forerun.models.settings import Config, Metadata, Settings
from forerun.models.vision.checkpoint import TowerCheckpoint
from forerun.models.vision.tower import Tower, View

QWEN_NAMES = {
    "patch_embed.proj": "v.patch_embd",
    "norm1": "ln1",
    "attn.qkv": "attn_qkv",
    "attn.proj": "attn_out",
    "norm2": "ln2",
    "mlp.fc1": "ffn_up",
    "mlp.fc2": "ffn_down",
    "merger.ln_q": "v.post_ln",
    "merger.mlp.0": "mm.0",
    "merger.mlp.2": "mm.2",
}
_SECOND_HALF = "v.patch_embd.weight.1"


class Qwen2VlCheckpoint(TowerCheckpoint):
    projector = "qwen2vl_merger"
    classes: ClassVar[tuple[str, ...]] = ("Qwen2VLForConditionalGeneration",)
    names = QWEN_NAMES
    defaults: ClassVar[Config] = {"image_size": 560, "patch_size": 14, "depth": 32}
    activations: ClassVar[tuple[str, ...]] = ("quick_gelu",)
    splits_attention = True  # llama.cpp wants three products

    def __init__(self, config: Config, processor: Config) -> None:
        super().__init__(config, processor)
        if self.projector == Qwen2VlCheckpoint.projector:  # its hidden_size is the text model's
            width = self.settings.count("embed_dim", 1280)
            sizes = {"hidden_size": width, "intermediate_size": int(width * self.settings.number("mlp_ratio", 4))}
            self.settings = Settings(self.outer.get("vision_config", {}) | sizes, self.defaults)

    def own_metadata(self) -> Metadata:
        self.settings.require("temporal_patch_size", 2)
        self.settings.require("spatial_merge_size", 2)
        return {"spatial_merge_size": 2}

    def convert(self, name: str, tensor: LazyTensor) -> dict[str, LazyTensor]:
        if name == "v.patch_embd.weight":
            return {name: tensor.map(lambda run: run[:, :, 0]), _SECOND_HALF: tensor.map(lambda run: run[:, :, 1])}
        if "attn_qkv" in name and self.splits_attention:
            return {name.replace("qkv", part): third for part, third in zip("qkv", tensor.split(3), strict=True)}
        return {name: tensor}


class Qwen2Vl(Tower):
    checkpoint: ClassVar[type[TowerCheckpoint]] = Qwen2VlCheckpoint
    placeholder = "<|vision_start|><|image_pad|><|vision_end|>"
    has_grid = True
    heeds = ("least", "most")
    merge = 2

    @property
    def most_patches(self) -> int:
        return self._tokens[1] * self.merge**2

    def layout(self, width: int, height: int) -> list[str | View]:
        unit, (least, most) = self.patch * self.merge, self._tokens
        sides = [max(round(side / unit), 1) for side in (width, height)]
        if math.prod(sides) > most:
            scale = math.sqrt(width * height / (most * unit**2))
            sides = [max(math.floor(side / scale / unit), 1) for side in (width, height)]
        elif math.prod(sides) < least:
            scale = math.sqrt(least * unit**2 / (width * height))
            sides = [math.ceil(side * scale / unit) for side in (width, height)]
        longer = int(sides[1] > sides[0])
        sides[1 - longer] = min(sides[1 - longer], math.isqrt(most))
        sides[longer] = min(sides[longer], most // sides[1 - longer])  # rounding up may have passed the limit
        return ["<|vision_start|>", ((sides[0] * unit, sides[1] * unit),), "<|vision_end|>"]

    def embed(self) -> Op:
        return self.patches(_SECOND_HALF)

    @cached_property
    def rotation(self) -> Rotation:
        pairs = self.width // self.heads // 4
        frequencies = np.array(2 * [1e4 ** (-pair / pairs) for pair in range(pairs)], np.float32)
        return Rotation(frequencies, interleaved=False, parts=(1,) * pairs + (2,) * pairs)

    @cached_property
    def _tokens(self) -> tuple[int, int]:
        """The fewest and the most of a picture. Where the two clash, the user's wins."""
        area, (least, most) = (self.patch * self.merge) ** 2, self.limits
        most = most or max(int(self.parameters.number("vision.image_max_pixels", 4096 * area)) // area, least or 1)
        return least or min(int(self.parameters.number("vision.image_min_pixels", 8 * area)) // area, most), most
