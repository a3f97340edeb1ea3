"""`CudaDevice.free_memory` under each allocator. tests/gpu/test_allocators.py has the real ones."""

import sys
from types import ModuleType, SimpleNamespace

import distributed
import pytest

from tests.devices.emulator import runtime

DRIVER_FREE_BYTES = 1000


@pytest.fixture
def get_free_memory(emulated, monkeypatch):
    """Return a function that returns the free memory when CuPy uses a given allocator."""
    monkeypatch.setattr(runtime, "FREE_BYTES", DRIVER_FREE_BYTES)

    def get_with_allocator(allocator):
        monkeypatch.setattr("cupy.cuda.get_allocator", lambda: allocator)
        return emulated.free_memory()

    return get_with_allocator


@pytest.mark.parametrize(
    ("limit", "expected"), [(0, 1200), (5000, 1200), (800, 500), (300, 0), (100, 0)]
)
def test_a_cupy_pool_adds_its_cached_blocks_up_to_its_limit(get_free_memory, limit, expected):
    pool = runtime.MemoryPool()
    vars(pool).update(used_bytes=lambda: 300, free_bytes=lambda: 200, get_limit=lambda: limit)
    assert get_free_memory(pool.malloc) == expected


@pytest.mark.parametrize("event", ["timeout", "pool growth", "free_memory"])
def test_block_plans_share_a_driver_query_until_it_is_outdated(emulated, monkeypatch, event):
    clock, pool = SimpleNamespace(monotonic=lambda: 0), runtime.MemoryPool()
    pool.used_bytes = lambda: 0
    monkeypatch.setattr("cupy.cuda.get_allocator", lambda: pool.malloc)
    monkeypatch.setattr("dmlstats.devices.cuda.memory.time", clock)
    monkeypatch.setattr("dmlstats.devices.cuda.device._PLAN_MAX_AGE_SECONDS", 1)
    first_plan = emulated.plan_blocks(1)
    monkeypatch.setattr(runtime, "FREE_BYTES", DRIVER_FREE_BYTES)
    assert emulated.plan_blocks(1) == first_plan
    if event == "timeout":
        clock.monotonic = lambda: 1
    elif event == "pool growth":
        pool.used_bytes = lambda: 512
    else:
        assert emulated.free_memory() == DRIVER_FREE_BYTES
    assert emulated.plan_blocks(1).max_elements < DRIVER_FREE_BYTES


def test_an_unknown_allocator_has_the_drivers_free_memory(get_free_memory):
    assert get_free_memory(lambda size: None) == DRIVER_FREE_BYTES


class Adaptor:
    def __init__(self, upstream_mr=None):
        self.upstream_mr = upstream_mr


class Pool(Adaptor):
    def pool_size(self):
        return 5000


class Tracking(Adaptor):
    def get_allocated_bytes(self):
        return 2000


class Limiting(Adaptor):
    def __init__(self, limit, upstream_mr=None):
        super().__init__(upstream_mr)
        self.get_allocation_limit = lambda: limit
        self.get_allocated_bytes = lambda: 2000


@pytest.fixture
def get_rmm_free_memory(get_free_memory, monkeypatch):
    """Return a function that returns the free memory under a mock RMM resource and workers."""

    def allocator(size):
        raise NotImplementedError

    allocator.__module__ = "rmm.allocators.cupy"
    rmm = ModuleType("rmm")
    rmm.mr = SimpleNamespace(
        UpstreamResourceAdaptor=Adaptor,
        PoolMemoryResource=Pool,
        TrackingResourceAdaptor=Tracking,
        LimitingResourceAdaptor=Limiting,
    )
    monkeypatch.setitem(sys.modules, "rmm", rmm)
    monkeypatch.setitem(sys.modules, "rmm.mr", rmm.mr)

    def get_with_resource(resource, *workers):
        rmm.mr.get_current_device_resource = lambda: resource
        with monkeypatch.context() as patch:
            patch.setattr(distributed.Worker, "_instances", workers)
            return get_free_memory(allocator)

    return get_with_resource


@pytest.mark.parametrize(
    ("resource", "expected"),
    [
        pytest.param(None, 1000, id="no pool"),
        pytest.param(Pool(), 1000, id="untracked pool"),
        pytest.param(Tracking(Pool()), 4000, id="tracked pool"),
        pytest.param(Adaptor(Tracking(Adaptor(Pool()))), 4000, id="other adaptors"),
        pytest.param(Pool(Tracking()), 1000, id="tracked upstream"),
        pytest.param(Limiting(2500), 500, id="limit"),
        pytest.param(Limiting(9000, Pool()), 4000, id="high limit on a pool"),
        pytest.param(Tracking(Pool(Limiting(2100))), 3100, id="limit on growth"),
    ],
)
def test_rmm_resources_are_followed_upstream(get_rmm_free_memory, resource, expected):
    assert get_rmm_free_memory(resource) == expected


class RMMSetup(SimpleNamespace):
    initial_pool_size = 5000


@pytest.mark.parametrize(
    ("resource", "maximum_pool_size", "spilling", "expected"),
    [
        (Pool(), None, True, 4500),
        (Pool(), 5000, True, 3500),
        (Pool(), 5400, True, 3900),
        (Pool(), 5000, False, 1000),
        (Tracking(Pool()), 5000, True, 3000),
    ],
)
def test_a_dask_cuda_worker_gives_its_pools_usage_and_maximum_size(
    get_rmm_free_memory, resource, maximum_pool_size, spilling, expected
):
    device_buffer = SimpleNamespace(fast=SimpleNamespace(total_weight=1500))
    worker = SimpleNamespace(
        plugins={"other": object(), "rmm": RMMSetup(maximum_pool_size=maximum_pool_size)},
        data=SimpleNamespace(device_buffer=device_buffer) if spilling else {},
        state=SimpleNamespace(nbytes=4000),
    )
    assert get_rmm_free_memory(resource, worker) == expected
