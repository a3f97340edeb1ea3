"""Clusters whose workers have a GPU: a real one where there is one, or else the emulator."""

import os
from unittest import mock

import dask
import pytest
from distributed import Client

from tests.dask_clusters import start_local_client, use_client
from tests.gpus import has_real_gpu, share_gpu


def _add_dask_cuda_plugin(dask_worker):
    dask_worker.plugins["CPUAffinity"] = type("Plugin", (), {"__module__": "dask_cuda.plugins"})()


@pytest.fixture(scope="module")
def two_on_one_gpu(cuda, tmp_path_factory):
    with start_local_client(2) as client:
        share_gpu(client, tmp_path_factory)
        yield client


@pytest.fixture(scope="module")
def cuda_client(request):
    """A `LocalCUDACluster`'s client. With no GPU, plain workers get a mock dask-cuda plugin."""
    if not has_real_gpu():
        client = request.getfixturevalue("two_on_one_gpu")
        client.run(_add_dask_cuda_plugin)
        yield client
        return
    dask_cuda = pytest.importorskip("dask_cuda")
    with (
        # Forked workers would not see this environment.
        dask.config.set({"distributed.worker.multiprocessing-method": "spawn"}),
        mock.patch.dict(os.environ, NCCL_SOCKET_IFNAME="lo"),
        dask_cuda.LocalCUDACluster(host="127.0.0.1", dashboard_address="127.0.0.1:0") as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        yield client


@pytest.fixture
def on_cuda_cluster(cuda_client):
    with use_client(cuda_client):
        yield cuda_client
