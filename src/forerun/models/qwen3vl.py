"""The text model of Qwen3-VL: Qwen3, whose first layers each add a further slice of a picture's rows."""

from forerun.graph import ops
from forerun.graph.ops import Op
from forerun.models.blocks import Architecture, Block
from forerun.models.checkpoint import Checkpoint
from forerun.models.settings import Metadata


class Qwen3VlCheckpoint(Checkpoint):
    classes = ("Qwen3VLForConditionalGeneration",)
    tokenizer_class = "Qwen2"

    def metadata(self) -> Metadata:
        deep = self.settings.section("vision_config").get("deepstack_visual_indexes", [])
        count = len(deep) if isinstance(deep, list) else 0
        return {"rope.dimension_sections": [24, 20, 20, 0], **super().metadata(), "n_deepstack_layers": count}


class Qwen3Vl(Architecture):
    checkpoint = Qwen3VlCheckpoint
    head_norms = True
    rope_sections = "alternating"

    def layer(self, block: Block, x: Op) -> Op:
        x = super().layer(block, x)
        deep = block.index < self.parameters.count("n_deepstack_layers")
        return x + ops.Given((block.index + 1) * self.width, self.width) if deep else x
