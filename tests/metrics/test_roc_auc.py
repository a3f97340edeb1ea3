from unittest import mock

import dask
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from sklearn import metrics
from sklearn.exceptions import UndefinedMetricWarning

from dmlstats._solvers.statistics import ranking
from dmlstats.metrics import roc_auc_score
from tests.input_formats import make_dask_array, make_dask_frame, make_ragged_lengths


def test_auc_matches_scikit_learn_for_every_input_format(input_format, rng):
    y, P = rng.integers(0, 4, 200), rng.dirichlet(np.ones(4), 200)
    scores, labels = input_format(P, y)
    expected = metrics.roc_auc_score(y, P, multi_class="ovr", average=None)
    assert_allclose(roc_auc_score(labels, scores, multi_class="ovr", average=None), expected, 1e-13)


def test_workers_sort_the_scores_of_several_classes(on_cluster, short_ranges, rng):
    y, P = rng.integers(0, 4, 200), rng.dirichlet(np.ones(4), 200)
    scores, options = (
        make_dask_array(make_ragged_lengths(200), P).persist(),
        {"multi_class": "ovr", "average": None},
    )
    expected = metrics.roc_auc_score(y, P, **options)
    assert_allclose(roc_auc_score(y, scores, **options), expected, rtol=1e-13)


def test_two_classes_may_be_fractions(short_ranges):
    scores = np.array([0.1, 0.4, 0.4, 0.8])
    for y_score in scores, make_dask_array((1, 3), scores):
        assert roc_auc_score([-0.5, -0.5, 0.5, 0.5], y_score) == 0.875


@settings(max_examples=12)
@given(
    sizes=st.lists(st.integers(0, 60), max_size=4),
    distinct=st.sampled_from([1, 4, 10**6]),
    weighted=st.booleans(),
    seed=st.integers(0, 99),
)
def test_any_partitioning_with_ties_and_weights(sizes, distinct, weighted, seed):
    rng, sizes = np.random.default_rng(seed), [*sizes, 2]
    y = np.append(rng.choice(["no", "yes"], sum(sizes) - 2), ["yes", "no"])
    frame = pd.DataFrame({"y": y, "s": rng.integers(0, distinct, len(y)), "w": rng.random(len(y))})
    expected = metrics.roc_auc_score(y, frame["s"], sample_weight=frame["w"] if weighted else None)
    for table, max_gathered in (
        (frame, 0),
        (make_dask_frame(sizes, frame), 0),
        (make_dask_frame(sizes, frame), 999),
    ):
        weights = table["w"] if weighted else None
        with mock.patch.multiple(
            ranking, MAX_GATHERED_VALUES=max_gathered, SHUFFLED_RANGE_VALUES=50
        ):
            actual = roc_auc_score(table["y"], table["s"], sample_weight=weights)
        assert_allclose(actual, expected, rtol=1e-13)


@pytest.mark.parametrize("multi_class", ["ovr", "ovo"])
@pytest.mark.parametrize("average", ["macro", "weighted"])
def test_averages_over_classes(multi_class, average, short_ranges, rng):
    y, P = rng.choice(3, 300, p=[0.6, 0.3, 0.1]), rng.multinomial(8, [1 / 3] * 3, 300) / 8
    options = {"multi_class": multi_class, "average": average}
    for scores in P, make_dask_array(make_ragged_lengths(300), P):
        assert_allclose(roc_auc_score(y, scores, **options), metrics.roc_auc_score(y, P, **options))


@pytest.mark.parametrize("tied", [0, 0.9])
def test_dask_input_is_read_twice_and_never_gathered(tied, monkeypatch, rng):
    y, reads, range_sizes, merge = rng.random(200_000) < 0.3, [], [], ranking.ValueRange.merge
    scores = np.sort(rng.random(len(y)) * (rng.random(len(y)) >= tied)).astype(np.float32)
    lazy = make_dask_array([20_000] * 10, scores)
    lazy = lazy.map_blocks(lambda partition: reads.append(1) or partition, meta=scores[:0])

    def record_size(parts):
        range_sizes.append(sum(len(part.segments.values) for part in parts))
        return merge(parts)

    monkeypatch.setattr(ranking.ValueRange, "merge", record_size)
    monkeypatch.setattr(ranking, "MAX_GATHERED_VALUES", 0)
    monkeypatch.setattr(ranking, "SHUFFLED_RANGE_VALUES", 20_000)
    with dask.config.set(scheduler="sync"):
        assert_allclose(roc_auc_score(y, lazy), metrics.roc_auc_score(y, scores), rtol=1e-13)
    assert len(reads) == 2 * 10
    assert 0 < max(range_sizes) < 30_000


@pytest.mark.parametrize("lazy", [False, True])
@pytest.mark.parametrize(
    ("y", "scores", "options", "message"),
    [
        ([0.5, 1, 1.5], [1, 2, 3], {}, "y_true is continuous"),
        ([0, 1, 2], np.eye(3), {}, "multi_class must be"),
        ([0, 1, 2], [1, 2, 3], {"multi_class": "ovr"}, "3 classes, but y_score has 1"),
        ([0, 1, 1], np.ones((3, 2)), {}, "only the positive"),
        ([0, 1, np.nan], [1, 2, 3], {}, "y_true has missing values"),
        ([0, 1, 1], [1, np.nan, 3], {}, "y_score has missing values"),
        ([0, 1, 1], [1, np.inf, 3], {}, "y_score contains infinity"),
        ([0, 1], [1, 2, 3], {}, "inconsistent numbers of samples"),
        ([0, 1, 1], [1, 2, 3], {"average": "mean"}, "average must be"),
        ([0, 1, 1], [1, 2, 3], {"max_fpr": 0}, "max_fpr must be"),
        ([0, 1, 2], np.eye(3), {"multi_class": "ovr", "max_fpr": 0.5}, "Partial AUC"),
        ([0, 1, 2], np.eye(3), {"multi_class": "ovr", "labels": [2, 1, 0]}, "must be ordered"),
        ([0, 1, 5], np.eye(3), {"multi_class": "ovr", "labels": [0, 1, 2]}, "labels lacks"),
    ],
)
def test_bad_input_is_named(y, scores, options, message, lazy, short_ranges):
    with pytest.raises(ValueError, match=message):
        roc_auc_score(y, make_dask_array((1, 2), scores) if lazy else scores, **options)


@pytest.mark.parametrize("options", [{"y_true": [1, 1, 1]}, {"sample_weight": [0, 1, 1]}])
def test_a_single_class_gives_nan_and_a_warning(options):
    with pytest.warns(UndefinedMetricWarning, match="Only one class"):
        assert np.isnan(roc_auc_score(**{"y_true": [0, 1, 1], "y_score": [1, 2, 3]} | options))


@pytest.mark.filterwarnings("ignore:Only one class")
@pytest.mark.parametrize(
    ("multi_class", "average"), [("ovr", None), ("ovr", "micro"), ("ovo", "weighted")]
)
def test_labels_name_a_class_that_does_not_occur(multi_class, average, rng):
    y, P = rng.choice(list("acd"), 60), rng.dirichlet(np.ones(4), 60)
    options = {"multi_class": multi_class, "average": average, "labels": list("abcd")}
    assert_allclose(roc_auc_score(y, P, **options), metrics.roc_auc_score(y, P, **options))
