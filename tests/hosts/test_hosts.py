"""A scheduler and four workers on separate hosts, with links that fail during a fit.

The tests run in order, on one cluster, and the last ones disconnect hosts.
"""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial

import dask
import pytest
from distributed import wait

import dmlstats
from dmlstats._engine.dataset import Dataset
from dmlstats._summaries.moments.gram import Comoments
from dmlstats.collectives import RankLostError
from tests.dask_clusters import HANG_TIMEOUT_SECONDS, get_running_workers, wait_until
from tests.hosts.network import is_isolated, start_cluster_on_hosts
from tests.soak.jobs import FEATURES, JOBS, check_result, make_lazy_table

pytestmark = pytest.mark.skipif(not is_isolated(), reason="`make hosts` gives these a namespace")

# Dask's defaults of 30 s would only make the tests slow. It rejects a TCP timeout under 11 s.
SHORT_TIMEOUTS = {
    "DASK_DISTRIBUTED__COMM__TIMEOUTS__TCP": "11s",
    "DASK_DISTRIBUTED__COMM__TIMEOUTS__CONNECT": "6s",
}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with (
        start_cluster_on_hosts(4, tmp_path_factory.mktemp("hosts"), SHORT_TIMEOUTS) as started,
        dask.config.set({"dmlstats.collective-timeout": "8s"}),
    ):
        yield started


def make_persisted_table():
    table = make_lazy_table().persist()
    wait(table)
    return table


def compute_covariance_with_pause(directory, rows):
    """Run a pass, wait until the test has injected its fault, and run another pass."""
    yield from rows.reduce(Comoments.from_finite_block)
    (directory / "paused").touch()
    wait_until((directory / "injected").exists)
    comoments = yield from rows.reduce(Comoments.from_finite_block)
    return comoments.products / (comoments.n_rows - 1)


def fit_with_fault(inject_fault, table, directory):
    with ThreadPoolExecutor(1) as pool:
        fit = pool.submit(
            Dataset.from_arguments(table[FEATURES]).run,
            partial(compute_covariance_with_pause, directory),
        )
        wait_until((directory / "paused").exists)
        inject_fault()
        (directory / "injected").touch()
        start_time = time.monotonic()
        fit.exception(4 * HANG_TIMEOUT_SECONDS)
        print(f"The fit ended {time.monotonic() - start_time:.0f} s after the fault.")
        return fit.result()


def test_each_rank_has_a_separate_host_and_uses_tls(cluster):
    _, hosts = cluster
    assert all(address.startswith("tls://") for address in hosts)
    actual = dmlstats.opg.run(
        lambda A: (A.comm.size, A.comm.local_rank), make_persisted_table()[FEATURES]
    )
    assert actual == [(4, 0)] * 4


@pytest.mark.parametrize("make_table", [make_lazy_table, make_persisted_table])
@pytest.mark.parametrize("name", JOBS)
def test_fits_are_correct(cluster, name, make_table):
    check_result(name, JOBS[name](dmlstats, make_table()))


def test_two_workers_that_cannot_reach_each_other_are_named_in_an_error(cluster, tmp_path):
    client, hosts = cluster
    (first, first_host), (second, second_host), *_ = hosts.items()
    table = make_persisted_table()
    with (
        ExitStack() as stack,
        pytest.raises(RankLostError, match="lost its connection") as exc_info,
    ):
        fit_with_fault(
            partial(stack.enter_context, first_host.block_route_to(second_host)), table, tmp_path
        )
    assert first in str(exc_info.value)
    assert second in str(exc_info.value)
    assert len(get_running_workers(client)) == 4
    check_result("ridge", JOBS["ridge"](dmlstats, table))


@pytest.mark.parametrize("make_table", [make_persisted_table, make_lazy_table])
def test_a_fit_completes_after_a_host_is_disconnected(cluster, tmp_path, make_table):
    client, hosts = cluster
    failing_address = get_running_workers(client)[-1]
    check_result("cov", fit_with_fault(hosts[failing_address].disconnect, make_table(), tmp_path))
    assert failing_address not in get_running_workers(client)
