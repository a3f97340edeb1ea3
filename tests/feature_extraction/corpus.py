"""Documents for the tests, and the comparison of sparse results."""

import dask
import numpy as np
import pandas as pd
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

_WORDS = np.array(
    ["the", "Tea", "and", "good", "bad", "ΟΔΟΣ", "café", "İzmir", "東京", "a", "x_1"]
    + [f"w{number}" for number in range(60)]
)


def make_documents(count, seed=0):
    """Return documents of up to 11 words, of which a few are common and most are rare."""
    rng = np.random.default_rng(seed)
    draws = (rng.random(rng.integers(12)) ** 2 for _ in range(count))
    return [", ".join(_WORDS[(len(_WORDS) * draw).astype(int)]) for draw in draws]


DOCUMENTS = make_documents(60)
UNSEEN = [*make_documents(9, seed=1), "", "never seen"]
TABLE = pd.DataFrame(
    {
        "review": DOCUMENTS,
        "length": [float(len(document)) for document in DOCUMENTS],
        "label": [int("good" in document or "Tea" in document) for document in DOCUMENTS],
    }
)


def assert_same_matrix(actual, expected):
    """Compare the type, the dtype, the stored positions and the values."""
    (actual,), expected = dask.compute(actual), expected.sorted_indices()
    assert sparse.issparse(actual)
    assert (actual.format, actual.shape, actual.dtype) == ("csr", expected.shape, expected.dtype)
    assert_array_equal(actual.indptr, expected.indptr)
    assert_array_equal(actual.indices, expected.indices)
    assert_allclose(actual.data, expected.data, rtol=1e-6 if actual.dtype == np.float32 else 1e-13)
