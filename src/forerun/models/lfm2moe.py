"""LFM2 with experts after its first layers. Sigmoids weigh them, and a bias steers the choice."""

from gguf import ExpertGatingFuncType

from forerun.graph.ops import Op, Route
from forerun.models.blocks import Block
from forerun.models.checkpoint import NAMES
from forerun.models.lfm2 import Lfm2
from forerun.models.lfm2_checkpoint import Lfm2Checkpoint
from forerun.models.routing import described_route
from forerun.models.settings import Metadata


class Lfm2MoeCheckpoint(Lfm2Checkpoint):
    classes = ("Lfm2MoeForCausalLM",)
    names = {
        **Lfm2Checkpoint.names,
        **{name.replace("mlp", "feed_forward"): target for name, target in NAMES.items() if "experts" in name},
        "feed_forward.experts.w1": "ffn_gate_exps.weight",
        "feed_forward.experts.w2": "ffn_down_exps.weight",
        "feed_forward.experts.w3": "ffn_up_exps.weight",
        "feed_forward.gate": "ffn_gate_inp",
        "feed_forward.expert_bias": "exp_probs_b.bias",
    }
    defaults = {**Lfm2Checkpoint.defaults, "block_auto_adjust_ff_dim": False, "num_dense_layers": 2}

    def metadata(self) -> Metadata:
        settings = self.settings
        settings.require("routed_scaling_factor", 1)  # llama.cpp would not apply another
        return super().metadata() | {
            "leading_dense_block_count": settings.count("num_dense_layers") if settings.get("num_dense_layers") else 0,
            "expert_gating_func": ExpertGatingFuncType.SIGMOID.value,
        }


class Lfm2Moe(Lfm2):
    checkpoint = Lfm2MoeCheckpoint

    def feed_forward(self, block: Block, x: Op) -> Op:
        leading = block.index < self.parameters.count("leading_dense_block_count")
        return self.dense(block, x, block.hidden_width) if leading else self.experts(block, x)

    def route(self, block: Block, scores: Op) -> Route:
        plain = super().route(block, scores)
        return described_route(self.parameters, block, plain, "sigmoid", normalized=True, epsilon=1e-6)
