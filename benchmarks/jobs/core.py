"""Moments, PCA, least squares and their transforms."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from benchmarks import formulas as f
from benchmarks.data import N_FACTORS, JobInput, Moments, Shape
from benchmarks.implementations import (
    get_linear_coefficients,
    make_fit,
    make_intelex_peer,
    make_statistic,
    make_supervised_fit,
)
from benchmarks.job import Implementation, Job

N_COMPONENTS = 4
ALPHA = 100.0


def make_intelex_statistic(name: str) -> dict[str, Implementation]:
    run = make_fit("sklearnex.basic_statistics.BasicStatistics", result_options=name)
    return make_intelex_peer(lambda data: getattr(run(data), f"{name}_"))


def compute_intelex_cov(data: JobInput) -> NDArray:
    model = make_fit("sklearnex.preview.covariance.EmpiricalCovariance", store_precision=False)(
        data
    )
    return model.covariance_ * (len(data.X) / (len(data.X) - 1))


def count_gram_operations(shape: Shape) -> float:
    return shape.n * shape.p * (shape.p + 1)


def with_close_variances(data: JobInput) -> JobInput:
    """Add factors of equal variance to white noise, so that only sampling separates their axes."""
    rng, (n_rows, feature_count) = np.random.default_rng(2), data.X.shape
    axes = np.linalg.qr(rng.standard_normal((feature_count, N_FACTORS)))[0].T.astype(data.X.dtype)
    X = rng.standard_normal(data.X.shape, data.X.dtype)
    X += rng.standard_normal((n_rows, N_FACTORS), data.X.dtype) @ (4 * axes)
    return JobInput(X, data.y)


def make_pca_job(component_count: int) -> Job:
    def solve(moments: Moments) -> Any:
        return f.build_pca(moments, component_count)

    make_pca = partial(make_fit, n_components=component_count)
    return Job(
        candidate=make_pca("dmlstats.decomposition.PCA"),
        peers={
            "NumPy": lambda data: solve(f.compute_uncentered_moments(data.X)),
            "scikit-learn": make_pca("sklearn.decomposition.PCA"),
            **make_intelex_peer(make_pca("sklearnex.decomposition.PCA")),
        },
        # Its default solver is randomized, with no power iterations, and gives a different result.
        dask_peers={"dask-ml": make_pca("dask_ml.decomposition.PCA", svd_solver="full")},
        reference=solve,
        # Libraries differ in the signs of components.
        extract_values=lambda model: (
            np.abs(model.components_.T) * np.sqrt(model.explained_variance_)
        ),
        operations=count_gram_operations,
        solve=solve,
    )


def make_linear_job(name: str, dask_peers: dict[str, Implementation], **parameters: float) -> Job:
    def solve(moments: Moments) -> Any:
        return f.solve_least_squares(moments, **parameters)

    return Job(
        candidate=make_supervised_fit(f"dmlstats.linear_model.{name}", **parameters),
        peers={
            "NumPy": lambda data: solve(f.compute_uncentered_moments(*data)),
            "scikit-learn": make_supervised_fit(f"sklearn.linear_model.{name}", **parameters),
            **make_intelex_peer(
                make_supervised_fit(f"sklearnex.linear_model.{name}", **parameters)
            ),
        },
        dask_peers=dask_peers,
        reference=solve,
        extract_values=get_linear_coefficients,
        operations=lambda shape: count_gram_operations(shape) + 2 * shape.n * shape.p,
        solve=solve,
        values_per_row=lambda p: p + 1,
    )


SCALER = Job(
    candidate=make_fit("dmlstats.preprocessing.StandardScaler"),
    peers={
        "NumPy": lambda data: f.build_scaler(*f.compute_uncentered_var(data.X, ddof=0)),
        "scikit-learn": make_fit("sklearn.preprocessing.StandardScaler"),
    },
    dask_peers={"dask-ml": make_fit("dask_ml.preprocessing.StandardScaler")},
    reference=lambda moments: f.build_scaler(moments.mean, np.diag(moments.xx) / moments.n),
    extract_values=lambda model: np.append(model.mean_, model.scale_),
    operations=lambda shape: 3 * shape.n * shape.p,
)
PCA = make_pca_job(N_COMPONENTS)
LINEAR = make_linear_job(
    "LinearRegression", {"dask-ml": make_supervised_fit("dask_ml.linear_model.LinearRegression")}
)

JOBS: dict[str, Job] = {
    "mean": Job(
        candidate=make_statistic("mean"),
        peers={
            "NumPy": lambda data: f.compute_blas_mean(data.X),
            "np.mean": lambda data: np.asarray(data.X).mean(axis=0),
            **make_intelex_statistic("mean"),
        },
        frame_peers={"pandas": lambda data: data.X.mean()},
        dask_peers={"dask.array": lambda data: data.X.mean(axis=0).compute()},
        reference=lambda moments: moments.mean,
        operations=lambda shape: shape.n * shape.p,
    ),
    "var": Job(
        candidate=make_statistic("var"),
        peers={
            "NumPy": lambda data: f.compute_uncentered_var(data.X)[1],
            "np.var": lambda data: np.asarray(data.X).var(axis=0, ddof=1),
            **make_intelex_statistic("variance"),
        },
        frame_peers={"pandas": lambda data: data.X.var()},
        dask_peers={"dask.array": lambda data: data.X.var(axis=0, ddof=1).compute()},
        reference=lambda moments: np.diag(f.compute_covariance(moments)),
        operations=SCALER.operations,
    ),
    "cov": Job(
        candidate=make_statistic("cov"),
        peers={
            "NumPy": lambda data: f.compute_covariance(f.compute_uncentered_moments(data.X)),
            "np.cov": lambda data: np.cov(data.X, rowvar=False),
            **make_intelex_peer(compute_intelex_cov),
        },
        frame_peers={"pandas": lambda data: data.X.cov()},
        dask_peers={"dask.array": lambda data: np.cov(data.X, rowvar=False).compute()},
        reference=f.compute_covariance,
        operations=count_gram_operations,
    ),
    "corr": Job(
        candidate=make_statistic("corr"),
        peers={
            "NumPy": lambda data: f.compute_correlation(f.compute_uncentered_moments(data.X).xx),
            "np.corrcoef": lambda data: np.corrcoef(data.X, rowvar=False),
            **make_intelex_peer(lambda data: f.compute_correlation(compute_intelex_cov(data))),
        },
        # DataFrame.corr loops over the pairs of columns, and takes minutes on a wide frame.
        frame_peers={"pandas": lambda data: f.compute_correlation(data.X.cov().to_numpy())},
        dask_peers={"dask.array": lambda data: np.corrcoef(data.X, rowvar=False).compute()},
        reference=lambda moments: f.compute_correlation(moments.xx),
        operations=count_gram_operations,
    ),
    "scaler-fit": SCALER,
    "scaler-transform": SCALER.for_method(
        "transform", operations=lambda shape: 2 * shape.n * shape.p, values_per_row=lambda p: 2 * p
    ),
    "pca-fit": PCA,
    "pca-close-fit": replace(
        make_pca_job(N_FACTORS),
        prepare=with_close_variances,
        exact=lambda data: f.build_pca(Moments.from_blocks(data.blocks()), N_FACTORS),
        shapes=("3Mx72",),
    ),
    "pca-transform": PCA.for_method(
        "transform",
        extract_values=lambda scores: np.abs(np.asarray(scores)),
        operations=lambda shape: 2 * shape.n * shape.p * N_COMPONENTS,
        values_per_row=lambda p: p + N_COMPONENTS,
    ),
    "linear-fit": LINEAR,
    "linear-predict": LINEAR.for_method("predict", operations=lambda shape: 2 * shape.n * shape.p),
    "ridge-fit": make_linear_job("Ridge", {}, alpha=ALPHA),
}
