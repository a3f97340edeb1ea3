"""Edges as `bucketize` in `kernels/quantiles.cu` compares them, in the table's dtype."""

from typing import NamedTuple, Self

import numpy as np


class Thresholds(NamedTuple):
    """A value's bucket is the number of `values[group, column]` that it is not at most.

    Infinities pad the values, and the last of the `bucket_count` buckets is for NaN. For evenly
    spaced values, `linear_maps[column]` holds the origin and scale that take them to 0 through 1.
    Otherwise it is None, and the padded length is a power of two.
    """

    values: np.ndarray
    linear_maps: np.ndarray | None
    bucket_count: int

    @classmethod
    def from_bucket_edges(cls, edges: np.ndarray, dtype: np.dtype) -> Self:
        """Return thresholds for the buckets on and between `edges[group, column]`."""
        pairs = _round_down(edges.repeat(2, axis=2), dtype, np.arange(2 * edges.shape[2]) % 2 == 0)
        # Without the running maximum, a repeated edge would make the thresholds descend.
        return cls._pad_values(np.fmax.accumulate(pairs, axis=2), None)

    @classmethod
    def from_bin_edges(cls, edges: np.ndarray, dtype: np.dtype) -> Self:
        """Return thresholds for the half-open bins that start at `edges[column]`."""
        values = _round_down(edges, dtype, is_strict=True)
        return cls._pad_values(values[None], _fit_linear_maps(values))

    @classmethod
    def _pad_values(cls, values: np.ndarray, linear_maps: np.ndarray | None) -> Self:
        threshold_count = values.shape[2]
        padded_count = (
            1 << (threshold_count + 1).bit_length() if linear_maps is None else threshold_count + 2
        )
        padded = np.full((*values.shape[:2], padded_count), np.inf, values.dtype)
        padded[..., :threshold_count] = values
        return cls(padded, linear_maps, threshold_count + 2)


@np.errstate(all="ignore")
def _round_down(edges: np.ndarray, dtype: np.dtype, is_strict: np.ndarray | bool) -> np.ndarray:
    """Return the greatest float at most each edge, or below it where `is_strict`."""
    rounded = edges.astype(dtype)
    is_too_high = (rounded > edges) | (is_strict & (rounded == edges))
    values = np.where(is_too_high, np.nextafter(rounded, -np.inf), rounded)
    values[is_strict & (edges == -np.inf)] = np.nan  # No float is below, and none is at most NaN.
    if dtype == np.float32:
        # CuPy compiles with -ftz, which would turn a negative subnormal threshold into zero.
        smallest_normal = np.finfo(dtype).smallest_normal
        values[(values < 0) & (values > -smallest_normal)] = -smallest_normal
    return values


@np.errstate(all="ignore")
def _fit_linear_maps(values: np.ndarray) -> np.ndarray | None:
    """Return the linear maps, if rounding their results gives each threshold's own index.

    The maps are monotonic, so a value between two thresholds then gets the index of one of those.
    """
    threshold_count, origins = values.shape[1], values[:, :1]
    scales = 1 / (values[:, -1:] - origins)
    errors = (values - origins) * scales * (threshold_count - 1) - np.arange(threshold_count)
    # Within these limits, neither -ftz nor the float32 position moves an index by 0.25.
    is_safe = threshold_count < 2**20 and ((scales > 2.0**-80) & (scales < 2.0**80)).all()
    return np.hstack([origins, scales]) if is_safe and (abs(errors) < 0.25).all() else None
