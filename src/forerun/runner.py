"""Runs batches: finds their pages, and cuts them into the steps that the backend takes."""

import numpy as np

from forerun.cache.pages import Cache
from forerun.cache.sequence import Sequence
from forerun.cache.states import States
from forerun.errors import InputError
from forerun.graph.backend import Backend
from forerun.graph.batch import Batch, Limits
from forerun.graph.ops import Floats
from forerun.graph.prompt import Prompt


class Runner:
    def __init__(self, backend: Backend, limits: Limits, step_rows: int, spare_pages: int | None = None) -> None:
        self.backend, self.limits, self.step_rows = backend, limits, step_rows
        states = States(backend.slot_count, backend.copy_state)
        self.cache = Cache(backend.page_count, backend.copy_page, states, spare_pages)

    def decode(self, batch: Batch, *, hidden: bool = False) -> dict[Sequence, Floats]:
        """Returns each sequence's logits or hidden states. The tokens become pending, in place of any that were."""
        pending: dict[Sequence, Prompt] = {}
        outputs: dict[Sequence, list[int]] = {}
        count = 0
        for span in batch:
            sequence = span.sequence
            if not isinstance(sequence, Sequence) or sequence not in self.cache:
                raise InputError("the batch holds a sequence that was released, or that belongs to another model")
            if span.start != len(sequence) + len(pending.setdefault(sequence, Prompt())):
                raise InputError(
                    f"the batch continues a sequence at token {span.start}, but the sequence now has {len(sequence)}: "
                    "clear the batch after a commit"
                )
            pending[sequence] += span.entries
            outputs.setdefault(sequence, []).extend(range(count, count := count + len(span.outputs)))
        if not pending:
            raise InputError("the batch is empty")

        self.cache.reserve({sequence: len(sequence) + len(tokens) for sequence, tokens in pending.items()})
        for sequence in pending:
            sequence.pending = Prompt()  # their cells are about to be overwritten, and the run may be interrupted
        behind = [catching_up for sequence in pending if (catching_up := self._catching_up(sequence))]
        try:
            for catching_up in behind:
                self._run(catching_up, 0, hidden)
            logits = self._run(batch, count, hidden)
        except BaseException:
            for sequence in pending:
                self.cache.states.assign(sequence, None)  # it may have stopped halfway
            raise
        for sequence, tokens in pending.items():
            sequence.pending = tokens
        return {sequence: _select(logits, rows) for sequence, rows in outputs.items()}

    def _catching_up(self, sequence: Sequence) -> Batch | None:
        """The committed tokens that a recurrent state has yet to see. Their cells are written again, unchanged."""
        if not sequence.state or sequence.state.end == len(sequence):
            return None
        earlier, unseen = Sequence(sequence.scope), sequence.tokens.ids[sequence.state.end :]
        if min(unseen) < 0:
            raise InputError("a recurrent model cannot step back this far in a sequence that holds embedding rows")
        earlier.tokens, earlier.pages, earlier.state = sequence.tokens[: -len(unseen)], sequence.pages, sequence.state
        batch = Batch(self.limits, len(unseen))
        batch.add(earlier, unseen, "none")
        return batch

    def _run(self, batch: Batch, outputs: int, hidden: bool) -> Floats:
        if len(batch) <= self.step_rows:
            return self.backend.run(batch, hidden=hidden)
        logits, filled = None, 0
        for step in batch.steps(self.step_rows):
            part = self.backend.run(step, hidden=hidden)
            logits = np.empty((outputs, part.shape[1]), np.float32) if logits is None else logits
            logits[filled : filled + len(part)] = part
            filled += len(part)
        assert logits is not None
        return logits


def _select(logits: Floats, rows: list[int]) -> Floats:
    """A view where the rows are consecutive, which they nearly always are."""
    return logits[rows[0] : rows[-1] + 1] if rows and rows[-1] - rows[0] < len(rows) else logits[rows]
