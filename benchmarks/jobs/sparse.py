"""Statistics, scalers and direct solvers on CSR matrices."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from benchmarks import formulas as f
from benchmarks.data import JobInput
from benchmarks.implementations import (
    get_linear_coefficients,
    import_object,
    make_fit,
    make_statistic,
    make_supervised_fit,
    with_float64_input,
)
from benchmarks.job import Job
from benchmarks.jobs.core import ALPHA, N_COMPONENTS, PCA, count_gram_operations

PER_ROW = 35
N_CLASSES = 8
# To center sparse rows, scikit-learn's Lasso visits them all for each coefficient that it changes.
MAX_LASSO_ITERATIONS = 25
LASSO_ALPHA = 0.001
NARROW_SHAPES = ("1Mx500", "2000x20")
ALL_SHAPES = ("1Mx200000", *NARROW_SHAPES)


def make_sparse_job(**fields: Any) -> Job:
    common = {"operations": lambda shape: 2 * shape.n * shape.p, "shapes": ALL_SHAPES}
    return Job(sparse=PER_ROW, **(common | fields))


def make_model_job(
    path: str, make_implementation: Any = make_fit, parameters: Any = (), **fields: Any
) -> Job:
    """Return the job of fitting a model, against scikit-learn's of the same name."""
    peer = make_implementation(f"sklearn.{path}", **dict(parameters))
    candidate = make_implementation(f"dmlstats.{path}", **dict(parameters))
    fields = {"peers": {"scikit-learn": peer}, "exact": with_float64_input(peer)} | fields
    return make_sparse_job(candidate=candidate, **fields)


def derive_method_job(job: Job, method: str, **changes: Any) -> Job:
    """Return the job of calling a method of the fitted models."""

    def run_reference(data: JobInput) -> Any:
        return getattr(job.exact(data.head()), method)(data.X.astype(np.float64))

    cost = {"operations": lambda shape: 2 * shape.n * shape.p, "tolerance": None}
    return job.for_method(method, exact=run_reference, **(cost | changes))


def compute_sklearn_moments(data: JobInput) -> tuple[NDArray, NDArray]:
    mean, var = import_object("sklearn.utils.sparsefuncs.mean_variance_axis")(data.X, axis=0)
    return mean, var * (data.X.shape[0] / (data.X.shape[0] - 1))


def compute_scipy_mean(data: JobInput) -> NDArray:
    return np.ones(data.X.shape[0], data.X.dtype) @ data.X / data.X.shape[0]


def compute_scipy_cov(data: JobInput) -> NDArray:
    n, mean = data.X.shape[0], compute_scipy_mean(data)
    return ((data.X.T @ data.X).toarray() - n * np.outer(mean, mean)) / (n - 1)


def with_class_labels(data: JobInput) -> JobInput:
    edges = np.quantile(data.y, np.arange(1, N_CLASSES) / N_CLASSES)
    return JobInput(data.X, np.searchsorted(edges, data.y))


def fit_lasso_from_covariance(data: JobInput) -> Any:
    """Fit a square design that has the same mean products as the centered rows."""
    (n, p), mean = data.X.shape, compute_scipy_mean(data)
    y_mean = data.y.mean(dtype=np.float64)
    root = np.linalg.cholesky(compute_scipy_cov(data) * (n - 1) / n)
    target = np.linalg.solve(root, data.X.T @ (data.y.astype(np.float64) - y_mean) / n)
    model = import_object("sklearn.linear_model.Lasso")(
        LASSO_ALPHA / p, fit_intercept=False, tol=1e-13
    )
    model.fit(root.T, target)
    model.intercept_ = y_mean - mean @ model.coef_
    return model


def make_linear_job(name: str, parameters: dict[str, Any], **fields: Any) -> Job:
    peer = f"sklearn.linear_model.{name}"
    capped = parameters | ({"max_iter": MAX_LASSO_ITERATIONS} if name == "Lasso" else {})
    peers = {
        "scikit-learn": make_supervised_fit(peer, **capped),
        "scikit-learn, tuned": make_supervised_fit(peer, **capped, tol=1e-7),
    }
    exact = with_float64_input(make_supervised_fit(peer, **parameters, tol=1e-13))
    costs = {"operations": count_gram_operations, "shapes": NARROW_SHAPES}
    fields = (
        {"peers": peers, "exact": exact, "extract_values": get_linear_coefficients} | costs | fields
    )
    return make_model_job(f"linear_model.{name}", make_supervised_fit, parameters, **fields)


SCALED = {"extract_values": lambda matrix: matrix.data, "values_per_row": lambda p: 2 * p}
SCALER = make_model_job(
    "preprocessing.StandardScaler",
    parameters={"with_mean": False},
    extract_values=lambda model: np.append(model.mean_, model.var_),
)
MAX_ABS = make_model_job("preprocessing.MaxAbsScaler", extract_values=lambda model: model.scale_)
BAYES = make_model_job(
    "naive_bayes.MultinomialNB",
    make_supervised_fit,
    prepare=with_class_labels,
    extract_values=lambda model: model.feature_log_prob_,
)
DECOMPOSITION = {
    "operations": count_gram_operations,
    "shapes": NARROW_SHAPES,
    "extract_values": PCA.extract_values,
}
SPARSE_PCA = make_model_job(
    "decomposition.PCA", make_fit, {"n_components": N_COMPONENTS}, **DECOMPOSITION
)
LINEAR = make_linear_job("LinearRegression", {})

JOBS: dict[str, Job] = {
    "sparse-mean": make_sparse_job(
        candidate=make_statistic("mean"),
        peers={
            "SciPy": compute_scipy_mean,
            "scikit-learn": lambda data: compute_sklearn_moments(data)[0],
        },
        exact=with_float64_input(compute_scipy_mean),
    ),
    "sparse-var": make_sparse_job(
        candidate=make_statistic("var"),
        peers={"scikit-learn": lambda data: compute_sklearn_moments(data)[1]},
        exact=with_float64_input(lambda data: compute_sklearn_moments(data)[1]),
    ),
    "sparse-cov": make_sparse_job(
        candidate=make_statistic("cov"),
        peers={"SciPy": compute_scipy_cov},
        reference=f.compute_covariance,
        operations=count_gram_operations,
        shapes=NARROW_SHAPES,
    ),
    "sparse-scaler-fit": SCALER,
    "sparse-scaler-transform": derive_method_job(SCALER, "transform", **SCALED),
    "sparse-maxabs-fit": MAX_ABS,
    "sparse-bayes-fit": BAYES,
    "sparse-bayes-proba": derive_method_job(BAYES, "predict_proba"),
    "sparse-pca-fit": SPARSE_PCA,
    "sparse-pca-transform": derive_method_job(SPARSE_PCA, "transform", extract_values=np.abs),
    "sparse-svd-fit": make_model_job(
        "decomposition.TruncatedSVD",
        make_fit,
        {"n_components": N_COMPONENTS},
        exact=with_float64_input(
            make_fit(
                "sklearn.decomposition.TruncatedSVD", n_components=N_COMPONENTS, algorithm="arpack"
            )
        ),
        **DECOMPOSITION,
    ),
    "sparse-linear-fit": LINEAR,
    "sparse-linear-predict": derive_method_job(LINEAR, "predict"),
    "sparse-ridge-fit": make_linear_job("Ridge", {"alpha": ALPHA}),
    "sparse-lasso-fit": make_linear_job(
        "Lasso",
        {"alpha": LASSO_ALPHA},
        tolerance=1e-4,
        exact=with_float64_input(fit_lasso_from_covariance),
    ),
}
