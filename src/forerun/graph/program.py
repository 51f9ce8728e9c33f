"""The tracer: from the op that a forward function returns to the list of ops that a backend runs."""

from dataclasses import dataclass

from forerun.graph.ops import Attention, Cells, Convolution, DeltaRule, Embed, EmbedPositions, Op


@dataclass(frozen=True)
class Program:
    ops: list[Op]  # each after its inputs; the last gives the logits
    vocab_size: int
    embedding_width: int

    @property
    def cells(self) -> list[Cells]:
        return [op for op in self.ops if isinstance(op, Cells)]

    @property
    def recurrent(self) -> bool:
        return any(isinstance(op, Convolution | DeltaRule) for op in self.ops)

    @property
    def most_positions(self) -> int | None:
        """The length of the model's table of positions, if it has one."""
        return next((op.table.shape[0] for op in self.ops if isinstance(op, EmbedPositions)), None)

    @property
    def can_shift(self) -> bool:
        """Whether cells can be dropped and moved. If not, what is kept has to be evaluated again."""
        return not self.recurrent and self.most_positions is None

    @property
    def can_self_extend(self) -> bool:
        """Whether rope is all that the model knows of distance."""
        attentions = (op for op in self.ops if isinstance(op, Attention))
        return self.can_shift and all(op.cells.rotation and not op.window for op in attentions)


def trace(logits: Op) -> Program:
    """Lists, once each, the ops that `logits` depends on."""
    ordered: dict[Op, None] = {}
    stack = [logits]  # a deep model would exhaust Python's own
    while stack:
        if missing := next((op for op in stack[-1].inputs if op not in ordered), None):
            stack.append(missing)
        else:
            ordered[stack.pop()] = None
    embedding = next(op for op in ordered if isinstance(op, Embed) and op.first)
    return Program(list(ordered), logits.width, embedding.width)
