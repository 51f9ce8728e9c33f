"""DeepSeek V2 and V3, and GLM-4.7-Flash: latent attention, and after the first layers experts, some of them shared."""

from dataclasses import replace
from functools import cached_property

from forerun.formats.dialects import rename_architecture
from forerun.formats.gguf import GGUFFile
from forerun.graph.ops import Op, Rotation, Route
from forerun.models.blocks import Architecture, Block
from forerun.models.deepseek2_checkpoint import Deepseek2Checkpoint
from forerun.models.latent_attention import latent_attention
from forerun.models.rope import rotation, yarn_scale
from forerun.models.routing import Gating, described_route


class Deepseek2(Architecture):
    checkpoint = Deepseek2Checkpoint
    harmless_keys = ("attention.temperature_length",)  # it matters only beside a temperature_scale

    @staticmethod
    def is_relative(file: GGUFFile) -> bool:
        return file.get("general.architecture", str, "") == "glm4moelite"  # Ollama's name

    @staticmethod
    def standardize(file: GGUFFile) -> None:
        if not Deepseek2.is_relative(file):
            return
        rename_architecture(file, "deepseek2")
        file.metadata["tokenizer.ggml.pre"] = "glm4"
        for name in "key_length", "value_length":  # it has the latent's sizes and the heads' the other way round
            if size := file.get(f"deepseek2.attention.{name}", int, 0):
                file.metadata[f"deepseek2.attention.{name}_mla"] = size

    def attention(self, block: Block, x: Op) -> Op:
        return latent_attention(self, block, x, *self._positions)

    def feed_forward(self, block: Block, x: Op) -> Op:
        if (leading := self.parameters.count("leading_dense_block_count")) >= self.layers:
            self.parameters.ignore_keys("expert_*")
        if block.index < leading:
            return self.dense(block, x, block.hidden_width)
        hidden = self.parameters.count("expert_feed_forward_length", 0, block.index)
        y, shared = self.experts(block, x), self.parameters.count("expert_shared_count")
        return y + self.dense(block, x, shared * hidden, "_shexp") if shared else y

    def route(self, block: Block, scores: Op) -> Route:
        # The first files of GLM-4.7-Flash do not name their gating. Only models with sigmoids have a bias.
        gating: Gating = "sigmoid" if f"{block}.exp_probs_b.bias" in self.parameters else "softmax"
        return described_route(self.parameters, block, super().route(block, scores), gating, normalized=False)

    @cached_property
    def _positions(self) -> tuple[Rotation, float]:
        """Rope, and a factor for the scores. With a log multiplier, YaRN scales whole heads, not just what it turns."""
        parameters = self.parameters
        turns = rotation(parameters, self.head_size, self._n_ctx, interleaved=True, truncate=True)
        multiplier = parameters.number("rope.scaling.yarn_log_multiplier", 0.0)  # a tenth of mscale_all_dim
        if not multiplier or parameters.text("rope.scaling.type", "linear") != "yarn":
            return turns, 1.0
        scale, factor = (parameters.number(f"rope.scaling.{key}", 1.0) for key in ("attn_factor", "factor"))
        return replace(turns, scale=scale), (scale * yarn_scale(factor, 10 * multiplier)) ** 2
