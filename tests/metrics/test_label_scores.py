"""Scores of labels, the report, the Brier score and the calibration curve, against scikit-learn."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from numpy.testing import assert_allclose
from sklearn import calibration
from sklearn import metrics as reference

from dmlstats import metrics
from dmlstats.calibration import calibration_curve
from tests.input_formats import make_dask_array, make_dask_frame

NAMES = np.array(["elm", "oak", "ash", "yew"])
SCORES = ["precision_score", "recall_score", "f1_score", "jaccard_score"]

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture(params=[None, "weighted"])
def weights(request, rng):
    return rng.integers(0, 4, 80) / 4 if request.param else None


def assert_matches_reference(name, true, predicted, passed=None, **options):
    actual = getattr(metrics, name)(*passed or (true, predicted), **options)
    assert_allclose(actual, getattr(reference, name)(true, predicted, **options), rtol=1e-12)


def test_probabilities_match_scikit_learn_for_every_input_format(input_format, rng):
    y, probabilities = np.sort(rng.integers(0, 4, 60)), rng.dirichlet(np.ones(4), 60)
    passed, labels = input_format(probabilities, y)
    assert_matches_reference("brier_score_loss", y, probabilities, (labels, passed))


@pytest.mark.parametrize("labels", [None, ["yew", "fir", "ash"]])
def test_scores_of_labels(labels, weights, rng):
    pair = NAMES[rng.integers(0, 3, 80)], NAMES[rng.integers(1, 4, 80)]
    lazy = make_dask_frame((0, 1, 79), pd.Series(pair[0])), make_dask_array((0, 1, 79), pair[1])
    options = {"labels": labels, "sample_weight": weights}
    for name, average in zip(SCORES, [None, "micro", "weighted", "macro"], strict=True):
        assert_matches_reference(name, *pair, average=average, **options)
    assert_matches_reference("fbeta_score", *pair, lazy, beta=2, average="macro", **options)
    assert_matches_reference("matthews_corrcoef", *pair, sample_weight=weights)
    for adjusted in True, False:
        assert_matches_reference(
            "balanced_accuracy_score", *pair, sample_weight=weights, adjusted=adjusted
        )


@pytest.mark.parametrize("average", [None, "micro", "macro", "weighted", "samples"])
def test_multilabel_scores(average, weights, rng):
    pair = rng.integers(0, 2, (2, 80, 4))
    lazy = [make_dask_array((0, 30, 50), table) for table in pair]
    for name in SCORES:
        assert_matches_reference(name, *pair, average=average, sample_weight=weights)
    assert_matches_reference("f1_score", *pair, lazy, average=average, labels=[3, 0])
    sparse = list(map(scipy.sparse.coo_array, pair))
    assert_matches_reference("accuracy_score", *pair, sparse, sample_weight=weights)


@pytest.mark.parametrize(
    "options", [{}, {"digits": 4, "labels": [2, 0], "target_names": ["a long name of a tree", "b"]}]
)
@pytest.mark.parametrize("shape", [(2, 80), (2, 80, 3)])
def test_the_report_has_the_text_and_the_entries_of_scikit_learn(options, shape, weights, rng):
    pair = rng.integers(0, 5 - len(shape), shape)
    for output_dict in False, True:
        actual, expected = (
            library.classification_report(
                *pair, sample_weight=weights, output_dict=output_dict, **options
            )
            for library in (metrics, reference)
        )
        if output_dict:
            pd.testing.assert_frame_equal(pd.DataFrame(actual), pd.DataFrame(expected), rtol=1e-12)
        else:
            assert actual == expected


def test_matthews_correlation_of_constant_labels_and_of_huge_weights():
    assert metrics.matthews_corrcoef([0, 1, 1], [1, 1, 1], sample_weight=[0.1, 0.2, 0.3]) == 0
    assert metrics.matthews_corrcoef([0, 1], [0, 1], sample_weight=[1e200, 3e200]) == 1


def test_brier_score_of_one_column_and_of_absent_classes(weights, rng):
    y, p = np.sort(NAMES[rng.integers(0, 2, 80)]), rng.random(80)
    options = {"sample_weight": weights, "scale_by_half": False}
    lazy = y, make_dask_array((10, 0, 70), p)
    assert_matches_reference("brier_score_loss", y, p, lazy, pos_label="elm", **options)
    assert_matches_reference("brier_score_loss", 3 + (y == "oak"), p)
    probabilities = rng.dirichlet(np.ones(4), 80)
    assert_matches_reference("brier_score_loss", y, probabilities, labels=sorted(NAMES), **options)
    assert metrics.brier_score_loss([0, 1, 1], [0, 1, 1]) == 0


@pytest.mark.parametrize("name", ["log_loss", "brier_score_loss"])
def test_probabilities_of_indicators(name, weights, rng):
    y, probabilities = rng.integers(0, 2, (80, 3)), rng.dirichlet(np.ones(3), 80)
    lazy = y, make_dask_array((0, 30, 50), probabilities)
    assert_matches_reference(name, y, probabilities, lazy, sample_weight=weights)


def test_integer_weights_give_an_integer_confusion_matrix():
    weights = np.array([2, 3], np.uint8)
    assert metrics.confusion_matrix([0, 1], [0, 0], sample_weight=weights).dtype == np.int64


@pytest.mark.parametrize("n_bins", [1, 4, 7, "cube_root"])
@pytest.mark.parametrize("strategy", ["uniform", "quantile"])
def test_calibration_curve_counts_weights_as_repeated_rows(n_bins, strategy, rng):
    y, p = np.sort(NAMES[rng.integers(0, 2, 80)]), rng.integers(0, 17, 80) / 16
    counts = rng.integers(0, 3, 80)
    options = {"n_bins": n_bins, "strategy": strategy, "pos_label": "elm"}
    expected = calibration.calibration_curve(y.repeat(counts), p.repeat(counts), **options)
    actual = calibration_curve(y, make_dask_array((10, 0, 70), p), sample_weight=counts, **options)
    assert_allclose(actual, expected, rtol=1e-13)


@pytest.mark.parametrize(
    ("metric", "true", "predicted", "options", "message"),
    [
        (metrics.f1_score, [0, 1], [0, 1], {"average": "samples"}, "needs multilabel input"),
        (metrics.f1_score, np.eye(2), np.eye(2), {}, "multilabel-indicator but average"),
        (metrics.f1_score, np.eye(2), 2 * np.eye(2), {"average": None}, "y_pred .* value 2"),
        (metrics.f1_score, np.eye(2), np.eye(2), {"average": None, "labels": [2]}, "indices"),
        (metrics.matthews_corrcoef, np.eye(2), np.eye(2), {}, "should be a 1d array"),
        (metrics.classification_report, [0, 1], [0, 1], {"target_names": ["a"]}, "2 labels"),
        (metrics.brier_score_loss, [0, 1], [0.5, 1.5], {}, "from 0.5 to 1.5"),
        (metrics.brier_score_loss, [0, 1], [0.5, np.nan], {}, "y_proba has missing"),
        (metrics.brier_score_loss, ["a", "b"], [0.5, 1], {}, "pos_label is not specified"),
        (metrics.brier_score_loss, [0, 1], [0.5, 1], {"pos_label": 2}, "not a valid label"),
        (metrics.brier_score_loss, [0, 1, 2], [0, 1, 1], {}, "multiclass"),
        (metrics.brier_score_loss, [0, 1], np.ones((2, 2)), {}, "must sum to 1"),
        (metrics.log_loss, np.eye(2), np.ones((2, 2)), {}, "must sum to 1"),
        (calibration_curve, [0, 1], [0.5, -0.5], {}, r"y_prob must hold .* \[0, 1\]"),
        (calibration_curve, [0, 1], [0.5, np.nan], {}, "y_prob has missing"),
        (calibration_curve, [0, 1, 2], [0, 1, 1], {}, "Only binary"),
        (calibration_curve, [0, 1], [0, 1], {"n_bins": 0}, "n_bins must be"),
    ],
)
def test_bad_input_is_named(metric, true, predicted, options, message):
    with pytest.raises(ValueError, match=message):
        metric(true, predicted, **options)
