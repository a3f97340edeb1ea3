"""`device` is the CPU, then CUDA: a real GPU where there is one, and the emulated one elsewhere."""

import shutil
import sys

import pytest

from dmlstats.devices import cpu_device, cuda_device
from tests.devices import emulator


@pytest.fixture(scope="module")
def cuda():
    try:
        real = cuda_device(0)
    except (ImportError, RuntimeError):
        real = None
    if real is not None:
        yield real
        return
    if sys.platform != "linux" or "cupy" in sys.modules or not shutil.which("g++"):
        pytest.skip("There is no GPU, and emulating one needs Linux, g++ and no real CuPy.")
    with emulator.emulate_cupy():
        yield cuda_device(0)


@pytest.fixture
def emulated(cuda, monkeypatch):
    """The emulated GPU, for tests that depend on its late streams or its second GPU."""
    if sys.modules["cupy"] is not emulator.MODULES["cupy"]:
        pytest.skip("The real CuPy is in use.")
    # A change of `runtime.FREE_BYTES` must apply at once, and must end with the test.
    monkeypatch.setattr("dmlstats.devices.cuda.device._PLAN_MAX_AGE_SECONDS", 0)
    monkeypatch.setattr("dmlstats.devices.cuda.memory._driver_readings", {})
    return cuda


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    return cpu_device() if request.param == "cpu" else request.getfixturevalue("cuda")
