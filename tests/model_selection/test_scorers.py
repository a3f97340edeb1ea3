"""Scorer names, `make_scorer`, callables that return a dict, and `cross_validate`."""

import dask
import numpy as np
import pytest
import scipy.stats
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import linear_model, metrics, model_selection, naive_bayes
from sklearn.exceptions import FitFailedWarning
from sklearn.metrics import make_scorer

from dmlstats.linear_model import Ridge
from dmlstats.model_selection import (
    GridSearchCV,
    KFold,
    RandomizedSearchCV,
    _scorers,
    cross_val_predict,
    cross_val_score,
    cross_validate,
)
from dmlstats.naive_bayes import GaussianNB
from dmlstats.pipeline import make_pipeline
from dmlstats.preprocessing import StandardScaler
from tests.input_formats import compute_to_host, make_dask_frame, make_frame

RNG = np.random.default_rng(0)
X = RNG.normal(size=(60, 4))
Y = 9 + X @ [1, 2, 0, 0] + RNG.normal(size=60)
LABELS, WEIGHTS = np.where(Y > 9, "high", "low"), RNG.integers(1, 4, 60).astype(float)


@pytest.fixture(autouse=True)
def synchronous_scheduler():
    with dask.config.set(scheduler="sync"):
        yield


def create_frame(y):
    return make_dask_frame((25, 0, 35), make_frame(X).assign(y=y))


def compute_cost(y_true, y_proba, unit_cost):
    return unit_cost * np.where(np.asarray(y_true) == "high", 1 - y_proba, y_proba).sum()


def assert_same_scores(actual, expected):
    assert actual.keys() == expected.keys()
    for key in expected.keys() - {"fit_time", "score_time"}:
        assert_allclose(actual[key], expected[key], rtol=1e-7, err_msg=key)


def test_scorers_of_our_metrics_share_one_pass(recorded_passes):
    scoring = {
        "brier": make_scorer(
            metrics.brier_score_loss, response_method="predict_proba", pos_label="high"
        ),
        "f2": make_scorer(metrics.fbeta_score, beta=2, pos_label="high"),
        "precision": make_scorer(
            metrics.average_precision_score, response_method="predict_proba", pos_label="high"
        ),
        "correlation": "matthews_corrcoef",
    }
    options = {"scoring": scoring, "cv": 3, "return_train_score": True}
    expected = model_selection.cross_validate(naive_bayes.GaussianNB(), X, LABELS, **options)
    assert_same_scores(cross_validate(GaussianNB(), X, LABELS, **options), expected)
    assert len(recorded_passes) == 2
    assert_same_scores(cross_validate(GaussianNB(), create_frame(LABELS), "y", **options), expected)


def test_other_metrics_get_computed_predictions_of_dask_input():
    cost = make_scorer(
        compute_cost, response_method="predict_proba", greater_is_better=False, unit_cost=3
    )
    options = {"scoring": {"cost": cost, "rand": "adjusted_rand_score", "auc": "roc_auc"}, "cv": 2}
    expected = model_selection.cross_validate(naive_bayes.GaussianNB(), X, LABELS, **options)
    assert_same_scores(cross_validate(GaussianNB(), create_frame(LABELS), "y", **options), expected)


def test_predictions_that_would_not_fit_in_memory_are_refused(monkeypatch):
    monkeypatch.setattr(_scorers, "get_memory_limit", lambda: 100)
    monkeypatch.setattr("dmlstats._engine.core.resources._MAX_UNCHECKED_BYTES", 0)
    with pytest.raises(ValueError, match="takes all 30 predictions at once"):
        cross_val_score(Ridge(), create_frame(Y), "y", scoring="neg_median_absolute_error", cv=2)


def test_a_metric_is_not_a_scorer():
    with pytest.raises(ValueError, match=r"Pass make_scorer\(r2_score\)"):
        cross_val_score(Ridge(), X, Y, scoring=metrics.r2_score)


def compute_errors(model, X, y):
    errors = abs(np.asarray(model.predict(X)) - np.asarray(y))
    return {"largest": -errors.max(), "mean": -errors.mean()}


def test_a_callable_may_return_a_dict_of_scores():
    options = {"scoring": compute_errors, "refit": "mean", "cv": 2, "error_score": -9}
    expected = model_selection.GridSearchCV(linear_model.Ridge(), {"alpha": [1, 50]}, **options)
    expected.fit(X, Y)
    search = GridSearchCV(Ridge(), {"alpha": [-1, 1, 50]}, **options)
    with pytest.warns(FitFailedWarning, match="2 fits failed"):
        search.fit(create_frame(Y), "y")
    assert search.multimetric_
    for key in "mean_test_largest", "mean_test_mean":
        assert_allclose(search.cv_results_[key], [-9, *expected.cv_results_[key]])
    assert search.score(create_frame(Y), "y") == pytest.approx(expected.score(X, Y))


def test_cross_validate_returns_estimators_and_indices(on_cluster):
    options = {"cv": 3, "return_estimator": True, "return_indices": True}
    expected = model_selection.cross_validate(linear_model.Ridge(), X, Y, **options)
    actual = cross_validate(Ridge(), create_frame(Y).persist(), "y", **options)
    assert_allclose(*([model.coef_ for model in each["estimator"]] for each in (actual, expected)))
    assert_array_equal(dask.compute(*actual["indices"]["test"]), expected["indices"]["test"])
    assert (actual["fit_time"] > 0).all()


def test_weights_in_params_count_only_in_the_fits():
    params = {"sample_weight": WEIGHTS}
    expected = model_selection.cross_val_score(linear_model.Ridge(), X, Y, cv=2, params=params)
    assert_allclose(cross_val_score(Ridge(), X, Y, cv=2, params=params), expected)
    params = {"ridge__sample_weight": WEIGHTS}
    actual = cross_val_score(make_pipeline(Ridge()), create_frame(Y), "y", cv=2, params=params)
    assert_allclose(actual, expected)


def test_a_randomized_search_draws_scikit_learns_candidates():
    options = {"n_iter": 4, "cv": 3, "random_state": 0}
    space = {"alpha": scipy.stats.loguniform(0.1, 100)}
    expected = model_selection.RandomizedSearchCV(linear_model.Ridge(), space, **options).fit(X, Y)
    actual = RandomizedSearchCV(Ridge(), space, **options).fit(create_frame(Y), "y")
    assert list(actual.cv_results_) == list(expected.cv_results_)
    assert actual.cv_results_["params"] == expected.cv_results_["params"]
    assert actual.best_score_ == pytest.approx(expected.best_score_)


def test_out_of_fold_predictions_are_scikit_learns(input_format):
    cv, weights = KFold(3, shuffle=True, random_state=0), input_format(X, WEIGHTS)[1]
    expected = model_selection.cross_val_predict(
        linear_model.Ridge(), X, Y, cv=cv, params={"sample_weight": WEIGHTS}
    )
    features, y = input_format(X, Y)
    actual = cross_val_predict(Ridge(), features, y, cv=cv, sample_weight=weights)
    assert dask.is_dask_collection(actual) == dask.is_dask_collection(features)
    assert_allclose(compute_to_host(actual), expected, rtol=1e-5)


@pytest.mark.filterwarnings("ignore:Number of classes in training fold")
@pytest.mark.filterwarnings("ignore:A training set lacks")
@pytest.mark.parametrize("method", ["predict", "predict_proba", "predict_log_proba"])
def test_a_class_that_a_training_set_lacks_is_never_predicted(method):
    labels, options = (
        np.where(np.arange(60) < 5, "early", LABELS),
        {"cv": KFold(3), "method": method},
    )
    expected = model_selection.cross_val_predict(naive_bayes.GaussianNB(), X, labels, **options)
    model = make_pipeline(StandardScaler(), GaussianNB())
    actual = cross_val_predict(model, create_frame(labels), "y", **options).compute()
    assert_array_equal(actual.index, create_frame(labels).index.compute())
    if method == "predict":
        assert_array_equal(actual, expected)
    else:
        assert list(actual.columns) == ["early", "high", "low"]
        assert_allclose(actual, expected, rtol=1e-5, atol=1e-7)


def test_out_of_fold_predictions_need_a_partition():
    with pytest.raises(ValueError, match="exactly one test set"):
        cross_val_predict(Ridge(), X, Y, cv=model_selection.TimeSeriesSplit(2))
