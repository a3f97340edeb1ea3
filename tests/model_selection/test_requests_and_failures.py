"""Metadata requests route the weights, and one scorer's failure leaves the other scores alone."""

from itertools import product

import dask
import dask.array as da
import numpy as np
import pytest
import sklearn
from numpy.testing import assert_allclose
from sklearn import compose, linear_model, metrics, model_selection, pipeline, preprocessing
from sklearn.exceptions import FitFailedWarning

from dmlstats.compose import make_column_transformer
from dmlstats.linear_model import LogisticRegression, PoissonRegressor, Ridge
from dmlstats.model_selection import GridSearchCV, KFold, cross_val_score
from dmlstats.pipeline import make_pipeline
from dmlstats.preprocessing import StandardScaler

RNG = np.random.default_rng(0)
X = RNG.normal(size=(90, 3))
Y, WEIGHTS = X @ [1, 2, 0] + RNG.normal(size=90), np.exp(2 * X[:, 0])
GRID = {"ridge__alpha": [1, 300]}
DMLSTATS = make_pipeline, make_column_transformer, StandardScaler, Ridge
REFERENCE = (
    pipeline.make_pipeline,
    compose.make_column_transformer,
    preprocessing.StandardScaler,
    linear_model.Ridge,
)


@pytest.fixture(autouse=True)
def metadata_routing():
    with sklearn.config_context(enable_metadata_routing=True), dask.config.set(scheduler="sync"):
        yield


def build_model(library, weights_scaler, weights_fit, weights_score):
    make_steps, make_columns, scaler_class, model_class = library
    scaler = scaler_class().set_fit_request(sample_weight=weights_scaler)
    model = model_class(alpha=30).set_fit_request(sample_weight=weights_fit)
    model.set_score_request(sample_weight=weights_score)
    return make_steps(make_columns((scaler, [0, 1, 2])), model)


@pytest.mark.parametrize("requests", [*product([True, False], repeat=3)][:-1], ids=str)
@pytest.mark.parametrize("is_lazy", [False, True])
def test_a_search_routes_weights_as_scikit_learn_does(requests, is_lazy):
    expected = model_selection.GridSearchCV(build_model(REFERENCE, *requests), GRID, cv=3)
    expected.fit(X, Y, sample_weight=WEIGHTS)
    arrays = [da.from_array(array, 40) if is_lazy else array for array in (X, Y, WEIGHTS)]
    actual = GridSearchCV(build_model(DMLSTATS, *requests), GRID, cv=3).fit(*arrays)
    assert_allclose(*(search.cv_results_["mean_test_score"] for search in (actual, expected)))
    assert_allclose(actual.predict(X), expected.predict(X))
    expected_score = metrics.r2_score(Y, actual.predict(X), sample_weight=WEIGHTS ** requests[2])
    assert_allclose([actual.score(*arrays), actual.best_estimator_.score(*arrays)], expected_score)


@pytest.mark.parametrize("library", [DMLSTATS, REFERENCE], ids=["dmlstats", "scikit-learn"])
@pytest.mark.parametrize("scoring", ["r2", "scorer"])
def test_named_and_callable_scores_can_decline_the_weights(library, scoring):
    model = library[-1]().set_fit_request(sample_weight=True)
    scorer = metrics.get_scorer("r2").set_score_request(sample_weight=False)
    model.set_score_request(sample_weight=scoring == "scorer")
    scoring = scorer if scoring == "scorer" else scoring
    reference = linear_model.Ridge().set_fit_request(sample_weight=True)
    expected = model_selection.cross_val_score(
        reference, X, Y, scoring=scorer, params={"sample_weight": WEIGHTS}
    )
    assert_allclose(cross_val_score(model, X, Y, scoring=scoring, sample_weight=WEIGHTS), expected)


def test_a_request_that_cannot_be_honored_is_an_error():
    with pytest.raises(ValueError, match=r"sample_weight='fit_weight'\) sets an alias"):
        make_pipeline(Ridge().set_fit_request(sample_weight="fit_weight")).fit(X, Y, WEIGHTS)
    model = PoissonRegressor().set_fit_request(offset=False)
    with pytest.raises(ValueError, match="declines the offset"):
        cross_val_score(model, X, abs(Y), offset=X[:, 0])


def fail_to_score(estimator, X, y):
    raise ValueError("This scorer always fails.")


# roc_auc fails on the first fold, which has one class. A callable is scored outside the passes.
@pytest.mark.parametrize("failing_scorer", ["roc_auc", fail_to_score])
def test_a_failing_scorer_changes_no_other_score(failing_scorer):
    labels = np.where(np.arange(90) < 30, 0, Y > 0)
    options = {"param_grid": {"C": [1e-4, 1]}, "cv": KFold(3), "return_train_score": True}
    expected = GridSearchCV(LogisticRegression(), scoring="neg_log_loss", **options).fit(X, labels)
    scoring = {"failing": failing_scorer, "score": "neg_log_loss"}
    search = GridSearchCV(LogisticRegression(), scoring=scoring, refit="score", **options)
    with pytest.warns(FitFailedWarning):
        search.fit(X, labels)
    assert np.isnan(search.cv_results_["split0_test_failing"]).all()
    for name in "mean_test_score", "mean_train_score":
        assert_allclose(search.cv_results_[name], expected.cv_results_[name])
    assert search.best_params_ == expected.best_params_


def test_a_refit_metric_that_always_fails_raises_its_error():
    scoring = {"r2": "r2", "failing": fail_to_score}
    with pytest.raises(ValueError, match="always fails"):
        GridSearchCV(Ridge(), {}, scoring=scoring, refit="failing", error_score=0).fit(X, Y)
