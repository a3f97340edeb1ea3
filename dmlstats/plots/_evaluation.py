"""Plots of a classifier's predictions against the true labels."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from dmlstats.metrics import _calibration_curve
from dmlstats.metrics._average_precision import sum_precisions
from dmlstats.metrics._classification import compute_confusion_matrix
from dmlstats.metrics._curves import compute_curve, convert_to_precisions, convert_to_rates
from dmlstats.metrics._roc_auc import sum_partial_area
from dmlstats.plots import _drawing as draw

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MAX_POINTS = 4000
_MAX_ANNOTATED_CLASSES, _MAX_TICK_LABELS = 16, 60
_REFERENCE_LINE: dict[str, Any] = {"color": "0.5", "linewidth": 0.8, "linestyle": "--", "zorder": 1}


def roc_curve(
    y_true: Any,
    y_score: Any,
    *,
    pos_label: Any = None,
    sample_weight: Any = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw the true against the false positive rate, with the exact area under the curve.

    Parameters
    ----------
    y_true, pos_label, sample_weight
        As for `metrics.roc_curve`.
    y_score : array, Series or Dask collection, or a dict of those
        The positive class's scores. A dict gives a curve for each model that it names.
    ax : Axes, optional
        Where to draw. The default is a new figure.

    Examples
    --------
    >>> from matplotlib.figure import Figure
    >>> from dmlstats import plots
    >>> ax = plots.roc_curve([0, 1, 0, 1], [0.1, 0.4, 0.4, 0.8], ax=Figure().subplots())
    >>> ax.get_legend().get_texts()[0].get_text()
    'AUC 0.875'
    """
    draw.require_matplotlib()
    lines = {}
    for name, scores in _name_models(y_score, "y_score").items():
        arguments = y_true, scores, pos_label, sample_weight, _MAX_POINTS
        curve, area = compute_curve(*arguments, partial(sum_partial_area, 1))
        false, true, _ = convert_to_rates(curve, drop_intermediate=False)
        lines[name] = false, true, f"AUC {area / (curve.totals.prod() or np.nan):.3f}"
    ax = _draw_lines(ax, lines, "false positive rate", "true positive rate", "lower right")
    ax.plot([0, 1], [0, 1], **_REFERENCE_LINE)
    return ax


def precision_recall_curve(
    y_true: Any,
    y_score: Any,
    *,
    pos_label: Any = None,
    sample_weight: Any = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw the precision against the recall, with the exact average precision.

    The dashed line is the fraction of positive rows. The parameters are those of `roc_curve`.

    Examples
    --------
    >>> from matplotlib.figure import Figure
    >>> from dmlstats import plots
    >>> ax = plots.precision_recall_curve([0, 1, 1], [0.5, 0.4, 0.8], ax=Figure().subplots())
    >>> ax.get_legend().get_texts()[0].get_text()
    'average precision 0.833'
    """
    draw.require_matplotlib()
    lines = {}
    for name, scores in _name_models(y_score, "y_score").items():
        arguments = y_true, scores, pos_label, sample_weight, _MAX_POINTS
        curve, total = compute_curve(*arguments, sum_precisions)
        precision, recall, _ = convert_to_precisions(curve, drop_intermediate=False)
        lines[name] = recall, precision, f"average precision {total / (curve.totals[1] or 1):.3f}"
    ax = _draw_lines(ax, lines, "recall", "precision", "best", drawstyle="steps-post")
    ax.axhline(curve.totals[1] / curve.totals.sum(), **_REFERENCE_LINE)
    return ax


def calibration_curve(
    y_true: Any,
    y_prob: Any,
    *,
    pos_label: Any = None,
    n_bins: int | str = 10,
    strategy: str = "quantile",
    sample_weight: Any = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw the fraction of positive rows against the mean probability, in bins of probability.

    Parameters
    ----------
    y_true, pos_label, n_bins, strategy, sample_weight
        As for `calibration.calibration_curve`. By default there are ten bins of equal weight.
    y_prob : array, Series or Dask collection, or a dict of those
        The positive class's probabilities. A dict gives a curve for each model that it names.
    ax : Axes, optional
        Where to draw. The default is a new figure.

    Examples
    --------
    >>> from matplotlib.figure import Figure
    >>> from dmlstats import plots
    >>> ax = plots.calibration_curve([0, 1, 1], [0.2, 0.2, 0.9], n_bins=2, ax=Figure().subplots())
    >>> ax.lines[0].get_ydata()
    array([0.5, 1. ])
    """
    draw.require_matplotlib()
    options = {"pos_label": pos_label, "n_bins": n_bins, "strategy": strategy}
    lines = {}
    for name, probabilities in _name_models(y_prob, "y_prob").items():
        observed, predicted = _calibration_curve.calibration_curve(
            y_true, probabilities, sample_weight=sample_weight, **options
        )
        lines[name] = predicted, observed, ""
    labels = "mean predicted probability", "fraction of positive rows"
    ax = _draw_lines(ax, lines, *labels, "upper left", marker="o", markersize=4)
    ax.plot([0, 1], [0, 1], **_REFERENCE_LINE)
    # The probabilities of a rare class would fill only a corner.
    largest = max(max(x.max(), y.max()) for x, y, _ in lines.values())
    limits = np.array([-0.02, 1.02]) * (2 * largest if 0 < largest < 0.25 else 1)
    ax.set(xlim=limits, ylim=limits)
    return ax


def _name_models(scores: Any, name: str) -> Mapping[Any, Any]:
    """Return the scores by the name of their model, which is None for a single one."""
    if isinstance(scores, Mapping) and not scores:
        raise ValueError(f"{name} is an empty dict. It needs an entry for each model.")
    return scores if isinstance(scores, Mapping) else {None: scores}


def _draw_lines(
    ax: Axes | None,
    lines: dict[Any, tuple[np.ndarray, np.ndarray, str]],
    xlabel: str,
    ylabel: str,
    legend_location: str,
    **style: Any,
) -> Axes:
    """Draw each model's x and y in the unit square, and put its name and note in the legend."""
    ax = draw.get_or_create_axes(ax, 5, 4.8)
    handles = [ax.plot(x, y, **style)[0] for x, y, _ in lines.values()]
    ax.set(xlabel=xlabel, ylabel=ylabel, xlim=(-0.02, 1.02), ylim=(-0.02, 1.02), axisbelow=True)
    ax.set_box_aspect(1)
    ax.grid(alpha=0.25)
    draw.hide_outer_spines(ax)
    labels = [
        ", ".join(filter(None, ["" if name is None else draw.format_label(name), note]))
        for name, (_, _, note) in lines.items()
    ]
    if any(labels):
        draw.add_legend(ax, handles, labels, str, loc=legend_location)
    return ax


def confusion_matrix(
    y_true: Any,
    y_pred: Any,
    *,
    labels: Any = None,
    sample_weight: Any = None,
    normalize: str | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw how often each true label, in the rows, was predicted as each label, from one read.

    Parameters
    ----------
    y_true, y_pred, labels, sample_weight, normalize
        As for `metrics.confusion_matrix`. Up to 16 labels, the cells show their numbers.
    ax : Axes, optional
        Where to draw. The default is a new figure.

    Examples
    --------
    >>> from matplotlib.figure import Figure
    >>> from dmlstats import plots
    >>> ax = plots.confusion_matrix(list("abba"), list("abaa"), ax=Figure().subplots())
    >>> [text.get_text() for text in ax.texts]
    ['2', '0', '1', '1']
    """
    draw.require_matplotlib()
    from matplotlib.ticker import PercentFormatter

    names, matrix = compute_confusion_matrix(y_true, y_pred, labels, sample_weight, normalize)
    side_inches = np.clip(2.6 + 0.5 * len(names), 4, 10)
    ax = draw.get_or_create_axes(ax, side_inches + 1.2, side_inches)
    largest = matrix.max() or 1
    image = ax.imshow(
        matrix, cmap="Blues", vmin=0, vmax=largest, aspect="auto", interpolation="nearest"
    )
    tick_format = PercentFormatter(1) if normalize else draw.format_count
    colorbar = ax.figure.colorbar(image, ax=ax, pad=0.03, aspect=30)
    colorbar.ax.yaxis.set_major_formatter(tick_format)
    units = {None: "rows" if sample_weight is None else "weight", "all": "fraction of all rows"}
    scope = "true" if normalize == "true" else "predicted"
    colorbar.set_label(units.get(normalize, f"fraction of the {scope} label"))
    if len(names) <= _MAX_ANNOTATED_CLASSES:
        for (row, column), value in np.ndenumerate(matrix):
            text = f"{value:.1%}" if normalize else _format_weight(value, len(names))
            color = "white" if value > 0.6 * largest else "black"
            style: dict[str, Any] = {"color": color, "fontsize": "small"}
            ax.text(column, row, text, ha="center", va="center", **style, **draw.PLAIN_TEXT)
    is_wide = len(names) * max(len(draw.format_label(name)) for name in names) > 8 * side_inches
    rotation = {"rotation": 45, "ha": "right", "rotation_mode": "anchor"} if is_wide else {}
    draw.set_tick_labels(ax.xaxis, names, _MAX_TICK_LABELS, fontsize="small", **rotation)
    draw.set_tick_labels(ax.yaxis, names, _MAX_TICK_LABELS, fontsize="small")
    ax.set(xlabel="predicted label", ylabel="true label")
    ax.tick_params(length=0)
    return ax


def _format_weight(value: float, class_count: int) -> str:
    """Return a cell's number in full where it fits, and otherwise with three digits."""
    if value % 1 == 0 and value < (1e9 if class_count <= 4 else 1e4):
        return f"{value:,.0f}"
    return draw.format_count(float(f"{value:.3g}"), 0)
