"""T5: an encoder reads the prompt once, and the decoder attends to that and to its own text. Distances are biases."""

import math
from dataclasses import replace

import numpy as np

from forerun.graph import ops
from forerun.graph.ops import Floats, Function, Op
from forerun.graph.program import Program, Source, trace
from forerun.models.blocks import Architecture
from forerun.models.t5_checkpoint import T5Checkpoint

_FARTHEST = 128  # all greater distances share a bucket


class T5(Architecture):
    checkpoint = T5Checkpoint
    causal = True
    needs_16_bits = True
    harmless_keys = ("attention.head_count_kv",)  # the tensors bear out that every head has its own keys
    harmless_tensors = ("dec.blk.*.cross_attn_rel_b.weight",)  # the first checkpoints saved it, but never used it

    def trace(self) -> Program:
        x = self.embed()
        for layer in range(self.layers):
            x = self._feed(f"enc.blk.{layer}", self._attend("enc", layer, x)[0])
        x = self.norm("enc.output_norm", x)
        # Lazily, since no tensor has borne out the number of layers yet.
        names = (f"dec.blk.{layer}.cross_attn_{part}" for layer in self._decoder_layers for part in "kv")
        encoder = trace(ops.Join([self.linear(name, x, self.heads * self.head_size) for name in names]))
        if (start := self.parameters.count("decoder_start_token_id")) >= encoder.vocab_size:
            raise self.parameters.error(f"the decoder's first token, {start}, is outside the vocabulary")
        return replace(super().trace(), source=Source(encoder, start))

    def forward(self) -> Op:
        """A layer's cells hold the encoder's keys and values first, and then the decoder's own."""
        x = self.embed()
        for layer in self._decoder_layers:
            block = f"dec.blk.{layer}"
            x, cells = self._attend("dec", layer, x)
            query = self.linear(f"{block}.cross_attn_q", self.norm(f"{block}.cross_attn_norm", x), cells.key.width)
            x += self.linear(f"{block}.cross_attn_o", ops.Attention(query, cells, 1, reach="source"), self.width)
            x = self._feed(block, x)
        return self.norm("dec.output_norm", x)

    def logits(self, x: Op) -> Op:
        tied = "output.weight" not in self.parameters
        return super().logits(x * self.parameters.number("logit_scale", self.width**-0.5 if tied else 1.0))

    @property
    def _decoder_layers(self) -> range:
        return range(self.parameters.size("decoder_block_count", self.layers))

    def _attend(self, half: str, layer: int, x: Op) -> tuple[Op, ops.Cells]:
        block = f"{half}.blk.{layer}"
        normed = self.norm(f"{block}.attn_norm", x)
        query, key, value = (self.linear(f"{block}.attn_{part}", normed, self.heads * self.head_size) for part in "qkv")
        cells = ops.Cells(key, value, self.head_size, kept=half == "dec")
        mixed = ops.Attention(query, cells, 1, biases=self._biases(half, layer))
        return x + self.linear(f"{block}.attn_o", mixed, self.width), cells

    def _feed(self, block: str, x: Op) -> Op:
        normed = self.norm(f"{block}.ffn_norm", x)
        up = self.linear(f"{block}.ffn_up", normed, self.parameters.size("feed_forward_length"))
        if f"{block}.ffn_gate.weight" not in self.parameters:
            return x + self.linear(f"{block}.ffn_down", ops.Apply(up, Function("relu")), self.width)
        gated = ops.Gated(self.linear(f"{block}.ffn_gate", normed, up.width), up, Function("gelu"))
        return x + self.linear(f"{block}.ffn_down", gated, self.width)

    def _biases(self, half: str, layer: int) -> Floats:
        """Half of a direction's buckets hold one distance each, and the others grow geometrically."""
        count = self.parameters.size("attention.relative_buckets_count")
        source = (
            layer if f"{half}.blk.{layer}.attn_rel_b.weight" in self.parameters else 0
        )  # only UMT5's have their own
        table = self.parameters.tensor(f"{half}.blk.{source}.attn_rel_b.weight", count, self.heads).to_float()
        each = count // 2 if half == "enc" else count
        if not 0 < (exact := each // 2) < _FARTHEST:
            raise self.parameters.error(f"distances up to {_FARTHEST} cannot be put in {count} buckets")
        far = (math.log(distance / exact, _FARTHEST / exact) for distance in range(exact, _FARTHEST + 1))
        buckets = np.array([*range(exact), *(min(exact + int(part * (each - exact) + 1e-9), each - 1) for part in far)])
        return np.ascontiguousarray(table[np.r_[buckets[::-1], buckets[1:] + count // 2 * (half == "enc")]].T)
