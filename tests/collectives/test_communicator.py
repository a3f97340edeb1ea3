"""Every collective against NumPy, on worker processes, on in-process workers and through NCCL."""

import time

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from dmlstats.collectives import CollectiveMismatchError, ReduceOp, current
from dmlstats.collectives.gang import Gang
from tests.collectives.on_gpu import GpuCommunicator
from tests.dask_clusters import start_local_client
from tests.gpus import share_gpu

DTYPES = ["uint8", "int8", "int16", "int32", "int64", "float32", "float64"]
UFUNCS = {
    ReduceOp.SUM: np.add,
    ReduceOp.PRODUCT: np.multiply,
    ReduceOp.MIN: np.minimum,
    ReduceOp.MAX: np.maximum,
}
parametrize_lengths = pytest.mark.parametrize("length", [7, 100_003], ids=["small", "large"])


@pytest.fixture(scope="module")
def processes():
    with start_local_client(8) as client:
        yield client


@pytest.fixture(scope="module")
def in_process():
    with start_local_client(3, processes=False) as client:
        yield client


def launch(client, size, function):
    with Gang(client) as gang:
        return gang.run(lambda: function(current()), dict.fromkeys(gang.workers[:size], ()))


@pytest.fixture(scope="module")
def nccl(processes, tmp_path_factory):
    share_gpu(processes, tmp_path_factory)
    return processes


def make_rank_params(**sizes):
    return [pytest.param((kind, n), id=f"{kind}-{n}") for kind in sizes for n in sizes[kind]]


@pytest.fixture(params=make_rank_params(processes=[1, 2, 3, 5, 8], in_process=[3], nccl=[2, 3]))
def run_on_ranks(request):
    """Return a function that calls its argument with each rank's communicator."""
    kind, size = request.param
    client, wrap = (
        request.getfixturevalue(kind),
        GpuCommunicator if kind == "nccl" else lambda comm: comm,
    )
    return lambda function: launch(client, size, lambda comm: function(wrap(comm)))


def draw_array(rank, shape, dtype="float64"):
    return np.random.default_rng(rank).uniform(0.5, 90, shape).astype(dtype)


def test_ranks_are_numbered_in_order(run_on_ranks):
    actual = run_on_ranks(lambda comm: (comm.rank, comm.local_rank, comm.size))
    assert actual == [(rank, rank, len(actual)) for rank in range(len(actual))]


def test_allreduce_matches_numpy_for_every_dtype_and_operation(run_on_ranks):
    def reduce_all(comm):
        handles = {
            (dtype, op): comm.allreduce(draw_array(comm.rank, (3, 2), dtype), op)
            for dtype in DTYPES
            for op in ReduceOp
        }
        return {case: work.wait() for case, work in reversed(handles.items())}

    results = run_on_ranks(reduce_all)
    for (dtype, op), first in results[0].items():
        inputs = [draw_array(rank, (3, 2), dtype) for rank in range(len(results))]
        expected = UFUNCS[op].reduce(inputs, dtype=dtype)
        assert_allclose(first, expected, rtol=1e-6 if "float" in dtype else 0, strict=True)
        assert {result[dtype, op].tobytes() for result in results} == {first.tobytes()}


def test_nan_propagates_and_empty_arrays_are_valid(run_on_ranks):
    def reduce_all(comm):
        x = np.array([np.nan if comm.rank == 0 else 1, 1], "float32")
        empties = [call(x[:0]).wait() for call in (comm.allreduce, comm.broadcast, comm.allgather)]
        return [np.isnan(comm.allreduce(x, op).wait()).tolist() for op in ReduceOp], empties

    results = run_on_ranks(reduce_all)
    for is_nan, empties in results:
        assert is_nan == [[True, False]] * 4
        assert [empty.shape for empty in empties] == [(0,), (0,), (len(results), 0)]


@parametrize_lengths
def test_reductions_are_bitwise_equal_on_all_ranks_in_any_arrival_order(run_on_ranks, length):
    def reduce_twice(comm):
        x = draw_array(comm.rank, length)
        time.sleep(0.002 * comm.rank)
        first = comm.allreduce(x).wait()
        time.sleep(0.002 * (comm.size - comm.rank))
        return first, comm.allreduce(x).wait(), comm.reduce(x, root=comm.size - 1).wait()

    firsts, seconds, root_results = zip(*run_on_ranks(reduce_twice), strict=True)
    assert_allclose(
        firsts[0], sum(draw_array(rank, length) for rank in range(len(firsts))), rtol=1e-14
    )
    assert len({result.tobytes() for result in (*firsts, *seconds, root_results[-1])}) == 1
    assert all(result is None for result in root_results[:-1])


@parametrize_lengths
def test_lists_and_dicts_keep_their_shapes_and_dtypes(run_on_ranks, length):
    def make_model(rank):
        return {
            "weight": draw_array(rank, (length, 2), "float32"),
            "steps": draw_array(rank, (), "int16"),
            "bias": draw_array(rank, 3, "float32"),
        }

    def exchange(comm):
        local_value, root = make_model(comm.rank), comm.size // 2
        return (
            comm.allreduce_gradients(local_value, ReduceOp.MAX).wait(),
            comm.allreduce_gradients(list(local_value.values()), ReduceOp.MAX).wait(),
            comm.broadcast(local_value, root).wait(),
            comm.broadcast(list(local_value.values()) if comm.rank == root else None, root).wait(),
        )

    results = run_on_ranks(exchange)
    models = [make_model(rank) for rank in range(len(results))]
    for maxima, listed_maxima, copy, listed_copy in results:
        for index, (name, root_array) in enumerate(models[len(models) // 2].items()):
            expected = np.max([model[name] for model in models], axis=0)
            assert_array_equal(maxima[name], expected, strict=True)
            assert_array_equal(listed_maxima[index], expected, strict=True)
            assert_array_equal(copy[name], root_array, strict=True)
            assert_array_equal(listed_copy[index], root_array, strict=True)


@parametrize_lengths
def test_allgather_stacks_in_rank_order(run_on_ranks, length):
    results = run_on_ranks(
        lambda comm: comm.allgather(draw_array(comm.rank, (length, 1), "int32")).wait()
    )
    expected = np.stack([draw_array(rank, (length, 1), "int32") for rank in range(len(results))])
    for result in results:
        assert_array_equal(result, expected, strict=True)


def test_objects_may_differ_in_size(run_on_ranks):
    def make_payload(rank):
        return {"name": "x" * rank, "rows": draw_array(rank, (rank % 2 * 50_000 + rank, 1))}

    def exchange(comm):
        local_value, root = make_payload(comm.rank), min(1, comm.size - 1)
        all_payloads = [make_payload(rank) for rank in range(comm.size)]
        np.testing.assert_equal(comm.allgather_object(local_value).wait(), all_payloads)
        np.testing.assert_equal(comm.broadcast_object(local_value, root).wait(), make_payload(root))
        assert comm.broadcast_object(lambda: local_value["name"], 0).wait()() == ""
        return comm.gather_object(local_value, comm.size - 1).wait()

    *non_root_results, gathered = run_on_ranks(exchange)
    np.testing.assert_equal(
        gathered, [make_payload(rank) for rank in range(len(non_root_results) + 1)]
    )
    assert non_root_results == [None] * len(non_root_results)


@parametrize_lengths
def test_inputs_and_results_are_private_to_each_rank(run_on_ranks, length):
    def overwrite_arrays(comm):
        outcomes = []
        for call in (comm.allreduce, comm.broadcast, comm.allgather, comm.broadcast_object):
            x = np.ones(length)
            work = call(x)
            x[:] = -1
            result = work.wait()
            result += comm.rank
            comm.barrier().wait()
            outcomes.append(
                ({x.min(), x.max()}, {result.min() - comm.rank, result.max() - comm.rank})
            )
        return outcomes

    results = run_on_ranks(overwrite_arrays)
    assert results == [[({-1}, {len(results)})] + [({-1}, {1})] * 3] * len(results)


def test_work_is_not_done_until_every_rank_has_called(processes, tmp_path):
    def poll(comm):
        while comm.rank == 2 and not (tmp_path / "polled").exists():
            time.sleep(0.01)
        work = comm.barrier()
        if comm.rank == 0:
            time.sleep(0.1)
            assert not work.done()
            (tmp_path / "polled").touch()
        while not work.done():
            time.sleep(0.01)
        return work.wait()

    assert launch(processes, 3, poll) == [None] * 3


@pytest.mark.parametrize(
    "run_on_ranks", make_rank_params(processes=[2, 5], nccl=[2]), indirect=True
)
@pytest.mark.parametrize(
    ("mismatched_call", "description"),
    [
        (lambda comm: comm.barrier().wait(), "called barrier()"),
        (lambda comm: comm.allreduce(np.ones(4)).wait(), "allreduce(float64[4], op=SUM)"),
        (lambda comm: comm.allreduce(np.ones(99_999)).wait(), "allreduce(float64[99999], op=SUM)"),
        (lambda comm: comm.allreduce(np.ones(3, "int8")).wait(), "allreduce(int8[3], op=SUM)"),
        (lambda comm: comm.allreduce(np.ones(3), ReduceOp.MIN).wait(), "op=MIN"),
        (lambda comm: comm.broadcast({"w": np.ones(3)}), "broadcast({'w': float64[3]}, root=0)"),
        (lambda comm: None, "returned from its function"),
    ],
    ids=["collective", "shape", "algorithm", "type", "operation", "never awaited", "return"],
)
def test_a_mismatch_names_both_calls(run_on_ranks, mismatched_call, description):
    def call_mismatched(comm):
        return mismatched_call(comm) if comm.rank == 1 else comm.allreduce(np.ones(3)).wait()

    with pytest.raises(CollectiveMismatchError) as caught:
        run_on_ranks(call_mismatched)
    message = str(caught.value).replace(" on a GPU", "")
    assert description in message
    assert "called allreduce(float64[3], op=SUM)" in message
    assert "rank 1 " in message


def test_broadcast_checks_the_root_and_the_shapes_that_other_ranks_pass(processes):
    with pytest.raises(CollectiveMismatchError, match=r"root=0.*root=1"):
        launch(processes, 2, lambda comm: comm.broadcast([1.0], root=comm.rank).wait())
    shapes = [np.ones(2), None, None, np.ones(3)]
    with pytest.raises(CollectiveMismatchError, match=r"float64\[2\].*float64\[3\]"):
        launch(processes, 4, lambda comm: comm.broadcast(shapes[comm.rank]).wait())
