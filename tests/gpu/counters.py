"""Counts of what each pass costs: collectives, copies to the host, and waits for the GPU.

They work on the emulator and on real CuPy, in this process or in a worker.
"""

import sys
from collections import Counter
from contextlib import ExitStack, contextmanager
from unittest import mock

from dmlstats._engine.executors.local_pass import PassRunner
from dmlstats.collectives import Communicator, _nccl_transport

_patches = ExitStack()
_events = Counter()
_passes = []


def _count_calls(owner, method_name, get_event):
    method = getattr(owner, method_name)

    def count_call(*arguments, **keywords):
        _events[get_event(*arguments, **keywords) if callable(get_event) else get_event] += 1
        return method(*arguments, **keywords)

    _patches.enter_context(mock.patch.object(owner, method_name, count_call))


def _classify_allreduce(_, array, *__, **___):
    return "host allreduce" if type(array).__module__ == "numpy" else "verified call"


def _classify_download(*_, blocking=True, **__):
    _events["stream wait"] -= blocking  # `get` calls `Stream.synchronize`, which is counted too.
    return "download"


def start_counting():
    run_pass = PassRunner.run_pass

    def count_pass(runner, reader, get_partitions, requests, *pass_arguments):
        before = _events.copy()
        summary = run_pass(runner, reader, get_partitions, requests, *pass_arguments)
        _passes.append(_events - before)
        return summary

    def select_transport(*arguments, agree_on_gpu=_nccl_transport._agree_on_gpu):
        gather_count = _events["gather"]
        gpu = agree_on_gpu(*arguments)
        _events["gather"] = gather_count
        _events["transport selection"] += 1
        return gpu

    _passes.clear()
    _events.clear()
    _patches.enter_context(mock.patch.object(PassRunner, "run_pass", count_pass))
    _patches.enter_context(mock.patch.object(_nccl_transport, "_agree_on_gpu", select_transport))
    _count_calls(PassRunner, "_summarize_partitions", "read")
    _count_calls(Communicator, "allreduce", _classify_allreduce)
    _count_calls(Communicator, "allgather_object", "gather")
    if cupy := sys.modules.get("cupy"):
        from dmlstats.devices.cuda.device import CudaDevice
        from dmlstats.devices.cuda.nccl import Nccl

        _count_calls(Nccl, "allreduce", "NCCL allreduce")
        # Every conversion to a Python scalar goes through `get` too.
        _count_calls(cupy.ndarray, "get", _classify_download)
        _count_calls(cupy.cuda.Stream, "synchronize", "stream wait")
        _count_calls(CudaDevice, "synchronize", "device wait")


@contextmanager
def count_passes(client=None, whole_run=False):
    """Yield a list that receives each process's result of `stop_counting`, in rank order."""
    results = []
    client.run(start_counting) if client else start_counting()
    try:
        yield results
    finally:
        by_worker = (
            client.run(stop_counting, whole_run) if client else {0: stop_counting(whole_run)}
        )
        results += [by_worker[address] for address in sorted(by_worker)]


def stop_counting(whole_run=False):
    """Return a `Counter` of events for each pass since `start_counting`, or one for everything."""
    _patches.close()
    return [_events.copy()] if whole_run else list(_passes)
