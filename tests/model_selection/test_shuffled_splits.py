"""After a shuffled split, the order of a sorted table no longer affects folds or later splits."""

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse, stats
from sklearn import model_selection

from dmlstats._engine.graph.row_order import has_shuffle_mark
from dmlstats.linear_model import LassoCV, LinearRegression, LogisticRegression
from dmlstats.model_selection import GroupKFold, KFold, cross_val_score, train_test_split
from dmlstats.pipeline import make_pipeline
from dmlstats.preprocessing import StandardScaler

# The noise has a variance of 1, and the target one of 5.
EXPECTED_R2 = 0.8


@pytest.fixture(autouse=True)
def synchronous_scheduler():
    with dask.config.set(scheduler="sync"):
        yield


def make_sorted_frame(seed=0, row_count=1500):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame({"a": rng.normal(size=row_count), "key": np.arange(row_count) % 3})
    frame["y"] = 2 * frame["a"] + rng.normal(size=row_count)
    return frame.sort_values("y", ignore_index=True)


def split_lazy_frame(**options):
    return train_test_split(dd.from_pandas(make_sorted_frame(), 3), **options)[0]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("is_stratified", [False, True])
def test_subsets_in_memory_are_permuted_identically(seed, is_stratified):
    rows = np.arange(4000)
    arrays = rows, pd.Series(rows), sparse.csr_array(rows[:, None]), rows.tolist()
    strata = rows // 1000 if is_stratified else None
    subsets = train_test_split(*arrays, random_state=seed, stratify=strata)
    for index, subset in enumerate(subsets[:2]):
        series, matrix, listed = subsets[2 + index :: 2]
        for actual in series, series.index, matrix.toarray()[:, 0], listed:
            assert_array_equal(actual, subset)
        assert stats.spearmanr(subset, np.arange(len(subset))).pvalue > 1e-3
        assert stats.spearmanr(subset[1:], subset[:-1]).pvalue > 1e-3


DERIVATIONS = {
    "lazy": lambda train: train,
    "persisted": lambda train: train.persist(),
    "filtered and persisted": lambda train: train[train["key"] > 0].dropna().persist(),
    "merged": lambda train: train.merge(pd.DataFrame({"key": range(3)}), on="key"),
    "transformed and persisted": lambda train: StandardScaler().fit_transform(train).persist(),
    "split again": lambda train: train_test_split(train, shuffle=False)[0].persist(),
    "fold": lambda train: next(KFold(4).split_data(train))[0].persist(),
}


@pytest.mark.parametrize("derivation", DERIVATIONS)
def test_a_lazy_training_set_cross_validates(derivation):
    train = DERIVATIONS[derivation](split_lazy_frame(random_state=0))
    assert_allclose(cross_val_score(LinearRegression(), train, "y").mean(), EXPECTED_R2, atol=0.03)


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("cv", [None, 4, KFold(3), model_selection.KFold(3)], ids=repr)
@pytest.mark.parametrize("is_lazy", [False, True])
def test_unshuffled_folds_of_arrays_are_random(seed, cv, is_lazy):
    frame = make_sorted_frame(seed)
    arrays = frame[["a"]].to_numpy(), frame["y"].to_numpy()
    arrays = [da.from_array(array, 400) for array in arrays] if is_lazy else arrays
    X, _, y, _ = train_test_split(*arrays, random_state=seed)
    assert_allclose(cross_val_score(LinearRegression(), X, y, cv=cv).mean(), EXPECTED_R2, atol=0.03)


@pytest.mark.parametrize("is_nested", [False, True])
def test_a_model_that_chooses_its_penalty_draws_random_folds(is_nested):
    model = LassoCV(alphas=[1e-3], cv=3)
    (make_pipeline(model) if is_nested else model).fit(split_lazy_frame(random_state=0), "y")
    assert_allclose(model.mse_path_, 1, atol=0.2)


def test_stratified_folds_and_row_numbers_are_random():
    train = split_lazy_frame(random_state=0)
    labeled = train[["a"]].assign(label=train["y"] > 0)
    assert np.ptp(cross_val_score(LogisticRegression(), labeled, "label", cv=3)) < 0.07
    _, test_rows = next(KFold(3).split(train))
    assert test_rows.max().compute() > 1000


def test_group_folds_ignore_the_mark():
    train = split_lazy_frame(random_state=0)
    actual, expected = (
        cross_val_score(LinearRegression(), table, "y", cv=GroupKFold(3), groups="key")
        for table in (train, train.compute())
    )
    assert_allclose(actual, expected)


def test_the_mark_follows_the_rows_of_a_frame():
    train, table = split_lazy_frame(random_state=0), dd.from_pandas(make_sorted_frame(), 3)
    assert has_shuffle_mark(train[["a"]].values)
    assert has_shuffle_mark(train.persist().to_dask_array(lengths=True))
    assert not train.compute().attrs
    unmarked = [
        table,
        table - train.mean(),
        train.sort_values("y").dropna(),
        train.set_index("y"),
        split_lazy_frame(shuffle=False),
        train_test_split(train.sort_values("y"), shuffle=False)[0],
        next(KFold(2, shuffle=True).split_data(table))[0],
    ]
    assert list(map(has_shuffle_mark, unmarked)) == [False] * len(unmarked)


def test_the_mark_follows_the_rows_of_an_array():
    table = da.from_array(make_sorted_frame().to_numpy(), (500, 3))
    train = train_test_split(table, random_state=0)[0]
    marked = [
        train.persist(),
        np.ones(3) * train,
        train[:, :2].rechunk(100),
        StandardScaler().fit_transform(train).persist(),
    ]
    assert list(map(has_shuffle_mark, marked)) == [True] * len(marked)
    assert not has_shuffle_mark(table - train.mean(axis=0))
    assert not has_shuffle_mark(StandardScaler().fit(train).transform(table))
