"""Runs a plan's launches on its device."""

import os
import time
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import contextmanager

import numpy as np
import pyopencl as cl
from numpy.typing import NDArray

from forerun.backends.opencl.device import Device
from forerun.backends.opencl.launches import Memory, padded
from forerun.backends.opencl.plan import Plan, Routine, Watch, Work
from forerun.errors import DeviceError
from forerun.graph.backend import BackendOptions
from forerun.graph.ops import Floats, Op

_PROCESS = os.getpid()  # the driver's threads do not follow it into a fork, where a wait for them would never end


class Queue:
    """Everything is enqueued without waiting. The one wait is at the end of a `turn`."""

    def __init__(self, device: Device, plan: Plan, options: BackendOptions) -> None:
        self._device, self._plan, self._options = device, plan, options
        self.handle = device.queue(profile=options.profile)
        self._copies: list[cl.Event] = []  # pyopencl would wait for one that is dropped
        self._launched: list[tuple[str, cl.Event]] = []
        self.seconds = Counter[str]()

    @contextmanager
    def turn(self) -> Iterator[None]:
        if os.getpid() != _PROCESS:
            raise DeviceError("OpenCL does not work in a forked process: start the process with spawn")
        started = time.perf_counter()
        try:
            yield
            self.handle.finish()
            spent = [(name, 1e-9 * (event.profile.end - event.profile.start)) for name, event in self._launched]
            for name, seconds in spent or [("device", time.perf_counter() - started)]:
                self.seconds[name] += seconds  # type: ignore[assignment]
        except cl.Error as error:
            cause = f"{self._device} failed ({error}), perhaps for memory that other programs hold"
            raise DeviceError(f"{cause}: try a smaller -ngl or --cache-ram") from None
        finally:
            self._copies, self._launched = [], []

    def run(
        self, routine: Routine, step: NDArray[np.int32], rows: int, outputs: int, wanted: Collection[Op]
    ) -> dict[Op, Floats]:
        ending = max((routine.endings[op][0] for op in wanted), key=len, default=[])  # each continues those before it
        results = {op: np.empty((outputs, padded(op.width)), np.float32) for op in wanted}
        with self.turn():
            self.upload(step)
            self.launch(routine.body, rows)
            for first in range(0, outputs, routine.piece):
                self.launch(ending, min(routine.piece, outputs - first), first)
                for op, result in results.items():
                    self.read(routine.endings[op][1], result[first : first + routine.piece])
        return {op: np.ascontiguousarray(result[:, : op.width]) for op, result in results.items()}

    def upload(self, step: NDArray[np.int32]) -> None:
        memory = self._plan.store.upload
        if step.nbytes > memory.size:
            memory.resize(min(2 * step.nbytes, max(step.nbytes, self._device.largest_buffer)))
            for launch in self._plan.launches:
                if memory in launch.arguments:
                    launch.kernels.clear()
        self.write(memory, step)

    def launch(self, work: Work, rows: int, first_output: int = 0) -> None:
        for launch in work:
            if isinstance(launch, Watch):
                self._show(launch, rows)
                continue
            name, items, group = launch.grid(rows)
            offset = (0, first_output) if launch.selects else None
            event = cl.enqueue_nd_range_kernel(self.handle, launch.kernel(self._device, name), items, group, offset)
            if self._options.profile:
                self._launched.append((launch.name, event))

    def read(self, memory: Memory, into: np.ndarray, offset: int = 0) -> None:
        self._copies.append(cl.enqueue_copy(self.handle, into, memory.buffer, src_offset=offset, is_blocking=False))

    def write(self, memory: Memory, values: np.ndarray, offset: int = 0) -> None:
        self._copies.append(cl.enqueue_copy(self.handle, memory.buffer, values, dst_offset=offset, is_blocking=False))

    def copy(self, memory: Memory, source: int, target: int, size: int) -> None:
        buffer = memory.buffer
        cl.enqueue_copy(self.handle, buffer, buffer, byte_count=size, src_offset=source, dst_offset=target)

    def _show(self, watch: Watch, rows: int) -> None:
        width = watch.weights[0].shape[1]
        self.read(watch.x, x := np.empty((rows, padded(width)), np.float32))
        self.handle.finish()
        assert self._options.observer
        for weight in watch.weights:
            self._options.observer(weight, x[:, :width], None)
