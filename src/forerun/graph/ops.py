"""The ops that architectures are written in.

An op stands for its result: one row of `width` floats for each token of a step. Building one computes nothing.
`backends/reference.py` defines what each one means.
"""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from forerun.formats.gguf import Tensor

Floats = NDArray[np.float32]


@dataclass(eq=False, repr=False)
class Op:
    width: int = field(init=False)

    def __post_init__(self) -> None:
        self.width = self.inputs[0].width

    @property
    def inputs(self) -> list["Op"]:
        return [value for value in vars(self).values() if isinstance(value, Op)]

    def __add__(self, other: "Op") -> "Op":
        return Add(self, other)


@dataclass(eq=False, repr=False)
class Embed(Op):
    """Each token's row of the table, or the row that the batch gives in its place."""

    table: Tensor  # (vocabulary, width)

    def __post_init__(self) -> None:
        self.width = self.table.shape[1]


@dataclass(eq=False, repr=False)
class RMSNorm(Op):
    """Normalises each run of len(weight) values: the whole row, or each head."""

    x: Op
    weight: Floats
    epsilon: float


@dataclass(eq=False, repr=False)
class MatMul(Op):
    x: Op
    weight: Tensor  # (width, x.width)
    bias: Floats | None = None

    def __post_init__(self) -> None:
        self.width = self.weight.shape[0]


@dataclass(frozen=True, eq=False)
class Rotation:
    """Pair j of a head turns by position × frequencies[j], and is multiplied by `scale`."""

    frequencies: Floats
    interleaved: bool  # pair j is dimensions (2j, 2j + 1), or else (j, j + len(frequencies))
    scale: float = 1.0


@dataclass(eq=False, repr=False)
class Rope(Op):
    x: Op
    head_size: int
    rotation: Rotation


@dataclass(eq=False, repr=False)
class Attention(Op):
    """Stores the step's keys and values, then attends causally. Consecutive query heads share a key head."""

    query: Op
    key: Op
    value: Op
    head_size: int
    scale: float


@dataclass(eq=False, repr=False)
class SwiGLU(Op):
    """silu(gate) × up."""

    gate: Op
    up: Op


@dataclass(eq=False, repr=False)
class Add(Op):
    left: Op
    right: Op
