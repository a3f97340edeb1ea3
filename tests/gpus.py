"""GPUs for tests: real ones where there are any, and the emulated ones elsewhere."""

import os
import shutil
import sys
from dataclasses import dataclass
from functools import cache

import pytest
from distributed import WorkerPlugin

from dmlstats._engine.dataset import Dataset
from dmlstats._summaries.core.base import NonAdditiveSummary
from dmlstats.devices import device_of
from dmlstats.devices.cuda.discovery import require_gpu
from tests.devices import emulator


@cache
def has_real_gpu():
    if sys.modules.get("cupy") is emulator.MODULES["cupy"]:
        return False
    try:
        require_gpu(0)
    except (ImportError, RuntimeError):
        return False
    return True


def to_host(array):
    return device_of(array).to_host(array)


def get_working_device_types(X):
    """Return the types of the devices on which a pass processes the blocks of X."""
    return Dataset.from_arguments(X).run(lambda rows: rows.reduce(DeviceTypes.from_block)).types


@dataclass
class DeviceTypes(NonAdditiveSummary):
    types: set[str]

    @classmethod
    def from_block(cls, block):
        return cls(types={block.device.type} if block.X.n_rows else set())

    @classmethod
    def _merge_local(cls, summaries):
        return cls(types=set().union(*(summary.types for summary in summaries)))


class SharedGpu(WorkerPlugin):
    """Lets every worker, restarted ones too, be an NCCL rank on this machine's first GPU."""

    name = "shared-gpu"
    idempotent = True

    def __init__(self, emulator_directory):
        self.emulator_directory = emulator_directory

    def setup(self, worker):
        # NCCL rejects two ranks on one GPU, unless their host ids differ.
        os.environ.update(NCCL_HOSTID=worker.id, NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
        if self.emulator_directory:
            emulator.install()
            emulator.nccl.DIRECTORY = self.emulator_directory


def share_gpu(client, tmp_path_factory):
    """Give the client's workers a GPU, or skip the test."""
    if has_real_gpu():
        client.register_plugin(SharedGpu(None))
        return
    if sys.platform != "linux" or not shutil.which("g++"):
        pytest.skip("There is no GPU, and emulating one needs Linux and g++.")
    client.register_plugin(SharedGpu(str(tmp_path_factory.getbasetemp())))
