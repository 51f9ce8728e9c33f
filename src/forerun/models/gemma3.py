"""Gemma 3: Gemma 2 with norms on the heads, and five windowed layers in six, which have a rope of their own."""

from typing import ClassVar

from forerun.formats.dialects import rename_key, supply_defaults
from forerun.formats.gguf import GGUFFile
from forerun.models.checkpoint import Checkpoint
from forerun.models.gemma2 import GEMMA_DEFAULTS, Gemma2, Gemma2Checkpoint
from forerun.models.rope_settings import rope_settings
from forerun.models.settings import Metadata

_SIGNS_OF_OLLAMA = ("gemma3.rope.local.freq_base", "gemma3.vision.block_count", "gemma3.mm.tokens_per_image")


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
    checkpoint: ClassVar[type[Checkpoint]] = Gemma3Checkpoint
    head_norms = True
    window_period = 6
    plain_rope_in_windows = True
    largest_layers = 62
    harmless_keys: ClassVar[tuple[str, ...]] = ("rope.global.freq_base", "rope.local.freq_base")  # restated below

    @staticmethod
    def standardize(file: GGUFFile) -> None:
        for old, new in ("beta_fast", "beta_fast"), ("beta_slow", "beta_slow"), ("extrapolation_factor", "ext_factor"):
            rename_key(file, f"rope.scaling.{old}", f"rope.scaling.yarn_{new}")
        if "gemma3.rope.freq_base" in file.metadata and not file.metadata.keys() & _SIGNS_OF_OLLAMA:
            return
        bases = {
            "rope.freq_base": file.get("gemma3.rope.global.freq_base", float, 1e6),
            "rope.freq_base_swa": file.get("gemma3.rope.local.freq_base", float, 1e4),
        }
        supply_defaults(file, {**bases, "attention.layer_norm_rms_epsilon": 1e-6})
        if file.get("gemma3.block_count", int, 0) == 26:  # the 1B model's file names a cap that the model lacks
            file.metadata.pop("gemma3.final_logit_softcapping", None)
        sees_images = any(name.startswith("v.") for name in file.tensors)
        if sees_images or file.get("gemma3.context_length", int, 0) >= 131072:  # the sizes from 4B on
            supply_defaults(file, {"rope.scaling.factor": 8.0})
        file.metadata.setdefault("tokenizer.ggml.add_space_prefix", False)
        tokens, table = file.get("tokenizer.ggml.tokens", list, []), file.tensors.get("token_embd.weight")
        if table and table.shape[:1] == (len(tokens) - 1,):  # the last stands for an image, and has no row
            tokens.pop()
