import pickle

import dask
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import calibration, linear_model, naive_bayes
from sklearn.frozen import FrozenEstimator
from sklearn.isotonic import IsotonicRegression

from dmlstats._engine.dataset import Dataset
from dmlstats._solvers.calibration import isotonic
from dmlstats.calibration import CalibratedClassifierCV
from dmlstats.model_selection import cross_val_predict
from dmlstats.naive_bayes import GaussianNB
from tests.input_formats import compute_to_host, make_dask_array, make_dask_frame, make_frame

RNG = np.random.default_rng(0)
X = RNG.normal(size=(150, 4))
SIGNAL, WEIGHTS = X @ [1, 0.5, 0, 0] + RNG.normal(size=150), RNG.integers(0, 4, 150).astype(float)
BINARY, MULTICLASS = (SIGNAL > 0.5) * 1, np.array(list("bca"))[np.digitize(SIGNAL, [-0.5, 0.7])]
METHODS = "sigmoid", "isotonic", "temperature"


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("ensemble", [True, False])
@pytest.mark.parametrize("y", [BINARY, MULTICLASS], ids=["binary", "multiclass"])
def test_probabilities_are_scikit_learns(method, ensemble, y):
    options = {"method": method, "ensemble": ensemble, "cv": 3}
    expected = calibration.CalibratedClassifierCV(
        naive_bayes.GaussianNB(var_smoothing=0), **options
    )
    actual = CalibratedClassifierCV(GaussianNB(var_smoothing=0), **options).fit(X, y, WEIGHTS)
    actual = pickle.loads(pickle.dumps(actual))
    assert_allclose(
        actual.predict_proba(X), expected.fit(X, y, WEIGHTS).predict_proba(X), atol=2e-6
    )
    assert_array_equal(actual.predict(X), expected.predict(X))


def test_every_input_format_gives_the_same_probabilities(input_format):
    expected = calibration.CalibratedClassifierCV(naive_bayes.GaussianNB(), cv=2).fit(X, BINARY)
    features, y = input_format(X, BINARY)
    actual = CalibratedClassifierCV(GaussianNB(), cv=2).fit(features, y).predict_proba(features)
    assert dask.is_dask_collection(actual) == dask.is_dask_collection(features)
    assert_allclose(compute_to_host(actual), expected.predict_proba(X), atol=1e-5)


@pytest.mark.parametrize("method", METHODS)
def test_a_frozen_estimator_of_either_library_is_calibrated_on_dask(method):
    frame = make_dask_frame((70, 0, 80), make_frame(X).assign(y=BINARY))
    for model in GaussianNB(), linear_model.RidgeClassifier():
        frozen = FrozenEstimator(model.fit(make_frame(X)[:50], BINARY[:50]))
        expected = calibration.CalibratedClassifierCV(frozen, method=method).fit(
            make_frame(X), BINARY
        )
        actual = CalibratedClassifierCV(frozen, method=method).fit(frame, "y")
        probabilities = actual.predict_proba(frame).compute()
        assert_allclose(probabilities, expected.predict_proba(make_frame(X)), atol=2e-6)


@pytest.mark.parametrize("decimals", [1, 12], ids=["tied", "distinct"])
@pytest.mark.parametrize("is_weighted", [False, True])
def test_isotonic_regression_stays_exact_beyond_the_gathered_rows(
    decimals, is_weighted, rng, monkeypatch
):
    monkeypatch.setattr(isotonic, "MAX_GATHERED_ROWS", 320)
    scores = rng.normal(size=4000).round(decimals).clip(max=1.5)
    y, weights = 1.0 * (scores + rng.normal(size=4000) > 0), rng.integers(0, 3, 4000) * 0.5
    weights = weights if is_weighted else None
    data = Dataset.from_arguments(make_dask_array((1000, 0, 3000), scores[:, None]), y, weights)
    expected = IsotonicRegression(out_of_bounds="clip").fit(scores, y, weights)
    queries = np.append(scores, np.linspace(-5, 5, 999))
    with dask.config.set(scheduler="sync"):
        actual = data.run(isotonic.fit_isotonic)
    assert_allclose(actual.predict(queries), expected.predict(queries), atol=1e-12)


def test_bad_input_is_named():
    with pytest.raises(ValueError, match="cv has 5 folds, but the class 2 has only 1 rows"):
        CalibratedClassifierCV(GaussianNB()).fit(X, np.append(BINARY[1:], 2))
    with pytest.raises(ValueError, match=r"y has the labels \[2\], but the frozen"):
        CalibratedClassifierCV(FrozenEstimator(GaussianNB().fit(X, BINARY))).fit(X, BINARY + 1)
    with pytest.raises(TypeError, match="LinearSVC, needs data in host memory"):
        CalibratedClassifierCV().fit(make_dask_array((70, 80), X), BINARY)


def test_lazy_probabilities_have_text_column_names():
    frame = make_dask_frame([100, 50], make_frame(X).assign(label=BINARY))
    model = CalibratedClassifierCV(GaussianNB(), cv=2).fit(frame, "label")
    out_of_fold = cross_val_predict(GaussianNB(), frame, "label", cv=2, method="predict_proba")
    assert list(model.predict_proba(frame).columns) == list(out_of_fold.columns) == ["0", "1"]
