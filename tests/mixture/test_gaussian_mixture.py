import dask
import numpy as np
import pytest
import sklearn.metrics
import sklearn.mixture
import sklearn.model_selection
import sklearn.pipeline
import sklearn.preprocessing
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.exceptions import ConvergenceWarning

import dmlstats
from dmlstats.mixture import GaussianMixture
from tests.input_formats import compute_to_host, make_dask_array, make_dask_frame, make_frame
from tests.mixture.problems import COVARIANCE_TYPES, assert_same_fit, create_start, draw_clusters

X, LABELS = draw_clusters()
WEIGHTS = np.arange(len(X)) % 5 % 3
REPEATED = X.repeat(WEIGHTS, axis=0)


@pytest.mark.parametrize("covariance_type", COVARIANCE_TYPES)
def test_the_fit_and_all_results_are_scikit_learns(covariance_type):
    start = create_start(X[:3], covariance_type)
    model = GaussianMixture(**start)
    expected = sklearn.mixture.GaussianMixture(**start)
    assert_array_equal(model.fit_predict(X), expected.fit_predict(X))
    assert_same_fit(model, expected)
    for method in "predict_proba", "score_samples", "score", "bic", "aic":
        assert_allclose(getattr(model, method)(X), getattr(expected, method)(X), rtol=1e-8)


def test_every_input_format_gives_the_fit_of_repeated_rows(input_format):
    start = create_start(X[:3], tol=0.1)
    expected = sklearn.mixture.GaussianMixture(**start).fit(REPEATED)
    table, weights = input_format(X, WEIGHTS)
    model = GaussianMixture(**start).fit(table, sample_weight=weights)
    assert_same_fit(model, expected)
    assert_allclose(model.bic(table, weights), expected.bic(REPEATED), rtol=1e-10)
    probabilities = model.predict_proba(table)
    assert dask.is_dask_collection(probabilities) == dask.is_dask_collection(table)
    assert_allclose(compute_to_host(probabilities), expected.predict_proba(X), rtol=1e-8)


def test_starts_share_one_pass_for_each_iteration(recorded_passes):
    GaussianMixture(**create_start(X[:3], tol=0.01)).fit(X)
    expected = sklearn.mixture.GaussianMixture(**create_start(X[:3], tol=0.01)).fit(X)
    assert len(recorded_passes) == expected.n_iter_
    recorded_passes.clear()
    with pytest.warns(ConvergenceWarning, match="max_iter=4"):
        GaussianMixture(3, init_params="random_from_data", n_init=5, max_iter=4, tol=0).fit(X)
    assert list(map(len, recorded_passes)) == [5] * (1 + 4)


def test_the_most_likely_start_is_used():
    options = {"init_params": "random_from_data", "random_state": 0}
    bounds = [GaussianMixture(5, n_init=n, **options).fit(X).lower_bound_ for n in (1, 3, 9)]
    assert bounds == sorted(bounds)
    assert bounds[0] < bounds[-1]


@pytest.mark.parametrize("init_params", ["kmeans", "k-means++", "random", "random_from_data"])
def test_each_initialization_finds_separate_clusters(init_params):
    values, labels = draw_clusters(spread=8)
    model = GaussianMixture(3, init_params=init_params, n_init=8, tol=1e-4, random_state=0)
    predicted = model.fit_predict(make_dask_array((50, 0, 70), values))
    assert sklearn.metrics.adjusted_rand_score(labels, predicted.compute()) == 1


@pytest.mark.parametrize("covariance_type", COVARIANCE_TYPES)
def test_the_kmeans_start_has_the_clusters_moments(covariance_type):
    values, _ = draw_clusters(spread=20)
    options = {"covariance_type": covariance_type, "max_iter": 0, "random_state": 0}
    model = GaussianMixture(3, **options).fit(values)
    expected = sklearn.mixture.GaussianMixture(3, **options).fit(values)
    assert (model.n_iter_, model.converged_, model.lower_bound_) == (0, False, -np.inf)
    assert_allclose(model.score_samples(values), expected.score_samples(values), rtol=1e-9)


def test_random_responsibilities_do_not_depend_on_the_partitions():
    model = GaussianMixture(3, init_params="random", max_iter=0, random_state=0)
    expected = model.fit(X, sample_weight=WEIGHTS).means_
    assert_allclose(model.weights_ @ expected, REPEATED.mean(axis=0))
    model.fit(make_dask_array((7, 0, 113), X), sample_weight=WEIGHTS)
    assert_allclose(model.means_, expected)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_a_warm_start_continues_the_fit():
    start = create_start(X[:3], warm_start=True, max_iter=2)
    model, expected = GaussianMixture(**start), sklearn.mixture.GaussianMixture(**start)
    for _ in range(8):
        assert_same_fit(model.fit(X), expected.fit(X))
    with pytest.raises(ValueError, match="warm_start=True needs the fitted shape"):
        model.set_params(**create_start(X[:2])).fit(X)


@pytest.mark.parametrize("covariance_type", COVARIANCE_TYPES)
def test_samples_have_the_fitted_moments(covariance_type):
    model = GaussianMixture(**create_start(X[:3], covariance_type, random_state=0)).fit(X)
    rows, labels = model.sample(30_000)
    assert_allclose(np.bincount(labels) / len(labels), model.weights_, atol=0.01)
    for k, mean in enumerate(model.means_):
        covariance = model.covariances_ if covariance_type == "tied" else model.covariances_[k]
        covariance = covariance if np.ndim(covariance) == 2 else covariance * np.eye(4)
        assert_allclose(rows[labels == k].mean(axis=0), mean, atol=0.08)
        assert_allclose(np.cov(rows[labels == k].T), covariance, atol=0.15)


def test_results_follow_assigned_parameters():
    expected = sklearn.mixture.GaussianMixture(**create_start(X[:3])).fit(X)
    for model in GaussianMixture(3), GaussianMixture(3, random_state=0).fit(X[::-1] + 5):
        for name in "weights_", "means_", "precisions_cholesky_":
            setattr(model, name, getattr(expected, name))
        assert_allclose(model.score_samples(X), expected.score_samples(X), rtol=1e-12)


def test_a_search_of_a_pipeline_is_scikit_learns():
    def search(library, table):
        model = library.mixture.GaussianMixture(**create_start(X[:3] / 2, tol=0.01))
        pipeline = library.pipeline.make_pipeline(library.preprocessing.StandardScaler(), model)
        grid = {"gaussianmixture__reg_covar": [0.01, 1.0]}
        return library.model_selection.GridSearchCV(pipeline, grid, cv=2).fit(table)

    table = make_dask_frame((50, 70), make_frame(X))
    actual, expected = search(dmlstats, table), search(sklearn, X)
    scores = [result.cv_results_["mean_test_score"] for result in (actual, expected)]
    assert_allclose(*scores, rtol=1e-9)
    for method in "predict", "predict_proba", "score_samples":
        result = getattr(actual, method)(table).compute()
        assert_allclose(result, getattr(expected, method)(X), rtol=1e-8)


def test_models_fit_together_in_shared_passes(recorded_passes):
    starts = [create_start(X[:k]) for k in (2, 3)]
    models = dmlstats.fit_together([GaussianMixture(**start) for start in starts], X)
    assert len(recorded_passes) == max(model.n_iter_ for model in models)
    for model, start in zip(models, starts, strict=True):
        assert_same_fit(model, sklearn.mixture.GaussianMixture(**start).fit(X))


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"weights_init": [0.5, 0.6]}, "'weights_init'.* sum of 1"),
        ({"means_init": np.ones((2, 3))}, r"means_init must have the shape \(2, 4\)"),
        ({"means_init": np.full((2, 4), np.nan)}, "means_init contains NaN"),
        ({"precisions_init": np.ones((2, 4, 4))}, "'precisions_init'.* positive definite"),
        ({"precisions_init": [np.tri(4)] * 2}, "'precisions_init'.* symmetric"),
        ({"precisions_init": [1, 0], "covariance_type": "spherical"}, "must be positive"),
        ({"n_components": 121}, "n_samples=120, n_components=121"),
        ({"n_components": 10**12}, "Too many components"),
    ],
)
def test_invalid_parameters_are_named(parameters, message):
    with pytest.raises(ValueError, match=message):
        GaussianMixture(2).set_params(**parameters).fit(make_dask_frame((50, 70), make_frame(X)))


@pytest.mark.parametrize(
    ("value", "message"),
    [(np.nan, "'c2' has missing"), (np.inf, "'c2' contains infinity"), (1e200, "too large")],
)
def test_invalid_rows_are_named(value, message):
    model, table = GaussianMixture(**create_start(X[:3])).fit(make_frame(X)), make_frame(X.copy())
    table.iloc[77, 2] = value
    for method in model.fit, model.predict, model.score:
        with pytest.raises(ValueError, match=message):
            method(table)
