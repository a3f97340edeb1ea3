from functools import partial

import dask.array as da
import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_array_equal

from dmlstats._engine.dataset import Dataset
from dmlstats._engine.operations.row_outputs import Output, SparseOutput, compute_output
from dmlstats.devices.csr_view import SparsePanel
from tests.input_formats import compute_to_host, make_dask_array, make_dask_frame, make_frame


def to_scipy(block):
    panels = [
        p.to_scipy() if isinstance(p, SparsePanel) else sp.csr_array(p) for p in block.X.panels
    ]
    return sp.hstack(panels, "csr")


def write_dense(block, out):
    out[...] = to_scipy(block).toarray()


def copy_to_dense(X):
    return compute_to_host(
        compute_output(
            Dataset.from_arguments(X), Output(write_dense, X.shape[1], np.dtype(float)), list
        )
    )


def copy_to_sparse(X, column_count):
    output = SparseOutput(
        lambda b: SparsePanel.from_scipy(to_scipy(b)), column_count, np.dtype(float), sp.csr_array
    )
    return compute_output(Dataset.from_arguments(X), output, list)


def make_lazy_csr(dense, rows=(0, 7, 1, 0, 22), columns=None):
    return make_dask_array(rows, dense, columns).map_blocks(sp.csr_array, meta=sp.csr_array((0, 0)))


def make_int64_csr(dense):
    matrix = sp.csr_array(dense)
    matrix.indices, matrix.indptr = matrix.indices.astype(np.int64), matrix.indptr.astype(np.int64)
    return matrix


@pytest.fixture
def dense(rng):
    return rng.integers(0, 4, (30, 6)) * (rng.random((30, 6)) < 0.3) * 1.0


CONVERTERS = [
    sp.csr_array,
    sp.csr_matrix,
    sp.csc_array,
    sp.coo_matrix,
    sp.lil_array,
    make_int64_csr,
    lambda dense: sp.csr_array(dense.astype(np.int8)),
    make_lazy_csr,
    partial(make_lazy_csr, columns=(2, 4)),
]


@pytest.mark.parametrize("convert", CONVERTERS)
def test_every_sparse_format_gives_its_values(convert, dense):
    assert Dataset.from_arguments(convert(dense)).rows.sparse
    assert_array_equal(copy_to_dense(convert(dense)), dense)
    assert_array_equal(compute_dense(copy_to_sparse(convert(dense), 6)), dense)


def compute_dense(result):
    return (result.compute() if isinstance(result, da.Array) else result).toarray()


def test_a_frame_gives_a_dask_array_of_sparse_blocks(dense):
    result = copy_to_sparse(make_dask_frame((10, 0, 20), make_frame(dense)), 6)
    assert result.numblocks == (3, 1)
    assert_array_equal(compute_dense(result), dense)


def test_many_blocks_are_stacked_in_order(rng):
    matrix = sp.random_array((300_000, 40), density=0.1, format="csr", rng=rng)
    assert len(Dataset.from_arguments(matrix).reader.split_into_blocks([matrix], None)) > 1
    assert (copy_to_sparse(matrix, 40) != matrix).nnz == 0


def test_repeated_and_unsorted_indices_are_summed_without_writing_to_the_input():
    matrix = sp.csr_array(([1.0, 2.0, 4.0, 8.0], [2, 0, 2, 1], [0, 3, 3, 4]), shape=(3, 3))
    assert copy_to_sparse(matrix, 3).indices.tolist() == [0, 2, 1]
    assert copy_to_dense(matrix).tolist() == [[2, 0, 5], [0, 0, 0], [0, 8, 0]]
    assert matrix.indices.tolist() == [2, 0, 2, 1]


@pytest.mark.parametrize(
    ("field", "index", "value"),
    [("indices", 0, -1), ("indices", -1, 6), ("indptr", 3, 10**6), ("indptr", -1, 10**6)],
)
def test_an_invalid_matrix_is_rejected(dense, field, index, value):
    matrix = sp.csr_array(dense)
    getattr(matrix, field)[index] = value
    with pytest.raises(ValueError, match="X is a broken CSR matrix"):
        copy_to_dense(matrix)


def test_a_sparse_target_is_rejected(dense):
    with pytest.raises(TypeError, match="Sparse data was passed for y"):
        Dataset.from_arguments(dense, sp.csr_array(dense))
