import tracemalloc

import dask
import numpy as np
import pytest

from dmlstats import stats
from dmlstats.datasets import make_regression
from dmlstats.decomposition import PCA
from dmlstats.linear_model import LinearRegression
from tests.input_formats import make_frame


def measure_peak_bytes(function):
    tracemalloc.start()
    try:
        function()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    "convert",
    [
        np.asarray,
        np.asfortranarray,
        lambda X: (X * 100).astype(np.int32),
        lambda X: make_frame(X).assign(c3=lambda frame: frame["c3"] > 0),
        lambda X: make_frame(X).astype("Float32"),
    ],
)
def test_in_memory_input_is_not_copied(convert, rng, two_threads):
    X, y = convert(rng.random((500_000, 24), np.float32)), rng.random(500_000)

    def fit_and_predict(X, y):
        return stats.var(X), PCA(2).fit(X), LinearRegression().fit(X, y).predict(X)

    fit_and_predict(X[:20_000], y[:20_000])  # Compiling allocates too.
    assert measure_peak_bytes(lambda: fit_and_predict(X, y)) < 500_000 * 24 * 4 / 2


def test_streamed_memory_does_not_grow_with_the_rows():
    def measure_fit_bytes(row_count):
        X, y = make_regression(row_count, 20, chunks=20_000, random_state=0)
        return measure_peak_bytes(lambda: LinearRegression().fit(X, y))

    with dask.config.set(scheduler="synchronous"):
        measure_fit_bytes(20_000)
        assert measure_fit_bytes(1_000_000) < 1.3 * measure_fit_bytes(100_000)
