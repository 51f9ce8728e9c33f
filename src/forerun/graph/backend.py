"""What the engine asks of a device."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from forerun.formats.gguf import Tensor
from forerun.graph.batch import Batch
from forerun.graph.ops import Floats

PAGE_TOKENS = 64

# Is shown each product of a step: the weight, the input rows, and for a stack of experts the expert of each row.
Observer = Callable[[Tensor, Floats, NDArray[np.intp] | None], None]


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


@dataclass(frozen=True)
class BackendOptions:
    n_ctx: int = 0  # the pool holds at least one sequence this long, unless `cache_bytes` forbids it
    step_rows: int = 512
    threads: int | None = None
    batch_threads: int | None = None  # for steps that evaluate a prompt; by default, as many
    spin_microseconds: int = 500  # how long an idle thread waits for work before it sleeps
    key_type: str = "f16"
    value_type: str = "f16"
    cache_bytes: int | None = None  # by default, half of the memory that is free once the weights are loaded
    spare_pages: int | None = None  # see `Cache`; by default, old prefixes may fill the pool
    repack: bool | None = None  # by default, as many weights as fit in memory
    observer: Observer | None = None
    device: str | None = None  # none, opencl or opencl:N
    device_layers: int | None = None  # how many go to the device; -1 or None for as many as fit, but -1 looks for one
    profile: bool = False  # a device then times each kernel, which slows it


class Backend(Protocol):
    """Runs one `Program`, and owns its weights and the bytes of its pages and slots. One thread uses it at a time."""

    @property
    def page_count(self) -> int:
        """The pool's size. Pages are numbered from 0, and each holds PAGE_TOKENS tokens of every layer."""

    @property
    def page_bytes(self) -> int: ...

    @property
    def slot_count(self) -> int:
        """How many recurrent states it has room for; 0 if it needs none."""

    @property
    def arithmetic(self) -> str:
        """Backends with the same name here write the same bytes to their pages, for the same program."""

    def run(self, batch: Batch, *, hidden: bool = False) -> Floats:
        """Fills its sequences' pages and advances their states. Returns the output rows' logits, or hidden states."""

    def copy_page(self, source: int, target: int) -> None: ...

    def copy_state(self, source: int, target: int) -> None: ...

    def state(self, slot: int) -> NDArray[np.uint8]:
        """A writable view of a slot's bytes."""

    def read_page(self, index: int) -> NDArray[np.uint8]:
        """A copy of a page's bytes."""

    def write_page(self, index: int, content: NDArray[np.uint8]) -> None: ...

    def move_cells(self, pages: Sequence[int], source: int, target: int, deltas: Sequence[int]) -> None:
        """Moves a cell for each delta from index `source` on down to `target`, and adds the delta to its position."""


class MeasuredBackend(Backend, Protocol):
    """What `forerun bench` asks besides."""

    description: str

    def threads_for(self, rows: int) -> int: ...

    def measure_limits(self) -> tuple[float, float]:
        """The bytes that it can read in a second, and the multiply-adds of the kind that its products make."""

    def take_profile(self) -> dict[str, float]:
        """The seconds that each operation took since the last call."""
