"""Polars, Arrow and DuckDB queries of Parquet files, against the time of only reading them."""

from argparse import Namespace
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pandas as pd
import psutil

from benchmarks import report
from benchmarks.cluster import measure_peak_memory
from benchmarks.data import Shape
from benchmarks.processes import start_pool
from benchmarks.timing import time_one_round
from dmlstats import stats
from dmlstats.linear_model import LinearRegression, LogisticRegression
from dmlstats.model_selection import train_test_split

FILE_COUNT, ROW_GROUP_SIZE = 8, 2**17
CAPTION = (
    "Features and a target in Parquet files. The target is 1.3× the time in which the library "
    "yields all the batches, for each read that the job needs. Memory is the peak growth of a new "
    "process, for a quarter of the files and for all."
)
OPENERS: dict[str, Callable[[list[str]], Any]] = {
    "Polars": lambda paths: import_module("polars").scan_parquet(paths),
    "Arrow": lambda paths: import_module("pyarrow.dataset").dataset(paths),
    "DuckDB": lambda paths: import_module("duckdb").read_parquet(paths),
}


def read_query(query: Any) -> None:
    names = "collect_batches", "to_batches", "to_arrow_reader"
    deque(next(getattr(query, name) for name in names if hasattr(query, name))(), maxlen=0)


def predict(query: Any, first_rows: pd.DataFrame) -> None:
    read_query(LinearRegression().fit(first_rows, "y").predict(query))


def split(query: Any, _: pd.DataFrame) -> None:
    for subset in train_test_split(query, random_state=0):
        read_query(subset)


# Each job takes a query and its first rows. The number is that of its reads.
QUERY_JOBS: dict[str, tuple[Callable[[Any, pd.DataFrame], Any], int]] = {
    "mean": (lambda query, _: stats.mean(query), 1),
    "linear-fit": (lambda query, _: LinearRegression().fit(query, "y"), 1),
    "linear-predict": (predict, 1),
    "median": (lambda query, _: stats.median(query), 2),
    "logistic-fit": (lambda query, _: LogisticRegression().fit(query, "y"), 1),
    "split": (split, 2),
}


def run(options: Namespace) -> None:
    shapes = options.shape or [Shape.parse("8Mx16")]
    rows = (row for shape in shapes for row in _measure(shape, options))
    report.print_table("Queries", CAPTION, rows)


def write_files(directory: str, shape: Shape) -> list[str]:
    rng, paths = np.random.default_rng(0), []
    for index in range(FILE_COUNT):
        X = rng.normal(size=(shape.n // FILE_COUNT, shape.p))
        frame = pd.DataFrame(X).add_prefix("x").assign(y=1.0 * (X[:, 0] > rng.normal(size=len(X))))
        paths.append(str(Path(directory, f"{index}.parquet")))
        frame.to_parquet(paths[-1], row_group_size=ROW_GROUP_SIZE, use_dictionary=False)
    return paths


def bind_job(name: str, library: str, paths: list[str]) -> Callable[[], Any]:
    first_rows = import_module("pyarrow.dataset").dataset(paths[0]).head(1000).to_pandas()
    job = QUERY_JOBS[name][0]
    job(import_module("polars").from_pandas(first_rows).lazy(), first_rows)  # Loads the kernels.
    return lambda: job(OPENERS[library](paths), first_rows)


def measure_memory_growth(name: str, library: str, paths: list[str]) -> int:
    call, process = bind_job(name, library, paths), psutil.Process()
    start_bytes = process.memory_info().rss
    return measure_peak_memory([process], call, 0.005) - start_bytes


def _measure(shape: Shape, options: Namespace) -> Iterator[report.Row]:
    with TemporaryDirectory() as directory:
        paths = write_files(directory, shape)
        for library, open_query in OPENERS.items():
            for name in (name for name in options.job or QUERY_JOBS if name in QUERY_JOBS):
                calls = bind_job(name, library, paths), partial(read_query, open_query(paths))
                rounds = [list(map(time_one_round, calls)) for _ in range(options.repeats)]
                seconds, read_seconds = np.min(rounds, axis=0)
                peaks = []
                for subset in paths[: FILE_COUNT // 4], paths:
                    with start_pool(1) as pool:
                        peaks.append(pool.apply(measure_memory_growth, (name, library, subset)))
                yield {
                    "job": name,
                    "input": f"{shape} {library}",
                    "dmlstats": report.format_duration(seconds),
                    "read": report.format_duration(read_seconds),
                    "ours ÷ read": report.format_ratio(seconds, read_seconds),
                    **report.format_target_columns(
                        seconds, 1.3 * QUERY_JOBS[name][1] * read_seconds
                    ),
                    "memory": ", ".join(f"{peak / 1e6:.0f} MB" for peak in peaks),
                }
