"""Small tables, which the `low_width_threshold` fixture treats as wide beyond 40 columns."""

import numpy as np
from scipy import sparse


def make_dense_table(n, p, dtype=np.float64, seed=0):
    """Return columns of unequal scales and means with a few common factors, and a target."""
    rng = np.random.default_rng(seed)
    factors = rng.standard_normal((n, 6)) * np.geomspace(1.5, 0.4, 6) @ rng.standard_normal((6, p))
    X = (rng.standard_normal((n, p)) + factors + rng.uniform(1, 3, p)) * rng.uniform(0.5, 4, p)
    y = X[:, :: p // 8] @ rng.standard_normal(len(range(0, p, p // 8))) + rng.standard_normal(n)
    return X.astype(dtype), y.astype(dtype)


def make_sparse_table(n, p, dtype=np.float64, seed=0):
    """Return counts of a few common words and many rare ones, and a target."""
    rng = np.random.default_rng(seed)
    words = (p * rng.random(8 * n) ** 3).astype(int)
    X = sparse.csr_array((rng.random(8 * n) + 0.5, (np.arange(8 * n) // 8, words)), (n, p))
    X = sparse.csr_array((X.data, X.indices.astype("i4"), X.indptr.astype("i4")), (n, p))
    return X.astype(dtype), (X @ rng.standard_normal(p) + rng.standard_normal(n)).astype(dtype)


def to_dense(X):
    return np.asarray(X.toarray() if sparse.issparse(X) else X, np.float64)


TABLES = {
    "flat": lambda dtype: make_dense_table(90, 300, dtype),
    "tall": lambda dtype: make_dense_table(400, 80, dtype),
    "flat, sparse": lambda dtype: make_sparse_table(150, 400, dtype),
    "tall, sparse": lambda dtype: make_sparse_table(900, 200, dtype),
}
