"""Partition state on every executor: updates, rebuilds, spilling and release."""

import os
import pickle
from collections import Counter
from functools import partial
from unittest import mock

import dask
import numpy as np
import pytest
from distributed import Client
from numpy.testing import assert_allclose

from dmlstats._engine.core import checkpoints, resources
from dmlstats._engine.core.algorithm import run_in_shared_passes
from dmlstats._engine.core.checkpoints import Checkpoint
from dmlstats._engine.dataset import Dataset
from dmlstats._engine.executors import spmd
from dmlstats._summaries.core.base import ArraySum
from dmlstats._summaries.moments.higher_moments import MinMax
from dmlstats.collectives import current
from dmlstats.devices.arrays import is_on_gpu
from dmlstats.devices.deferred import assume, deliver_result
from tests.dask_clusters import get_running_workers, start_local_client, use_client, wait_until
from tests.input_formats import make_dask_array

LENGTHS = (300, 0, 200, 250, 250)
X = np.random.default_rng(0).normal(size=(sum(LENGTHS), 2))
INCREMENTS = [0.5, -1.0, 0.25, 2.0]
PROCESSED_ROWS = Counter()


@pytest.fixture(autouse=True)
def reset_counts():
    PROCESSED_ROWS.clear()


def copy_column(state):
    column = state.get_block().X.panels[0][:, 0]
    PROCESSED_ROWS["initialize"] += len(column)
    return {"column": column.copy(), "scores": np.zeros_like(column)}


def add_to_scores(increment, state):
    """Update in place. Any skipped, repeated or reordered update changes the result."""
    scores = state.arrays["scores"]
    PROCESSED_ROWS["update"] += len(scores)
    scores += np.abs(state.arrays["column"] - scores) * increment
    return {"scores": scores}


def sum_scores(state):
    return ArraySum(deliver_result(state.arrays["scores"].sum(keepdims=True)))


def accumulate_scores(rows, increments=INCREMENTS, after_pass=lambda index: None):
    state, totals = rows.create_state(copy_column), []
    for index, increment in enumerate(increments):
        state = state.update(partial(add_to_scores, increment))
        totals.append((yield from state.reduce(sum_scores)).values[0])
        after_pass(index)
    return totals


def compute_expected(increments=INCREMENTS):
    scores, totals = np.zeros(len(X)), []
    for increment in increments:
        scores = scores + np.abs(X[:, 0] - scores) * increment
        totals.append(scores.sum())
    return totals


def run_on(table, algorithm):
    return Dataset.from_arguments(table).run(algorithm)


def persist_on_both_workers(client):
    table = make_dask_array(LENGTHS, X).persist()
    workers = get_running_workers(client)
    wait_until(lambda: all(client.who_has(table).values()))
    # Ranks are balanced among the workers that hold a partition.
    client.replicate(table, len(workers))
    return table


@pytest.fixture(params=["in memory", "persisted", "lazy"])
def local_table(request):
    if request.param == "in memory":
        return X
    table = make_dask_array(LENGTHS, X)
    return table.persist() if request.param == "persisted" else table


@pytest.fixture
def spill_directory(monkeypatch, tmp_path):
    """Make all state in this process spill, and return the directory of its files."""
    monkeypatch.setattr(resources, "_MIN_BUDGET_BYTES", 0)
    monkeypatch.setattr(resources, "get_spare_memory", lambda *_: 0)
    with dask.config.set({"temporary-directory": str(tmp_path)}):
        yield tmp_path


def test_state_matches_numpy_for_every_input_format(input_format):
    table, _ = input_format(np.c_[X, X], X[:, 0])
    assert_allclose(run_on(table, accumulate_scores), compute_expected())


def test_each_step_runs_once_for_each_row(local_table):
    with dask.config.set(scheduler="sync"):
        assert_allclose(run_on(local_table, accumulate_scores), compute_expected())
    assert {"initialize": len(X), "update": len(INCREMENTS) * len(X)} == PROCESSED_ROWS


def test_a_pass_over_state_alone_does_not_load_the_partitions():
    loaded_indices, partitions = [], np.split(X, 4)
    loader = spmd.PartitionLoader(range(4), lambda i: loaded_indices.append(i) or [partitions[i]])
    data = Dataset.from_arguments(X)
    totals = spmd.run_on_this_rank(partial(accumulate_scores, data.rows), data.reader, loader)
    assert_allclose(totals, compute_expected())
    assert loaded_indices == [0, 1, 2, 3]


def test_a_repeated_request_does_not_repeat_its_update(local_table):
    def repeat_requests(rows):
        first = rows.create_state(copy_column).update(partial(add_to_scores, INCREMENTS[0]))
        second, totals = first.update(partial(add_to_scores, INCREMENTS[1])), []
        for state in (first, first, second, second, first):
            totals.append((yield from state.reduce(sum_scores)).values[0])
        return totals

    assert_allclose(
        run_on(local_table, repeat_requests), np.take(compute_expected(), [0, 0, 1, 1, 0])
    )


@pytest.mark.parametrize("is_on_cluster", [False, True])
def test_algorithms_that_diverge_from_one_state_stay_independent(request, is_on_cluster):
    schedules = [INCREMENTS, [*INCREMENTS[:2], 3.0], INCREMENTS[:1], INCREMENTS[::-1]]
    table = persist_on_both_workers(request.getfixturevalue("on_cluster")) if is_on_cluster else X
    results = run_on(
        table, lambda rows: run_in_shared_passes(accumulate_scores(rows, s) for s in schedules)
    )
    for totals, increments in zip(results, schedules, strict=True):
        assert_allclose(totals, compute_expected(increments))


def list_files(directory):
    return list(directory.glob("dmlstats-state-*"))


def test_state_spills_to_files_which_are_removed(local_table, spill_directory):
    file_counts = []
    after_pass = lambda _: file_counts.append(len(list_files(spill_directory)))  # noqa: E731
    with dask.config.set(scheduler="sync"):
        totals = run_on(local_table, partial(accumulate_scores, after_pass=after_pass))
    assert_allclose(totals, compute_expected())
    assert PROCESSED_ROWS["initialize"] == len(X)
    assert min(file_counts) == max(file_counts) > 0
    assert not list(spill_directory.iterdir())


@pytest.mark.parametrize("error_type", [ZeroDivisionError, KeyboardInterrupt])
def test_a_failed_fit_leaves_no_file(local_table, spill_directory, error_type):
    def fail(index):
        assert list_files(spill_directory)
        raise error_type

    with pytest.raises(error_type) as caught:
        run_on(local_table, partial(accumulate_scores, after_pass=fail))
    assert not list(spill_directory.iterdir())
    assert caught.tb is not None


def test_state_is_freed_when_its_algorithm_ends(spill_directory):
    def run_in_sequence(rows):
        yield from accumulate_scores(rows)
        assert list_files(spill_directory)
        yield from rows.reduce(lambda block: ArraySum(np.zeros(1)))
        assert not list_files(spill_directory)

    run_on(X, run_in_sequence)


def count_state_keys(dask_worker):
    return sum("dmlstats-state" in str(key) for key in list(dask_worker.data))


def evict_everything(dask_worker):
    while dask_worker.data.memory:
        dask_worker.data.evict()
    return sum("dmlstats-state" in str(key) for key in dask_worker.data.disk)


def evict_on_all_workers(scheduler_address, fails, index):
    with Client(scheduler_address, set_as_default=False) as client:
        assert sum(client.run(evict_everything).values()) >= 2 * np.count_nonzero(LENGTHS)
    if fails and index == 1:
        raise ZeroDivisionError


@pytest.mark.parametrize(("is_persisted", "fails"), [(True, False), (True, True), (False, False)])
def test_state_spills_through_the_workers_store(on_cluster, is_persisted, fails):
    def set_min_budget(nbytes):
        from dmlstats._engine.core import resources

        resources._MIN_BUDGET_BYTES = nbytes

    table = persist_on_both_workers(on_cluster) if is_persisted else make_dask_array(LENGTHS, X)
    after_pass = partial(evict_on_all_workers, on_cluster.scheduler.address, fails)
    algorithm = partial(accumulate_scores, after_pass=after_pass)
    on_cluster.run(set_min_budget, 0)
    try:
        if fails:
            with pytest.raises(ZeroDivisionError):
                run_on(table, algorithm)
        else:
            assert_allclose(run_on(table, algorithm), compute_expected())
    finally:
        on_cluster.run(set_min_budget, resources._MIN_BUDGET_BYTES)
    wait_until(lambda: not any(on_cluster.run(count_state_keys).values()))


def measure_broadcasts(rows):
    """Return the size of each pass's broadcast, and the totals."""
    comm, sizes = current(), []
    assert comm.size == 2

    def record_size(message, broadcast=comm.broadcast_object):
        sizes.append(len(pickle.dumps(message)))
        return broadcast(message)

    with mock.patch.object(comm, "broadcast_object", record_size):
        return sizes, (yield from accumulate_scores(rows, [0.01] * 20))


def test_a_request_carries_only_the_new_steps(on_cluster):
    sizes, totals = run_on(persist_on_both_workers(on_cluster), measure_broadcasts)
    assert_allclose(totals, compute_expected([0.01] * 20))
    assert len(sizes) == 20
    assert max(sizes[1:]) == min(sizes[1:])


def accumulate_with_checkpoints(log_path, rows):
    """Do `accumulate_scores`, and kill this worker during the third pass."""
    checkpoint, state = Checkpoint(rows.transforms), rows.create_state(copy_column)
    totals = checkpoint.load()
    for index, increment in enumerate(INCREMENTS):
        state = state.update(partial(add_to_scores, increment))
        if index >= len(totals):
            with log_path.open("a") as log:
                log.write(str(index))
            totals.append((yield from state.reduce(sum_scores)).values[0])
            if log_path.read_text() == "012":
                os._exit(1)
            checkpoint.save(totals[-1], index)
    return totals


def test_a_killed_worker_costs_the_current_pass_and_a_rebuild(tmp_path):
    with start_local_client(2) as client, use_client(client):
        algorithm = partial(accumulate_with_checkpoints, tmp_path / "log")
        assert_allclose(run_on(persist_on_both_workers(client), algorithm), compute_expected())
    assert (tmp_path / "log").read_text() == "01223"


def test_checkpoints_in_shared_passes_are_all_saved_at_a_bounded_rate(monkeypatch):
    clock, saved_names = mock.Mock(return_value=0.0), []
    monkeypatch.setattr(checkpoints, "time", mock.Mock(monotonic=clock))

    def save_when_due(rows, start_index):
        checkpoint = Checkpoint(start_index)
        for pass_index in range(1, 13):
            yield from rows.reduce(MinMax.from_finite_block)
            clock.return_value = pass_index / 2
            if checkpoint.is_due:
                checkpoint.save(pass_index)

    data = Dataset.from_arguments(X)
    spmd.run_on_this_rank(
        lambda: run_in_shared_passes(save_when_due(data.rows, index) for index in range(3)),
        data.reader,
        {0: [X]},
        checkpoint_store=checkpoints.CheckpointStore({}, lambda name, _: saved_names.append(name)),
    )
    assert list(Counter(saved_names).values()) == [4, 4, 4]


def report_device(state):
    return ArraySum(np.array([float(not all(map(is_on_gpu, state.arrays.values())))]))


@pytest.mark.parametrize("tier", ["gpu", "host", "disk"])
def test_gpu_state_returns_to_the_gpu_from_each_tier(cuda, spill_directory, monkeypatch, tier):
    def run_and_check(rows):
        state = rows.create_state(copy_column)
        totals = yield from accumulate_scores(rows)
        for _ in range(2):
            assert not (yield from state.reduce(report_device)).values.any()
        assert bool(list_files(spill_directory)) == (tier == "disk")
        return totals

    spare_bytes = {"cuda": 2**30 * (tier == "gpu"), "cpu": 2**30 * (tier == "host")}
    monkeypatch.setattr(resources, "get_spare_memory", lambda device, _: spare_bytes[device.type])
    assert_allclose(run_on(cuda.to_device(X), run_and_check), compute_expected())


def update_under_assumption(state):
    """Double the scores, but on a false assumption leave an invalid result, as kernels do."""
    scores = state.arrays["scores"]
    scores *= np.nan if assume(scores > np.inf) else 2
    return {"scores": scores}


def test_a_pass_that_is_repeated_after_a_failed_assumption_rebuilds_the_state(cuda):
    def double_scores(rows):
        state = rows.create_state(copy_column).update(partial(add_to_scores, INCREMENTS[0]))
        yield from state.reduce(sum_scores)
        return (yield from state.update(update_under_assumption).reduce(sum_scores)).values

    table = make_dask_array((500, 500), X).map_blocks(cuda.to_device, meta=cuda.to_device(X[:0]))
    assert_allclose(
        run_on(table.persist(scheduler="sync"), double_scores), 2 * compute_expected()[0]
    )
    assert PROCESSED_ROWS["initialize"] == 2 * len(X)
