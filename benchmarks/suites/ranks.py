"""The fixed costs of ranks: a launch, and a small allreduce."""

from argparse import Namespace
from collections.abc import Iterator
from functools import partial
from statistics import median
from typing import Any

import dask.array as da
import numpy as np
from distributed import wait

from benchmarks import report
from benchmarks.cluster import start_two_workers
from benchmarks.timing import time_call
from dmlstats import opg

CALLS_PER_REPEAT = 20


def run(options: Namespace) -> None:
    n_calls = CALLS_PER_REPEAT * options.repeats
    with start_two_workers():
        caption = f"Two one-thread worker processes; the median of {n_calls} calls."
        report.print_table("Ranks", caption, _measure(n_calls))


def _measure(n_calls: int) -> Iterator[report.Row]:
    for n_partitions in (8, 1000):
        X = da.random.default_rng(0).random((10 * n_partitions, 4), chunks=(10, 4)).persist()
        wait(X)
        launch = partial(opg.run, lambda A: None, X)
        seconds = median(time_call(launch)[1] for _ in range(n_calls))
        yield _format_row(f"launch, {n_partitions:,} partitions", seconds, 0.03)

    def time_allreduce(A: Any) -> float:
        x = np.ones(32 * 1024 // 8)
        if not np.all(A.comm.allreduce(x).wait() == 2):
            raise RuntimeError("The allreduce did not sum over two ranks.")
        return median(time_call(lambda: A.comm.allreduce(x).wait())[1] for _ in range(n_calls))

    yield _format_row("allreduce, 32 KB", max(opg.run(time_allreduce, X)), 0.002)


def _format_row(job: str, seconds: float, bound: float) -> report.Row:
    return {
        "job": job,
        "ours": report.format_duration(seconds),
        **report.format_target_columns(seconds, bound),
    }
