"""Qwen4-Exp: Qwen3.5 with experts, in several residual streams, with sparse attention and embeddings of n-grams.

In place of a norm, each branch reads a gated mean of the streams, and adds to each with a weight (hyper-connections).
"""

from dataclasses import replace
from functools import reduce

from forerun.graph import ops
from forerun.graph.ops import Function, Op
from forerun.models.block_index import choose_blocks
from forerun.models.blocks import Block
from forerun.models.ngram_embedding import add_ngrams
from forerun.models.qwen4exp_checkpoint import Qwen4ExpCheckpoint
from forerun.models.qwen35moe import Qwen35Moe
from forerun.models.streams import norm_each, product

_SIGMOID = Function("sigmoid")


class Qwen4Exp(Qwen35Moe):
    checkpoint = Qwen4ExpCheckpoint
    delta_net_gate = _SIGMOID

    def forward(self) -> Op:
        count, with_ngrams = self.parameters.size("hyper_connection.count"), self.parameters.integers("ple.layers")
        if len(with_ngrams) > 1 or max(with_ngrams, default=0) >= self.layers:
            raise self.parameters.error(f"ple.layers must name at most one of the {self.layers} layers")
        self.parameters.vector("output_hc_norm.weight", count * self.width)  # it bears the count out
        streams = [self.embed()] * count
        for block in self.blocks():
            if block.index in with_ngrams:
                streams = add_ngrams(self, block, streams)
            for name, branch in ("hc_attn", self.attention), ("hc_ffn", self.feed_forward):
                normed = ops.Join(norm_each(self, f"{block}.{name}_norm", streams))
                widths = {f"{name}_down": self.parameters.size("hyper_connection.low_rank"), f"{name}_inject": count}
                low_rank, scores = self.linears(block, normed, f"{name}_down_inject", widths)
                result = branch(block, self._mix(f"{block}.{name}_up", normed, low_rank))
                weights = (ops.Apply(scores * (1 / count), _SIGMOID) * 2).split(*[1] * count)
                streams = [stream + product(weight, result) for stream, weight in zip(streams, weights, strict=True)]
            streams = [self.steered(block, stream) for stream in streams]
        normed = ops.Join(norm_each(self, "output_hc_norm", streams))
        low_rank = self.linear("output_hc_down", normed, self.parameters.size("hyper_connection.low_rank"))
        return self._mix("output_hc_up", normed, low_rank)

    def attention(self, block: Block, x: Op) -> Op:
        self._attention_input = x
        return super().attention(block, x)

    def attend(self, block: Block, query: Op, cells: ops.Cells, sinks: ops.Floats | None = None) -> Op:
        dense = super().attend(block, query, cells, sinks)
        assert isinstance(dense, ops.Attention)
        return replace(dense, blocks=choose_blocks(self, block, self._attention_input))

    def _mix(self, name: str, streams: Op, low_rank: Op) -> Op:
        count = streams.width // self.width
        gates = self.linear(name, ops.Apply(low_rank * (1 / count), Function("silu")), streams.width)
        return reduce(ops.Add, ops.Gated(gates, streams, _SIGMOID).split(*[self.width] * count)) * (1 / count)
