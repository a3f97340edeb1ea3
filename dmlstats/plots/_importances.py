"""The plot of feature importances, which reads no data."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from dmlstats.plots import _drawing as draw
from dmlstats.plots._models import (
    MAX_TICK_LABELS,
    check_optional_integer,
    get_best_estimator,
    get_final_step,
    get_term_names,
    style_term_axes,
    write_values,
)

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def importances(
    source: Any, *, feature_names: Any = None, top: int | None = 30, ax: Axes | None = None
) -> Axes:
    """Draw the features' importances as bars, in order of size. It reads no data.

    Parameters
    ----------
    source : fitted model with `feature_importances_`, or a result of `permutation_importance`
        The model may be the last step of a pipeline, or the best of a search. A result's bars get
        a line of ± one standard deviation over its repeats.
    feature_names : list, optional
        The default is the names that `source` has, or else x0, x1 and so on.
    top : int or None, default=30
        The number of features to draw, of the highest importance. None draws all.
    ax : Axes, optional
        Where to draw. The default is a new figure.

    Examples
    --------
    >>> from matplotlib.figure import Figure
    >>> from dmlstats import plots
    >>> result = {"importances_mean": [0.5, 0.1], "importances_std": [0.02, 0.01]}
    >>> ax = plots.importances(result, feature_names=["hour", "wind"], ax=Figure().subplots())
    >>> [label.get_text() for label in ax.get_yticklabels()]
    ['wind', 'hour']
    """
    draw.require_matplotlib()
    check_optional_integer(top, "top")
    if isinstance(source, dict):
        if "importances_mean" not in source:
            raise ValueError(
                f"Expected the result of permutation_importance for one score, but the keys are "
                f"{list(source)!r:.80}. Pass one entry of a result for several scores."
            )
        values, spread = (np.asarray(source[f"importances_{key}"]) for key in ("mean", "std"))
        names = source.get("feature_names")
        names = get_term_names(None, None, len(values)) if names is None else names
        label = "decrease in score after permutation, ± one standard deviation"
    else:
        step = get_final_step(source, "feature_importances_", "model with feature_importances_")
        values, spread, label = np.asarray(step.feature_importances_), None, "importance"
        names = get_term_names(get_best_estimator(source), step, len(values))
    names = pd.Index(names if feature_names is None else feature_names, tupleize_cols=False)
    if len(names) != len(values):
        raise ValueError(f"feature_names has {len(names)} names for {len(values)} features.")
    indices = (-values).argsort(kind="stable")[:top][::-1]

    ax = draw.get_or_create_axes(ax, 7.5, 1.3 + 0.22 * np.clip(len(indices), 4, MAX_TICK_LABELS))
    positions, shown = np.arange(len(indices)), values[indices]
    ax.barh(positions, shown, 0.7)
    if spread is not None:
        ax.hlines(
            positions, shown - spread[indices], shown + spread[indices], "0.15", linewidth=1.2
        )
    if len(indices) <= MAX_TICK_LABELS:
        write_values(ax, shown)
    style_term_axes(ax, names[indices])
    ax.set_xlabel(label)
    if len(indices) < len(values):
        note = f"the {len(indices)} most important of {len(values):,} features"
        ax.set_title(note, loc="right", **draw.NOTE_TEXT)
    return ax
