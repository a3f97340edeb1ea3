"""The free memory of the current GPU, under whichever allocator CuPy uses."""

import time
from typing import Any

import cupy

from dmlstats._dask_internals import get_gpu_result_bytes, list_local_workers

# By GPU index: the time of the last driver query, the pool's size then, and the free bytes.
_driver_readings: dict[int, tuple[float, int, int]] = {}


def get_free_bytes(gpu: Any, max_age_seconds: float = 0.0) -> int:
    """Return the bytes that new CuPy arrays could take on `gpu`, which must be current.

    An allocator can use what the driver has free and what its own pool has cached, up to its limit.
    Under a CuPy pool, allocations from outside it in the last `max_age_seconds` may be missed.
    """
    allocator = cupy.cuda.get_allocator()
    pool = getattr(allocator, "__self__", None)
    if isinstance(pool, cupy.cuda.MemoryPool | cupy.cuda.MemoryAsyncPool):
        cached_bytes, used_bytes = pool.free_bytes(), pool.used_bytes()
        driver_free_bytes = _get_driver_free_bytes(gpu, cached_bytes + used_bytes, max_age_seconds)
        free_bytes = driver_free_bytes + cached_bytes
        if limit := pool.get_limit():  # From CUPY_GPU_MEMORY_LIMIT or set_limit; 0 is no limit.
            free_bytes = min(free_bytes, limit - used_bytes)
    elif getattr(allocator, "__module__", None) == "rmm.allocators.cupy":
        import rmm.mr

        resource = rmm.mr.get_current_device_resource()
        free_bytes = _get_rmm_free_bytes(resource, gpu.mem_info[0])
    else:
        free_bytes = gpu.mem_info[0]
    return max(free_bytes, 0)


def _get_driver_free_bytes(gpu: Any, pool_bytes: int, max_age_seconds: float) -> int:
    """Query the driver, which is slow, unless a recent query saw a pool of the same size."""
    now = time.monotonic()
    query_time, last_pool_bytes, free_bytes = _driver_readings.get(gpu.id, (now, -1, 0))
    if pool_bytes != last_pool_bytes or now - query_time >= max_age_seconds:
        free_bytes = gpu.mem_info[0]
        _driver_readings[gpu.id] = now, pool_bytes, free_bytes
    return free_bytes


def _get_rmm_free_bytes(
    resource: Any, driver_free_bytes: int, used_bytes: int | None = None
) -> int:
    """Return the bytes that an RMM resource can allocate.

    `used_bytes` is what is allocated from `resource`, if an adaptor that wraps it counts that.
    """
    import rmm.mr

    if not isinstance(resource, rmm.mr.UpstreamResourceAdaptor):
        return driver_free_bytes
    if isinstance(resource, rmm.mr.PoolMemoryResource):
        growth_bytes = _get_rmm_free_bytes(resource.upstream_mr, driver_free_bytes)
        return _get_rmm_pool_free_bytes(resource.pool_size(), growth_bytes, used_bytes)
    if isinstance(resource, rmm.mr.TrackingResourceAdaptor | rmm.mr.LimitingResourceAdaptor):
        used_bytes = resource.get_allocated_bytes()
    free_bytes = _get_rmm_free_bytes(resource.upstream_mr, driver_free_bytes, used_bytes)
    if isinstance(resource, rmm.mr.LimitingResourceAdaptor):
        return min(free_bytes, resource.get_allocation_limit() - used_bytes)
    return free_bytes


def _get_rmm_pool_free_bytes(pool_bytes: int, growth_bytes: int, used_bytes: int | None) -> int:
    """Return the unused part of an RMM pool, plus the bytes by which it can grow.

    A pool reports neither its usage nor its maximum size, so both come from the dask-cuda worker
    that created it. Without a worker or `used_bytes`, the pool counts as full.
    """
    for worker in list_local_workers():
        for plugin in list(worker.plugins.values()):
            if type(plugin).__name__ != "RMMSetup" or plugin.initial_pool_size is None:
                continue
            if plugin.maximum_pool_size is not None:
                growth_bytes = min(growth_bytes, plugin.maximum_pool_size - pool_bytes)
            if used_bytes is None:
                used_bytes = get_gpu_result_bytes(worker)
    return growth_bytes + (0 if used_bytes is None else max(pool_bytes - used_bytes, 0))
