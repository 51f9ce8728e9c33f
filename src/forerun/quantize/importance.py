"""Importance matrices: the mean square of each weight matrix's inputs, column by column, on a sample of text."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from forerun.errors import ModelError


class ActivationStats(NamedTuple):
    """For one tensor: a row of sums for each of its matrices, and the number of inputs that each has seen."""

    sums: NDArray[np.float64]
    counts: NDArray[np.float64]

    def means(self) -> NDArray[np.float32]:
        """An expert that was never chosen treats all columns alike."""
        counts = self.counts[:, None]
        return np.where(counts > 0, self.sums / np.maximum(counts, 1), 1).astype(np.float32)

    def divided(self, matrices: int) -> "ActivationStats":
        """The old format has one row and one count for all the experts."""
        if len(self.counts) == matrices:
            return self
        return ActivationStats(self.sums.reshape(matrices, -1), np.repeat(self.counts, matrices))


@dataclass
class Importance:
    chunk_size: int
    chunks: int = 0
    datasets: list[str] = field(default_factory=list)
    tensors: dict[str, ActivationStats] = field(default_factory=dict)

    def observe(
        self, name: str, shape: tuple[int, ...], inputs: NDArray[np.float32], experts: NDArray[np.intp] | None
    ) -> None:
        """Counts the rows that a weight is multiplied with. `experts` says which of its matrices each row meets."""
        if name not in self.tensors:
            matrices = 1 if experts is None else shape[0]
            self.tensors[name] = ActivationStats(np.zeros((matrices, shape[-1])), np.zeros(matrices))
        sums, counts = self.tensors[name]
        for matrix in [0] if experts is None else np.unique(experts).tolist():
            rows = inputs if experts is None else inputs[experts == matrix]
            sums[matrix] += np.einsum("rc,rc->c", rows, rows)
            counts[matrix] += len(rows)
        if not np.isfinite(sums.max()):
            raise ModelError(f"the inputs of {name} hold NaN or infinity, so the model's weights are damaged")

    def merge(self, other: "Importance") -> None:
        for name, theirs in other.tensors.items():
            if ours := self.tensors.get(name):
                matrices = max(len(ours.counts), len(theirs.counts))
                if ours.sums.size != theirs.sums.size or {len(ours.counts), len(theirs.counts)} - {1, matrices}:
                    raise ModelError(f"the importance matrices are of different models: they disagree about {name}")
                ours, theirs = ours.divided(matrices), theirs.divided(matrices)
                theirs = ActivationStats(ours.sums + theirs.sums, ours.counts + theirs.counts)
            self.tensors[name] = theirs
        self.chunks += other.chunks
        self.datasets += other.datasets

    def for_model(self, shapes: dict[str, tuple[int, ...]]) -> dict[str, NDArray[np.float32]]:
        """The means for those of a model's tensors that have them, a row for each matrix."""
        found = {}
        for name, shape in shapes.items():
            if name in self.tensors and len(shape) in (2, 3):
                sums, matrices = self.tensors[name].sums, shape[0] if len(shape) == 3 else 1
                if sums.size != matrices * shape[-1] or len(sums) not in (1, matrices):
                    sizes = f"{sums.size} values for {name}, which needs {matrices * shape[-1]}"
                    raise ModelError(f"the importance matrix is of another model: it has {sizes}")
                found[name] = self.tensors[name].divided(matrices).means()
        if not found:
            raise ModelError("the importance matrix is of another model: it names none of this one's matrices")
        return found
