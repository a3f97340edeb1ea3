"""A Parquet table larger than the workers' memory, against the time of only reading it."""

from argparse import Namespace
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import dask.dataframe as dd
import numpy as np
import pandas as pd

from benchmarks import report
from benchmarks.cluster import get_worker_processes, measure_peak_memory, start_two_workers
from benchmarks.data import JobInput, Moments, Shape, draw, to_frame
from benchmarks.job import CANDIDATE, Job
from benchmarks.jobs import ALL_JOBS
from benchmarks.timing import compare_calls

N_FILES = 64
N_FEATURES = 64
MEMORY_LIMIT = "1 GiB"
CAPTION = (
    f"{N_FEATURES} features and a target in {N_FILES} Parquet files, on two one-thread workers "
    f"limited to {MEMORY_LIMIT} each. The target is {{}}× the time of only reading the files, "
    "which jobs that rank every value cannot meet, since they also sort and shuffle them. Peak "
    "memory is that of the larger worker, on a new cluster, for a quarter of the files and for "
    "all; it counts as flat when it grows by at most a fifth."
)


def run(options: Namespace, read_ratio: float = 1.3) -> None:
    rows = (
        row
        for dtype in options.dtype or ["float64"]
        for row in _measure(dtype, options, read_ratio)
    )
    report.print_table("Out of core", CAPTION.format(read_ratio), rows)


def _measure(dtype: str, options: Namespace, read_ratio: float) -> Iterator[report.Row]:
    row_bytes = (N_FEATURES + 1) * np.dtype(dtype).itemsize
    file_shape = Shape(round(options.gigabytes * 1e9 / row_bytes / N_FILES), N_FEATURES)
    names = options.job or [
        "cov",
        "pca-fit",
        "linear-fit",
        "label-precisions",
        "spearman",
        "leverage-errors",
        "fixed-effects",
        "permutation-importance",
    ]
    with TemporaryDirectory() as directory:
        paths = [Path(directory, f"{partition:02}.parquet") for partition in range(N_FILES)]
        moments = Moments.from_blocks(_write(paths, file_shape, dtype))
        for name in (name for name in names if not ALL_JOBS[name].method):
            job = ALL_JOBS[name]
            compute_error = job.build_error_function(moments, _load(paths) if job.exact else None)
            with start_two_workers(memory_limit=MEMORY_LIMIT):
                calls, reads = (
                    {CANDIDATE: partial(_run, job, paths)},
                    {"read": partial(_read, paths)},
                )
                results = compare_calls(
                    calls, compute_error, dtype, options.repeats, reads, job.tolerance
                )
            candidate, read = results[CANDIDATE], results["read"].seconds
            small, large = (
                _measure_job_memory(job, paths[: N_FILES // 4]),
                _measure_job_memory(job, paths),
            )
            yield {
                "job": name,
                "input": f"{options.gigabytes:g} GB {dtype}",
                "ours": report.format_duration(candidate.seconds),
                "error": f"{candidate.error:.0e}",
                "read only": report.format_duration(read),
                "ours ÷ read": report.format_ratio(candidate.seconds, read),
                **report.format_target_columns(candidate.seconds, read_ratio * read),
                f"peak at {options.gigabytes / 4:g} GB": f"{small / 2**20:.0f} MiB",
                f"peak at {options.gigabytes:g} GB": f"{large / 2**20:.0f} MiB",
                "flat": report.format_verdict(large, 1.2 * small),
            }


def _write(paths: list[Path], file_shape: Shape, dtype: str) -> Iterator[JobInput]:
    """Write the files one by one, and yield their rows."""
    for partition, path in enumerate(paths):
        arrays = draw(file_shape, dtype, partition)
        X, y = to_frame(arrays)
        X.assign(y=y).to_parquet(path, use_dictionary=False)
        yield from arrays.blocks()


def _load(paths: list[Path]) -> JobInput:
    """Return all the rows as arrays, for a reference result that the moments do not determine."""
    table = pd.concat(map(pd.read_parquet, paths))
    return JobInput(table.drop(columns="y").to_numpy(), table["y"].to_numpy())


def _run(job: Job, paths: list[Path]) -> Any:
    table = dd.read_parquet(paths)
    return job.candidate(JobInput(table.drop(columns="y"), table["y"]))


def _read(paths: list[Path]) -> None:
    # Dask would answer a plain len(table) from the files' metadata.
    dd.read_parquet(paths).map_partitions(lambda partition: len(partition)).compute()


def _measure_job_memory(job: Job, paths: list[Path]) -> int:
    """Return a worker's peak bytes, from a separate run, since sampling would affect the time."""
    with start_two_workers(memory_limit=MEMORY_LIMIT) as client:
        workers = get_worker_processes(client)
        return measure_peak_memory(workers, partial(_run, job, paths), interval=0.005)
