"""scikit-learn's parameters of the linear models, and the habits that come with them."""

import dask.array as da
import numpy as np
import pandas as pd
import pytest
import sklearn.linear_model
import statsmodels.api as sm
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.base import clone
from sklearn.callback import FitCallback
from sklearn.metrics import log_loss

import dmlstats
from dmlstats._engine.core import progress, resources
from dmlstats._engine.executors import spmd
from dmlstats._solvers.glm import driver
from dmlstats.discriminant_analysis import LinearDiscriminantAnalysis
from dmlstats.linear_model import (
    ElasticNet,
    Lasso,
    LinearRegression,
    LogisticRegression,
    PoissonRegressor,
    Ridge,
    RidgeCV,
    enet_path,
)
from tests.input_formats import compute_to_host, make_dask_array, make_dask_frame, to_gpu

RNG = np.random.default_rng(0)
X = RNG.normal(size=(90, 4)) + np.array([0, 1, 2, 3])
SCORES = (X - X.mean(axis=0)) @ [1, -1, 0.5, 0]
Y = SCORES + RNG.normal(size=90)
LABELS, COUNTS, WEIGHTS = (Y > 0) * 1, RNG.poisson(np.exp(SCORES / 2)), RNG.integers(0, 4, 90)
LENGTHS = 30, 0, 60


@pytest.fixture(params=["Newton", "L-BFGS"])
def glm_method(request, monkeypatch):
    if request.param == "L-BFGS":
        monkeypatch.setattr(driver, "_is_newton_cheaper", lambda objective: False)


class LossRecorder(FitCallback):
    def __init__(self, max_iterations=np.inf):
        self.max_iterations, self.losses = max_iterations, []

    def on_fit_task_end(self, estimator, context, *, X=None, y=None, fitted_estimator=None):
        if context.task_name == "iteration":
            probabilities = compute_to_host(fitted_estimator.predict_proba(X))
            self.losses.append(log_loss(LABELS, probabilities))
        return len(self.losses) >= self.max_iterations


def test_alpha_is_the_inverse_of_c():
    expected = sklearn.linear_model.LogisticRegression(alpha=4, tol=1e-10).fit(X, LABELS).coef_
    for model in LogisticRegression(alpha=4), LogisticRegression(C=0.25):
        assert_allclose(model.fit(X, LABELS).coef_, expected, atol=1e-4)
    with pytest.raises(ValueError, match=r"either alpha=4 or C=0\.5"):
        LogisticRegression(alpha=4, C=0.5).fit(X, LABELS)


@pytest.mark.filterwarnings("ignore:.*deprecated:FutureWarning")
@pytest.mark.parametrize("convert", [np.asarray, sparse.csr_array, da.from_array])
def test_liblinear_penalizes_the_intercept(convert):
    options = {"solver": "liblinear", "intercept_scaling": 0.5, "tol": 1e-8}
    expected = sklearn.linear_model.LogisticRegression(**options).fit(X, LABELS)
    model = LogisticRegression(**options).fit(convert(X), LABELS)
    assert_allclose(model.intercept_, expected.intercept_, atol=1e-6)
    assert_allclose(model.predict_proba(X), expected.predict_proba(X), atol=1e-6)
    with pytest.raises(ValueError, match="does not support multiclass"):
        model.fit(X, COUNTS % 3)


def test_an_l1_penalty_of_a_glm_gives_the_optimum(glm_method):
    reference = sm.GLM(COUNTS, sm.add_constant(X), sm.families.Poisson())
    expected = reference.fit_regularized(
        alpha=[0, *[0.2] * 4], L1_wt=0.75, cnvrg_tol=1e-13, maxiter=999
    )
    model = PoissonRegressor(alpha=0.2, l1_ratio=0.75).fit(make_dask_array(LENGTHS, X), COUNTS)
    assert_allclose([model.intercept_, *model.coef_], expected.params, atol=2e-4)
    assert model.coef_[3] == 0


@pytest.mark.parametrize(
    ("model", "y"),
    [
        (LogisticRegression(), LABELS),
        (LogisticRegression(), COUNTS % 3),
        (PoissonRegressor(), COUNTS),
    ],
)
def test_a_warm_start_saves_iterations_and_keeps_the_optimum(glm_method, model, y):
    cold = clone(model).fit(X, y)
    warm = clone(model).set_params(warm_start=True, tol=1e-8).fit(X, y).set_params(tol=1e-4)
    assert warm.fit(X, y).n_iter_ < cold.n_iter_
    assert_allclose(warm.coef_, cold.coef_, atol=1e-4)
    warm.coef_ = warm.coef_ + 1e4  # The null model replaces a start that is worse.
    assert_allclose(warm.fit(X, y).coef_, cold.coef_, atol=1e-4)
    assert_allclose(warm.fit(X[:, :2], y).coef_, cold.fit(X[:, :2], y).coef_, atol=1e-4)


def test_coordinate_descent_starts_from_initial_coefficients():
    model = ElasticNet(0.1, warm_start=True).fit(X, Y)
    assert model.fit(X, Y).n_iter_ == 0
    expected = sklearn.linear_model.ElasticNet(0.3, tol=1e-12).fit(X, Y).coef_
    assert_allclose(model.set_params(alpha=0.3).fit(X, Y).coef_, expected, atol=1e-8)
    expected = sklearn.linear_model.enet_path(X, Y, alphas=[0.3, 0.1], tol=1e-12)[1]
    assert_allclose(enet_path(X, Y, alphas=[0.3, 0.1], coef_init=[5] * 4)[1], expected, atol=1e-8)


def test_a_path_and_liblinear_take_gpu_rows(cuda):
    assert_allclose(enet_path(to_gpu(X), to_gpu(Y))[1], enet_path(X, Y)[1], atol=1e-9)
    model = LogisticRegression(solver="liblinear")
    with pytest.warns(FutureWarning, match="'liblinear' was deprecated"):
        expected, actual = (clone(model).fit(rows, LABELS).coef_ for rows in (X, to_gpu(X)))
    assert_allclose(actual, expected, atol=1e-6)


def test_callbacks_see_each_iteration_on_a_cluster_and_can_stop_the_fit(on_cluster, glm_method):
    tables = make_dask_array(LENGTHS, X).persist(), make_dask_array(LENGTHS, LABELS).persist()
    model = LogisticRegression(alpha=0).set_callbacks(recorder := LossRecorder(2)).fit(*tables)
    assert model.n_iter_ == len(recorder.losses) == 2
    assert recorder.losses[0] > recorder.losses[1]
    assert_allclose(log_loss(LABELS, model.predict_proba(X)), recorder.losses[1])


def test_callbacks_do_not_change_the_fit(glm_method):
    model = LogisticRegression().set_callbacks(recorder := LossRecorder()).fit(X, LABELS)
    assert_array_equal(model.coef_, LogisticRegression().fit(X, LABELS).coef_)
    assert model.n_iter_ == len(recorder.losses)


@pytest.mark.parametrize("cls", [LogisticRegression, LinearDiscriminantAnalysis])
def test_a_classifier_predicts_from_assigned_coefficients(cls):
    model = cls()
    model.coef_, model.intercept_, model.classes_ = [[2.0, -1.0]], [0.5], ["no", "yes"]
    frame = pd.DataFrame({"a": [1.0, 0, -1], "b": [0.0, 3, -4]})
    assert model.predict(frame.to_numpy()).tolist() == ["yes", "no", "yes"]
    model.feature_names_in_ = ["a", "b"]
    lazy = make_dask_frame((1, 2), frame[["b", "a"]])
    assert_allclose(model.decision_function(lazy).compute(), [2.5, -2.5, 2.5])
    assert_allclose(model.predict_proba(lazy)["yes"].compute(), 1 / (1 + np.exp([-2.5, 2.5, -2.5])))
    with pytest.raises(ValueError, match="3 features"):
        model.predict(np.ones((1, 3)))


@pytest.mark.parametrize(
    ("cls", "inverse_link"), [(Ridge, np.asarray), (Lasso, np.asarray), (PoissonRegressor, np.exp)]
)
def test_a_regressor_predicts_from_assigned_coefficients(cls, inverse_link):
    model = cls()
    model.coef_, model.intercept_ = np.array([1, 0, -1, 0.5]), 2
    expected = inverse_link(X @ model.coef_ + 2)
    assert_allclose(model.predict(make_dask_array(LENGTHS, X)).compute(), expected)
    assert model.score(X, expected) == pytest.approx(1)


def test_sparse_coefficients_give_the_same_predictions():
    model = LogisticRegression(alpha=9, l1_ratio=1).fit(X, LABELS)
    coef, expected = model.coef_, model.predict_proba(X)
    assert model.sparsify().coef_.nnz == np.count_nonzero(coef) < 4
    assert_array_equal(model.predict_proba(X), expected)
    assert_array_equal(model.densify().coef_, coef)


@pytest.mark.parametrize("y", [Y, np.column_stack([Y, COUNTS])], ids=["flat", "two targets"])
@pytest.mark.parametrize(
    "options",
    [
        {"store_cv_results": True},
        {"store_cv_results": True, "scoring": "neg_mean_absolute_error"},
        {"scoring": "neg_median_absolute_error", "cv": 3, "fit_intercept": False},
        {"scoring": "explained_variance", "cv": 3},
    ],
    ids=str,
)
def test_ridge_cv_gathers_held_out_predictions(y, options):
    alphas, weights = [0.1, 10, 1000], WEIGHTS + 1
    options = {**options, "alpha_per_target": y.ndim == 2 and "cv" not in options}
    expected = sklearn.linear_model.RidgeCV(alphas, **options).fit(X, y, weights)
    model = RidgeCV(alphas, **options).fit(make_dask_array(LENGTHS, X), y, weights)
    assert_array_equal(model.alpha_, expected.alpha_)
    assert_allclose(model.best_score_, expected.best_score_, rtol=1e-9)
    if "store_cv_results" in options:
        assert_allclose(model.cv_results_, expected.cv_results_, rtol=1e-7)


def test_cv_results_keep_rows_of_weight_zero_on_a_gpu(cuda):
    model = RidgeCV([1.0], scoring="r2", store_cv_results=True)
    results = model.fit(to_gpu(X), to_gpu(Y), to_gpu(WEIGHTS)).cv_results_
    for row in WEIGHTS.argmin(), WEIGHTS.argmax():
        reference = sklearn.linear_model.Ridge().fit(X, Y, WEIGHTS * (np.arange(90) != row))
        assert_allclose(results[row], reference.predict(X[[row]]))


def test_held_out_predictions_that_cannot_fit_are_rejected(monkeypatch):
    monkeypatch.setattr(resources, "get_memory_limit", lambda client: 2**26)
    with pytest.raises(ValueError, match="Gathering the predictions of 90 rows for 100000 alphas"):
        RidgeCV(np.ones(10**5), store_cv_results=True).fit(X, Y)


def test_n_jobs_and_verbose_last_for_one_fit(monkeypatch, two_threads):
    observed, create_runner = [], spmd.PassRunner

    def record_resources(thread_count, *arguments):
        observed.append((thread_count, progress.get_current_progress().is_shown))
        return create_runner(thread_count, *arguments)

    monkeypatch.setattr(spmd, "PassRunner", record_resources)
    for n_jobs in 1, -2, 99, None:
        LinearRegression(n_jobs=n_jobs).fit(X, Y)
    for verbose in 1, 0:
        PoissonRegressor(verbose=verbose).fit(X, COUNTS)
    assert observed == [(1, False), (1, False), (2, False), (2, False), (2, True), (2, False)]
    assert dmlstats.get_num_threads() == 2
    with pytest.raises(ValueError, match=r"'n_jobs' parameter of LinearRegression.*got 0"):
        LinearRegression(n_jobs=0).fit(X, Y)
