"""Distributed matrices: their partitioning, a rank's view of one, and checks of arguments."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from enum import Enum
from functools import cached_property
from itertools import accumulate
from typing import Any, NamedTuple, NoReturn

import numpy as np

from dmlstats.collectives import Communicator, current
from dmlstats.devices import device_of
from dmlstats.devices.columns import Array
from dmlstats.opg._rank_partitions import LocalTable

_MAX_REPR_PARTS = 8


class Layout(Enum):
    """The order of a part's elements in memory. The values are NumPy's names for it."""

    ROW_MAJOR = "C"
    COLUMN_MAJOR = "F"


class RankSize(NamedTuple):
    """One part: the rank that owns it, and its number of rows."""

    rank: int
    size: int


@dataclass(frozen=True, repr=False)
class PartDescriptor:
    """The shape of a distributed matrix, and the owner and size of each of its row ranges.

    Equality ignores `rank`, so that the copies on all ranks are equal.

    Parameters
    ----------
    n_rows, n_cols : int
        The shape of the whole matrix.
    parts : sequence of RankSize
        In row order. The sizes add up to `n_rows`, and may be zero.
    rank : int
        The rank that holds this copy.
    layout : Layout, default=Layout.ROW_MAJOR

    Examples
    --------
    >>> descriptor = PartDescriptor(5, 2, [RankSize(0, 3), RankSize(1, 2)], rank=0)
    >>> descriptor
    PartDescriptor(5 × 2, ROW_MAJOR, rank=0, parts=[3 rows on rank 0, 2 rows on rank 1])
    >>> descriptor.total_elements_owned_by(1)
    4
    """

    n_rows: int
    n_cols: int
    parts: Sequence[RankSize]
    rank: int = field(compare=False)
    layout: Layout = Layout.ROW_MAJOR

    def __post_init__(self) -> None:

        pairs = [(operator.index(rank), operator.index(size)) for rank, size in self.parts]
        # Thousands of parts share a few owners and sizes.
        distinct = {pair: RankSize(*pair) for pair in set(pairs)}
        object.__setattr__(self, "parts", tuple([distinct[pair] for pair in pairs]))
        if not isinstance(self.layout, Layout):
            raise TypeError(f"layout must be a Layout, such as ROW_MAJOR; got {self.layout!r}.")
        if operator.index(self.n_cols) < 1:
            raise ValueError(f"n_cols must be at least 1, got {self.n_cols}.")
        if min([operator.index(self.rank), *map(min, distinct)]) < 0:
            raise ValueError(f"ranks and sizes must not be negative, got {self}.")
        if (total := sum(size for _, size in pairs)) != operator.index(self.n_rows):
            raise ValueError(f"the sizes of parts sum to {total}, but n_rows is {self.n_rows}.")

    @property
    def total_blocks(self) -> int:
        """The number of parts on all ranks."""
        return len(self.parts)

    @cached_property
    def offsets(self) -> tuple[int, ...]:
        """The first row of each part, and then `n_rows`."""
        return tuple(accumulate((size for _, size in self.parts), initial=0))

    def indices_owned_by(self, rank: int) -> list[int]:
        """Return the indices in `parts` of a rank's parts."""
        return [index for index, part in enumerate(self.parts) if part.rank == rank]

    def blocks_owned_by(self, rank: int) -> list[RankSize]:
        """Return a rank's parts, in row order."""
        return [part for part in self.parts if part.rank == rank]

    def total_blocks_owned_by(self, rank: int) -> int:
        """Return the number of a rank's parts."""
        return len(self.blocks_owned_by(rank))

    def total_elements_owned_by(self, rank: int) -> int:
        """Return the number of elements in a rank's parts."""
        return self.n_cols * sum(size for _, size in self.blocks_owned_by(rank))

    def __repr__(self) -> str:
        descriptions = [
            f"{size} rows on rank {rank}" for rank, size in self.parts[:_MAX_REPR_PARTS]
        ]
        if len(self.parts) > _MAX_REPR_PARTS:
            descriptions.append(f"and {len(self.parts) - _MAX_REPR_PARTS} more")
        return (
            f"PartDescriptor({self.n_rows} × {self.n_cols}, {self.layout.name}, rank={self.rank}, "
            f"parts=[{', '.join(descriptions)}])"
        )


class Matrix:
    """One rank's parts of a matrix whose rows are distributed over the ranks.

    `run` passes its function one for each collection, which is read-only. `allocate` and the
    functions that return a matrix make writable ones. The constructor wraps arrays that a rank has
    made itself, without copying them; such a matrix is writable too.

    Parameters
    ----------
    parts : sequence of arrays
        This rank's parts, in row order.
    descriptor : PartDescriptor
    dtype : float32 or float64
        The dtype of the parts, which a rank without parts could not infer.

    Attributes
    ----------
    parts : sequence of arrays
        A collection's parts are loaded on each access, and converted if they are not
        float arrays already. Take `list(A.parts)` once to use them in a loop of many steps.
        A GPU array cannot be read-only, so a collection's GPU part is copied on each access.
    views : sequence of arrays
        `parts` without the copy on the GPU, for code that only reads. A write to a collection's
        GPU view changes the caller's array.
    descriptor : PartDescriptor
    comm : dmlstats.collectives.Communicator
    dtype : numpy.dtype
    indices : list of int
        The index of each of `parts` in `descriptor.parts`.
    writable : bool

    Examples
    --------
    >>> from dmlstats import opg
    >>> opg.run(lambda A: (A.shape, A.parts[0].sum().item()), [[1, 2], [3, 4]])
    [((2, 2), 10.0)]
    """

    def __init__(self, parts: Sequence[Array], descriptor: PartDescriptor, dtype: Any) -> None:
        self.comm: Communicator = current()
        self.descriptor = descriptor
        self.dtype = np.dtype(dtype)
        self.indices = descriptor.indices_owned_by(self.comm.rank)
        self.writable = not isinstance(parts, LocalTable)
        self._parts: Sequence[Array] | None = tuple(parts) if self.writable else parts
        if self.writable:
            self._check_parts()

    @property
    def parts(self) -> Sequence[Array]:
        views = self.views
        return replace(views, copy_gpu_parts=True) if isinstance(views, LocalTable) else views

    @property
    def views(self) -> Sequence[Array]:
        if self._parts is None:
            raise ValueError("this matrix has been deallocated.")
        return self._parts

    @property
    def shape(self) -> tuple[int, int]:
        """The shape of the whole matrix."""
        return self.descriptor.n_rows, self.descriptor.n_cols

    def __repr__(self) -> str:
        return f"Matrix({self.dtype}, {self.descriptor})"

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "a Matrix cannot be pickled, as it holds one rank's parts only. Return it from the "
            "function alone or inside tuples, lists and dicts, or gather it."
        )

    def _check_parts(self) -> None:
        if self.dtype not in (np.float32, np.float64):
            raise TypeError(f"dtype must be float32 or float64, got {self.dtype}.")
        max_rank = max((rank for rank, _ in self.descriptor.parts), default=0)
        if max_rank >= self.comm.size:
            raise ValueError(
                f"the descriptor assigns a part to rank {max_rank}, but there are "
                f"{self.comm.size} ranks."
            )
        expected_shapes = [
            (self.descriptor.parts[index].size, self.shape[1]) for index in self.indices
        ]
        if (actual_shapes := [part.shape for part in self.parts]) != expected_shapes:
            raise ValueError(
                f"rank {self.comm.rank} needs parts of shapes {expected_shapes}, "
                f"got {actual_shapes}."
            )
        for part in self.parts:
            if part.dtype != self.dtype:
                raise TypeError(f"dtype is {self.dtype}, but a part is {part.dtype}.")


def check_matrix(A: Matrix, name: str = "A") -> None:
    """Raise unless `A` is a `Matrix` that has not been deallocated."""
    if not isinstance(A, Matrix):
        raise TypeError(
            f"{name} must be a Matrix, got {type(A).__name__}. Pass the data to opg.run, and call "
            "this inside its function."
        )
    if A._parts is None:
        raise ValueError(f"{name} has been deallocated.")


def check_writable(A: Matrix, name: str = "A") -> None:
    check_matrix(A, name)
    if not A.writable:
        raise ValueError(
            f"{name} is read-only, as are all collections passed to opg.run. Write to a matrix "
            "from opg.allocate instead."
        )


def check_aligned(A: Matrix, other: Matrix, name: str, n_cols: int | None = None) -> None:
    """Raise unless `other` has the same parts as `A`, and `n_cols` columns unless that is None."""
    check_matrix(A)
    check_matrix(other, name)
    if other.shape != (shape := (A.shape[0], n_cols or other.shape[1])):
        raise ValueError(f"{name} must have shape {shape} to match A, got {other.shape}.")
    if other.descriptor.parts != A.descriptor.parts:
        raise ValueError(
            f"{name} must have the same parts as A, but it has {other.descriptor} and A has "
            f"{A.descriptor}."
        )


def to_host(values: Any) -> np.ndarray:
    return device_of(values).to_host(values)


def copy_to_device_of(part: Array, values: np.ndarray) -> Array:
    """Copy a host array to the device that holds `part`."""
    return device_of(part).to_device(values)


def check_vector(values: Any, name: str, A: Matrix, axis: int) -> np.ndarray:
    """Return a float64 copy of a vector that has one entry for each row or column of `A`."""
    if isinstance(values, Matrix):
        raise TypeError(f"{name} must be a local array, not a Matrix. Use opg.all_gather on it.")
    array = to_host(values)
    if array.dtype.kind not in "biuf":
        raise TypeError(f"{name} must hold real numbers, got {array.dtype}.")
    if array.shape != (A.shape[axis],):
        raise ValueError(
            f"{name} must have one entry for each {('row', 'column')[axis]} of A: expected shape "
            f"({A.shape[axis]},), got {array.shape}."
        )
    return array.astype(np.float64)
