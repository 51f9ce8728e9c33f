"""The ops that architectures are written in.

An op stands for its result: one row of `width` floats for each token of a step. Building one computes nothing.
`backends/reference.py` defines what each one means.

Saved state is keyed by a program's ops and their fields. A keyword-only field counts only where it is set, so an op can
gain one without making saved states stale.
"""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from forerun.formats.gguf import Tensor

Floats = NDArray[np.float32]


class Function(NamedTuple):
    """A function of one value. The last six take a parameter."""

    name: Literal[
        "identity",
        "silu",
        "gelu",
        "exact_gelu",
        "relu",
        "sigmoid",
        "softplus",
        "signed_root",
        "clamped_silu",
        "soft_cap",
        "clamp",
        "scale",
        "at_least",
        "at_most",
    ]
    parameter: float = 0.0


SILU = Function("silu")


@dataclass(eq=False, repr=False)
class Op:
    width: int = field(init=False)

    def __post_init__(self) -> None:
        self.width = self.inputs[0].width

    @property
    def inputs(self) -> list["Op"]:
        return [value for value in vars(self).values() if isinstance(value, Op)]

    @property
    def tensors(self) -> list[Tensor]:
        return [value for value in vars(self).values() if isinstance(value, Tensor)]

    def __add__(self, other: "Op") -> "Op":
        return Add(self, other)

    def __mul__(self, factor: float) -> "Op":
        return self if factor == 1 else Apply(self, Function("scale", factor))

    def split(self, *sizes: int) -> list["Op"]:
        """Parts of these sizes. Where the sizes add up to less than the width, their pattern repeats."""
        return [Columns(self, sum(sizes[:index]), size, sum(sizes)) for index, size in enumerate(sizes)]


@dataclass(eq=False, repr=False)
class Lookup(Op):
    table: Tensor

    def __post_init__(self) -> None:
        self.width = self.table.shape[1]


@dataclass(eq=False, repr=False)
class Embed(Lookup):
    """Each token's row of the table, scaled.

    Where the batch gives a row in place of a token, the model's first table takes it as it is, and any other looks up
    the token that stands in.
    """

    scale: float = 1.0
    first: bool = True
    _: KW_ONLY
    stand_in: int = 0


@dataclass(eq=False, repr=False)
class EmbedPositions(Lookup):
    """The table's row for one part of each position."""

    part: int = 0


@dataclass(eq=False, repr=False)
class EmbedHashed(Op):
    """A row of the table for each head, chosen by a hash of the whole numbers in `tokens`. The table stays on disk."""

    tokens: Op
    table: Tensor
    multipliers: NDArray[np.uint64]  # (heads, tokens.width); 0 leaves a token out
    starts: NDArray[np.int64]  # the first of each head's rows
    sizes: NDArray[np.int64]  # and how many it has

    def __post_init__(self) -> None:
        self.width = len(self.starts) * self.table.shape[1]

    def look_up(self, tokens: Floats) -> Floats:
        numbers = np.where((tokens >= 0) & (tokens <= 2**24), tokens, 0).astype(np.uint64)
        hashes = np.bitwise_xor.reduce(numbers[:, None] * self.multipliers, axis=2)
        rows = (hashes % self.sizes.astype(np.uint64)).astype(np.int64) + self.starts
        return self.table.to_float(rows.ravel()).reshape(len(tokens), -1)


@dataclass(eq=False, repr=False)
class Given(Op):
    """Some columns of the rows that the batch gives, and zeros where it gives a token."""

    first: int
    size: int

    def __post_init__(self) -> None:
        self.width = self.size


@dataclass(eq=False, repr=False)
class Constant(Op):
    values: Floats

    def __post_init__(self) -> None:
        self.width = len(self.values)


@dataclass(eq=False, repr=False)
class Scales(Constant):
    """The adapters' scales. A sequence may bring its own."""


@dataclass(eq=False, repr=False)
class Columns(Op):
    """From every run of `period` values, `size` of them from `first` on."""

    x: Op
    first: int
    size: int
    period: int

    def __post_init__(self) -> None:
        self.width = self.x.width // self.period * self.size


@dataclass(eq=False, repr=False)
class Join(Op):
    """Values side by side. With several runs, as of heads, each part's first run comes first, and so on."""

    parts: list[Op]
    _: KW_ONLY
    runs: int = 1

    def __post_init__(self) -> None:
        self.width = sum(part.width for part in self.parts)

    @property
    def inputs(self) -> list[Op]:
        return self.parts


@dataclass(eq=False, repr=False)
class Norm(Op):
    """Normalises each run of len(weight) values: the whole row, or each head. It is RMS norm unless `centred`."""

    x: Op
    weight: Floats
    epsilon: float
    centred: bool = False
    bias: Floats | None = None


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
    parts: tuple[int, ...] = ()  # of the position, that each pair takes; empty for the first


@dataclass(eq=False, repr=False)
class Rope(Op):
    x: Op
    head_size: int
    rotation: Rotation


@dataclass(eq=False, repr=False)
class ScaleByPosition(Op):
    """x × (1 + strength × ln(1 + position // period))"""

    x: Op
    period: int
    strength: float


@dataclass(eq=False, repr=False)
class Cells(Op):
    """Stores the step's keys and values, and stands for all that its sequences have stored. Layers may share them.

    A value that is the key itself, as in latent attention, is stored once, in the keys' type.
    """

    key: Op
    value: Op
    head_size: int
    kept: bool = True  # an encoder's last only until the next layer's, so its input must come in one step

    def __post_init__(self) -> None:
        self.width = 0

    @property
    def rotation(self) -> Rotation | None:
        """What its position did to a key."""
        return self.key.rotation if isinstance(self.key, Rope) else None


@dataclass(eq=False, repr=False)
class ChooseBlocks(Op):
    """The numbers of the `count` blocks of tokens that score highest, in order, and then -1 where there are fewer.

    The cells have one head. A whole block up to the row's own token scores the sum over query heads of
    relu(query · the key at the block's last token).
    """

    query: Op
    cells: Cells
    block: int
    count: int

    def __post_init__(self) -> None:
        self.width = self.count


@dataclass(eq=False, repr=False)
class Attention(Op):
    """Attends as far as each span lets its rows see. Consecutive query heads share a key head."""

    query: Op
    cells: Cells
    scale: float
    window: int = 0  # how many tokens a query sees, its own included; 0 for all
    cap: float = 0.0  # scores become cap × tanh(score / cap)
    slopes: Floats | None = None  # ALiBi: for each head, what a token of distance takes from a score
    sinks: Floats | None = None  # for each head, a score that takes its share of the weight and has no value
    # The cells of the query's sequence, only those of its span, or those that an encoder put at the sequence's start.
    reach: Literal["sequence", "span", "source"] = "sequence"
    biases: Floats | None = None  # (heads, 2n + 1): for keys from n before the query to n after it, and beyond
    _: KW_ONLY
    ahead: int | None = None  # the most tokens after its own that a query sees, where its span sees ahead at all
    blocks: ChooseBlocks | None = None  # of the whole blocks up to its token, a query sees only these


@dataclass(eq=False, repr=False)
class Convolution(Op):
    """A function of a weighted sum of each channel's last few rows."""

    x: Op
    weights: Floats  # (taps, width); the last tap is the row's own
    _: KW_ONLY
    bias: Floats | None = None
    function: Function = SILU


@dataclass(eq=False, repr=False)
class DeltaRule(Op):
    """The gated delta rule. Each value head keeps a matrix S, and head h uses key head h % key heads.

    For each row: S *= exp(rate × step), then S += key ⊗ strength × (value - key S), and the result is query S.
    """

    value: Op
    query: Op
    key: Op
    step: Op  # a number for each value head, like `strength` and `rates`
    strength: Op
    rates: Floats
    key_size: int
    _: KW_ONLY
    grouped: bool = False  # consecutive value heads share a key head instead


@dataclass(eq=False, repr=False)
class SelectiveScan(DeltaRule):
    """Mamba-2's recurrence, which is the same without the correction: S += key ⊗ strength × value.

    In its terms the key is B, the query C, and both the step and the strength are dt.
    """


@dataclass(eq=False, repr=False)
class Route(Op):
    """The numbers of the `count` experts that rank highest, and then their weights × their scales.

    By default experts rank by score, and the weights are the softmax of the chosen scores. With another `gating`, that
    function of all the scores gives the weights, and experts rank by weight + bias.
    """

    scores: Op
    count: int
    scales: Floats
    _: KW_ONLY
    gating: Literal["chosen", "softmax", "sigmoid"] = "chosen"
    bias: Floats | None = None
    epsilon: float | None = None  # if there is one, the chosen weights are divided by their sum + this
    # Experts come in groups, of which only the best few are used. A group ranks by the sum of its best few experts.
    groups: int = 1
    groups_used: int = 1
    group_votes: int = 2

    def __post_init__(self) -> None:
        self.width = 2 * self.count


@dataclass(eq=False, repr=False)
class ExpertMatMul(Op):
    """A run of outputs for each chosen expert. `x` has a run of inputs for each too, or one for all."""

    x: Op
    route: Route
    weight: Tensor  # (experts, rows, inputs)
    rows: range  # those that are this product's, since a file may keep two products in one tensor
    bias: Floats | None = None  # (experts, len(rows))

    def __post_init__(self) -> None:
        self.width = self.route.count * len(self.rows)


def head_matmul(x: Op, weight: Tensor, rows: range | None = None) -> Op:
    """Each head's run of `x` times its own matrix of (heads, rows, inputs). The heads are experts that all rows use."""
    heads = weight.shape[0]
    everyone = Route(Constant(np.zeros(heads, np.float32)), heads, np.ones(heads, np.float32))
    return ExpertMatMul(x, everyone, weight, rows or range(weight.shape[1]))


@dataclass(eq=False, repr=False)
class Blend(Op):
    """The weighted sum of the chosen experts' runs."""

    x: Op
    route: Route

    def __post_init__(self) -> None:
        self.width = self.x.width // self.route.count


@dataclass(eq=False, repr=False)
class Apply(Op):
    x: Op
    function: Function


@dataclass(eq=False, repr=False)
class Gated(Op):
    """function(gate) × up. A narrower gate has one value for each run of `up`.

    `clamped_silu` clamps `up` too, and adds 1.
    """

    gate: Op
    up: Op
    function: Function

    def __post_init__(self) -> None:
        self.width = self.up.width


@dataclass(eq=False, repr=False)
class Call(Op):
    """Rows that a function makes, from those of `x` if there is one. It stands for layers on another device."""

    x: Op | None
    size: int
    function: Callable[..., Floats]

    def __post_init__(self) -> None:
        self.width = self.size


@dataclass(eq=False, repr=False)
class Add(Op):
    left: Op
    right: Op


@dataclass(eq=False, repr=False)
class Dot(Op):
    """The sum of left × right: one value for each row."""

    left: Op
    right: Op

    def __post_init__(self) -> None:
        self.width = 1
