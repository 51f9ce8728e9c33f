"""Gemma 4: Gemma 3 with an embedding for each layer, last layers that reuse earlier keys, and perhaps experts."""

import math
from functools import cached_property
from typing import ClassVar

import numpy as np

from forerun.formats.dialects import rename_tensors
from forerun.formats.gguf import GGUFFile
from forerun.graph import ops
from forerun.graph.ops import Op
from forerun.models.blocks import Block
from forerun.models.checkpoint import Checkpoint
from forerun.models.gemma3 import Gemma3
from forerun.models.gemma4_checkpoint import Gemma4Checkpoint


class Gemma4(Gemma3):
    checkpoint: ClassVar[type[Checkpoint]] = Gemma4Checkpoint
    attention_scale = 1.0
    looks_ahead_only_in_windows = True
    # From a setting of Gemma 3 that a config may keep, and the model does not use.
    harmless_keys: ClassVar[tuple[str, ...]] = ("attention.scale",)

    @staticmethod
    def standardize(file: GGUFFile) -> None:
        rename_tensors(file, ".ffn_gate_inp.per_expert_scale", ".ffn_down_exps.scale")
        if file.get("tokenizer.ggml.model", str, "") == "llama" and "tokenizer.ggml.merges" in file.metadata:
            file.metadata["tokenizer.ggml.model"] = "gemma4"  # Ollama's scores only number the tokens

    def forward(self) -> Op:
        self._stored: dict[bool, ops.Cells] = {}  # the latest of a windowed layer, and of a full one
        return super().forward()

    def embed(self) -> Op:
        self._embedded = super().embed()
        return self._embedded

    def layer(self, block: Block, x: Op) -> Op:
        x = super().layer(block, x)
        if self.parameters.count("embedding_length_per_layer_input"):
            x += self.layer_embedding(block, x)
        scale = self.parameters.optional(f"{block}.layer_output_scale.weight", 1)
        return x if scale is None else x * float(scale[0])

    def layer_embedding(self, block: Block, x: Op) -> Op:
        """The token's embedding for this layer, gated by `x`."""
        size = self.parameters.size("embedding_length_per_layer_input")
        gate = self.linear(f"{block}.inp_gate", x, size)
        own = ops.Columns(self._layer_inputs, block.index * size, size, self.layers * size)
        projected = self.linear(f"{block}.proj", ops.Gated(gate, own, self.activation), self.width)
        return self.norm(f"{block}.post_norm", projected)

    def attention(self, block: Block, x: Op) -> Op:
        kind, width = bool(block.window), block.kv_heads * block.head_size
        if block.index >= self.layers - self.parameters.count("attention.shared_kv_layers") and kind in self._stored:
            query = self.linear(f"{block}.attn_q", x, self.heads * block.head_size)
            for name in "attn_k", "attn_v", "attn_k_norm":
                self.parameters.ignore_tensors(f"{block}.{name}.*")
        else:
            if f"{block}.attn_k.weight" in self.parameters and f"{block}.attn_v.weight" not in self.parameters:
                query = self.linear(f"{block}.attn_q", x, self.heads * block.head_size)
                key = value = self.linear(f"{block}.attn_k", x, width)
            else:
                query, key, value = self.queries_keys_values(block, x, self.heads * block.head_size)
            value = ops.Norm(value, np.ones(block.head_size, np.float32), self.epsilon)
            self._stored[kind] = self.store(block, key, value)
        return self.linear(f"{block}.attn_output", self.attend(block, query, self._stored[kind]), self.width)

    def feed_forward(self, block: Block, x: Op) -> Op:
        dense = super().feed_forward(block, x)
        if not self.parameters.count("expert_count"):
            return dense
        weight = self.parameters.vector(f"{block}.ffn_gate_inp.scale", self.width) * np.float32(self.width**-0.5)
        experts = self.experts(block, self.norm(f"{block}.pre_ffw_norm_2", x), ops.Norm(x, weight, self.epsilon))
        return self.norm(f"{block}.post_ffw_norm_1", dense) + self.norm(f"{block}.post_ffw_norm_2", experts)

    @cached_property
    def _layer_inputs(self) -> Op:
        size = self.parameters.size("embedding_length_per_layer_input")
        table = self.parameters.tensor("per_layer_token_embd.weight", self.table.shape[0], self.layers * size)
        projected = self.linear("per_layer_model_proj", self._embedded, self.layers * size)
        projected *= 1 / math.sqrt(self.width)
        looked_up = ops.Embed(table, size**0.5, first=False)
        return (self.norm("per_layer_proj_norm", projected, size) + looked_up) * math.sqrt(0.5)
