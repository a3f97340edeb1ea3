import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import linear_model as reference
from sklearn.exceptions import ConvergenceWarning

from dmlstats.linear_model import ElasticNet, Lasso, lasso_path
from tests.error_metrics import compute_relative_error, fit_reference_least_squares
from tests.input_formats import compute_to_host, make_dask_frame, make_frame
from tests.linear_model.problems import make_counting_input, make_regression

TIGHT_OPTIONS = {"tol": 1e-13, "max_iter": 10**6}


def assert_optimal(model, X, y):
    """Check the conditions that define the minimum, on the rows themselves."""
    X, coef = X - X.mean(axis=0), model.coef_
    l1, l2 = model.alpha * model.l1_ratio, model.alpha * (1 - model.l1_ratio)
    correlations = X.T @ (y - y.mean() - X @ coef) / len(X) - l2 * coef
    violations = np.where(
        coef == 0,
        (correlations if model.positive else abs(correlations)) - l1,
        abs(correlations - l1 * np.sign(coef)),
    )
    assert (violations <= 1e-9 * X.std(axis=0) * y.std() + 1e-14).all()
    assert not model.positive or (coef >= 0).all()


def test_fits_match_scikit_learn_for_every_input_format(input_format, rng):
    X, y = make_regression(rng)
    arguments, expected = input_format(X, y), reference.Lasso(0.1, **TIGHT_OPTIONS).fit(X, y)
    model = Lasso(0.1).fit(*arguments)
    assert compute_relative_error(model.coef_, expected.coef_) < 1e-9
    assert (
        compute_relative_error(compute_to_host(model.predict(arguments[0])), expected.predict(X))
        < 1e-9
    )


@pytest.mark.parametrize("l1_ratio", [0.3, 1])
@pytest.mark.parametrize("alpha", [1e-3, 0.1, 10])
def test_defaults_reach_the_optimum_on_real_data(dataset, alpha, l1_ratio):
    model = ElasticNet(alpha, l1_ratio=l1_ratio).fit(*dataset)
    expected = reference.ElasticNet(alpha, l1_ratio=l1_ratio, precompute=True, **TIGHT_OPTIONS).fit(
        *dataset
    )
    assert_allclose(model.coef_, expected.coef_, rtol=1e-6, atol=1e-8)
    assert_array_equal(model.coef_ == 0, expected.coef_ == 0)
    assert 0 <= model.dual_gap_ < 1e-6 * dataset[1].var()


@pytest.mark.parametrize("fit_intercept", [True, False])
@pytest.mark.parametrize("positive", [True, False])
@pytest.mark.parametrize("targets", [None, 1, 3])
def test_options_and_shapes_match_scikit_learn(fit_intercept, positive, targets, rng):
    X, y = make_regression(rng, k=targets)
    weights, options = rng.random(200), {"fit_intercept": fit_intercept, "positive": positive}
    model = ElasticNet(0.2, **options).fit(X, y, weights)
    expected = reference.ElasticNet(0.2, **options, **TIGHT_OPTIONS).fit(X, y, weights)
    assert_allclose(model.predict(X), expected.predict(X), rtol=1e-8)
    assert_allclose(model.sparse_coef_.toarray(), expected.sparse_coef_.toarray(), rtol=1e-8)
    for name in ("coef_", "intercept_", "n_iter_", "dual_gap_"):
        assert np.shape(getattr(model, name)) == np.shape(getattr(expected, name)), name


@pytest.mark.filterwarnings("error::sklearn.exceptions.ConvergenceWarning")
@given(
    n=st.sampled_from([8, 40, 300]),
    p=st.sampled_from([5, 40, 120]),
    gap=st.sampled_from([1, 1e-2, 1e-4]),
    alpha=st.sampled_from([0, 1e-6, 1e-3, 0.1]),
    l1_ratio=st.sampled_from([0, 0.5, 1]),
    positive=st.booleans(),
    seed=st.integers(0, 99),
)
def test_correlated_unscaled_repeated_and_constant_columns_converge(
    n, p, gap, alpha, l1_ratio, positive, seed
):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n, 1)) + gap * rng.normal(size=(n, p))
    y = X @ rng.normal(size=p) + gap * rng.normal(size=n)
    X *= rng.permutation(np.geomspace(1e-3, 1e3, p))
    X[:, 1], X[:, 2] = X[:, 0], 4
    assert_optimal(ElasticNet(alpha, l1_ratio=l1_ratio, positive=positive).fit(X, y), X, y)


@pytest.mark.parametrize(("gap", "n_passes"), [(1, 1), (1e-3, 2)])
def test_float32_takes_a_second_pass_only_if_its_rounding_error_matters(
    gap, n_passes, rng, recorded_passes
):
    X = rng.normal(size=(200_000, 12))
    X[:, 1] = X[:, 0] + gap * X[:, 1]
    X = X.astype(np.float32)
    y = X @ rng.normal(size=12) + rng.normal(size=len(X))
    model = Lasso(1e-14).fit(X, y)
    assert compute_relative_error(model.coef_, fit_reference_least_squares(X, y)[0]) < 1e-5
    assert (model.coef_.dtype, len(recorded_passes)) == (np.float32, n_passes)


@pytest.mark.parametrize("options", [{}, {"alphas": [0.1, 3, 1]}, {"positive": True, "eps": 0.1}])
def test_lasso_path_matches_scikit_learn_in_one_pass(options):
    X, y, count_reads = make_counting_input("frame")
    alphas, coefs, gaps, n_iter = lasso_path(X, y, return_n_iter=True, **options)
    assert count_reads() == 1
    expected = reference.lasso_path(
        compute_to_host(X), compute_to_host(y), **options, **TIGHT_OPTIONS
    )
    assert_allclose(alphas, expected[0], rtol=1e-12)
    assert_allclose(coefs, expected[1], atol=1e-8)
    assert "alphas" in options or not coefs[:, 0].any()
    assert gaps.max() < 1e-8
    assert len(n_iter) == len(alphas)


def test_reaching_max_iter_warns_and_the_dual_gap_bounds_the_excess_loss(rng):
    X, y = make_regression(rng, 100, 80)
    X += 30 * rng.normal(size=(100, 1))
    with pytest.warns(ConvergenceWarning, match="max_iter=1 "):
        unconverged = Lasso(0.1, max_iter=1).fit(X, y)
    losses = [
        np.mean((y - model.predict(X)) ** 2) / 2 + 0.1 * abs(model.coef_).sum()
        for model in (unconverged, Lasso(0.1).fit(X, y))
    ]
    assert 0 < losses[0] - losses[1] <= unconverged.dual_gap_


def test_l1_penalty_on_a_frame():
    frame = make_frame(np.array([[1, 1], [1, -1], [-1, 1], [-1, -1]]))
    model = Lasso(0.5).fit(make_dask_frame((2, 2), frame.assign(y=[8.25, 7.75, 2.25, 1.75])), "y")
    assert_allclose([*model.coef_, model.intercept_], [2.5, 0, 5])


@pytest.mark.parametrize(
    "options",
    [{"alpha": -1}, {"alpha": [1]}, {"l1_ratio": 2}, {"tol": np.nan}, {"max_iter": 0.5}],
    ids=str,
)
def test_an_invalid_parameter_is_named(options):
    with pytest.raises(ValueError, match=f"'{next(iter(options))}' parameter of ElasticNet"):
        ElasticNet(**options).fit([[0], [1]], [0, 1])
