"""Fits, collectives and failures on workers that have a GPU."""

from unittest import mock

import dask
import dask.array as da
import numpy as np
import pytest
from numpy.testing import assert_allclose

from dmlstats import opg, stats
from dmlstats.collectives import current
from dmlstats.linear_model import LinearRegression
from tests.dask_clusters import (
    get_running_workers,
    get_worker_process,
    start_local_client,
    wait_until,
)
from tests.error_metrics import compute_relative_error, fit_reference_least_squares
from tests.gpus import get_working_device_types, share_gpu, to_host
from tests.input_formats import ON_GPU, compute_to_host, make_frame, to_gpu, write_parquet


@pytest.fixture
def table(rng):
    X = rng.normal(3, 2, (400, 5))
    return X, X @ np.arange(5.0) + rng.normal(size=400)


def test_workers_send_host_partitions_through_their_gpus(on_cuda_cluster, table, tmp_path):
    X, y = table
    frame = write_parquet(make_frame(X).assign(y=y), tmp_path, 4)
    coef, intercept = fit_reference_least_squares(X, y)
    for dask_input in (frame, frame.persist()):
        assert get_working_device_types(dask_input) == {"cuda"}
        predicted = LinearRegression().fit(dask_input, "y").predict(dask_input)
        assert compute_relative_error(compute_to_host(predicted), X @ coef + intercept) < 1e-9


def test_workers_fit_persisted_cupy_and_add_through_nccl(on_cuda_cluster, table):
    def compute_gram(A):
        local_gram = sum(
            (partition.T @ partition for partition in A.parts), to_gpu(np.zeros((5, 5)))
        )
        return to_host(current().allreduce(local_gram).wait())

    X, y = (array.persist() for array in ON_GPU["CuPy, Dask arrays"](*table, None))
    assert (
        compute_relative_error(
            LinearRegression().fit(X, y).coef_, fit_reference_least_squares(*table)[0]
        )
        < 1e-9
    )
    for result in opg.run(compute_gram, X):
        assert_allclose(result, table[0].T @ table[0], rtol=1e-12)


def test_a_fit_survives_a_killed_gpu_worker(two_on_one_gpu, table):
    client = two_on_one_gpu
    with dask.config.set(scheduler=client), client.as_current():
        X = da.from_array(table[0], (50, -1)).map_blocks(to_gpu, meta=to_gpu(table[0][:0, :0]))
        X = X.persist()
        assert_allclose(stats.cov(X), np.cov(table[0].T), atol=1e-12)
        killed_worker = get_running_workers(client)[0]
        get_worker_process(client, killed_worker).kill()
        assert_allclose(stats.cov(X), np.cov(table[0].T), atol=1e-12)
        wait_until(lambda: killed_worker not in get_running_workers(client))


@pytest.mark.usefixtures("emulated")
def test_ranks_are_released_from_a_blocked_nccl_initialization(tmp_path_factory, tmp_path):
    def count_ranks():
        return int(current().allreduce(to_gpu(1)).wait())

    def fail_on_one_rank():
        def fail(*_):
            wait_until(lambda: list(tmp_path.glob("*/start-0")))
            raise MemoryError

        from cupy.cuda import nccl

        nccl.DIRECTORY = tmp_path
        if current().rank == 0:
            return count_ranks()
        with mock.patch.object(nccl, "NcclCommunicator", fail):
            return count_ranks()

    with start_local_client(2) as client, dask.config.set(scheduler=client):
        share_gpu(client, tmp_path_factory)
        with pytest.raises(MemoryError):
            opg.run(fail_on_one_rank)
        assert opg.run(count_ranks) == [2, 2]
