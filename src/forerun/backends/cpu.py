"""The CPU backend: describes a program to the native executor once, and then runs each step in one call."""

import os
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from forerun import _native
from forerun.backends.builder import Builder
from forerun.backends.resources import free_memory, usable_cores
from forerun.errors import InputError
from forerun.graph import ops
from forerun.graph.backend import BackendOptions, pages_for
from forerun.graph.batch import Batch, Span
from forerun.graph.ops import Floats
from forerun.graph.program import Program
from forerun.graph.prompt import EMBEDDED

MOST_PAGES, _MOST_SLOTS = 1 << 18, 128
_STATE_PART = 4  # recurrent states take a quarter of the cache, but two slots at least
_PROMPT_ROWS = 32  # a larger step is bound by arithmetic, not by memory
_REVISION = (
    1  # raise it with any change to the bits or the layout of a page or slot, so that saved states are recomputed
)
_EMPTY = np.empty(0, np.float32)


class CpuBackend:
    def __init__(
        self, program: Program, options: BackendOptions, most_pages: int = MOST_PAGES, bytes_elsewhere: int = 0
    ) -> None:
        """A device that has other layers limits the pages, and holds `bytes_elsewhere` of each."""
        self.kernel_set = os.environ.get("FORERUN_ISA", "").strip().lower() or _native.kernel_sets()[-1]
        self.threads = options.threads or usable_cores()
        self.arithmetic = f"cpu {_REVISION} {options.key_type} {options.value_type}"
        self._batch_threads = options.batch_threads or self.threads
        self._program = program
        try:
            threads = max(self.threads, self._batch_threads)
            self.executor = _native.Executor(self.kernel_set, threads, options.step_rows, options.spin_microseconds)
            Builder(self.executor, program, options).build()
        except ValueError as error:
            raise InputError(str(error)) from None

        self.page_bytes, self.description = self.executor.page_bytes, f"CPU {self.kernel_set}"
        page_bytes, state_bytes = max(self.page_bytes + bytes_elsewhere, 1), self.executor.state_bytes
        room = free_memory() // 2 if options.cache_bytes is None else options.cache_bytes
        self.slot_count = min(max(room // _STATE_PART // state_bytes, 2), _MOST_SLOTS) if state_bytes else 0
        pages = (room - self.slot_count * state_bytes) // page_bytes
        if options.cache_bytes is None:
            pages = max(pages, pages_for(options.n_ctx))
        if pages < 1:
            needs = "one page and two recurrent states, which take" if state_bytes else "one page, which takes"
            raise InputError(f"the KV cache is too small for {needs} {(page_bytes + 2 * state_bytes) / 2**20:.1f} MiB")
        self.page_count = min(pages, most_pages)
        self.executor.allocate(self.page_count, max(self.slot_count, 1))

    def threads_for(self, rows: int) -> int:
        return self._batch_threads if rows > _PROMPT_ROWS else self.threads

    def measure_limits(self) -> tuple[float, float]:
        return self.executor.measure_limits()

    def take_profile(self) -> dict[str, float]:
        return self.executor.take_profile()

    def run(self, batch: Batch, *, hidden: bool = False) -> Floats:
        tokens: list[int] = []
        outputs: list[int] = []
        spans, given = [], []
        for span in batch:
            if span.embeddings is not None and span.is_source:
                self.executor.write_cells(span.sequence.pages, span.start, span.embeddings)
                continue
            outputs += (len(tokens) + offset for offset in span.outputs)
            tokens += span.tokens if span.embeddings is None else [EMBEDDED] * len(span.tokens)
            given += [] if span.embeddings is None else [span.embeddings]
            spans.append(_describe(span))
        hidden = hidden and self._program.hidden is not self._program.ops[-1]
        logits = np.empty((len(outputs), self._program.output_width(hidden=hidden)), np.float32)
        if tokens:
            self.executor.use_threads(self.threads_for(len(tokens)))
            self.executor.run(tokens, np.concatenate(given) if given else _EMPTY, spans, outputs, hidden, logits)
        return logits

    def copy_page(self, source: int, target: int) -> None:
        self.executor.copy_page(source, target)

    def copy_state(self, source: int, target: int) -> None:
        self.executor.copy_state(source, target)

    def state(self, slot: int) -> NDArray[np.uint8]:
        return self.executor.state(slot)

    def read_page(self, index: int) -> NDArray[np.uint8]:
        return self.executor.page(index).copy()

    def write_page(self, index: int, content: NDArray[np.uint8]) -> None:
        self.executor.page(index)[:] = content

    def move_cells(self, pages: Sequence[int], source: int, target: int, deltas: Sequence[int]) -> None:
        for layer, cells in enumerate(self._program.cells):
            rotation = cells.rotation or ops.Rotation(_EMPTY, interleaved=False)
            self.executor.move_cells(layer, rotation.frequencies, rotation.interleaved, pages, source, target, deltas)


def _describe(span: Span) -> Any:
    sequence, state = span.sequence, span.sequence.state
    slot, replayed = (state.slot, state.advance(span.start, span.end)) if state else (0, 0)
    view = span.sight, span.source, () if span.places is None else span.places.tolist()
    return span.start, len(span.tokens), sequence.pages, span.lag, slot, replayed, sequence.scales or (), *view
