import pickle

import dask
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import model_selection, pipeline, preprocessing
from sklearn import neighbors as reference

from dmlstats.model_selection import GridSearchCV, KFold
from dmlstats.neighbors import KNeighborsClassifier, KNeighborsRegressor, NearestNeighbors
from dmlstats.pipeline import make_pipeline
from dmlstats.preprocessing import StandardScaler
from tests.input_formats import (
    compute_to_host,
    make_dask_array,
    make_dask_frame,
    make_frame,
    make_ragged_lengths,
    to_gpu,
)
from tests.neighbors.reference import find_exact_neighbors

CONVERTERS = {
    "in memory": lambda X: X,
    "on Dask": lambda X: make_dask_array(make_ragged_lengths(len(X)), X),
}


@pytest.fixture(params=CONVERTERS)
def convert(request):
    return CONVERTERS[request.param]


def test_predictions_match_scikit_learn_for_every_input_format(input_format, rng):
    X, y, queries = rng.normal(size=(120, 5)), rng.normal(size=120), rng.normal(size=(30, 5))
    model = KNeighborsRegressor(3, weights="distance").fit(*input_format(X, y))
    expected = reference.KNeighborsRegressor(3, weights="distance").fit(X, y).predict(queries)
    assert_allclose(compute_to_host(model.predict(input_format(queries))), expected, rtol=1e-10)


@pytest.mark.parametrize("metric", ["minkowski", "cosine"])
@pytest.mark.parametrize("weights", ["uniform", "distance", lambda d: np.exp(-d)])
def test_classifier_matches_scikit_learn(convert, metric, weights, rng):
    X, y = rng.normal(size=(150, 6)), rng.choice(["oak", "elm", "ash"], 150)
    model = KNeighborsClassifier(4, weights=weights, metric=metric).fit(convert(X[:100]), y[:100])
    expected_model = reference.KNeighborsClassifier(4, weights=weights, metric=metric).fit(
        X[:100], y[:100]
    )
    assert_array_equal(model.classes_, expected_model.classes_)
    assert_array_equal(model.predict(X[90:]), expected_model.predict(X[90:]))
    assert_allclose(model.predict_proba(X[100:]), expected_model.predict_proba(X[100:]), atol=1e-12)
    assert_allclose(np.exp(model.predict_log_proba(X[90:])), model.predict_proba(X[90:]))
    assert_array_equal(compute_to_host(model.predict(None)), expected_model.predict(None))
    weights = rng.random(150)
    assert model.score(convert(X), y, weights) == pytest.approx(expected_model.score(X, y, weights))


def test_a_regressor_predicts_and_scores_several_targets(convert, rng):
    X, Y = rng.normal(size=(80, 3)), rng.normal(size=(80, 2))
    model = KNeighborsRegressor().fit(convert(X), convert(Y))
    expected_model = reference.KNeighborsRegressor().fit(X, Y)
    assert_allclose(model.predict(X + 0.1), expected_model.predict(X + 0.1))
    assert model.score(convert(X), Y) == pytest.approx(expected_model.score(X, Y))
    with pytest.raises(ValueError, match="the fit's 2 columns"):
        model.score(X, Y[:, 0])


@pytest.mark.parametrize("is_lazy_fit", [False, True])
def test_lazy_frames_keep_their_partitions_and_index(is_lazy_fit, rng):
    frame = make_frame(rng.normal(size=(40, 3)), rng.permutation(40)).assign(y=["a", "b"] * 20)
    lazy, X = make_dask_frame((15, 0, 25), frame), frame.to_numpy()[:, :3].astype(float)
    model = KNeighborsClassifier(3).fit(lazy if is_lazy_fit else frame, "y")
    expected_model = reference.KNeighborsClassifier(3).fit(X, frame["y"])
    with dask.config.set(scheduler=lambda *_, **__: pytest.fail("computed")):
        results = *model.kneighbors(lazy), model.predict(lazy)
        graph = model.kneighbors_graph(lazy)
    for result, expected in zip(
        results, (*expected_model.kneighbors(X), expected_model.predict(X)), strict=True
    ):
        assert result.map_partitions(len).compute().tolist() == [15, 0, 25]
        assert result.compute().index.equals(frame.index)
        pd.testing.assert_frame_equal(
            pd.DataFrame(result.compute().to_numpy()), pd.DataFrame(expected), atol=1e-7
        )
    assert_array_equal(graph.compute().toarray(), expected_model.kneighbors_graph(X).toarray())
    assert model.score(lazy, "y") == expected_model.score(X, frame["y"])


@pytest.mark.parametrize("mode", ["connectivity", "distance"])
@pytest.mark.parametrize("excludes_self", [False, True])
def test_kneighbors_graph_matches_scikit_learn(convert, mode, excludes_self, rng):
    X, queries = rng.normal(size=(60, 4)), None if excludes_self else rng.normal(size=(9, 4))
    graph = compute_graph(NearestNeighbors().fit(convert(X)).kneighbors_graph(queries, 3, mode))
    expected = reference.NearestNeighbors().fit(X).kneighbors_graph(queries, 3, mode)
    assert graph.shape == expected.shape
    assert_array_equal(graph.indices, expected.indices)
    assert_allclose(graph.data, expected.data)


def compute_graph(graph):
    return graph.compute() if dask.is_dask_collection(graph) else graph


def test_a_row_is_not_its_own_neighbor_but_its_copies_are(convert):
    model = NearestNeighbors(n_neighbors=2).fit(convert(np.array([[1.5]] * 5 + [[4.0]])))
    distances, rows = map(compute_to_host, model.kneighbors())
    assert rows.tolist() == [[1, 2], [0, 2], [0, 1], [0, 1], [0, 1], [0, 1]]
    assert distances.tolist() == [[0, 0]] * 5 + [[2.5, 2.5]]


def test_the_cosine_distance_resolves_small_angles_and_handles_zero_rows(convert):
    X = np.array([[1, 2e-9], [0, 0], [3, 0], [-1, 0], [0.3, 0.7]])
    model = NearestNeighbors(metric="cosine").fit(convert(X))
    distances, rows = model.kneighbors([[1, 0], [0, 0], [0.3, 0.7]])
    assert rows[:2].tolist() == [[2, 0, 4, 1, 3], [0, 1, 2, 3, 4]]
    assert_allclose(distances[0], [0, 2e-18, 1 - 0.3 / np.hypot(0.3, 0.7), 1, 2], rtol=1e-12)
    assert distances[1].tolist() == [1] * 5
    assert distances[2, 0] == 0


@pytest.mark.parametrize("weighting", ["uniform", "distance"])
def test_weights_are_frequencies(convert, weighting, rng):
    X, y, counts = rng.normal(size=(50, 3)), rng.normal(size=50), rng.integers(0, 4, 50)
    model = KNeighborsRegressor(weights=weighting).fit(convert(X), y, counts)
    expected_model = reference.KNeighborsRegressor(weights=weighting).fit(
        X.repeat(counts, 0), y.repeat(counts)
    )
    assert_allclose(model.predict(X + 0.1), expected_model.predict(X + 0.1))
    rows = compute_to_host(model.kneighbors(return_distance=False))
    assert_array_equal(rows, find_exact_neighbors(X[counts > 0], None, 5)[1])


@pytest.mark.parametrize(("column_count", "query_count"), [(2, 1500), (40, 1500), (40, 9)])
def test_threads_share_the_queries_or_the_rows(
    column_count, query_count, rng, two_threads, monkeypatch
):
    monkeypatch.setattr("dmlstats._solvers.neighbors.local_index._MIN_PRODUCTS_PER_THREAD", 1)
    monkeypatch.setattr("dmlstats._solvers.neighbors.local_index._MAX_BATCH_NEIGHBORS", 1000)
    X = rng.integers(0, 9, (700 + query_count, column_count)).astype(np.float32) + 2**20
    actual = NearestNeighbors(n_neighbors=3).fit(X[:700]).kneighbors(X[700:])
    assert_array_equal(actual, find_exact_neighbors(X[:700], X[700:], 3))


def test_gpu_queries_give_gpu_results(cuda, convert, rng):
    X, y = rng.normal(size=(60, 12)), np.arange(60) % 3
    model = KNeighborsClassifier(metric="cosine").fit(convert(X), y)
    for method in model.predict, model.predict_proba, lambda X: model.kneighbors(X)[1]:
        result = method(to_gpu(X))
        assert cuda.holds(result)
        assert_array_equal(compute_to_host(result), method(X))


def test_a_model_is_unaffected_by_later_writes_to_its_input(rng):
    X, y = rng.normal(size=(20, 2)), rng.normal(size=20)
    model = KNeighborsRegressor().fit(X, y)
    before = model.predict([[0, 0]])
    X[:], y[:] = 0, 0
    assert model.predict([[0, 0]]) == before


@pytest.mark.parametrize(
    ("value", "message"), [(np.nan, "missing"), (np.inf, "infinity"), (1e200, "too large")]
)
def test_bad_values_are_named_in_the_fit_and_in_queries(convert, value, message, rng):
    X = rng.normal(size=(20, 3))
    model = NearestNeighbors().fit(convert(X.copy()))
    X[11, 1] = value
    for call in (model.fit, model.kneighbors):
        with pytest.raises(ValueError, match=f"column 1 of X .*{message}"):
            dask.compute(call(convert(X)))


def test_bad_targets_and_weights_raise(convert, rng):
    X = convert(rng.normal(size=(20, 3)))
    with pytest.raises(ValueError, match="target y has missing"):
        KNeighborsRegressor().fit(X, np.append(np.ones(19), np.nan))
    with pytest.raises(ValueError, match="only one class"):
        KNeighborsClassifier().fit(X, np.ones(20))
    with pytest.raises(ValueError, match="continuous"):
        KNeighborsClassifier().fit(X, rng.random(20))
    with pytest.raises(ValueError, match="Every weight is zero"):
        KNeighborsRegressor().fit(X, np.ones(20), np.zeros(20))
    with pytest.raises(ValueError, match="weights function"):
        KNeighborsRegressor(weights=np.negative).fit(X, np.ones(20)).predict([[0, 0, 0]])


def test_more_neighbors_than_rows_raise_before_any_work(convert):
    model = KNeighborsRegressor(6).fit(X := convert(np.eye(5)), np.ones(5))
    with pytest.raises(ValueError, match="n_neighbors = 6 and n_samples_fit = 5"):
        model.predict(X)
    with pytest.raises(ValueError, match="not its own"):
        model.kneighbors(n_neighbors=5)
    with pytest.raises(ValueError, match="n_neighbors must be an integer"):
        model.kneighbors(X, 0)
    with pytest.raises(ValueError, match="mode must be"):
        model.kneighbors_graph(X, 2, "similarity")


@pytest.mark.parametrize(
    "parameters",
    [{"n_neighbors": 0}, {"n_neighbors": 2.0}, {"metric": "l3"}, {"p": 0}, {"weights": "x"}],
)
def test_wrong_parameters_are_named(parameters):
    with pytest.raises(ValueError, match=f"'{next(iter(parameters))}' parameter"):
        KNeighborsRegressor(**parameters).fit(np.eye(5), np.ones(5))


def test_a_pickle_holds_the_rows(convert, rng):
    X, y = rng.normal(size=(30, 3)), np.arange(30) // 10
    model = KNeighborsClassifier(metric="cosine").fit(convert(X), y, np.arange(30) % 4)
    restored = pickle.loads(pickle.dumps(model))
    assert_array_equal(restored.predict_proba(X), model.predict_proba(X))
    assert isinstance(restored.kneighbors()[0], np.ndarray)


def test_a_search_over_a_pipeline_scores_as_scikit_learns(convert, rng):
    X = rng.normal(size=(90, 3)) * [1, 10, 100]
    y, grid = X[:, 0] > 0, {"kneighborsclassifier__n_neighbors": [1, 7]}
    search = GridSearchCV(
        make_pipeline(StandardScaler(), KNeighborsClassifier()), grid, cv=KFold(3)
    )
    steps = preprocessing.StandardScaler(), reference.KNeighborsClassifier()
    expected_model = model_selection.GridSearchCV(
        pipeline.make_pipeline(*steps), grid, cv=model_selection.KFold(3)
    )
    actual, expected = search.fit(convert(X), y).cv_results_, expected_model.fit(X, y).cv_results_
    assert_allclose(actual["mean_test_score"], expected["mean_test_score"])
    assert_array_equal(compute_to_host(search.predict(convert(X))), expected_model.predict(X))
