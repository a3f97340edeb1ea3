"""`ShuffleSplit`, `StratifiedShuffleSplit`, `TimeSeriesSplit`, and arrays of any dimension."""

from unittest import mock

import dask
import dask.array as da
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import linear_model, model_selection

from dmlstats.linear_model import LinearRegression, Ridge, RidgeCV
from dmlstats.model_selection import (
    ShuffleSplit,
    StratifiedShuffleSplit,
    TimeSeriesSplit,
    _split,
    cross_val_score,
    train_test_split,
)
from tests.input_formats import make_dask_frame, make_frame

RNG = np.random.default_rng(0)
X = RNG.normal(size=(60, 3))
Y = (X @ [1, 2, 0] + RNG.normal(size=60) > 1).astype(int)
FRAME = make_dask_frame((7, 0, 33, 20), make_frame(X).assign(y=Y))
SPLITTERS = [
    ShuffleSplit(3, test_size=0.25, train_size=30, random_state=0),
    StratifiedShuffleSplit(3, test_size=20, random_state=0),
    TimeSeriesSplit(3, max_train_size=20, gap=2),
]


@pytest.mark.parametrize("splitter", SPLITTERS, ids=lambda splitter: type(splitter).__name__)
def test_fits_on_dask_use_the_rows_that_split_yields_in_memory(splitter):
    splits = list(splitter.split(X, Y))
    expected = model_selection.cross_val_score(linear_model.Ridge(), X, Y, cv=splits)
    assert len(set(expected)) == 3
    assert_allclose(cross_val_score(Ridge(), FRAME, "y", cv=splitter), expected)
    expected = linear_model.RidgeCV([1, 30], cv=splits).fit(X, Y)
    actual = RidgeCV([1, 30], cv=splitter).fit(FRAME, "y")
    assert_allclose([actual.best_score_, *actual.coef_], [expected.best_score_, *expected.coef_])
    lazy_splits = dask.compute(*splitter.split(FRAME, "y"))
    for lazy, eager in zip(lazy_splits, splits, strict=True):
        assert_array_equal(np.concatenate(lazy), np.concatenate(list(map(np.sort, eager))))


@pytest.mark.parametrize("splitter", SPLITTERS, ids=lambda splitter: type(splitter).__name__)
def test_threads_yield_the_same_splits_in_the_same_order(splitter, monkeypatch, two_threads):
    expected = [list(map(list, sets)) for sets in splitter.split(X, Y)]
    monkeypatch.setattr(_split, "_MIN_THREADED_ROWS", 0)
    with mock.patch.object(_split, "run_in_order", wraps=_split.run_in_order) as run_in_order:
        assert [list(map(list, sets)) for sets in splitter.split(X, Y)] == expected
        monkeypatch.setattr(_split, "_MAX_CONCURRENT_ROWS", len(X))
        next(splitter.split(X, Y))
    run_in_order.assert_called_once_with(mock.ANY, 2)


def test_stratified_shuffle_splits_have_disjoint_sets_with_the_class_proportions():
    y = np.repeat([0, 1, 2], [30, 20, 10])
    for train, test in StratifiedShuffleSplit(4, random_state=1).split(X, y):
        assert np.bincount(y[test]).tolist() == [3, 2, 1]
        assert sorted([*train, *test]) == list(range(60))


@pytest.mark.parametrize("options", [{}, {"gap": 3, "test_size": 7}, {"max_train_size": 12}])
def test_time_series_splits_are_scikit_learns(options):
    expected = model_selection.TimeSeriesSplit(4, **options).split(X)
    for actual_sets, expected_sets in zip(
        TimeSeriesSplit(4, **options).split(X), expected, strict=True
    ):
        assert list(map(list, actual_sets)) == list(map(list, expected_sets))
    with pytest.raises(ValueError, match="leave the first training set none of the 60"):
        next(TimeSeriesSplit(4, test_size=10, gap=20).split(X))


def test_scikit_learns_shuffle_split_works_on_a_cluster(on_cluster):
    frame = make_dask_frame((5, 7), make_frame(X[:12]).assign(y=2 * X[:12, 0])).persist()
    splitter = model_selection.ShuffleSplit(3, test_size=4, random_state=0)
    assert_allclose(cross_val_score(LinearRegression(), frame, "y", cv=splitter), [1, 1, 1])


def test_arrays_of_any_dimension_are_split_by_their_first_axis():
    images, rows = np.arange(20 * 24).reshape(20, 2, 3, 4), np.arange(20)
    lazy = da.from_array(images, (7, 1, 2, 4))
    for arrays in (images, rows), (lazy, rows), (images, da.from_array(rows, 6)):
        results = train_test_split(*arrays, stratify=rows % 2, random_state=0)
        assert results[0].shape == (15, 2, 3, 4)
        train, test, train_rows, test_rows = dask.compute(*results)
        assert_array_equal(train, images[train_rows])
        assert_array_equal(test, images[test_rows])
