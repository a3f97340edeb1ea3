"""Quantiles, histograms and AUC of data on a GPU, against NumPy, pandas and scikit-learn."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import metrics
from sklearn.base import clone

from dmlstats import stats
from dmlstats._solvers.statistics import quantiles as solver
from dmlstats._summaries.quantiles import bucket_counts
from dmlstats.impute import SimpleImputer
from dmlstats.metrics import roc_auc_score
from dmlstats.pipeline import make_pipeline
from dmlstats.preprocessing import MinMaxScaler, OneHotEncoder, RobustScaler
from tests.input_formats import make_dask_array
from tests.stats.test_quantiles import COLUMNS, Q, compute_expected_quantiles

ROW_COUNT = 20_000


@pytest.fixture
def small_capacity(monkeypatch):
    """Make small tables take the paths of huge ones: chunks, compaction and further passes."""
    monkeypatch.setattr(bucket_counts, "_FREE_GPU_BYTES_PER_VALUE", 2**20)
    monkeypatch.setattr(solver, "CAPACITY", 16)
    monkeypatch.setattr(solver, "SKETCH_CAPACITY", 16)


@pytest.fixture
def hard_table(rng):
    return np.column_stack([create(rng)[::6] for create in COLUMNS.values()])


def test_hard_columns_take_a_sample_and_one_pass(cuda, hard_table, recorded_passes):
    assert_array_equal(
        stats.quantile(cuda.to_device(hard_table), Q), compute_expected_quantiles(hard_table, Q)
    )
    assert len(recorded_passes) == 2


def test_full_gpu_memory_costs_passes(
    cuda, hard_table, small_capacity, monkeypatch, recorded_passes
):
    monkeypatch.setattr(cuda, "free_memory", lambda: 2**33)
    assert_array_equal(
        stats.quantile(cuda.to_device(hard_table), Q), compute_expected_quantiles(hard_table, Q)
    )
    assert len(recorded_passes) > 2


@pytest.mark.parametrize("dtype", [np.float32, np.int16, np.int64])
def test_median_copies_no_values_to_the_host(cuda, rng, dtype, monkeypatch):
    X = rng.normal(0, 3000, (ROW_COUNT, 4)).astype(dtype)
    monkeypatch.setattr(bucket_counts.QuantileSketch, "to_host", None)
    assert_array_equal(stats.median(cuda.to_device(X)), np.median(X.astype(float), axis=0))


@pytest.mark.parametrize("is_persisted", [False, True])
def test_partitions_with_groups_and_weights(cuda, rng, is_persisted):
    X = rng.normal(size=(ROW_COUNT, 2)).astype(np.float32)
    labels, weights = np.sort(rng.integers(0, 2, ROW_COUNT)), rng.integers(0, 3, ROW_COUNT)
    tables = [
        make_dask_array([9000, 0, 7, 10_993], a).map_blocks(cuda.to_device)
        for a in (X, labels, weights)
    ]
    tables = [table.persist() for table in tables] if is_persisted else tables
    expected = pd.DataFrame(X.repeat(weights, 0), dtype=float).groupby(labels.repeat(weights))
    actual = stats.quantile(tables[0], [0.1, 0.5], by=tables[1], weights=tables[2])
    assert_allclose(actual, expected.quantile([0.1, 0.5]), rtol=1e-14)


@pytest.mark.parametrize("bins", [7, [-np.inf, -np.inf, -1, 0, 0, 0, 2, 3, 3], [0, 1, np.inf]])
def test_histograms_match_numpy(device, rng, bins):
    X = np.column_stack([rng.normal(size=999), rng.integers(-3, 5, 999), np.ones(999)])
    X[:2] = [[-np.inf], [np.inf]] if np.ndim(bins) else 1
    counts, _ = stats.histogram(device.to_device(X), bins)
    assert_array_equal(counts.T, [np.histogram(column, bins)[0] for column in X.T])


@pytest.mark.parametrize("class_count", [2, 3])
@pytest.mark.parametrize("is_weighted", [False, True])
def test_auc_is_scikit_learns(cuda, rng, class_count, is_weighted):
    y = rng.integers(0, class_count, 3000)
    scores = rng.multinomial(64, [1 / class_count] * class_count, 3000).astype(np.float32) / 64
    scores = scores[:, 1] if class_count == 2 else scores
    weights = rng.random(3000) if is_weighted else None
    expected = metrics.roc_auc_score(y, scores, sample_weight=weights, multi_class="ovr")
    weights = cuda.to_device(weights) if is_weighted else None
    arguments = cuda.to_device(y), cuda.to_device(scores)
    actual = roc_auc_score(*arguments, sample_weight=weights, multi_class="ovr")
    assert_allclose(actual, expected, rtol=1e-13)


@pytest.mark.parametrize(("score", "message"), [(np.nan, "missing values"), (np.inf, "infinity")])
def test_auc_rejects_non_finite_scores(cuda, score, message):
    with pytest.raises(ValueError, match=message):
        roc_auc_score([0, 1, 1], cuda.to_device(np.array([0.0, score, 1])))


def test_gpu_input_gives_the_hosts_results(cuda, rng):
    X = rng.normal(size=(ROW_COUNT, 3))
    y, w = rng.integers(0, 2, ROW_COUNT), rng.integers(0, 3, ROW_COUNT)
    jobs = [
        lambda X, y, w: stats.describe(X),
        lambda X, y, w: stats.describe(X, by=y, weights=w),
        lambda X, y, w: stats.histogram(X, weights=w)[0],
        lambda X, y, w: SimpleImputer(strategy="median").fit(X).statistics_,
        lambda X, y, w: RobustScaler().fit_transform(X),
        lambda X, y, w: MinMaxScaler(clip=True).fit(X[:50]).transform(X),
    ]
    for job in jobs:
        actual = job(*map(cuda.to_device, (X, y, w)))
        assert_allclose(cuda.to_host(actual), job(X, y, w), rtol=1e-10, atol=1e-13)


def test_quantiles_of_one_hot_columns(cuda, rng):
    labels = rng.choice(3, (ROW_COUNT, 1), p=[0.6, 0.3, 0.1])
    steps = OneHotEncoder(), RobustScaler(with_centering=False)
    scaler = make_pipeline(*steps).fit(cuda.to_device(labels))[-1]
    assert_array_equal(scaler.scale_, make_pipeline(*map(clone, steps)).fit(labels)[-1].scale_)
