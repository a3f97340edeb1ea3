"""Boosting and random forests on one GPU. The reference is the CPU's model."""

from argparse import Namespace
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from benchmarks import report, timing
from benchmarks.implementations import import_object
from benchmarks.suites.gpu import initialize_process
from dmlstats.devices import cuda_device

COLUMN_COUNT, ROWS_PER_GIGABYTE, CHECKED_ROW_COUNT = 28, 1_250_000, 200_000
WARM_UP_ROW_COUNT = 5000
# The devices' exponentials differ in the last bit, which rarely changes a quantized gradient.
TOLERANCE = 1e-6
# Each job's parameters, and its target in seconds.
JOBS = {
    "depth 10": ({"max_depth": 10, "max_leaf_nodes": None}, 1.8),
    "31 leaves": ({"max_leaf_nodes": 31}, None),
}
# Each forest's class, its depth, and the divisor of the number of rows.
FORESTS = {
    "classifier, depth 12": ("RandomForestClassifier", 12, 2),
    "regressor, depth 12": ("RandomForestRegressor", 12, 2),
    "classifier, unlimited": ("RandomForestClassifier", None, 10),
    "regressor, unlimited": ("RandomForestRegressor", None, 10),
}


def run(options: Namespace) -> None:
    initialize_process(options.emulate)
    row_count = round(ROWS_PER_GIGABYTE * options.gpu_gigabytes)
    tree_count = 2 if options.emulate else 100
    caption = f"{tree_count} trees, two classes, {row_count:,} × {COLUMN_COUNT} float32."
    report.print_table("Trees on a GPU", caption, _measure(row_count, tree_count, options.repeats))
    tree_count = 1 if options.emulate else 16
    caption = f"{tree_count} trees, {COLUMN_COUNT} float32 features. The CPU fits once."
    rows = _measure_forests(row_count, tree_count, options.repeats)
    report.print_table("Random forests on a GPU", caption, rows)


def _draw_table(row_count: int) -> tuple[Any, Any]:
    """Return features and a numeric target, on the GPU."""
    generator = cuda_device(0).generator(0)
    X = generator.standard_normal((row_count, COLUMN_COUNT), dtype=np.float32)
    signal = X[:, 0] * X[:, 1] + abs(X[:, 2]) + X[:, 3:12].sum(axis=1) / 3
    return X, signal + generator.standard_normal(row_count)


def _measure_forests(row_count: int, tree_count: int, repeats: int) -> Iterator[report.Row]:
    from benchmarks.suites.gpu_measurement import time_call

    for name, (class_name, depth, divisor) in FORESTS.items():
        X, y = _draw_table(row_count // divisor)
        y = (y > 1).astype(np.float32) if "Classifier" in class_name else y
        host_X, host_y = X.get(), y.get()
        model_type = import_object(f"dmlstats.ensemble.{class_name}")
        model = model_type(tree_count, max_depth=depth, random_state=0)
        model.fit(host_X[:WARM_UP_ROW_COUNT], host_y[:WARM_UP_ROW_COUNT])
        model.fit(X[:WARM_UP_ROW_COUNT], y[:WARM_UP_ROW_COUNT])
        cpu_seconds = timing.time_call(partial(model.fit, host_X, host_y))[1]
        expected = model.predict(host_X[:CHECKED_ROW_COUNT])
        fit_seconds = time_call(partial(model.fit, X, y), repeats)[1]
        if not np.array_equal(model.predict(X[:CHECKED_ROW_COUNT]).get(), expected):
            raise SystemExit(f"The predictions of the {name} forest differ from the CPU's.")
        yield {
            "forest": name,
            "rows": f"{len(X):,}",
            "`fit`": report.format_duration(fit_seconds),
            "`fit` on the CPU": report.format_duration(cpu_seconds),
            "speedup": report.format_ratio(cpu_seconds, fit_seconds),
            "`predict`": report.format_duration(time_call(partial(model.predict, X), repeats)[1]),
        }


def _measure(row_count: int, tree_count: int, repeats: int) -> Iterator[report.Row]:
    from benchmarks.suites.gpu_measurement import time_call
    from dmlstats.ensemble import HistGradientBoostingClassifier

    X, y = _draw_table(row_count)
    y = (y > 1).astype(np.float32)
    sample = X[:CHECKED_ROW_COUNT], y[:CHECKED_ROW_COUNT]
    host_sample = [array.get() for array in sample]
    for name, (parameters, target) in JOBS.items():
        model = HistGradientBoostingClassifier(max_iter=5, early_stopping=False, **parameters)
        expected = model.fit(*host_sample).predict_proba(host_sample[0])
        error = abs(model.fit(*sample).predict_proba(sample[0]).get() - expected).max()
        if not error <= TOLERANCE:
            raise SystemExit(f"With {name}, a probability differs from the CPU's by {error:.1e}.")
        fit_seconds = time_call(partial(model.set_params(max_iter=tree_count).fit, X, y), repeats)[
            1
        ]
        predict_seconds = time_call(partial(model.predict_proba, X), repeats)[1]
        yield {
            "trees": name,
            "`fit`": report.format_duration(fit_seconds),
            **(
                report.format_target_columns(fit_seconds, target)
                if target
                else {"target": "", "result": ""}
            ),
            "`predict_proba`": report.format_duration(predict_seconds),
            "difference from the CPU": f"{error:.0e}",
        }
