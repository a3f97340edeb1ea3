"""Target encoding, quantile scores, bins, splines and feature selection."""

from typing import Any

import numpy as np

from benchmarks.data import JobInput
from benchmarks.implementations import import_object
from benchmarks.job import Job
from benchmarks.jobs.pipelines import make_job, sample_rows

SPEEDUP = 5


def with_many_categories(data: JobInput) -> JobInput:
    return JobInput((100 * data.X).round().astype(np.int64), data.y)


def with_counts_and_classes(data: JobInput) -> JobInput:
    return JobInput(np.abs(data.X), np.quantile(data.y, [1 / 3, 2 / 3]).searchsorted(data.y))


def make_transformer_job(path: str, options: dict[str, Any], width: int = 1, **fields: Any) -> Job:
    """Return the job of `fit_transform`, whose result has `width` values for each feature."""

    def fit_transform(library: str, data: JobInput) -> Any:
        return import_object(f"{library}.{path}")(**options).fit_transform(*data)

    fields = {"extract_values": sample_rows, "values_per_row": lambda p: (2 + width) * p} | fields
    return make_job(fit_transform, speedup=SPEEDUP, **fields)


def make_score_job(name: str, **fields: Any) -> Job:
    def compute_scores(library: str, data: JobInput) -> Any:
        return import_object(f"{library}.feature_selection.{name}")(*data)[0]

    return make_job(compute_scores, speedup=SPEEDUP, **fields)


def encode_targets(library: str, data: JobInput) -> Any:
    """The folds are not shuffled, since each library would shuffle in its own way."""
    cv = import_object(f"{library}.model_selection.KFold")()
    return import_object(f"{library}.preprocessing.TargetEncoder")(cv=cv).fit_transform(*data)


# scikit-learn's default is a sample, whose quantiles differ from the exact ones.
ALL_ROWS = {"subsample": None}
JOBS = {
    "target-encode": make_job(
        encode_targets,
        prepare=with_many_categories,
        extract_values=sample_rows,
        values_per_row=lambda p: 4 * p,
        speedup=SPEEDUP,
    ),
    "quantile-transform": make_transformer_job("preprocessing.QuantileTransformer", ALL_ROWS),
    "discretize": make_transformer_job("preprocessing.KBinsDiscretizer", ALL_ROWS, 2),
    "splines": make_transformer_job("preprocessing.SplineTransformer", {}, 7),
    "variance-threshold": make_transformer_job("feature_selection.VarianceThreshold", {}),
    "select-k-best": make_transformer_job(
        "feature_selection.SelectKBest", {}, prepare=with_counts_and_classes
    ),
    "chi2-scores": make_score_job("chi2", prepare=with_counts_and_classes),
    "f-regression": make_score_job("f_regression"),
}
