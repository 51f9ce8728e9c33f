"""The tracer: from the op that a forward function returns to the list of ops that a backend runs."""

from dataclasses import dataclass
from functools import cached_property

from forerun.graph.ops import Attention, Cells, Convolution, DeltaRule, Embed, EmbedPositions, Given, Op


@dataclass(frozen=True)
class Source:
    """The first half of an encoder-decoder model. Its rows are the keys and values that open the decoder's sequence."""

    encoder: "Program"
    start_token: int  # the decoder's first


@dataclass(frozen=True)
class Program:
    ops: list[Op]  # each after its inputs; the last gives the logits, or what an encoder has in their place
    vocab_size: int  # 0 if it takes no tokens
    embedding_width: int  # of a row that is given in place of a token
    hidden: Op  # the last state before the head, or the last op if there is no head
    source: "Source | None" = None

    def output_width(self, *, hidden: bool = False) -> int:
        return (self.hidden if hidden else self.ops[-1]).width

    @property
    def encodes(self) -> bool:
        """Whether it reads each input whole, and keeps nothing of it."""
        return any(not cells.kept for cells in self.cells)

    @cached_property
    def cells(self) -> list[Cells]:
        return [op for op in self.ops if isinstance(op, Cells)]

    @property
    def recurrent(self) -> bool:
        return any(isinstance(op, Convolution | DeltaRule) for op in self.ops)

    @property
    def most_positions(self) -> int | None:
        """The length of the model's table of positions, if it has one."""
        return next((op.table.shape[0] for op in self.ops if isinstance(op, EmbedPositions) and not op.part), None)

    @property
    def can_shift(self) -> bool:
        """Whether cells can be dropped and moved. If not, what is kept has to be evaluated again."""
        return not self.recurrent and self.most_positions is None

    @property
    def can_self_extend(self) -> bool:
        """Whether rope is all that the model knows of distance."""
        attentions = (op for op in self.ops if isinstance(op, Attention))
        return self.can_shift and all(op.cells.rotation and not op.window for op in attentions)


def trace(logits: Op, hidden: Op | None = None) -> Program:
    """Lists, once each, the ops that `logits` depends on."""
    ordered: dict[Op, None] = {}
    stack = [logits]  # a deep model would exhaust Python's own
    while stack:
        if missing := next((op for op in stack[-1].inputs if op not in ordered), None):
            stack.append(missing)
        else:
            ordered[stack.pop()] = None
    vocab_size, width = next((op.table.shape for op in ordered if isinstance(op, Embed) and op.first), (0, 0))
    width = max([width, *(op.first + op.size for op in ordered if isinstance(op, Given))])
    return Program(list(ordered), vocab_size, width, hidden or logits)
