"""The curves, the average precision and the partial AUC, against scikit-learn."""

from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import metrics as reference

from dmlstats import metrics
from dmlstats._engine.dataset import Dataset
from dmlstats._solvers.statistics import ranking
from dmlstats.metrics._arguments import build_metric_algorithm
from tests.input_formats import make_dask_array, make_ragged_lengths, to_gpu

CURVES = ["roc_curve", "precision_recall_curve"]


def make_lazy(array):
    return make_dask_array(make_ragged_lengths(len(array)), array)


def assert_same_curve(actual, expected):
    for actual_values, expected_values in zip(actual, expected, strict=True):
        assert_allclose(actual_values, expected_values, rtol=1e-13)


@pytest.fixture(params=[None, "weighted"])
def weights(request, rng):
    return rng.integers(0, 4, 200) / 4 if request.param else None


@pytest.fixture(params=[5, 10**6], ids=["tied", "distinct"])
def problem(request, rng):
    y = rng.random(200) < 0.3
    return y, (request.param * (y + 2 * rng.random(200))).round()


@pytest.mark.parametrize("convert", [np.asarray, make_lazy])
def test_binary_results_are_exact_in_any_ranges(problem, weights, convert, short_ranges):
    y, scores = problem
    for name in CURVES:
        options = {"sample_weight": weights, "drop_intermediate": weights is None}
        actual = getattr(metrics, name)(y, convert(scores), **options)
        assert_same_curve(actual, getattr(reference, name)(y, scores, **options))
    for name, options in ("average_precision_score", {}), ("roc_auc_score", {"max_fpr": 0.37}):
        actual = getattr(metrics, name)(y, convert(scores), sample_weight=weights, **options)
        expected = getattr(reference, name)(y, scores, sample_weight=weights, **options)
        assert actual == pytest.approx(expected, rel=1e-13)


def test_curves_of_gpu_arrays_and_of_persisted_partitions(cuda, on_cluster, rng):
    y, scores = rng.integers(0, 3, 200), rng.random(200)
    expected = reference.roc_curve(y, scores, pos_label=0)
    for convert in to_gpu, lambda array: make_lazy(array).persist():
        assert_same_curve(metrics.roc_curve(convert(y), convert(scores), pos_label=0), expected)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("average", [None, "weighted", "micro", "samples"])
def test_several_classes_and_several_labels(average, weights, short_ranges, rng):
    scores = rng.multinomial(12, [0.25] * 4, 200) / 12
    indicators = rng.permuted(
        np.c_[np.eye(2)[rng.integers(0, 2, 200)], scores[:, :2] > 0.3], axis=1
    )
    options = {"average": average, "sample_weight": weights}
    for y in [indicators, rng.integers(0, 4, 200)][: 1 if average == "samples" else 2]:
        for name, mode in (
            ("average_precision_score", {}),
            ("roc_auc_score", {"multi_class": "ovr"}),
        ):
            expected = getattr(reference, name)(y, scores, **options, **mode)
            passed = scores if weights is None or average != "micro" else make_lazy(scores)
            assert_allclose(getattr(metrics, name)(y, passed, **options, **mode), expected, 1e-12)


def test_a_thinned_curve_has_exact_points_whatever_the_partitions(short_ranges, rng):
    y, scores = rng.random(400) < 0.1, rng.random(400)
    whole = np.array(reference.roc_curve(y, scores, drop_intermediate=False))
    thinned = np.array(metrics.roc_curve(y, scores, drop_intermediate=False, max_points=20))
    assert 15 < thinned.shape[1] <= 20
    assert_array_equal(thinned, whole[:, np.isin(whole[2], thinned[2])])
    assert_array_equal(thinned[:, [0, -1]], whole[:, [0, -1]])
    assert np.diff(thinned[0] + thinned[1]).max() < 2 / 18 + np.diff(whole[0] + whole[1]).max()
    lazy = metrics.roc_curve(y, make_lazy(scores), drop_intermediate=False, max_points=20)
    assert_array_equal(lazy, thinned)


def test_rates_never_decrease_between_ranges_with_fractional_weights(short_ranges, rng):
    y, scores, weights = np.arange(3000) // 150 % 2, np.arange(3000.0), rng.random(3000)
    fpr, tpr, _ = metrics.roc_curve(y, scores, sample_weight=weights, drop_intermediate=False)
    expected = reference.roc_auc_score(y, scores, sample_weight=weights)
    assert metrics.auc(fpr, tpr) == pytest.approx(expected, rel=1e-13)


def test_a_curve_that_cannot_fit_is_refused(short_ranges, monkeypatch, rng):
    monkeypatch.setattr("dmlstats.metrics._curves._BYTES_PER_POINT", 2**50)
    with pytest.raises(ValueError, match="max_points"):
        metrics.roc_curve(rng.integers(0, 2, 50), make_lazy(rng.random(50)))


@pytest.mark.parametrize("pos_label", ["no", "yes"])
def test_a_metric_inside_another_algorithm_takes_a_pass_for_each_range(
    problem, weights, pos_label, monkeypatch, recorded_passes
):
    monkeypatch.setattr(ranking, "MAX_GATHERED_VALUES", 50)
    classes = np.array(["no", "yes"])
    y, scores = classes[1 * problem[0]], problem[1]
    data = Dataset.from_arguments(scores, weights=weights, keys={"y": y})
    metric = metrics.average_precision_score
    actual = data.run(partial(build_metric_algorithm, metric, classes, pos_label=pos_label))
    expected = reference.average_precision_score(
        y, scores if pos_label == "yes" else -scores, pos_label=pos_label, sample_weight=weights
    )
    assert actual == pytest.approx(expected, rel=1e-13)
    assert len(recorded_passes) == 1 + 4


@pytest.mark.parametrize("name", [*CURVES, "average_precision_score"])
def test_without_a_positive_row_there_is_a_warning_and_the_reference_result(name):
    results = []
    for library in metrics, reference:
        with pytest.warns(UserWarning, match="No positive"):
            results.append(getattr(library, name)([0, 0, 0], [0.1, 0.5, 0.5]))
    np.testing.assert_equal(*results)


@pytest.mark.parametrize("name", [*CURVES, "average_precision_score"])
@pytest.mark.parametrize(
    ("y", "scores", "options", "message"),
    [
        (["a", "b"], [1, 2], {}, "pos_label"),
        ([0, 1], [1, 2], {"pos_label": 3}, "pos_label=3 is not a valid label"),
        ([0, 1], [1, np.nan], {}, "y_score has missing values"),
        ([0, 1], np.eye(2), {}, "only the positive class's"),
        ([0, 1, 2], [1, 2, 3], {}, "y_true has 3"),
    ],
)
def test_bad_input_is_named(name, y, scores, options, message):
    with pytest.raises(ValueError, match=message):
        getattr(metrics, name)(y, scores, **options)
