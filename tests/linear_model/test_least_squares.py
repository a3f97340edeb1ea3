import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from sklearn import linear_model as reference

from dmlstats.datasets import load_boston
from dmlstats.linear_model import LinearRegression, Ridge
from tests.error_metrics import (
    compute_relative_error,
    count_correct_digits,
    fit_reference_least_squares,
)
from tests.input_formats import (
    compute_to_host,
    make_dask_array,
    make_dask_frame,
    make_ragged_lengths,
)
from tests.linear_model.problems import make_regression

NIST_DIGITS = {"Filip": 6, "Wampler5": 5} | dict.fromkeys(
    ["Longley", "NoInt1", "NoInt2", "Norris", "Pontius", *(f"Wampler{i}" for i in "1234")], 7
)


def test_fits_match_scikit_learn_for_every_input_format(input_format):
    X, y = load_boston(return_X_y=True)
    assert_matches_scikit_learn(X, y, input_format(X, y))


def test_fits_match_scikit_learn_on_real_data(dataset):
    X, y = dataset
    for arguments in (
        dataset,
        [make_dask_array(make_ragged_lengths(len(X)), array) for array in dataset],
    ):
        assert_matches_scikit_learn(X, y, arguments)


def assert_matches_scikit_learn(X, y, arguments):
    model, expected = (
        LinearRegression().fit(*arguments),
        reference.LinearRegression(tol=1e-14).fit(X, y),
    )
    assert compute_relative_error(model.coef_, expected.coef_) < 1e-9
    assert model.intercept_ == pytest.approx(expected.intercept_, rel=1e-9)
    assert model.rank_ == expected.rank_
    assert compute_relative_error(model.singular_, expected.singular_) < 1e-9
    assert (
        compute_relative_error(compute_to_host(model.predict(arguments[0])), expected.predict(X))
        < 1e-9
    )
    assert model.score(*arguments) == pytest.approx(expected.score(X, y), rel=1e-9)
    ridge = Ridge(0.5).fit(*arguments)
    assert (
        compute_relative_error(ridge.coef_, reference.Ridge(0.5, solver="svd").fit(X, y).coef_)
        < 1e-9
    )


@pytest.mark.parametrize("fit_intercept", [True, False])
@pytest.mark.parametrize("positive", [True, False])
@pytest.mark.parametrize("targets", [None, 1, 3])
def test_options_match_scikit_learn(fit_intercept, positive, targets, rng):
    X, y = make_regression(rng, k=targets)
    y = y * np.sign(y.mean(axis=0))  # Or no coefficient would be positive without an intercept.
    weights, options = rng.random(200) * 3, {"fit_intercept": fit_intercept, "positive": positive}
    reference_options = {"tol": 1e-14} if positive else {"solver": "svd"}
    for model, expected, tolerance in [
        (LinearRegression(**options), reference.LinearRegression(**options), 1e-9),
        # scikit-learn's positive ridge is iterative.
        (
            Ridge(7, **options),
            reference.Ridge(7, **options, **reference_options),
            1e-4 if positive else 1e-9,
        ),
    ]:
        model.fit(X, y, weights), expected.fit(X, y, weights)
        assert compute_relative_error(model.coef_, expected.coef_) < tolerance
        assert compute_relative_error(model.predict(X), expected.predict(X)) < tolerance
        assert np.shape(model.intercept_) == np.shape(expected.intercept_)
        assert model.score(X, y, weights) == pytest.approx(expected.score(X, y, weights), tolerance)


def test_each_target_may_have_a_separate_alpha(rng):
    X, y = make_regression(rng, k=3)
    alpha = np.array([0, 1e3, 1e12])
    assert_allclose(Ridge(alpha).fit(X, y).coef_, reference.Ridge(alpha).fit(X, y).coef_, rtol=1e-9)


@pytest.mark.parametrize(("name", "digits"), NIST_DIGITS.items())
def test_nist_coefficients_have_the_required_digits(name, digits, nist):
    table, certified = nist("lls", name)
    y, X, n = table[:, 0], table[:, 1:], len(table)
    if certified["degree"] > 1:
        X = X ** np.arange(1, certified["degree"] + 1)
    splits = [(n,), (1, n // 2, n - 1 - n // 2), make_ragged_lengths(n), (1,) * n]
    for arguments in [
        (X, y),
        *((make_dask_array(rows, X), make_dask_array(rows, y)) for rows in splits),
    ]:
        model = LinearRegression(fit_intercept=certified["intercept"]).fit(*arguments)
        actual = [model.intercept_, *model.coef_][not certified["intercept"] :]
        assert count_correct_digits(actual, certified["coef"]) >= digits
        assert model.rank_ == X.shape[1]


def solve_with_refinement(X, y):
    """Correct the SVD's answer in extended precision: alone, it errs as much as is allowed."""
    design = np.column_stack([X, np.ones(len(X))])
    r_factor, long_design = np.linalg.qr(design, "r"), design.astype(np.longdouble)
    terms = np.append(*fit_reference_least_squares(X, y)).astype(np.longdouble)
    for _ in range(2):
        gradient = ((y - long_design @ terms) @ long_design).astype(float)
        terms += np.linalg.solve(r_factor, np.linalg.solve(r_factor.T, gradient))
    return terms[:-1].astype(float), float(terms[-1])


@pytest.mark.parametrize(
    ("dtype", "gap", "n_passes"),
    [
        ("f4", 1, 1),
        ("f4", 1e-2, 2),
        ("f4", 1e-5, 2),
        ("f8", 1, 1),
        ("f8", 1e-1, 1),
        ("f8", 1e-5, 2),
    ],
)
@pytest.mark.parametrize("distribution", ["continuous", "two values", "heavy tails"])
def test_a_second_pass_is_made_only_if_accuracy_requires_it(
    dtype, gap, n_passes, distribution, rng, recorded_passes
):
    shape = 200_000, 12
    X = {
        "continuous": lambda: rng.normal(size=shape),
        "two values": lambda: (rng.random(shape) < 0.3) * 2.1 - 0.7,
        "heavy tails": lambda: rng.standard_t(2.5, shape),
    }[distribution]()
    X[:, 1] = X[:, 0] + gap * X[:, 1]
    X = (X + 1).astype(dtype)
    y = X @ rng.normal(size=12) + 5 + rng.normal(size=len(X))
    model, (coef, intercept) = LinearRegression().fit(X, y), solve_with_refinement(X, y)
    tolerance = 1e-5 if dtype == "f4" else 1e-9
    assert compute_relative_error(model.coef_, coef) < tolerance
    assert model.intercept_ == pytest.approx(intercept, rel=tolerance)
    assert model.coef_.dtype == model.intercept_.dtype == model.predict(X[:2]).dtype == dtype
    assert len(recorded_passes) == n_passes


def test_float32_far_from_zero_predicts_to_float32_precision(rng):
    X = rng.normal(1e6, 1, (300_000, 5)).astype(np.float32)
    y = (X.astype(float) - 1e6) @ rng.normal(size=5) + rng.normal(size=len(X))
    coef, intercept = fit_reference_least_squares(X, y)
    assert (
        compute_relative_error(LinearRegression().fit(X, y).predict(X), X @ coef + intercept) < 1e-6
    )


def test_predictions_follow_coefficients_that_the_user_sets(rng):
    X, y = make_regression(rng)
    model = LinearRegression().fit(X.astype(np.float32), y)
    model.coef_[0], model.intercept_ = 0, 1.5
    assert_allclose(model.predict(X), X @ model.coef_ + 1.5, atol=1e-5)


@pytest.mark.parametrize("shape", [(200, 8), (5, 8), (8, 8), (1, 8)])
def test_dependent_columns_get_the_unscaled_minimum_norm_solution(shape, rng):
    X, y = make_regression(rng, *shape)
    X[:, 3], X[:, 5], X[:, 6] = 100 * X[:, 0] - X[:, 1], X[:, 4], 7.0
    expected = np.linalg.lstsq(X - X.mean(0), y - y.mean(), rcond=1e-11)
    for table in (X, make_dask_frame((len(X) // 2, len(X) - len(X) // 2), pd.DataFrame(X))):
        model = LinearRegression().fit(table, y)
        assert_allclose(model.coef_, expected[0], atol=1e-9)
        assert model.rank_ == expected[2]


@pytest.mark.parametrize("scale", [1e-14, 1e14])
@pytest.mark.parametrize("column", [0, 2])
def test_a_columns_scale_changes_neither_rank_nor_predictions(scale, column, rng):
    X, y = make_regression(rng)
    X[:, 1] = X[:, 0] + X[:, 5]
    rescaled = X * np.where(np.arange(6) == column, scale, 1)
    expected, model = LinearRegression().fit(X, y), LinearRegression().fit(rescaled, y)
    assert model.rank_ == expected.rank_ == 5
    assert compute_relative_error(model.predict(rescaled), expected.predict(X)) < 1e-9
    if column == 2:
        assert_allclose(np.delete(model.coef_, 2), np.delete(expected.coef_, 2), rtol=1e-9)


@pytest.mark.parametrize(("dtype", "offset"), [("f4", 0), ("f8", 1e6)])
def test_a_sum_that_was_rounded_when_stored_is_still_dependent(dtype, offset, rng):
    X = rng.normal(offset, 1, (5000, 3)).astype(dtype)
    X[:, 2] = X[:, 0] + X[:, 1]
    model = LinearRegression().fit(X, X[:, 2] - offset + rng.normal(size=5000))
    assert model.rank_ == 2
    assert_allclose(model.coef_, [1 / 3, 1 / 3, 2 / 3], atol=0.05)


def test_a_column_of_ones_serves_as_the_intercept(rng):
    X, y = make_regression(rng)
    model = LinearRegression(fit_intercept=False).fit(np.column_stack([X, np.ones(200)]), y)
    assert compute_relative_error(model.coef_, np.append(*fit_reference_least_squares(X, y))) < 1e-9


def test_ridge_on_all_dummies_needs_one_pass(rng, recorded_passes):
    X = np.eye(5)[rng.integers(0, 5, 2000)]
    y = X @ np.arange(5) + rng.normal(size=2000)
    assert (
        compute_relative_error(
            Ridge().fit(X, y).coef_, fit_reference_least_squares(X, y, alpha=1)[0]
        )
        < 1e-9
    )
    assert len(recorded_passes) == 1


@given(st.lists(st.integers(0, 30), min_size=1, max_size=5).filter(sum), st.integers(0, 99))
def test_any_partitioning_gives_the_same_fit(rows, seed):
    rng = np.random.default_rng(seed)
    X, y = make_regression(rng, sum(rows), 4)
    weights = rng.random(len(X)) + 0.1
    partitioned = (
        make_dask_array(rows, X),
        make_dask_array(rows[::-1], y),
        make_dask_array(rows, weights),
    )
    for model in (LinearRegression(), Ridge()):
        assert_allclose(model.fit(*partitioned).coef_, model.fit(X, y, weights).coef_, 1e-9, 1e-11)


def test_several_targets():
    x = np.arange(4.0)[:, None]
    model = LinearRegression().fit(
        make_dask_array((2, 2), x), make_dask_array((2, 2), np.hstack([2 * x + 1, 5 - x]))
    )
    assert_allclose(model.coef_, [[2], [-1]])
    assert_allclose(model.intercept_, [1, 5])


def test_predictions_keep_the_index():
    frame = make_dask_frame(
        (2, 2), pd.DataFrame({"x": [1, 2, 3, 4], "y": [2, 4, 6, 8]}, [30, 10, 40, 20])
    )
    predicted = LinearRegression().fit(frame, "y").predict(frame).compute()
    assert predicted.round(9).to_dict() == {30: 2, 10: 4, 40: 6, 20: 8}
    assert predicted.name == "y"


def test_named_targets_label_predictions_and_are_scored_by_name(rng):
    X, y = make_regression(rng, p=2, k=2)
    frame = make_dask_frame((80, 120), pd.DataFrame(np.hstack([X, y]), columns=list("abuv")))
    model = Ridge().fit(frame, ["u", "v"])
    assert list(model.predict(frame).columns) == ["u", "v"]
    assert model.score(frame, ["v", "u"]) == pytest.approx(reference.Ridge().fit(X, y).score(X, y))


def test_a_constant_target_scores_one_only_if_it_is_predicted_exactly(rng):
    X = rng.normal(size=(20, 2))
    model = LinearRegression().fit(X, np.full(20, 0.1))
    assert (model.score(X, np.full(20, 0.1)), model.score(X, np.zeros(20))) == (1, 0)


@pytest.mark.parametrize("alpha", [-1, np.nan, np.inf, "1", None, [1, 2]])
def test_an_invalid_alpha_is_named(alpha):
    with pytest.raises(ValueError, match="'alpha' parameter of Ridge"):
        Ridge(alpha).fit([[0], [1]], [0, 1])


@pytest.mark.parametrize("offset", [10, 1000])
def test_rounded_float32_sums_are_dependent_with_an_offset_and_mixed_dtypes(offset, rng):
    frame = pd.DataFrame(rng.normal(offset, 1, (500, 2)).astype("f4"), columns=["a", "b"])
    frame["sum"] = frame["a"] + frame["b"]
    y = frame["sum"] + rng.normal(0, 0.1, 500)
    for table in (frame, frame.assign(count=rng.integers(0, 9, 500))):
        model = LinearRegression().fit(table, y)
        assert model.rank_ == table.shape[1] - 1
        assert_allclose(model.coef_[:3], [1 / 3, 1 / 3, 2 / 3], atol=0.02)


def test_a_column_that_is_constant_up_to_rounding_gets_no_coefficient(rng):
    X, y = make_regression(rng)
    model = LinearRegression().fit(np.insert(X, 1, np.resize([0.3, 0.1 + 0.2], 200), axis=1), y)
    assert_allclose(model.coef_, np.insert(fit_reference_least_squares(X, y)[0], 1, 0), rtol=1e-9)


def test_a_weak_signal_in_float32_is_accurate(rng):
    X, noise = rng.normal(size=(260_000, 20)).astype("f4"), rng.normal(size=260_000)
    y = noise - X @ (fit_reference_least_squares(X, noise)[0] - 1e-6)
    assert (
        compute_relative_error(
            LinearRegression().fit(X, y).coef_, fit_reference_least_squares(X, y)[0]
        )
        < 1e-5
    )
