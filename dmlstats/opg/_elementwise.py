"""Elementwise operations between a matrix and a vector."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from dmlstats.collectives import ReduceOp
from dmlstats.devices import common_device
from dmlstats.devices.arrays import shares_memory
from dmlstats.devices.columns import Array
from dmlstats.opg._matrix import (
    Matrix,
    check_aligned,
    check_matrix,
    check_vector,
    check_writable,
    copy_to_device_of,
)
from dmlstats.opg._storage import create_matrix_like


def mean_center(A: Matrix, mu: ArrayLike, *, out: Matrix | None = None) -> Matrix:
    """Subtract a vector from every row.

    Parameters
    ----------
    A : Matrix
    mu : array_like of shape (n_cols,)
    out : Matrix, optional
        A writable matrix with the shape and parts of `A`. It may be `A`, but may not otherwise
        overlap it.

    Returns
    -------
    Matrix
        `out`, or a new matrix like `A`.

    Examples
    --------
    >>> from dmlstats import opg
    >>> opg.run(lambda A: opg.mean_center(A, [1, 1]), [[1, 2]]).compute()
    array([[0., 1.]])
    """
    return _apply_elementwise(np.subtract, A, mu, "mu", 1, out)


def mean_add(A: Matrix, mu: ArrayLike, *, out: Matrix | None = None) -> Matrix:
    """Add a vector to every row.

    Parameters
    ----------
    A : Matrix
    mu : array_like of shape (n_cols,)
    out : Matrix, optional
        As in `mean_center`.

    Returns
    -------
    Matrix
        `out`, or a new matrix like `A`.

    Examples
    --------
    >>> from dmlstats import opg
    >>> opg.run(lambda A: opg.mean_add(A, [1, 1]), [[1, 2]]).compute()
    array([[2., 3.]])
    """
    return _apply_elementwise(np.add, A, mu, "mu", 1, out)


def multiply(
    A: Matrix, v: ArrayLike | Matrix, axis: int = 1, *, out: Matrix | None = None
) -> Matrix:
    """Multiply each column, or each row, by its entry of a vector.

    Parameters
    ----------
    A : Matrix
    v : array_like or Matrix
        One entry for each column. With ``axis=0``, one for each row of the whole matrix: a local
        array, or a one-column matrix with the parts of `A`.
    axis : {1, 0}, default=1
    out : Matrix, optional
        As in `mean_center`.

    Returns
    -------
    Matrix
        `out`, or a new matrix like `A`.

    Examples
    --------
    >>> from dmlstats import opg
    >>> opg.run(lambda A: opg.multiply(A, [10, 100]), [[1, 2]]).compute()
    array([[ 10., 200.]])
    """
    return _apply_elementwise(np.multiply, A, v, "v", axis, out)


def divide_skip_zero(
    A: Matrix,
    v: ArrayLike | Matrix,
    axis: int = 1,
    return_zero: bool = False,
    *,
    out: Matrix | None = None,
) -> Matrix:
    """Divide each column, or each row, by its entry of a vector, unless that is exactly zero.

    Parameters
    ----------
    A : Matrix
    v : array_like or Matrix
        As in `multiply`.
    axis : {1, 0}, default=1
    return_zero : bool, default=False
        Whether elements whose divisor is zero become zero, rather than stay as they are.
    out : Matrix, optional
        As in `mean_center`.

    Returns
    -------
    Matrix
        `out`, or a new matrix like `A`.

    Examples
    --------
    >>> from dmlstats import opg
    >>> opg.run(lambda A: opg.divide_skip_zero(A, [2, 0]), [[1, 2]]).compute()
    array([[0.5, 2. ]])
    """
    return _apply_elementwise(partial(_divide, return_zero), A, v, "v", axis, out)


def _divide(return_zero: bool, part: Array, divisor: Array, out: Array) -> None:
    is_zero = divisor == 0
    np.divide(part, divisor + is_zero, out)
    if return_zero:
        np.copyto(out, 0, where=is_zero)


def _apply_elementwise(
    operation: Callable[[Array, Array, Array], object],
    A: Matrix,
    v: Any,
    name: str,
    axis: int,
    out: Matrix | None,
) -> Matrix:
    check_matrix(A)
    operands = _build_operands(A, v, name, axis)

    def fill(local_index: int, part: Array, result: Array) -> None:
        common_device({"A": part, "out": result})
        operation(part, copy_to_device_of(part, operands[local_index]), result)

    if out is None:
        return create_matrix_like(A, A.shape[1], A.dtype, fill)
    check_writable(out, "out")
    check_aligned(A, out, "out", A.shape[1])
    _check_overlap(out, [M for M in (A, v) if isinstance(M, Matrix)])
    for local_index, (part, result) in enumerate(zip(A.views, out.parts, strict=True)):
        fill(local_index, part, result)
    return out


def _build_operands(A: Matrix, v: Any, name: str, axis: int) -> Sequence[Array]:
    """Return, for each of this rank's parts, the operand that broadcasts against it."""
    if axis not in (0, 1):
        raise ValueError(f"axis must be 1, for an entry per column, or 0, per row; got {axis!r}.")
    if axis == 0 and isinstance(v, Matrix):
        check_aligned(A, v, name, n_cols=1)
        return v.views
    values = check_vector(v, name, A, axis)
    with np.errstate(over="ignore"):
        cast_values = values.astype(A.dtype)
    # Keep float64 if casting would round: a mean must be subtracted from float32 data in full.
    values = cast_values if np.array_equal(cast_values, values) else values
    if axis == 1:
        return [values] * len(A.indices)
    return [values[slice(*A.descriptor.offsets[index : index + 2]), None] for index in A.indices]


def _check_overlap(out: Matrix, inputs: list[Matrix]) -> None:
    """Raise on every rank if, on any rank, writing to `out` could overwrite unread input."""
    inputs = [M for M in inputs if M is not out and M.writable]
    if not inputs:
        return
    # Only views of one allocation can overlap, which avoids comparing all pairs of parts.
    out_parts_by_allocation = defaultdict(list)
    for out_index, part in enumerate(out.parts):
        out_parts_by_allocation[_get_allocation_id(part)].append((out_index, part))
    overlaps = any(
        not (out_index == input_index and _is_same_view(part, out_part))
        and shares_memory(part, out_part)
        for M in inputs
        for input_index, part in enumerate(M.parts)
        for out_index, out_part in out_parts_by_allocation[_get_allocation_id(part)]
    )
    if out.comm.allreduce(np.uint8(overlaps), ReduceOp.MAX).wait():
        raise ValueError("out partly overlaps the input. Pass the input itself, or another matrix.")


def _get_allocation_id(part: Array) -> int:
    while getattr(part, "base", None) is not None:
        part = part.base
    return id(part)


def _is_same_view(a: Array, b: Array) -> bool:
    has_same_layout = (a.shape, a.strides, a.dtype) == (b.shape, b.strides, b.dtype)
    return has_same_layout and shares_memory(a[:1, :1], b[:1, :1])
