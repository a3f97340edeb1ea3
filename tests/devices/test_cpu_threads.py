import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
from numpy.testing import assert_array_equal
from threadpoolctl import threadpool_info, threadpool_limits

import dmlstats
from dmlstats.devices.cpu.threads import limit_blas_to_one_thread, run_in_order
from dmlstats.linear_model import LinearRegression


def test_results_do_not_depend_on_the_number_of_threads(rng, two_threads):
    X = rng.random((300_000, 16), "f4")
    results = []
    for n in (1, 2, 5):
        dmlstats.set_num_threads(n)
        assert dmlstats.get_num_threads() == n
        results.append(dmlstats.stats.cov(X))
    assert_array_equal(results[1:], [results[0]] * 2)


@pytest.mark.parametrize("n", [0, -1, 1.5, "2", True])
def test_an_invalid_thread_count_raises(n):
    with pytest.raises(ValueError, match="an integer of at least 1"):
        dmlstats.set_num_threads(n)


def test_jobs_return_in_order_within_the_thread_limit():
    barrier, running, concurrency_samples = threading.Barrier(3, timeout=30), set(), []

    def run_job(index):
        running.add(index)
        barrier.wait()
        concurrency_samples.append(len(running))
        time.sleep(0.002 * (2 - index % 3))
        running.remove(index)
        return index

    assert list(run_in_order((partial(run_job, i) for i in range(12)), 3)) == list(range(12))
    assert max(concurrency_samples) == 3


def test_an_error_stops_further_jobs():
    started = []

    def run_job(index):
        started.append(index)
        return 1 / index

    with pytest.raises(ZeroDivisionError):
        list(run_in_order((partial(run_job, i) for i in range(1000)), 2))
    assert len(started) < 10


def test_the_blas_thread_count_is_restored_after_a_qr(rng, two_threads):
    X = rng.normal(size=(300_000, 8))
    X[:, 1] = X[:, 0]
    before = [library["num_threads"] for library in threadpool_info()]
    assert LinearRegression().fit(X, X[:, 2]).rank_ == 7
    assert [library["num_threads"] for library in threadpool_info()] == before


def test_the_blas_limit_is_restored_if_another_thread_exits_last():
    def get_limits():
        return [item["num_threads"] for item in threadpool_info() if item["user_api"] == "blas"]

    first, second = limit_blas_to_one_thread(), limit_blas_to_one_thread()
    original_limits = get_limits()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(first.__enter__).result()
        with second:
            pool.submit(first.__exit__, None, None, None).result()
            assert set(get_limits()) == {1}
        assert get_limits() == original_limits
        with threadpool_limits(3, "blas"):  # The pool's thread no longer controls OpenBLAS.
            assert set(get_limits()) == {3}
