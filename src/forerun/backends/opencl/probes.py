"""Measures what a device can do at best."""

import time

import numpy as np
import pyopencl as cl

from forerun.backends.opencl.device import Device, source
from forerun.backends.opencl.launches import Launch, Memory

_BYTES, _READS, _MULTIPLIES, _ROUNDS = 512 << 20, 64, 64, 5


def measure_limits(device: Device, queue: cl.CommandQueue, room: int) -> tuple[float, float]:
    """Bytes read and multiply-adds of floats, in a second. `room` is the memory that it may take."""
    lanes, group = device.tuning.lanes, 1 if device.is_cpu else device.tuning.items
    items = max(min(_BYTES, device.largest_buffer, room) // (4 * lanes * _READS * group), 1) * group
    data, out = Memory(device, 4 * lanes * _READS * items), Memory(device, 4 * lanes * items)
    cl.enqueue_fill_buffer(queue, data.buffer, np.full(1, 0.5, np.float32), 0, data.size)

    def seconds(name: str, count: int) -> float:
        launch = Launch(name, source("probes"), (data, count, out), lambda _: (name, (items,), (group,)))
        kernel = launch.kernel(device, name)
        times = []
        for _ in range(_ROUNDS):
            queue.finish()
            started = time.perf_counter()
            cl.enqueue_nd_range_kernel(queue, kernel, *launch.grid(1)[1:]).wait()
            times.append(time.perf_counter() - started)
        return min(times)

    return data.size / seconds("read_memory", _READS), items * lanes * 8 * _MULTIPLIES / seconds(
        "multiply", _MULTIPLIES
    )
