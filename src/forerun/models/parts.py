"""Tensors that a checkpoint keeps in numbered parts, and a GGUF whole."""

from collections.abc import Sequence
from itertools import accumulate

import numpy as np

from forerun.errors import ModelError
from forerun.graph.ops import Floats
from forerun.models.lazy import LazyTensor


class Parts:
    """Collects them as they come, in any order."""

    def __init__(self, count: int) -> None:
        self._count, self._found = count, dict[int, LazyTensor]()

    def add(self, name: str, number: int, part: LazyTensor) -> list[LazyTensor]:
        """Returns all the parts once this is the last, and none before."""
        if number >= self._count or number in self._found:
            raise ModelError(f"unknown tensor {name:.200}: config.json describes {self._count} such parts")
        self._found[number] = part
        return [self._found[at] for at in range(self._count)] if len(self._found) == self._count else []


def concatenate(parts: Sequence[LazyTensor]) -> LazyTensor:
    """Along the first axis. Raises ValueError if the other axes differ."""
    if len({part.shape[1:] for part in parts}) != 1:
        raise ValueError("the parts differ in shape")
    starts = [0, *accumulate(part.shape[0] for part in parts)]

    def read(rows: slice) -> Floats:
        first, end, _ = rows.indices(starts[-1])
        runs = [
            slice(max(first - at, 0), min(end - at, part.shape[0])) for at, part in zip(starts, parts, strict=False)
        ]
        return np.concatenate([part.read(run) for part, run in zip(parts, runs, strict=True) if run.start < run.stop])

    return LazyTensor((starts[-1], *parts[0].shape[1:]), read)
