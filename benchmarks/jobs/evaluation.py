"""Metrics of predictions, and rank statistics."""

from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.special

from benchmarks.data import JobInput
from benchmarks.implementations import import_object
from benchmarks.job import Implementation, Job
from benchmarks.jobs.quantiles import make_job, make_polars_peer, to_pandas

SHAPES = ("2Mx1", "2000x1")


def with_probabilities(data: JobInput) -> JobInput:
    """Return a probability of the label 1 as X, and the label as y."""
    x = data.X[:, 0]
    return JobInput(scipy.special.expit((x - x.mean()) / x.std()), 1 * (data.y > data.y.mean()))


def with_predicted_labels(data: JobInput) -> JobInput:
    deciles = np.arange(1, 10) / 10
    return JobInput(*(np.quantile(v, deciles).searchsorted(v) for v in (data.X[:, 0], data.y)))


def with_positive_values(data: JobInput) -> JobInput:
    return JobInput(*(np.exp((v - v.mean()) / v.std() / 2) for v in (data.X[:, 0], data.y)))


def with_groups(group_count: int) -> Callable[[JobInput], JobInput]:
    """Return a conversion to standardized values, in groups that have the same distribution."""

    def prepare(data: JobInput) -> JobInput:
        x = data.X[:, 0]
        groups = np.random.default_rng(0).integers(group_count, size=len(x))
        return JobInput((x - x.mean()) / x.std(), groups)

    return prepare


def make_comparison(
    implementation: Callable[[str], Implementation], peer: str, name: str, **fields: Any
) -> Job:
    fields = {"shapes": SHAPES, "speedup": 5, "values_per_row": lambda p: p + 1} | fields
    reference = implementation(peer)
    return make_job(implementation("dmlstats"), reference, {name: reference}, **fields)


def make_metric_job(
    path: str, prepare: Any, extract_values: Any = np.asarray, **options: Any
) -> Job:
    def implementation(library: str) -> Implementation:
        return lambda data: import_object(f"{library}.{path}")(data.y, data.X, **options)

    fields = {"prepare": prepare, "extract_values": extract_values}
    return make_comparison(implementation, "sklearn", "scikit-learn", **fields)


def make_test_job(call: Callable[[str, JobInput], Any], prepare: Any) -> Job:
    """`call` runs the test of the library that it gets the name of."""

    def implementation(library: str) -> Implementation:
        return lambda data: call(library, data).statistic

    return make_comparison(implementation, "scipy", "SciPy", prepare=prepare)


def make_grouped_test_job(name: str, group_count: int) -> Job:
    def call(library: str, data: JobInput) -> Any:
        test = import_object(f"{library}.stats.{name}")
        if library == "dmlstats":
            return test(data.X, by=data.y)
        return test(*(data.X[data.y == group] for group in range(group_count)))

    return make_test_job(call, with_groups(group_count))


def compute_curve_area(curve: Any) -> np.ndarray:
    """Return one number for a curve, whose points depend on the input's precision."""
    return np.array(np.trapezoid(curve[1], curve[0]))


def make_label_precisions(library: str) -> Implementation:
    """Score each feature against a label of its own, so that all the table's values are ranked."""

    def call(data: JobInput) -> Any:
        is_frame = hasattr(data.X, "add")
        indicators = (data.X.add(data.y, axis=0) if is_frame else data.X + data.y[:, None]) > 6
        metric = import_object(f"{library}.metrics.average_precision_score")
        return metric(indicators, data.X, average=None)

    return call


def compute_polars_spearman(pl: Any, frame: Any) -> Any:
    return frame.select(pl.all().rank()).corr().to_numpy()


def compute_pandas_spearman(data: JobInput) -> Any:
    return np.corrcoef(to_pandas(data).rank().to_numpy(), rowvar=False)


JOBS: dict[str, Job] = {
    "f1": make_metric_job("metrics.f1_score", with_predicted_labels, average="macro"),
    "balanced-accuracy": make_metric_job("metrics.balanced_accuracy_score", with_predicted_labels),
    "matthews": make_metric_job("metrics.matthews_corrcoef", with_predicted_labels),
    "classification-report": make_metric_job(
        "metrics.classification_report",
        with_predicted_labels,
        lambda report: np.array([*report["weighted avg"].values()][:3]),
        output_dict=True,
    ),
    "brier": make_metric_job("metrics.brier_score_loss", with_probabilities),
    "calibration-curve": make_metric_job(
        "calibration.calibration_curve", with_probabilities, n_bins=10, strategy="uniform"
    ),
    "average-precision": make_metric_job("metrics.average_precision_score", with_probabilities),
    "roc-curve": make_metric_job("metrics.roc_curve", with_probabilities, compute_curve_area),
    "precision-recall-curve": make_metric_job(
        "metrics.precision_recall_curve", with_probabilities, compute_curve_area
    ),
    "label-precisions": make_comparison(
        make_label_precisions, "sklearn", "scikit-learn", shapes=("500kx16",)
    ),
    "percentage-error": make_metric_job(
        "metrics.mean_absolute_percentage_error", with_positive_values
    ),
    "pinball": make_metric_job("metrics.mean_pinball_loss", with_positive_values, alpha=0.9),
    "poisson-deviance": make_metric_job("metrics.mean_poisson_deviance", with_positive_values),
    "gamma-deviance": make_metric_job("metrics.mean_gamma_deviance", with_positive_values),
    "tweedie-deviance": make_metric_job(
        "metrics.mean_tweedie_deviance", with_positive_values, power=1.5
    ),
    "mann-whitney": make_grouped_test_job("mannwhitneyu", 2),
    "kruskal": make_grouped_test_job("kruskal", 5),
    "ks-2samp": make_grouped_test_job("ks_2samp", 2),
    "ks-1samp": make_test_job(
        lambda library, data: import_object(f"{library}.stats.ks_1samp")(
            data.X, import_object("scipy.stats.norm").cdf
        ),
        with_groups(1),
    ),
    "ttest-rel": make_test_job(
        lambda library, data: import_object(f"{library}.stats.ttest_rel")(*data),
        lambda data: JobInput(data.X[:, 0], data.y),
    ),
    "spearman": make_job(
        lambda data: import_object("dmlstats.stats.corr")(data.X, method="spearman"),
        compute_pandas_spearman,
        {"Polars": make_polars_peer(compute_polars_spearman)},
        shapes=("2Mx8", "2000x20"),
    ),
}
