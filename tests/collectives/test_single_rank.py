"""The communicator's checks and packing, which need no cluster."""

import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from dmlstats.collectives import current, inside_rank, run_single_rank, single_rank_communicator


@pytest.fixture
def comm():
    return single_rank_communicator()


def test_a_single_rank_does_not_import_distributed():
    script = (
        "import sys\n"
        "from dmlstats.collectives import current, run_single_rank\n"
        "run_single_rank(lambda: current().allgather_object(1).wait())\n"
        "assert 'distributed' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


def test_current_is_set_only_while_the_function_runs():
    assert run_single_rank(lambda x: (x, inside_rank(), current().size), 7) == (7, True, 1)
    with pytest.raises(ZeroDivisionError):
        run_single_rank(lambda: 1 / 0)
    assert not inside_rank()
    with pytest.raises(RuntimeError, match="outside a rank"):
        current()


@pytest.mark.parametrize(
    "x",
    [
        np.float32(3),
        np.empty((0, 3)),
        np.arange(12.0).reshape(3, 4).T,
        np.arange(12)[::-3],
        np.arange(4, dtype=">f8"),
        np.arange(100_000.0),
    ],
    ids=["scalar", "empty", "column-major", "strided", "big-endian", "large"],
)
def test_any_array_is_returned_as_an_equal_copy(comm, x):
    for work in (comm.allreduce(x), comm.reduce(x), comm.broadcast(x)):
        assert work.done()
        assert_array_equal(work.wait(), x)
        assert work.wait().shape == x.shape
        assert work.wait() is work.wait()
        assert not np.shares_memory(work.wait(), x)


def test_empty_collections_of_arrays_are_valid(comm):
    assert comm.allreduce_gradients([]).wait() == []
    assert comm.broadcast({}).wait() == {}


@pytest.mark.parametrize("x", [[True], [1j], ["a"], np.zeros(1, "uint16"), None])
def test_other_dtypes_are_rejected(comm, x):
    with pytest.raises(TypeError, match="Convert it to one of uint8"):
        comm.allreduce(x)
    with pytest.raises(TypeError, match="array 'bias' has dtype"):
        comm.broadcast({"weight": np.ones(2), "bias": x})


def test_invalid_options_are_rejected(comm):
    with pytest.raises(TypeError, match="op must be a ReduceOp"):
        comm.allreduce([1], "sum")
    for root in (-1, 1):
        with pytest.raises(ValueError, match=f"from 0 to 0; got {root}"):
            comm.reduce([1], root=root)
