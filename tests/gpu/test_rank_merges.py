"""Summaries that merge between worker processes: the transport, and the cost of each pass."""

import os
from collections import Counter
from contextlib import contextmanager
from unittest import mock

import dask
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from dmlstats import opg, stats
from dmlstats.decomposition import PCA
from tests.dask_clusters import get_running_workers
from tests.gpu.counters import count_passes
from tests.gpu.workloads import (
    LENGTHS,
    WORKLOADS,
    create_arrays,
    partition_on_host,
    partition_on_workers,
)
from tests.input_formats import to_gpu

ARRAYS = create_arrays()
X = ARRAYS["X"]
# The allreduces and gathers in each pass. Centered moments take two allreduces.
COLLECTIVES = {
    "mean": [(2, 0)],
    "cov": [(2, 1)],
    "PCA": [(2, 0)],
    "least squares": [(2, 0)],
    "extremes": [(1, 0)],
    "grid search": [(2, 1), (2, 1)],
}


def get_transports(counts):
    """Return the kinds of allreduce that any rank made."""
    events = sum((events for passes in counts for events in passes), Counter())
    return {name for name in events if name.endswith("allreduce")}


def count_collectives(passes, allreduce):
    return [(events[allreduce], events["gather"]) for events in passes]


@contextmanager
def patch_workers(client, create_patch, workers=None):
    def start_patch(dask_worker):
        dask_worker.test_patch = create_patch()
        dask_worker.test_patch.start()

    client.run(start_patch, workers=workers)
    try:
        yield
    finally:
        client.run(lambda dask_worker: dask_worker.test_patch.stop() and None, workers=workers)


@pytest.fixture(params=["NCCL allreduce", "host allreduce"])
def transport(request, on_cluster):
    """The name of the transport's event, and the conversion of partitions that selects it."""
    if request.param == "host allreduce":
        return request.param, np.asarray
    request.getfixturevalue("on_gpu_cluster")
    return request.param, to_gpu


@pytest.mark.parametrize("name", WORKLOADS)
def test_a_pass_takes_at_most_two_allreduces_and_one_gather(on_cluster, transport, name):
    allreduce, convert = transport
    expected = WORKLOADS[name](**partition_on_host(ARRAYS))
    partitions = partition_on_workers(on_cluster, ARRAYS, [convert] * 2)
    with count_passes(on_cluster) as counts:
        assert_allclose(WORKLOADS[name](**partitions), expected, rtol=1e-7)
    assert get_transports(counts) == {allreduce}
    for passes in counts:
        collectives = count_collectives(passes, allreduce)
        assert collectives == COLLECTIVES.get(name, collectives)
        for events, (allreduce_count, gather_count) in zip(passes, collectives, strict=True):
            assert allreduce_count <= 2 * events["read"]
            assert gather_count <= events["read"]
            assert events["device wait"] == events["verified call"] == 0


@pytest.mark.parametrize("name", ["mean", "cov", "PCA", "least squares", "extremes", "skew"])
def test_a_gpu_rank_downloads_once_and_waits_only_for_nccl(on_gpu_cluster, name):
    partitions = partition_on_workers(on_gpu_cluster, ARRAYS)
    WORKLOADS[name](**partitions)  # This starts NCCL.
    with count_passes(on_gpu_cluster) as counts:
        WORKLOADS[name](**partitions)
    assert len(counts) == 2
    for (events,) in counts:
        assert events["download"] == 1
        assert events["stream wait"] == events["NCCL allreduce"]


@pytest.mark.parametrize("name", ["logistic", "k-means", "mixture"])
def test_an_iteration_takes_one_allreduce(on_cluster, transport, name):
    allreduce, convert = transport
    partitions = partition_on_workers(on_cluster, ARRAYS, [convert] * 2)
    with (
        patch_workers(
            on_cluster,
            lambda: mock.patch("dmlstats._solvers.glm.warm_start._MAX_UNSAMPLED_ELEMENTS", 0),
        ),
        count_passes(on_cluster) as counts,
    ):
        WORKLOADS[name](**partitions)
    for passes in counts:
        assert sum(events["transport selection"] for events in passes) == 1
        assert len(passes) > 2
        assert count_collectives(passes, allreduce)[-2:] == [(1, 0)] * 2
        assert passes[-1]["download"] == (allreduce == "NCCL allreduce")


def assert_covariance_uses(client, partitions, expected_transport):
    with count_passes(client) as counts:
        assert_allclose(stats.cov(partitions["X"]), np.cov(X.T), rtol=1e-12)
    assert get_transports(counts) == {expected_transport}


@pytest.mark.parametrize("name", WORKLOADS)
def test_a_gpu_rank_with_only_empty_partitions_joins_nccl(on_gpu_cluster, name):
    lengths = 0, 100, 0, 140
    expected = WORKLOADS[name](**partition_on_host(ARRAYS, lengths))
    partitions = partition_on_workers(on_gpu_cluster, ARRAYS, lengths=lengths)
    with count_passes(on_gpu_cluster) as counts:
        assert_allclose(WORKLOADS[name](**partitions), expected, rtol=1e-7)
    assert get_transports(counts) == {"NCCL allreduce"}


def test_host_partitions_that_stream_through_gpus_merge_through_nccl(on_gpu_cluster):
    partitions = partition_on_workers(on_gpu_cluster, {"X": X}, [np.asarray] * 2)
    with dask.config.set({"dmlstats.device": "cuda"}):
        assert_covariance_uses(on_gpu_cluster, partitions, "NCCL allreduce")


@pytest.mark.parametrize("converters", [(to_gpu, np.asarray), (np.asarray, to_gpu)])
def test_mixed_ranks_use_the_host_transport(on_gpu_cluster, converters):
    partitions = partition_on_workers(on_gpu_cluster, {"X": X}, converters)
    assert_covariance_uses(on_gpu_cluster, partitions, "host allreduce")


@pytest.mark.parametrize("name", WORKLOADS)
def test_every_summary_merges_between_a_cpu_rank_and_a_gpu_rank(on_gpu_cluster, name):
    expected = WORKLOADS[name](**partition_on_host(ARRAYS))
    partitions = partition_on_workers(on_gpu_cluster, ARRAYS, (np.asarray, to_gpu))
    assert_allclose(WORKLOADS[name](**partitions), expected, rtol=1e-7)


def test_ranks_that_share_a_gpu_use_the_host_transport(on_gpu_cluster):
    partitions = partition_on_workers(on_gpu_cluster, {"X": X})
    with patch_workers(on_gpu_cluster, lambda: mock.patch.dict(os.environ, NCCL_HOSTID="")):
        assert_covariance_uses(on_gpu_cluster, partitions, "host allreduce")


def test_one_rank_without_nccl_selects_the_host_transport(on_gpu_cluster):
    partitions = partition_on_workers(on_gpu_cluster, {"X": X})
    workers = get_running_workers(on_gpu_cluster)[1:]
    with patch_workers(
        on_gpu_cluster, lambda: mock.patch("cupy.cuda.nccl.available", False), workers
    ):
        assert_covariance_uses(on_gpu_cluster, partitions, "host allreduce")


def test_the_callers_setting_turns_nccl_off_for_one_launch(on_gpu_cluster):
    partitions = partition_on_workers(on_gpu_cluster, {"X": X})
    with dask.config.set({"dmlstats.nccl": False}):
        assert_covariance_uses(on_gpu_cluster, partitions, "host allreduce")
    assert_covariance_uses(on_gpu_cluster, partitions, "NCCL allreduce")
    with dask.config.set({"dmlstats.nccl": "always"}), pytest.raises(ValueError, match="nccl must"):
        stats.cov(partitions["X"])


@pytest.mark.parametrize("lengths", [LENGTHS, (240,)], ids=["both ranks", "one rank"])
def test_opg_functions_sum_through_nccl(on_gpu_cluster, lengths):
    def compute_results(A, b):
        error = opg.mean_squared_error(A, opg.mean_center(A, opg.mean(A)))
        return opg.cov(A), opg.mv_atb(A, b), opg.lstsq_eig(A, b), error

    partitions = partition_on_workers(on_gpu_cluster, ARRAYS, lengths=lengths)
    with count_passes(on_gpu_cluster, whole_run=True) as counts:
        results = opg.run(compute_results, partitions["X"], partitions["y"])
    y = ARRAYS["y"]
    expected = np.cov(X.T), X.T @ y, np.linalg.lstsq(X, y)[0], (X.mean(axis=0) ** 2).mean()
    assert len(results) == 2
    for actual in results:
        for actual_value, expected_value in zip(actual, expected, strict=True):
            assert_allclose(actual_value, expected_value, rtol=1e-9)
    assert [passes[0]["NCCL allreduce"] for passes in counts] == [8, 8]
    assert get_transports(counts) == {"NCCL allreduce"}


def test_missing_values_on_one_rank_repeat_the_pass_on_all(on_gpu_cluster):
    incomplete = X.copy()
    incomplete[-1, 2] = np.nan
    table = partition_on_workers(on_gpu_cluster, {"X": incomplete})["X"]
    with count_passes(on_gpu_cluster) as counts:
        assert_allclose(stats.cov(table), pd.DataFrame(incomplete).cov(), rtol=1e-12)
    assert [passes[0]["read"] for passes in counts] == [2, 2]
    assert get_transports(counts) == {"NCCL allreduce"}
    with pytest.raises(ValueError, match=r"column 2 of X has missing values, NaN \(partition 3\)"):
        PCA().fit(table)


def test_a_misleading_shift_on_one_rank_repeats_the_pass_on_all(on_gpu_cluster):
    # The shift is estimated from all of a block's rows, but only one in ten has any weight.
    weights = (np.arange(len(X)) % 10 == 0) * 1.0
    shifted = X.copy()
    shifted[-100:] += 1e12 * (1 - weights[-100:, None])
    partitions = partition_on_workers(on_gpu_cluster, {"X": shifted, "weights": weights})
    with count_passes(on_gpu_cluster) as counts:
        actual = stats.var(partitions["X"], weights=partitions["weights"])
    assert_allclose(actual, X[::10].var(axis=0, ddof=1), rtol=1e-12)
    assert [passes[0]["read"] for passes in counts] == [2, 2]
