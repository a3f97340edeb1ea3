"""The map that linear models and scalers apply to each row."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dmlstats._engine.core.algorithm import LazyRows
from dmlstats._summaries.core.block import Block
from dmlstats.devices.columns import Array, Columns


@dataclass(frozen=True)
class Affine:
    """`(X − center) @ matrix + bias`, computed in the type of `matrix`.

    A one-dimensional `matrix` scales each column separately, and propagates NaN. Subtracting
    `center` first avoids cancellation for columns with a large mean.
    """

    center: np.ndarray
    matrix: np.ndarray
    bias: np.ndarray

    def __call__(self, block: Block, out: Array, **options: Any) -> None:
        shift = block.X.round_shift(self.center)
        shift_error, bias, is_diagonal = shift - self.center, self.bias, self.matrix.ndim == 1
        if shift_error.any():
            bias = bias + (
                shift_error * self.matrix
                if is_diagonal
                else np.einsum("j,jk", shift_error, self.matrix)
            )
        if block.device.apply_affine(block.X, shift, self.matrix, bias, out, **options):
            replace(block, y=None).check_finite(allow_nan=is_diagonal)

    def evaluate(self, block: Block) -> Array:
        """Return the map of a block in a new float64 array."""
        out = block.device.allocate((block.X.n_rows, len(self.bias)), np.float64, "F")
        if len(out):
            self(block, out)
        return out


@dataclass(frozen=True)
class _Projection:
    affine_map: Affine
    elements_per_row: int  # Limits the length of sparse blocks, whose output is dense.

    def __call__(self, block: Block) -> Block:
        projected = self.affine_map.evaluate(block)
        return replace(block, X=Columns((projected,)), dtype=projected.dtype)


def project_rows(rows: LazyRows, center: np.ndarray, axes: np.ndarray) -> LazyRows:
    """Return `rows` with the features `(X − center) @ axes`, for float64 `axes`."""
    axis_count = axes.shape[1]
    projection = _Projection(Affine(center, axes, np.zeros(axis_count)), axis_count)
    return rows.map(projection, n_features=axis_count, dtype=axes.dtype, sparse=False)
