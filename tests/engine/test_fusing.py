"""On a cluster, a streamed pass takes few tasks."""

import dask
import dask.array as da
import numpy as np
import pytest
from distributed import get_task_stream
from numpy.testing import assert_allclose, assert_array_equal

from dmlstats import stats
from dmlstats.linear_model import LinearRegression
from tests.dask_clusters import get_running_workers


def make_random_array(partition_count):
    return da.random.default_rng(0).normal(size=(5 * partition_count, 4), chunks=(5, 4))


@pytest.mark.parametrize(("partition_count", "max_tasks"), [(12, 13), (320, 23)])
def test_fused_tasks_give_identical_results(two_workers, partition_count, max_tasks):
    table = make_random_array(partition_count)
    X, y = table[:, :3], table[:, 3]
    expected = LinearRegression().fit(X, y).coef_
    with dask.config.set(scheduler=two_workers), get_task_stream(two_workers) as stream:
        assert_array_equal(LinearRegression().fit(X, y).coef_, expected)
    assert 0 < len(stream.data) <= max_tasks


def test_work_that_partitions_share_is_done_once(on_cluster, tmp_path):
    def compute_shift():
        with (tmp_path / "log").open("a") as log:
            log.write(".")
        return np.ones(4)

    X = make_random_array(6) + da.from_delayed(dask.delayed(compute_shift)(), (4,), float)
    assert_allclose(stats.mean(X), make_random_array(6).mean(axis=0).compute() + 1)
    assert (tmp_path / "log").read_text() == "."


def test_the_inputs_of_one_large_partition_are_distributed(on_cluster):
    with get_task_stream(on_cluster) as stream:
        stats.mean(make_random_array(8).rechunk(-1))
    assert len(stream.data) > 8


def test_a_task_that_is_restricted_to_a_worker_stays_there(on_cluster):
    def is_on_worker(address, block):
        from distributed import get_worker

        return np.full_like(block, get_worker().address == address)

    for address in get_running_workers(on_cluster):
        with dask.annotate(workers=address):
            X = da.map_blocks(is_on_worker, address, make_random_array(8), meta=np.empty((0, 0)))
        assert_array_equal(stats.mean(X), np.ones(4))
