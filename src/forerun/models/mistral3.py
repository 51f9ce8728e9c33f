"""Mistral Small 3 and Ministral 3: Llama, whose queries may grow with their position to keep long attention sharp."""

from forerun.formats.dialects import rename_key
from forerun.formats.gguf import GGUFFile
from forerun.graph import ops
from forerun.graph.ops import Op
from forerun.models.blocks import Architecture, Block
from forerun.models.checkpoint import Checkpoint
from forerun.models.rope_settings import rope_settings
from forerun.models.settings import Config, Metadata

_STRENGTH, _PERIOD = "attention.temperature_scale", "rope.scaling.original_context_length"
_OLLAMA_KEYS = {
    "rope.scaling.beta_fast": "rope.scaling.yarn_beta_fast",
    "rope.scaling.beta_slow": "rope.scaling.yarn_beta_slow",
    "rope.scaling.mscale_all_dim": "rope.scaling.yarn_log_multiplier",
    "rope.scaling_beta": _STRENGTH,
}


class Mistral3Checkpoint(Checkpoint):
    classes = ("Mistral3ForConditionalGeneration", "Ministral3ForCausalLM")
    defaults = {"num_key_value_heads": 8}
    interleave_rope = True

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.settings.section("text_config").require("model_type", "mistral", "ministral3")
        self.tied |= "text_config" in config and "tie_word_embeddings" not in config

    def position_metadata(self) -> Metadata:
        metadata, rope = super().position_metadata(), rope_settings(self.settings)
        if rope.get("llama_4_scaling_beta"):
            metadata[_STRENGTH] = rope.number("llama_4_scaling_beta")
            metadata[_PERIOD] = rope.count("original_max_position_embeddings")
        return metadata


class Mistral3(Architecture):
    checkpoint = Mistral3Checkpoint
    harmless_keys = ("image_token_index", "spatial_merge_size")  # of the encoder that Ollama bundles
    neutral_keys = {"rope.scaling.mscale": (1,)}

    @staticmethod
    def standardize(file: GGUFFile) -> None:
        """Ollama's files have keys of their own, and name no rule for splitting text."""
        for old, new in _OLLAMA_KEYS.items():
            rename_key(file, old, new)
        if not file.get("mistral3.rope.scaling.type", str, ""):
            file.metadata.pop("mistral3.rope.scaling.type", None)
        if file.get("tokenizer.ggml.pre", str, "default") == "default":
            file.metadata["tokenizer.ggml.pre"] = "tekken"

    def attend(self, block: Block, query: Op, cells: ops.Cells, sinks: ops.Floats | None = None) -> Op:
        if strength := self.parameters.number(_STRENGTH, 0.0):
            query = ops.ScaleByPosition(query, self.parameters.size(_PERIOD, self.context_length), strength)
        return super().attend(block, query, cells, sinks)
