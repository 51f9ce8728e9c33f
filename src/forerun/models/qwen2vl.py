"""The text model of Qwen2-VL and Qwen2.5-VL: Qwen2, with blocks of rope's pairs for a picture's rows and columns."""

from forerun.models.blocks import Architecture
from forerun.models.checkpoint import Checkpoint


class Qwen2VlCheckpoint(Checkpoint):
    classes = ("Qwen2VLForConditionalGeneration", "Qwen2_5_VLForConditionalGeneration")
    tokenizer_class = "Qwen2"


class Qwen2Vl(Architecture):
    checkpoint = Qwen2VlCheckpoint
    rope_sections = "blocks"
