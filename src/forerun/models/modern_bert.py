"""ModernBERT: an encoder with rope, norms before the branches, a gated feed-forward, and windows in most layers."""

from collections.abc import Iterator
from dataclasses import replace

from gguf import PoolingType

from forerun.formats.dialects import supply_defaults
from forerun.formats.gguf import GGUFFile
from forerun.graph import ops
from forerun.graph.ops import Function, Op
from forerun.models.blocks import Block
from forerun.models.encoder import WindowedEncoder
from forerun.models.modern_bert_checkpoint import ACTIVATIONS, PATTERN, ModernBertCheckpoint


class ModernBert(WindowedEncoder):
    checkpoint = ModernBertCheckpoint
    neutral_keys = {"attention.causal": (False,)}

    @staticmethod
    def standardize(file: GGUFFile) -> None:
        supply_defaults(file, {"rope.freq_base_swa": 1e4})
        # llama.cpp's converter asks for a second [SEP] between a pair's texts, which the model was not trained with.
        file.metadata["tokenizer.ggml.add_sep_token"] = False

    def embed(self) -> Op:
        return self.norm("token_embd_norm", super().embed())

    def layer(self, block: Block, x: Op) -> Op:
        bare = not block.index and f"{block}.attn_norm.weight" not in self.parameters
        x += self.attention(block, x if bare else self.norm(f"{block}.attn_norm", x))
        return x + self.feed_forward(block, self.norm(f"{block}.ffn_norm", x))

    def feed_forward(self, block: Block, x: Op) -> Op:
        hidden = self.parameters.size("feed_forward_length")
        gate, up = self.linear(f"{block}.ffn_up", x, 2 * hidden).split(hidden, hidden)
        return self.linear(f"{block}.ffn_down", ops.Gated(gate, up, self._function("hidden_activation")), self.width)

    def logits(self, x: Op) -> Op:
        parameters = self.parameters
        if "cls.output.weight" not in parameters:
            parameters.ignore_tensors("cls.*")  # the start of a head for masked tokens
            parameters.ignore_keys("classifier.*")
            return x
        pooling = parameters.count("classifier.pooling_type", PoolingType.MEAN)
        if pooling == PoolingType.MEAN:  # attention with equal scores takes the mean
            zeros = x * 0
            x = ops.Attention(zeros, ops.Cells(zeros, x, self.head_size, kept=False), scale=1.0)
        elif pooling != PoolingType.CLS:
            raise parameters.error(f"classifier.pooling_type is {pooling}, but must be 1 (mean) or 2 (cls)")
        x = self.norm("cls.norm", ops.Apply(self.linear("cls", x, self.width), self._function("classifier.activation")))
        weight = parameters.matrix("cls.output.weight", self.width)
        return ops.MatMul(x, weight, parameters.optional("cls.output.bias", weight.shape[0]))

    def blocks(self) -> Iterator[Block]:
        parameters = self.parameters
        span, listed = parameters.count("attention.sliding_window"), len(parameters.numbers(PATTERN)) > 1
        for block in super().blocks():  # here a period starts with its full layer
            yield replace(
                block, window=span * parameters.pattern(PATTERN, 3, block.index if listed else block.index - 1)
            )

    def _function(self, key: str) -> Function:
        if (name := self.parameters.text(key, "gelu")) not in ACTIVATIONS:
            raise self.parameters.error(f"{key} is {name!r:.40}; known: {', '.join(ACTIVATIONS)}")
        return ACTIVATIONS[name]
