"""These tests run on the first OpenCL device, which in CI is PoCL's."""

import functools

import pytest

from forerun.backends.choice import list_devices


@pytest.fixture(scope="session")
def tuned(opencl_driver):
    """The first device, with the kernels of a GPU or of a CPU, whichever it is."""
    handle = list_devices()[0].handle
    from forerun.backends.opencl import device as module

    @functools.cache
    def make(tuning="GPU", most_items=handle.max_work_group_size):
        device = module.Device(0, handle)
        device.tuning = getattr(module, tuning).within(most_items)
        return device

    return make


@pytest.fixture(autouse=True)
def device(tuned, monkeypatch):
    """What `opencl` names: one with a GPU's kernels."""
    monkeypatch.setattr("forerun.backends.opencl.device.devices", lambda: [tuned()])
    return tuned()
