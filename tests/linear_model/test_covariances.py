"""Covariances, tests, intervals and likelihoods, against statsmodels."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import sparse
from statsmodels.discrete.discrete_model import MNLogit
from statsmodels.genmod import families
from statsmodels.genmod.generalized_linear_model import GLM
from statsmodels.regression.linear_model import OLS, WLS

from dmlstats.linear_model import (
    GammaRegressor,
    LinearRegression,
    LogisticRegression,
    PoissonRegressor,
    TweedieRegressor,
)
from dmlstats.pipeline import make_pipeline
from dmlstats.preprocessing import StandardScaler
from tests.input_formats import (
    compute_to_host,
    make_dask_array,
    make_dask_frame,
    make_frame,
    to_gpu,
)
from tests.linear_model.problems import make_counting_input
from tests.linear_model.test_inference import add_constant, assert_same_table

pytestmark = pytest.mark.filterwarnings("ignore::statsmodels.tools.sm_exceptions.DomainWarning")

ROW_COUNT = 150
CONSTRAINTS = np.array([[0, 1, -1, 0], [1, 0, 0, 2.0]]), np.array([0.1, 0.5])
EXACT = {"alpha": 0, "tol": 1e-10}
LOG = families.links.Log()
GLMS = {
    "logistic": (LogisticRegression(C=np.inf, tol=1e-10), families.Binomial()),
    "Poisson": (PoissonRegressor(**EXACT), families.Poisson()),
    "gamma": (GammaRegressor(**EXACT), families.Gamma(LOG)),
    "normal": (TweedieRegressor(**EXACT), families.Gaussian()),
    "normal, log link": (TweedieRegressor(link="log", **EXACT), families.Gaussian(LOG)),
    "compound": (TweedieRegressor(power=1.5, **EXACT), families.Tweedie(LOG, 1.5)),
    "inverse Gaussian": (TweedieRegressor(power=3, **EXACT), families.InverseGaussian(LOG)),
    "gamma, identity link": (
        TweedieRegressor(power=2, link="identity", **EXACT),
        families.Gamma(families.links.Identity()),
    ),
}


@pytest.fixture
def X(rng):
    return rng.uniform(-1, 1, (ROW_COUNT, 3)) + np.array([0, 5, 0])


@pytest.fixture
def y(X, rng):
    return X @ [1, 0.5, 0] + rng.normal(size=ROW_COUNT) * (1 + X[:, 0])


@pytest.fixture
def clusters(rng):
    return rng.integers(0, [15, 20], (ROW_COUNT, 2))


def list_covariances(clusters, rows=slice(None), robust_types=("HC0", "HC1", "HC2", "HC3")):
    """Return pairs of our options and statsmodels', which gets the `rows` of the data."""
    pairs = [({"cov_type": name},) * 2 for name in ("nonrobust", *robust_types)]
    return pairs + [
        (
            {"cov_type": "cluster", "groups": groups},
            {"cov_type": "cluster", "cov_kwds": {"groups": groups[rows]}},
        )
        for groups in (clusters[:, 0], clusters)
    ]


def assert_same_inference(inference, expected, rtol):
    assert_same_table(inference.summary(), expected, rtol)
    assert_allclose(inference.cov_params(), expected.cov_params(), rtol)
    for actual, test in [
        (inference.wald_test(CONSTRAINTS), expected.wald_test(CONSTRAINTS, scalar=True)),
        (inference.f_test(CONSTRAINTS), expected.f_test(CONSTRAINTS)),
    ]:
        assert_allclose(actual[:2], [test.statistic, test.pvalue], rtol)
    assert_allclose(
        inference.t_test(CONSTRAINTS), expected.t_test(CONSTRAINTS).summary_frame(), rtol
    )


@pytest.mark.parametrize("weight_type", ["frequency", "precision"])
def test_each_least_squares_covariance_gives_the_same_tests(weight_type, X, y, clusters, rng):
    weights = rng.integers(0, 4, ROW_COUNT)
    rows = np.repeat(np.arange(ROW_COUNT), weights if weight_type == "frequency" else weights > 0)
    reference = WLS(y[rows], add_constant(X[rows]), weights[rows] ** (weight_type == "precision"))
    model = LinearRegression(weight_type=weight_type).fit(X, y, weights)
    for options, reference_options in list_covariances(clusters, rows):
        inference = model.compute_inference(X, y, weights, **options)
        expected = reference.fit(**reference_options)
        assert_same_inference(inference, expected, 1e-7)
        prediction = expected.get_prediction(add_constant(X[:5] + 1), weights=2)
        actual = inference.predict_interval(X[:5] + 1, alpha=0.1, sample_weight=2.0)
        assert_allclose(actual, prediction.summary_frame(0.1))


@pytest.mark.parametrize("name", GLMS)
def test_each_glm_has_the_same_covariances_intervals_and_likelihood(name, X, clusters, rng):
    model, family = GLMS[name]
    y, weights = rng.gamma(4, 1 + X[:, 0] / 3), rng.integers(0, 3, ROW_COUNT)
    y = {"logistic": y > 4, "Poisson": y.round(), "compound": y * (y > 2)}.get(name, y) * 1.0
    offset = None if name == "logistic" else rng.uniform(0, 0.2, ROW_COUNT)
    arguments, rows = (
        {} if offset is None else {"offset": offset},
        np.arange(ROW_COUNT).repeat(weights),
    )
    model.fit(X, y, weights, **arguments)
    reference = GLM(
        y[rows], add_constant(X[rows]), family, offset if offset is None else offset[rows]
    )
    for options, reference_options in list_covariances(clusters, rows, ("HC0", "HC1")):
        expected = reference.fit(tol=1e-13, tol_criterion="params", **reference_options)
        inference = model.compute_inference(X, y, weights, **options, **arguments)
        assert_same_inference(inference, expected, 1e-5)
    prediction = expected.get_prediction(add_constant(X), **arguments).summary_frame()
    assert_allclose(inference.predict_interval(X, **arguments), prediction, 1e-6)
    criteria = expected.llf, expected.aic, expected.bic_llf
    assert_allclose(model.compute_likelihood(X, y, weights), criteria, 1e-8)
    if name == "compound":
        with pytest.raises(AttributeError, match="Call compute_likelihood"):
            model.aic_  # noqa: B018
    else:
        assert_allclose([model.log_likelihood_, model.aic_, model.bic_], criteria, 1e-8)


def test_a_multinomial_has_a_joint_covariance_that_counts_class_weights(X, y, clusters):
    codes = np.digitize(y, [2, 3])
    labels, rows = np.array(["a", "b", "c"])[codes], np.arange(ROW_COUNT).repeat(1 + (codes == 1))
    model = LogisticRegression(C=np.inf, tol=1e-10, class_weight={"b": 2}).fit(X, labels)
    for options, reference_options in list_covariances(clusters, rows, ["HC0"]):
        expected = MNLogit(codes[rows], add_constant(X[rows])).fit(disp=0, **reference_options)
        assert_allclose(model.cov_params(X, labels, **options), expected.cov_params(), 1e-5)
    assert_allclose([model.aic_, model.bic_], [expected.aic, expected.bic])
    assert model.wald_test("`b:x0` = `c:x0`") == model.wald_test([0, 1, 0, 0, 0, -1, 0, 0])
    with pytest.raises(TypeError, match="more than two classes"):
        model.predict_interval(X)
    with pytest.raises(ValueError, match="label 'd', which is not in classes_"):
        model.summary(X, np.char.replace(labels, "c", "d"), cov_type="HC0")


def check_input_format(convert, X, y, clusters):
    counts = np.round(abs(y))
    for model, reference, target in [
        (LinearRegression(), OLS(y, add_constant(X)), y),
        (
            GammaRegressor(**EXACT),
            GLM(1 + counts, add_constant(X), families.Gamma(LOG)),
            1 + counts,
        ),
        (PoissonRegressor(**EXACT), GLM(counts, add_constant(X), families.Poisson()), counts),
        (
            LogisticRegression(C=np.inf, tol=1e-10),
            GLM(y > 2, add_constant(X), families.Binomial()),
            y > 2,
        ),
    ]:
        data = convert(X), convert(target)
        expected = reference.fit(cov_type="HC3", tol=1e-13)
        assert model.fit(*data).aic_ == pytest.approx(expected.aic)
        inference = model.compute_inference(*data, cov_type="HC3")
        intervals = compute_to_host(inference.predict_interval(data[0]))
        assert_allclose(intervals, expected.get_prediction(add_constant(X)).summary_frame(), 1e-5)
        actual = model.cov_params(*data, cov_type="cluster", groups=[*map(convert, clusters.T)])
        expected = reference.fit(cov_type="cluster", cov_kwds={"groups": clusters}, tol=1e-13)
        assert_allclose(actual, expected.cov_params(), 1e-5)


def test_inference_on_a_cluster(X, y, clusters, on_cluster):
    check_input_format(
        lambda values: make_dask_array((60, 0, 90), values).persist(), X, y, clusters
    )


def test_inference_on_a_gpu(X, y, clusters, cuda):
    check_input_format(to_gpu, X, y, clusters)


def test_two_way_clusters_may_be_named_columns_and_follow_a_pipeline(X, y, clusters):
    frame = make_frame(X).assign(y=y, firm=clusters[:, 0].astype(str), year=clusters[:, 1])
    expected = OLS(y, add_constant(X)).fit(cov_type="cluster", cov_kwds={"groups": clusters})
    lazy, options = make_dask_frame((60, 0, 90), frame), {"cov_type": "cluster"}
    model = LinearRegression().fit(X_named := frame.drop(columns=["firm", "year"]), "y")
    assert_same_table(model.summary(lazy, "y", groups=["firm", "year"], **options), expected)
    pipeline = make_pipeline(StandardScaler(), LinearRegression()).fit(X_named, "y")
    table = pipeline.summary(frame, "y", groups=["firm", "year"], **options)
    assert_allclose(table["statistic"][1:], expected.tvalues[1:])
    with pytest.raises(ValueError, match=r"2 clusters or more, but groups\[1\] has only 1"):
        model.summary(frame.assign(year=3), "y", groups=["firm", "year"], **options)


def test_robust_errors_take_one_read_and_intervals_are_lazy():
    X, y, count_reads = make_counting_input("frame")
    inference = LinearRegression().fit(X, y).compute_inference(X, y, cov_type="HC3")
    intervals = inference.predict_interval(X)
    assert count_reads() == 2
    assert [*intervals.columns] == ["mean", "std_err", "ci_low", "ci_high", "pi_low", "pi_high"]


def test_hypotheses_may_be_text_names_or_matrices(X, y):
    model = LinearRegression().fit(pd.DataFrame(X, columns=["a", "b", "c d"]), y)
    assert_allclose(
        model.f_test("a - b = 0.1, intercept + 2 * `c d` = 0.5"), model.f_test(CONSTRAINTS)
    )
    assert model.f_test(["a", "b", "c d"]).statistic == pytest.approx(model.f_statistic_)
    assert_allclose(model.f_test("a = 0, b = 0, a = b"), model.f_test(["a", "b"]))
    for hypothesis in "z = 0", "a * b = 0", "a = ", [1, 2], [], np.zeros(4), "__import__('os')":
        with pytest.raises(ValueError, match="hypothesis="):
            model.wald_test(hypothesis)
    with pytest.raises(TypeError, match=r"alpha=0\.1"):
        model.conf_int(0.1)


def test_several_targets_need_a_target_except_for_the_table(X, y):
    model = LinearRegression().fit(X, pd.DataFrame({"u": X[:, 0] ** 2, "v": y}))
    assert_allclose(model.cov_params(target="v"), OLS(y, add_constant(X)).fit().cov_params())
    assert_allclose(model.conf_int().loc["v"], model.conf_int(target="v"))
    with pytest.raises(ValueError, match="Pass target="):
        model.cov_params()


@pytest.mark.parametrize("model", [LinearRegression(), PoissonRegressor(**EXACT)])
def test_only_unidentified_combinations_are_nan(model, X, y):
    y, dummies = np.round(abs(y)), np.eye(3)[np.arange(ROW_COUNT) % 3]
    reduced = pickle.loads(pickle.dumps(model.fit(np.column_stack([X, dummies[:, 1:]]), y)))
    design = sparse.csr_array(np.column_stack([X, dummies]))
    model.fit(design, y)
    assert_allclose(model.f_test("x4 = x3, x5 = x3"), reduced.f_test(["x3", "x4"]), 1e-6)
    assert np.isnan(model.wald_test("x3").pvalue)
    assert model.cov_params()["x0"].isna().tolist() == [True, False, False, False, True, True, True]
    expected = reduced.predict_interval(np.column_stack([X, dummies[:, 1:]]))
    assert_allclose(model.predict_interval(design), expected, 1e-6)
    assert model.predict_interval(np.zeros((1, 6)))["std_err"].isna().all()


def test_more_constraints_than_clusters_give_nan(X, y):
    options = {"cov_type": "cluster", "groups": np.arange(ROW_COUNT) % 3}
    inference = LinearRegression().fit(X, y).compute_inference(X, y, **options)
    assert np.isfinite(inference.wald_test(["x0", "x1"]).pvalue)
    assert np.isnan(inference.wald_test(["x0", "x1", "x2"]).pvalue)


def test_a_row_with_leverage_one_does_not_affect_other_errors(X, y):
    design = np.column_stack([X, np.arange(ROW_COUNT) == 0])
    table = LinearRegression().fit(design, y).summary(design, y, cov_type="HC3")
    assert_allclose(table["std_err"][:4], OLS(y[1:], add_constant(X[1:])).fit(cov_type="HC3").bse)


def test_a_glm_stored_without_its_covariance_keeps_its_table(X, y):
    model = PoissonRegressor(alpha=0).fit(X, abs(y))
    state, old_model = model.__getstate__(), object.__new__(PoissonRegressor)
    del state["fields"]["statistics"]
    old_model.__setstate__(state)
    assert_allclose(old_model.summary(), model.summary())
    with pytest.raises(ValueError, match="Fit it again"):
        old_model.cov_params()
