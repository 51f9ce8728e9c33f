"""The text model of Qwen2-VL and Qwen2.5-VL: Qwen2, with blocks of rope's pairs for a picture's rows and columns."""

from forerun.formats.dialects import rename_architecture
from forerun.formats.gguf import GGUFFile
from forerun.models.blocks import Architecture
from forerun.models.checkpoint import Checkpoint


class Qwen2VlCheckpoint(Checkpoint):
    classes = ("Qwen2VLForConditionalGeneration", "Qwen2_5_VLForConditionalGeneration")
    tokenizer_class = "Qwen2"


class Qwen2Vl(Architecture):
    checkpoint = Qwen2VlCheckpoint
    rope_sections = "blocks"

    @staticmethod
    def is_relative(file: GGUFFile) -> bool:
        return file.get("general.architecture", str, "") == "qwen25vl"  # Ollama's name

    @staticmethod
    def standardize(file: GGUFFile) -> None:
        if Qwen2Vl.is_relative(file):
            rename_architecture(file, "qwen2vl")
