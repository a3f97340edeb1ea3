"""Compilation of the CPU kernels ahead of their first use."""

import asyncio
from collections import defaultdict
from typing import Any

from dmlstats._engine.core.compile_processes import COMMON_WORKLOADS, create_marker, run_commands
from dmlstats._engine.core.resources import get_default_client
from dmlstats.devices.cpu.kernel_cache import find_writable_directory, list_directories
from dmlstats.devices.cpu.threads import get_num_threads

_DTYPES = ("float64", "float32")


def precompile(*names: str) -> None:
    """Compile the CPU kernels into the disk cache, so that no later call waits for them.

    With a Dask client, this fills the cache of each of the workers' hosts, and otherwise that of
    this host. It calls each estimator, statistic and metric on small float32 and float64 tables,
    in one process for each thread. Kernels that are already cached are not compiled again.

    Parameters
    ----------
    *names : str
        Modules, such as `"linear_model"`, or their members, such as `"cluster.KMeans"`. The
        default is all of them.

    Raises
    ------
    ValueError
        If a name matches nothing.
    PermissionError
        If a host has no writable cache directory.
    """
    from dmlstats._precompile.workloads import select_workloads

    workloads = select_workloads(names)
    if (client := get_default_client()) is None:
        _fill_cache(workloads, get_num_threads())
        return
    workers = client.scheduler_info(-1)["workers"]
    if not workers:
        raise RuntimeError("The cluster has no workers. Call client.wait_for_workers(n) first.")
    addresses_by_host = defaultdict[str, list[str]](list)
    for address, worker in workers.items():
        addresses_by_host[worker["host"]].append(address)
    # A host's workers divide the commands, since each may have a memory limit of its own.
    assignments = {
        address: (workers[address]["nthreads"], slice(index, None, len(addresses)))
        for addresses in addresses_by_host.values()
        for index, address in enumerate(addresses)
    }
    client.run(_fill_cache_on_worker, workloads, assignments, workers=list(assignments))


async def _fill_cache_on_worker(
    workloads: list[str], assignments: dict[str, tuple[int, slice]], dask_worker: Any
) -> None:
    process_count, subset = assignments[dask_worker.address]
    await asyncio.to_thread(_fill_cache, workloads, process_count, subset, dask_worker)


def _fill_cache(
    workloads: list[str], process_count: int, subset: slice = slice(None), worker: Any = None
) -> None:
    if find_writable_directory() is None:
        raise PermissionError(
            f"No kernel cache directory is writable: {', '.join(map(str, list_directories()))}. "
            "Set NUMBA_CACHE_DIR to one that is."
        )
    commands = [f"{name} {dtype} all" for name in workloads for dtype in _DTYPES]
    run_commands(commands[subset], process_count, worker)
    if set(COMMON_WORKLOADS) <= set(workloads):
        for dtype in _DTYPES:
            create_marker(dtype)
