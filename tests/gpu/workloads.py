"""Small public calls that cover every kind of summary. Each returns a NumPy array."""

from uuid import uuid4

import dask.array as da
import numpy as np
from distributed import wait

from dmlstats import metrics, stats
from dmlstats.cluster import KMeans
from dmlstats.decomposition import PCA
from dmlstats.discriminant_analysis import LinearDiscriminantAnalysis
from dmlstats.linear_model import (
    LassoCV,
    LinearRegression,
    LogisticRegression,
    PoissonRegressor,
    Ridge,
    RidgeCV,
)
from dmlstats.mixture import GaussianMixture
from dmlstats.model_selection import GridSearchCV, KFold
from dmlstats.naive_bayes import GaussianNB, MultinomialNB
from dmlstats.preprocessing import MinMaxScaler, OneHotEncoder
from tests.dask_clusters import get_running_workers, wait_until
from tests.input_formats import to_gpu
from tests.mixture.problems import create_start

LENGTHS = (60, 0, 80, 100)


def create_arrays(row_count=240):
    """Return features, targets and weights. Sorted labels differ between partitions."""
    rng = np.random.default_rng(0)
    labels = np.sort(rng.integers(0, 3, row_count))
    X = rng.normal(5, 1, (row_count, 4)) + labels[:, None]
    return {
        "X": X,
        "y": X @ np.arange(4.0) + rng.normal(size=row_count),
        "labels": labels,
        "categories": labels[:, None],
        "binary": (X[:, 0] + rng.normal(size=row_count) > 6).astype(np.int64),
        "probabilities": rng.dirichlet(np.ones(3), row_count),
        "weights": rng.integers(0, 3, row_count).astype(np.float64),
    }


def partition_arrays(arrays, store_partition, lengths=LENGTHS):
    """Return persisted Dask arrays. `store_partition(index, rows)` gives an array or a future."""

    def partition(array):
        name, splits = f"partitions-{uuid4().hex}", np.split(array, np.cumsum(lengths)[:-1])
        graph = {
            (name, index, *[0] * (array.ndim - 1)): store_partition(index, rows)
            for index, rows in enumerate(splits)
        }
        return da.Array(graph, name, (lengths, *[(n,) for n in array.shape[1:]]), meta=array[:0])

    return {name: partition(array) for name, array in arrays.items()}


def partition_on_host(arrays, lengths=LENGTHS):
    return partition_arrays(arrays, lambda _, rows: rows, lengths)


def partition_on_gpu(arrays, lengths=LENGTHS):
    return partition_arrays(arrays, lambda _, rows: to_gpu(rows), lengths)


def partition_on_workers(client, arrays, converters=(to_gpu, to_gpu), lengths=LENGTHS):
    """Give partitions to the workers in turn, each of which applies its own converter."""
    wait_until(lambda: len(get_running_workers(client)) >= len(converters))
    workers, futures = get_running_workers(client), []

    def submit_partition(index, rows):
        rank = index % len(converters)
        options = {"workers": [workers[rank]], "allow_other_workers": True, "pure": False}
        futures.append(client.submit(converters[rank], rows, **options))
        return futures[-1]

    partitions = partition_arrays(arrays, submit_partition, lengths)
    with client.as_current():
        wait(futures)
    return partitions


def _fit(create_estimator, target, attribute):
    def fit(X, weights, **arrays):
        estimator = create_estimator().fit(X, arrays.get(target), sample_weight=weights)
        return getattr(estimator, attribute)

    return fit


def _search_grid(X, y, **_):
    search = GridSearchCV(Ridge(), {"alpha": [0.1, 10, 1000]}, cv=KFold(3))
    return search.fit(X, y).cv_results_["mean_test_score"]


def _score_classifier(X, labels, weights, **_):
    return GaussianNB().fit(X, labels).score(X, labels, sample_weight=weights)


def _score_poisson(X, labels, weights, **_):
    return PoissonRegressor().fit(X, labels).score(X, labels, sample_weight=weights)


def _compute_robust_errors(X, y, labels, **_):
    model = LinearRegression().fit(X, y)
    return model.summary(X, y, cov_type="cluster", groups=labels).select_dtypes("number").to_numpy()


def _fit_mixture(X, weights, **_):
    model = GaussianMixture(**create_start([[5] * 4, [7] * 4], tol=0.01))
    return model.fit(X, sample_weight=weights).covariances_


WORKLOADS = {
    "mean": lambda X, weights, **_: stats.mean(X, weights=weights),
    "cov": lambda X, **_: stats.cov(X),
    "skew": lambda X, **_: stats.skew(X),
    "grouped description": lambda X, labels, **_: stats.describe(X, by=labels).to_numpy(),
    "median": lambda X, weights, **_: stats.median(X, weights=weights),
    "grouped variance": lambda X, labels, **_: stats.var(X, by=labels).to_numpy(),
    "extremes": lambda X, **_: MinMaxScaler().fit(X).data_range_,
    "categories": lambda categories, **_: OneHotEncoder().fit(categories).categories_[0],
    "PCA": lambda X, **_: PCA(2).fit(X).components_,
    "least squares": _fit(LinearRegression, "y", "coef_"),
    "clustered errors": _compute_robust_errors,
    "leave-one-out": _fit(RidgeCV, "y", "best_score_"),
    "lasso folds": _fit(lambda: LassoCV(alphas=3, cv=3), "y", "mse_path_"),
    "logistic": _fit(LogisticRegression, "binary", "coef_"),
    "multinomial": _fit(LogisticRegression, "labels", "coef_"),
    "Poisson score": _score_poisson,
    "k-means": lambda X, **_: KMeans(3, n_init=10, random_state=0).fit(X).inertia_,
    "mixture": _fit_mixture,
    "LDA": lambda X, labels, **_: LinearDiscriminantAnalysis().fit(X, labels).coef_,
    "counts": _fit(MultinomialNB, "labels", "feature_count_"),
    "accuracy": _score_classifier,
    "log loss": lambda labels, probabilities, weights, **_: metrics.log_loss(
        labels, probabilities, sample_weight=weights
    ),
    "confusion": lambda labels, binary, **_: metrics.confusion_matrix(labels, binary),
    "F-score": lambda labels, binary, **_: metrics.precision_recall_fscore_support(
        labels, binary, zero_division=0
    ),
    "matches": lambda labels, binary, **_: metrics.accuracy_score(labels, binary),
    "label counts": lambda labels, **_: stats.value_counts(labels),
    "R squared": lambda y, labels, weights, **_: metrics.r2_score(y, labels, sample_weight=weights),
    "AUC": lambda binary, y, **_: metrics.roc_auc_score(binary, y),
    "grid search": _search_grid,
}
