"""New processes with an empty and a warm kernel cache: small fits, and a first notebook."""

import os
import re
import subprocess
import sys
from argparse import Namespace
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import pandas as pd

from benchmarks import report
from benchmarks.data import Shape, draw
from benchmarks.first_call import MODELS
from benchmarks.timing import measure_best_time, time_call

SCRIPT = """
import os
import numpy as np
from {library}.{module} import {estimator}
X = np.random.default_rng(0).standard_normal((2000, 20))
{estimator}().fit(X, X.sum(axis=1))
import atexit
atexit._run_exitfuncs()
os._exit(0)
"""
ESTIMATORS = {"PCA": "decomposition", "LinearRegression": "linear_model"}
NOTEBOOK_SHAPE, NOTEBOOK_FILES = Shape(3_000_000, 72), 12
MAX_COLD_RATIO, MAX_FIRST_CALL_SECONDS = 2, 10


def run(options: Namespace) -> None:
    caption = "From the start of a process to the end of its first fit, to 2,000×20."
    report.print_table("Start-up", caption, _measure(options.repeats))
    caption = "A model's first two calls on 5,000 rows, after the imports, with an empty cache."
    report.print_table("First calls", caption, _measure_first_calls(options.call))
    shape = (options.shape or [NOTEBOOK_SHAPE])[0]
    caption = (
        f"From the start of a process: two workers, {shape} float32 from Parquet, describe, a "
        "logistic pipeline, AUC, least squares, PCA and k-means."
    )
    report.print_table("A first notebook", caption, _measure_notebook(shape, options.repeats))


def _measure_first_calls(pattern: str) -> Iterator[report.Row]:
    for name in filter(re.compile(pattern).search, MODELS):
        with TemporaryDirectory() as cache:
            output = _run_python(cache, "-m", "benchmarks.first_call", name)
        fit_seconds, apply_seconds = map(float, output.split())
        yield {
            "model": name,
            "fit": report.format_duration(fit_seconds),
            "then predict or transform": report.format_duration(apply_seconds),
            **report.format_target_columns(max(fit_seconds, apply_seconds), MAX_FIRST_CALL_SECONDS),
        }


def write_notebook_input(directory: Path, shape: Shape) -> None:
    for index in range(NOTEBOOK_FILES):
        X, y = draw(Shape(shape.n // NOTEBOOK_FILES, shape.p), "float32", index)
        frame = pd.DataFrame(X).add_prefix("x").assign(target=y, label=(y > y.mean()).astype(int))
        frame.to_parquet(directory / f"{index}.parquet", compression=None, use_dictionary=False)


def _measure_notebook(shape: Shape, repeats: int) -> Iterator[report.Row]:
    with TemporaryDirectory() as directory, TemporaryDirectory() as cache:
        write_notebook_input(Path(directory), shape)
        launch = partial(_run_python, cache, "-m", "benchmarks.first_notebook", directory)
        _, cold = time_call(launch)
        warm = measure_best_time(launch, repeats)
    yield {
        "empty kernel cache": report.format_duration(cold),
        "warm": report.format_duration(warm),
        "empty ÷ warm": report.format_ratio(cold, warm),
        **report.format_target_columns(cold, MAX_COLD_RATIO * warm),
    }


def _measure(repeats: int) -> Iterator[report.Row]:
    for estimator in ESTIMATORS:
        with TemporaryDirectory() as cache:
            launch = partial(_launch, estimator, cache)
            peer = measure_best_time(partial(launch, "sklearn"), repeats)
            _, cold = time_call(partial(launch, "dmlstats"))
            warm = measure_best_time(partial(launch, "dmlstats"), repeats)
        for state, seconds, bound in [("empty", cold, 15), ("warm", warm, 3)]:
            yield {
                "estimator": estimator,
                "kernel cache": state,
                "ours": report.format_duration(seconds),
                "scikit-learn": report.format_duration(peer),
                **report.format_target_columns(seconds, bound),
            }


def _launch(estimator: str, cache: str, library: str) -> None:
    script = SCRIPT.format(library=library, module=ESTIMATORS[estimator], estimator=estimator)
    _run_python(cache, "-c", script)


def _run_python(cache: str, *arguments: str) -> bytes:
    settings = {"NUMBA_CACHE_DIR": cache, "DASK_DMLSTATS__BACKGROUND_COMPILATION": "auto"}
    return subprocess.check_output([sys.executable, *arguments], env=os.environ | settings)
