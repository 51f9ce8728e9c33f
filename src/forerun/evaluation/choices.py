"""Multiple choice: the model's answer is the ending whose tokens it finds likeliest on average."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from forerun.engine.context import Context
from forerun.errors import InputError
from forerun.evaluation.likelihood import Ending, score_endings

_ENDINGS_AT_ONCE = 8  # enough rows to keep the kernels busy; each also holds a page, or a recurrent model's state


class Task(NamedTuple):
    line: int  # where it begins in its file
    endings: list[Ending]
    answer: int  # an index of `endings`


def mt19937_outputs() -> Iterator[int]:
    """The output of C++'s `mt19937(1)`, with which llama-perplexity picks its tasks."""
    generator = np.random.RandomState(1)
    while True:
        yield int(generator.randint(1 << 32, dtype=np.uint32))


def score_tasks(context: Context, tasks: Sequence[Task], n_ctx: int) -> Iterator[list[float]]:
    """Each task's scores, one for each ending."""
    for line, endings, _ in tasks:
        if (longest := max(len(ending.tokens) for ending in endings)) > n_ctx:
            raise InputError(f"the task at line {line} has {longest} tokens, but the context holds {n_ctx}: raise -c")
        if min(ending.scored for ending in endings) < 1:
            raise InputError(f"the task at line {line} is too short to be scored")
    step = _ENDINGS_AT_ONCE // len(tasks[0].endings)
    for first in range(0, len(tasks), step):
        yield from score_endings(context, [task.endings for task in tasks[first : first + step]])
