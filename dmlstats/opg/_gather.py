"""Gathers of a distributed matrix's rows, and of one number from each rank."""

import operator
from typing import Any

import numpy as np

from dmlstats._engine.core.resources import check_memory_limit, get_memory_limit
from dmlstats.collectives import ReduceOp, current
from dmlstats.opg._matrix import Matrix, check_matrix, to_host

# The received messages, the arrays in them, and the result.
_COPY_COUNT = 3


def gather(A: Matrix, root: int = 0) -> np.ndarray | None:
    """Copy the whole matrix to one rank.

    Parameters
    ----------
    A : Matrix
    root : int, default=0

    Returns
    -------
    ndarray or None
        The matrix, in its dtype and layout, on `root`; None elsewhere.

    Examples
    --------
    >>> from dmlstats import opg
    >>> opg.run(opg.gather, [[1, 2]])
    [array([[1., 2.]])]
    """
    check_matrix(A)
    return gather_rows(A, 0, A.shape[0], operator.index(root))


def all_gather(A: Matrix) -> np.ndarray:
    """Copy the whole matrix to every rank.

    Parameters
    ----------
    A : Matrix

    Returns
    -------
    ndarray

    Examples
    --------
    >>> from dmlstats import opg
    >>> opg.run(opg.all_gather, [[1, 2]])
    [array([[1., 2.]])]
    """
    check_matrix(A)
    return gather_rows(A, 0, A.shape[0])


def gather_part(A: Matrix, index: int, root: int = 0) -> np.ndarray | None:
    """Copy one part to one rank.

    Parameters
    ----------
    A : Matrix
    index : int
        The part's index in ``A.descriptor.parts``.
    root : int, default=0

    Returns
    -------
    ndarray or None
        The part on `root`; None elsewhere.

    Examples
    --------
    >>> import dask.array as da
    >>> from dmlstats import opg
    >>> opg.run(lambda A: opg.gather_part(A, 1), da.arange(3, chunks=2))
    [array([[2.]])]
    """
    return gather_rows(A, *_get_part_row_range(A, index), operator.index(root))


def all_gather_part(A: Matrix, index: int) -> np.ndarray:
    """Copy one part to every rank.

    Parameters
    ----------
    A : Matrix
    index : int
        The part's index in ``A.descriptor.parts``.

    Returns
    -------
    ndarray

    Examples
    --------
    >>> import dask.array as da
    >>> from dmlstats import opg
    >>> opg.run(lambda A: opg.all_gather_part(A, 1), da.arange(3, chunks=2))
    [array([[2.]])]
    """
    return gather_rows(A, *_get_part_row_range(A, index))


def format_matrix(A: Any, name: str) -> str:
    """Return a matrix as text, abbreviated according to NumPy's print options.

    Parameters
    ----------
    A : Matrix or array_like
        For a `Matrix` every rank must call this, and only the printed rows are gathered.
    name : str

    Returns
    -------
    str

    Examples
    --------
    >>> import numpy as np
    >>> from dmlstats import opg
    >>> print(opg.format_matrix(np.eye(2), "I"))
    I: 2 × 2, float64
    [[1. 0.]
     [0. 1.]]
    """
    options = np.get_printoptions()
    edge, threshold = options["edgeitems"], options["threshold"]
    if not isinstance(A, Matrix):
        printed_rows = A = to_host(A)
    elif (n_rows := A.shape[0]) * A.shape[1] > threshold and n_rows > 2 * edge:
        # One extra row, which NumPy replaces with its ellipsis.
        edge_rows = gather_rows(A, 0, edge + 1), gather_rows(A, n_rows - edge, n_rows)
        printed_rows, threshold = np.vstack(edge_rows), 0
    else:
        printed_rows = all_gather(A)
    shape = " × ".join(map(str, A.shape))
    return f"{name}: {shape}, {A.dtype}\n{np.array2string(printed_rows, threshold=threshold)}"


def reduce_single_sum(x: Any, root: int = 0) -> float | None:
    """Return the sum of the ranks' numbers on one rank.

    Parameters
    ----------
    x : int or float
        Ranks may differ in its type: a rank without rows can pass 0.
    root : int, default=0

    Returns
    -------
    int, float or None
        The sum on `root`, which is exact for integers; None elsewhere.

    Examples
    --------
    >>> from dmlstats import opg
    >>> opg.run(lambda: opg.reduce_single_sum(2.5))
    [2.5]
    """
    numbers = current().gather_object(_check_number(x), root).wait()
    return None if numbers is None else sum(numbers)


def allreduce_single_sum(x: Any) -> float:
    """Return the sum of the ranks' numbers on every rank.

    Parameters
    ----------
    x : int or float
        Ranks may differ in its type: a rank without rows can pass 0.

    Returns
    -------
    int or float
        The sum, which is exact for integers.

    Examples
    --------
    >>> from dmlstats import opg
    >>> opg.run(lambda A: opg.allreduce_single_sum(sum(map(len, A.parts))), [1, 2, 3])
    [3]
    """
    return sum(current().allgather_object(_check_number(x)).wait())


def _check_number(x: Any) -> float:
    array = to_host(x)
    if array.ndim != 0 or not isinstance(number := array.item(), int | float):
        raise TypeError(
            f"x must be one real number, got {x!r:.80}. For arrays, use comm.allreduce."
        )
    return number


def gather_rows(A: Matrix, start: int, stop: int, root: int | None = None) -> Any:
    """Return rows `start:stop` on `root` and None elsewhere, or on every rank if `root` is None."""
    offsets, parts, shape = A.descriptor.offsets, A.views, (stop - start, A.shape[1])
    check_memory_limit(
        _COPY_COUNT * shape[0] * shape[1] * A.dtype.itemsize,
        f"Gathering {shape[0]:,} × {shape[1]:,} values",
        "Gather one part at a time, or return the Matrix.",
        lambda: int(A.comm.allreduce(np.int64(get_memory_limit()), ReduceOp.MIN).wait()),
    )
    local_rows = {
        first_row - start: to_host(
            parts[local_index][first_row - offsets[index] : stop - offsets[index]]
        )
        for local_index, index in enumerate(A.indices)
        if (first_row := max(offsets[index], start)) < min(offsets[index + 1], stop)
    }
    message = (start, stop), local_rows
    work = A.comm.allgather_object(message) if root is None else A.comm.gather_object(message, root)
    if (messages := work.wait()) is None:
        return None
    if len(row_ranges := {row_range for row_range, _ in messages}) > 1:
        raise ValueError(
            f"every rank must gather the same rows, but they requested {sorted(row_ranges)}."
        )
    rows = np.empty(shape, A.dtype, A.descriptor.layout.value)
    for _, received in messages:
        for first_row, part_rows in received.items():
            rows[first_row : first_row + len(part_rows)] = part_rows
    return rows


def _get_part_row_range(A: Matrix, index: int) -> tuple[int, int]:
    check_matrix(A)
    if not 0 <= operator.index(index) < A.descriptor.total_blocks:
        raise IndexError(f"index must be from 0 to {A.descriptor.total_blocks - 1}; got {index}.")
    return A.descriptor.offsets[index], A.descriptor.offsets[index + 1]
