"""The fraction of positive rows in bins of predicted probability."""

__lazy_modules__ = ["dmlstats.devices.cpu.prediction_losses"]

from functools import partial
from typing import Any

import numpy as np

from dmlstats._engine.core.algorithm import Algorithm, LazyRows
from dmlstats._engine.inputs.column_ops import move_to_host
from dmlstats._solvers.classification.labels import check_block_labels
from dmlstats._solvers.statistics.quantiles import compute_quantiles
from dmlstats._summaries.core.base import ArraySum
from dmlstats._summaries.core.block import Block
from dmlstats._summaries.counts.group_sums import GroupSums
from dmlstats._validation import check_integer, check_option
from dmlstats.devices.arrays import pack_arrays
from dmlstats.devices.cpu.prediction_losses import add_probability_bins
from dmlstats.metrics._arguments import create_score_dataset, resolve_positive_label
from dmlstats.metrics._probabilities import check_probability_range

_MAX_BINS = 10_000


def calibration_curve(
    y_true: Any,
    y_prob: Any,
    *,
    pos_label: Any = None,
    n_bins: int | str = 5,
    strategy: str = "uniform",
    sample_weight: Any = None,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the fraction of positive rows, and the mean probability, in bins of probability.

    Uniform bins take one read. Quantiles are exact, and add the reads of `stats.quantile`.

    Parameters
    ----------
    y_true : array, Series or Dask collection of shape (n_samples,)
        Two labels of any type.
    y_prob : array, Series or Dask collection of shape (n_samples,)
        The probability of `pos_label`.
    pos_label : label, optional
        The default is 1, for the labels 0 and 1, or −1 and 1.
    n_bins : int or "cube_root", default=5
        The number of bins, or the cube root of the rows' weight. A bin includes its upper edge.
    strategy : {"uniform", "quantile"}, default="uniform"
        Whether bins have equal widths or equal weights.
    sample_weight : array, Series or Dask collection, optional
        How many times each row counts.

    Returns
    -------
    prob_true, prob_pred : ndarray
        One value for each bin that is not empty.

    Examples
    --------
    >>> from dmlstats.calibration import calibration_curve
    >>> calibration_curve([0, 0, 1, 1], [0.25, 0.5, 0.75, 0.75], n_bins=2)
    (array([0., 1.]), array([0.375, 0.75 ]))
    """
    # "warn" is scikit-learn's placeholder for its defaults.
    n_bins = 5 if n_bins == "warn" else n_bins
    strategy = "uniform" if strategy == "warn" else strategy
    check_option(strategy, "strategy", ("uniform", "quantile"))
    bin_count = (
        None if n_bins == "cube_root" else check_integer(n_bins, "n_bins", max_value=_MAX_BINS)
    )
    data = create_score_dataset(y_true, y_prob, "y_prob", sample_weight)
    if data.rows.n_features != 1:
        raise ValueError(
            f"y_prob has {data.rows.n_features} columns, but must hold only the positive class's "
            "probabilities, such as y_prob[:, 1]."
        )
    sums = data.run(partial(_sum_bins, bin_count, strategy))
    _check_binary_labels(sums.groups.tolist())
    pos_label = resolve_positive_label(sums.groups, pos_label)
    totals = sums.totals.reshape(len(sums.groups), -1, 2)
    positive_weights = totals[[label == pos_label for label in sums.groups], :, 0].sum(axis=0)
    weights, probability_sums = totals.sum(axis=0).T
    is_used = weights > 0
    weights = weights[is_used]
    return positive_weights[is_used] / weights, probability_sums[is_used] / weights


def _check_binary_labels(labels: list[Any]) -> None:
    if len(labels) > 2:
        raise ValueError(f"Only binary classification is supported, but y_true has {labels!r:.80}.")


def _sum_bins(bin_count: int | None, strategy: str, rows: LazyRows) -> Algorithm[GroupSums]:
    if bin_count is None:
        (weight,) = (yield from rows.reduce(_sum_weights)).values
        bin_count = min(int(np.ceil(weight ** (1 / 3))), _MAX_BINS)
    edges = np.linspace(0, 1, bin_count + 1)[1:-1]
    if strategy == "quantile" and len(edges):
        edges = (yield from compute_quantiles(rows, edges)).interpolate().ravel()
    return (yield from rows.reduce(partial(_summarize_bins, edges))).sort_by_label()


def _sum_weights(block: Block) -> ArraySum:
    return ArraySum(pack_arrays([block.sum_weights()]))


def _summarize_bins(edges: np.ndarray, block: Block) -> GroupSums:
    """Return, for each label, each bin's weight and weighted sum of probabilities."""
    block = check_block_labels(move_to_host(block), require_integers=False)
    (key,) = block.keys
    _check_binary_labels(key.values[:3].tolist())
    column = block.X.panels[0][:, 0]
    totals = np.zeros((len(key.values), len(edges) + 1, 2))
    if not add_probability_bins(edges, key.codes, column, block.weights, totals):
        check_probability_range(block, "y_prob")
    return GroupSums(key.index, totals.reshape(len(totals), 2 * len(edges) + 2))
