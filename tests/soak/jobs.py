"""Fits of mixed kinds on one table, each with its expected result from another library."""

import time
from functools import cache, partial
from unittest import mock

import dask.dataframe as dd
import numpy as np
import pandas as pd
import sklearn.cluster
import sklearn.compose
import sklearn.decomposition
import sklearn.feature_extraction.text
import sklearn.linear_model
import sklearn.metrics
import sklearn.mixture
import sklearn.model_selection
import sklearn.neighbors
import sklearn.pipeline
import sklearn.preprocessing

import dmlstats
import dmlstats.feature_extraction.text
from dmlstats._solvers.dbscan import distributed
from tests.mixture.problems import create_start

N_PARTITIONS, N_ROWS = 12, 500
FEATURES = ["a", "b", "c", "d"]
CENTERS = 3.0 * np.eye(3, 4)


def make_partition(index, seconds=0.0):
    time.sleep(seconds)  # So that a fault has something to interrupt.
    rng = np.random.default_rng(index)
    group = rng.integers(3, size=N_ROWS)
    X = rng.normal(size=(N_ROWS, 4)) * [1, 2, 0.5, 1.5] + CENTERS[group]
    y = X @ [1, -1, 2, 0] + group + 3 * rng.normal(size=N_ROWS)
    frame = pd.DataFrame(X, columns=FEATURES)
    return frame.assign(y=y, label=(y > 1).astype(int), kind=np.array(["u", "v", "w"])[group])


def make_lazy_table(seconds=0.03):
    return dd.from_map(
        partial(make_partition, seconds=seconds), range(N_PARTITIONS), meta=make_partition(0)[:0]
    )


def _fit_pipeline(library, table):
    columns = library.compose.make_column_transformer(
        (library.preprocessing.StandardScaler(), FEATURES),
        (library.preprocessing.OneHotEncoder(), ["kind"]),
    )
    model = library.pipeline.make_pipeline(columns, library.linear_model.Ridge())
    return model.fit(table[[*FEATURES, "kind"]], table["y"])[-1].coef_


def _fit_search(library, table):
    model, grid = library.linear_model.Ridge(), {"alpha": [1.0, 1e4]}
    search = library.model_selection.GridSearchCV(model, grid, cv=3)
    return search.fit(table[FEATURES], table["y"]).cv_results_["mean_test_score"]


def _fit_logistic(library, table):
    options = {"solver": "newton-cholesky", "tol": 1e-12} if library is sklearn else {}
    model = library.linear_model.LogisticRegression(**options)
    return model.fit(table[FEATURES], table["label"]).coef_


def _fit_kmeans(library, table):
    model = library.cluster.KMeans(3, init=CENTERS, n_init=1, tol=0)
    return model.fit(table[FEATURES]).cluster_centers_


def _fit_boosting(_, table):
    """The expected model is that of a fit in memory, which has the same bits."""
    model = dmlstats.ensemble.HistGradientBoostingRegressor(max_iter=30, max_leaf_nodes=8)
    return model.fit(table[FEATURES], table["y"]).predict(make_partition(99)[FEATURES])


def _fit_dbscan(library, table):
    with mock.patch.object(distributed, "_MIN_REGION_VALUES", 1000):  # A region for each worker.
        return np.asarray(library.cluster.DBSCAN(0.7).fit_predict(table[FEATURES]))


def _fit_mixture(library, table):
    model = library.mixture.GaussianMixture(**create_start(CENTERS))
    return model.fit(table[FEATURES]).covariances_


def _fit_tfidf(library, table):
    documents = table["kind"] + " " + (10 * table["a"]).astype(int).astype(str)
    model = library.feature_extraction.text.TfidfVectorizer(token_pattern=r"\w+", min_df=3)
    return model.fit(documents).idf_


def _query_neighbors(library, table):
    model = library.neighbors.NearestNeighbors(n_neighbors=3).fit(table[FEATURES])
    return np.asarray(model.kneighbors(make_partition(99)[FEATURES][:5])[0])


def _fit_random_forest(_, table):
    """No other library draws the same samples, so the reference is the fit in memory."""
    model = dmlstats.ensemble.RandomForestRegressor(8, max_depth=5, random_state=0)
    return model.fit(table[FEATURES], table["y"]).predict(make_partition(99)[FEATURES])


def _fit_isolation_forest(_, table):
    model = dmlstats.ensemble.IsolationForest(n_estimators=8, contamination=0.1, random_state=0)
    return model.fit(table[FEATURES]).decision_function(make_partition(99)[FEATURES])


def _compute_statistic(name, library, table):
    if library is sklearn:
        return getattr(table[FEATURES], name)()
    return getattr(dmlstats.stats, name)(table[FEATURES])


JOBS = {
    "cov": partial(_compute_statistic, "cov"),
    "median": partial(_compute_statistic, "median"),
    "AUC": lambda library, t: library.metrics.roc_auc_score(t["label"], t["a"]),
    "PCA": lambda library, t: library.decomposition.PCA().fit(t[FEATURES]).explained_variance_,
    "ridge": lambda library, t: library.linear_model.Ridge().fit(t[FEATURES], t["y"]).coef_,
    "logistic": _fit_logistic,
    "k-means": _fit_kmeans,
    "boosting": _fit_boosting,
    "DBSCAN": _fit_dbscan,
    "mixture": _fit_mixture,
    "TF-IDF": _fit_tfidf,
    "neighbors": _query_neighbors,
    "pipeline": _fit_pipeline,
    "search": _fit_search,
    "random forest": _fit_random_forest,
    "isolation forest": _fit_isolation_forest,
}


@cache
def compute_expected(name):
    table = pd.concat(map(make_partition, range(N_PARTITIONS)), ignore_index=True)
    return np.asarray(JOBS[name](sklearn, table))


def check_result(name, result):
    expected = compute_expected(name)
    tolerance = 1e-4 if name == "logistic" else 1e-9
    np.testing.assert_allclose(result, expected, rtol=0, atol=tolerance * np.abs(expected).max())
