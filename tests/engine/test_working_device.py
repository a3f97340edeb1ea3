"""The device that a dask-cuda worker without CuPy uses for host data."""

import sys

import dask
import dask.array as da
import numpy as np
import pytest
from numpy.testing import assert_allclose

from dmlstats import opg, stats
from dmlstats.linear_model import LinearRegression
from tests.dask_clusters import start_local_client, use_client
from tests.gpus import get_working_device_types

X = np.random.default_rng(0).normal(size=(400, 3))


def imitate_dask_cuda_without_cupy(dask_worker):
    dask_worker.plugins["CPUAffinity"] = type("Plugin", (), {"__module__": "dask_cuda.plugins"})()
    sys.modules["cupy"] = None


def test_a_dask_cuda_worker_without_cupy_uses_its_cpu_unless_cuda_is_requested():
    with start_local_client(1) as client, use_client(client):
        client.run(imitate_dask_cuda_without_cupy)
        lazy = da.from_array(X, (100, -1))
        for array in (lazy, lazy.persist()):
            assert get_working_device_types(array) == {"cpu"}
            assert_allclose(stats.cov(array), np.cov(X.T))
        y = X @ [1, 2, 3]
        assert_allclose(LinearRegression().fit(X, y).predict(lazy).compute(), y, atol=1e-12)
        assert_allclose(opg.run(opg.mean, lazy)[0], X.mean(axis=0))
        with dask.config.set({"dmlstats.device": "cuda"}), pytest.raises(ImportError, match="CuPy"):
            stats.mean(lazy.persist())  # Otherwise the client would read its own array.
