"""Statistics by group, tests, classifiers and their metrics."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from benchmarks.data import JobInput
from benchmarks.implementations import import_object, make_supervised_fit, with_float64_input
from benchmarks.job import Implementation, Job
from benchmarks.jobs.core import count_gram_operations

N_CLASSES = 5
TABLE_SHAPES = ("1Mx64", "2000x20")
COLUMN_SHAPES = ("4Mx2", "2000x20")


def make_labels(values: Any, group_count: int) -> Any:
    """Return labels that depend on the values."""
    return ((values // 1) % group_count).astype(np.int64)


def with_class_labels(group_count: int) -> Callable[[JobInput], JobInput]:
    return lambda data: JobInput(data.X, make_labels(data.y, group_count))


def with_many_groups(data: JobInput) -> JobInput:
    return JobInput(data.X, make_labels(data.y * 100_003, min(100_000, len(data.y) // 20)))


def with_two_labels(data: JobInput) -> JobInput:
    return JobInput(
        make_labels(data.y + data.X[:, 0] / 8, N_CLASSES), make_labels(data.y, N_CLASSES)
    )


def with_probabilities(data: JobInput) -> JobInput:
    odds = abs(data.X[:, :N_CLASSES]) + 1
    return JobInput(odds / odds.sum(axis=1, keepdims=True), make_labels(data.y, odds.shape[1]))


def make_call(path: str) -> Implementation:
    return lambda data: import_object(path)(data.X, data.y)


def make_grouped_job(
    name: str, prepare: Callable[[JobInput], JobInput], shapes: tuple[str, ...]
) -> Job:
    def run_pandas(data: JobInput) -> Any:
        return getattr(pd.DataFrame(data.X, copy=False).groupby(np.asarray(data.y)), name)()

    def run_polars(data: JobInput) -> Any:
        frame = import_object("polars.DataFrame")(np.asarray(data.X))
        groups = frame.group_by(import_object("polars.Series")("by", np.asarray(data.y)))
        return groups.agg(getattr(import_object("polars.all")(), name)()).sort("by").drop("by")

    def run_dask(data: JobInput) -> Any:
        frame = import_object("dask.array.hstack")([data.X, data.y[:, None]]).to_dask_dataframe()
        return getattr(frame.groupby(frame.columns[-1], sort=True), name)().compute()

    return Job(
        candidate=lambda data: import_object(f"dmlstats.stats.{name}")(data.X, by=data.y),
        peers={"pandas": run_pandas, "Polars": run_polars},
        dask_peers={"dask.dataframe": run_dask},
        exact=with_float64_input(run_pandas),
        prepare=prepare,
        shapes=shapes,
        operations=lambda shape: 3 * shape.n * shape.p,
    )


def make_test_job(name: str, group_count: int) -> Job:
    def run_scipy(data: JobInput) -> Any:
        X, y = np.asarray(data.X), np.asarray(data.y)
        return import_object(f"scipy.stats.{name}")(
            *(X[y == group] for group in range(group_count))
        )

    return Job(
        candidate=lambda data: import_object(f"dmlstats.stats.{name}")(data.X, by=data.y),
        peers={"SciPy": run_scipy},
        exact=with_float64_input(run_scipy),
        extract_values=lambda result: np.asarray(result.statistic),
        prepare=with_class_labels(group_count),
        shapes=TABLE_SHAPES,
        operations=lambda shape: 3 * shape.n * shape.p,
    )


def make_label_job(
    candidate: Implementation, peers: dict[str, Implementation], **options: Any
) -> Job:
    """Return a job on a column or two of labels, with the first peer as its reference."""
    defaults = {
        "exact": next(iter(peers.values())),
        "prepare": with_two_labels,
        "values_per_row": lambda p: 2,
    }
    return Job(candidate, peers, lambda shape: shape.n, shapes=COLUMN_SHAPES, **defaults | options)


def make_metric_job(name: str, **options: Any) -> Job:
    def run(module: str, data: JobInput) -> Any:
        return import_object(f"{module}.metrics.{name}")(data.y, data.X)

    if name == "accuracy_score":  # dask-ml's log_loss fails with the current scikit-learn.
        options["dask_peers"] = {"dask-ml": partial(run, "dask_ml")}
    return make_label_job(
        partial(run, "dmlstats"), {"scikit-learn": partial(run, "sklearn")}, **options
    )


def make_classifier_job(path: str, attributes: str, **options: Any) -> Job:
    defaults = {
        "prepare": with_class_labels(N_CLASSES),
        "operations": lambda shape: 3 * shape.n * shape.p,
    }
    return Job(
        candidate=make_supervised_fit(f"dmlstats.{path}"),
        peers={"scikit-learn": make_supervised_fit(f"sklearn.{path}")},
        exact=with_float64_input(make_supervised_fit(f"sklearn.{path}")),
        extract_values=lambda model: np.hstack(
            [getattr(model, name) for name in attributes.split()]
        ),
        shapes=TABLE_SHAPES,
        **defaults | options,
    )


def make_probability_job(job: Job) -> Job:
    def run_reference(data: JobInput) -> Any:
        return job.exact(data.head()).predict_proba(np.asarray(data.X, np.float64))

    return job.for_method(
        "predict_proba",
        exact=run_reference,
        operations=lambda shape: 2 * shape.n * shape.p * N_CLASSES,
        values_per_row=lambda p: p + N_CLASSES,
    )


def fit_dask_ml_gaussian(data: JobInput) -> Any:
    """Its fit is lazy, and calls the variances `sigma_`."""
    model = make_supervised_fit("dask_ml.naive_bayes.GaussianNB")(data)
    model.theta_, model.var_ = import_object("dask.compute")(model.theta_, model.sigma_)
    return model


GAUSSIAN = make_classifier_job(
    "naive_bayes.GaussianNB",
    "theta_ var_",
    dask_peers={"dask-ml": fit_dask_ml_gaussian},
)
MULTINOMIAL = make_classifier_job(
    "naive_bayes.MultinomialNB",
    "feature_log_prob_",
    prepare=lambda data: JobInput(abs(data.X) // 1, make_labels(data.y, N_CLASSES)),
)
LDA = make_classifier_job(
    "discriminant_analysis.LinearDiscriminantAnalysis", "coef_", operations=count_gram_operations
)

JOBS: dict[str, Job] = {
    "mean-by": make_grouped_job("mean", with_class_labels(N_CLASSES), TABLE_SHAPES),
    "var-by": make_grouped_job("var", with_class_labels(N_CLASSES), TABLE_SHAPES),
    "var-by-many": make_grouped_job("var", with_many_groups, ("4Mx8", "2000x20")),
    "value-counts": make_label_job(
        lambda data: import_object("dmlstats.stats.value_counts")(data.y),
        {"pandas": lambda data: pd.Series(data.y, copy=False).value_counts()},
        dask_peers={"dask": lambda d: d.y.to_dask_dataframe().value_counts(sort=True).compute()},
        values_per_row=lambda p: 1,
    ),
    "crosstab": make_label_job(
        make_call("dmlstats.stats.crosstab"), {"pandas": make_call("pandas.crosstab")}
    ),
    "chi2": make_label_job(
        make_call("dmlstats.stats.chi2_contingency"),
        {
            "SciPy": lambda data: import_object("scipy.stats.chi2_contingency")(
                make_call("scipy.stats.contingency.crosstab")(data).count
            )
        },
        extract_values=lambda result: np.asarray(result.statistic),
    ),
    "ttest-1samp": Job(
        candidate=lambda data: import_object("dmlstats.stats.ttest_1samp")(data.X, 2),
        peers={"SciPy": lambda data: import_object("scipy.stats.ttest_1samp")(data.X, 2)},
        exact=with_float64_input(lambda data: import_object("scipy.stats.ttest_1samp")(data.X, 2)),
        extract_values=lambda result: np.asarray(result.statistic),
        shapes=TABLE_SHAPES,
        operations=lambda shape: 3 * shape.n * shape.p,
    ),
    "ttest-ind": make_test_job("ttest_ind", 2),
    "f-oneway": make_test_job("f_oneway", N_CLASSES),
    "gaussian-nb-fit": GAUSSIAN,
    "gaussian-nb-proba": make_probability_job(GAUSSIAN),
    "multinomial-nb-fit": MULTINOMIAL,
    "multinomial-nb-proba": make_probability_job(MULTINOMIAL),
    "lda-fit": LDA,
    "lda-proba": make_probability_job(LDA),
    "accuracy": make_metric_job("accuracy_score"),
    "confusion-matrix": make_metric_job("confusion_matrix"),
    "precision-recall": make_metric_job(
        "precision_recall_fscore_support", extract_values=lambda r: np.array(r[:3])
    ),
    "log-loss": make_metric_job(
        "log_loss",
        prepare=with_probabilities,
        exact=with_float64_input(
            lambda data: import_object("sklearn.metrics.log_loss")(data.y, data.X)
        ),
        values_per_row=lambda p: min(p, N_CLASSES) + 1,
    ),
}
