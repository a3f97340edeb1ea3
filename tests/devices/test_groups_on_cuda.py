"""Groups, classifiers and their metrics from end to end on CuPy input."""

import dask
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import metrics as reference

from dmlstats import metrics, stats
from dmlstats.naive_bayes import MultinomialNB
from tests.classifiers.test_classifiers import LDA, REFERENCES, assert_same_fit, make_classification


@pytest.mark.parametrize("kind", REFERENCES)
def test_classifiers_keep_their_results_on_the_gpu(cuda, kind):
    X, y = make_classification()
    on_gpu, expected = cuda.to_device(X), REFERENCES[kind]().fit(X, y)
    model = kind().fit(on_gpu, cuda.to_device(y))
    assert_same_fit(model, expected)
    for method in "predict", "predict_proba", "predict_log_proba":
        result = getattr(model, method)(on_gpu)
        assert cuda.holds(result)
        assert_allclose(cuda.to_host(result), getattr(expected, method)(X), rtol=1e-9)
    assert model.score(on_gpu, y) == expected.score(X, y)
    names = np.array(["a", "b", "c"])
    with dask.config.set({"dmlstats.device": "cuda"}):
        for passed in on_gpu, X:
            assert_array_equal(
                kind().fit(passed, names[y]).predict(passed), names[expected.predict(X)]
            )


def test_the_second_read_of_discriminants_runs_on_the_gpu(cuda):
    X, y = make_classification()
    X[:, 0] = X[:, 1]
    options = {"priors": [0.2, 0.1, 0.7], "store_covariance": True}
    assert_same_fit(LDA(**options).fit(cuda.to_device(X), y), REFERENCES[LDA](**options).fit(X, y))


def test_groups_and_metrics_take_gpu_arrays(cuda, rng):
    X, (a, b) = rng.dirichlet(np.ones(3), 200), rng.integers(0, 3, (2, 200))
    X_gpu, a_gpu, b_gpu = map(cuda.to_device, (X, a, b))
    pd.testing.assert_frame_equal(
        stats.var(X_gpu, by=[a_gpu, b_gpu]), pd.DataFrame(X).groupby([a, b]).var()
    )
    assert_array_equal(metrics.confusion_matrix(a_gpu, b_gpu), reference.confusion_matrix(a, b))
    actual = metrics.accuracy_score(a_gpu, b_gpu, sample_weight=X_gpu[:, 0])
    assert actual == pytest.approx(reference.accuracy_score(a, b, sample_weight=X[:, 0]))
    for labels in (a, b_gpu), (a, b):
        assert metrics.accuracy_score(*labels, sample_weight=X_gpu[:, 0]) == pytest.approx(actual)
    assert metrics.log_loss(a_gpu, X_gpu) == pytest.approx(reference.log_loss(a, X))


LABELS = {
    "from zero": np.arange(3),
    "signed": np.array([-1, 1], np.int8),
    "boolean": np.array([False, True]),
    "floating": np.array([2, 5, 7], np.float32),
    "wide range": np.array([-(10**12), 5, 10**12]),
    "many": np.arange(70, dtype=np.int32),
}


@pytest.mark.parametrize("name", LABELS)
def test_labels_of_any_range_are_counted_on_the_gpu(cuda, rng, name):
    true, predicted = rng.choice(LABELS[name], (2, 700))
    on_gpu = cuda.to_device(true), cuda.to_device(predicted)
    assert metrics.accuracy_score(*on_gpu) == reference.accuracy_score(true, predicted)
    assert_array_equal(
        metrics.confusion_matrix(*on_gpu), reference.confusion_matrix(true, predicted), strict=True
    )
    assert_allclose(
        metrics.precision_recall_fscore_support(*on_gpu),
        reference.precision_recall_fscore_support(true, predicted, average=None),
    )
    pd.testing.assert_frame_equal(stats.crosstab(*on_gpu), pd.crosstab(true, predicted))
    pd.testing.assert_series_equal(
        stats.value_counts(on_gpu[0]).sort_index(), pd.Series(true).value_counts().sort_index()
    )


@pytest.mark.parametrize(("label", "message"), [(np.nan, "missing values"), (0.5, "continuous")])
@pytest.mark.parametrize("metric", [metrics.accuracy_score, metrics.confusion_matrix])
def test_invalid_labels_on_the_gpu_are_named(cuda, metric, label, message):
    with pytest.raises(ValueError, match=f"y_pred (has|is) {message}"):
        metric(cuda.to_device(np.array([0, 1])), cuda.to_device(np.array([0, label])))


@pytest.mark.parametrize("name", ["from zero", "signed", "boolean", "floating", "wide range"])
def test_log_loss_takes_labels_of_any_range_on_the_gpu(cuda, rng, name):
    true, probabilities = (
        rng.choice(LABELS[name], 300),
        rng.dirichlet(np.ones(len(LABELS[name])), 300),
    )
    actual = metrics.log_loss(cuda.to_device(true), cuda.to_device(probabilities))
    assert actual == pytest.approx(reference.log_loss(true, probabilities), rel=1e-12)


@pytest.mark.parametrize("label", [-1, 2, 2**32])
def test_log_loss_detects_a_late_extra_label_on_the_gpu(cuda, monkeypatch, label):
    monkeypatch.setattr("dmlstats.metrics._log_loss._SAMPLED_ROWS", 2)
    with pytest.raises(ValueError, match="different number of classes: 3 and 2"):
        metrics.log_loss(cuda.to_device(np.array([0, 1, label])), cuda.to_device(np.full(3, 0.5)))


def test_regression_metrics_keep_their_digits_on_the_gpu(cuda, rng):
    true, weights = rng.normal(1e9, 1, (500, 3)), rng.random(500)
    predicted = true + rng.normal(size=true.shape)
    on_gpu = cuda.to_device(true), cuda.to_device(predicted)
    for name in "r2_score", "mean_squared_error", "mean_absolute_error":
        actual = getattr(metrics, name)(*on_gpu, sample_weight=cuda.to_device(weights))
        expected = getattr(reference, name)(true - 1e9, predicted - 1e9, sample_weight=weights)
        assert actual == pytest.approx(expected, rel=1e-11)
    true[7, 1] = np.nan
    with pytest.raises(ValueError, match="column 1 of y_true has missing values"):
        metrics.r2_score(cuda.to_device(true), on_gpu[1])


def test_invalid_features_on_the_gpu_are_named(cuda):
    X, y = cuda.to_device(np.array([[0.5, 0.5], [2, -1]])), cuda.to_device(np.array([0, 1]))
    with pytest.raises(ValueError, match=r"Negative values.*column 1 of X has -1"):
        MultinomialNB().fit(X, y)
    with pytest.raises(ValueError, match="from -1 to 2"):
        metrics.log_loss(y, X)


@pytest.mark.parametrize("skipna", [True, False])
def test_statistics_of_many_groups_are_computed_on_the_gpu(cuda, rng, skipna):
    X, labels = rng.normal(1e6, 1, (3000, 16)), rng.integers(0, 1200, 3000) * 3
    X[5, 2] = np.nan
    expected = pd.DataFrame(X - 1e6).groupby(labels)
    arguments = {"X": cuda.to_device(X), "by": cuda.to_device(labels), "skipna": skipna}
    assert_allclose(stats.mean(**arguments), expected.mean(skipna=skipna) + 1e6, rtol=1e-15)
    pd.testing.assert_frame_equal(stats.var(**arguments), expected.var(skipna=skipna), rtol=1e-10)


def test_an_outlying_origin_is_replaced_on_the_gpu(cuda, rng):
    X, labels = rng.normal(size=(3000, 16)), np.arange(3000) % 1100
    X[:1100], weights = 1e9, np.where(np.arange(3000) < 1100, 1e-20, 1.0)
    actual = stats.var(
        cuda.to_device(X), by=cuda.to_device(labels), weights=cuda.to_device(weights), ddof=0
    )
    expected = np.cov(X[labels == 0].T, aweights=weights[labels == 0], ddof=0).diagonal()
    assert_allclose(actual.loc[0], expected, rtol=1e-12)
