"""The parts of the CuPy emulator that have logic of their own."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

SOURCE = """
constexpr int THREADS = 64;
__global__ void vote(const long long* values, long long* ballots, int leaver) {
    const int thread = blockIdx.x * THREADS + threadIdx.x;
    if (threadIdx.x != leaver) ballots[thread] = __ballot_sync(~0u, values[thread]);
}
"""


def test_warps_vote_and_a_missing_lane_is_an_error(emulated, rng):
    import cupy

    kernel = cupy.RawModule(code=SOURCE, options=(), name_expressions=["vote"]).get_function("vote")
    votes = rng.integers(0, 2, 128)
    values, ballots = cupy.asarray(votes), cupy.zeros(128, np.int64)
    kernel((2,), (64,), (values, ballots, np.int32(-1)))
    assert_array_equal(ballots.get(), (votes.reshape(4, 32) @ 2 ** np.arange(32)).repeat(32))
    kernel((2,), (64,), (values, ballots, np.int32(5)))
    with pytest.raises(RuntimeError, match="did not meet"):
        ballots.get()


@pytest.mark.parametrize(
    "call",
    [
        lambda x: np.add(x, 1, out=x, where=x > 0),
        lambda x: x.max(initial=0),
        lambda x: np.fmin.reduce(x),
        lambda x: x + [1, 2],  # noqa: RUF005
        lambda x: x.astype(float, subok=False),
    ],
)
def test_input_that_only_numpy_supports_is_rejected(emulated, call):
    call(np.ones(2))
    with pytest.raises((TypeError, NotImplementedError)):
        call(emulated.to_device(np.ones(2)))


def test_a_list_cannot_be_assigned(emulated):
    with pytest.raises(ValueError, match="cannot be used for fill"):
        emulated.allocate(2, float)[...] = [1, 2]


def test_results_are_in_c_order_unless_the_function_takes_an_order(emulated):
    array = emulated.to_device(np.ones((3, 2), order="F"))
    assert (array + 1).flags.c_contiguous
    assert np.concatenate([array, array]).flags.c_contiguous
    assert array.astype(np.float32).flags.f_contiguous


def test_only_an_empty_allocation_has_a_null_pointer(emulated):
    assert emulated.allocate((0, 3), float).data.ptr == 0
    assert emulated.allocate((2, 3), float)[:0].data.ptr != 0


@pytest.mark.parametrize("dtype", ["U3", "M8[s]", ">f8", np.longdouble])
def test_types_that_kernels_cannot_read_are_rejected(emulated, dtype):
    with pytest.raises(ValueError, match="Unsupported dtype"):
        emulated.allocate(2, dtype)


@pytest.mark.parametrize("ordered", [False, True])
def test_a_stream_reuses_its_memory_without_regard_to_other_streams(emulated, ordered):
    import cupy

    owner, out = cupy.cuda.Stream(non_blocking=True), cupy.empty(3)
    with owner:
        source = cupy.ones(3)
    out[...] = source
    del source
    if ordered:
        emulated.order_streams(emulated.current_stream(), owner)
    with owner:
        cupy.zeros(3).get()
    assert (out.get() == 1).all() == ordered
