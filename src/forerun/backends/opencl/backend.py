"""The OpenCL backend: some or all layers on a device, and the others on the CPU backend."""

import weakref
from collections.abc import Sequence
from dataclasses import astuple

import numpy as np
from numpy.typing import NDArray

from forerun.backends.cpu import MOST_PAGES, CpuBackend
from forerun.backends.opencl.device import Device
from forerun.backends.opencl.placement import Placement
from forerun.backends.opencl.plan import Plan
from forerun.backends.opencl.probes import measure_limits
from forerun.backends.opencl.queue import Queue
from forerun.backends.opencl.steps import describe, describe_move
from forerun.backends.partition import split
from forerun.errors import InputError
from forerun.graph.backend import BackendOptions
from forerun.graph.batch import Batch, Span
from forerun.graph.ops import Floats, Op
from forerun.graph.program import Program

_REVISION = 1  # raise it with any change to the bits or the layout of a page, so that saved states are recomputed


class OpenClBackend:
    """A page's bytes are those of each layer on the device, and then the CPU's."""

    def __init__(self, program: Program, options: BackendOptions, device: Device, placement: Placement) -> None:
        self._program, self._device, self._step_rows = program, device, options.step_rows
        # The executor holds this callback, and the collector cannot see through it to a cycle.
        call = weakref.WeakMethod(self._run_inner)
        on_cpu, self._parts = split(program, placement.offloaded, lambda *given: call()(*given))  # type: ignore[misc]
        self._ends_on_device = self._parts[-1].program.ops[-1] is program.ops[-1]
        self._plan = plan = Plan(device, self._parts, options)
        self._pools = list(plan.store.pools.values())
        self._spans: list[Span] = []  # of the step that is running

        self._own_bytes = sum(pool.page_bytes for pool in self._pools)
        most_pages = min(placement.most_pages, MOST_PAGES)
        self._cpu = CpuBackend(on_cpu, options, most_pages, self._own_bytes) if on_cpu else None
        capped = most_pages if options.cache_bytes is None else options.cache_bytes // (self._own_bytes or 1)
        self.page_count = self._cpu.page_count if self._cpu else min(most_pages, capped)
        if not self.page_count:
            raise InputError(f"the KV cache is too small for one page, which takes {self._own_bytes / 2**20:.1f} MiB")
        self.page_bytes = self._own_bytes + (self._cpu.page_bytes if self._cpu else 0)
        self.slot_count = self._cpu.slot_count if self._cpu else 0
        self.description = placement.description
        order = device.name, device.handle.driver_version, astuple(device.tuning), sorted(placement.offloaded)
        self.arithmetic = f"opencl {_REVISION} {order} {options.key_type} {options.value_type}"
        self.arithmetic += f" {self._cpu.arithmetic}" if self._cpu else ""

        self._queue = Queue(device, plan, options)
        for code in {launch.source for launch in plan.launches}:
            device.program(code)
        with self._queue.turn():
            for pool in self._pools:
                pool.memory.resize(self.page_count * pool.page_bytes)
            # A CPU device's pages are the system's, which come as zeros when they are first used.
            for memory in [*plan.store.memories, *(pool.memory for pool in self._pools if not device.is_cpu)]:
                memory.claim(self._queue.handle)

    def run(self, batch: Batch, *, hidden: bool = False) -> Floats:
        self._spans, outputs, rows = [span for span in batch if not span.is_source], list[int](), 0
        for span in self._spans:
            outputs += (rows + offset for offset in span.outputs)
            rows += len(span.tokens)
        try:
            if self._cpu and not self._ends_on_device:
                return self._cpu.run(batch, hidden=hidden)
            carried = self._cpu.run(batch.with_all_outputs()) if self._cpu else None
            return self._run_part(-1, carried, outputs, self._program.hidden if hidden else self._program.ops[-1])
        finally:
            self._spans = []

    def copy_page(self, source: int, target: int) -> None:
        with self._queue.turn():
            for pool in self._pools:
                self._queue.copy(pool.memory, source * pool.page_bytes, target * pool.page_bytes, pool.page_bytes)
        if self._cpu:
            self._cpu.copy_page(source, target)

    def read_page(self, index: int) -> NDArray[np.uint8]:
        *own, rest = self._cut(content := np.empty(self.page_bytes, np.uint8))
        with self._queue.turn():
            for pool, part in zip(self._pools, own, strict=True):
                self._queue.read(pool.memory, part, index * pool.page_bytes)
        if self._cpu:
            rest[:] = self._cpu.read_page(index)
        return content

    def write_page(self, index: int, content: NDArray[np.uint8]) -> None:
        *own, rest = self._cut(content)
        with self._queue.turn():
            for pool, part in zip(self._pools, own, strict=True):
                self._queue.write(pool.memory, part, index * pool.page_bytes)
        if self._cpu:
            self._cpu.write_page(index, rest)

    def copy_state(self, source: int, target: int) -> None:
        assert self._cpu  # only its layers have states
        self._cpu.copy_state(source, target)

    def state(self, slot: int) -> NDArray[np.uint8]:
        assert self._cpu
        return self._cpu.state(slot)

    def move_cells(self, pages: Sequence[int], source: int, target: int, deltas: Sequence[int]) -> None:
        with self._queue.turn():
            for first in range(0, len(deltas), self._step_rows):
                some = deltas[first : first + self._step_rows]
                self._queue.upload(describe_move(pages, source + first, target + first, some))
                self._queue.launch(self._plan.move, len(some))
        if self._cpu:
            self._cpu.move_cells(pages, source, target, deltas)

    def threads_for(self, rows: int) -> int:
        return self._cpu.threads_for(rows) if self._cpu else 0

    def measure_limits(self) -> tuple[float, float]:
        taken = sum(memory.size for memory in self._plan.store.memories) + self.page_count * self._own_bytes
        with self._queue.turn():
            return measure_limits(self._device, self._queue.handle, (self._device.memory - taken) // 2)

    def take_profile(self) -> dict[str, float]:
        on_cpu = self._cpu.take_profile() if self._cpu else {}
        seconds = {f"{name}, on the CPU": spent for name, spent in on_cpu.items() if name != "call"}
        seconds |= self._queue.seconds
        self._queue.seconds.clear()
        return seconds

    def _run_inner(self, index: int, carried: Floats | None = None) -> Floats:
        every_row = range(sum(len(span.tokens) for span in self._spans))
        return self._run_part(index, carried, every_row, self._parts[index].program.hidden)

    def _run_part(self, index: int, carried: Floats | None, outputs: Sequence[int], wanted: Op) -> Floats:
        if not (rows := sum(len(span.tokens) for span in self._spans)):
            return np.empty((0, wanted.width), np.float32)
        step = describe(self._spans, outputs, carried)
        return self._queue.run(self._plan.routines[index], step, rows, len(outputs), wanted)

    def _cut(self, content: NDArray[np.uint8]) -> list[NDArray[np.uint8]]:
        return np.split(content, np.cumsum([pool.page_bytes for pool in self._pools], dtype=int))
