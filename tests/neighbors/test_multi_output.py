"""`KNeighborsClassifier` with several label columns, against scikit-learn."""

import pickle

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import sklearn.model_selection
import sklearn.neighbors
from numpy.testing import assert_allclose, assert_array_equal

from dmlstats.model_selection import GridSearchCV, cross_validate
from dmlstats.neighbors import KNeighborsClassifier
from dmlstats.pipeline import make_pipeline
from dmlstats.preprocessing import MaxAbsScaler

FEATURES, TARGETS = ["a", "b"], ["u", "v"]


@pytest.fixture
def frame(rng):
    frame = pd.DataFrame(rng.uniform(-1, 1, (60, 2)), columns=FEATURES)
    return frame.assign(u=(frame["a"] > 0) * 1, v=(frame["a"] > frame["b"]) * 1)


@pytest.mark.parametrize("is_lazy", [False, True])
def test_predictions_are_scikit_learns(frame, rng, is_lazy):
    frame = frame.sort_values("a").assign(v=rng.choice([3, 5, 9], 60), constant=7)
    targets, weights = [*TARGETS, "constant"], rng.random(60)
    reference = sklearn.neighbors.KNeighborsClassifier(4).fit(frame[FEATURES], frame[targets])
    table = dd.from_pandas(frame, 3, sort=False) if is_lazy else frame
    model = KNeighborsClassifier(4).fit(table, targets)
    for fitted in model, pickle.loads(pickle.dumps(model)):
        assert_array_equal(fitted.predict(table), reference.predict(frame[FEATURES]))
    expected = reference.predict_proba(frame[FEATURES])
    for method, invert in (model.predict_proba, np.asarray), (model.predict_log_proba, np.exp):
        for actual, probabilities in zip(method(table), expected, strict=True):
            assert_allclose(invert(np.asarray(actual)), probabilities)
    is_match = (reference.predict(frame[FEATURES]) == frame[targets]).all(axis=1)
    assert_allclose(model.score(table, targets, weights), np.average(is_match, weights=weights))
    with pytest.raises(ValueError, match="3 columns in order"):
        model.score(table, targets[::-1])


def test_text_and_number_labels_keep_their_types(frame):
    frame["u"] = frame["u"].map({0: "low", 1: "high"})
    model = KNeighborsClassifier(1).fit(frame, TARGETS)
    assert model.predict(frame).tolist() == frame[TARGETS].to_numpy().tolist()


@pytest.mark.parametrize("is_lazy", [False, True])
def test_cross_validation_is_scikit_learns(frame, is_lazy):
    options = {"cv": 2, "scoring": ["accuracy", "f1_macro", "roc_auc"], "error_score": "raise"}
    expected = sklearn.model_selection.cross_validate(
        sklearn.neighbors.KNeighborsClassifier(), frame[FEATURES], frame[TARGETS], **options
    )
    table = dd.from_pandas(frame, 2) if is_lazy else frame
    actual = cross_validate(KNeighborsClassifier(), table, TARGETS, **options)
    for name in options["scoring"]:
        assert_allclose(actual[f"test_{name}"], expected[f"test_{name}"])
    model = make_pipeline(MaxAbsScaler(), KNeighborsClassifier())
    search = GridSearchCV(model, {"kneighborsclassifier__n_neighbors": [1]}, cv=2)
    assert search.fit(table, TARGETS).score(table, TARGETS) == 1
