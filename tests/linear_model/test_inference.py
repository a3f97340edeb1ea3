import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from statsmodels.regression.linear_model import OLS, WLS

from dmlstats.linear_model import LinearRegression
from tests.error_metrics import count_correct_digits
from tests.input_formats import make_dask_array, make_dask_frame, make_frame, make_ragged_lengths
from tests.linear_model.problems import make_counting_input, make_regression

STATISTICS = {
    "r_squared_": "rsquared",
    "adjusted_r_squared_": "rsquared_adj",
    "f_statistic_": "fvalue",
    "log_likelihood_": "llf",
    "aic_": "aic",
    "bic_": "bic",
}
NIST = ["Filip", "Longley", "NoInt1", "NoInt2", "Norris", "Pontius"]
NIST += [f"Wampler{i}" for i in "12345"]


def add_constant(X):
    return np.column_stack([np.ones(len(X)), X])


def assert_same_table(table, result, rtol=1e-8):
    columns = result.params, result.bse, result.tvalues, result.pvalues, result.conf_int()
    assert_allclose(table, np.column_stack(columns), rtol=rtol, atol=1e-14)


def assert_same_statistics(model, result):
    for actual, expected in STATISTICS.items():
        assert getattr(model, actual) == pytest.approx(getattr(result, expected), rel=1e-9), actual
    assert model.residual_std_ == pytest.approx(np.sqrt(result.scale), rel=1e-9)


def test_inference_matches_statsmodels_for_every_input_format(input_format, rng):
    X, y = make_regression(rng)
    groups, arguments, expected = (
        rng.integers(0, 9, 200),
        input_format(X, y),
        OLS(y, add_constant(X)),
    )
    model = LinearRegression().fit(*arguments)
    assert_same_table(model.summary(), expected.fit())
    assert_same_statistics(model, expected.fit())
    assert_same_table(model.summary(*arguments, cov_type="HC1"), expected.fit(cov_type="HC1"))
    assert_same_table(
        model.summary(*arguments, cov_type="cluster", groups=input_format(X, groups)[1]),
        expected.fit(cov_type="cluster", cov_kwds={"groups": groups}),
    )


@pytest.mark.parametrize("weight_type", ["frequency", "precision"])
@pytest.mark.parametrize("constant", ["intercept", "none", "ones"])
def test_weights_are_repeated_rows_or_precisions(weight_type, constant, rng):
    X, y = make_regression(rng)
    weights, groups = rng.integers(0, 4, 200), rng.integers(0, 9, 200)
    weights[groups == 8] = 0
    design = X if constant == "none" else add_constant(X)
    X = X if constant == "intercept" else design
    rows = np.repeat(np.arange(200), weights if weight_type == "frequency" else weights > 0)
    expected = WLS(y[rows], design[rows], 1 if weight_type == "frequency" else weights[rows])
    model = LinearRegression(fit_intercept=constant == "intercept", weight_type=weight_type)
    assert_same_statistics(model.fit(X, y, weights), expected.fit())
    assert_same_table(model.summary(), expected.fit())
    assert_same_table(model.summary(X, y, weights, cov_type="HC1"), expected.fit(cov_type="HC1"))
    assert_same_table(
        model.summary(X, y, weights, cov_type="cluster", groups=groups),
        expected.fit(cov_type="cluster", cov_kwds={"groups": groups[rows]}),
    )
    model.set_params(weight_type="frequency").fit(X, y, weights)
    assert_same_table(model.summary(weight_type=weight_type), expected.fit())


def test_the_table_is_labeled_and_clusters_may_be_a_string_column(rng):
    X, y = make_regression(rng, p=2, k=2)
    firms = rng.choice(list("abcde"), 200)
    frame = make_dask_frame((80, 120), make_frame(X).assign(u=y[:, 0], v=y[:, 1]))
    model = LinearRegression().fit(frame, ["u", "v"])
    frame = make_dask_frame((80, 120), frame.compute().assign(firm=firms))
    table = model.summary(frame, ["u", "v"], cov_type="cluster", groups="firm")
    assert list(table.columns) == ["coef", "std_err", "statistic", "p_value", "ci_low", "ci_high"]
    assert list(table.loc["v"].index) == ["intercept", "c0", "c1"]
    expected, codes = OLS(y[:, 1], add_constant(X)), np.unique(firms, return_inverse=True)[1]
    assert_same_table(table.loc["v"], expected.fit(cov_type="cluster", cov_kwds={"groups": codes}))
    assert_allclose(model.summary(alpha=0.2).loc["v"].iloc[:, 4:], expected.fit().conf_int(0.2))
    assert model.aic_[1] == pytest.approx(expected.fit().aic)


@pytest.mark.parametrize("name", NIST)
def test_nist_standard_errors_have_six_digits(name, nist):
    table, certified = nist("lls", name)
    y, X, rows = table[:, 0], table[:, 1:], make_ragged_lengths(len(table))
    if certified["degree"] > 1:
        X = X ** np.arange(1, certified["degree"] + 1)
    for arguments in [(X, y), (make_dask_array(rows, X), make_dask_array(rows, y))]:
        model = LinearRegression(fit_intercept=certified["intercept"]).fit(*arguments)
        actual = [*model.summary()["std_err"], model.residual_std_]
        expected = [*certified["std_err"], certified["residual_sd"]]
        assert count_correct_digits(actual, expected) >= 6 if any(expected) else max(actual) < 1e-7
        assert model.r_squared_ == pytest.approx(certified["r_squared"], rel=1e-6)


def test_robust_errors_are_accurate_on_nearly_dependent_columns(rng):
    Z, y = make_regression(rng, p=3)
    mixing = np.array([[1, 1, 0], [0, 2**-24, 0], [0, 0, 1]])
    Z = Z.round(3).astype(np.float32).astype(float)
    covariance = OLS(y, add_constant(Z)).fit(cov_type="HC1").cov_params()[1:, 1:]
    inverse = np.linalg.inv(mixing)
    table = LinearRegression().fit(Z @ mixing, y).summary(Z @ mixing, y, cov_type="HC1")
    assert_allclose(table["std_err"][1:], np.diag(inverse @ covariance @ inverse.T) ** 0.5, 1e-6)


@pytest.mark.parametrize("fit_intercept", [True, False])
@pytest.mark.parametrize(
    ("dtype", "noise", "n_passes"),
    [
        ("f8", 1e-2, 1),
        ("f8", 1e-5, 2),
        ("f8", 1e-8, 2),
        ("f4", 1, 1),
        ("f4", 1e-3, 2),
        ("f4", 0, 2),
    ],
)
def test_a_nearly_perfect_fit_measures_its_residuals_without_a_qr(
    dtype, noise, n_passes, fit_intercept, rng, recorded_passes
):
    X = rng.normal(size=(100_000, 12)).astype(dtype)
    y = (X.astype(float) @ rng.normal(size=12) + rng.normal(0, noise, len(X))).astype(dtype)
    model = LinearRegression(fit_intercept=fit_intercept).fit(X, y)
    design = add_constant(X) if fit_intercept else X.astype(float)
    residuals = y - design @ np.linalg.lstsq(design, y.astype(float))[0]
    expected = np.linalg.norm(residuals) / np.sqrt(len(X) - design.shape[1])
    tolerances = (
        {"rel": 1e-5, "abs": 2**-23 * float(y.std())} if dtype == "f4" else {"rel": 1e-8, "abs": 0}
    )
    assert model.residual_std_ == pytest.approx(expected, **tolerances)
    assert [requests[0].matrix_count for requests in recorded_passes] == [1, 0][:n_passes]


def test_streamed_float32_without_noise_is_read_once(rng):
    X, _, count_reads = make_counting_input()
    X = X.astype(np.float32)
    model = LinearRegression().fit(X, X[:, 0] * 3 + X[:, 4])
    assert model.residual_std_ < 1e-6
    assert count_reads() == 1


def test_only_robust_errors_take_another_pass():
    X, y, count_reads = make_counting_input("frame")
    model = LinearRegression(weight_type="precision").fit(X, y, abs(y))
    assert np.isfinite([*model.summary()["p_value"], model.aic_]).all()
    assert count_reads() == 1
    model.summary(X, y, abs(y), cov_type="HC1")
    model.summary(X, y, abs(y), cov_type="cluster", groups=y.round())
    assert count_reads() == 3


@pytest.mark.parametrize("cov_type", ["nonrobust", "HC1"])
@pytest.mark.parametrize(
    ("make_extra_column", "unidentified"),
    [
        (lambda X: 1e6 * X[:, 0] - X[:, 1], ["x0", "x1", "x3"]),
        (lambda X: 1 - X[:, 0], ["intercept", "x0", "x3"]),
        (lambda X: X[:, 0] * 0 + 7, ["intercept", "x3"]),
        (lambda X: X[:, 0] * 0, ["x3"]),
    ],
)
def test_only_unidentified_coefficients_have_nan_errors(
    make_extra_column, unidentified, cov_type, rng
):
    X, y = make_regression(rng, p=3)
    X[:, 0] *= 1e-5
    extended_X = np.column_stack([X, make_extra_column(X)])
    table = LinearRegression().fit(extended_X, y).summary(extended_X, y, cov_type=cov_type)
    assert list(table.index[table["std_err"].isna()]) == unidentified
    assert table.loc[unidentified].iloc[:, 1:].isna().all(axis=None)
    is_identified = table["std_err"][:4].notna().to_numpy()
    expected = OLS(y, add_constant(X)).fit(cov_type=cov_type).bse
    assert_allclose(table["std_err"][:4][is_identified], expected[is_identified], rtol=1e-7)


@pytest.mark.parametrize("n", [1, 3, 7])
def test_a_fit_without_residual_degrees_of_freedom_has_nan_errors(n, rng):
    model = LinearRegression().fit(*make_regression(rng, n))
    assert model.summary()["std_err"].isna().all()
    assert np.isnan([model.residual_std_, model.f_statistic_, model.adjusted_r_squared_]).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cov_type": "HC9"}, "cov_type must be"),
        ({"cov_type": "HC1", "X": None}, "X=None. Pass the X and y"),
        ({"cov_type": "HC1", "y": None}, "y=None. Pass the X and y"),
        ({"cov_type": "HC1", "sample_weight": 2.0}, "is 400, but it was 200 during fit"),
        ({"cov_type": "HC1", "y": np.full(200, np.nan)}, "target y has missing"),
        ({"cov_type": "cluster"}, "groups require each other"),
        ({"groups": np.arange(200)}, "groups require each other"),
        ({"cov_type": "cluster", "groups": np.ones(200)}, "2 clusters or more"),
        ({"cov_type": "cluster", "groups": np.ones((200, 3))}, "one or two columns"),
        ({"cov_type": "cluster", "groups": np.arange(199)}, "groups has 199"),
        ({"cov_type": "cluster", "groups": [1, 2, None, 3] * 50}, "groups has missing"),
        ({"alpha": 95}, "alpha must be"),
        ({"weight_type": "analytic"}, "weight_type must be"),
    ],
)
def test_invalid_summary_arguments_are_named(options, message, rng):
    X, y = make_regression(rng)
    with pytest.raises(ValueError, match=message):
        LinearRegression().fit(X, y).summary(**{"X": X, "y": y, **options})


def test_a_constrained_fit_has_no_summary(rng):
    with pytest.raises(ValueError, match="positive=False"):
        LinearRegression(positive=True).fit(*make_regression(rng)).summary()


def test_clusters_may_be_named_by_a_feature(rng):
    table = pd.DataFrame({"year": np.arange(60) % 6, "x": rng.normal(size=60)})
    table["y"] = table["x"] + rng.normal(size=60)
    fit = OLS(table["y"], add_constant(table[["year", "x"]])).fit
    expected = fit(cov_type="cluster", cov_kwds={"groups": table["year"]}).bse
    model = LinearRegression().fit(table, "y")
    for arguments in table, make_dask_frame((25, 0, 35), table):
        actual = model.summary(arguments, "y", cov_type="cluster", groups="year")
        assert_allclose(actual["std_err"], expected)


def test_frequencies_that_sum_to_one_point_to_precision_weights():
    model = LinearRegression().fit([[0], [1], [2], [3]], [1, 2, 5, 6], [0.1, 0.2, 0.3, 0.4])
    with pytest.raises(ValueError, match="weight_type='precision'"):
        model.summary()
    for name in "aic_", "residual_std_", "f_statistic_":
        with pytest.raises(ValueError, match=rf"{name} needs sum\(sample_weight\)"):
            getattr(model, name)
    assert 0.9 < model.r_squared_ < 1
    assert model.summary(weight_type="precision")["std_err"].notna().all()
