"""The initialization of KMeans: its quality, its number of passes, and its reproducibility."""

import dask
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.cluster import KMeans as Reference

from dmlstats.cluster import KMeans
from tests.cluster.test_kmeans import make_overlapping_blobs
from tests.input_formats import make_dask_array, make_ragged_lengths


def make_small_distant_blobs(rng):
    distant_rows = rng.normal(0, 3000, (29, 5)).repeat(4, axis=0)
    return np.vstack([np.zeros((20_000, 5)), distant_rows]) + rng.normal(size=(20_116, 5)), 30


def make_multiscale_blobs(rng):
    centers = rng.normal(size=(12, 3)) * np.geomspace(30, 1e6, 12)[:, None]
    X = centers.repeat(np.geomspace(8000, 3, 12).astype(int), axis=0)
    return X + rng.normal(size=X.shape), 12


def make_sorted_grid(rng):
    X = 6.0 * np.indices((6, 6)).reshape(2, -1).T.repeat(300, axis=0)
    return X + rng.normal(size=X.shape), 36


def make_heavy_tails(rng):
    return rng.lognormal(0, 1.5, (10_000, 4)), 10


@pytest.mark.parametrize(
    "make_data",
    [make_small_distant_blobs, make_multiscale_blobs, make_sorted_grid, make_heavy_tails],
)
def test_the_inertia_is_as_low_as_in_scikit_learn(make_data, rng):
    X, n_clusters = make_data(rng)
    seeds = range(
        20 if make_data is make_heavy_tails else 5
    )  # There a fit's inertia varies by 4 %.
    actual, expected = (
        np.mean([estimator_class(n_clusters, random_state=seed).fit(X).inertia_ for seed in seeds])
        for estimator_class in (KMeans, Reference)
    )
    assert actual <= 1.02 * expected


def test_initialization_takes_two_passes_which_restarts_share(recorded_passes):
    KMeans(5, n_init=4, max_iter=1, random_state=0).fit(make_overlapping_blobs(10_000))
    assert [len(requests) for requests in recorded_passes] == [1, 4, 4, 4]


def test_restarts_return_the_lowest_inertia():
    X = make_overlapping_blobs()
    one, many = (KMeans(12, init="random", n_init=n, random_state=0).fit(X) for n in (1, 20))
    assert many.inertia_ < one.inertia_
    assert_array_equal(many.labels_, many.predict(X))


def test_random_rows_are_drawn_by_weight():
    X, weights = np.array([[0.0], [1], [10]]), [1, 1, 2]
    # The first center ends at 10 if it starts there, or if it starts at 1 and the other at 0.
    fits = (KMeans(2, init="random", n_init=1, random_state=seed) for seed in range(300))
    fraction = np.mean([fit.fit(X, sample_weight=weights).labels_[2] == 0 for fit in fits])
    assert fraction == pytest.approx(1 / 2 + 1 / 4 * 1 / 3, abs=0.07)


@pytest.mark.parametrize("init", ["k-means||", "random"])
def test_workers_do_not_change_the_centers_or_their_order(init, on_cluster):
    X = make_dask_array(make_ragged_lengths(6000), make_overlapping_blobs(6000))
    model = KMeans(6, init=init, n_init=2, max_iter=3, random_state=1)
    on_workers = model.fit(X.persist()).cluster_centers_
    with dask.config.set(scheduler="synchronous"):
        assert_allclose(model.fit(X).cluster_centers_, on_workers, 1e-10)


def test_ranks_agree_on_when_to_stop(on_cluster):
    X = make_dask_array((3, 3), [[0], [2], [20], [22], [40], [42]]).persist()
    for seed in range(10):
        centers = KMeans(3, n_init=3, random_state=seed).fit(X).cluster_centers_
        assert sorted(centers.ravel()) == [1, 21, 41]


def test_tie_breaking_is_deterministic_for_one_seed():
    X = make_dask_array((1, 1, 1, 1), [[0, 0], [0, 2], [2, 0], [2, 2]])
    first, *other_models = (KMeans(2, n_init=10, random_state=3).fit(X) for _ in range(3))
    assert first.inertia_ == 4
    for other in other_models:
        assert_array_equal(other.cluster_centers_, first.cluster_centers_)


def test_initialization_runs_on_a_gpu(cuda, rng):
    centers = np.array([[0], [50], [-900]], np.float32).repeat([4000, 150, 2], axis=0)
    X = centers + rng.standard_normal((len(centers), 3), np.float32)
    model = KMeans(3, random_state=0)
    labels = model.fit_predict(cuda.to_device(X))
    assert cuda.holds(labels)
    assert sorted(np.bincount(model.labels_)) == [2, 150, 4000]
    assert model.inertia_ == pytest.approx(Reference(3, random_state=0).fit(X).inertia_, 1e-4)


def test_a_function_chooses_the_initial_centers_among_the_rows():
    X, seen = np.arange(40.0).reshape(20, 2), []

    def choose_extremes(rows, n_clusters, random_state):
        seen.append((np.sort(rows, axis=0), random_state.rand()))
        return rows[[rows[:, 0].argmax(), rows[:, 0].argmin()]]

    model = KMeans(2, init=choose_extremes, n_init=2).fit(make_dask_array((8, 12), X))
    assert model.cluster_centers_.tolist() == [[29, 30], [9, 10]]
    assert np.array_equal(seen[0][0], X)
    assert seen[0][1] != seen[1][1]
    with pytest.raises(ValueError, match="does not match the number of clusters 3"):
        KMeans(3, init=choose_extremes).fit(X)
