"""Free memory under CuPy's and RMM's real allocators. These tests need a GPU."""

import os
from unittest import mock

import dask
import dask.array as da
import numpy as np
import pytest
from distributed import Client, wait
from numpy.testing import assert_allclose

from dmlstats import stats
from dmlstats.devices import cuda_device
from tests.gpus import has_real_gpu
from tests.input_formats import to_gpu

MIB = 2**20

pytestmark = pytest.mark.skipif(not has_real_gpu(), reason="There is no GPU.")


def check_free_memory():
    """Check that 90% of the free memory can be allocated and 110% cannot, and return it."""
    import cupy

    free_bytes = cuda_device(0).free_memory()
    cupy.empty(int(0.9 * free_bytes), np.uint8)
    with pytest.raises(MemoryError):
        cupy.empty(int(1.1 * free_bytes), np.uint8)
    return free_bytes


def test_host_data_streams_within_the_cupy_memory_limit(rng):
    import cupy

    X = rng.normal(size=(2_000_000, 16))
    with mock.patch.dict(os.environ, CUPY_GPU_MEMORY_LIMIT=str(128 * MIB)):
        pool = cupy.cuda.MemoryPool()
        assert pool.get_limit() == 128 * MIB
    default_allocator = cupy.cuda.get_allocator()
    cupy.cuda.set_allocator(pool.malloc)
    try:
        array = cupy.empty(32 * MIB, np.uint8)
        assert check_free_memory() == 128 * MIB - array.nbytes
        with dask.config.set({"dmlstats.device": "cuda"}):
            assert_allclose(stats.mean(X), X.mean(axis=0), atol=1e-13)
    finally:
        cupy.cuda.set_allocator(default_allocator)


@pytest.mark.parametrize("track_allocations", [False, True])
def test_a_dask_cuda_worker_reports_the_free_part_of_its_rmm_pool(rng, track_allocations):
    pytest.importorskip("rmm")
    dask_cuda = pytest.importorskip("dask_cuda")
    X = rng.normal(size=(2**20, 8))
    with (
        # Forked workers would not see the environment that dask-cuda sets.
        dask.config.set({"distributed.worker.multiprocessing-method": "spawn"}),
        dask_cuda.LocalCUDACluster(
            n_workers=1,
            host="127.0.0.1",
            dashboard_address="127.0.0.1:0",
            rmm_pool_size=256 * MIB,
            rmm_maximum_pool_size=256 * MIB,
            rmm_track_allocations=track_allocations,
            rmm_allocator_external_lib_list="cupy",
        ) as cluster,
        Client(cluster) as client,
    ):
        assert client.submit(check_free_memory, pure=False).result() == 256 * MIB
        on_gpu = da.from_array(X, (2**20, -1)).map_blocks(to_gpu, meta=to_gpu(X[:0, :0])).persist()
        wait(on_gpu)
        free_bytes = client.submit(check_free_memory, pure=False).result()
        assert free_bytes == pytest.approx(256 * MIB - X.nbytes, abs=MIB)
        assert_allclose(stats.mean(on_gpu), X.mean(axis=0), atol=1e-13)
