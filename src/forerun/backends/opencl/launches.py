"""What a plan is made of. None of it touches the device until it is used, so a plan can be weighed first."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import pyopencl as cl

from forerun.backends.opencl.device import Device, Source

Sizes = tuple[int, ...]
Grid = tuple[str, Sizes, Sizes]  # a kernel's name, its work-items, and those of a group
_FILL_BYTES = 1 << 30  # NVIDIA's driver cannot fill 2 GiB at once


def rounded(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


def padded(width: int) -> int:
    """The floats from one row to the next."""
    return rounded(width, 32)


@dataclass(eq=False)
class Memory:
    device: Device
    size: int
    content: Callable[[], np.ndarray] | None = None  # for one that kernels only read

    @cached_property
    def buffer(self) -> cl.Buffer:
        flags, context = cl.mem_flags, self.device.context
        if not self.content:
            return cl.Buffer(context, flags.READ_WRITE, self.size)
        return cl.Buffer(context, flags.READ_ONLY | flags.COPY_HOST_PTR, hostbuf=np.ascontiguousarray(self.content()))

    def claim(self, queue: cl.CommandQueue) -> None:
        """Drivers put off an allocation until its first use. This is one, and it leaves a scratch buffer zero."""
        if self.content:
            cl.enqueue_migrate_mem_objects(queue, [self.buffer])
        else:
            for first in range(0, self.size, _FILL_BYTES):
                size = min(self.size - first, _FILL_BYTES)
                cl.enqueue_fill_buffer(queue, self.buffer, np.zeros(1, np.float32), first, size)

    def resize(self, size: int) -> None:
        """Its content is lost, and kernels that were given the old buffer keep that."""
        self.size = size
        vars(self).pop("buffer", None)


Argument = Memory | int | float | None


@dataclass(eq=False)
class Launch:
    """A kernel's arguments never change, since all that differs between steps is in the upload. Only its grid does."""

    name: str  # in a profile
    source: Source
    arguments: tuple[Argument, ...]
    grid: Callable[[int], Grid]  # for a number of rows
    selects: bool = False  # its grid begins at the first output that is wanted
    kernels: dict[str, cl.Kernel] = field(default_factory=dict)

    def kernel(self, device: Device, name: str) -> cl.Kernel:
        if name not in self.kernels:
            kernel = cl.Kernel(device.program(self.source), name)
            for index, argument in enumerate(self.arguments):
                kernel.set_arg(index, _value(argument))
            self.kernels[name] = kernel
        return self.kernels[name]


def _value(argument: Argument) -> cl.Buffer | np.generic | None:
    if isinstance(argument, int | float):
        return np.int32(argument) if isinstance(argument, int) else np.float32(argument)
    return None if argument is None else argument.buffer
