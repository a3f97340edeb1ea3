"""Encoders, the imputer, polynomial features and a pipeline of numbers."""

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import sparse

from benchmarks.data import JobInput
from benchmarks.implementations import import_object
from benchmarks.job import Implementation, Job

SHAPES = ("500kx16", "2000x20")
_SAMPLED_ROWS = 1000


def with_missing_values(data: JobInput) -> JobInput:
    is_missing = np.random.default_rng(0).random(data.X.shape, np.float32) < 0.05
    return JobInput(np.where(is_missing, np.nan, data.X), data.y)


def with_categories(data: JobInput) -> JobInput:
    return JobInput(data.X.round().astype(np.int64), data.y)


def sample_rows(result: Any) -> np.ndarray:
    rows = result[:: 1 + result.shape[0] // _SAMPLED_ROWS]
    return rows.toarray() if sparse.issparse(rows) else np.asarray(rows)


def make_job(run: Callable[[str, JobInput], Any], on_dask: bool = False, **fields: Any) -> Job:
    """Return the job in which each library, given its name, does the same work."""

    def bind_library(library: str) -> Implementation:
        return lambda data: run(library, data)

    def run_reference(data: JobInput) -> Any:
        X = data.X.astype(np.float64) if data.X.dtype.kind == "f" else data.X
        return run("sklearn", JobInput(X, data.y.astype(np.float64)))

    return Job(
        candidate=bind_library("dmlstats"),
        peers={"scikit-learn": bind_library("sklearn")},
        dask_peers={"dask-ml": bind_library("dask_ml")} if on_dask else {},
        exact=run_reference,
        **{"operations": lambda shape: shape.n * shape.p, "shapes": SHAPES, **fields},
    )


def make_imputer_job(strategy: str, on_dask: bool = False) -> Job:
    return make_job(
        lambda library, data: import_object(f"{library}.impute.SimpleImputer")(
            strategy=strategy
        ).fit(data.X),
        on_dask,
        prepare=with_missing_values,
        extract_values=lambda imputer: np.asarray(imputer.statistics_, np.float64),
    )


def make_transformer_job(path: str, **fields: Any) -> Job:
    return make_job(
        lambda library, data: import_object(f"{library}.{path}")().fit_transform(data.X),
        **{"extract_values": sample_rows, "values_per_row": lambda p: 3 * p, **fields},
    )


def fit_pipeline(library: str, data: JobInput) -> Any:
    paths = "impute.SimpleImputer", "preprocessing.StandardScaler", "linear_model.Ridge"
    steps = [import_object(f"{library}.{path}")() for path in paths]
    return import_object(f"{library}.pipeline.make_pipeline")(*steps).fit(*data)


JOBS = {
    "impute-mean": make_imputer_job("mean", on_dask=True),
    "impute-median": make_imputer_job("median"),
    "impute": make_transformer_job("impute.SimpleImputer", prepare=with_missing_values),
    "one-hot": make_transformer_job("preprocessing.OneHotEncoder", prepare=with_categories),
    "ordinal": make_transformer_job("preprocessing.OrdinalEncoder", prepare=with_categories),
    "polynomial": make_transformer_job(
        "preprocessing.PolynomialFeatures", values_per_row=lambda p: p + (p + 1) * (p + 2) // 2
    ),
    "pipeline-fit": make_job(
        fit_pipeline,
        prepare=with_missing_values,
        extract_values=lambda model: np.append(model[-1].coef_, model[-1].intercept_),
        operations=lambda shape: shape.n * shape.p * (shape.p + 7),
        values_per_row=lambda p: 3 * p,
    ),
}
