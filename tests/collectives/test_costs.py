"""Steps and bytes of the host transport, counted on simulated links with many ranks."""

import math

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from dmlstats.collectives import _host_transport
from tests.collectives.fake_transport import simulate_collective


@pytest.mark.parametrize("size", [2, 7, 16, 33, 63])
@pytest.mark.parametrize(
    "name", ["allreduce", "reduce", "broadcast", "allgather", "broadcast_object", "gather_object"]
)
def test_small_messages_take_logarithmic_steps(name, size):
    _, links = simulate_collective(size, lambda comm: getattr(comm, name)(np.ones(10)))
    assert max(link.step_count for link in links) <= math.log2(size) + 2


@pytest.mark.parametrize("size", [2, 7, 24])
@pytest.mark.parametrize("name", ["allreduce", "reduce", "broadcast", "broadcast_object"])
def test_bytes_per_rank_of_large_messages_do_not_grow_with_the_ranks(name, size):
    x = np.ones(200_000)
    _, links = simulate_collective(size, lambda comm: getattr(comm, name)(x))
    assert max(max(link.sent_bytes, link.received_bytes) for link in links) < 2.05 * x.nbytes


def test_many_ranks_use_recursive_doubling_for_a_medium_message():
    _, links = simulate_collective(64, lambda comm: comm.allreduce(np.ones(200 * 200)))
    assert max(link.step_count for link in links) == 6


@pytest.mark.parametrize("size", range(1, 12))
@pytest.mark.parametrize("length", [1, 5, 61])
def test_the_ring_is_correct_for_any_buffer_length(size, length, monkeypatch):
    monkeypatch.setattr(_host_transport, "SMALL_BYTES", 0)
    monkeypatch.setattr(_host_transport, "CHUNK_BYTES", 16)
    x = np.random.default_rng(0).integers(1000, size=(size, length))
    sums, _ = simulate_collective(size, lambda comm: comm.allreduce(x[comm.rank]))
    assert_array_equal(sums, [x.sum(axis=0)] * size)
    copies, _ = simulate_collective(size, lambda comm: comm.broadcast(x[comm.rank], root=size // 2))
    assert_array_equal(copies, [x[size // 2]] * size)
