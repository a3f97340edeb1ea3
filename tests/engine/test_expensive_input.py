"""A fit of several passes evaluates a lazy join once, if the result fits in memory."""

from functools import partial

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import sklearn.linear_model
import sklearn.pipeline
import sklearn.preprocessing
from numpy.testing import assert_allclose

from dmlstats import stats
from dmlstats._engine.executors import partition_cache
from dmlstats.impute import SimpleImputer
from dmlstats.linear_model import Ridge
from dmlstats.pipeline import make_pipeline
from dmlstats.preprocessing import StandardScaler

PARTITION_COUNT, PARTITION_LENGTH = 6, 200
LOOKUP = pd.DataFrame({"key": np.arange(10), "b": np.arange(10.0) ** 2})


def make_partition(index):
    rng = np.random.default_rng(index)
    key, a = rng.integers(10, size=PARTITION_LENGTH), rng.normal(size=PARTITION_LENGTH)
    return pd.DataFrame({"key": key, "a": a, "y": a + key + rng.normal(size=PARTITION_LENGTH)})


JOINED = pd.concat(map(make_partition, range(PARTITION_COUNT))).merge(LOOKUP, on="key")


def read_partition(log_path, index):
    with log_path.open("a") as log:
        log.write(".")
    return make_partition(index)


@pytest.fixture
def source(tmp_path):
    read = partial(read_partition, tmp_path / "log")
    return dd.from_map(read, range(PARTITION_COUNT), meta=make_partition(0)[:0])


@pytest.fixture
def count_evaluations(tmp_path):
    return lambda: len((tmp_path / "log").read_text()) / PARTITION_COUNT


def join_lookup(source, broadcast=False):
    return source.merge(dd.from_pandas(LOOKUP, 2), on="key", broadcast=broadcast)


def check_three_pass_fit(X, y):
    pipeline = make_pipeline(SimpleImputer(), StandardScaler(), Ridge(alpha=50)).fit(X, y)
    scaler, ridge = sklearn.preprocessing.StandardScaler(), sklearn.linear_model.Ridge(alpha=50)
    expected = sklearn.pipeline.make_pipeline(scaler, ridge).fit(JOINED[["a", "b"]], JOINED["y"])
    assert_allclose(pipeline[-1].coef_, expected[-1].coef_, 1e-10)


@pytest.mark.parametrize("is_on_cluster", [False, True])
@pytest.mark.parametrize("broadcast", [False, True])
def test_a_pipeline_evaluates_a_join_once(
    request, source, count_evaluations, is_on_cluster, broadcast
):
    if is_on_cluster:
        request.getfixturevalue("on_cluster")
    joined = join_lookup(source, broadcast)
    check_three_pass_fit(joined[["a", "b"]], joined["y"])
    assert count_evaluations() == 1


def test_a_pipeline_evaluates_a_users_function_once(source, count_evaluations):
    joined = source.map_partitions(lambda frame: frame.merge(LOOKUP, on="key"), meta=JOINED[:0])
    check_three_pass_fit(joined[["a", "b", "y"]], "y")
    assert count_evaluations() == 1


def test_quantiles_evaluate_a_join_once(source, count_evaluations, monkeypatch):
    # With this capacity, the quantiles of streamed rows take several passes.
    monkeypatch.setattr("dmlstats._solvers.statistics.quantiles.SKETCH_CAPACITY", 64)
    assert stats.median(join_lookup(source)["a"]) == JOINED["a"].median()
    assert count_evaluations() == 1


@pytest.mark.parametrize("estimator", [Ridge(), make_pipeline("passthrough", Ridge())])
def test_a_fit_of_one_pass_caches_nothing(source, count_evaluations, monkeypatch, estimator):
    monkeypatch.delattr(partition_cache.PartitionCache, "_fill")
    estimator.fit(join_lookup(source)[["a", "b", "y"]], "y")
    assert count_evaluations() == 1


def test_a_pipeline_streams_input_that_is_only_read(source, count_evaluations, monkeypatch):
    monkeypatch.delattr(partition_cache.PartitionCache, "_fill")
    make_pipeline(StandardScaler(), Ridge()).fit(source, "y")
    assert count_evaluations() == 2


def test_a_join_that_does_not_fit_is_streamed(source, count_evaluations, monkeypatch):
    monkeypatch.setattr(partition_cache, "get_spare_memory", lambda _: 1000)
    with dask.config.set(scheduler="sync"):
        check_three_pass_fit(join_lookup(source, broadcast=True)[["a", "b", "y"]], "y")
    assert 3 < count_evaluations() <= 3 + 2 / PARTITION_COUNT


def test_a_join_is_streamed_if_the_cache_is_disabled(source, count_evaluations):
    with dask.config.set({"dmlstats.cache": False}):
        check_three_pass_fit(join_lookup(source)[["a", "b", "y"]], "y")
    assert count_evaluations() == 3
