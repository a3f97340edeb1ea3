"""What `opg.run` accepts, returns and guarantees, with and without a cluster."""

import os
import runpy
import tracemalloc
from collections import namedtuple
from pathlib import Path
from unittest import mock

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from distributed import futures_of, get_worker, wait
from numpy.testing import assert_allclose, assert_array_equal

from dmlstats import opg
from dmlstats._engine.executors.rank_assignment import PartsUnavailableError
from dmlstats.collectives import RankLostError, current
from tests.dask_clusters import (
    get_scheduler_keys,
    get_worker_keys,
    restore_workers,
    start_local_client,
    wait_until,
)

X = np.arange(60.0).reshape(20, 3) ** 1.5
FRAME = pd.DataFrame(X, columns=list("abc"))
Pair = namedtuple("Pair", "matrix rank")


@pytest.fixture(params=["no cluster", "cluster"])
def rank_count(request):
    """Run with and without a cluster, and return the number of ranks."""
    if request.param == "no cluster":
        return 1
    request.getfixturevalue("on_cluster")
    return 2


def describe_matrices(*matrices):
    return [(A.descriptor, opg.all_gather(A)) for A in matrices]


def split_frame(npartitions):
    return dd.from_pandas(FRAME, npartitions=npartitions)


def drop_chunk_sizes(array):
    return array[array[:, 0] >= 0]


def test_every_input_format_gives_the_same_matrices(input_format, rng):
    features, target = rng.normal(size=(200, 4)), rng.normal(size=200)
    collections = input_format(features, target)
    for (first, A), (second, b) in opg.run(describe_matrices, *collections):
        assert first.parts == second.parts
        assert_array_equal(A, features)
        assert_array_equal(b[:, 0], target)


def test_inputs_become_float_parts_in_the_layout_of_the_descriptor(rank_count):
    integers = X.astype(np.int32)
    cases = [
        (X, X),
        (np.asfortranarray(X, np.float32), X.astype(np.float32)),
        (X[:, 0].tolist(), X[:, :1]),
        (FRAME, X),
        (split_frame(3).persist()[["c", "a"]], X[:, [2, 0]]),
        (split_frame(3).persist()["b"], X[:, 1:2]),
        (dd.from_pandas(pd.DataFrame(integers).astype("Int32"), 2), integers.astype(float)),
        (da.from_array(integers, chunks=((7, 0, 1, 12), (2, 1))).persist(), integers.astype(float)),
        (da.from_array(X[:, 0], chunks=6), X[:, :1]),
        (drop_chunk_sizes(da.from_array(X, chunks=(6, 3))), X),
        (da.from_array(X[:0]), X[:0]),
    ]

    def check_parts(A):
        for part in A.parts:
            assert part.dtype == A.dtype
            assert not part.flags.writeable
            assert part.flags[A.descriptor.layout.value]
        return opg.all_gather(A)

    for collection, expected in cases:
        results = opg.run(check_parts, collection)
        assert len(results) == rank_count
        assert_array_equal(results[-1], expected, strict=True)


def test_the_first_part_with_a_layout_decides_it(rank_count):
    blocks = [X[:1], np.asfortranarray(X[1:10]), X[10:]]
    array = da.concatenate([da.from_delayed(dask.delayed(b), b.shape, float) for b in blocks])

    def get_layouts(A):
        return A.descriptor.layout, all(part.flags.f_contiguous for part in A.parts)

    assert opg.run(get_layouts, array) == [(opg.Layout.COLUMN_MAJOR, True)] * rank_count


def test_equal_row_counts_share_parts_and_others_are_not_repartitioned(rank_count, tmp_path):
    uneven = drop_chunk_sizes(da.from_array(X, chunks=((1, 2, 17), 3))).persist()
    short = da.from_array(X[:5], chunks=((1, 1, 3), 3))
    calls = tmp_path / "calls"

    def record_call(*matrices):
        with calls.open("a") as file:
            file.write("x")
        return describe_matrices(*matrices)

    collections = [
        split_frame(3).persist(),
        uneven,
        split_frame(2),
        X,
        da.from_array(X, chunks=4),
        short,
    ]
    *aligned, (short_descriptor, values) = opg.run(record_call, *collections)[0]
    assert len({descriptor.parts for descriptor, _ in aligned}) == 1
    for _, gathered in aligned:
        assert_array_equal(gathered, X)
    assert [part.size for part in short_descriptor.parts] == [1, 1, 3]
    assert_array_equal(values, X[:5])
    assert calls.read_text() == "x" * rank_count


def test_parts_stay_with_the_workers_that_hold_them(on_cluster):
    array = da.from_array(X, chunks=(3, 3)).persist()
    wait(array)
    holders = on_cluster.who_has(array)

    def get_placement(_, A):
        return current().rank, get_worker().address, A.indices

    results = opg.run(get_placement, da.from_array(X, chunks=9), array)
    assert [rank for rank, *_ in results] == [0, 1]
    assert sorted(index for *_, indices in results for index in indices) == list(range(7))
    for _, address, indices in results:
        assert all(address in holders[array.name, index, 0] for index in indices)


def test_a_pass_holds_few_converted_parts_at_a_time():
    array = da.ones((40_000, 50), dtype=np.int8, chunks=(1000, 50)).persist()

    def measure_peak_memory(A):
        opg.mean(A)  # The kernel is compiled here.
        tracemalloc.start()
        try:
            opg.mean(A)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    with mock.patch("dmlstats.opg._passes.get_thread_budget", return_value=2):
        assert opg.run(measure_peak_memory, array)[0] < 8 * array.size / 4


def test_a_returned_matrix_is_one_dask_array_that_can_be_used_again(rank_count):
    doubled = opg.run(lambda A: opg.multiply(A, [2, 2, 2]), da.from_array(X, chunks=(6, 2)))
    assert doubled.chunks == ((6, 6, 6, 2), (3,))
    assert_array_equal((doubled + 1).compute(), 2 * X + 1)
    assert_array_equal(opg.run(lambda A: A, doubled).persist().compute(), 2 * X)
    empty = opg.run(lambda: opg.allocate(opg.PartDescriptor(0, 3, [], 0), float))
    assert empty.compute().shape == (0, 3)


def test_a_matrix_inside_containers_is_the_same_array_for_every_rank(rank_count):
    results = opg.run(lambda A: {"pairs": [Pair(A, A.comm.rank)]}, X)
    pairs = [result["pairs"][0] for result in results]
    assert [pair.rank for pair in pairs] == list(range(rank_count))
    assert pairs[0].matrix is pairs[-1].matrix
    assert_array_equal(pairs[0].matrix.compute(), X)


def test_returned_parts_are_released_with_their_array(on_cluster):
    array = opg.run(lambda A: A, X)
    keys = {future.key for future in futures_of(array)}
    assert len(keys) == 2
    assert keys <= get_worker_keys(on_cluster)
    del array
    wait_until(lambda: not keys & (get_worker_keys(on_cluster) | get_scheduler_keys(on_cluster)))


@pytest.mark.usefixtures("on_cluster")
def test_part_of_a_matrix_is_never_returned():
    with pytest.raises(ValueError, match="every rank must return the same matrices"):
        opg.run(lambda A: A if A.comm.rank == 0 else None, X)
    with pytest.raises(TypeError, match="a Matrix cannot be pickled"):
        opg.run(lambda A: {A}, X)


def test_collections_are_never_written_to(rank_count):
    array = da.from_array(X.copy(), chunks=(4, 3)).persist()

    def try_writes(*matrices):
        for A in matrices:
            for write in (opg.reset, opg.randomize, opg.deallocate):
                with pytest.raises(ValueError, match="A is read-only"):
                    write(A)
            with pytest.raises(ValueError, match="out is read-only"):
                opg.mean_center(A, opg.mean(A), out=A)
            for part in A.parts:
                with pytest.raises(ValueError, match="read-only"):
                    part += 1

    in_memory = X.copy()
    opg.run(try_writes, array, in_memory)
    assert_array_equal(array.compute(), X)
    assert_array_equal(in_memory, X)
    assert in_memory.flags.writeable


def test_errors_reach_the_caller_and_the_next_run_works(rank_count):
    with pytest.raises(RuntimeError, match="cannot be called inside a rank"):
        opg.run(lambda: opg.run(opg.mean, X))
    with pytest.raises(ValueError, match=r"column 'b' .*holds text, such as 'x'"):
        opg.run(opg.mean, split_frame(2).assign(b="x"))
    with pytest.raises(ValueError, match="has 9 rows, but its collection states 10"):
        opg.run(opg.mean, da.from_array(X, chunks=(10, 3)).map_blocks(lambda block: block[1:]))
    with pytest.raises(TypeError, match="function must be callable"):
        opg.run(X, opg.mean)
    assert_allclose(opg.run(opg.mean, X), [X.mean(axis=0)] * rank_count)


def test_a_gather_larger_than_memory_is_rejected_before_any_work():
    huge = np.broadcast_to(0.0, (10**12, 2))
    with pytest.raises(ValueError, match="Gathering 1,000,000,000,000 × 2 values needs"):
        opg.run(opg.gather, huge)


def test_a_lost_worker_never_makes_a_function_run_twice(tmp_path, monkeypatch):
    calls = tmp_path / "calls"

    def die(A):
        with calls.open("a") as file:
            file.write(str(A.comm.rank))
        A.comm.barrier().wait()
        if A.comm.rank == 1:
            os._exit(1)
        A.comm.barrier().wait()

    monkeypatch.setattr(
        "dmlstats._engine.executors.rank_assignment._WORKER_WAIT_TIMEOUT_SECONDS", 0.3
    )
    with start_local_client(2) as client, client.as_current():
        stored = opg.run(
            lambda A: opg.allocate(opg.PartDescriptor(2, 1, [(0, 1), (1, 1)], 0), "f8"), X
        )
        with pytest.raises(RankLostError):
            opg.run(die, X)
        restore_workers(client, 2)
        assert sorted(calls.read_text()) == ["0", "1"]
        with pytest.raises(PartsUnavailableError, match="no lineage"):
            opg.run(opg.mean, stored)
        assert_allclose(opg.run(opg.mean, X)[1], X.mean(axis=0))


def test_the_example_network_learns_the_same_weights_on_one_rank_and_on_two(request):
    example = runpy.run_path(Path(__file__).parents[2] / "docs/examples/train_on_ranks.py")
    expected_weights, _ = example["train_and_test"]()
    request.getfixturevalue("on_cluster")
    weights, accuracy = example["train_and_test"]()
    assert accuracy > 0.95
    for name, expected in expected_weights.items():
        assert_allclose(weights[name], expected, rtol=0, atol=1e-9)
