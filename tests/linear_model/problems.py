"""Regression problems, and a count of how often one is read."""

import dask.array as da
import dask.dataframe as dd
import numpy as np

from tests.input_formats import make_frame

READS = []


def make_regression(rng, n=200, p=6, k=None):
    X = rng.normal(2, 1, (n, p)) * np.geomspace(0.1, 10, p)
    return X, X @ rng.normal(size=(p, k) if k else p) + 3 + rng.normal(size=(n, k) if k else n)


def _read_partition(index):
    READS.append(index)
    return np.column_stack(make_regression(np.random.default_rng(index), 30, 6))


def make_counting_input(container="array"):
    """Return a lazy X and y of four partitions, and a function that counts their reads."""
    READS.clear()
    if container == "frame":
        frame = dd.from_map(
            lambda i: make_frame(_read_partition(i)), range(4), meta=make_frame(np.empty((0, 7)))
        )
        return frame[list(frame.columns[:6])], frame["c6"], lambda: len(READS) / 4
    array = da.map_blocks(
        lambda block_id: _read_partition(block_id[0]),
        chunks=((30,) * 4, (7,)),
        meta=np.empty((0, 0)),
    )
    return array[:, :6], array[:, 6], lambda: len(READS) / 4
