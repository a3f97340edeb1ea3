"""The CPU path at 1 to 16 threads, and the share of its time that holds the GIL."""

from argparse import Namespace
from collections.abc import Iterator
from functools import partial
from unittest import mock

import numpy as np
from dask.system import CPU_COUNT

import dmlstats
from benchmarks import report
from benchmarks.data import JobInput, Shape, draw
from benchmarks.gil import measure_gil_share
from benchmarks.job import CANDIDATE
from benchmarks.jobs import JOBS
from benchmarks.processes import compile_in_parallel
from benchmarks.timing import measure_best_time

THREAD_COUNTS = [thread_count for thread_count in (1, 2, 4, 8, 16) if thread_count <= CPU_COUNT]
DEFAULT_JOBS = ["mean", "var", "cov", "linear-fit", "median", "logistic-fit", "kmeans-iterations"]
DEFAULT_SHAPE = Shape(2_000_000, 64)
MAX_GIL_SHARE, PLANNED_CORES = 0.03, 16
COMPILE_ROWS, COMPILE_TIMEOUT = 200_000, 30


def _compile_job(name: str, shape: Shape, dtype: str) -> None:
    job, data = JOBS[name], draw(Shape(min(shape.n, COMPILE_ROWS), shape.p), dtype)
    job.bind_calls(job.prepare(data), {})[CANDIDATE]()


def _measure_jobs(names: list[str], data: JobInput, repeats: int) -> Iterator[report.Row]:
    for name in names:
        job, times = JOBS[name], []
        call = job.bind_calls(job.prepare(data), {})[CANDIDATE]
        dmlstats.set_num_threads(1)
        expected = job.extract_values(call())
        for thread_count in THREAD_COUNTS:
            dmlstats.set_num_threads(thread_count)
            times.append(measure_best_time(call, repeats))
        if not np.array_equal(job.extract_values(call()), expected):
            raise SystemExit(f"The result of {name} depends on the number of threads.")
        fields = (
            f"{report.format_duration(time)} ({report.format_ratio(times[0], time)})"
            for time in times
        )
        yield {"job": name, **dict(zip(map(str, THREAD_COUNTS), fields, strict=True))}


def _measure_gil_shares(names: list[str], data: JobInput) -> Iterator[report.Row]:
    dmlstats.set_num_threads(1)
    for name in names:
        job = JOBS[name]
        with mock.patch("dmlstats.devices.cpu.device.CPU_COUNT", PLANNED_CORES):
            share = measure_gil_share(job.bind_calls(job.prepare(data), {})[CANDIDATE])
        yield {
            "job": name,
            "holds the GIL": f"{share:.1%}",
            "target": f"{MAX_GIL_SHARE:.0%}",
            "result": report.format_verdict(share, MAX_GIL_SHARE),
        }


def run(options: Namespace) -> None:
    names, initial_count = options.job or DEFAULT_JOBS, dmlstats.get_num_threads()
    shape, dtype = (options.shape or [DEFAULT_SHAPE])[0], (options.dtype or ["float32"])[0]
    compile_in_parallel(partial(_compile_job, shape=shape, dtype=dtype), names, COMPILE_TIMEOUT)
    caption = f"{shape} {dtype}. Time by number of threads, and the speedup over one thread."
    gil_caption = f"The share of a call on one thread, with the blocks of {PLANNED_CORES} cores."
    data = draw(shape, dtype)
    try:
        report.print_table("Threads", caption, _measure_jobs(names, data, options.repeats))
        report.print_table("The GIL", gil_caption, _measure_gil_shares(names, data))
    finally:
        dmlstats.set_num_threads(initial_count)
