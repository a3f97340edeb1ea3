"""The knots of B-splines, and their values as a table of polynomials for each interval.

SciPy gives the derivatives at the knots. Each kind of extrapolation is then only a choice of the
polynomials for the two outer intervals.
"""

__lazy_modules__ = ["dmlstats.devices.cpu.elementwise.piecewise", "scipy.interpolate"]

from dataclasses import dataclass
from functools import partial
from math import factorial
from typing import Any, ClassVar, Self

import numpy as np
from scipy.interpolate import BSpline

from dmlstats._engine.core.algorithm import Algorithm, LazyRows, run_in_shared_passes
from dmlstats._engine.inputs.column_ops import describe_feature
from dmlstats._solvers.preprocessing.piecewise import (
    Chunk,
    iterate_chunks,
    stack_edges,
    summarize_extremes,
)
from dmlstats._solvers.statistics.quantiles import compute_quantiles
from dmlstats._summaries.core.block import Block, describe_partition
from dmlstats.devices.cpu.elementwise.piecewise import evaluate_polynomials
from dmlstats.devices.csr_view import SparsePanel


def find_knots(
    knots: np.ndarray | int, quantile_method: str | None, allow_nan: bool, rows: LazyRows
) -> Algorithm[np.ndarray]:
    """Check the rows, and return `knots`. A count gives evenly spaced values, or quantiles."""
    algorithms: list[Any] = [rows.reduce(partial(summarize_extremes, allow_nan))]
    if isinstance(knots, int) and quantile_method:
        q = np.linspace(0, 1, knots) * 100 / 100  # With NumPy's rounding of percentages.
        algorithms.append(compute_quantiles(rows, q, method=quantile_method))
    extremes, *quantiles = yield from run_in_shared_passes(algorithms)
    if extremes.n_rows < 2:
        raise ValueError("X has only 1 sample, but SplineTransformer needs at least 2.")
    if not isinstance(knots, int):
        return knots
    if quantiles:
        return np.nan_to_num(quantiles[0].interpolate()[0].T)
    return np.nan_to_num(np.linspace(extremes.minimum, extremes.maximum, knots))


@dataclass(frozen=True)
class SplineBasis:
    """The B-splines of each feature. `knots` has the shape (knots, features)."""

    knots: np.ndarray
    degree: int
    extrapolation: str
    include_bias: bool

    _stored_fields: ClassVar = {
        name: name for name in ("knots", "degree", "extrapolation", "include_bias")
    }

    @property
    def spline_count(self) -> int:
        return len(self.knots) - 1 + self.degree * (self.extrapolation != "periodic")

    @property
    def columns_per_feature(self) -> int:
        return self.spline_count - (not self.include_bias)

    @property
    def column_count(self) -> int:
        return self.knots.shape[1] * self.columns_per_feature

    def create_bspline(self, knots: np.ndarray) -> BSpline:
        """Return the splines of one feature, with `degree` more knots beyond each end."""
        degree, extrapolate = self.degree, self.extrapolation == "continue"
        coefficients = np.eye(self.spline_count)[
            np.arange(len(knots) - 1 + degree) % self.spline_count
        ]
        if self.extrapolation == "periodic":
            period = knots[-1] - knots[0]
            below, above = knots[-1 - degree : -1] - period, knots[1 : 1 + degree] + period
            extrapolate = "periodic"  # type: ignore[assignment]
        else:
            steps = np.arange(1, degree + 1)
            below = knots[0] - steps[::-1] * (knots[1] - knots[0])
            above = knots[-1] + steps * (knots[-1] - knots[-2])
        all_knots = np.concatenate([below, knots, above])
        return BSpline.construct_fast(all_knots, coefficients, degree, extrapolate)

    def tabulate_feature(self, index: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return one feature's tables for `evaluate_polynomials`, with a row for each interval.

        The first interval is below the first knot, and the others start at a knot.
        """
        knots, order = self.knots[:, index], self.degree + 1
        origins = np.append(knots[0], knots)
        # A power of two keeps the derivatives finite for any unit, and rounds no knot.
        factor = 2.0 ** -np.frexp(knots[-1] - knots[0])[1].clip(-1000, 1000)
        is_constant = knots[0] == knots[-1]
        bspline = self.create_bspline(
            np.arange(len(knots), dtype=float) if is_constant else knots * factor
        )
        bspline.extrapolate = False  # A periodic shift could round a knot into another interval.
        derivatives = [bspline(origins * factor, nu) / factorial(nu) for nu in range(order)]
        coefficients = np.where(is_constant, 0.0, np.stack(derivatives[::-1], axis=-1))
        outer_order = {"continue": order, "linear": 2}.get(self.extrapolation, 1)
        coefficients[[0, -1], :, :-outer_order] = 0
        coefficients = coefficients[:, : self.columns_per_feature]
        coefficients = np.pad(coefficients, [(0, 0), (0, order), (0, 0)])
        is_zero = ~coefficients.any(axis=2)
        splines = is_zero.argsort(axis=1, kind="stable")[:, :order]
        selection = np.arange(len(origins))[:, None], splines
        columns = np.where(is_zero[selection], -1, splines + index * self.columns_per_feature)
        # Between the knots, only rounding could make a spline negative.
        limits = np.concatenate([[-np.inf], np.zeros(len(knots) - 1), [-np.inf]])
        pieces = np.column_stack([origins, np.full(len(origins), factor), limits])
        return pieces, coefficients[selection], columns


@dataclass(frozen=True)
class SplineEvaluator:
    """Evaluates a basis for blocks on the host, with the `tables` of `evaluate_polynomials`."""

    basis: SplineBasis
    allow_nan: bool
    edges: np.ndarray
    tables: tuple[np.ndarray, ...]

    @classmethod
    def from_basis(cls, basis: SplineBasis, allow_nan: bool) -> Self:
        by_feature = map(basis.tabulate_feature, range(basis.knots.shape[1]))
        tables = tuple(map(np.concatenate, zip(*by_feature, strict=True)))
        return cls(basis, allow_nan, stack_edges(list(basis.knots.T)), tables)

    def write(self, block: Block, out: np.ndarray) -> None:
        is_row_major = out.flags.c_contiguous
        for chunk in iterate_chunks(block, self.allow_nan):
            target = out[chunk.rows]
            in_place = is_row_major and out.dtype == np.float64
            table = target if in_place else np.empty_like(target, np.float64)
            table[...] = 0
            strides = (max(stride // table.itemsize, 1) for stride in table.strides)
            self._evaluate_chunk(block, chunk, table.ravel("K"), np.empty(0, np.int32), *strides)
            if not in_place:
                target[...] = table

    def evaluate_sparse(self, block: Block) -> SparsePanel:
        capacity = block.X.n_rows * block.X.n_columns * (self.basis.degree + 1)
        values, columns = np.empty(capacity), np.empty(capacity, np.int32)
        starts = np.zeros(block.X.n_rows + 1, np.int64)
        for chunk in iterate_chunks(block, self.allow_nan):
            first = starts[chunk.rows.start]
            ends = self._evaluate_chunk(block, chunk, values[first:], columns[first:], 0, 0)
            starts[1:][chunk.rows] = first + ends
        values = values[: starts[-1]].astype(block.dtype, copy=False)
        return SparsePanel(values, columns[: starts[-1]], starts, self.basis.column_count)

    def _evaluate_chunk(
        self, block: Block, chunk: Chunk, out: np.ndarray, columns: np.ndarray, *strides: int
    ) -> np.ndarray:
        """Call `evaluate_polynomials`, and return the end of each CSR row."""
        table, (low, high) = chunk.table, self.basis.knots[[0, -1]]
        if self.basis.extrapolation == "periodic":
            table -= low
            table %= np.where(high > low, high - low, 1)
            table += low
        elif self.basis.extrapolation == "error":
            _check_range(block, table, low, high)
        starts, intervals = np.zeros(len(table) + 1, np.int64), chunk.find_intervals(self.edges)
        evaluate_polynomials(*self.tables, intervals, chunk.values, out, columns, starts, *strides)
        return starts[1:]


def _check_range(block: Block, table: np.ndarray, low: np.ndarray, high: np.ndarray) -> None:
    """Raise if a row of `table` is beyond the outer knots of a feature that is not constant."""
    if (is_outside := ((table < low) | (table > high)) & (low < high)).any():
        row, index = np.argwhere(is_outside)[0].tolist()
        raise ValueError(
            f"X contains values beyond the limits of the knots: {describe_feature(block, index)} "
            f"has {table[row, index]:g}{describe_partition(block.partition)}, outside "
            f"[{low[index]:g}, {high[index]:g}]. Choose another extrapolation than 'error'."
        )
