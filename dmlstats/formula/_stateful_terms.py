"""Computes the state of formulaic's stateful functions, such as `center`, from all the rows.

As in statsmodels, the state ignores weights, and covers every row in which the function's argument
is present. Each `_fit` function takes the options of its counterpart in formulaic.
"""

import ast
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from formulaic.transforms import TRANSFORMS

from dmlstats._engine.core.algorithm import Algorithm, LazyRows
from dmlstats._engine.dataset import Dataset
from dmlstats._engine.inputs.column_ops import move_to_host
from dmlstats._solvers.preprocessing.category_encoding import find_categories
from dmlstats._solvers.statistics.quantiles import compute_quantiles
from dmlstats._summaries.core.base import ArraySum
from dmlstats._summaries.core.block import Block, Origin
from dmlstats._summaries.moments.higher_moments import MinMax
from dmlstats._summaries.moments.mean_variance import Moments
from dmlstats.devices.columns import Columns
from dmlstats.formula._expressions import (
    Expression,
    ExpressionReader,
    evaluate_options,
    find_function,
    is_stateful,
)

type State = dict[str, Any]
_summarize_moments = partial(Moments.from_finite_block, allow_nan=True)


def fit_state(
    expression: Expression, context: dict[str, Any], data: Dataset, rows: LazyRows
) -> Algorithm[Expression]:
    """Return the expression with the state of its stateful calls, the innermost first."""
    tree = expression.parse()
    for call in reversed(list(ast.walk(tree))) if tree else ():
        if not (
            isinstance(call, ast.Call) and is_stateful(function := find_function(call, context))
        ):
            continue
        code = ast.unparse(call)
        fit = next((fit for name, fit in _FITS.items() if TRANSFORMS[name] is function), None)
        if fit is None or not call.args:
            raise ValueError(
                f"The state of {code} cannot be computed from all the rows. Call one of "
                f"{', '.join(_FITS)} with a positional argument, or compute the column beforehand."
            )
        reader = ExpressionReader.from_dataset(expression.select_node(call.args[0]), context, data)
        if reader.create_example().shape[1] != 1:
            raise ValueError(f"The first argument of {code} must be a single column.")
        values = rows.expect_more_passes().map(
            _ArgumentColumn(reader, reader.needs_whole_table),
            n_features=1, n_targets=0, dtype=np.dtype(np.float64), sparse=False,
        )  # fmt: skip
        arguments, options = evaluate_options(call, context)
        state = yield from fit(values, *arguments, **options)
        expression = replace(expression, state={**expression.state, code: state})
    return expression


@dataclass(frozen=True)
class _ArgumentColumn:
    reader: ExpressionReader
    needs_whole_table: bool

    def __call__(self, block: Block) -> Block:
        (values,) = self.reader.read_numbers(block := move_to_host(block)).panels
        origin = Origin("X", (self.reader.expression.name,))
        return replace(
            block, X=Columns((values.astype(np.float64, copy=False),)), y=None, weights=None,
            keys=(), dtype=np.dtype(np.float64), origins=(origin, origin),
        )  # fmt: skip


def _fit_scale(
    rows: LazyRows, center: Any = True, scale: Any = True, ddof: float = 1
) -> Algorithm[State]:
    moments = yield from rows.reduce(_summarize_moments)
    count, mean = moments.weight_sum[0], moments.mean[0]
    center = (mean if center else None) if isinstance(center, bool) else center
    if scale is True:
        squares = moments.sum_of_squares[0] + count * (mean - (center or 0)) ** 2
        if not squares > 0:
            raise ValueError("The argument of scale() is constant, so it cannot be scaled.")
        scale = np.sqrt(squares / (count - ddof))
    return {"ddof": ddof, "center": center, "scale": None if scale is False else scale}


def _fit_standardize(
    rows: LazyRows, center: Any = True, rescale: Any = True, ddof: float = 0
) -> Algorithm[State]:
    return _fit_scale(rows, center, rescale, ddof)


def _fit_polynomial(rows: LazyRows, degree: int = 1, raw: bool = False) -> Algorithm[State]:
    """Run the three-term recurrence of orthogonal polynomials, with one pass for each."""
    shifts: dict[int, float] = {}
    norms: dict[int, float] = {}
    for index in range(0 if raw else degree + 1):
        summarize = partial(_sum_polynomial_squares, [*shifts.values()], [*norms.values()])
        norm, moment, size = (yield from rows.reduce(summarize)).values
        if not norm > 1e-24 * size:
            raise ValueError(f"poly() needs more than degree={degree} distinct finite values.")
        shifts[index], norms[index] = moment / norm, norm
    return {"alpha": shifts, "norms2": norms}


def _sum_polynomial_squares(shifts: list[float], norms: list[float], block: Block) -> ArraySum:
    """Return Σ p², Σ x p², and the Σ p² before cancellation, for the next polynomial p."""
    x = block.X.panels[0][:, 0]
    x = x[~np.isnan(x)]
    previous, current = np.zeros(len(x)), np.ones(len(x))
    product = current
    for index, shift in enumerate(shifts):
        product = (x - shift) * current
        ratio = norms[index] / norms[index - 1] if index else 0.0
        previous, current = current, product - ratio * previous
    squares = current * current
    return ArraySum(np.array([squares.sum(), (x * squares).sum(), (product * product).sum()]))


def _find_bounds(rows: LazyRows, lower: Any, upper: Any) -> Algorithm[tuple[float, float]]:
    if lower is None or upper is None:
        extremes = yield from rows.reduce(MinMax.from_finite_block)
        lower = extremes.minimum[0] if lower is None else lower
        upper = extremes.maximum[0] if upper is None else upper
    return float(lower), float(upper)


def _fit_basis_spline(
    rows: LazyRows,
    df: int | None = None,
    knots: Any = None,
    degree: int = 3,
    include_intercept: bool = False,
    lower_bound: float | None = None,
    upper_bound: float | None = None,
    extrapolation: str = "raise",
) -> Algorithm[State]:
    bounds = yield from _find_bounds(rows, lower_bound, upper_bound)
    if df is not None and knots is None and (count := df - degree - include_intercept) > 0:
        inside = rows if extrapolation == "extend" else rows.map(partial(_mask_outside, *bounds))
        quantiles = yield from compute_quantiles(inside, np.linspace(0, 1, count + 2)[1:-1])
        df, knots = None, quantiles.interpolate()[0, 0].tolist()
    state: State = {}
    TRANSFORMS["bs"](np.array(bounds), df, knots, degree, include_intercept, *bounds, _state=state)
    return state


def _mask_outside(lower: float, upper: float, block: Block) -> Block:
    (x,) = block.X.panels
    return replace(block, X=Columns((np.where((x < lower) | (x > upper), np.nan, x),)))


def _fit_cubic_spline(
    name: str,
    rows: LazyRows,
    df: int | None = None,
    knots: Any = None,
    lower_bound: float | None = None,
    upper_bound: float | None = None,
    constraints: Any = None,
    extrapolation: str = "extend",
) -> Algorithm[State]:
    if knots is None:  # They are quantiles of the distinct values.
        values = (yield from find_categories(rows))[0].labels.to_numpy(np.float64)
    else:
        values = np.array((yield from _find_bounds(rows, lower_bound, upper_bound)))
    state: State = {}
    TRANSFORMS[name](values, df, knots, lower_bound, upper_bound, constraints, _state=state)
    if isinstance(constraints, str):  # "center", which needs the basis' mean over all rows.
        expand = partial(_expand_basis, name, state | {"constraints": None}, extrapolation)
        basis = rows.map(expand, n_features=state["constraints"].shape[1])
        state["constraints"] = (yield from basis.reduce(_summarize_moments)).mean[None]
    return state


def _expand_basis(name: str, state: State, extrapolation: str, block: Block) -> Block:
    x = block.X.panels[0][:, 0]
    basis = TRANSFORMS[name](x[~np.isnan(x)], extrapolation=extrapolation, _state=state)
    return replace(block, X=Columns(tuple(column[:, None] for column in basis.values())))


_FITS: dict[str, Callable[..., Algorithm[State]]] = {
    "center": partial(_fit_scale, scale=False),
    "scale": _fit_scale,
    "standardize": _fit_standardize,
    "poly": _fit_polynomial,
    "bs": _fit_basis_spline,
    "cr": partial(_fit_cubic_spline, "cr"),
    "cc": partial(_fit_cubic_spline, "cc"),
}
