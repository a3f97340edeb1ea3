"""Exact differences for 64-bit integers, which kernels convert to float64 before they subtract.

That conversion rounds values above 2⁵³, and so can erase a column's spread. Where a shift is that
large, the kernel instead gets a float64 copy of the column from which the shift was subtracted
exactly. A smaller shift leaves such values a difference whose rounding is relative to its size.
"""

from collections.abc import Callable
from inspect import getattr_static
from itertools import groupby
from typing import Any

import numpy as np

from dmlstats.devices import device_of
from dmlstats.devices.arrays import colocate, is_on_gpu
from dmlstats.devices.columns import Array, Columns
from dmlstats.devices.csr_view import SparsePanel
from dmlstats.devices.deferred import assume

MIN_LARGE_INTEGER, MAX_INTEGER = 2.0**52, 2.0**64
# Without these bits, every 64-bit integer is a float64 value.
_LOW_BITS = 2**11 - 1
_SPLIT_INTEGER = np.dtype([("rounded", np.float64), ("remainder", np.float64)])

type _Kernel = Callable[..., Any]


def convert_nullable_integers(values: np.ndarray, is_missing: np.ndarray) -> np.ndarray:
    """Return integers as float64 with NaN where they are missing.

    If that rounds any, the result's memory holds each remainder after its value. So the result and
    its views keep full precision for `subtract_exactly`, while any other code sees floats.
    """
    rounded = np.where(is_missing, np.nan, values)
    if not (np.abs(rounded) > MIN_LARGE_INTEGER).any():
        return rounded
    return _attach_remainders(rounded, subtract_exactly(values, rounded))


def take_with_remainders(panel: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Return `panel[rows]` for a panel that `has_remainders`, keeping those."""
    return _attach_remainders(panel[rows], _get_remainders(panel)[rows])


def _attach_remainders(rounded: np.ndarray, remainders: np.ndarray) -> np.ndarray:
    pairs = np.empty(rounded.shape, _SPLIT_INTEGER)
    pairs["rounded"], pairs["remainder"] = rounded, remainders
    return pairs["rounded"]


def _get_remainders(panel: Array) -> np.ndarray:
    offset = panel.ctypes.data - panel.base.ctypes.data + 8 if panel.size else 0
    return np.ndarray(panel.shape, np.float64, panel.base, offset, panel.strides)


def has_remainders(panel: Array) -> bool:
    """Return whether a panel is a view of what `convert_nullable_integers` had to round."""
    return getattr(getattr(panel, "base", None), "dtype", None) is _SPLIT_INTEGER


def _is_64_bit_integer(panel: Array) -> bool:
    return panel.dtype.itemsize == 8 and (panel.dtype.kind != "f" or has_remainders(panel))


def subtract_exactly(panel: Array, shift: Array) -> Array:
    """Return `panel − shift` as float64, converting no integer before the subtraction."""
    panel, shift = colocate(panel, shift)
    if has_remainders(panel):
        return panel - shift + _get_remainders(panel)
    if not _is_64_bit_integer(panel):
        return panel - shift
    low = panel & _LOW_BITS
    return (panel - low) - shift + low


def subtract_from_columns(
    columns: Columns, mask: np.ndarray, shift: Array, groups: Array | None = None
) -> Columns:
    """Subtract `shift[column]`, or `shift[groups[row], column]`, from the columns of `mask`."""
    panels = []
    for span, panel in columns.iterate_panels():
        start = span.start
        for is_masked, flags in groupby(mask[span]):
            stop = start + len(list(flags))
            selected = _slice_columns(panel, start - span.start, stop - span.start)
            if is_masked:
                selected = selected.to_dense() if isinstance(selected, SparsePanel) else selected
                selected, selected_shift = colocate(selected, shift[..., start:stop])
                selected = subtract_exactly(
                    selected, selected_shift if groups is None else selected_shift[groups]
                )
            panels.append(selected)
            start = stop
    return Columns(tuple(panels))


def find_collapsed_column(columns: Columns) -> int | None:
    """Return the index of a dense integer column that loses most distinct values in float64."""
    for span, panel in columns.iterate_panels():
        if panel.dtype.kind not in "iu" or panel.dtype.itemsize < 8 or not len(panel):
            continue
        magnitudes = np.maximum(panel.max(axis=0).astype(float), -panel.min(axis=0).astype(float))
        for index in np.flatnonzero(magnitudes > MIN_LARGE_INTEGER).tolist():
            values = np.unique(panel[:, index])
            if 2 * len(np.unique(values.astype(np.float64))) < len(values):
                return int(span.start + index)
    return None


def _slice_columns(panel: Array, start: int, stop: int) -> Array:
    if isinstance(panel, SparsePanel):
        return SparsePanel.from_scipy(panel.to_scipy()[:, start:stop])
    return panel[:, start:stop]


def _has_integers(columns: Columns) -> bool:
    return any(map(_is_64_bit_integer, columns.panels))


def _find_large_columns(columns: Columns, shift: Array) -> np.ndarray | None:
    """Return a mask of the 64-bit integer columns with a large `shift[..., column]`, if any."""
    if not _has_integers(columns):
        return None
    flags = [_is_64_bit_integer(panel) for panel in columns.panels]
    is_integer = np.repeat(flags, [panel.shape[1] for panel in columns.panels])
    is_large = np.logical_and(*colocate(np.abs(shift) >= MIN_LARGE_INTEGER, is_integer))
    if assume(~is_large):
        return None
    is_large = is_large.reshape(-1, len(is_integer)).any(axis=0)
    return is_large.get() if is_on_gpu(is_large) else is_large


def _clear_columns(shift: Array, mask: np.ndarray) -> Array:
    mask, shift = colocate(mask, shift)
    return np.where(mask, 0.0, shift)


def _run_shifted(
    kernel: _Kernel, columns: Columns, shift: Array, *arguments: Any, **options: Any
) -> Any:
    if (mask := _find_large_columns(columns, shift)) is not None:
        columns = subtract_from_columns(columns, mask, shift)
        shift = _clear_columns(shift, mask)
    return kernel(columns, shift, *arguments, **options)


def _run_pairwise_sums(kernel: _Kernel, columns: Columns, shift: Array, *arguments: Any) -> Any:
    if (mask := _find_large_columns(columns, shift.diagonal())) is not None:
        columns = subtract_from_columns(columns, mask, shift.diagonal())
        shift = shift - _clear_columns(shift.diagonal(), ~mask)[:, None]
    return kernel(columns, shift, *arguments)


def _run_power_sums(
    kernel: _Kernel,
    columns: Columns,
    shift: Array,
    weights: Array | None,
    groups: Array | None,
    bounds: bool = True,
) -> Array:
    if (mask := _find_large_columns(columns, shift)) is None:
        return kernel(columns, shift, weights, groups, bounds)
    shifted = subtract_from_columns(columns, mask, shift, groups)
    sums = kernel(shifted, _clear_columns(shift, mask), weights, groups, False)
    if bounds:
        sums[6:] = kernel(columns, shift, weights, groups, True)[6:]
    return sums


def _run_grouped_sums(
    kernel: _Kernel,
    columns: Columns,
    codes: Array,
    group_count: int,
    weights: Array | None,
    origin: Array | None = None,
) -> Array:
    sums = kernel(columns, codes, group_count, weights, origin)
    if (mask := _find_large_columns(columns, origin := sums[0])) is not None:
        shifted = subtract_from_columns(columns, mask, origin, codes)
        sums[1:] = kernel(shifted, codes, group_count, weights, _clear_columns(origin, mask))[1:]
    return sums


def _run_error_sums(
    kernel: _Kernel,
    predictions: Columns,
    targets: Columns,
    weights: Array | None,
    squared: bool,
    shift: Array | None = None,
) -> Array:
    tables = predictions, targets
    for table in filter(
        _has_integers, () if predictions.is_sparse or targets.is_sparse else tables
    ):
        origin = device_of(targets.panels[0]).estimate_shift(targets) if shift is None else shift
        if (mask := _find_large_columns(table, origin)) is not None:
            predictions, targets = (
                subtract_from_columns(operand, mask, origin) for operand in tables
            )
            shift = None if shift is None else _clear_columns(shift, mask)
            return _run_error_sums(kernel, predictions, targets, weights, squared, shift)
    return kernel(predictions, targets, weights, squared, shift)


_SHIFTED_KERNELS = (
    "compute_shifted_sums", "compute_shifted_gram", "compute_shifted_qr", "apply_affine",
    "compute_glm_sums", "multiply_transposed", "compute_normal_product",
)  # fmt: skip
_WRAPPERS: dict[str, _Kernel] = dict.fromkeys(_SHIFTED_KERNELS, _run_shifted) | {
    "compute_pairwise_sums": _run_pairwise_sums,
    "compute_power_sums": _run_power_sums,
    "compute_grouped_sums": _run_grouped_sums,
    "sum_errors": _run_error_sums,
}


def preserve_integer_precision[T](device_class: type[T]) -> type[T]:
    """Decorate a device's class, so that its kernels subtract shifts from integers exactly."""
    for name, wrapper in _WRAPPERS.items():
        setattr(device_class, name, _wrap_method(getattr_static(device_class, name), wrapper))
    return device_class


def _wrap_method(method: Any, wrapper: _Kernel) -> _Kernel:
    """Return a method that calls `wrapper` with the bound `method`, which may be static."""
    return lambda device, *arguments, **options: wrapper(
        method.__get__(device), *arguments, **options
    )
