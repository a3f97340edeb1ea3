"""Allocation, initialization and deallocation of writable matrices."""

import math
from collections.abc import Callable
from dataclasses import replace
from numbers import Integral
from typing import Any

import numpy as np

from dmlstats.collectives import current
from dmlstats.devices import Device, device_of
from dmlstats.devices.columns import Array
from dmlstats.opg._matrix import Matrix, PartDescriptor, check_writable, copy_to_device_of
from dmlstats.opg._rank_partitions import get_rank_devices

_DRAW_BATCH_SIZE = 2**20


def allocate(descriptor: PartDescriptor, dtype: Any, *, device: Device | None = None) -> Matrix:
    """Return a writable matrix of zeros.

    Parameters
    ----------
    descriptor : PartDescriptor
    dtype : float32 or float64
    device : dmlstats.devices.Device, optional
        The device of this rank's parts. The default is that of its first collection.

    Returns
    -------
    Matrix

    Examples
    --------
    >>> from dmlstats import opg
    >>> opg.run(lambda A: opg.allocate(A.descriptor, "float32"), [[1, 2]]).compute()
    array([[0., 0.]], dtype=float32)
    """
    if not isinstance(descriptor, PartDescriptor):
        raise TypeError(f"descriptor must be a PartDescriptor, got {type(descriptor).__name__}.")
    descriptor = replace(descriptor, rank=current().rank)
    device = device or get_rank_devices().storage_device
    parts = [
        device.allocate((size, descriptor.n_cols), dtype, descriptor.layout.value)
        for _, size in descriptor.blocks_owned_by(descriptor.rank)
    ]
    A = Matrix(parts, descriptor, dtype)
    reset(A)
    return A


def create_matrix_like(
    A: Matrix, n_cols: int, dtype: np.dtype, fill: Callable[[int, Array, Array], object]
) -> Matrix:
    """Return a matrix laid out like `A`, filled by `fill(local_index, part of A, new part)`."""
    parts = []
    for local_index, part in enumerate(A.views):
        A.comm.raise_if_aborted()
        out = device_of(part).allocate((len(part), n_cols), dtype, A.descriptor.layout.value)
        fill(local_index, part, out)
        parts.append(out)
    return Matrix(parts, replace(A.descriptor, n_cols=n_cols), dtype)


def deallocate(A: Matrix) -> None:
    """Release a writable matrix's parts now. Using the matrix afterwards is an error.

    A part that is still referenced elsewhere stays valid.

    Parameters
    ----------
    A : Matrix

    Examples
    --------
    >>> from dmlstats import opg
    >>> opg.run(lambda A: opg.deallocate(opg.allocate(A.descriptor, A.dtype)), [[1, 2]])
    [None]
    """
    check_writable(A)
    for part in A.parts:
        device_of(part).free(part)
    A._parts = None


def reset(A: Matrix) -> None:
    """Set every element of a writable matrix to zero.

    Parameters
    ----------
    A : Matrix

    Examples
    --------
    >>> from dmlstats import opg
    >>> def reset_copy(A):
    ...     B = opg.mean_add(A, [1, 1])
    ...     opg.reset(B)
    ...     return B
    >>> opg.run(reset_copy, [[1, 2]]).compute()
    array([[0., 0.]])
    """
    check_writable(A)
    for part in A.parts:
        device_of(part).zero(part)


def randomize(A: Matrix, low: float = -1, high: float = 1, seed: int | None = None) -> None:
    """Fill a writable matrix with uniform draws from ``[low, high)``.

    Each part has its own stream, keyed by the seed and the part's index. So the values do not
    depend on the ranks, the layout or the device.

    Parameters
    ----------
    A : Matrix
    low, high : float, default=-1 and 1
    seed : int, optional
        Without one, rank 0 draws a seed for all ranks.

    Examples
    --------
    >>> from dmlstats import opg
    >>> def draw_noise(A):
    ...     B = opg.allocate(A.descriptor, A.dtype)
    ...     opg.randomize(B, 0, 1, seed=0)
    ...     return B
    >>> opg.run(draw_noise, [[1, 2]]).compute().round(2)
    array([[0.94, 0.32]])
    """
    check_writable(A)
    if not (low < high and math.isfinite(high - low)):
        raise ValueError(f"low and high must be finite, with low < high; got {low} and {high}.")
    if seed is None:
        seed = A.comm.broadcast_object(np.random.SeedSequence().entropy).wait()  # type: ignore[assignment]
    if not isinstance(seed, Integral) or int(seed) < 0:
        raise ValueError(f"seed must be a non-negative integer or None; got {seed!r}.")
    # Rounding to the matrix's dtype could otherwise give `high` itself.
    max_value = np.nextafter(A.dtype.type(high), A.dtype.type(low))
    batch_row_count = max(1, _DRAW_BATCH_SIZE // A.shape[1])
    for index, part in zip(A.indices, A.parts, strict=True):
        generator = np.random.default_rng(np.random.SeedSequence(int(seed), spawn_key=(index,)))
        for start in range(0, len(part), batch_row_count):
            rows = part[start : start + batch_row_count]
            rows[...] = copy_to_device_of(
                part, np.minimum(generator.uniform(low, high, rows.shape), max_value)
            )
