"""SmolLM3: Llama in which every fourth layer has no rope."""

from forerun.graph.ops import Rotation
from forerun.models.blocks import Architecture, Block
from forerun.models.checkpoint import Checkpoint
from forerun.models.settings import Metadata

_PATTERN, _PERIOD = "attention.rope_pattern", 4


class SmolLm3Checkpoint(Checkpoint):
    classes = ("SmolLM3ForCausalLM",)
    defaults = {
        "tie_word_embeddings": True,
        "num_key_value_heads": 4,
        "max_position_embeddings": 32768,
        "rope_theta": 2e6,
        "use_sliding_window": False,
        "max_window_layers": 0,  # its configs have this setting of Qwen's, which the model does not read
    }
    interleave_rope = True

    def position_metadata(self) -> Metadata:
        period = self.settings.count("no_rope_layer_interval", _PERIOD)
        listed = self.settings.items("no_rope_layers", self.layers, int)  # despite its name, 1 is a layer with rope
        turns = listed or [(layer + 1) % period for layer in range(self.layers)]
        return super().position_metadata() | {_PATTERN: [bool(entry) for entry in turns]}


class SmolLm3(Architecture):
    checkpoint = SmolLm3Checkpoint

    def rotation(self, block: Block) -> Rotation | None:
        return super().rotation(block) if self.parameters.pattern(_PATTERN, _PERIOD, block.index) else None
