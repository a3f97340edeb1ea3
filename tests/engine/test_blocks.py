"""Results do not depend on how a table is split into blocks, or its partitions are coalesced."""

from dataclasses import replace

import dask.array as da
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn import linear_model as reference

from dmlstats._engine.dataset import Dataset
from dmlstats.cluster import KMeans
from dmlstats.devices import cpu_device
from dmlstats.devices.device import BlockPlan
from dmlstats.linear_model import LinearRegression, LogisticRegression, Ridge
from dmlstats.model_selection import GridSearchCV

LENGTHS = (7, 0, 13) * 30


@pytest.fixture
def table(rng):
    X = rng.normal(size=(sum(LENGTHS), 3))
    return X, X @ [1, 2, 3] + rng.normal(size=len(X))


def persist_array(values):
    return da.from_array(values, (LENGTHS, *values.shape[1:])).persist()


def test_a_seed_gives_the_same_centers_on_any_number_of_cores(rng, monkeypatch):
    X, centers = rng.normal(size=(30_000, 2)), []
    for core_count in 2, 8:
        plan = BlockPlan(core_count, 2**10, 2**24, 1)
        monkeypatch.setattr(type(cpu_device()), "plan_blocks", lambda *_, plan=plan, **__: plan)
        centers.append(KMeans(5, max_iter=1, random_state=0).fit(X).cluster_centers_)
    assert_allclose(*centers, rtol=1e-9)


def test_blocks_of_raw_columns_are_short_however_few_the_columns():
    def get_block_lengths(raw):
        data = Dataset.from_arguments(pd.DataFrame({"id": np.zeros(2**20, np.int8)}), raw=raw)
        tasks = replace(data.reader, n_partitions=100).split_into_blocks(data.tables, 0)
        return [task.rows.stop - task.rows.start for task in tasks]

    assert get_block_lengths(raw=True) == [2**18] * 4
    assert get_block_lengths(raw=False) == [2**20]


def test_large_tables_get_no_more_blocks_than_their_size_needs(monkeypatch):
    plan = BlockPlan(2, 2**19, 2**24, 1)
    monkeypatch.setattr(type(cpu_device()), "plan_blocks", lambda *_, **__: plan)
    data = Dataset.from_arguments(np.broadcast_to(0.0, (4_000_000, 64)))
    assert len(data.reader.split_into_blocks(data.tables, None)) == 16


def test_models_on_many_small_partitions_match_the_references(table, on_cluster):
    X, y = table
    persisted_X, labels = persist_array(X), y > 0
    model = LinearRegression().fit(persisted_X, persist_array(y))
    assert_allclose(model.coef_, reference.LinearRegression().fit(X, y).coef_, rtol=1e-9)
    expected_model = reference.LogisticRegression(solver="newton-cholesky", tol=1e-12).fit(
        X, labels
    )
    assert_allclose(
        LogisticRegression().fit(persisted_X, persist_array(labels)).coef_,
        expected_model.coef_,
        1e-4,
    )
    search = GridSearchCV(Ridge(), {"alpha": [1, 100]})
    scores = search.fit(X, y).cv_results_["mean_test_score"]
    assert_allclose(
        search.fit(persisted_X, persist_array(y)).cv_results_["mean_test_score"], scores, 1e-9
    )


def test_a_search_on_coalesced_partitions_has_no_failed_candidate(table):
    X, y = table

    def compute_scores(*arguments):
        search = GridSearchCV(LogisticRegression(), {"C": [0.01, 1]}, scoring="neg_log_loss")
        return search.fit(*arguments).cv_results_["mean_test_score"]

    assert_allclose(
        compute_scores(persist_array(X), persist_array(y > 0)),
        compute_scores(X, y > 0),
        1e-3,
        equal_nan=False,
    )


def test_small_partitions_are_paired_by_position(table):
    X, y = table
    persisted_y = da.from_array(y, (LENGTHS[::-1],)).persist()
    expected = reference.LinearRegression().fit(X, y).coef_
    assert_allclose(
        LinearRegression().fit(persist_array(X), persisted_y).coef_, expected, rtol=1e-9
    )


def test_a_small_partition_with_too_few_columns_is_named(table):
    def drop_column(partition, block_id):
        return partition[:, 1:] if block_id[0] == 5 else partition

    X, y = map(persist_array, table)
    with pytest.raises(ValueError, match=r"should have 3 columns, but has 2 \(partition 5\)"):
        LinearRegression().fit(X.map_blocks(drop_column, meta=table[0][:0]).persist(), y)
