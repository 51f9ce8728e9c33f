"""Runs batches: finds their pages, and cuts them into the steps that the backend takes."""

import numpy as np

from forerun.engine.cache import Cache
from forerun.engine.sequence import Sequence
from forerun.errors import InputError
from forerun.graph.backend import Backend
from forerun.graph.batch import Batch, Limits
from forerun.graph.ops import Floats


class Runner:
    def __init__(self, backend: Backend, limits: Limits, step_rows: int) -> None:
        self.backend, self.limits, self.step_rows = backend, limits, step_rows
        self.cache = Cache(backend.page_count, backend.copy_page)

    def decode(self, batch: Batch) -> dict[Sequence, Floats]:
        """Returns each sequence's logits. The batch's tokens become pending, in place of any that were."""
        pending: dict[Sequence, list[int]] = {}
        outputs: dict[Sequence, list[int]] = {}
        count = 0
        for span in batch:
            sequence = span.sequence
            if not isinstance(sequence, Sequence) or sequence not in self.cache:
                raise InputError("the batch holds a sequence that was released, or that belongs to another model")
            if span.start != len(sequence) + len(pending.setdefault(sequence, [])):
                raise InputError(
                    f"the batch continues a sequence at token {span.start}, but the sequence now has {len(sequence)}: "
                    "clear the batch after a commit"
                )
            pending[sequence] += span.tokens
            outputs.setdefault(sequence, []).extend(range(count, count := count + len(span.outputs)))
        if not pending:
            raise InputError("the batch is empty")

        self.cache.reserve({sequence: len(sequence) + len(tokens) for sequence, tokens in pending.items()})
        for sequence in pending:
            sequence.pending = []  # their cells are about to be overwritten, and the run may be interrupted
        logits = self.backend.run(batch) if len(batch) <= self.step_rows else self._run_in_steps(batch, count)
        for sequence, tokens in pending.items():
            sequence.pending = tokens
        return {sequence: _select(logits, rows) for sequence, rows in outputs.items()}

    def _run_in_steps(self, batch: Batch, outputs: int) -> Floats:
        logits, filled = np.empty((outputs, self.limits.vocab_size), np.float32), 0
        for offset in range(0, len(batch), self.step_rows):
            part = self.backend.run(batch.view(offset, min(self.step_rows, len(batch) - offset)))
            logits[filled : filled + len(part)] = part
            filled += len(part)
        return logits


def _select(logits: Floats, rows: list[int]) -> Floats:
    """A view where the rows are consecutive, which they nearly always are."""
    return logits[rows[0] : rows[-1] + 1] if rows and rows[-1] - rows[0] < len(rows) else logits[rows]
