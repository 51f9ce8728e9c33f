"""OLMo 2: norms follow the branches, and span all query or key heads. OLMo 3 has a window in three layers of four."""

from forerun.formats.dialects import rename_architecture, supply_defaults
from forerun.formats.gguf import GGUFFile
from forerun.graph.ops import Op
from forerun.models.blocks import Architecture, Block
from forerun.models.checkpoint import NAMES, Checkpoint
from forerun.models.rope import yarn_scale
from forerun.models.rope_settings import rope_settings
from forerun.models.settings import Config, Metadata


class Olmo2Checkpoint(Checkpoint):
    classes = ("Olmo2ForCausalLM", "Olmo3ForCausalLM")
    names = {**NAMES, "post_attention_layernorm": "post_attention_norm", "post_feedforward_layernorm": "post_ffw_norm"}
    defaults = {"rms_norm_eps": 1e-5}

    def __init__(self, config: Config) -> None:
        if "Olmo3" in str(config.get("architectures")):
            base = config.get("rope_theta") or 5e5
            config = {"sliding_window": 4096, **config, "rope_theta": base, "rope_local_base_freq": base}
        super().__init__(config)

    def position_metadata(self) -> Metadata:
        if not self.settings.get("rope_local_base_freq"):
            return super().position_metadata()
        local = rope_settings(self.settings, "sliding_attention")
        local.require("rope_type", "default")
        return super().position_metadata() | {"rope.freq_base_swa": local.number("rope_theta")}


class Olmo2(Architecture):
    checkpoint = Olmo2Checkpoint
    window_period = 4
    plain_rope_in_windows = True

    @staticmethod
    def is_relative(file: GGUFFile) -> bool:
        return file.get("general.architecture", str, "") == "olmo3"  # Ollama's name

    @staticmethod
    def standardize(file: GGUFFile) -> None:
        rename_architecture(file, "olmo2")
        if "olmo2.attention.sliding_window" in file.metadata:
            supply_defaults(file, {"rope.freq_base_swa": file.get("olmo2.rope.freq_base", float, 1e4)})
        # The published files of OLMo 3 hold YaRN's whole scale where a factor on top of it belongs.
        key, whole = "olmo2.rope.scaling.attn_factor", yarn_scale(file.get("olmo2.rope.scaling.factor", float, 1.0))
        if file.get("olmo2.rope.scaling.type", str, "") == "yarn" and abs(file.get(key, float, 0.0) - whole) < 1e-5:
            del file.metadata[key]

    def layer(self, block: Block, x: Op) -> Op:
        x += self.norm(f"{block}.post_attention_norm", self.attention(block, x))
        return x + self.norm(f"{block}.post_ffw_norm", self.feed_forward(block, x))

    def queries_keys_values(self, block: Block, x: Op, query_width: int) -> list[Op]:
        query, key, value = super().queries_keys_values(block, x, query_width)
        return [self.norm(f"{block}.attn_q_norm", query), self.norm(f"{block}.attn_k_norm", key), value]
