"""Gradient boosting against XGBoost, LightGBM and scikit-learn. Each fit is timed once."""

from argparse import Namespace
from collections.abc import Iterator
from functools import partial
from itertools import product
from typing import Any

import dask.array as da
import numpy as np
import pandas as pd
from distributed import wait
from numpy.typing import NDArray
from sklearn.metrics import log_loss

from benchmarks import report
from benchmarks.cluster import start_two_workers
from benchmarks.data import Shape
from benchmarks.implementations import import_object
from benchmarks.job import CANDIDATE
from benchmarks.suites.flights import read_flights
from benchmarks.timing import time_call

SHAPES = "2Mx28", "1Mx100", "10000x28"
PEERS = "XGBoost", "LightGBM", "scikit-learn"
TREE_COUNT, LEAF_COUNT, DEPTH, HELD_OUT_ROWS, WARM_UP_ROWS = 100, 31, 10, 50_000, 3000
# A table of up to this many rows only has to be as fast as the fastest peer.
SPEEDUP, MAX_SMALL_ROWS = 2.5, 10_000
MAX_LOSS_RATIO = 1.01
MAX_CLUSTER_RATIO, CLUSTER_SPEEDUP = 1.3, 2.0
XGBOOST_CLASSES = {
    "XGBoost": "xgboost.XGBClassifier",
    "xgboost.dask": "xgboost.dask.DaskXGBClassifier",
}


def run(options: Namespace) -> None:
    caption = f"About {TREE_COUNT} trees, binning included. The loss is on held-out rows."
    report.print_table("Gradient boosting", caption, _measure(options.shape))
    caption = "Two one-thread workers that hold the rows, against two threads in this process."
    report.print_table("Gradient boosting on workers", caption, _measure_workers(options.shape))


def create_model(library: str, depth: int | None, iteration_count: int) -> Any:
    """Return a classifier with trees of `depth`, or else of `LEAF_COUNT` leaves."""
    shared = {"n_estimators": iteration_count, "learning_rate": 0.1, "reg_lambda": 1.0}
    if library in XGBOOST_CLASSES:
        growth = {} if depth else {"max_leaves": LEAF_COUNT, "grow_policy": "lossguide"}
        model_type = import_object(XGBOOST_CLASSES[library])
        return model_type(max_depth=depth or 0, enable_categorical=True, **growth, **shared)
    if library == "LightGBM":
        model_type, leaves = (
            import_object("lightgbm.LGBMClassifier"),
            2**depth if depth else LEAF_COUNT,
        )
        return model_type(num_leaves=leaves, max_depth=depth or -1, verbose=-1, **shared)
    package = CANDIDATE if library == CANDIDATE else "sklearn"
    return import_object(f"{package}.ensemble.HistGradientBoostingClassifier")(
        max_iter=iteration_count, max_depth=depth, max_leaf_nodes=None if depth else LEAF_COUNT,
        l2_regularization=1.0, early_stopping=False,
    )  # fmt: skip


def _iterate_tables(shapes: list[Shape] | None) -> Iterator[tuple[str, Any, NDArray]]:
    """Yield each table's name, its features, and a signal whose quantiles are the classes."""
    rng = np.random.default_rng(0)
    for shape in shapes or map(Shape.parse, SHAPES):
        X = rng.standard_normal((shape.n + HELD_OUT_ROWS, shape.p), np.float32)
        signal = X[:, 0] * X[:, 1] + np.sin(2 * X[:, 2]) + X[:, 3:12].sum(axis=1) / 3
        yield str(shape), X, signal + rng.logistic(size=len(X))
    if not shapes:
        flights = read_flights().sample(frac=1, random_state=0)
        numbers = ["month", "day", "sched_dep_time", "sched_arr_time", "distance", "dep_delay"]
        labels = flights[["carrier", "origin", "dest"]].astype("category")
        yield "flights", pd.concat([flights[numbers], labels], axis=1), flights["arr_delay"]


def _measure(shapes: list[Shape] | None) -> Iterator[report.Row]:
    for name, X, signal in _iterate_tables(shapes):
        row_count = len(X) - HELD_OUT_ROWS
        for depth, class_count in product((None, DEPTH), (2, 7)):
            y = np.digitize(signal, np.quantile(signal, np.arange(1, class_count) / class_count))
            iteration_count = TREE_COUNT // (class_count if class_count > 2 else 1)
            seconds, losses = {}, {}
            for library in CANDIDATE, *PEERS:
                create_model(library, depth, 1).fit(X[:WARM_UP_ROWS], y[:WARM_UP_ROWS])
                fit = create_model(library, depth, iteration_count).fit
                model, seconds[library] = time_call(partial(fit, X[:row_count], y[:row_count]))
                losses[library] = log_loss(y[row_count:], model.predict_proba(X[row_count:]))
            best_seconds, best_loss = (min(map(d.get, PEERS)) for d in (seconds, losses))
            bound = best_seconds / (SPEEDUP if row_count > MAX_SMALL_ROWS else 1)
            yield {
                "table": name,
                "trees": f"depth {depth}" if depth else f"{LEAF_COUNT} leaves",
                "classes": class_count,
                **{library: report.format_duration(value) for library, value in seconds.items()},
                "speedup": report.format_ratio(best_seconds, seconds[CANDIDATE]),
                **report.format_target_columns(seconds[CANDIDATE], bound),
                "loss ÷ best peer's": f"{losses[CANDIDATE] / best_loss:.4f}",
                "accuracy": report.format_verdict(losses[CANDIDATE], MAX_LOSS_RATIO * best_loss),
            }


def _measure_workers(shapes: list[Shape] | None) -> Iterator[report.Row]:
    name, X, signal = next(_iterate_tables(shapes))
    X, y = X[:-HELD_OUT_ROWS], (signal[:-HELD_OUT_ROWS] > 0).astype(np.int64)
    with start_two_workers() as client:
        chunk_rows = -(-len(X) // 4)
        tables = client.persist([da.from_array(X, (chunk_rows, -1)), da.from_array(y, chunk_rows)])
        wait(tables)
        client.rebalance()
        for depth in None, DEPTH:
            runs = {
                "in process": (CANDIDATE, (X, y)),
                "on workers": (CANDIDATE, tables),
                "xgboost.dask": ("xgboost.dask", tables),
            }
            seconds = {}
            for column, (library, arguments) in runs.items():
                create_model(library, depth, 1).fit(*arguments)
                fit = create_model(library, depth, TREE_COUNT).fit
                seconds[column] = time_call(partial(fit, *arguments))[1]
            local_seconds, cluster_seconds, peer_seconds = seconds.values()
            bound = min(MAX_CLUSTER_RATIO * local_seconds, peer_seconds / CLUSTER_SPEEDUP)
            yield {
                "table": name,
                "trees": f"depth {depth}" if depth else f"{LEAF_COUNT} leaves",
                **{column: report.format_duration(value) for column, value in seconds.items()},
                "÷ in process": report.format_ratio(cluster_seconds, local_seconds),
                "speedup": report.format_ratio(peer_seconds, cluster_seconds),
                **report.format_target_columns(cluster_seconds, bound),
            }
