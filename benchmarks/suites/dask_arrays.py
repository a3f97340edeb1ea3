"""Persisted and lazy Dask arrays on two workers, against dask-ml and dmlstats's in-process time."""

from argparse import Namespace
from collections.abc import Callable, Iterator
from functools import cache, partial
from itertools import pairwise, product
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import dask
import dask.array as da
import numpy as np
import scipy.sparse
from distributed import wait
from numpy.typing import NDArray

from benchmarks import report
from benchmarks.cluster import start_two_workers
from benchmarks.data import JobInput, Shape, Table
from benchmarks.job import CANDIDATE
from benchmarks.jobs import JOBS
from benchmarks.limits import compute_limit, compute_target
from benchmarks.timing import compare_calls, find_fastest_peer

N_PARTITIONS = 16
HEADLINE_JOBS = ["pca-fit", "linear-fit"]
CAPTION = (
    f"Two one-thread worker processes and {N_PARTITIONS} partitions. A lazy array is read from "
    ".npy files, and its limit is the time of the reads alone. The target is max(peer ÷ 10, "
    "limit ÷ 0.8), or the peer plus 30 ms on a small input. Persisted, PCA and least squares must "
    "be 15× the peer, and have a second target of 1.3× the in-process time."
)


def run(options: Namespace) -> None:
    cases = product(options.shape or [Shape(4_000_000, 64)], options.dtype or ["float32"])
    with start_two_workers():
        rows = (row for shape, dtype in cases for row in _measure(shape, dtype, options))
        report.print_table("On Dask arrays", CAPTION, rows)


def _measure(shape: Shape, dtype: str, options: Namespace) -> Iterator[report.Row]:
    get_table = cache(partial(Table, shape, dtype))
    for name in options.job or HEADLINE_JOBS:
        if JOBS[name].dask_peers:
            with TemporaryDirectory() as directory:
                table = get_table(JOBS[name].sparse)
                yield from _measure_job(name, table, Path(directory), options.repeats)


def _measure_job(name: str, table: Table, directory: Path, repeats: int) -> Iterator[report.Row]:
    job, dtype = JOBS[name], table.dtype
    arrays = job.prepare(table.data)
    compute_error = job.build_table_error_function(table, arrays)
    lazy = JobInput(
        _write_partitions(arrays.X, directory / "X"), _write_partitions(arrays.y, directory / "y")
    )
    for state in ("lazy", "persisted"):
        data = lazy if state == "lazy" else JobInput(*map(_persist, lazy))
        calls = job.bind_calls(data, job.dask_peers)
        calls = {library: partial(_call_and_persist, call) for library, call in calls.items()}
        baselines = {"in process": job.bind_calls(arrays, {})[CANDIDATE]}
        if state == "lazy":
            baselines["read"] = partial(_read_partitions, lazy.X)
        peers = compare_calls(calls, compute_error, dtype, repeats, baselines, job.tolerance)
        candidate, local = peers.pop(CANDIDATE), peers.pop("in process").seconds
        read = peers.pop("read", None)
        limit = read.seconds if read else compute_limit(job, table)

        strict = state == "persisted" and name in HEADLINE_JOBS
        peer = peers[find_fastest_peer(peers)].seconds
        bound = compute_target(
            table.stored, peer, limit, speedup=15 if strict else 10, allowance=0.03
        )
        yield {
            "job": name,
            "input": f"{table} {state}",
            **report.format_peer_columns(candidate, peers, dtype),
            "limit": report.format_duration(limit),
            **report.format_target_columns(candidate.seconds, bound),
            "in process": report.format_duration(local),
            "ours ÷ in process": report.format_ratio(candidate.seconds, local),
            "1.3× in process": report.format_verdict(candidate.seconds, 1.3 * local)
            if strict
            else "",
        }


def _write_partitions(array: NDArray, directory: Path) -> da.Array:
    """Write an array as one file per partition, and return a lazy array that reads them."""
    directory.mkdir()
    partitions = []
    ends = np.linspace(0, array.shape[0], N_PARTITIONS + 1).astype(int)
    for index, (start, stop) in enumerate(pairwise(ends)):
        partition = array[start:stop]
        if scipy.sparse.issparse(partition):
            path, load = directory / f"{index}.npz", scipy.sparse.load_npz
            scipy.sparse.save_npz(path, partition, compressed=False)
        else:
            path, load = directory / f"{index}.npy", np.load
            np.save(path, partition)
        partitions.append(
            da.from_delayed(dask.delayed(load)(path), partition.shape, meta=partition[:0])
        )
    return da.concatenate(partitions)


def _persist(array: da.Array) -> da.Array:
    persisted = array.persist()
    wait(persisted)
    return persisted


def _call_and_persist(call: Callable[[], Any]) -> Any:
    """Make a call, and compute a lazy result without collecting it."""
    result = call()
    return _persist(result) if isinstance(result, da.Array) else result


def _read_partitions(X: da.Array) -> None:
    X.map_blocks(lambda block: block[:1].copy(), chunks=(1, *X.shape[1:]), dtype=X.dtype).compute()
