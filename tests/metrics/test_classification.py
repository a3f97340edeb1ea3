"""Metrics of classifiers, against scikit-learn."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import metrics as reference
from sklearn.exceptions import UndefinedMetricWarning

from dmlstats import metrics
from tests.engine.test_reads import READS, counted  # noqa: F401
from tests.input_formats import make_dask_array, make_dask_frame

NAMES = np.array(["elm", "oak", "ash", "yew"])


@pytest.fixture(params=[None, "weighted"])
def weights(request, rng):
    return rng.integers(0, 4, 80) / 3 if request.param else None


def test_metrics_match_scikit_learn_for_every_input_format(input_format, rng):
    y, probabilities = np.sort(rng.integers(0, 4, 60)), rng.dirichlet(np.ones(4), 60)
    passed, labels = input_format(probabilities, y)
    assert metrics.log_loss(labels, passed) == pytest.approx(reference.log_loss(y, probabilities))
    predicted = probabilities.argmax(axis=1)
    assert metrics.accuracy_score(labels, predicted) == reference.accuracy_score(y, predicted)
    assert_array_equal(
        metrics.confusion_matrix(labels, predicted), reference.confusion_matrix(y, predicted)
    )


@pytest.mark.parametrize("labels", [None, ["yew", "fir", "ash"]])
def test_options_match_scikit_learn(labels, weights, rng):
    true, predicted = NAMES[rng.integers(0, 3, 80)], NAMES[rng.integers(1, 4, 80)]
    lazy = make_dask_frame((0, 1, 79), pd.Series(true)), make_dask_array((0, 1, 79), predicted)

    def assert_matches_reference(name, pair=(true, predicted), **options):
        actual = getattr(metrics, name)(*pair, sample_weight=weights, **options)
        expected = getattr(reference, name)(true, predicted, sample_weight=weights, **options)
        if isinstance(actual, tuple) and expected[3] is None:
            assert actual[3] is None
            actual, expected = actual[:3], expected[:3]
        assert_allclose(actual, expected, rtol=1e-12)

    for normalize in True, False:
        assert_matches_reference("accuracy_score", lazy, normalize=normalize)
    for normalize in None, "true", "pred", "all":
        assert_matches_reference("confusion_matrix", lazy, labels=labels, normalize=normalize)
    for average in None, "micro", "macro", "weighted":
        for beta, zero_division in (1, 0), (0.5, 1), (np.inf, np.nan), (0, np.nan):
            options = {"average": average, "beta": beta, "zero_division": zero_division}
            assert_matches_reference("precision_recall_fscore_support", labels=labels, **options)


def test_integers_are_compared_exactly(weights, rng):
    true, predicted = 2**62 + rng.integers(0, 3, (2, 80))
    lazy = (
        make_dask_frame((0, 1, 79), pd.Series(true)),
        make_dask_array((40, 40), predicted.astype(np.uint64)),
    )
    actual = metrics.accuracy_score(*lazy, sample_weight=weights)
    assert actual == pytest.approx(np.average(true == predicted, weights=weights), rel=1e-14)
    assert metrics.accuracy_score([True, False, True], [1, 0, 2], normalize=False) == 2
    for y_true in true.astype(">i8"), np.ma.masked_array(true):
        assert metrics.accuracy_score(y_true, predicted) == np.mean(true == predicted)
    small = true - 2**62, predicted - 2**62
    assert_array_equal(metrics.confusion_matrix(*lazy), reference.confusion_matrix(*small))
    actual = metrics.precision_recall_fscore_support(*lazy)
    assert_allclose(actual, reference.precision_recall_fscore_support(*small), rtol=1e-14)


def test_text_labels_are_merged_across_ranks(on_cluster, rng):
    true, predicted = np.sort(NAMES[rng.integers(0, 4, 80)]), NAMES[rng.integers(1, 4, 80)]
    y_true = [make_dask_array((30, 0, 20, 30), labels).persist() for labels in (true, predicted)]
    assert_array_equal(
        metrics.confusion_matrix(*y_true), reference.confusion_matrix(true, predicted)
    )
    assert metrics.accuracy_score(*y_true) == reference.accuracy_score(true, predicted)


def test_labels_may_name_the_columns_of_the_probabilities():
    probabilities = pd.DataFrame({"no": [0.5, 0.75], "yes": [0.5, 0.25]})
    assert metrics.log_loss(["yes", "no"], probabilities) == pytest.approx(-np.log(0.375) / 2)


def test_binary_scores_are_those_of_the_positive_label(rng):
    true, predicted = rng.integers(0, 2, (2, 50))
    for pos_label in 0, 1:
        options = {"average": "binary", "pos_label": pos_label}
        actual = metrics.precision_recall_fscore_support(true == 1, predicted * 1.0, **options)
        assert actual == pytest.approx(
            reference.precision_recall_fscore_support(true, predicted, **options)
        )
    with pytest.warns(UndefinedMetricWarning, match="Precision"):
        metrics.precision_recall_fscore_support([0, 1], [0, 0])


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_log_loss_clips_and_weighs_as_scikit_learn_does(dtype, weights, rng):
    y, p = np.sort(NAMES[rng.integers(0, 2, 80)]), np.append([1, 0], rng.random(78)).astype(dtype)
    expected = reference.log_loss(y, p, sample_weight=weights, normalize=False)
    for passed in (
        p,
        make_dask_array((10, 70), p),
        make_dask_array((70, 10), np.column_stack([1 - p, p])),
    ):
        actual = metrics.log_loss(y, passed, sample_weight=weights, normalize=False)
        assert actual == pytest.approx(expected, rel=10 * float(np.finfo(dtype).eps))


def test_log_loss_with_a_class_that_never_occurs():
    p = make_dask_array((2, 2), np.repeat([[0.5, 0.25, 0.25], [0.125, 0.125, 0.75]], 2, axis=0))
    assert metrics.log_loss([0, 0, 2, 2], p, labels=[0, 1, 2]) == pytest.approx(0.49041463)
    with pytest.warns(UserWarning, match="do not sum to one"):
        metrics.log_loss([0, 1], [[0.5, 0.49], [0.5, 0.5]])
    with pytest.raises(ValueError, match=r"must sum to 1, but one sums to 1\.8"):
        metrics.log_loss([0, 1], [[0.9, 0.9], [0.5, 0.5]])


@pytest.mark.parametrize("name", ["log_loss", "roc_auc_score"])
def test_score_columns_labeled_in_another_order_are_an_error(rng, name):
    y, metric = np.tile(list("abc"), 10), getattr(metrics, name)
    scores = pd.DataFrame(rng.dirichlet(np.ones(3), 30), columns=list("abc"))
    options = {"multi_class": "ovr"} if name == "roc_auc_score" else {}
    expected = getattr(reference, name)(y, scores, **options)
    assert metric(y, scores, **options) == pytest.approx(expected)
    with pytest.raises(ValueError, match="must be in the order of the classes"):
        metric(y, scores[list("cab")], **options)


@pytest.mark.parametrize(
    "name", ["accuracy_score", "confusion_matrix", "precision_recall_fscore_support", "log_loss"]
)
def test_each_partition_is_read_once(name, counted):  # noqa: F811
    getattr(metrics, name)(counted[1] > 2, counted[1] > 1)
    assert sorted(READS) == list(range(20))


@pytest.mark.parametrize(
    ("name", "true", "predicted", "options", "message"),
    [
        ("accuracy_score", [0, 1], [0.5, 1], {}, "y_pred is continuous"),
        ("accuracy_score", [0, None], [0, 1], {}, "y_true has missing values"),
        ("accuracy_score", [0, 1], np.ma.masked_equal([0, 1], 1), {}, "y_pred has missing values"),
        ("accuracy_score", [0, 1], ["a", "b"], {}, "of one kind"),
        ("accuracy_score", [0, 1], [0], {}, "y_true has 2 rows, but y_pred has 1"),
        ("confusion_matrix", [0, 1], [0, 1], {"labels": [5]}, "At least one label"),
        ("confusion_matrix", [0, 1], [0, 1], {"labels": [1, 1]}, "distinct labels"),
        ("precision_recall_fscore_support", [0, 1], [2, 1], {"average": "binary"}, "multiclass"),
        ("precision_recall_fscore_support", [0, 2], [2, 0], {"average": "binary"}, "pos_label=1"),
        ("log_loss", [0, 1], [0.5, 1.5], {}, "from 0.5 to 1.5"),
        ("log_loss", [0, 1], [0.5, np.nan], {}, "y_proba has missing values"),
        ("log_loss", [1, 1], [0.5, 0.5], {}, "different number of classes: 1 and 2"),
        ("log_loss", [0, 3], [0.5, 0.5], {"labels": [0, 1]}, r"\[3\], which labels lacks"),
    ],
)
def test_bad_input_is_named(name, true, predicted, options, message):
    with pytest.raises(ValueError, match=message):
        getattr(metrics, name)(true, predicted, **options)
