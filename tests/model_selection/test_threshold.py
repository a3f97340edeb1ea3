import dask
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import discriminant_analysis, metrics, model_selection

from dmlstats.discriminant_analysis import LinearDiscriminantAnalysis
from dmlstats.model_selection import TunedThresholdClassifierCV, cross_val_score
from dmlstats.pipeline import make_pipeline
from dmlstats.preprocessing import StandardScaler
from tests.input_formats import make_dask_frame, make_frame

RNG = np.random.default_rng(0)
X = RNG.normal(size=(90, 2))
Y = np.where(X[:, 0] + RNG.normal(size=90) > 0.8, "ill", "well")
FRAME = make_dask_frame((40, 0, 50), make_frame(X).assign(y=Y))
REFERENCE = discriminant_analysis.LinearDiscriminantAnalysis


def compute_gain(y_true, y_pred, pos_label):
    return (5 * (y_true == pos_label) - 1)[y_pred == pos_label].sum()


@pytest.mark.parametrize(
    "options",
    [
        {"thresholds": 9},
        {"scoring": metrics.make_scorer(metrics.f1_score, pos_label="ill"), "thresholds": 9},
        {
            "scoring": metrics.make_scorer(compute_gain, pos_label="ill"),
            "response_method": "decision_function",
            "thresholds": [-2, -1.2, 0, 0.5],
        },
    ],
)
def test_thresholds_and_predictions_are_scikit_learns(options):
    options |= {"cv": 3, "store_cv_results": True}
    expected = model_selection.TunedThresholdClassifierCV(REFERENCE(), **options).fit(X, Y)
    actual = TunedThresholdClassifierCV(LinearDiscriminantAnalysis(), **options).fit(FRAME, "y")
    for key, values in expected.cv_results_.items():
        assert_allclose(actual.cv_results_[key], values, atol=1e-9)
    assert actual.best_threshold_ == pytest.approx(expected.best_threshold_)
    assert_array_equal(actual.predict(FRAME).compute(), expected.predict(X))
    assert actual.score(FRAME, "y") == pytest.approx(expected.score(X, Y))


def test_weights_repeat_rows_for_a_fitted_estimator():
    weights, options = np.arange(90) % 3 + 1, {"cv": "prefit", "refit": False, "thresholds": 7}
    expected = model_selection.TunedThresholdClassifierCV(REFERENCE().fit(X, Y), **options)
    expected.fit(X.repeat(weights, axis=0), Y.repeat(weights))
    actual = TunedThresholdClassifierCV(LinearDiscriminantAnalysis().fit(X, Y), **options)
    assert actual.fit(X, Y, weights).best_score_ == pytest.approx(expected.best_score_)


def test_it_is_a_last_step_inside_cross_validation():
    options = {"cv": 2, "thresholds": 5}
    reference = model_selection.TunedThresholdClassifierCV(REFERENCE(), **options)
    tuned = TunedThresholdClassifierCV(LinearDiscriminantAnalysis(), **options)
    with dask.config.set(scheduler="sync"):
        actual = cross_val_score(make_pipeline(StandardScaler(), tuned), FRAME, "y", cv=2)
    assert_allclose(actual, model_selection.cross_val_score(reference, X, Y, cv=2))
