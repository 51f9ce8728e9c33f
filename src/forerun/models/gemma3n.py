"""Gemma 3n: Gemma 4's attention and embeddings, in several residual streams, with sparse activations.

A layer works on one stream, and predicts and then corrects the others (AltUp).
"""

import math
from functools import reduce

import numpy as np

from forerun.formats.dialects import cut_vocabulary, rename_key, supply_defaults
from forerun.formats.gguf import GGUFFile
from forerun.graph import ops
from forerun.graph.ops import Function, Op
from forerun.models.blocks import Block
from forerun.models.gemma3n_checkpoint import SPARSE_LAYERS, SPARSITY, Gemma3nCheckpoint, deviations
from forerun.models.gemma4 import Gemma4
from forerun.models.streams import product

_LEAST_SQUARE = 1e-20  # it only keeps a row of zeros from being divided by zero
_OLLAMA_KEYS = {
    "head_dim": "attention.key_length",
    "num_kv_shared_layers": "attention.shared_kv_layers",
    "rope.freq_base_local": "rope.freq_base_swa",
}


class Gemma3n(Gemma4):
    checkpoint = Gemma3nCheckpoint
    window_period = 5
    harmless_keys = ("altup.lr_multiplier", "laurel_rank")  # for training, and a size that the tensors bear out
    neutral_keys = {"altup.active_idx": (0,), "altup.correct_scale": (True,)}

    @staticmethod
    def standardize(file: GGUFFile) -> None:
        """The defaults are what llama.cpp has built in. The first files give the shared layers as a float."""
        if "gemma3n.rope.freq_base_local" in file.metadata:
            _restate_ollamas(file)
        key = "gemma3n.attention.shared_kv_layers"
        if isinstance(shared := file.metadata.get(key), float) and shared.is_integer():
            file.metadata[key] = int(shared)
        shared = max(file.get("gemma3n.block_count", int, 0) - 20, 0)
        supply_defaults(file, {"attention.shared_kv_layers": shared, "embedding_length_per_layer_input": 256})
        supply_defaults(file, {"final_logit_softcapping": 30.0})

    def forward(self) -> Op:
        self._stored = {}
        self.parameters.size("attention.sliding_window")  # without it, every layer would have the wrong rope
        x, others = self.embed(), self.parameters.size("altup.num_inputs", 4) - 1
        if not others:
            raise self.parameters.error("altup.num_inputs must be at least 2")
        projections = [
            self.parameters.tensor(f"altup{kind}_proj.weight", others, self.width, self.width)
            for kind in ("", "_unembd")
        ]

        def projected(streams: list[Op], which: int, like: Op) -> list[Op]:
            ones = np.ones(self.width, np.float32)
            magnitude = ops.Dot(like, ops.Norm(like, np.full_like(ones, 1 / self.width), _LEAST_SQUARE))
            units = ops.Norm(ops.head_matmul(ops.Join(streams), projections[which]), ones, _LEAST_SQUARE)
            return [like, *product(magnitude, units).split(*[self.width] * others)]

        streams = projected([x] * others, 0, x)
        for block in self.blocks():
            streams = self._alternate(block, streams)
            streams = [self.steered(block, stream) for stream in streams]
        return self.norm("output_norm", reduce(ops.Add, projected(streams[1:], 1, streams[0])) * (1 / len(streams)))

    def layer(self, block: Block, x: Op) -> Op:
        normed = self.norm(f"{block}.attn_norm", x)
        rank = self.parameters.tensor(f"{block}.laurel_l.weight", None, self.width).shape[0]
        low_rank = self.linear(f"{block}.laurel_r", self.linear(f"{block}.laurel_l", normed, rank), self.width)
        x += self.norm(f"{block}.post_attention_norm", self.attention(block, normed))
        x = (x + normed + self.norm(f"{block}.laurel_post_norm", low_rank)) * math.sqrt(0.5)
        return x + self.norm(f"{block}.post_ffw_norm", self.feed_forward(block, x))

    def feed_forward(self, block: Block, x: Op) -> Op:
        if (threshold := self._threshold(block)) == -math.inf:
            return super().feed_forward(block, x)
        x = self.norm(f"{block}.ffn_norm", x)
        gate, up = (self.linear(f"{block}.ffn_{name}", x, block.hidden_width) for name in ("gate", "up"))
        # A row's mean is its product with 1 / n, and its standard deviation its product with its z-scores / n.
        shares = np.full(gate.width, 1 / gate.width, np.float32)
        cutoff = ops.Dot(gate, ops.Norm(gate, shares * np.float32(threshold), _LEAST_SQUARE, True, shares))
        excess = ops.Apply(gate + product(cutoff, ops.Constant(np.full_like(shares, -1))), Function("relu"))
        return self.linear(f"{block}.ffn_down", ops.Gated(excess, up, self.activation), self.width)

    def _threshold(self, block: Block) -> float:
        """How many standard deviations above the mean a gate opens; -inf in a dense layer."""
        if not (listed := self.parameters.numbers("activation_sparsity_scale", finite=False)):
            return deviations(SPARSITY * (block.index < SPARSE_LAYERS))
        if len(listed) != self.layers or not (listed[block.index] == -math.inf or abs(listed[block.index]) < 40):
            raise self.parameters.error("activation_sparsity_scale must list a z-score or -inf for each layer")
        return listed[block.index]

    def _alternate(self, block: Block, streams: list[Op]) -> list[Op]:
        count = len(streams)
        weights = self._coefficients(block, "predict", streams[0], count * count)
        predicted = [
            reduce(ops.Add, map(product, weights[at * count : (at + 1) * count], streams), stream)
            for at, stream in enumerate(streams)
        ]
        actual = self.layer(block, predicted[0])
        error = actual + predicted[0] * -1
        gains = self._coefficients(block, "correct", actual, count)
        first, *others = (stream + error + product(gain, error) for stream, gain in zip(predicted, gains, strict=True))

        scales = ops.Constant(self.parameters.vector(f"{block}.altup_correct_scale.weight", self.width))
        embedded = self.layer_embedding(block, product(scales, first))
        return [first, *(stream + embedded for stream in others)]

    def _coefficients(self, block: Block, purpose: str, x: Op, count: int) -> list[Op]:
        normed = self.norm(f"{block}.altup_router_norm", x)
        scores = self.linear(f"{block}.altup_router", normed, self.parameters.size("altup.num_inputs", 4))
        routed = ops.Apply(scores * (1 / self.width), Function("soft_cap", 1))
        return self.linear(f"{block}.altup_{purpose}_coef", routed, count).split(*[1] * count)


def _restate_ollamas(file: GGUFFile) -> None:
    for old, new in _OLLAMA_KEYS.items():
        rename_key(file, old, new)
    if file.get("tokenizer.ggml.model", str, "") == "gpt2":  # its merges are of characters, not of bytes
        file.metadata["tokenizer.ggml.model"] = "gemma4"
    if (table := file.tensors.get("per_layer_token_embd.weight")) and table.shape:
        cut_vocabulary(file, table.shape[0])  # it has no rows here for the tokens of images and audio
