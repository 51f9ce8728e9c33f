"""The log-probabilities that a model gives to a text, and to several endings of one."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from forerun.cache.sequence import Sequence as CachedSequence
from forerun.engine.context import Context
from forerun.errors import ModelError
from forerun.graph.ops import Floats
from forerun.text.tokens import common_length

_SCORED_AT_ONCE = 256  # rows of logits, so that memory does not grow with the context


class Ending(NamedTuple):
    tokens: list[int]  # from the start of the text
    scored: int  # how many of the last tokens count: at least one, and never the first


def scored_positions(chunk_size: int) -> range:
    """The tokens of a chunk that count. Its first half is only context."""
    return range(chunk_size // 2 + 1, chunk_size)


def predictions(context: Context, chunk: list[int], bos: int | None) -> Iterator[tuple[int, Floats]]:
    """Each token that counts, with the log-probabilities of all that could stand in its place."""
    tokens, positions = chunk if bos is None else [bos, *chunk[1:]], scored_positions(len(chunk))
    sequence = context.sequence()
    for first in positions[::_SCORED_AT_ONCE]:
        targets, batch = tokens[first : first + _SCORED_AT_ONCE], context.batch()
        batch.add(sequence, tokens[len(sequence) : first + len(targets) - 1], output=len(targets))
        logits = context.decode(batch)[sequence]
        context.commit(sequence, len(batch))
        yield from zip(targets, map(_log_softmax, logits), strict=True)
    _discard(context, sequence)


def _discard(context: Context, sequence: CachedSequence) -> None:
    """Nothing reads it again, and a whole test set would fill the prefix cache."""
    context.truncate(sequence, 0)
    context.release(sequence)


def score_endings(context: Context, tasks: Sequence[Sequence[Ending]]) -> list[list[float]]:
    """The mean log-probability of each ending, in two batches: what a task's endings share, and then the rest."""
    capacity = sum(len(ending.tokens) for task in tasks for ending in task)
    batch, stems = context.batch(capacity), [context.sequence() for _ in tasks]
    shared = [_shared_tokens(task) for task in tasks]
    for stem, tokens in zip(stems, shared, strict=True):
        if tokens:
            batch.add(stem, tokens, output="none")
    if len(batch):
        context.decode(batch)
    batch.clear()
    branches = []
    for stem, tokens, task in zip(stems, shared, tasks, strict=True):
        context.commit(stem, len(tokens))
        branches.append([stem, *(context.fork(stem) for _ in task[1:])])
        for branch, ending in zip(branches[-1], task, strict=True):
            batch.add(branch, ending.tokens[len(tokens) : -1], output=ending.scored)
    logits = context.decode(batch)
    for branch in logits:
        _discard(context, branch)
    return [list(map(_mean, task, map(logits.__getitem__, own))) for task, own in zip(tasks, branches, strict=True)]


def _shared_tokens(task: Sequence[Ending]) -> list[int]:
    """The common beginning, up to the first token whose logits are needed."""
    first = task[0].tokens
    return first[: min(min(common_length(first, tokens), len(tokens) - scored - 1) for tokens, scored in task)]


def _mean(ending: Ending, logits: Floats) -> float:
    targets = ending.tokens[-ending.scored :]
    return sum(float(_log_softmax(row)[token]) for row, token in zip(logits, targets, strict=True)) / len(targets)


def _log_softmax(logits: Floats) -> Floats:
    """Of one row, which stays in the CPU's cache for every pass."""
    if not np.isfinite(largest := logits.max()):
        raise ModelError("the model gave NaN or infinite logits, so its weights are damaged")
    shifted: Floats = logits - largest
    shifted -= np.float32(np.log(np.exp(shifted).sum(dtype=np.float64)))
    return shifted
