"""An adapter that runs tests written for host arrays through NCCL."""

import numpy as np

from dmlstats.collectives import Work
from dmlstats.devices import cuda_device

_ARRAY_COLLECTIVES = {"allreduce", "reduce", "allreduce_gradients", "broadcast", "allgather"}


def _map_arrays(function, x):
    if isinstance(x, dict):
        return {name: function(array) for name, array in x.items()}
    if isinstance(x, list):
        return [function(array) for array in x]
    return None if x is None else function(x)


class GpuCommunicator:
    """A communicator that sends copies on the GPU, and checks that the results are there."""

    def __init__(self, comm):
        self._comm, self._device = comm, cuda_device(0)

    def __getattr__(self, name):
        member = getattr(self._comm, name)
        if name not in _ARRAY_COLLECTIVES:
            return member

        def call_on_gpu(x, *arguments, **keywords):
            gpu_input = _map_arrays(lambda array: self._device.to_device(np.asarray(array)), x)
            work = member(gpu_input, *arguments, **keywords)
            _map_arrays(
                self._device.zero, gpu_input
            )  # The caller may modify its arrays after the call.
            return Work(
                _FutureAdapter(work), lambda result: _map_arrays(self._copy_to_host, result)
            )

        return call_on_gpu

    def _copy_to_host(self, array):
        assert self._device.holds(array)
        return self._device.to_host(array)


class _FutureAdapter:
    def __init__(self, work):
        self.done, self.result = work.done, work.wait
