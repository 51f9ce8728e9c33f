"""Which layers go to a device, and how much of its memory they take."""

import logging
from bisect import bisect_left, bisect_right
from collections import defaultdict
from dataclasses import dataclass
from functools import cache

import numpy as np

from forerun.backends.opencl.device import Device
from forerun.backends.opencl.plan import Plan, lacking
from forerun.backends.partition import layers_of, split, tied, with_sources
from forerun.backends.sizing import MOST_PAGES, page_counts
from forerun.errors import DeviceError
from forerun.graph.backend import BackendOptions
from forerun.graph.layout import pages_for
from forerun.graph.program import Program

_log = logging.getLogger(__name__)
_USABLE = 0.9  # of a device's memory; OpenCL does not say how much of it is free
_LEAST_CONTEXT = 4096  # that the pool must hold, if none was asked for


@dataclass(frozen=True)
class Placement:
    offloaded: set[int]
    description: str  # the head counts as a layer, as in llama.cpp
    most_pages: int
    has_work: bool  # an encoder's head may be empty


def place(program: Program, device: Device, options: BackendOptions) -> Placement:
    """As in llama.cpp, the last layers go first. Without a number in the options, as many go as fit."""
    layers = layers_of(program)
    reasons = {index: why for index, layer in enumerate(layers) for why in map(lacking, with_sources(layer)) if why}
    least_pages = pages_for(options.n_ctx or min(_LEAST_CONTEXT, program.most_positions or _LEAST_CONTEXT))
    room, groups = int(_USABLE * device.memory), tied(layers)

    def chosen(count: int) -> set[int]:
        able = set(range(len(layers) - count, len(layers))) - set(reasons)
        return able.difference(*(group for group in groups if not group <= able))

    @cache
    def weigh(count: int) -> tuple[int, int, int]:
        """The bytes that they need, their largest buffer, and the pages that they would get."""
        store = Plan(device, program, split(program, chosen(count), np.empty)[1], options).store
        sizes = [memory.size for memory in store.memories]

        def pools(pages: int) -> list[int]:
            counts = page_counts(program.windows, pages, options.step_rows, on_device=True)
            return [counts[layer.group] * layer.size for layer in store.layers]

        def too_many(pages: int) -> bool:
            return 2 * sum(pools(pages)) > room - sum(sizes) or max(pools(pages), default=0) > device.largest_buffer

        affordable = bisect_right(range(1, MOST_PAGES + 1), False, key=too_many)
        if program.encodes:  # it keeps nothing between steps, and each page of a step holds a row at least
            affordable = min(affordable, options.step_rows)
        sizes += pools(least_pages)
        return sum(sizes), max(sizes), max(affordable, least_pages)

    def overflows(count: int) -> bool:
        need, largest, _ = weigh(count)
        return count > 0 and (need > room or largest > device.largest_buffer)

    asked = None if options.device_layers == -1 else options.device_layers
    count = len(layers) if asked is None else min(asked, len(layers))
    if overflows(count):
        (need, largest, _), fitting = weigh(count), bisect_left(range(count), True, key=overflows) - 1
        cause = f"{count} layers need {_mib(need)}, and {device} has room for {_mib(room)}"
        if need <= room:
            cause = f"a buffer needs {_mib(largest)}, and {device} allows {_mib(device.largest_buffer)}"
        if asked is not None or not fitting:
            raise DeviceError(f"{cause}: try -ngl {fitting}, or a smaller -c or -ub")
        _log.warning("%s, so only %d go there", cause, count := fitting)

    offloaded = chosen(count)
    _explain(set(range(len(layers) - count, len(layers))) - offloaded, len(layers) - 1, reasons)
    description = f"{device}, {len(offloaded)}/{len(layers)} layers"
    return Placement(offloaded, description, weigh(count)[2], any(layers[index] for index in offloaded))


def _explain(left: set[int], head: int, lacks: dict[int, str]) -> None:
    """A line for each reason that keeps layers on the CPU."""
    by_reason = defaultdict(list)
    for index in sorted(left):
        why = f"the device has no kernel for {lacks[index]}" if index in lacks else "keys are shared with a layer there"
        by_reason[why].append("the head" if index == head else f"layer {index}")
    for why, names in by_reason.items():
        listed = ", ".join(names).replace(", layer", ",").replace("layer", "layers" if len(names) > 1 else "layer")
        _log.warning("%s stay%s on the CPU: %s", listed, "s" * (len(names) == 1), why)


def _mib(size: int) -> str:
    return f"{size / 2**20:,.0f} MiB"
