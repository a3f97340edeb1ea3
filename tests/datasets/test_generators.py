import pickle
import tracemalloc
from functools import partial

import dask
import numpy as np
import pytest
import sklearn.datasets
from dask.blockwise import optimize_blockwise
from dask.core import flatten
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.linear_model import LogisticRegression

from dmlstats.datasets import _chunked_random, make_blobs, make_classification, make_regression

parametrize_generators = pytest.mark.parametrize(
    "make",
    [
        pytest.param(partial(make_regression, noise=1), id="regression"),
        pytest.param(partial(make_regression, n_targets=2, effective_rank=5), id="low rank"),
        pytest.param(make_classification, id="classification"),
        pytest.param(make_blobs, id="blobs"),
    ],
)


def compute_generated(make, *args, **options):
    return dask.compute(*make(*args, **{"random_state": 0, **options}), scheduler="sync")


@parametrize_generators
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("chunks", [777, "100 KiB", (1024, 10), ((1, 0, 4999), -1)], ids=str)
def test_rows_do_not_depend_on_chunks(make, dtype, chunks):
    X, y = make(5000, 64, chunks=chunks, dtype=dtype, random_state=0)
    assert X.npartitions > 1
    assert X.chunks[0] == y.chunks[0]
    assert X.dtype == dtype
    for lazy, expected in zip(
        (X, y), compute_generated(make, 5000, 64, chunks=-1, dtype=dtype), strict=True
    ):
        assert (lazy.shape, lazy.dtype) == (expected.shape, expected.dtype)
        assert_array_equal(lazy.compute(), expected, strict=True)


@parametrize_generators
def test_no_row_repeats_within_or_across_seeds(make):
    tables = [make(5000, 64, random_state=seed)[0] for seed in (0, 1, None, None)]
    rows = np.vstack(dask.compute(*tables))
    assert len(np.unique(rows.sum(axis=1))) == len(rows)


@parametrize_generators
def test_an_unseeded_table_is_the_same_each_time_it_is_computed(make):
    X, _ = make(50, 10)
    assert_array_equal(X.compute(), X.compute())


@parametrize_generators
def test_one_task_draws_a_partitions_features_and_targets(make, monkeypatch):
    starts, draw = [], _chunked_random._draw_rows

    def record_draw(*arguments):
        starts.append(arguments[-1][0].start)
        return draw(*arguments)

    monkeypatch.setattr(_chunked_random, "_draw_rows", record_draw)
    X, y = make(30, 10, chunks=10)
    assert starts == []
    dask.compute(X, y, scheduler="sync")
    assert sorted(starts) == [0, 10, 20]


@parametrize_generators
def test_a_terabyte_costs_no_memory_and_fuses_with_later_steps(make):
    make(10, 10)  # Imports are not the table's cost.
    tracemalloc.start()
    X, _ = make(10**10, 25, dtype="float32", chunks=10**6, random_state=0)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert X.nbytes == 10**12
    assert peak < 10e6
    assert len(pickle.dumps(X.dask)) < 1e6
    doubled = 2 * X
    assert len(optimize_blockwise(doubled.dask, list(flatten(doubled.__dask_keys__()))).layers) == 1


@pytest.mark.parametrize("n_targets", [1, 3])
def test_regression_follows_its_coefficients_bias_and_noise(n_targets):
    options = {"n_informative": 3, "n_targets": n_targets, "bias": 7, "noise": 0.5, "coef": True}
    X, y, coef = compute_generated(make_regression, 40_000, 8, **options)
    residual = y - X @ coef
    assert np.count_nonzero(coef) == 3 * n_targets
    assert_allclose([residual.mean(), residual.std()], [7, 0.5], atol=0.01)
    assert_allclose(np.cov(X.T), np.eye(8), atol=0.03)


@pytest.mark.parametrize("shuffle", [False, True])
def test_informative_features_come_first_unless_shuffled(shuffle):
    *_, coef = make_regression(shuffle=shuffle, coef=True, random_state=0)
    assert coef[:10].all() != shuffle


def test_effective_rank_gives_scikit_learns_singular_values():
    options = {"effective_rank": 4, "tail_strength": 0.2}
    actual, _ = compute_generated(make_regression, 20_000, 12, **options)
    expected, _ = sklearn.datasets.make_regression(20_000, 12, random_state=0, **options)
    assert_allclose(np.linalg.svdvals(actual), np.linalg.svdvals(expected), rtol=0.03)


@pytest.mark.parametrize("shuffle", [False, True])
def test_blobs_have_the_requested_sizes_centers_and_deviations(shuffle):
    sizes, centers, deviations = [60_000, 0, 30_000], [[0, 5], [1, 1], [-9, 2]], [1, 1, 0.1]
    X, y = compute_generated(
        make_blobs, sizes, centers=centers, cluster_std=deviations, shuffle=shuffle
    )
    assert np.bincount(y).tolist() == sizes
    for cluster in (0, 2):
        assert_allclose(X[y == cluster].mean(axis=0), centers[cluster], atol=0.02)
        assert_allclose(X[y == cluster].std(axis=0), deviations[cluster], rtol=0.02)
    assert np.mean(y[:2000] == 0) == pytest.approx(2 / 3 if shuffle else 1, abs=0.04)


@pytest.mark.parametrize("n_samples", [1, 2, 11, 100])
def test_blobs_divide_rows_as_scikit_learns_do(n_samples):
    _, y, centers = compute_generated(make_blobs, n_samples, center_box=(2, 3), return_centers=True)
    assert_array_equal(np.sort(y), sklearn.datasets.make_blobs(n_samples, shuffle=False)[1])
    assert centers.shape == (3, 2)
    assert np.all((centers >= 2) & (centers <= 3))


def test_classes_have_the_requested_proportions():
    options = {"n_classes": 3, "n_informative": 3, "weights": [0.7, 0.2]}
    _, y = compute_generated(make_classification, 10_000, flip_y=0, **options)
    assert np.bincount(y).tolist() == [7000, 2000, 1000]
    _, noisy = compute_generated(make_classification, 10_000, flip_y=0.3, **options)
    assert np.mean(noisy != y) == pytest.approx(0.3 * 2 / 3, abs=0.02)


def test_unshuffled_columns_are_informative_redundant_repeated_then_noise():
    options = {"n_informative": 3, "n_redundant": 2, "n_repeated": 1, "shuffle": False}
    X, _ = compute_generated(make_classification, 500, 8, **options)
    assert [np.linalg.matrix_rank(X[:, :end]) for end in (3, 6, 8)] == [3, 3, 5]
    assert any(np.array_equal(X[:, 5], column) for column in X.T[:5])


@pytest.mark.parametrize("n_informative", [1, 70])
@pytest.mark.parametrize("hypercube", [True, False])
def test_clusters_lie_at_different_corners_or_inside_them(n_informative, hypercube):
    options = {"n_informative": n_informative, "n_redundant": 0, "n_clusters_per_class": 1}
    options |= {"class_sep": 1000, "flip_y": 0, "hypercube": hypercube}
    X, y = compute_generated(make_classification, 2000, n_informative, **options)
    centroids = np.array([X[y == label].mean(axis=0) for label in (0, 1)])
    assert np.allclose(np.abs(centroids), 1000, atol=1) == hypercube
    assert LogisticRegression().fit(X / 1000, y).score(X / 1000, y) == 1


def test_classification_shifts_and_then_scales():
    original, _ = compute_generated(make_classification, 50, 4)
    transformed, _ = compute_generated(make_classification, 50, 4, shift=[1, 2, 3, 4], scale=10)
    assert_allclose(transformed, (original + np.array([1, 2, 3, 4])) * 10)
    random, _ = compute_generated(make_classification, 2000, shift=None, scale=None, shuffle=False)
    assert np.ptp(random[:, 4:].std(axis=0)) > 20
    assert np.ptp(random[:, 4:].mean(axis=0) / random[:, 4:].std(axis=0)) > 1


@pytest.mark.parametrize(
    ("make", "name", "value"),
    [
        (make_regression, "n_samples", 0),
        (make_regression, "n_samples", 1e6),
        (make_regression, "n_targets", 0),
        (make_regression, "noise", -1),
        (make_regression, "noise", [1, 2]),
        (make_regression, "bias", np.nan),
        (make_regression, "bias", "high"),
        (make_regression, "effective_rank", 0),
        (make_regression, "tail_strength", 2),
        (make_regression, "dtype", "int32"),
        (make_regression, "chunks", 0),
        (make_regression, "chunks", -5),
        (make_regression, "chunks", 2.5),
        (make_regression, "chunks", None),
        (make_regression, "random_state", -1),
        (make_classification, "n_features", 3),
        (make_classification, "n_classes", 3),
        (make_classification, "weights", [0.9, 0.9]),
        (make_classification, "weights", [1.5]),
        (make_classification, "weights", [0.2, 0.3, 0.5]),
        (make_classification, "flip_y", 1.5),
        (make_classification, "scale", [1, 2]),
        (make_blobs, "n_samples", [0, 0]),
        (make_blobs, "n_samples", [5, -1]),
        (make_blobs, "centers", 0),
        (make_blobs, "centers", [1, 2]),
        (partial(make_blobs, [5, 5]), "centers", 3),
        (make_blobs, "cluster_std", [1, 2]),
        (make_blobs, "center_box", (1, 0)),
    ],
)
def test_a_bad_parameter_is_rejected_at_once_by_name(make, name, value):
    with pytest.raises((TypeError, ValueError), match=name):
        make(**{name: value})
