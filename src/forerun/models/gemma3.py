"""Gemma 3: Gemma 2 with norms on the heads, and five windowed layers in six, which have a rope of their own."""

from typing import ClassVar

from forerun.graph.ops import Rotation
from forerun.models.blocks import Block
from forerun.models.gemma2 import GEMMA_DEFAULTS, Gemma2, Gemma2Checkpoint
from forerun.models.rope import window_rotation
from forerun.models.rope_settings import rope_settings
from forerun.models.settings import Metadata


class Gemma3Checkpoint(Gemma2Checkpoint):
    classes: ClassVar[tuple[str, ...]] = ("Gemma3ForCausalLM", "Gemma3ForConditionalGeneration")
    defaults = {
        **GEMMA_DEFAULTS,
        "vocab_size": 262208,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "max_position_embeddings": 131072,
        "rope_theta": 1e6,
        "rope_local_base_freq": 1e4,
    }

    def position_metadata(self) -> Metadata:
        local = rope_settings(self.settings, "sliding_attention")
        local.require("rope_type", "default")
        local.require("partial_rotary_factor", 1)
        return super().position_metadata() | {"rope.freq_base_swa": local.number("rope_theta")}


class Gemma3(Gemma2):
    checkpoint = Gemma3Checkpoint
    head_norms = True
    window_period = 6
    largest_layers = 62
    _window_rotation: Rotation | None = None

    def rotation(self, block: Block) -> Rotation | None:
        if not block.window:
            return super().rotation(block)
        self._window_rotation = self._window_rotation or window_rotation(self.parameters, block.head_size)
        return self._window_rotation
