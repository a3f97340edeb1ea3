"""Devices, which hold data and run kernels."""

import operator
from collections.abc import Mapping
from typing import Any

from dmlstats.devices.cpu.denormals import flush_denormals
from dmlstats.devices.device import Device, Timer

__all__ = [
    "Device",
    "Timer",
    "common_device",
    "cpu_device",
    "cuda_device",
    "device_of",
    "flush_denormals",
]

_DLPACK_HOST_MEMORY = {1, 3}  # Pageable and pinned.
_DLPACK_CUDA_MEMORY = {2, 13}  # Device and managed.

# Filled by setdefault, so that concurrent threads get the same object.
_devices: dict[tuple[str, int], Device] = {}


def cpu_device() -> Device:
    """Return the single device that represents this process's CPU cores and memory.

    Examples
    --------
    >>> cpu_device()
    Device(cpu:0)
    """
    if ("cpu", 0) not in _devices:
        from dmlstats.devices.cpu.device import CpuDevice  # Numba is slow to import.

        _devices.setdefault(("cpu", 0), CpuDevice())
    return _devices["cpu", 0]


def cuda_device(index: int = 0) -> Device:
    """Return the single device that represents an NVIDIA GPU.

    Parameters
    ----------
    index : int
        The index of the GPU among those that are visible to this process.

    Raises
    ------
    ImportError
        If CuPy is missing.
    RuntimeError
        If the driver is missing, or there is no GPU.
    ValueError
        If there is no GPU with that index.
    """
    index = operator.index(index)
    if ("cuda", index) not in _devices:
        from dmlstats.devices.cuda.discovery import require_gpu

        require_gpu(index)
        from dmlstats.devices.cuda.device import CudaDevice

        _devices.setdefault(("cuda", index), CudaDevice(index))
    return _devices["cuda", index]


def device_of(array: Any) -> Device:
    """Return the device that holds an in-memory array.

    Examples
    --------
    >>> import numpy as np
    >>> device_of(np.zeros(3)) is cpu_device()
    True
    """
    if hasattr(array, "__dlpack_device__"):
        device_type, index = array.__dlpack_device__()
        if device_type in _DLPACK_CUDA_MEMORY:
            return cuda_device(index)
        if device_type not in _DLPACK_HOST_MEMORY:
            raise TypeError(
                f"The data is on device {index} of DLPack type {int(device_type)}, on which "
                "dmlstats cannot compute. Copy it to the host first."
            )
    elif isinstance(device := getattr(array, "device", None), Device):  # A block's raw column.
        return device
    return cpu_device()


def common_device(arrays: Mapping[str, Any]) -> Device:
    """Return the device that holds all of some in-memory arrays.

    Parameters
    ----------
    arrays : mapping
        Arrays by the names to use in an error message. None is skipped.

    Raises
    ------
    ValueError
        If two of them are on different devices. The message names both.

    Examples
    --------
    >>> import numpy as np
    >>> common_device({"X": np.zeros((3, 2)), "y": [1, 2, 3], "sample_weight": None})
    Device(cpu:0)
    """
    devices = [(name, device_of(array)) for name, array in arrays.items() if array is not None]
    (first_name, first), *other_devices = devices or [("", cpu_device())]
    for name, device in other_devices:
        if device is not first:
            raise ValueError(
                f"{first_name} is on {first}, but {name} is on {device}. "
                "Copy one of them to the other's device."
            )
    return first
