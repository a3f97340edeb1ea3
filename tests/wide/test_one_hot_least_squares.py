"""The direct solver for wide designs with few nonzeros in each row."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse

from dmlstats._solvers.linear import direct_least_squares, one_hot_factor
from dmlstats.linear_model import LinearRegression, Ridge
from tests.input_formats import make_dask_array, make_frame

LAYOUTS = {
    "sparse": sparse.csr_array,
    "dense frame": lambda X: make_frame(X).astype({"c2": bool, "c3": np.uint8}),
    "lazy": lambda X: make_dask_array((200, 0, 400), X),
}


@pytest.fixture(autouse=True)
def low_feature_threshold(monkeypatch):
    monkeypatch.setattr(one_hot_factor, "_MIN_FEATURES", 20)


@pytest.fixture
def problem(rng):
    """Return a large offset, a factor with an unused level, and two more, one of them nested."""
    levels, other = rng.integers(1, [[60], [5]], (2, 600))
    dummies = np.eye(60)[levels], np.eye(6)[levels // 10], np.eye(4)[other - 1]
    X = np.column_stack([1e3 + rng.normal(size=600), *dummies, rng.normal(size=600)])
    return X, X @ rng.normal(size=(X.shape[1], 2)) + rng.normal(size=(600, 2))


def fit_without_one_hot_solver(model, *arguments):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(one_hot_factor, "_MIN_FEATURES", 10_000)
        return model.fit(*arguments)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_dependent_dummies_need_no_svd(layout, problem, rng, monkeypatch):
    (X, y), weights = problem, rng.uniform(0.5, 2, 600)
    expected = fit_without_one_hot_solver(LinearRegression(), X, y, weights).summary()
    monkeypatch.setattr(np.linalg, "svd", None)
    monkeypatch.setattr(direct_least_squares.LeastSquaresProblem, "fit_direct", None)
    model = LinearRegression().fit(LAYOUTS[layout](X), y, weights)
    centered = [(a - np.average(a, 0, weights)) * np.sqrt(weights)[:, None] for a in (X, y)]
    coef, _, rank, _ = np.linalg.lstsq(*centered, rcond=1e-10)
    assert_allclose(model.coef_, coef.T, atol=1e-10)
    assert model.rank_ == rank
    assert_allclose(model.summary(), expected, 1e-8, 1e-10)


@pytest.mark.parametrize("model", [LinearRegression(fit_intercept=False), Ridge(0.1)], ids=repr)
def test_the_factor_serves_other_problems_and_partial_fit(model, problem):
    X, y = problem
    expected = fit_without_one_hot_solver(model, X, y).coef_
    assert_allclose(model.fit(X, y).coef_, expected, atol=1e-8)
    assert_allclose(
        model.fit(X[:500], y[:500, 0]).partial_fit(X[500:], y[500:, 0]).coef_,
        expected[0],
        atol=1e-8,
    )


@pytest.mark.parametrize("difference", [1e-3, 1e-5, 1e-9])
def test_nearly_dependent_columns_are_still_resolved(difference, problem, rng):
    X, y = problem
    X = np.column_stack([X, X[:, -1] + difference * rng.normal(size=600)])
    expected = fit_without_one_hot_solver(LinearRegression(), X, y)
    model = LinearRegression().fit(X, y)
    assert model.rank_ == expected.rank_
    assert_allclose(model.coef_[:, -2:], expected.coef_[:, -2:], 1e-9)


def test_a_missing_value_is_named(problem):
    X, y = problem
    X[300, 5] = np.nan
    with pytest.raises(ValueError, match="column 5 of X has missing values"):
        LinearRegression().fit(X, y)
