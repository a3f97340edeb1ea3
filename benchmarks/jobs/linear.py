"""Penalized and cross-validated regression, inference and regression metrics."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from benchmarks.data import JobInput, Shape
from benchmarks.implementations import (
    get_linear_coefficients,
    import_object,
    make_intelex_peer,
    make_supervised_fit,
    with_float64_input,
)
from benchmarks.job import Implementation, Job
from benchmarks.jobs.core import count_gram_operations

ALPHA = 0.01
N_CLUSTERS = 1000
RIDGE_ALPHAS = (0.1, 1.0, 10.0)
SHAPES = ("1Mx64", "2000x20")
SLOW_SHAPES = ("250kx64", "2000x20")
CONVERGED = {"tol": 1e-12, "max_iter": 100_000, "precompute": True}
# For when scikit-learn's defaults stop too far from the optimum. Float32 cannot meet a lower tol.
TUNED = {"tol": 1e-6, "precompute": True}


def make_regression_job(**fields: Any) -> Job:
    common = {"operations": count_gram_operations, "values_per_row": lambda p: p + 1, "speedup": 10}
    return Job(**(common | {"shapes": SLOW_SHAPES} | fields))


def make_elastic_net_job(name: str, parameters: dict[str, Any], **fields: Any) -> Job:
    peer = f"sklearn.linear_model.{name}"
    peers = {
        "scikit-learn": make_supervised_fit(peer, **parameters),
        "scikit-learn, tuned": make_supervised_fit(peer, **parameters, **TUNED),
    }
    if not name.endswith("CV"):
        peers |= make_intelex_peer(
            make_supervised_fit(f"sklearnex.preview.linear_model.{name}", **parameters)
        )
    return make_regression_job(
        candidate=make_supervised_fit(f"dmlstats.linear_model.{name}", **parameters),
        peers=peers,
        exact=with_float64_input(make_supervised_fit(peer, **parameters, **CONVERGED)),
        extract_values=get_linear_coefficients,
        tolerance=1e-4,
        **fields,
    )


def make_lasso_path(library: str, **parameters: Any) -> Implementation:
    return lambda data: import_object(f"{library}.linear_model.lasso_path")(*data, **parameters)[1]


def fit_dask_ml_lasso(data: JobInput) -> Any:
    # Its penalty is relative to the sum of the squared errors, not half their mean.
    strength = 1 / (2 * len(data.y) * ALPHA)
    return make_supervised_fit("dask_ml.linear_model.LinearRegression", penalty="l1", C=strength)(
        data
    )


def make_ridge_cv_job(operations: Callable[[Shape], float], **parameters: Any) -> Job:
    peer = make_supervised_fit("sklearn.linear_model.RidgeCV", alphas=RIDGE_ALPHAS, **parameters)
    return make_regression_job(
        candidate=make_supervised_fit(
            "dmlstats.linear_model.RidgeCV", alphas=RIDGE_ALPHAS, **parameters
        ),
        peers={"scikit-learn": peer},
        exact=with_float64_input(peer),
        # The alphas have such similar scores that rounding may choose among them.
        extract_values=lambda model: np.array([model.best_score_]),
        operations=operations,
    )


def make_inference_job(
    cov_type: str, operations: Callable[[Shape], float] = count_gram_operations
) -> Job:
    def make_cluster_options(data: JobInput) -> dict[str, NDArray]:
        return {"groups": np.arange(len(data.y)) % N_CLUSTERS} if cov_type == "cluster" else {}

    def candidate(data: JobInput) -> Any:
        model = make_supervised_fit("dmlstats.linear_model.LinearRegression")(data)
        return model.summary(*data, cov_type=cov_type, **make_cluster_options(data))["std_err"]

    def peer(data: JobInput) -> Any:
        design = np.column_stack([np.ones(len(data.y)), data.X])
        model = import_object("statsmodels.regression.linear_model.OLS")(data.y, design)
        return model.fit(cov_type=cov_type, cov_kwds=make_cluster_options(data)).bse

    return make_regression_job(
        candidate=candidate,
        peers={"statsmodels": peer},
        exact=with_float64_input(peer),
        operations=operations,
    )


def make_metric_job(name: str, in_dask_ml: bool = True) -> Job:
    """Compare a column of X, as the predictions, with y. Its shapes have one column."""

    def make_metric(library: str) -> Implementation:
        def get_first_column(X: Any) -> Any:
            return X.iloc[:, 0] if hasattr(X, "iloc") else X[:, 0]

        return lambda data: import_object(f"{library}.metrics.{name}")(
            data.y, get_first_column(data.X)
        )

    return Job(
        candidate=make_metric("dmlstats"),
        peers={"scikit-learn": make_metric("sklearn")},
        dask_peers={"dask-ml": make_metric("dask_ml")} if in_dask_ml else {},
        exact=with_float64_input(make_metric("sklearn")),
        operations=lambda shape: 3 * shape.n,
        values_per_row=lambda p: 2,
        shapes=("16Mx1", "2000x1"),
    )


JOBS: dict[str, Job] = {
    "lasso-fit": make_elastic_net_job(
        "Lasso", {"alpha": ALPHA}, shapes=SHAPES, dask_peers={"dask-ml": fit_dask_ml_lasso}
    ),
    "elastic-net-fit": make_elastic_net_job(
        "ElasticNet", {"alpha": ALPHA}, shapes=SHAPES, speedup=2
    ),
    "lasso-path": make_regression_job(
        candidate=make_lasso_path("dmlstats"),
        peers={
            "scikit-learn": make_lasso_path("sklearn"),
            "scikit-learn, tuned": make_lasso_path("sklearn", **TUNED),
        },
        exact=with_float64_input(make_lasso_path("sklearn", **CONVERGED)),
        tolerance=1e-4,
        speedup=2,
    ),
    "lasso-cv": make_elastic_net_job("LassoCV", {}),
    "elastic-net-cv": make_elastic_net_job("ElasticNetCV", {}),
    "ridge-cv": make_ridge_cv_job(lambda shape: 3 * count_gram_operations(shape)),
    "ridge-cv-folds": make_ridge_cv_job(count_gram_operations, cv=5),
    "standard-errors": make_inference_job("nonrobust"),
    "robust-errors": make_inference_job("HC1", lambda shape: 2 * count_gram_operations(shape)),
    "clustered-errors": make_inference_job("cluster"),
    "mean-squared-error": make_metric_job("mean_squared_error"),
    "root-mean-squared-error": make_metric_job("root_mean_squared_error", in_dask_ml=False),
    "mean-absolute-error": make_metric_job("mean_absolute_error"),
    "r2-score": make_metric_job("r2_score", in_dask_ml=False),  # dask-ml's fails on current Dask.
}
