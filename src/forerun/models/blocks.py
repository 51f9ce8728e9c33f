"""The blocks that architectures share. Names are those of the tensors in a GGUF file."""

from abc import ABC, abstractmethod
from typing import ClassVar

from forerun.formats.gguf import GGUFFile
from forerun.graph import ops
from forerun.graph.ops import Floats, Op
from forerun.graph.program import Program, trace
from forerun.models.adapters import Lora, steering
from forerun.models.adjustments import Adjustments
from forerun.models.checkpoint import Checkpoint
from forerun.models.parameters import Parameters
from forerun.models.rope import rotation


class Architecture(ABC):
    """A family of models: its hyperparameters, its forward function, and how its checkpoints map to GGUF."""

    checkpoint: ClassVar[Checkpoint]

    def __init__(self, file: GGUFFile, adjustments: Adjustments | None = None) -> None:
        adjustments = adjustments or Adjustments()
        adjustments.override(file)
        self.parameters = parameters = Parameters(file)
        self.context_length = parameters.size("context_length")
        self.layers = parameters.size("block_count")
        self.width = parameters.size("embedding_length")
        self.hidden_width = parameters.size("feed_forward_length")
        self.heads = parameters.size("attention.head_count")
        self.kv_heads = parameters.size("attention.head_count_kv", self.heads)
        self.head_size = parameters.size("attention.key_length", self.width // self.heads)
        self.epsilon = parameters.number("attention.layer_norm_rms_epsilon")
        if self.heads % self.kv_heads:
            raise parameters.error(f"{self.heads} attention heads cannot share {self.kv_heads} key heads evenly")
        # The tensors bear out the sizes above before anything is allocated by them.
        self.table = parameters.tensor("token_embd.weight", None, self.width)
        parameters.tensor("blk.0.attn_q.weight", self.heads * self.head_size, self.width)
        self.rotation = rotation(parameters, self.head_size, interleaved=self.checkpoint.interleave_rope)
        self._adapters = [Lora(path, scale, file.architecture) for path, scale in adjustments.lora]
        self._steering = steering(adjustments, self.layers, self.width)

    @abstractmethod
    def forward(self) -> Op:
        """The logits."""

    def program(self) -> Program:
        program = trace(self.forward())
        self.parameters.report_unused()
        for adapter in self._adapters:
            adapter.check_all_used()
        return program

    def embed(self) -> Op:
        return ops.Embed(self.table)

    def linear(self, name: str, x: Op, width: int, extra_bias: Floats | None = None) -> Op:
        bias = self.parameters.vector(f"{name}.bias", width) if f"{name}.bias" in self.parameters else None
        if extra_bias is not None:
            bias = extra_bias if bias is None else bias + extra_bias
        y: Op = ops.MatMul(x, self.parameters.tensor(f"{name}.weight", width, x.width), bias)
        for adapter in self._adapters:
            y = adapter.adapt(f"{name}.weight", x, y)
        return y

    def norm(self, name: str, x: Op, size: int | None = None) -> Op:
        return ops.RMSNorm(x, self.parameters.vector(f"{name}.weight", size or x.width), self.epsilon)

    def queries_keys_values(self, block: str, x: Op) -> tuple[Op, Op, Op]:
        return (
            self.linear(f"{block}.attn_q", x, self.heads * self.head_size),
            self.linear(f"{block}.attn_k", x, self.kv_heads * self.head_size),
            self.linear(f"{block}.attn_v", x, self.kv_heads * self.head_size),
        )

    def attention(self, block: str, x: Op) -> Op:
        query, key, value = self.queries_keys_values(block, x)
        query, key = (ops.Rope(heads, self.head_size, self.rotation) for heads in (query, key))
        mixed = ops.Attention(query, key, value, self.head_size, scale=self.head_size**-0.5)
        return self.linear(f"{block}.attn_output", mixed, self.width)

    def feed_forward(self, block: str, x: Op) -> Op:
        gate, up = (self.linear(f"{block}.ffn_{part}", x, self.hidden_width) for part in ("gate", "up"))
        # A control vector is added to the block's output, which comes free as the last product's bias.
        return self.linear(f"{block}.ffn_down", ops.SwiGLU(gate, up), self.width, self._steering.get(block))

    def logits(self, x: Op) -> Op:
        if "output.weight" in self.parameters:
            return self.linear("output", x, self.table.shape[0])
        return ops.MatMul(x, self.table)
