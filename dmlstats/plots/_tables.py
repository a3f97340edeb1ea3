"""Plots that read a table: histograms, two-dimensional densities and correlations."""

from __future__ import annotations

__lazy_modules__ = ["dmlstats._estimator.base", "dmlstats._estimator.nested"]

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from numbers import Integral
from typing import TYPE_CHECKING, Any

import numpy as np
from pandas.api.types import is_bool_dtype

from dmlstats import stats
from dmlstats._engine.core.algorithm import LazyRows
from dmlstats._engine.dataset import Dataset
from dmlstats._engine.inputs.column_ops import take_columns
from dmlstats._engine.inputs.column_roles import check_unique_names, parse_column_names
from dmlstats._engine.inputs.table_types import as_table, get_column_labels
from dmlstats._estimator.base import Estimator
from dmlstats._estimator.nested import resolve_final_estimator
from dmlstats._solvers.direct.affine import Affine
from dmlstats._solvers.statistics.histogram_bins import (
    MAX_FINITE_VALUE,
    Histogram,
    compute_histograms,
    compute_joint_histogram,
)
from dmlstats._summaries.core.block import Block
from dmlstats._validation import check_flag
from dmlstats.devices.columns import Columns
from dmlstats.plots import _drawing as draw
from dmlstats.plots._models import check_optional_integer, get_best_estimator, get_final_step
from dmlstats.stats._arguments import create_dataset, select_numeric_columns

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# Bars this many times lower than the tallest are invisible on a linear axis.
_LOG_SCALE_RATIO = 50
_MAX_SEPARATED_BARS = 35
# The data, the map from its blocks to the two columns to draw, and their labels.
_PairSource = tuple[Dataset, Callable[[Block], Block], list[str]]
_MAX_ANNOTATED_COLUMNS = 16
_MAX_TICK_LABELS = 60
_MAX_BINS = 1000


def histograms(
    X: Any,
    *,
    bins: int | None = None,
    range: tuple[float, float] | None = None,
    log: bool | None = None,
    max_columns: int | None = 24,
    weights: Any = None,
    ax: Any = None,
) -> Any:
    """Draw a histogram of each numeric column, from two reads, or one if `range` is given.

    Each subplot states what percentage of the rows is missing or out of its range.

    Parameters
    ----------
    X : array, Series, DataFrame or Dask collection
        A frame's text and date columns are left out.
    bins : int, optional
        The maximum number of bins for a column, up to 1,000. The default is 10 to 60, by the
        number of rows. Integer columns get bins of integer width.
    range : (float, float), optional
        The outer edges for all columns, with exactly `bins` bins, or 50. The default is each
        column's own range, without far outliers.
    log : bool, optional
        Whether counts are on a logarithmic axis. The default is to use one where most bars would
        be too low to see.
    max_columns : int or None, default=24
        Only so many of the first columns are drawn, and the figure says so. None draws all.
    weights : array, Series, Dask collection or column name, optional
        How many times each row counts.
    ax : Axes or sequence of Axes, optional
        Where to draw, one for each column. The default is a new figure.

    Returns
    -------
    Axes or ndarray of Axes
        One for each column, or just the one if X has one dimension.

    Examples
    --------
    >>> from matplotlib.figure import Figure
    >>> from dmlstats import plots
    >>> ax = plots.histograms([1, 2, 2, 3, None], ax=Figure().subplots())
    >>> ax.patches[0].get_data().values, ax.get_xlabel()
    (array([1., 2., 1.]), '20% missing')
    """
    draw.require_matplotlib()
    limits = parse_histogram_options(bins, range, log, shape=(2,))
    check_optional_integer(max_columns, "max_columns")
    table = to_numeric_table(X, weights)
    data = create_dataset(table, weights, skipna=True)
    column_count = data.reader.X.n_columns
    names = list(data.reader.X.labels or (f"x{j}" for j in np.arange(column_count)))[:max_columns]
    if (
        len(names) < column_count
        and (labels := get_column_labels(table)) is not None
        and labels.is_unique
    ):
        data = create_dataset(*project_columns(table, names, weights), skipna=True)
    if ax is not None and np.size(ax) < len(names):
        raise ValueError(f"ax has {np.size(ax)} Axes, but there are {len(names)} columns to draw.")

    ranges = None if limits is None else np.tile(limits, (len(names), 1))
    column_histograms = data.run(
        lambda rows: compute_histograms(_take_first(rows, len(names)), bins, ranges)
    )
    axes = _create_axes_grid(len(names)) if ax is None else np.ravel(ax)[: len(names)]
    for subplot, name, histogram in zip(axes, names, column_histograms, strict=True):
        is_unnamed = table.ndim == 1 and not data.reader.X.labels
        subplot.set_title(
            "" if is_unnamed else draw.format_label(name), fontsize="medium", **draw.PLAIN_TEXT
        )
        _draw_bars(subplot, histogram, log, "rows" if weights is None else "weight")
    if len(names) < column_count and not axes[0].figure.get_suptitle():
        axes[0].figure.suptitle(
            f"The first {len(names)} of {column_count:,} columns", **draw.PLAIN_TEXT
        )
    return axes[0] if table.ndim == 1 else axes


def _take_first(rows: LazyRows, column_count: int) -> LazyRows:
    def take_first_columns(block: Block) -> Block:
        return replace(block, X=take_columns(block.X, range(column_count)))

    takes_all = column_count == rows.n_features
    return rows if takes_all else rows.map(take_first_columns, n_features=column_count)


def _create_axes_grid(axes_count: int) -> np.ndarray:
    column_count = axes_count if axes_count <= 3 else int(np.ceil(np.sqrt(axes_count)))
    row_count = -(-axes_count // column_count)
    figure = draw.create_figure(
        *((5.5, 3.6) if axes_count == 1 else (3.2 * column_count, 2.4 * row_count))
    )
    figure.get_layout_engine().set(h_pad=0.09)  # Separates a note from the subplot below.
    return np.array(
        [figure.add_subplot(row_count, column_count, index + 1) for index in range(axes_count)]
    )


def _draw_bars(ax: Axes, histogram: Histogram, log: bool | None, unit: str) -> None:
    from matplotlib.ticker import MaxNLocator, NullLocator

    (edges,), positive_counts = histogram.edges, histogram.counts[histogram.counts > 0]
    draw.hide_outer_spines(ax)
    ax.set_xlabel(draw.describe_omitted_rows(histogram), **draw.NOTE_TEXT)
    if len(positive_counts) == 0:
        draw.annotate_empty(ax, "no values in range" if histogram.outside else "no values")
        return
    ax.stairs(histogram.counts, edges, fill=True)
    if len(histogram.counts) <= _MAX_SEPARATED_BARS:
        heights = np.minimum(histogram.counts[:-1], histogram.counts[1:])
        ax.vlines(edges[1:-1], 0, heights, [ax.get_facecolor()], linewidth=0.6)
    if log is None:
        log = positive_counts.max() > _LOG_SCALE_RATIO * np.median(positive_counts)
    if log:
        ax.set_yscale("log")
        ax.set_ylim(bottom=positive_counts.min() / 2)
        ax.yaxis.set_minor_locator(NullLocator())
    else:
        ax.yaxis.set_major_locator(MaxNLocator(4, steps=[1, 2, 5, 10], integer=unit == "rows"))
    ax.yaxis.set_major_formatter(draw.format_count)
    ax.set_ylabel(f"{unit} (log scale)" if log else unit, **draw.NOTE_TEXT)
    ax.tick_params(labelsize="small")
    if len(edges) == 2:
        middle, bin_width = edges.mean(), edges[1] - edges[0]
        ax.set_xlim(middle - 3 * bin_width, middle + 3 * bin_width)
        ax.set_xticks([middle], [f"{middle:.10g}"])
    else:
        ax.xaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10], integer=edges[0] % 1 == 0.5))


def density(
    X: Any,
    x: Any = None,
    y: Any = None,
    *,
    projection: Any = None,
    bins: int | None = None,
    range: Any = None,
    log: bool | None = None,
    weights: Any = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw where the rows lie in two columns or components: a scatter plot for any number of rows.

    It takes two reads, or one if `range` is given. It states what percentage of the rows has a
    missing value or is out of range.

    Parameters
    ----------
    X : array, DataFrame or Dask collection
    x, y : column names, or positions in an array or among the components, optional
        The default is the first two components, or the columns of a table that has just two.
    projection : fitted PCA or TruncatedSVD, or a pipeline that ends in one, optional
        Draws the rows' scores on its components. A fitted search uses its best estimator.
    bins : int, optional
        The maximum number of bins along each axis, up to 1,000. The default is 20 to 120, by
        the number of rows. Integer columns get bins of integer width.
    range : ((float, float), (float, float)), optional
        The outer edges for x and y, with exactly `bins` bins, or 100. The default leaves out far
        outliers.
    log : bool, optional
        Whether the color scale is logarithmic. The default is to use one where the counts span
        more than a factor of 20.
    weights : array, Series, Dask collection or column name, optional
        How many times each row counts.
    ax : Axes, optional
        Where to draw. The default is a new figure.

    Examples
    --------
    >>> from matplotlib.figure import Figure
    >>> from dmlstats import plots
    >>> ax = plots.density([[0, 0], [1, 1], [1, 1]], ax=Figure().subplots())
    >>> ax.collections[0].get_array().filled(0)
    array([[1., 0.],
           [0., 2.]])
    """
    draw.require_matplotlib()
    ranges = parse_histogram_options(bins, range, log, shape=(2, 2))
    if (x is None) != (y is None):
        raise ValueError(f"x and y must both be given, or both be None, got x={x!r} and y={y!r}.")
    table, pair = as_table(X, "X"), None if x is None else [x, y]
    data, to_pair, labels = (
        _select_pair(table, pair, weights)
        if projection is None
        else _project_components(table, pair or [0, 1], weights, projection)
    )
    histogram = data.run(
        lambda rows: compute_joint_histogram(
            rows.map(to_pair, n_features=2, sparse=False), bins, ranges
        )
    )

    ax = draw.get_or_create_axes(ax, 6.4, 5)
    ax.set_xlabel(labels[0], **draw.PLAIN_TEXT)
    ax.set_ylabel(labels[1], **draw.PLAIN_TEXT)
    ax.set_title(draw.describe_omitted_rows(histogram), loc="right", **draw.NOTE_TEXT)
    draw.hide_outer_spines(ax)
    if histogram.counts.any():
        _draw_cells(ax, histogram, log, "rows" if weights is None else "weight")
    else:
        draw.annotate_empty(
            ax, "no rows in range" if histogram.outside else "no rows with both values"
        )
    return ax


def _select_pair(table: Any, pair: list[Any] | None, weights: Any) -> _PairSource:
    if pair is not None and (labels := get_column_labels(table)) is not None:
        if unknown_names := [name for name in pair if name not in list(labels)]:
            raise ValueError(f"X has no column {unknown_names[0]!r}.")
        check_unique_names(labels[labels.isin(pair)])
        distinct = list(dict.fromkeys(pair))
        table, weights = project_columns(table, distinct, weights)
        pair = list(map(distinct.index, pair))
    data = create_dataset(table, weights, skipna=True)
    features = data.reader.X
    if pair is None and features.n_columns != 2:
        raise ValueError(f"X has {features.n_columns} columns. Choose two with x and y.")
    pair = _check_indices(pair or [0, 1], features.n_columns, "columns")
    names = [features.labels[j] if features.labels else f"x{j}" for j in pair]
    return data, partial(_take_dense_pair, pair), list(map(draw.format_label, names))


def _take_dense_pair(pair: list[int], block: Block) -> Block:
    x, y = (take_columns(block.X, [j]).to_dense() for j in pair)
    return replace(block, X=x.hstack(y))


def _project_components(table: Any, pair: list[Any], weights: Any, projection: Any) -> _PairSource:
    step = get_final_step(projection, "_build_inverse_map", "PCA or TruncatedSVD of dmlstats")
    pair = _check_indices(pair, len(step.components_), "components")
    # scikit-learn's pipeline cannot join a pass.
    while not isinstance(projection := get_best_estimator(projection), Estimator):
        if len(projection.steps) > 1:
            if weight_names := parse_column_names(table, weights):
                table, weights = table.drop(columns=weight_names), table[weights]
            table = projection[:-1].transform(table)
        projection = projection.steps[-1][1]
    _, data = resolve_final_estimator(
        projection, projection._create_dataset_with_target(table, None, weights)
    )
    full_map = step._build_forward_map(np.dtype(np.float64))
    pair_map = Affine(
        full_map.center, np.ascontiguousarray(full_map.matrix[:, pair]), full_map.bias[pair]
    )
    names, ratios = step.get_feature_names_out(), step.explained_variance_ratio_
    labels = [f"{names[k]} ({ratios[k]:.0%} of the variance)" for k in pair]
    return data, partial(_project_block, pair_map), labels


def _check_indices(pair: list[Any], length: int, description: str) -> list[int]:
    if not all(isinstance(index, Integral) and 0 <= int(index) < length for index in pair):
        raise ValueError(f"x and y must be positions among the {length} {description}, got {pair}.")
    return list(map(int, pair))


def _project_block(pair_map: Affine, block: Block) -> Block:
    """Project a block. `Affine` would raise for a row with NaN, which the plot only counts."""
    out = block.device.allocate((block.X.n_rows, 2), np.float64, "F")
    if len(out):
        shift = block.X.round_shift(pair_map.center)
        bias = pair_map.bias + (shift - pair_map.center) @ pair_map.matrix
        block.device.apply_affine(block.X, shift, pair_map.matrix, bias, out)
    return replace(block, X=Columns((out[:, :1], out[:, 1:])), dtype=out.dtype)


def _draw_cells(ax: Axes, histogram: Histogram, log: bool | None, unit: str) -> None:
    from matplotlib.ticker import NullFormatter

    counts = np.ma.masked_equal(histogram.counts.T, 0)
    if log is None:
        log = counts.max() > 20 * counts.min()
    scale: dict[str, Any] = {"norm": "log"} if log else {"vmin": 0}
    ax.grid(False)
    # Rasterize, or a vector file would hold a polygon for each cell.
    mesh = ax.pcolormesh(*histogram.edges, counts, rasterized=True, **scale)
    colorbar = ax.figure.colorbar(mesh, ax=ax, aspect=30, label=f"{unit} in a cell")
    colorbar.ax.yaxis.set_major_formatter(draw.format_count)
    colorbar.ax.yaxis.set_minor_formatter(NullFormatter())


def correlation(
    X: Any, *, weights: Any = None, skipna: bool = True, ax: Axes | None = None
) -> Axes:
    """Draw Pearson's correlation of each pair of numeric columns, from one read.

    Up to 16 columns, each cell shows its number. A pair without a correlation, because a column is
    constant or empty, is gray.

    Parameters
    ----------
    X : array, DataFrame or Dask collection
        A frame's text and date columns are left out.
    weights, skipna
        As for `stats.corr`.
    ax : Axes, optional
        Where to draw. The default is a new figure.

    Examples
    --------
    >>> from matplotlib.figure import Figure
    >>> from dmlstats import plots
    >>> ax = plots.correlation([[0, 4], [1, 2], [2, 0]], ax=Figure().subplots())
    >>> [text.get_text() for text in ax.texts]
    ['1', '−1', '−1', '1']
    """
    draw.require_matplotlib()
    from matplotlib import colormaps

    table = to_numeric_table(X, weights)
    if table.ndim == 1:
        raise ValueError("A correlation plot needs a table, but X is a single column.")
    matrix = stats.corr(table, weights=weights, skipna=skipna)
    values, column_count = np.asarray(matrix), len(matrix)
    names = getattr(matrix, "columns", [f"x{j}" for j in range(column_count)])

    figure_size = np.clip(0.42 * column_count, 3, 8) + 0.06 * max(
        len(draw.format_label(name)) for name in names
    )
    ax = draw.get_or_create_axes(ax, figure_size + 1.5, figure_size + 0.5)
    colormap = colormaps["RdBu_r"].with_extremes(bad="0.8")
    image = ax.imshow(values, colormap, vmin=-1, vmax=1, interpolation_stage="data")
    colorbar = ax.figure.colorbar(image, ax=ax, shrink=0.7, aspect=30, ticks=[-1, -0.5, 0, 0.5, 1])
    colorbar.set_label("Pearson correlation")
    font_size = "small" if column_count <= 2 * _MAX_ANNOTATED_COLUMNS else "x-small"
    slanted = {"rotation": 45, "rotation_mode": "anchor", "ha": "right"}
    rotation = slanted if column_count <= 2 * _MAX_ANNOTATED_COLUMNS else {"rotation": 90}
    draw.set_tick_labels(ax.xaxis, names, _MAX_TICK_LABELS, fontsize=font_size, **rotation)
    draw.set_tick_labels(ax.yaxis, names, _MAX_TICK_LABELS, fontsize=font_size)
    ax.tick_params(length=0)
    ax.grid(False)
    ax.spines[:].set_visible(False)
    if column_count <= _MAX_ANNOTATED_COLUMNS:
        for row, column in np.argwhere(~np.isnan(values)):
            value = values[row, column]
            text_color = "white" if abs(value) > 0.6 else "black"
            style: dict[str, Any] = {"ha": "center", "va": "center", "color": text_color, "size": 8}
            ax.text(column, row, _format_correlation(value), **style, **draw.PLAIN_TEXT)
    return ax


def _format_correlation(value: float) -> str:
    return f"{value:z.2f}".removesuffix(".00").replace("0.", ".").replace("-", "−")


def parse_histogram_options(
    bins: Any, range: Any, log: Any, shape: tuple[int, ...]
) -> np.ndarray | None:
    """Check the options that histograms share, and return the range as an array."""
    check_optional_integer(bins, "bins", _MAX_BINS)
    if log is not None:
        check_flag(log, "log")
    if range is None:
        return None
    limits = np.array(range, dtype=object)
    is_numeric = all(isinstance(limit, int | float | np.number) for limit in limits.flat)
    if is_numeric and limits.shape == shape:
        limits = limits.astype(np.float64)
        if (abs(limits) < MAX_FINITE_VALUE).all() and (np.diff(limits) > 0).all():
            return limits
    form = "(low, high)" if len(shape) == 1 else "((low, high), (low, high))"
    raise ValueError(f"range must be {form}, finite and increasing, got {range!r:.80}.")


def to_numeric_table(X: Any, weights: Any) -> Any:
    """Return a table without a frame's text and date columns."""
    table = as_table(X, "X")
    dtypes = {} if get_column_labels(table) is None else table.dtypes
    booleans = [name for name, dtype in dtypes.items() if is_bool_dtype(dtype)]
    return select_numeric_columns(table, weights, *booleans)


def project_columns(frame: Any, labels: Sequence[Any], weights: Any) -> tuple[Any, Any]:
    """Return a frame with these columns and the weights', so that Dask reads no others."""
    weight_names = parse_column_names(frame, weights) or []
    # A column that `weights` names would not be a feature, so pass its values instead.
    if any(name in labels for name in weight_names):
        return frame[list(labels)], frame[weights]
    return frame[[*labels, *(name for name in weight_names if name in frame.columns)]], weights
