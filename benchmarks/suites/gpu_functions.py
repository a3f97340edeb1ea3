"""The GPU benchmark's jobs for `stats` and `metrics`, with their formulas."""

from collections.abc import Callable
from functools import partial
from operator import attrgetter, itemgetter
from typing import Any

import numpy as np
import scipy.stats

from benchmarks.suites.gpu_inputs import (
    CLASS_COUNT,
    GROUP_COUNT,
    PROBABILITIES,
    VALUE_RANGE,
    VECTORS,
)
from benchmarks.suites.gpu_job import BANDWIDTH_BOUND, GRAM_BOUND, GpuJob
from benchmarks.suites.gpu_libraries import Library
from dmlstats import metrics, stats

BIN_COUNT = 64
QUARTILES = (0.25, 0.5, 0.75)
# Skewness and kurtosis are small differences of large sums.
SHAPE_TOLERANCE = 1e-4


def compute_mean(xp: Library, X: Any) -> np.ndarray:
    return xp.download(xp.reduce_columns(X, "sum")) / len(X)


def compute_weighted_mean(xp: Library, X: Any, weights: Any) -> np.ndarray:
    return xp.download(weights @ X) / float(weights.sum())


def compute_variance(xp: Library, X: Any) -> np.ndarray:
    return xp.download(xp.compute_variance(X))


def compute_scatter(xp: Library, X: Any, weights: Any = None) -> np.ndarray:
    """Return the centered sums of products, from one uncentered matrix product."""
    if weights is None:
        mean, total, gram = compute_mean(xp, X), len(X), X.T @ X
    else:
        mean, total = compute_weighted_mean(xp, X, weights), float(weights.sum())
        gram = X.T @ (X * weights[:, None])
    return xp.download(gram) - total * np.outer(mean, mean)


def compute_covariance(xp: Library, X: Any, weights: Any = None) -> np.ndarray:
    total = len(X) if weights is None else float(weights.sum())
    return compute_scatter(xp, X, weights) / (total - 1)


def compute_correlation(xp: Library, X: Any) -> np.ndarray:
    scatter = compute_scatter(xp, X)
    return scatter / np.sqrt(np.outer(scatter.diagonal(), scatter.diagonal()))


def compute_standardized_moment(xp: Library, X: Any, order: int) -> np.ndarray:
    """Return the unbiased skewness for `order=3`, or the excess kurtosis for `order=4`."""
    n, centered = len(X), X - xp.reduce_columns(X, "sum") / len(X)
    powers = centered * centered
    variance = compute_mean(xp, powers)
    powers *= centered if order == 3 else powers
    moment = compute_mean(xp, powers) / variance ** (order / 2)
    if order == 3:
        return moment * np.sqrt(n * (n - 1)) / (n - 2)
    return ((n + 1) * (moment - 3) + 6) * (n - 1) / ((n - 2) * (n - 3))


def compute_quantiles(xp: Library, X: Any, q: Any = QUARTILES) -> np.ndarray:
    positions = np.multiply(q, len(X) - 1)
    ranks = [*np.floor(positions).astype(int).tolist(), *np.ceil(positions).astype(int).tolist()]
    selected = [xp.sort_values(column)[ranks] for column in xp.copy_transposed(X)]
    below, above = np.split(xp.download(xp.stack(selected)).T, 2)
    return below + (above - below) * (positions % 1)[:, np.newaxis]


def compute_median(xp: Library, X: Any) -> np.ndarray:
    return compute_quantiles(xp, X, [0.5])[0]


def describe_columns(xp: Library, X: Any) -> np.ndarray:
    shape = [compute_standardized_moment(xp, X, order) for order in (3, 4)]
    spread = np.sqrt(compute_variance(xp, X))
    return np.vstack(
        [compute_mean(xp, X), spread, compute_quantiles(xp, X, [0, *QUARTILES, 1]), *shape]
    )


def compute_histograms(xp: Library, X: Any, has_range: bool) -> np.ndarray:
    ranges = [VALUE_RANGE] * X.shape[1]
    if not has_range:
        ranges = np.transpose([*map(xp.download, xp.compute_extremes(X))]).tolist()
    columns = zip(xp.copy_transposed(X), ranges, strict=True)
    counts = [xp.count_in_bins(column, BIN_COUNT, *bounds) for column, bounds in columns]
    return xp.download(xp.stack(counts)).T


def count_labels(xp: Library, labels: Any, label_count: int = 0) -> np.ndarray:
    return xp.download(xp.bincount(labels, minlength=label_count))


def compute_group_means(xp: Library, X: Any, groups: Any) -> tuple[np.ndarray, np.ndarray]:
    """Return the sizes, as a column, and the means of the groups that have rows."""
    sizes = count_labels(xp, groups)
    sums = xp.download(xp.sum_by_group(X, groups, len(sizes)))[sizes > 0]
    sizes = sizes[sizes > 0, np.newaxis]
    return sizes, sums / sizes


def compute_group_moments(xp: Library, X: Any, groups: Any) -> tuple[np.ndarray, ...]:
    """Return the sizes, the means and the biased variances of the groups."""
    sizes, means = compute_group_means(xp, X, groups)
    return sizes, means, compute_group_means(xp, X * X, groups)[1] - means**2


def compute_group_variances(xp: Library, X: Any, groups: Any) -> np.ndarray:
    sizes, _, variances = compute_group_moments(xp, X, groups)
    return variances * sizes / (sizes - 1)


def compute_group_medians(xp: Library, X: Any, groups: Any) -> np.ndarray:
    return np.array([compute_median(xp, X[groups == group]) for group in range(CLASS_COUNT)])


def compute_one_sample_t(xp: Library, X: Any) -> np.ndarray:
    return compute_mean(xp, X) / np.sqrt(compute_variance(xp, X) / len(X))


def compute_f_statistic(xp: Library, X: Any, groups: Any) -> np.ndarray:
    sizes, means, variances = compute_group_moments(xp, X, groups)
    between = (sizes * (means - (sizes * means).sum(0) / len(X)) ** 2).sum(0) / (len(sizes) - 1)
    return between / ((sizes * variances).sum(0) / (len(X) - len(sizes)))


def count_pairs(xp: Library, first: Any, second: Any) -> np.ndarray:
    counts = count_labels(xp, first * CLASS_COUNT + second, CLASS_COUNT**2)
    return counts.reshape(CLASS_COUNT, CLASS_COUNT)


def compute_accuracy(xp: Library, expected: Any, predicted: Any) -> float:
    return int(xp.count_nonzero(expected == predicted)) / len(expected)


def compute_precision_and_recall(xp: Library, expected: Any, predicted: Any) -> np.ndarray:
    counts = count_pairs(xp, expected, predicted)
    return counts.diagonal() / [counts.sum(0), counts.sum(1)]


def compute_log_loss(xp: Library, labels: Any, probabilities: Any) -> float:
    return -float(xp.log(probabilities[xp.create_range(len(labels)), labels]).sum()) / len(labels)


def compute_auc(xp: Library, labels: Any, scores: Any) -> float:
    negatives, positives = (xp.sort_values(scores[labels == label]) for label in (0, 1))
    ranks = (xp.searchsorted(negatives, positives, side=side) for side in ("left", "right"))
    return sum(int(rank.sum()) for rank in ranks) / (2 * len(negatives) * len(positives))


def compute_squared_error(xp: Library, y: Any, estimate: Any) -> float:
    return xp.sum_squares(y - estimate) / len(y)


def compute_r2(xp: Library, y: Any, estimate: Any) -> float:
    variance = xp.sum_squares(y) / len(y) - (float(y.sum()) / len(y)) ** 2
    return 1 - compute_squared_error(xp, y, estimate) / variance


def create_statistic_job(name: str, formula: Callable[..., Any], **fields: Any) -> GpuJob:
    defaults = {"roles": ("X",), "call": getattr(stats, name.split()[0])}
    return GpuJob(f"stats.{name}", formula=formula, **defaults | fields)


def create_keyword_job(
    name: str, keyword: str, role: str, formula: Callable[..., Any], **fields: Any
) -> GpuJob:
    """Return the job of a statistic that takes the array of `role` as the argument `keyword`."""
    function = getattr(stats, name.split()[0])
    fields |= {"roles": ("X", role), "call": lambda X, array: function(X, **{keyword: array})}
    return create_statistic_job(name, formula, **fields)


def create_metric_job(name: str, roles: tuple[str, str], formula: Any, **fields: Any) -> GpuJob:
    fields = {"layout": VECTORS, **BANDWIDTH_BOUND} | fields
    return GpuJob(f"metrics.{name}", roles, getattr(metrics, name), formula, **fields)


LABEL_PAIR, ESTIMATES = ("label", "predicted_label"), ("y", "estimate")
DESCRIBED = ["mean", "std", "min", "25%", "50%", "75%", "max", "skew", "kurtosis"]
GET_STATISTIC = attrgetter("statistic")

JOBS = [
    create_statistic_job("mean", compute_mean, **BANDWIDTH_BOUND),
    create_statistic_job("var", compute_variance, **BANDWIDTH_BOUND),
    create_statistic_job("std", lambda xp, X: compute_variance(xp, X) ** 0.5, **BANDWIDTH_BOUND),
    *(
        create_statistic_job(
            name,
            partial(compute_standardized_moment, order=order),
            tolerance=SHAPE_TOLERANCE,
            **BANDWIDTH_BOUND,
        )
        for name, order in (("skew", 3), ("kurtosis", 4))
    ),
    create_statistic_job("cov", compute_covariance, **GRAM_BOUND),
    create_statistic_job("corr", compute_correlation, **GRAM_BOUND),
    create_keyword_job(
        "mean with weights", "weights", "weights", compute_weighted_mean, **BANDWIDTH_BOUND
    ),
    create_keyword_job("cov with weights", "weights", "weights", compute_covariance, **GRAM_BOUND),
    create_statistic_job("median", compute_median, max_transfer_ratio=3),
    create_statistic_job("quantile", compute_quantiles, call=partial(stats.quantile, q=QUARTILES)),
    create_statistic_job("describe", describe_columns, get_answer=lambda t: t.loc[DESCRIBED]),
    *(
        create_statistic_job(
            "histogram with a range" if bounds else "histogram",
            partial(compute_histograms, has_range=bool(bounds)),
            call=partial(stats.histogram, bins=BIN_COUNT, range=bounds),
            get_answer=itemgetter(0),
            read_count=1 if bounds else 2,
            **BANDWIDTH_BOUND,
        )
        for bounds in (VALUE_RANGE, None)
    ),
    *(
        create_keyword_job(
            f"mean by {count:,} groups",
            "by",
            role,
            lambda xp, X, groups: compute_group_means(xp, X, groups)[1],
            **BANDWIDTH_BOUND,
        )
        for role, count in (("label", CLASS_COUNT), ("group", GROUP_COUNT))
    ),
    create_keyword_job(
        f"var by {CLASS_COUNT} groups", "by", "label", compute_group_variances, **BANDWIDTH_BOUND
    ),
    create_keyword_job(f"median by {CLASS_COUNT} groups", "by", "label", compute_group_medians),
    create_statistic_job(
        "ttest_1samp",
        compute_one_sample_t,
        call=partial(stats.ttest_1samp, popmean=0),
        get_answer=GET_STATISTIC,
    ),
    create_keyword_job(
        "ttest_ind",
        "by",
        "binary",
        compute_f_statistic,
        get_answer=lambda result: result.statistic**2,
    ),
    create_keyword_job("f_oneway", "by", "label", compute_f_statistic, get_answer=GET_STATISTIC),
    create_statistic_job(
        "value_counts",
        count_labels,
        roles=("label",),
        layout=VECTORS,
        get_answer=lambda counts: counts.sort_index(),
    ),
    create_statistic_job("crosstab", count_pairs, roles=LABEL_PAIR, layout=VECTORS),
    create_statistic_job(
        "chi2_contingency",
        lambda xp, *labels: scipy.stats.chi2_contingency(count_pairs(xp, *labels)).statistic,
        roles=LABEL_PAIR,
        layout=VECTORS,
        get_answer=GET_STATISTIC,
    ),
    create_metric_job("accuracy_score", LABEL_PAIR, compute_accuracy),
    create_metric_job("confusion_matrix", LABEL_PAIR, count_pairs),
    create_metric_job(
        "precision_recall_fscore_support",
        LABEL_PAIR,
        compute_precision_and_recall,
        get_answer=lambda result: np.array(result[:2]),
    ),
    create_metric_job("mean_squared_error", ESTIMATES, compute_squared_error),
    create_metric_job(
        "root_mean_squared_error",
        ESTIMATES,
        lambda *arguments: compute_squared_error(*arguments) ** 0.5,
    ),
    create_metric_job(
        "mean_absolute_error",
        ESTIMATES,
        lambda xp, y, estimate: float(xp.abs(y - estimate).sum()) / len(y),
    ),
    create_metric_job("r2_score", ("estimate", "y"), compute_r2),
    # An exact AUC orders the scores, which no method does in one read.
    create_metric_job(
        "roc_auc_score", ("binary", "estimate"), compute_auc, max_transfer_ratio=None
    ),
    create_metric_job(
        "log_loss", ("label", "probabilities"), compute_log_loss, layout=PROBABILITIES
    ),
]
