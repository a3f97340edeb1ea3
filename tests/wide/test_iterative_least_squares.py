import pickle

import dask.array as da
import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from scipy import sparse
from sklearn import linear_model as reference
from sklearn.exceptions import ConvergenceWarning, NotFittedError
from sklearn.model_selection import ShuffleSplit

from dmlstats import linear_model as linear_model
from dmlstats.decomposition import PCA
from tests.error_metrics import compute_relative_error
from tests.input_formats import compute_to_host, make_dask_array
from tests.wide.tables import TABLES, make_dense_table, make_sparse_table, to_dense

TIGHT_OPTIONS = {"tol": 1e-13, "max_iter": 10**6}


def solve_ridge_by_svd(X, y, alpha=0.0, weights=None, intercept=True):
    """Return the minimum-norm coefficients and the intercept, from an SVD."""
    X, y = to_dense(X), np.asarray(y, float)
    weights = np.ones(len(X)) if weights is None else weights
    X_mean, y_mean = (np.average(array, 0, weights) * intercept for array in (X, y))
    left, values, right = np.linalg.svd((X - X_mean) * np.sqrt(weights)[:, None], False)
    filters = (values > 1e-10 * values[0]) * values / (values**2 + alpha + 1e-300)
    coef = right.T @ (filters * (left.T @ ((y - y_mean) * np.sqrt(weights))))
    return coef, y_mean - X_mean @ coef


def assert_same_coefficients(model, coef, intercept):
    assert compute_relative_error(model.coef_, coef) < 1e-4
    assert model.intercept_ == pytest.approx(intercept, rel=1e-4, abs=1e-3)


@pytest.mark.parametrize("alpha", [0, 0.01, 30])
@pytest.mark.parametrize("intercept", [True, False])
def test_least_squares_has_the_minimum_norm(table, rng, alpha, intercept):
    X, y = table
    weights = rng.integers(0, 4, len(y)).astype(float)
    model = linear_model.Ridge(alpha) if alpha else linear_model.LinearRegression()
    model.set_params(fit_intercept=intercept).fit(X, y, weights)
    assert model._qr_factor is None
    coef, bias = solve_ridge_by_svd(X, y, alpha, weights, intercept)
    assert_same_coefficients(model, coef, bias)
    assert (
        compute_relative_error(pickle.loads(pickle.dumps(model)).predict(X), X @ coef + bias) < 1e-4
    )


@pytest.mark.parametrize("alpha", [0, 1e-12, 1e-3])
def test_dependent_columns_of_unequal_scales_get_the_minimum_norm(low_width_threshold, rng, alpha):
    X, y = make_dense_table(400, 60)
    X *= np.geomspace(0.01, 100, 60)
    dummies = np.eye(5)[rng.choice(5, 400, p=[0.7, 0.2, 0.05, 0.03, 0.02])]
    X = np.column_stack([X, 5 * X[:, 20] - X[:, 30], dummies, np.full(400, 3.3)])
    y = y + dummies @ np.arange(5)
    assert_same_coefficients(linear_model.Ridge(alpha).fit(X, y), *solve_ridge_by_svd(X, y, alpha))


@pytest.mark.parametrize("alpha", [0, 1e-6, 1])
@pytest.mark.parametrize("flat", [False, True])
def test_nearly_equal_columns_or_rows_are_resolved(low_width_threshold, rng, alpha, flat):
    X = 100 * rng.standard_normal((600, 70))
    X[:, 1] = X[:, 0] + 1e-3 * rng.standard_normal(600)
    X = X.T if flat else X
    y = X.sum(axis=1) / 1000 + 0.1 * rng.standard_normal(len(X))
    assert_same_coefficients(linear_model.Ridge(alpha).fit(X, y), *solve_ridge_by_svd(X, y, alpha))


def test_a_lasso_with_many_active_columns_resolves_nearly_equal_ones(low_width_threshold, rng):
    X = rng.standard_normal((600, 70))
    X[:, 1] = X[:, 0] * (1 + 1e-5)
    y = X.sum(axis=1) + rng.standard_normal(600)
    expected = reference.Lasso(0.1, **TIGHT_OPTIONS).fit(X[:, 1:], y)
    assert_same_coefficients(
        linear_model.Lasso(0.1).fit(X, y), np.append(0, expected.coef_), expected.intercept_
    )


def test_columns_stay_dependent_after_float32_rounding(low_width_threshold, rng):
    X = rng.standard_normal((600, 70))
    X[:, 40:] = X[:, :40] @ rng.standard_normal((40, 30)) / 6
    y = X.sum(axis=1) + rng.standard_normal(600)
    model = linear_model.LinearRegression().fit(X.astype(np.float32), y.astype(np.float32))
    assert_same_coefficients(model, *solve_ridge_by_svd(X, y))


def test_each_target_has_a_separate_alpha(table, rng):
    X, y = table
    Y, alphas = np.column_stack([y, rng.random((len(y), 3)), 0 * y + 2]), [1, 0, 5, 50, 1]
    model = linear_model.Ridge(alphas).fit(X, Y)
    for k in range(4):
        assert (
            compute_relative_error(model.coef_[k], solve_ridge_by_svd(X, Y[:, k], alphas[k])[0])
            < 1e-4
        )
    assert not model.coef_[4].any()
    assert model.intercept_[4] == 2


@pytest.mark.parametrize("container", [np.asarray, np.asfortranarray, sparse.csr_array])
@pytest.mark.parametrize(("dtype", "offset"), [(np.float32, 1e5), (np.float64, 1e10)])
def test_columns_with_a_large_mean_are_accurate(low_width_threshold, container, dtype, offset):
    X, y = make_dense_table(90, 300)
    X[:, ::2] += offset
    X = X.astype(dtype)
    unshifted = X.astype(float) - offset * (np.arange(300) % 2 == 0)
    assert (
        compute_relative_error(
            linear_model.Ridge().fit(container(X), y).coef_, solve_ridge_by_svd(unshifted, y, 1)[0]
        )
        < 1e-4
    )
    lasso = reference.Lasso(0.5, **TIGHT_OPTIONS).fit(unshifted, y)
    assert (
        compute_relative_error(linear_model.Lasso(0.5).fit(container(X), y).coef_, lasso.coef_)
        < 1e-4
    )


@pytest.mark.parametrize(
    ("relative_alpha", "options"),
    [
        (2, {"l1_ratio": 1}),
        (0.3, {"l1_ratio": 1}),
        (0.02, {"l1_ratio": 1}),
        (0.3, {"fit_intercept": False}),
        (0.05, {"positive": True}),
    ],
    ids=str,
)
def test_elastic_net_finds_the_optimum(table, rng, relative_alpha, options):
    X, y = table
    weights, Y = rng.random(len(y)), np.column_stack([y, y[::-1]])
    alpha = relative_alpha * np.abs(X.T @ (y - y.mean())).max() / len(y)
    model = linear_model.ElasticNet(alpha, **options).fit(X, Y, weights)
    expected = reference.ElasticNet(alpha, **options, **TIGHT_OPTIONS).fit(to_dense(X), Y, weights)
    assert np.abs(model.coef_ - expected.coef_).max() <= 1e-4 * np.abs(expected.coef_).max()
    assert np.array_equal(model.coef_ == 0, expected.coef_ == 0)
    assert model.intercept_ == pytest.approx(expected.intercept_, rel=1e-4, abs=1e-3)
    assert model.dual_gap_.max() < 1e-4 * np.mean(y**2)


def test_an_elastic_net_without_l1_and_a_positive_ridge_are_solved(table):
    X, y = table
    assert_same_coefficients(
        linear_model.ElasticNet(0.1, l1_ratio=0).fit(X, y), *solve_ridge_by_svd(X, y, 0.1 * len(y))
    )
    expected = linear_model.Ridge(20, positive=True).partial_fit(to_dense(X)[:, :0:-1][:, :40], y)
    padded = sparse.hstack([sparse.csr_array(X)[:, :0:-1][:, :40], sparse.csr_array((len(y), 9))])
    model = linear_model.Ridge(20, positive=True).fit(padded, y)
    assert_same_coefficients(model, np.pad(expected.coef_, (0, 9)), expected.intercept_)


@pytest.mark.parametrize(
    "cv", [3, ShuffleSplit(2, test_size=0.3, random_state=0)], ids=["k", "any"]
)
def test_penalties_are_chosen_as_by_scikit_learn(table, cv):
    X, y = table
    options = {"alphas": 4, "eps": 0.1, "cv": cv}
    model = linear_model.LassoCV(**options).fit(X, y)
    expected = reference.LassoCV(**options, **TIGHT_OPTIONS).fit(to_dense(X), y)
    assert compute_relative_error(model.mse_path_, expected.mse_path_) < 1e-4
    assert_same_coefficients(model, expected.coef_, expected.intercept_)
    model, expected = (
        module.RidgeCV([1, 30, 900], cv=cv).fit(x, y)
        for module, x in [(linear_model, X), (reference, to_dense(X))]
    )
    assert model.best_score_ == pytest.approx(expected.best_score_, abs=1e-4)
    assert_same_coefficients(model, expected.coef_, expected.intercept_)


def test_a_path_matches_scikit_learn(table):
    X, y = table
    alphas, coefs, _ = linear_model.lasso_path(X, y, alphas=5, eps=0.05)
    assert (
        compute_relative_error(coefs, reference.lasso_path(X, y, alphas=alphas, **TIGHT_OPTIONS)[1])
        < 1e-4
    )


def test_reaching_the_pass_limit_warns(low_width_threshold, monkeypatch):
    X, y = TABLES["tall, sparse"](np.float64)
    monkeypatch.setattr("dmlstats._solvers.linear.conjugate_gradient.MAX_PASSES", 3)
    for model in (
        linear_model.Ridge(),
        linear_model.LinearRegression(),
        linear_model.Lasso(1e-4, max_iter=2),
    ):
        with pytest.warns(ConvergenceWarning) as caught:
            model.fit(X, y)
        assert len(caught) == 1


def test_attributes_that_need_the_qr_factor_point_to_partial_fit(low_width_threshold):
    X, y = make_dense_table(400, 80)
    model = linear_model.LinearRegression()
    with pytest.raises(NotFittedError):
        _ = model.rank_
    assert model.fit(X[:, :9], y).rank_ == 9
    model.fit(X, y)
    for name in "rank_", "singular_", "r_squared_", "aic_":
        assert not hasattr(model, name)
        with pytest.raises(AttributeError, match=f"{name} is unavailable.*=80.* partial_fit"):
            getattr(model, name)
    with pytest.raises(ValueError, match="summary is unavailable"):
        model.summary()
    for other in (
        model,
        linear_model.Ridge().fit(X, y),
        linear_model.Lasso().fit(X, y),
        PCA(2).fit(X),
    ):
        with pytest.raises(ValueError, match="partial_fit is unavailable"):
            other.partial_fit(X, y)
    direct = (
        linear_model.LinearRegression().partial_fit(X[:100], y[:100]).partial_fit(X[100:], y[100:])
    )
    assert direct.rank_ == 80
    assert compute_relative_error(model.coef_, direct.summary()["coef"][1:]) < 1e-4


@pytest.mark.parametrize("container", [np.asarray, sparse.csr_array])
def test_bad_values_are_named(low_width_threshold, container):
    X, y = make_dense_table(90, 300)
    X[70, 123] = np.nan
    with pytest.raises(ValueError, match="column 123 of X has missing values"):
        linear_model.Ridge().fit(container(X), y)
    with pytest.raises(ValueError, match="target y contains infinity"):
        linear_model.Lasso().fit(container(X[:70]), np.append(y[:69], np.inf))


def test_few_rows_with_many_columns_use_the_direct_solver():
    X, y = make_dense_table(12, 60_000)
    lazy_X = da.from_array(X, (7, -1))[da.ones(12, dtype=bool, chunks=7)]  # Of unknown length.
    model = linear_model.LinearRegression().fit(lazy_X, y)
    assert compute_relative_error(model.coef_, solve_ridge_by_svd(X, y)[0]) < 1e-9
    assert (model.rank_, len(model.singular_)) == (11, 12)
    ridge = linear_model.Ridge(1e4).fit(X[:8], y[:8]).partial_fit(X[8:], y[8:])
    assert compute_relative_error(ridge.coef_, solve_ridge_by_svd(X, y, 1e4)[0]) < 1e-9
    model, expected = (
        linear_model.RidgeCV([1e3, 1e7]).fit(lazy_X, y),
        reference.RidgeCV([1e3, 1e7]).fit(X, y),
    )
    assert model.best_score_ == pytest.approx(expected.best_score_, rel=1e-6)


def test_leave_one_out_on_a_huge_table_suggests_folds():
    with pytest.raises(ValueError, match="Pass cv=5"):
        linear_model.RidgeCV().fit(sparse.eye_array(10**6, format="csr"), np.ones(10**6))


def test_passes_are_few_and_allocate_no_full_gram_matrix(recorded_passes):
    X, y = make_sparse_table(20_000, 5000, np.float32)
    for model, max_passes in (
        (linear_model.Ridge(), 40),
        (linear_model.Lasso(0.01), 10),
        (linear_model.Lasso(1e-4), 40),
    ):
        recorded_passes.clear()
        assert model.fit(X, y).coef_.dtype == np.float32
        assert len(recorded_passes) <= max_passes
        assert all(
            request.column_count < 1000
            for requests in recorded_passes
            for request in requests
            if request.matrix_count
        )


def test_lazy_sparse_input_is_read_once(on_cluster, tmp_path):
    X, y = make_sparse_table(600, 5000)

    def read_partition(partition, block_id=None):
        with (tmp_path / "reads").open("a") as log:
            log.write("." * bool(partition.shape[0]))
        return partition

    lazy = da.from_array(X, (200, -1), asarray=False).map_blocks(read_partition, meta=X[:0])
    model = linear_model.Ridge(5).fit(lazy, da.from_array(y, 200))
    assert (tmp_path / "reads").read_text() == "..."
    assert compute_relative_error(model.coef_, reference.Ridge(5, tol=1e-12).fit(X, y).coef_) < 1e-4


def test_ranks_choose_a_penalty_for_sparse_rows(on_cluster):
    X, y = make_sparse_table(600, 5000)
    persisted = (
        da.from_array(X, (250, -1), asarray=False).persist(),
        da.from_array(y, 250).persist(),
    )
    options = {"alphas": [0.03, 0.01], "cv": 2}
    model, expected = (
        linear_model.LassoCV(**options),
        reference.LassoCV(**options, **TIGHT_OPTIONS).fit(X, y),
    )
    assert_same_coefficients(model.fit(*persisted), expected.coef_, expected.intercept_)


@settings(max_examples=6, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(boundaries=st.lists(st.integers(0, 90), max_size=4))
def test_partitions_do_not_matter(low_width_threshold, boundaries):
    X, y = make_dense_table(90, 100)
    sizes = np.diff([0, *sorted(boundaries), 90]).tolist()
    model = linear_model.Ridge(50).fit(make_dask_array(sizes, X), make_dask_array(sizes, y))
    assert_same_coefficients(model, *solve_ridge_by_svd(X, y, 50))


def test_every_input_format_gives_the_same_fit(input_format, low_width_threshold):
    X, y = make_dense_table(70, 48)
    arguments = input_format(X, y)
    assert_same_coefficients(
        model := linear_model.Ridge(3000).fit(*arguments), *solve_ridge_by_svd(X, y, 3000)
    )
    assert (
        compute_relative_error(
            compute_to_host(model.predict(arguments[0])), X @ model.coef_ + model.intercept_
        )
        < 1e-9
    )
    expected = reference.Lasso(20, **TIGHT_OPTIONS).fit(X, y)
    assert_same_coefficients(
        linear_model.Lasso(20).fit(*arguments), expected.coef_, expected.intercept_
    )
    axes = np.linalg.svd(X - X.mean(axis=0))[2][:2]
    assert compute_relative_error(np.abs(PCA(2).fit(arguments[0]).components_), np.abs(axes)) < 1e-4


@pytest.mark.parametrize("is_target_extreme", [False, True])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("seed", range(3))
def test_two_columns_that_share_an_extreme_row_stay_independent(
    low_width_threshold, seed, dtype, is_target_extreme
):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(1000, 200)).astype(dtype)
    y = X @ rng.normal(size=200) + 0.1 * rng.normal(size=1000)
    X[5, :2] = sentinel = 10.0 ** (9 - seed)
    y[5] = sentinel if is_target_extreme else y[5]
    expected = np.linalg.lstsq(np.column_stack([X, np.ones(1000)]), y, rcond=1e-15)[0][:-1]
    np.testing.assert_allclose(linear_model.LinearRegression().fit(X, y).coef_, expected, atol=1e-4)


@pytest.mark.parametrize("is_target_extreme", [False, True])
def test_a_wide_lasso_reaches_its_optimum_with_an_extreme_row(
    low_width_threshold, monkeypatch, rng, is_target_extreme
):
    X = rng.normal(size=(1000, 60))
    y = X[:, :4] @ [2, -2, 1, 0.05] + 0.1 * rng.normal(size=1000)
    X[5, :2] = 1e9
    y[5] = 1e9 if is_target_extreme else y[5]
    actual = linear_model.Lasso(0.02).fit(X, y).coef_
    monkeypatch.undo()
    np.testing.assert_allclose(actual, linear_model.Lasso(0.02).fit(X, y).coef_, atol=1e-4)
