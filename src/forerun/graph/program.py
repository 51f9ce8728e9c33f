"""The tracer: from the op that a forward function returns to the list of ops that a backend runs."""

from dataclasses import dataclass

from forerun.graph.ops import Attention, Embed, Op, Rope, Rotation


@dataclass(frozen=True)
class AttentionState:
    """What one layer keeps for each token: a key and a value for each head."""

    heads: int
    head_size: int
    rotation: Rotation | None  # what its position did to a key


@dataclass(frozen=True)
class Program:
    ops: list[Op]  # each after its inputs; the last gives the logits
    states: dict[Op, AttentionState]
    vocab_size: int
    embedding_width: int


def trace(logits: Op) -> Program:
    """Lists, once each, the ops that `logits` depends on."""
    ordered: dict[Op, None] = {}
    stack = [logits]  # a deep model would exhaust Python's own
    while stack:
        if missing := next((op for op in stack[-1].inputs if op not in ordered), None):
            stack.append(missing)
        else:
            ordered[stack.pop()] = None
    states: dict[Op, AttentionState] = {
        op: AttentionState(
            op.key.width // op.head_size, op.head_size, op.key.rotation if isinstance(op.key, Rope) else None
        )
        for op in ordered
        if isinstance(op, Attention)
    }
    embedding = next(op for op in ordered if isinstance(op, Embed))
    return Program(list(ordered), states, logits.width, embedding.width)
