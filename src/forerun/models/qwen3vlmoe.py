"""The text model of Qwen3-VL with experts."""

from forerun.models.lazy import LazyTensor
from forerun.models.qwen3vl import Qwen3Vl, Qwen3VlCheckpoint


class Qwen3VlMoeCheckpoint(Qwen3VlCheckpoint):
    classes = ("Qwen3VLMoeForConditionalGeneration",)
    defaults = {"rope_theta": 5e5}

    def convert(self, name: str, tensor: LazyTensor) -> dict[str, LazyTensor]:
        """The published experts are (inputs, outputs). As in transformers, only their shapes tell."""
        hidden = self.settings.count("moe_intermediate_size")
        usual = {"gate_up_proj": (2 * hidden, self.width), "down_proj": (self.width, hidden)}
        shape = usual.get(name.partition(".experts.")[2])
        return super().convert(name, tensor.transposed() if shape and tensor.shape[1:] != shape else tensor)


class Qwen3VlMoe(Qwen3Vl):
    checkpoint = Qwen3VlMoeCheckpoint
