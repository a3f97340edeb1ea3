from fractions import Fraction

import dask
import numpy as np
import pytest
import scipy.sparse as sp
import sklearn.cluster
import sklearn.metrics
import sklearn.model_selection
from numpy.testing import assert_allclose
from scipy.spatial.distance import cdist

import dmlstats
from dmlstats import metrics
from dmlstats._engine.core import resources
from dmlstats._solvers.neighbors import silhouette
from dmlstats.metrics import _silhouette
from tests.input_formats import compute_to_host, make_dask_array, make_dask_frame, make_frame
from tests.mixture.problems import draw_clusters

X, LABELS = draw_clusters(60)
LABELS[[5, 9]] = 7, 8  # Clusters of one row.
OTHER_LABELS = np.arange(60) // 7
WEIGHTS = np.arange(60) % 5 % 3
ROW_SCORES = "silhouette_score", "calinski_harabasz_score", "davies_bouldin_score"
PAIR_SCORES = "rand_score", "adjusted_rand_score"


def assert_same_score(name, arguments, expected_arguments, **options):
    expected = getattr(sklearn.metrics, name)(*expected_arguments)
    assert getattr(metrics, name)(*arguments, **options) == pytest.approx(expected, rel=1e-9)


def test_every_input_format_gives_scikit_learns_scores(input_format):
    table, labels = input_format(X, LABELS)
    assert_same_score("davies_bouldin_score", (table, labels), (X, LABELS))
    assert_same_score("adjusted_rand_score", (labels, OTHER_LABELS), (LABELS, OTHER_LABELS))
    samples = metrics.silhouette_samples(table, labels)
    assert dask.is_dask_collection(samples) == dask.is_dask_collection(table)
    assert_allclose(compute_to_host(samples), sklearn.metrics.silhouette_samples(X, LABELS))


@pytest.mark.parametrize("name", ROW_SCORES)
def test_named_text_labels_and_weights_count_as_repeated_rows(name):
    frame = make_frame(X).assign(cluster=LABELS.astype(str), weight=WEIGHTS)
    repeated = X.repeat(WEIGHTS, axis=0), LABELS.repeat(WEIGHTS)
    for table in frame, make_dask_frame((25, 0, 35), frame):
        assert_same_score(name, (table, "cluster"), repeated, sample_weight="weight")


@pytest.mark.parametrize("name", ROW_SCORES)
def test_offsets_and_units_do_not_change_a_score(name):
    integers = np.round(X * 64).astype(np.int64)
    for table in (integers + 2**23).astype(np.float32), integers + 2**62, integers * 1e-20:
        assert_same_score(name, (table, LABELS), (integers, LABELS))


@pytest.mark.parametrize("name", ROW_SCORES)
def test_equal_rows_give_scikit_learns_score(name):
    for table in np.ones((60, 2)), LABELS[:, None] * 1.0:
        assert_same_score(name, (table, LABELS), (table, LABELS))


@pytest.mark.parametrize("name", ROW_SCORES)
def test_invalid_input_is_named(name):
    score = getattr(metrics, name)
    for labels in np.zeros(60), np.arange(60):
        with pytest.raises(ValueError, match=r"Number of labels is \d+\. Valid values"):
            score(X, labels)
    with pytest.raises(ValueError, match="labels has missing values"):
        score(X, np.where(LABELS == 7, np.nan, LABELS))
    with pytest.raises(ValueError, match="column 1 of X has missing values"):
        score(np.where(X[3, 1] == X, np.nan, X), LABELS)


@pytest.mark.parametrize("metric", ["euclidean", "cosine", "mahalanobis", "seuclidean"])
def test_chunks_add_up_to_the_exact_silhouette(metric, monkeypatch, two_threads):
    for name in "_KERNEL_POINTS", "_LIBRARY_POINTS", "_LIBRARY_QUERIES":
        monkeypatch.setattr(silhouette, name, 16)
    monkeypatch.setattr(dmlstats.devices.cpu_device(), "distance_chunk_size", 128)
    expected = sklearn.metrics.silhouette_samples(X, LABELS, metric=metric)
    assert_allclose(metrics.silhouette_samples(X, LABELS, metric=metric), expected, atol=1e-12)


@pytest.mark.parametrize("sample_size", [None, 40, 99])
def test_a_sample_is_scikit_learns_for_any_kind_of_table(sample_size):
    options = {"sample_size": sample_size, "random_state": 1}
    expected = sklearn.metrics.silhouette_score(X, LABELS, **options)
    for table, metric in [
        (make_dask_frame((25, 0, 35), make_frame(X)), "euclidean"),
        (make_dask_array((25, 0, 35), cdist(X, X)), "precomputed"),
        (sp.csr_array(cdist(X, X)), "precomputed"),
        (sp.csr_array(X), "euclidean"),
    ]:
        actual = metrics.silhouette_score(table, LABELS, metric=metric, **options)
        assert actual == pytest.approx(expected, rel=1e-7)


def test_a_table_beyond_the_memory_limit_needs_a_sample(monkeypatch):
    monkeypatch.setattr(resources, "_MAX_UNCHECKED_BYTES", 0)
    monkeypatch.setattr(_silhouette, "get_min_memory_limit", lambda: 20_000)
    monkeypatch.setattr(_silhouette, "_MAX_PERMUTED_ROWS", 0)
    table, labels = draw_clusters(300, spread=100)
    with pytest.raises(ValueError, match=r"silhouette of 300 rows .* sample_size"):
        metrics.silhouette_score(table, labels)
    actual = metrics.silhouette_score(table, labels, sample_size=30, random_state=0)
    assert actual == pytest.approx(sklearn.metrics.silhouette_score(table, labels), abs=0.01)


def test_an_unknown_metric_is_rejected_before_a_lazy_result():
    with pytest.raises(ValueError, match="'metric' parameter"):
        metrics.silhouette_samples(make_dask_array((25, 35), X), LABELS, metric="nearest")


def test_invalid_precomputed_distances_are_named():
    distances = cdist(X, X)
    for table, message in (distances + 1, "diagonal"), (-distances, "negative"), (X, "square"):
        with pytest.raises(ValueError, match=message):
            metrics.silhouette_score(table, LABELS, metric="precomputed")


@pytest.mark.parametrize("name", PAIR_SCORES)
def test_pair_scores_are_scikit_learns(name):
    for pair in ([], []), ([3], [4]), ([1, 1], [0, 0]), ([1, 2], [3, 4]), ([1, 1], [3, 4]):
        assert_same_score(name, pair, pair)
    pair = LABELS.astype(str), OTHER_LABELS
    assert_same_score(name, pair, [x.repeat(WEIGHTS) for x in pair], sample_weight=WEIGHTS)
    with pytest.raises(ValueError, match="sample_weight leaves no pair"):
        getattr(metrics, name)([0, 1], [0, 1], sample_weight=[1, 0])
    with pytest.raises(ValueError, match="labels_pred contains infinity"):
        getattr(metrics, name)([0, 1], [0, np.inf])
    with pytest.warns(UserWarning, match="labels_true has fractional values"):
        getattr(metrics, name)([0.5, 1], [0, 1])


def test_pair_counts_are_exact_for_a_trillion_rows():
    n = 10**12
    actual = metrics.adjusted_rand_score([0, 0, 1], [0, 1, 1], sample_weight=[n, 1, 1])
    true, predicted, both = (n + 1) * n, n * (n - 1) + 2, n * (n - 1)
    by_chance = Fraction(true * predicted, (n + 2) * (n + 1))
    assert actual == float((both - by_chance) / (Fraction(true + predicted, 2) - by_chance))


def test_cluster_scores_select_a_model_in_a_search():
    def search(library, table, labels):
        def score_silhouette(model, rows, _):
            return library.metrics.silhouette_score(rows, model.predict(rows))

        scoring = {name: name for name in PAIR_SCORES} | {"silhouette": score_silhouette}
        model, grid = library.cluster.KMeans(3, n_init=1), {"init": [X[:3], X[:9:3]]}
        options = {"scoring": scoring, "refit": False, "cv": 2, "error_score": "raise"}
        results = library.model_selection.GridSearchCV(model, grid, **options).fit(table, labels)
        return [results.cv_results_[f"mean_test_{name}"] for name in scoring]

    actual = search(dmlstats, make_dask_array((25, 35), X), make_dask_array((25, 35), LABELS))
    assert_allclose(actual, search(sklearn, X, LABELS), rtol=1e-9)


def test_a_search_weights_the_rand_index():
    model, options = dmlstats.cluster.KMeans(3, init=X[:3]), {"sample_weight": WEIGHTS + 1}
    rows = np.arange(len(X))
    search = dmlstats.model_selection.GridSearchCV(
        model, {}, scoring="rand_score", cv=[(rows, rows)]
    ).fit(X, LABELS, **options)
    pair = (labels.repeat(WEIGHTS + 1) for labels in (LABELS, search.predict(X)))
    assert search.best_score_ == pytest.approx(sklearn.metrics.rand_score(*pair), rel=1e-12)


@pytest.mark.parametrize("scale", [1e-90, 0.02, 3])
def test_fractional_weights_multiply_in_the_pairs_of_the_rand_index(scale):
    rows = np.arange(60)
    true, predicted, weights = rows % 6, rows // 7, (1 + rows % 4) / 4
    pairs = np.outer(weights, weights)
    np.fill_diagonal(pairs, weights * (weights - 1 / scale).clip(0))
    joins = [(labels[:, None] == labels).ravel() for labels in (true, predicted)]
    # The adjusted index is Cohen's kappa of the pairs.
    for score, reference in [
        (metrics.rand_score, sklearn.metrics.accuracy_score),
        (metrics.adjusted_rand_score, sklearn.metrics.cohen_kappa_score),
    ]:
        expected = reference(*joins, sample_weight=pairs.ravel())
        assert score(true, predicted, sample_weight=scale * weights) == pytest.approx(expected)
