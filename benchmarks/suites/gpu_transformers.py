"""The GPU benchmark's jobs for scalers, encoders, decompositions and splits."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import combinations_with_replacement
from typing import Any

import numpy as np

from benchmarks.suites.gpu_estimator_jobs import EstimatorJobs, apply_affine
from benchmarks.suites.gpu_functions import (
    compute_covariance,
    compute_mean,
    compute_quantiles,
    compute_scatter,
    compute_variance,
    count_labels,
)
from benchmarks.suites.gpu_inputs import CLASS_COUNT, DEFAULT, VECTORS
from benchmarks.suites.gpu_job import BANDWIDTH_BOUND, GRAM_BOUND, GpuJob
from benchmarks.suites.gpu_libraries import Library
from dmlstats import preprocessing
from dmlstats.compose import ColumnTransformer
from dmlstats.decomposition import PCA, TruncatedSVD
from dmlstats.impute import SimpleImputer
from dmlstats.model_selection import train_test_split

COMPONENT_COUNT = 8
HALF = DEFAULT.column_count // 2


def compute_standard_scale(xp: Library, X: Any) -> np.ndarray:
    return np.sqrt(compute_variance(xp, X) * (len(X) - 1) / len(X))


def download_extremes(xp: Library, X: Any) -> np.ndarray:
    return np.array([*map(xp.download, xp.compute_extremes(X))])


def create_scaler_jobs(
    estimator: Any, attribute: str, formula: Any, get_map: Callable[..., Any], **fields: Any
) -> Iterator[GpuJob]:
    """`get_map` returns the scale and the offset of a fitted model's `transform`."""
    jobs = EstimatorJobs(estimator)
    yield jobs.create_fit_job(attribute, formula, **fields)
    yield jobs.create_method_job(
        "transform",
        lambda xp, model, X: xp.multiply_add(X, *(xp.upload(a, X) for a in get_map(model))),
    )


def get_standard_map(model: Any) -> tuple[np.ndarray, np.ndarray]:
    return 1 / model.scale_, -model.mean_ / model.scale_


def get_column_transformer_map(model: Any) -> np.ndarray:
    first, remainder = model.named_transformers_["first"], model.named_transformers_["remainder"]
    return np.hstack([get_standard_map(first), (remainder.scale_, remainder.min_)])


def fit_column_transformer(xp: Library, X: Any) -> np.ndarray:
    low, high = download_extremes(xp, X[:, HALF:])
    return 1 / np.append(compute_standard_scale(xp, X[:, :HALF]), high - low)


def compute_present_mean(xp: Library, X: Any) -> np.ndarray:
    is_missing = xp.isnan(X)
    present_counts = len(X) - xp.download(xp.reduce_columns(is_missing, "sum"))
    return xp.download(xp.reduce_columns(xp.where(is_missing, 0, X), "sum")) / present_counts


def count_categories(xp: Library, X: Any) -> np.ndarray:
    flat_indices = xp.cast(X, "int32")
    flat_indices += xp.create_range(X.shape[1]) * CLASS_COUNT
    counts = count_labels(xp, flat_indices.reshape(-1), X.shape[1] * CLASS_COUNT)
    return np.count_nonzero(counts.reshape(-1, CLASS_COUNT), axis=1)


def get_category_counts(model: Any) -> list[int]:
    return [*map(len, model.categories_)]


def encode_one_hot(xp: Library, model: Any, X: Any) -> Any:
    categories = [xp.upload(values, X) for values in model.categories_]
    indicators = [X[:, index, None] == values for index, values in enumerate(categories)]
    return xp.cast(xp.concatenate(indicators, 1), "float32")


def encode_ordinal(xp: Library, model: Any, X: Any) -> Any:
    codes = np.full((X.shape[1], CLASS_COUNT), -1)
    for row, values in zip(codes, model.categories_, strict=True):
        row[values.astype(int)] = np.arange(len(values))
    flat_indices = X + xp.create_range(X.shape[1]) * CLASS_COUNT
    return xp.cast(xp.upload(codes.ravel(), X), "float32")[flat_indices]


def expand_quadratic(xp: Library, model: Any, X: Any) -> Any:
    padded = xp.concatenate([xp.ones_like(X[:, :1]), X], 1)
    first, second = zip(*combinations_with_replacement(range(padded.shape[1]), 2), strict=True)
    return padded[:, list(first)] * padded[:, list(second)]


def compute_top_eigenvalues(matrix: np.ndarray) -> np.ndarray:
    # With the eigenvectors, which a fit needs.
    return np.linalg.eigh(matrix).eigenvalues[::-1][:COMPONENT_COUNT]


def project_rows(xp: Library, model: Any, X: Any) -> Any:
    mean = getattr(model, "mean_", np.zeros(X.shape[1]))
    return apply_affine(xp, X, model.components_.T, -model.components_ @ mean)


def compute_log_likelihood(xp: Library, model: Any, X: Any) -> float:
    shift, precision = compute_mean(xp, X) - model.mean_, model.get_precision().astype(float)
    second_moment = compute_scatter(xp, X) / len(X) + np.outer(shift, shift)
    normalizer = len(shift) * np.log(2 * np.pi) - np.linalg.slogdet(precision).logabsdet
    return -0.5 * (np.sum(precision * second_moment) + normalizer)


def split_rows(xp: Library, X: Any, y: Any) -> list[Any]:
    order, train_count = xp.draw_permutation(len(X)), len(X) * 3 // 4
    return [array[rows] for array in (X, y) for rows in (order[:train_count], order[train_count:])]


def summarize_split(parts: list[Any]) -> list[float]:
    """Return totals that hold for any split in which each row occurs once, beside its target."""
    X_train, X_test, y_train, y_test = parts
    products = (X_train[:, -1] * y_train).sum(), (X_test[:, -1] * y_test).sum()
    return [len(X_train), float(y_train.sum() + y_test.sum()), float(sum(products))]


# A sample may lack a rare category, so the encoders are fitted on all rows.
_ENCODER_FIELDS: dict[str, Any] = {"roles": ("categories",), "training_rows": None}
ONE_HOT = EstimatorJobs(
    preprocessing.OneHotEncoder(sparse_output=False, dtype=np.float32), **_ENCODER_FIELDS
)
ORDINAL = EstimatorJobs(preprocessing.OrdinalEncoder(dtype=np.float32), **_ENCODER_FIELDS)
LABELS = EstimatorJobs(preprocessing.LabelEncoder(), ("label",))
IMPUTER = EstimatorJobs(SimpleImputer(), ("with_missing",))
POLYNOMIAL = EstimatorJobs(preprocessing.PolynomialFeatures(), ("six_columns",))
PRINCIPAL_AXES = EstimatorJobs(PCA(COMPONENT_COUNT))
TRUNCATED = EstimatorJobs(TruncatedSVD(COMPONENT_COUNT))

JOBS = [
    *create_scaler_jobs(
        preprocessing.StandardScaler(),
        "scale_",
        compute_standard_scale,
        get_standard_map,
        **BANDWIDTH_BOUND,
    ),
    *create_scaler_jobs(
        preprocessing.MinMaxScaler(),
        "data_range_",
        lambda xp, X: np.ptp(download_extremes(xp, X), axis=0),
        lambda model: (model.scale_, model.min_),
        **BANDWIDTH_BOUND,
    ),
    *create_scaler_jobs(
        preprocessing.MaxAbsScaler(),
        "scale_",
        lambda xp, X: np.abs(download_extremes(xp, X)).max(0),
        lambda model: (1 / model.scale_, 0 * model.scale_),
        **BANDWIDTH_BOUND,
    ),
    *create_scaler_jobs(
        preprocessing.RobustScaler(),
        "scale_",
        lambda xp, X: np.ptp(compute_quantiles(xp, X), axis=0),
        lambda model: (1 / model.scale_, -model.center_ / model.scale_),
    ),
    *create_scaler_jobs(
        ColumnTransformer(
            [("first", preprocessing.StandardScaler(), slice(HALF))],
            remainder=preprocessing.MinMaxScaler(),
        ),
        "transformers_",
        fit_column_transformer,
        get_column_transformer_map,
        get_answer=lambda model: get_column_transformer_map(model)[0],
    ),
    IMPUTER.create_fit_job("statistics_", compute_present_mean, **BANDWIDTH_BOUND),
    IMPUTER.create_method_job(
        "transform", lambda xp, model, X: xp.where(xp.isnan(X), xp.upload(model.statistics_, X), X)
    ),
    *(
        EstimatorJobs(encoder.estimator, ("counts",)).create_fit_job(
            "categories_", count_categories, get_answer=get_category_counts
        )
        for encoder in (ONE_HOT, ORDINAL)
    ),
    ONE_HOT.create_method_job("transform", encode_one_hot),
    ORDINAL.create_method_job("transform", encode_ordinal),
    LABELS.create_fit_job(
        "classes_", lambda xp, labels: np.flatnonzero(count_labels(xp, labels)), layout=VECTORS
    ),
    LABELS.create_method_job(
        "transform",
        lambda xp, model, labels: xp.searchsorted(xp.upload(model.classes_, labels), labels),
        layout=VECTORS,
    ),
    POLYNOMIAL.create_method_job("transform", expand_quadratic),
    PRINCIPAL_AXES.create_fit_job(
        "explained_variance_",
        lambda xp, X: compute_top_eigenvalues(compute_covariance(xp, X)),
        **GRAM_BOUND,
    ),
    PRINCIPAL_AXES.create_method_job("transform", project_rows),
    PRINCIPAL_AXES.create_method_job(
        "score", compute_log_likelihood, max_transfer_ratio=None, **GRAM_BOUND
    ),
    TRUNCATED.create_fit_job(
        "singular_values_",
        lambda xp, X: np.sqrt(compute_top_eigenvalues(xp.download(X.T @ X))),
        **GRAM_BOUND,
    ),
    TRUNCATED.create_method_job("transform", project_rows),
    GpuJob(
        "model_selection.train_test_split",
        ("X", "y"),
        partial(train_test_split, random_state=0),
        split_rows,
        summarize_answer=summarize_split,
    ),
]
