import pytest
import scipy.sparse as sp

from tests.sparse.tables import make_lazy_csr

_SPARSE_INPUT_FORMATS = {
    "CSR": sp.csr_array,
    "CSC matrix": sp.csc_matrix,
    "Dask": make_lazy_csr,
    "cluster, lazy": make_lazy_csr,
    "cluster, persisted": lambda X: make_lazy_csr(X).persist(),
}


@pytest.fixture(params=_SPARSE_INPUT_FORMATS)
def sparse_input_format(request):
    """Run a test once for each sparse input format: `sparse_input_format(X)` converts."""
    if request.param.startswith("cluster"):
        request.getfixturevalue("on_cluster")
    return _SPARSE_INPUT_FORMATS[request.param]
