"""The statistics that scalers are fitted to, and their maps of dense and sparse blocks."""

__lazy_modules__ = ["dmlstats.devices.cpu.linalg", "dmlstats.devices.cpu.loaders"]

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from dmlstats._engine.core.algorithm import Algorithm, LazyRows, run_in_shared_passes
from dmlstats._solvers.direct.affine import Affine
from dmlstats._solvers.direct.integer_origin import find_integer_origin, subtract_origin
from dmlstats._solvers.statistics.quantiles import compute_quantiles
from dmlstats._summaries.core.block import Block
from dmlstats._summaries.moments.higher_moments import MinMax
from dmlstats.devices.columns import Array
from dmlstats.devices.cpu.linalg import sparse_matvec
from dmlstats.devices.cpu.loaders import dense_sparse_split
from dmlstats.devices.csr_view import SparsePanel

# With the exact minimum and maximum of each column minus their float64 values, as two rows.
type ExactMinMax = tuple[MinMax, np.ndarray]


def find_min_max(previous: ExactMinMax | None, rows: LazyRows) -> Algorithm[ExactMinMax]:
    """Merge the rows' minima and maxima with `previous`. Large integers take a second pass."""
    min_max = yield from rows.reduce(MinMax.from_finite_block)
    min_max = min_max if previous is None else previous[0].merge_pair(min_max)
    bounds = np.array([min_max.minimum, min_max.maximum])
    if not (origin := find_integer_origin(*bounds)).any():
        return min_max, np.zeros((2, 1))
    shifted = yield from rows.map(partial(subtract_origin, origin)).reduce(MinMax.from_finite_block)
    if previous is not None:
        low, high = np.array([previous[0].minimum, previous[0].maximum]) - origin + previous[1]
        shifted = shifted.merge_pair(replace(previous[0], minimum=low, maximum=high))
    remainders = np.array([shifted.minimum, shifted.maximum]) - (bounds - origin)
    return min_max, np.where(origin, remainders, 0)


def find_shifted_quantiles(
    rows: LazyRows, q: np.ndarray
) -> Algorithm[tuple[np.ndarray, np.ndarray]]:
    """Return an origin for each column, and the quantiles `q` minus that origin."""
    check_infinity: Algorithm[object] = rows.reduce(MinMax.from_finite_block)
    _, percentiles = yield from run_in_shared_passes([check_infinity, compute_quantiles(rows, q)])
    values = percentiles.interpolate()[0].T
    if (origin := find_integer_origin(values.min(axis=0), values.max(axis=0))).any():
        percentiles = yield from compute_quantiles(rows.map(partial(subtract_origin, origin)), q)
        values = percentiles.interpolate()[0].T
    return origin, values


@dataclass(frozen=True)
class ClippedAffine(Affine):
    limits: tuple[float, ...]

    def __call__(self, block: Block, out: Array, **options: Any) -> None:
        super().__call__(block, out, **options)
        self.clip(out)

    def clip(self, values: Array) -> None:
        np.maximum(values, self.limits[0], out=values)
        np.minimum(values, self.limits[1], out=values)


def scale_dense(affine: Affine, block: Block, out: Array) -> None:
    if block.X.is_sparse:
        raise TypeError(
            "X is a Dask array that declares dense blocks but holds sparse ones, whose zeros a "
            "scaler would fill in. Declare them: X.map_blocks(scipy.sparse.csr_array, "
            "meta=scipy.sparse.csr_array((0, 0), dtype=X.dtype))."
        )
    affine(block, out)


def scale_sparse(affine: Affine, dtype: np.dtype, block: Block) -> SparsePanel:
    panel, has_infinity = sparse_matvec.scale_columns(
        dense_sparse_split.convert_to_sparse_panel(block.X), affine.matrix, dtype
    )
    if has_infinity:
        replace(block, y=None).check_finite(allow_nan=True)
    if isinstance(affine, ClippedAffine):
        affine.clip(panel.values)
    return panel
