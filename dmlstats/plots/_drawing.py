"""Figures, and text that is never parsed as markup."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from importlib import import_module
from typing import TYPE_CHECKING, Any

from dmlstats._solvers.statistics.histogram_bins import Histogram

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.axis import Axis

# For all text that holds a name or a percent sign, which mathtext and LaTeX would read as markup.
PLAIN_TEXT: dict[str, Any] = {"parse_math": False, "usetex": False}
NOTE_TEXT: dict[str, Any] = {**PLAIN_TEXT, "fontsize": "small", "alpha": 0.7}
_MAX_LABEL_LENGTH = 32


def require_matplotlib() -> None:
    """Raise if matplotlib is missing. Call this before reading any data."""
    try:
        import_module("matplotlib")
    except ImportError as error:
        raise ImportError("Plots need matplotlib. Install it: pip install matplotlib") from error


def create_figure(width_inches: float, height_inches: float) -> Any:
    return import_module("matplotlib.pyplot").figure(
        figsize=(width_inches, height_inches), layout="constrained"
    )


def get_or_create_axes(ax: Axes | None, width_inches: float, height_inches: float) -> Axes:
    return create_figure(width_inches, height_inches).add_subplot() if ax is None else ax


def format_label(name: Any) -> str:
    """Return a name on one line. A long one loses its middle, since names differ at their ends."""
    text = ", ".join(map(str, name)) if isinstance(name, tuple) else str(name)
    text = "".join(character if character.isprintable() else " " for character in text)
    half = _MAX_LABEL_LENGTH // 2
    return text if len(text) <= _MAX_LABEL_LENGTH else f"{text[: half - 1]}…{text[-half:]}"


def set_tick_labels(axis: Axis, names: Iterable[Any], max_count: int, **style: Any) -> None:
    """Put names at 0, 1, 2 and so on, or only every n-th if there are over `max_count`."""
    labels = list(map(format_label, names))
    step = -(-len(labels) // max_count)
    axis.set_ticks(range(0, len(labels), step), labels[::step], **PLAIN_TEXT, **style)


def add_legend(
    ax: Axes,
    handles: list[Any],
    names: Iterable[Any],
    format_name: Callable[[Any], str] = format_label,
    **options: Any,
) -> None:
    # The names come afterwards, because `legend` drops those that start with an underscore.
    texts = ax.legend(handles, ["-"] * len(handles), frameon=False, **options).get_texts()
    for text, name in zip(texts, names, strict=True):
        text.set(text=format_name(name), **PLAIN_TEXT)


def hide_outer_spines(ax: Axes) -> None:
    ax.spines[["top", "right"]].set_visible(False)


def annotate_empty(ax: Axes, message: str) -> None:
    ax.text(0.5, 0.5, message, transform=ax.transAxes, ha="center", va="center", **NOTE_TEXT)
    ax.set(xticks=[], yticks=[])


def format_count(value: float, position: float) -> str:
    """Return a count as a tick shows it: 250, 30k, 1.5M."""
    for size, suffix in (1e9, "G"), (1e6, "M"), (1e3, "k"):
        if value >= size:
            return f"{value / size:g}{suffix}"
    return f"{value:g}"


def describe_omitted_rows(histogram: Histogram) -> str:
    """Return the percentages of the rows that are missing or out of range."""
    total = histogram.counts.sum() + histogram.outside + histogram.missing

    def format_percent(weight: float) -> str:
        percent = 100 * weight / total
        return "<0.1%" if percent < 0.1 else f"{percent:.1f}%".replace(".0%", "%")

    reasons = {"missing": histogram.missing, "out of range": histogram.outside}
    return ", ".join(
        f"{format_percent(weight)} {reason}" for reason, weight in reasons.items() if weight
    )
