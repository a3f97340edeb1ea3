"""The cache of transformed blocks: its budget, its eviction, and coalesced partitions."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import dask.array as da
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from dmlstats._engine.core import resources
from dmlstats._engine.core.algorithm import CacheMarker, Request, run_in_shared_passes
from dmlstats._engine.dataset import Dataset
from dmlstats._engine.executors.block_cache import BlockCache
from dmlstats._engine.inputs import coalesce
from dmlstats._summaries.core.block import Block
from dmlstats._summaries.moments.mean_variance import Moments
from dmlstats.cluster import KMeans
from dmlstats.compose import ColumnTransformer
from dmlstats.devices.columns import Columns
from dmlstats.linear_model import LassoCV, LogisticRegression, Ridge
from dmlstats.model_selection import GridSearchCV, GroupKFold, KFold
from dmlstats.neighbors import KNeighborsRegressor
from dmlstats.pipeline import make_pipeline
from tests.input_formats import make_dask_array, make_dask_frame, make_frame

PASS_COUNT = 4
X = np.random.default_rng(0).normal(size=(6000, 3))
TRANSFORMED_ROWS = Counter()


@pytest.fixture(autouse=True)
def reset_counts():
    TRANSFORMED_ROWS.clear()


def count_rows(name, block):
    TRANSFORMED_ROWS[name] += block.X.n_rows
    return replace(block)


def compute_mean(rows, pass_count=PASS_COUNT):
    rows = rows.cache()
    for _ in range(pass_count):
        moments = yield from rows.reduce(Moments.from_block)
    return moments.mean


def set_budget(monkeypatch, nbytes):
    monkeypatch.setattr(resources, "_MIN_BUDGET_BYTES", 0)
    monkeypatch.setattr(resources, "get_spare_memory", lambda *_: 2 * nbytes)


def run_on_six_partitions(algorithm):
    table = make_dask_array((1000,) * 6, X).persist(scheduler="sync")
    return Dataset.from_arguments(table).run(algorithm)


@pytest.mark.parametrize(("budget", "run_count"), [(2**40, 1), (0, PASS_COUNT)])
def test_transforms_run_once_if_their_blocks_fit(monkeypatch, budget, run_count):
    set_budget(monkeypatch, budget)
    data = Dataset.from_arguments(make_dask_frame((4000, 2000), make_frame(X)))
    mean = data.run(lambda rows: compute_mean(rows.map(partial(count_rows, "a"))))
    assert_allclose(mean, X.mean(axis=0))
    assert TRANSFORMED_ROWS["a"] == run_count * len(X)


def test_cyclic_passes_over_twice_the_budget_hit_half_of_the_blocks(monkeypatch):
    set_budget(monkeypatch, X.nbytes // 2)
    run_on_six_partitions(lambda rows: compute_mean(rows.map(partial(count_rows, "a"))))
    assert TRANSFORMED_ROWS["a"] == len(X) + (PASS_COUNT - 1) * len(X) // 2


def test_blocks_of_a_finished_algorithm_are_evicted(monkeypatch):
    def run_in_sequence(rows):
        for name in "abc":
            yield from compute_mean(rows.map(partial(count_rows, name)))

    set_budget(monkeypatch, X.nbytes)
    run_on_six_partitions(run_in_sequence)
    assert dict.fromkeys("abc", len(X)) == TRANSFORMED_ROWS


def test_alternating_algorithms_stop_evicting_each_other(monkeypatch):
    def alternate(rows):
        for name in "ab" * 10:
            yield from compute_mean(rows.map(partial(count_rows, name)), pass_count=1)

    set_budget(monkeypatch, X.nbytes)
    run_on_six_partitions(alternate)
    assert {"a": 2 * len(X), "b": 10 * len(X)} == TRANSFORMED_ROWS


def is_cached_from_another_thread(nbytes):
    cache, marker = BlockCache(), CacheMarker("")
    block = Block(Columns((np.broadcast_to(0.0, (nbytes // 8, 1)),)))
    cache.start_pass([Request(Moments.from_block, (marker,))])
    with ThreadPoolExecutor(1) as pool:
        pool.submit(cache.get_block, "key", marker, lambda: block).result()
    return cache.get_block("key", marker, lambda: replace(block)) is block


def test_the_workers_memory_limit_applies_in_every_thread(two_workers):
    futures = two_workers.map(is_cached_from_another_thread, [2**28, 2**31])
    assert two_workers.gather(futures) == [True, False]


def take_first_rows(row_count, block):
    return replace(block, X=block.X.slice_rows(0, row_count))


def test_equal_transforms_are_shared_and_others_are_cached_separately():
    def compute_both_means(rows):
        return run_in_shared_passes(
            compute_mean(rows.map(partial(count_rows, "a")).map(partial(take_first_rows, n)))
            for n in (10, 20)
        )

    means = Dataset.from_arguments(pd.DataFrame(X)).run(compute_both_means)
    assert_allclose(means, [X[:10].mean(axis=0), X[:20].mean(axis=0)])
    assert TRANSFORMED_ROWS["a"] == len(X)


def make_small_partitions(array):
    return da.from_array(array, (60, *array.shape[1:])).persist(scheduler="sync")


@pytest.mark.parametrize(("budget", "copy_count"), [(2**40, 1), (0, PASS_COUNT)])
def test_small_partitions_are_coalesced_once_if_they_fit(monkeypatch, budget, copy_count):
    def record_copy(partitions, concat_rows=coalesce.concat_rows, **options):
        copied_counts.append(len(partitions))
        return concat_rows(partitions, **options)

    copied_counts = []
    set_budget(monkeypatch, budget)
    monkeypatch.setattr(coalesce, "concat_rows", record_copy)
    mean = Dataset.from_arguments(make_small_partitions(X)).run(compute_mean)
    assert_allclose(mean, X.mean(axis=0))
    assert copied_counts == [100] * copy_count


def select_varying_columns(table):
    return np.flatnonzero(np.std(table, axis=0) > 0)


SHUFFLED_FOLDS = KFold(3, shuffle=True, random_state=0)
# Each of these uses `Block.partition_index` somewhere.
ESTIMATORS = {
    "sample": LogisticRegression(),
    "initialization": KMeans(3, random_state=0, max_iter=2),
    "empty cluster": KMeans(2, init=[[0, 0, 0], [99, 0, 0]], max_iter=2),
    "neighbors": make_pipeline(KNeighborsRegressor()),
    "selector": make_pipeline(
        ColumnTransformer([("a", "passthrough", select_varying_columns)]), Ridge()
    ),
    "folds": LassoCV(alphas=3, cv=SHUFFLED_FOLDS),
    "search": GridSearchCV(Ridge(), {"alpha": [1, 1e4]}, cv=SHUFFLED_FOLDS),
    "nested folds": GridSearchCV(LassoCV(alphas=3, cv=3), {"tol": [1e-4]}, cv=GroupKFold(2)),
}


@pytest.mark.parametrize("name", ESTIMATORS)
def test_coalescing_does_not_change_a_fit(monkeypatch, name):
    def fit_and_predict():
        options = (
            {"groups": make_small_partitions(np.arange(len(X)) % 4)} if "nested" in name else {}
        )
        model = ESTIMATORS[name].fit(make_small_partitions(X), make_small_partitions(y), **options)
        return getattr(model, "predict_proba", model.predict)(X[:50])

    y = (X[:, 0] + np.sin(np.arange(len(X))) > 0) * 1.0
    actual = fit_and_predict()
    monkeypatch.setattr(coalesce, "_MAX_SMALL_PARTITION_ELEMENTS", 0)
    assert_allclose(actual, fit_and_predict(), 1e-9)


@pytest.mark.parametrize(("column_count", "run_count"), [(2**10, 1), (2**20, 2)])
def test_the_cache_leaves_memory_for_a_wide_solver(monkeypatch, column_count, run_count):
    set_budget(monkeypatch, 2**26)
    cache, marker = BlockCache(), CacheMarker("")
    for _ in range(2):
        cache.start_pass([Request(Moments.from_block, (marker,), column_count)])
        cache.get_block(0, marker, partial(count_rows, "a", Block(Columns((X,)))))
    assert TRANSFORMED_ROWS["a"] == run_count * len(X)
