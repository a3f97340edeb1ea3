"""A rank's access to the caller's GPU arrays, which cannot be made read-only."""

import dask.array as da
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from dmlstats import opg
from dmlstats.opg._rank_partitions import LocalTable
from tests.devices.emulator import runtime
from tests.gpus import to_host
from tests.input_formats import compute_to_host, to_gpu

X = np.arange(24_000.0).reshape(-1, 3)
PART_COUNT = 8


def persist_on_gpu(values):
    lazy = da.from_array(values, (len(values) // PART_COUNT, -1))
    return lazy.map_blocks(to_gpu, meta=to_gpu(values[:0, :0])).persist()


def overwrite_parts(A):
    for part in A.parts:
        part += 1
    for part in A.parts[1:]:
        part[...] = 0
    opg.reset(opg.Matrix(list(A.parts), A.descriptor, A.dtype))
    return opg.all_gather(A)


@pytest.mark.usefixtures("cuda")
@pytest.mark.parametrize(
    "expected", [X, np.asfortranarray(X, np.float32), X[:, 0]], ids=list("CF1")
)
def test_a_write_to_a_cuda_part_does_not_change_the_callers_array(expected):
    array = to_gpu(expected)
    (gathered,) = opg.run(overwrite_parts, array)
    assert_array_equal(to_host(array), expected)
    assert_array_equal(gathered.reshape(expected.shape), expected)


@pytest.mark.parametrize("fixture", ["cuda", "on_gpu_cluster"])
def test_a_write_to_a_cuda_part_does_not_change_a_persisted_array(request, fixture):
    request.getfixturevalue(fixture)
    array = persist_on_gpu(X)
    for gathered in opg.run(overwrite_parts, array):
        assert_array_equal(gathered, X)
    assert_array_equal(compute_to_host(array), X)


@pytest.mark.usefixtures("cuda")
@pytest.mark.parametrize("order", ["C", "F"])
def test_cuda_parts_are_copies_in_the_layout_of_the_views(order):
    array = to_gpu(np.asarray(X, order=order))

    def check_parts(A):
        (view,), (part,) = A.views, A.parts
        assert view.data.ptr == array.data.ptr != part.data.ptr
        assert part.strides == array.strides
        assert_array_equal(to_host(part), X)
        result = opg.mean_add(A, np.ones(3))
        assert result.parts[0] is result.views[0]

    opg.run(check_parts, array)


@pytest.mark.usefixtures("emulated")
def test_iteration_holds_copies_of_at_most_two_parts():
    array = persist_on_gpu(X)
    runtime.memory.peak = used_before = runtime.memory.used
    assert opg.run(lambda A: sum(len(part) for part in A.parts), array) == [len(X)]
    assert 0 < runtime.memory.peak - used_before <= 2 * X.nbytes // PART_COUNT


@pytest.mark.usefixtures("cuda")
def test_opg_functions_do_not_copy_cuda_parts(monkeypatch):
    def read_with_each_function(A, b, Y):
        opg.cov(A), opg.mv_atb(A, b), opg.svd_eig(A), opg.all_gather(A), opg.gemm(A, Y)
        opg.multiply(A, b, axis=0, out=opg.allocate(A.descriptor, A.dtype))
        return A

    def check_no_copy(table, panels):
        assert not table.copy_gpu_parts
        return concatenate_columns(table, panels)

    concatenate_columns = LocalTable._concatenate_columns
    monkeypatch.setattr(LocalTable, "_concatenate_columns", check_no_copy)
    result = opg.run(read_with_each_function, *map(to_gpu, (X[:50], X[:50, 0], np.eye(3))))
    assert_array_equal(compute_to_host(result), X[:50])
