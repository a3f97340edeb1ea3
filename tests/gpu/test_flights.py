"""The flights that left New York in 2013, on GPU workers. The emulator takes a sample of them."""

import runpy
from functools import partial
from itertools import cycle
from pathlib import Path
from types import SimpleNamespace

import dask
import dask.array as da
import dask.dataframe as dd
import joblib
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import cluster, decomposition, linear_model

import dmlstats
from dmlstats.cluster import KMeans
from dmlstats.decomposition import PCA
from dmlstats.ensemble import HistGradientBoostingRegressor, RandomForestRegressor
from dmlstats.linear_model import LinearRegression, LogisticRegression
from dmlstats.model_selection import train_test_split
from tests.dask_clusters import get_running_workers, use_client
from tests.error_metrics import compute_relative_error, fit_reference_least_squares
from tests.gpu.recording import record_workers
from tests.gpus import has_real_gpu
from tests.input_formats import compute_to_host, to_gpu

EMULATED_ROW_COUNT = 1200
LATE_MINUTES = 15

demo = SimpleNamespace(
    **runpy.run_path(str(Path(__file__).parents[2] / "docs/examples/flights_demo.py"))
)


@pytest.fixture(scope="module")
def flights():
    table = demo.read_flights()
    if has_real_gpu():
        return table
    # A sample of all routes would have categories with one row, and so aliased coefficients.
    table = table[table["dest"].isin(["ATL", "BOS", "LAX", "ORD"])]
    return table[:: len(table) // EMULATED_ROW_COUNT]


def test_the_demo_runs_on_a_cuda_cluster(cuda_client, flights, tmp_path):
    lazy = demo.write_parquet(flights, tmp_path / "flights", 12 if has_real_gpu() else 2)
    with use_client(cuda_client), record_workers(cuda_client) as counts:
        coefficients, distances = demo.analyze_flights(lazy, flights, tmp_path)
    assert max(distances) < 1e-9
    assert sum(count["cuda rows"] for count in counts) > len(flights)
    assert sum(count["cpu rows"] for count in counts) == 0

    completed_flights = flights.dropna(subset=demo.TARGET)
    train, _ = train_test_split(completed_flights, test_size=0.2, random_state=0)
    on_cpu = demo.build_pipeline(dmlstats, LinearRegression(), drop="first")
    expected = on_cpu.fit(train, y=demo.TARGET).summary()
    assert_array_equal(coefficients.index, expected.index)
    for column in ("coef", "std_err"):
        assert_allclose(coefficients[column], expected[column], rtol=1e-6, atol=1e-7)
    assert np.isfinite(joblib.load(tmp_path / "model.joblib").predict(flights[:1])).all()


@pytest.fixture(scope="module")
def arrays(flights):
    """The numeric columns in their own units, and the delay at arrival."""
    completed_flights = flights.dropna(subset=demo.TARGET)
    return completed_flights[demo.NUMBERS].to_numpy(float), completed_flights[demo.TARGET].to_numpy(
        float
    )


def distribute_rows(client, array, container):
    """Return a persisted collection of four partitions, on alternating workers."""
    chunks = np.array_split(array, 4)
    convert = to_gpu if container == "CuPy" else pd.DataFrame if array.ndim == 2 else pd.Series
    parts = [
        client.submit(convert, chunk, workers=[worker], pure=False)
        for chunk, worker in zip(chunks, cycle(get_running_workers(client)))
    ]
    meta = convert(array[:0])
    if container == "pandas":
        return dd.from_delayed(parts, meta=meta, verify_meta=False).persist()
    shapes = (chunk.shape for chunk in chunks)
    return da.concatenate([*map(partial(da.from_delayed, meta=meta), parts, shapes)]).persist()


@pytest.fixture(params=["CuPy", "pandas"])
def fit_on_two_ranks(request, two_on_one_gpu):
    """A function that fits on partitions of both workers, and asserts that GPUs and NCCL did it."""
    client = two_on_one_gpu

    def fit(estimator, *arrays):
        with use_client(client), dask.config.set({"dmlstats.device": "cuda"}):
            tables = [distribute_rows(client, array, request.param) for array in arrays]
            with record_workers(client) as counts:
                estimator.fit(*tables)
            output = getattr(estimator, "predict", None) or estimator.transform
            result = compute_to_host(output(tables[0]))
        assert len(counts) == 2
        for count in counts:
            assert count["cuda rows"] >= len(arrays[0]) // 2 - 2
            assert count["cpu rows"] == 0
            assert count["NCCL allreduces"] > 0
        return estimator, np.asarray(result)

    return fit


def test_pca_on_two_nccl_ranks(fit_on_two_ranks, arrays):
    X, _ = arrays
    model, scores = fit_on_two_ranks(PCA(3), X)
    for expected in (PCA(3).fit(X), decomposition.PCA(3, svd_solver="full").fit(X)):
        assert compute_relative_error(model.components_, expected.components_) < 1e-9
        assert (
            compute_relative_error(model.explained_variance_, expected.explained_variance_) < 1e-9
        )
        assert compute_relative_error(scores, expected.transform(X)) < 1e-9


def test_least_squares_on_two_nccl_ranks(fit_on_two_ranks, arrays):
    X, y = arrays
    model, predicted = fit_on_two_ranks(LinearRegression(), X, y)
    on_cpu = LinearRegression().fit(X, y)
    for coef, intercept in ((on_cpu.coef_, on_cpu.intercept_), fit_reference_least_squares(X, y)):
        assert compute_relative_error(model.coef_, coef) < 1e-9
        assert compute_relative_error(predicted, X @ coef + intercept) < 1e-9


def test_boosting_on_two_nccl_ranks_gives_the_cpus_model(fit_on_two_ranks, arrays):
    X, y = arrays
    model = HistGradientBoostingRegressor(max_iter=3, max_leaf_nodes=8, random_state=0)
    expected = model.fit(X, y).predict(X)
    assert_array_equal(fit_on_two_ranks(model, X, y)[1], expected)


@pytest.mark.parametrize("row_bytes", [None, 60], ids=["gathered", "distributed"])
def test_a_forest_on_two_nccl_ranks_gives_the_cpus_model(fit_on_two_ranks, arrays, row_bytes):
    X, y = arrays
    model = RandomForestRegressor(2, max_depth=5, max_features=2, random_state=0)
    expected = model.fit(X, y).predict(X)
    model._memory_budget = row_bytes and row_bytes * len(X)
    assert_array_equal(fit_on_two_ranks(model, X, y)[1], expected)


def test_logistic_regression_on_two_nccl_ranks(fit_on_two_ranks, arrays):
    X, is_late = arrays[0], (arrays[1] > LATE_MINUTES).astype(np.int64)
    model, predicted = fit_on_two_ranks(LogisticRegression(tol=1e-10), X, is_late)
    reference = linear_model.LogisticRegression(solver="newton-cholesky", tol=1e-12)
    for expected in (LogisticRegression(tol=1e-10).fit(X, is_late), reference.fit(X, is_late)):
        assert compute_relative_error(model.coef_, expected.coef_) < 1e-7
        assert_array_equal(predicted, expected.predict(X))


def test_kmeans_on_two_nccl_ranks(fit_on_two_ranks, arrays):
    X, _ = arrays
    # The columns are integers. Fractional centers keep rows from being equidistant from two.
    centers = X[:: len(X) // 6][:6] + np.random.default_rng(0).random((6, X.shape[1]))
    parameters = {"n_clusters": 6, "init": centers, "max_iter": 5, "tol": 0}
    model, labels = fit_on_two_ranks(KMeans(**parameters), X)
    for expected in (KMeans(**parameters).fit(X), cluster.KMeans(**parameters).fit(X)):
        assert compute_relative_error(model.cluster_centers_, expected.cluster_centers_) < 1e-9
        assert compute_relative_error(model.inertia_, expected.inertia_) < 1e-9
        assert_array_equal(labels, expected.predict(X))
