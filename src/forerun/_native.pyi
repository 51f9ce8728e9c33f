"""The CPU's executor and kernels. A size that does not fit raises ValueError."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

_Floats = NDArray[np.float32]
_Bytes = NDArray[np.uint8]

PAGE_TOKENS: int

def kernel_sets() -> list[str]:
    """The sets that this CPU can run, slowest first."""

def weight_types() -> list[int]:
    """GGUF's numbers for the types that have kernels."""

def top_k(values: _Floats, k: int, /) -> list[int]:
    """The indices of the k largest values, largest first. Equal values go by index, and NaN counts as infinity."""

class Executor:
    """Is told a program one operation at a time, and then runs steps. Buffers and matrices are named by number."""

    def __init__(self, kernel_set: str, threads: int, max_rows: int, spin_microseconds: int, /) -> None: ...
    def buffer(self, width: int, /) -> int: ...
    def packed_matrix(self, type: int, outputs: int, inputs: int, data: _Bytes, /) -> int:
        """Copies `data` into the kernels' layout."""
    def mapped_matrix(self, type: int, outputs: int, inputs: int, data: _Bytes, /) -> int:
        """Keeps `data`, and packs a few panels of it at each use."""
    def embed(self, table: int, out: int, /) -> None: ...
    def rms_norm(self, x: int, weight: _Floats, epsilon: float, out: int, /) -> None: ...
    def matmul(
        self,
        name: str,
        x: int,
        norm: tuple[_Floats, float] | None,
        projections: Sequence[tuple[int, int, _Floats | None, int | None, int | None]],
        /,
    ) -> None:
        """A norm is (weight, epsilon), and a projection is (matrix, out, bias, residual, gate matrix)."""
    def rope_turns(self, frequencies: _Floats, scale: float, interleaved: bool, out: int, /) -> None:
        """`out` is 4 × len(frequencies) wide."""
    def rope(self, x: int, turns: int, head_size: int, interleaved: bool, out: int, /) -> None: ...
    def attention(
        self,
        query: int,
        key: int,
        value: int,
        head_size: int,
        scale: float,
        key_type: str,
        value_type: str,
        out: int,
        /,
    ) -> None: ...
    def add(self, left: int, right: int, out: int, /) -> None: ...
    def swiglu(self, gate: int, up: int, out: int, /) -> None: ...
    def select_outputs(self, buffers: Sequence[int], vocab_size: int, /) -> int:
        """Later operations see only the output rows of these buffers. Returns the buffer for the logits."""
    @property
    def page_bytes(self) -> int: ...
    def allocate_pages(self, count: int, /) -> None: ...
    def run(
        self,
        tokens: Sequence[int],
        embeddings: _Floats,
        spans: Sequence[tuple[int, int, Sequence[int], int]],
        outputs: Sequence[int],
        logits: _Floats,
        /,
    ) -> None:
        """A span is (start, rows, pages, lag). A negative token takes the next row of `embeddings`."""
    def copy_page(self, source: int, target: int, /) -> None: ...
    def use_threads(self, count: int, /) -> None:
        """Later steps use this many of the threads, and the others sleep."""
    def page(self, index: int, /) -> _Bytes:
        """A writable view of a page."""
    def move_cells(
        self,
        layer: int,
        frequencies: _Floats,
        interleaved: bool,
        pages: Sequence[int],
        source: int,
        target: int,
        deltas: Sequence[int],
        /,
    ) -> None:
        """One layer's part of `Backend.move_cells`."""
    def take_profile(self) -> dict[str, float]:
        """Seconds by operation since the last call."""
    def measure_limits(self) -> tuple[float, float]:
        """Bytes read and 8-bit multiply-adds, per second, on all the threads."""
