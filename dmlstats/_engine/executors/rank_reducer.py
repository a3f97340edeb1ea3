"""The reducer of several ranks: each exchange is one collective on one packed buffer."""

from collections.abc import Sequence
from typing import Any

from dmlstats._summaries.core.reducer import HOST_REDUCER, Exchange, Phase, Reducer
from dmlstats.collectives import Communicator
from dmlstats.collectives._nccl_transport import allreduce_unverified, select_nccl_gpu
from dmlstats.devices import Device
from dmlstats.devices.arrays import (
    download_arrays,
    get_namespace,
    get_shape,
    is_on_gpu,
    pack_arrays,
    unpack_arrays,
)
from dmlstats.devices.columns import Array


def create_reducer(comm: Communicator | None, verifies_calls: bool = True) -> Reducer:
    """Without `verifies_calls`, the caller guarantees that all ranks run the same requests."""
    return HOST_REDUCER if comm is None or comm.size == 1 else RankReducer(comm, verifies_calls)


class RankReducer(Reducer):
    """Sums through NCCL if the ranks agree on it, and otherwise through the host transport."""

    def __init__(self, comm: Communicator, verifies_calls: bool) -> None:
        super().__init__()
        self.rank, self.size = comm.rank, comm.size
        self._comm = comm
        self._verifies_calls = verifies_calls

    def select_transport(self, device: Device | None) -> None:
        self.nccl_gpu = select_nccl_gpu(self._comm, device)

    def _perform_exchange(self, exchange: Exchange) -> Sequence[Any]:
        phase, items = exchange
        if phase == Phase.GATHER:
            items_by_rank = self._comm.allgather_object(items).wait()
            return [list(item) for item in zip(*items_by_rank, strict=True)]
        buffer, shapes = self._allreduce_packed(items), list(map(get_shape, items))
        stays_on_gpu = [phase == Phase.INTERMEDIATE_SUM and is_on_gpu(item) for item in items]
        host_sums = gpu_sums = []
        if not all(stays_on_gpu):
            host_sums = unpack_arrays(buffer.get() if is_on_gpu(buffer) else buffer, shapes)
        if any(stays_on_gpu):
            gpu_sums = unpack_arrays(get_namespace(*items).asarray(buffer), shapes)
        return [(gpu_sums if on_gpu else host_sums)[i] for i, on_gpu in enumerate(stays_on_gpu)]

    def _allreduce_packed(self, arrays: Sequence[Array]) -> Array:
        if self.nccl_gpu is None:
            return self._comm.allreduce(pack_arrays(download_arrays(arrays))).wait()
        buffer = self.nccl_gpu.to_device(pack_arrays(arrays))
        if self._verifies_calls:
            return self._comm.allreduce(buffer).wait()
        return allreduce_unverified(self._comm, buffer)
