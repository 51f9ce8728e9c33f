"""Finds OpenCL devices, chooses the shape of the kernels for each, and builds their programs."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from functools import cache, cached_property
from importlib.resources import files

import pyopencl as cl

from forerun.errors import DeviceError

FUNCTIONS = "identity", "silu", "gelu", "exact_gelu", "relu", "sigmoid", "soft_cap", "clamp", "scale"
_NO_DRIVER = "no OpenCL driver was found: install the one for your GPU, or PoCL, which runs on the CPU"

Source = tuple[tuple[str, ...], tuple[tuple[str, int], ...]]  # the names of its files, and its definitions


def source(*names: str, **definitions: int) -> Source:
    return names, tuple(definitions.items())


@dataclass(frozen=True)
class Tuning:
    """The kernels see these in capitals. `segments`, `team` and `splits` decide the order of sums, and so the bits."""

    lanes: int  # outputs of a product that one work-item takes
    segments: int  # work-items that share the inputs of an output
    panel_items: int  # across a work-group of a product with few rows
    tile_width: int  # and of one with many
    tile_height: int
    team: int  # work-items that share a norm, or a page of attention
    cell_lanes: int  # tokens or dimensions of a page that one of them takes
    splits: int  # work-groups that share a query's pages
    items: int  # in a work-group of any other kernel

    def within(self, most_items: int) -> "Tuning":
        most = 1 << most_items.bit_length() - 1
        across, width = min(self.panel_items, most), min(self.tile_width, most)
        products = {"segments": min(self.segments, most // across), "tile_height": min(self.tile_height, most // width)}
        others = {"team": min(self.team, most), "items": min(self.items, most)}
        return replace(self, panel_items=across, tile_width=width, **products, **others)


# A GPU wants many small work-items, and a CPU few, which fill its vectors.
GPU = Tuning(4, 32, 4, 16, 16, 64, 1, 8, 64)
CPU = Tuning(8, 1, 2, 2, 16, 1, 8, 1, 64)


class Device:
    """Models that use the same device share its context and programs."""

    def __init__(self, index: int, handle: cl.Device) -> None:
        self.handle, self.id, self.name = handle, f"opencl:{index}", handle.name.strip()
        self.is_cpu = bool(handle.type & cl.device_type.CPU)
        self.memory, self.largest_buffer = handle.global_mem_size, handle.max_mem_alloc_size
        self.local_memory = handle.local_mem_size
        self.tuning = (CPU if self.is_cpu else GPU).within(
            min(handle.max_work_group_size, *handle.max_work_item_sizes[:2])
        )
        self._programs: dict[Source, cl.Program] = {}

    def __str__(self) -> str:
        return f"{self.id} {self.name}"

    @cached_property
    def context(self) -> cl.Context:
        with self._opening():
            return cl.Context([self.handle])

    def queue(self, *, profile: bool) -> cl.CommandQueue:
        properties = cl.command_queue_properties.PROFILING_ENABLE * profile
        with self._opening():
            return cl.CommandQueue(self.context, properties=properties)  # type: ignore[arg-type]

    def program(self, key: Source) -> cl.Program:
        """pyopencl keeps the binary on disk, unless the driver does that itself."""
        if key not in self._programs:
            names, definitions = key
            numbers = {name: index for index, name in enumerate(FUNCTIONS)} | asdict(self.tuning) | dict(definitions)
            lines = [f"#define {name.upper()} {value}" for name, value in numbers.items()]
            lines += (_text(name) for name in ("common", *names))
            try:
                with warnings.catch_warnings(action="ignore", category=cl.CompilerWarning):
                    self._programs[key] = cl.Program(self.context, "\n".join(lines)).build(["-w"])
            except cl.Error as error:
                first = next((line for line in str(error).splitlines() if "error" in line.lower()), error)
                cause = f"{self} cannot build the kernels of {names[-1]}.cl ({str(first).strip():.200})"
                raise DeviceError(f"{cause}: update its driver, or use --device none") from None
        return self._programs[key]

    @contextmanager
    def _opening(self) -> Iterator[None]:
        try:
            yield
        except cl.Error as error:
            cause = f"{self} cannot be opened ({error}), perhaps because other programs hold it or its memory"
            raise DeviceError(f"{cause}: stop them, or use --device none") from None


@cache
def devices() -> list[Device]:
    """CPUs come last, so that `opencl:0` is a GPU if there is one."""
    try:
        found = [handle for platform in cl.get_platforms() for handle in _usable(platform)]
    except cl.Error:
        raise DeviceError(_NO_DRIVER) from None
    if not found:
        raise DeviceError("the OpenCL drivers here have no device: install the one for your GPU, or PoCL")
    found.sort(key=lambda handle: bool(handle.type & cl.device_type.CPU))
    return [Device(index, handle) for index, handle in enumerate(found)]


def _usable(platform: cl.Platform) -> list[cl.Device]:
    try:
        return [one for one in platform.get_devices() if one.available and one.compiler_available and one.endian_little]
    except cl.Error:  # a driver that was left behind by its card
        return []


def _text(name: str) -> str:
    return (files(__package__) / "kernels" / f"{name}.cl").read_text("utf-8")
