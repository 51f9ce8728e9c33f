"""Runs a program that reads each input whole, one input at a time, outside the engine and its pool."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from forerun.backends.cpu import CpuBackend
from forerun.graph.backend import BackendOptions, pages_for
from forerun.graph.batch import Batch, Limits
from forerun.graph.chunks import Places, Position
from forerun.graph.ops import Floats
from forerun.graph.program import Program
from forerun.graph.state import State


@dataclass
class _Empty:
    """A sequence of which nothing is ever committed."""

    pages: list[int]
    state: State | None = None
    scales = None
    next_position = Position(0)
    source_length = 0

    def __len__(self) -> int:
        return 0


class Encoder:
    """One thread uses it at a time."""

    def __init__(self, program: Program, options: BackendOptions, most_rows: int) -> None:
        # One layer's cells are small, and floats spare attention their conversion.
        own = replace(options, n_ctx=most_rows, step_rows=most_rows, key_type="f32", value_type="f32")
        self.backend = CpuBackend(program, replace(own, cache_bytes=None, observer=None))
        self._limits = Limits(program.vocab_size, program.embedding_width, most_rows)

    def run(self, entries: Sequence[int] | Floats, places: Places | None = None, cuts: Sequence[int] = ()) -> Floats:
        """A row for each entry. `cuts` end the spans to which some layers confine attention."""
        batch = Batch(self._limits, len(entries))
        batch.add_whole(_Empty(list(range(pages_for(len(entries))))), entries, range(len(entries)), places, cuts)
        return self.backend.run(batch)
