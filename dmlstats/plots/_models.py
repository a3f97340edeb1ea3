"""Plots of fitted models, which read no data."""

from __future__ import annotations

__lazy_modules__ = ["sklearn.utils.validation"]

from contextlib import suppress
from numbers import Real
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from sklearn.utils.validation import check_is_fitted

from dmlstats._validation import check_integer
from dmlstats.plots import _drawing as draw

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_COLUMNS = ["coef", "statistic", "ci_low", "ci_high"]
MAX_TICK_LABELS = 200
_MAX_MARKERS = 40


def coefficients(
    model: Any, *, top: int | None = 30, alpha: float | None = None, ax: Axes | None = None
) -> Axes:
    """Draw a linear model's coefficients in order of size, with their confidence intervals.

    It reads no data, and leaves the intercept out. A penalized model has no intervals. A
    coefficient that the data cannot identify has none either, and is hollow. Several targets or
    classes get a color each.

    Parameters
    ----------
    model : fitted linear model or GLM, a pipeline that ends in one, or a table from `summary()`
        A fitted search uses its best estimator. Pass a table for robust intervals, or to
        choose the rows.
    top : int or None, default=30
        The number of terms to draw: those with the largest test statistics or, without intervals,
        the largest coefficients. None draws all.
    alpha : float, optional
        The intervals have confidence 1 − alpha, by default 95 %. A table has its own.
    ax : Axes, optional
        Where to draw. The default is a new figure.

    Examples
    --------
    >>> from matplotlib.figure import Figure
    >>> from dmlstats import plots
    >>> from dmlstats.linear_model import LinearRegression
    >>> model = LinearRegression().fit([[0], [1], [2], [3]], [1, 2, 5, 6])
    >>> plots.coefficients(model, ax=Figure().subplots()).get_xlabel()
    'coefficient, with its 95% confidence interval'
    """
    draw.require_matplotlib()
    check_optional_integer(top, "top")
    if alpha is not None and not (isinstance(alpha, Real) and 0 < alpha < 1):
        raise ValueError(f"alpha must be between 0 and 1, got {alpha!r}.")
    if isinstance(model, pd.DataFrame):
        if alpha is not None:
            raise ValueError("A table has its intervals already. Pass alpha to summary instead.")
        tables, level = _split_by_target(model), ""
    else:
        tables, level = (
            _build_coefficient_tables(model, alpha or 0.05),
            f"{100 - 100 * (alpha or 0.05):g}% ",
        )
    terms = pd.concat(tables.values()).index.unique()
    if len(terms) == 0:
        raise ValueError("The table has no coefficient to draw, other than the intercept.")
    values = np.array([table.reindex(terms, columns=_COLUMNS) for table in tables.values()], float)
    coef, statistic, low, high = values.transpose(2, 0, 1)
    has_intervals = bool(np.isfinite(low).any())
    significance = np.nan_to_num(abs(statistic), nan=-1).max(axis=0)
    term_indices = np.lexsort((-np.nanmax(abs(coef), axis=0), -significance))[:top]
    term_indices = term_indices[np.nanmean(coef[:, term_indices], axis=0).argsort(kind="stable")]

    row_height = 0.2 + 0.07 * min(len(tables) - 1, 4)
    ax = draw.get_or_create_axes(
        ax, 7.5, 1.3 + row_height * np.clip(len(term_indices), 4, MAX_TICK_LABELS)
    )
    handles = []
    for k, offset in enumerate(np.linspace(0.5, -0.5, len(tables) + 2)[1:-1]):
        positions, estimates = np.arange(len(term_indices)) + offset, coef[k, term_indices]
        is_unidentified = np.isnan(low[k, term_indices]) & has_intervals
        ax.hlines(positions, low[k, term_indices], high[k, term_indices], f"C{k}", linewidth=1.5)
        handles += ax.plot(
            estimates[~is_unidentified],
            positions[~is_unidentified],
            "o",
            color=f"C{k}",
            markersize=4.5,
        )
        ax.plot(
            estimates[is_unidentified],
            positions[is_unidentified],
            "o",
            color=f"C{k}",
            markersize=4.5,
            fillstyle="none",
        )
    if len(tables) > 1:
        draw.add_legend(ax, handles, tables, loc="upper left", bbox_to_anchor=(1, 1))
    elif len(term_indices) <= MAX_TICK_LABELS:
        write_values(ax, coef[0, term_indices])
    style_term_axes(ax, terms[term_indices])
    interval = f", with its {level}confidence interval" if has_intervals else ""
    ax.set_xlabel(f"coefficient{interval}", **draw.PLAIN_TEXT)
    notes = []
    if len(term_indices) < len(terms):
        rules = {
            "most significant": significance[term_indices] >= 0,
            "largest": significance[term_indices] < 0,
        }
        rule = " or ".join(name for name, mask in rules.items() if mask.any())
        notes.append(f"the {len(term_indices)} {rule} of {len(terms):,} terms")
    if has_intervals and (np.isnan(low) & ~np.isnan(coef))[:, term_indices].any():
        notes.append("hollow: not identified")
    ax.set_title("; ".join(notes), loc="right", **draw.NOTE_TEXT)
    return ax


def write_values(ax: Axes, values: np.ndarray) -> None:
    """Add a column of numbers, since on one axis a small coefficient looks like zero."""
    for position, value in enumerate(values):
        text = f"{value:z,.0f}" if 100 <= abs(value) < 1e7 else f"{value:z.3g}"
        transform = ax.get_yaxis_transform()
        ax.text(
            1.01,
            position,
            text.replace("-", "−"),
            transform=transform,
            va="center",
            **draw.NOTE_TEXT,
        )


def style_term_axes(ax: Axes, terms: pd.Index) -> None:
    draw.set_tick_labels(ax.yaxis, terms, MAX_TICK_LABELS, fontsize="small")
    ax.axvline(0, color="0.5", linewidth=0.8, zorder=1)
    ax.set(ylim=(-0.7, len(terms) - 0.3), axisbelow=True)
    ax.grid(axis="y", alpha=0.25)
    ax.tick_params(axis="y", length=0)
    ax.spines[["left", "top", "right"]].set_visible(False)


def _split_by_target(
    summary: pd.DataFrame, term_count: int | None = None
) -> dict[Any, pd.DataFrame]:
    """Split a summary by target, and drop each intercept: by name, or by keeping the last rows."""
    if "coef" not in summary:
        raise ValueError("Expected a table from summary(), but it has no column 'coef'.")
    tables = {None: summary}
    if summary.index.nlevels > 1:
        tables = {key: table.droplevel(0) for key, table in summary.groupby(level=0, sort=False)}
    return {
        key: table[-term_count:]
        if term_count
        else table[int(list(table.index[:1]) == ["intercept"]) :]
        for key, table in tables.items()
    }


def _build_coefficient_tables(model: Any, alpha: float) -> dict[Any, pd.DataFrame]:
    step = get_final_step(model, "coef_", "linear model")
    coef = np.atleast_2d(step.coef_)
    terms = get_term_names(get_best_estimator(model), step, coef.shape[1])
    try:
        tables = _split_by_target(step.summary(alpha=alpha), term_count=len(terms))
    except (AttributeError, ValueError) as error:
        # A penalized, constrained or wide fit has no summary, and says what that needs.
        if hasattr(step, "summary") and not str(error).startswith("summary needs"):
            raise
        targets = getattr(step, "classes_", getattr(step, "_target_names", ()))
        targets = targets if len(targets) == len(coef) else range(len(coef))
        tables = {
            key: pd.DataFrame({"coef": values}) for key, values in zip(targets, coef, strict=True)
        }
    return {key: table.set_axis(terms) for key, table in tables.items()}


def get_term_names(model: Any, step: Any, term_count: int) -> pd.Index:
    names = getattr(step, "_column_names", getattr(step, "feature_names_in_", None))
    if names is None and len(getattr(model, "steps", ())) > 1:
        # scikit-learn's pipeline passes its last step an array without names.
        with suppress(AttributeError):
            names = model[:-1].get_feature_names_out()
    return pd.Index([f"x{j}" for j in range(term_count)] if names is None else names)


def scree(model: Any, *, ax: Axes | None = None) -> Axes:
    """Draw the fraction of the variance that each component explains, and the cumulative sum.

    It reads no data.

    Parameters
    ----------
    model : fitted PCA or TruncatedSVD, or a pipeline that ends in one
        A fitted search uses its best estimator.
    ax : Axes, optional
        Where to draw. The default is a new figure.

    Examples
    --------
    >>> from matplotlib.figure import Figure
    >>> from dmlstats import plots
    >>> from dmlstats.decomposition import PCA
    >>> pca = PCA().fit([[3, 0], [-3, 0], [0, 1], [0, -1]])
    >>> plots.scree(pca, ax=Figure().subplots()).lines[0].get_ydata().round(6)
    array([0.9, 1. ])
    """
    draw.require_matplotlib()
    from matplotlib.ticker import MaxNLocator, PercentFormatter

    step = get_final_step(model, "explained_variance_ratio_", "PCA or TruncatedSVD")
    ratios = np.asarray(step.explained_variance_ratio_, np.float64)
    numbers, has_markers = np.arange(1, len(ratios) + 1), len(ratios) <= _MAX_MARKERS

    ax = draw.get_or_create_axes(ax, 6.4, 4)
    bars = ax.bar(numbers, ratios, 0.8 if has_markers else 1)
    (line,) = ax.plot(
        numbers, ratios.cumsum(), "o-" if has_markers else "-", color="C1", markersize=4
    )
    ax.set(xlabel="component", ylabel="variance explained", ylim=(0, 1.03), axisbelow=True)
    ax.set_xlim(0.4, len(ratios) + 0.6)
    ax.xaxis.set_major_locator(MaxNLocator(12, steps=[1, 2, 5, 10], integer=True, min_n_ticks=1))
    ax.yaxis.set_major_formatter(PercentFormatter(1))
    ax.grid(axis="y", alpha=0.3)
    draw.add_legend(ax, [line, bars], ["cumulative", "each component"], loc="best")
    draw.hide_outer_spines(ax)
    return ax


def check_optional_integer(value: Any, name: str, max_value: float = np.inf) -> None:
    if value is not None:
        check_integer(value, name, max_value=max_value)


def get_best_estimator(model: Any) -> Any:
    """Return a fitted search's best model, or else the model itself."""
    return get_best_estimator(model.best_estimator_) if hasattr(model, "best_estimator_") else model


def get_final_step(model: Any, attribute: str, description: str) -> Any:
    """Return the model inside any searches and pipelines: fitted, and with the attribute."""
    while hasattr(model := get_best_estimator(model), "steps"):
        model = model.steps[-1][1]
    if hasattr(model, "fit"):
        check_is_fitted(model)
    if not hasattr(model, attribute):
        raise TypeError(
            f"Expected a fitted {description}, or a pipeline that ends in one, got "
            f"{type(model).__name__}."
        )
    return model
