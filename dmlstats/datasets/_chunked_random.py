"""Lazy random tables whose rows do not depend on how they are partitioned.

A table is divided into fixed pages of rows, each with a separate random stream. A partition draws
the pages that it overlaps, and keeps the rows in its range.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from operator import getitem
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray
from sklearn.utils import check_random_state

from dmlstats._validation import check_integer

if TYPE_CHECKING:
    import dask.array as da

type Chunks = int | str | tuple[int | str | tuple[int, ...], ...]
type Seed = int | np.random.RandomState | None

# Fills the given page of X in place, from the page's stream and its row indices, and returns its y.
type DrawPage = Callable[[np.random.Generator, range, NDArray], NDArray]

# A page fits in the CPU cache, and drawing it takes far longer than seeding its stream.
# Changing this value changes the data that every seed gives.
PAGE_VALUES = 2**16


def create_rng(random_state: Seed) -> np.random.Generator:
    """Return a generator for any `random_state` that scikit-learn takes."""
    try:
        legacy = check_random_state(random_state)
    except ValueError as error:
        raise ValueError(f"random_state={random_state!r} is not a valid seed: {error}") from error
    return np.random.default_rng(legacy.randint(2**32, size=4, dtype=np.uint32))


def create_random_table(
    draw_page: DrawPage,
    rng: np.random.Generator,
    shape: tuple[int, int],
    dtype: np.dtype,
    empty_y: NDArray,
    chunks: Chunks,
) -> tuple[da.Array, da.Array]:
    """Return X and y as blockwise Dask arrays that share one task for each partition.

    `shape` and `dtype` are those of X. `empty_y` is an array of targets with no rows.
    """
    import dask.array as da

    from dmlstats._dask_internals import ArraySliceDep

    if not isinstance(chunks, tuple):  # A single size counts whole rows.
        is_size = isinstance(chunks, str) or chunks == -1
        chunks = chunks if is_size else check_integer(chunks, "chunks"), -1
    layout = da.core.normalize_chunks(chunks, shape, dtype=dtype)
    draw = partial(_draw_rows, draw_page, int(rng.integers(2**63)), shape, dtype, empty_y)
    pairs = da.blockwise(
        draw,
        "i",
        ArraySliceDep(layout[:1]),
        "i",
        new_axes={"i": layout[0]},
        align_arrays=False,
        meta=np.empty(0, object),
    )

    def extract_array(index: int, meta: NDArray) -> da.Array:
        new_axes = dict(zip("j", meta.shape[1:], strict=False))
        axes = ("i", *new_axes)
        return da.blockwise(getitem, axes, pairs, "i", index, None, new_axes=new_axes, meta=meta)

    X = extract_array(0, np.empty((0, shape[1]), dtype)).rechunk(layout)
    return X, extract_array(1, empty_y)


def _draw_rows(
    draw_page: DrawPage,
    seed: int,
    shape: tuple[int, int],
    dtype: np.dtype,
    empty_y: NDArray,
    row_slices: tuple[slice],
) -> tuple[NDArray, NDArray]:
    """Return X and y for one slice of the rows."""
    n_rows, n_columns = shape
    start, stop = row_slices[0].start, row_slices[0].stop
    X = np.empty((stop - start, n_columns), dtype)
    y = np.empty((stop - start, *empty_y.shape[1:]), empty_y.dtype)
    page_rows = max(1, PAGE_VALUES // n_columns)
    buffer = np.empty((page_rows, n_columns), dtype)
    for page_start in range(start - start % page_rows, stop, page_rows):
        rows = range(page_start, min(page_start + page_rows, n_rows))
        rng = np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(page_start,)))
        page = buffer[: len(rows)]
        targets = draw_page(rng, rows, page)
        low, high = max(start, page_start), min(stop, rows.stop)
        source = slice(low - page_start, high - page_start)
        destination = slice(low - start, high - start)
        X[destination], y[destination] = page[source], targets[source]
    return X, y
