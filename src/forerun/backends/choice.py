"""From the options to a backend."""

import logging
import re
from typing import TYPE_CHECKING

from forerun.backends.cpu import CpuBackend
from forerun.errors import DeviceError, InputError
from forerun.graph.backend import BackendOptions, MeasuredBackend
from forerun.graph.program import Program

if TYPE_CHECKING:
    from forerun.backends.opencl.device import Device

_log = logging.getLogger(__name__)


def list_devices() -> "list[Device]":
    try:
        from forerun.backends.opencl.device import devices
    except ImportError as error:
        raise DeviceError(f'OpenCL needs an extra ({error}): pip install "forerun[opencl]"') from None
    return devices()


def choose_device(options: BackendOptions) -> "Device | None":
    """Layers that are offloaded with no device named go to the first GPU, if there is one."""
    if options.device is None:
        return _first_gpu() if options.device_layers else None
    if (name := str(options.device).strip().lower()) in ("none", "cpu"):
        return None
    if not (parts := re.fullmatch(r"opencl(?::([0-9]{1,9}))?", name)):
        raise InputError(f"the device must be none, opencl or opencl:N, not {options.device!r:.40}")
    if (index := int(parts[1] or 0)) >= len(known := list_devices()):
        raise DeviceError(f"there is no device {name}; choose from {', '.join(map(str, known))}")
    return known[index]


def open_backend(program: Program, options: BackendOptions, device: "Device | None") -> MeasuredBackend:
    if not device:
        return CpuBackend(program, options)
    from forerun.backends.opencl.backend import OpenClBackend
    from forerun.backends.opencl.placement import place

    placement = place(program, device, options)
    backend = OpenClBackend(program, options, device, placement) if placement.has_work else CpuBackend(program, options)
    _log.info("%s", placement.description)
    return backend


def _first_gpu() -> "Device | None":
    try:
        if not (first := list_devices()[0]).is_cpu:
            return first
        cause = "OpenCL has no GPU here"
    except DeviceError as error:
        cause = str(error)
    _log.warning("all layers stay on the CPU: %s", cause)
    return None
