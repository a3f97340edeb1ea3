"""Tables with sparse panels, each with its dense equivalent."""

import numpy as np
import scipy.sparse as sp

from dmlstats.devices.columns import Columns
from dmlstats.devices.csr_view import SparsePanel
from tests.input_formats import make_dask_array, make_ragged_lengths


def make_mostly_zeros(n_rows, n_columns, density=0.15, seed=0):
    rng = np.random.default_rng(seed)
    shape = n_rows, n_columns
    return np.where(rng.random(shape) < density, rng.normal(1, 2, shape), 0.0)


def make_edge_case_columns(n_rows, n_columns=9, seed=0):
    """Return mostly zeros, with a timestamp, a constant, an empty and a nearly full column."""
    X = make_mostly_zeros(n_rows, n_columns, seed=seed)
    rng = np.random.default_rng(seed + 1)
    X[:, 1] = 1.7e9 + rng.normal(size=n_rows)
    X[:, 3], X[:, 4] = 0.1, 0
    X[:, 6] = np.where(rng.random(n_rows) < 0.9, 50 + rng.normal(size=n_rows), 0)
    return X


def split_into_panels(X, panel_codes):
    """Split X into panels, one for each letter: d is dense, s sparse, and f sparse in float32."""
    panels = []
    for code, values in zip(panel_codes, np.array_split(X, len(panel_codes), axis=1), strict=True):
        values = values.astype(np.float32) if code == "f" else values
        # A view that does not begin at the first stored value.
        padded = sp.csr_array(np.vstack([np.ones((2, values.shape[1]), values.dtype), values]))
        panels.append(values if code == "d" else SparsePanel.from_scipy(padded)[2:])
    return Columns(tuple(panels))


def make_lazy_csr(X, rows=None):
    """Return a Dask array of CSR blocks, by default with empty and one-row ones among them."""
    dense = make_dask_array(rows or make_ragged_lengths(len(X)), X)
    return dense.map_blocks(sp.csr_array, meta=sp.csr_array((0, 0), dtype=X.dtype))
