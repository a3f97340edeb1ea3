"""Splits, cross-validation and searches."""

from dataclasses import replace
from functools import partial
from typing import Any

import dask
import numpy as np
from numpy.typing import NDArray

from benchmarks.data import JobInput
from benchmarks.implementations import import_object, with_float64_input
from benchmarks.job import Implementation, Job
from benchmarks.jobs.core import count_gram_operations
from benchmarks.jobs.groups import with_class_labels

ALPHAS = np.geomspace(0.01, 100, 10)
SHAPES = ("1Mx64", "2000x20")
SEARCH_SHAPES = ("200kx64", "2000x20")


def with_binary_labels(data: JobInput) -> JobInput:
    return JobInput(data.X, (data.y > np.median(data.y)).astype(np.int64))


def make_split(library: str, stratified: bool = False) -> Implementation:
    def call(data: JobInput) -> Any:
        options = {"stratify": data.y} if stratified else {"shuffle": True}
        splits = import_object(f"{library}.model_selection.train_test_split")(
            *data, test_size=0.25, random_state=0, **options
        )
        if dask.is_dask_collection(data.X):
            import_object("distributed.wait")(splits := dask.persist(*splits))
        return splits

    return call


def summarize_splits(splits: list[Any]) -> NDArray:
    """Return the sizes and the sum of y, which are the same for every correct split."""
    train, test = (np.asarray(labels, np.float64) for labels in splits[2:])
    return np.array([len(train), len(test), train.sum() + test.sum()])


def make_split_job(stratified: bool, **fields: Any) -> Job:
    peer = make_split("sklearn", stratified)
    return Job(
        candidate=make_split("dmlstats", stratified),
        peers={"scikit-learn": peer},
        exact=peer,
        extract_values=summarize_splits,
        operations=lambda shape: 0,
        values_per_row=lambda p: 2 * (p + 1),
        shapes=SHAPES,
        **fields,
    )


def make_cross_validation(library: str, model: str, scoring: str | None) -> Implementation:
    return lambda data: import_object(f"{library}.model_selection.cross_val_score")(
        import_object(f"{library}.{model}")(), *data, scoring=scoring
    )


def make_search(library: str, model: str, grid: dict[str, Any], **options: Any) -> Implementation:
    def call(data: JobInput) -> Any:
        estimator = import_object(f"{'dmlstats' if library == 'dmlstats' else 'sklearn'}.{model}")()
        grid_search = import_object(f"{library}.model_selection.GridSearchCV")(
            estimator, grid, cv=5, **options
        )
        return grid_search.fit(*data).cv_results_["mean_test_score"]

    return call


def make_scores_job(implementation: Any, *arguments: Any, **fields: Any) -> Job:
    peer = implementation("sklearn", *arguments)
    return Job(
        candidate=implementation("dmlstats", *arguments),
        peers={"scikit-learn": peer},
        exact=with_float64_input(peer),
        operations=count_gram_operations,
        values_per_row=lambda p: 2 * (p + 1),
        **({"shapes": SEARCH_SHAPES, "speedup": 3} | fields),
    )


RIDGE = "linear_model.Ridge", {"alpha": ALPHAS}
LOGISTIC = "linear_model.LogisticRegression", {"C": [0.01, 1.0, 100.0]}
CONVERGED: dict[str, Any] = {"solver": ["newton-cholesky"], "tol": [1e-10]}
LOG_LOSS = {"scoring": "neg_log_loss"}

JOBS: dict[str, Job] = {
    "train-test-split": make_split_job(False, dask_peers={"dask-ml": make_split("dask_ml")}),
    "stratified-split": make_split_job(True, prepare=with_class_labels(10)),
    "cross-val-ridge": make_scores_job(make_cross_validation, RIDGE[0], None, shapes=SHAPES),
    "cross-val-auc": make_scores_job(
        make_cross_validation,
        "naive_bayes.GaussianNB",
        "roc_auc",
        prepare=with_binary_labels,
        tolerance=1e-4,
    ),
    "grid-search-ridge": make_scores_job(
        make_search, *RIDGE, dask_peers={"dask-ml": make_search("dask_ml", *RIDGE)}
    ),
    "grid-search-logistic": replace(
        make_scores_job(
            partial(make_search, **LOG_LOSS), *LOGISTIC, prepare=with_binary_labels, tolerance=1e-4
        ),
        exact=with_float64_input(
            make_search("sklearn", LOGISTIC[0], LOGISTIC[1] | CONVERGED, **LOG_LOSS)
        ),
    ),
}
