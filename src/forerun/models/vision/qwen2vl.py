"""Qwen2-VL: one view of about the picture's own size, whose patches know their row and column through rope."""

from functools import cached_property
from typing import ClassVar

import numpy as np

from forerun.graph.ops import Op, Rotation
from forerun.models.lazy import LazyTensor
from forerun.models.settings import Config, Metadata, Settings
from forerun.models.vision.checkpoint import TowerCheckpoint
from forerun.models.vision.tower import Tower, View, within_limits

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
    is_square = False
    has_grid = True
    heeds = ("least", "most")
    merge = 2
    harmless_tensors = ("v.position_embd.weight",)  # the first converter wrote one of zeros

    @property
    def most_patches(self) -> int:
        return self._tokens[1] * self.merge**2

    def layout(self, width: int, height: int) -> list[str | View]:
        unit = self.patch * self.merge
        sides = [max(round(side / unit), 1) for side in (width, height)]
        columns, rows = within_limits(sides, (width, height), unit, *self._tokens)
        return ["<|vision_start|>", ((columns * unit, rows * unit),), "<|vision_end|>"]

    def embed(self) -> Op:
        return self.patches(_SECOND_HALF)

    @cached_property
    def rotation(self) -> Rotation:
        pairs = self.rope_pairs
        frequencies = np.array(2 * [1e4 ** (-pair / pairs) for pair in range(pairs)], np.float32)
        return Rotation(frequencies, interleaved=False, parts=(1,) * pairs + (2,) * pairs)

    @cached_property
    def _tokens(self) -> tuple[int, int]:
        """The fewest and the most of a picture."""
        area, number = (self.patch * self.merge) ** 2, self.parameters.number
        pixels = number("vision.image_min_pixels", 8 * area), number("vision.image_max_pixels", 4096 * area)
        return self.limits.over(*(int(count) // area for count in pixels))
