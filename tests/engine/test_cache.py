"""Iterative fits cache lazy input if it fits in memory."""

import gc
import os
import threading
import weakref
from contextlib import closing, contextmanager
from functools import partial
from types import SimpleNamespace

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from dmlstats._engine.dataset import Dataset
from dmlstats._engine.executors import partition_cache as cache
from dmlstats._engine.graph.alignment import AlignedTables
from dmlstats._engine.graph.map_partitions import override_config
from dmlstats._summaries.moments.mean_variance import Moments
from tests.dask_clusters import (
    get_scheduler_keys,
    get_worker_keys,
    start_local_client,
    use_client,
    wait_until,
)
from tests.input_formats import make_dask_frame, make_frame

PARTITION_COUNT, PASS_COUNT = 12, 4
VALUES = np.random.default_rng(0).normal(size=(PARTITION_COUNT * 500, 3))


def run_passes(rows, after_pass=lambda step: None):
    rows = rows.cache()
    for step in range(PASS_COUNT):
        moments = yield from rows.reduce(Moments.from_block, loss=1 / (step + 1))
        after_pass(step)
    return moments.mean


def read_partition(directory, index):
    with (directory / "reads").open("a") as log:
        log.write(f"{index}\n")
    return make_frame(VALUES[500 * index : 500 * (index + 1)].copy())


def make_logged_frame(directory):
    return dd.from_map(
        partial(read_partition, directory), range(PARTITION_COUNT), meta=make_frame(VALUES[:0])
    )


def count_reads(directory):
    return len((directory / "reads").read_text().split()) / PARTITION_COUNT


@pytest.fixture(params=["threads", "cluster"])
def any_scheduler(request):
    if request.param == "cluster":
        request.getfixturevalue("on_cluster")


def test_every_input_format_can_be_cached(input_format):
    X, y = input_format(np.c_[VALUES[:200], VALUES[200:400]], VALUES[:200, 0])
    assert_allclose(Dataset.from_arguments(X, y).run(run_passes)[:3], VALUES[:200].mean(axis=0))


@pytest.mark.parametrize(("cache", "read_count"), [("auto", 1), (False, PASS_COUNT)])
def test_lazy_input_that_fits_is_read_once(any_scheduler, tmp_path, cache, read_count):
    with dask.config.set({"dmlstats.cache": cache}):
        assert_allclose(
            Dataset.from_arguments(make_logged_frame(tmp_path)).run(run_passes), VALUES.mean(axis=0)
        )
    assert count_reads(tmp_path) == read_count


def test_input_that_does_not_fit_is_abandoned_early(tmp_path, monkeypatch):
    monkeypatch.setattr(
        "dmlstats._engine.executors.partition_cache.get_spare_memory", lambda _: VALUES.nbytes // 2
    )
    with dask.config.set(scheduler="sync"):
        assert_allclose(
            Dataset.from_arguments(make_logged_frame(tmp_path)).run(run_passes), VALUES.mean(axis=0)
        )
    assert count_reads(tmp_path) == pytest.approx(PASS_COUNT + 1 / PARTITION_COUNT)


@pytest.mark.parametrize("spare_bytes", [VALUES.nbytes, 10 * VALUES.nbytes])
def test_nothing_stays_on_the_cluster(on_cluster, tmp_path, monkeypatch, spare_bytes):
    monkeypatch.setattr(
        "dmlstats._engine.executors.partition_cache.get_cluster_spare_memory",
        lambda *_: spare_bytes,
    )
    monkeypatch.setattr(cache, "_last_releases", {})
    initial_keys = get_scheduler_keys(on_cluster)
    assert_allclose(
        Dataset.from_arguments(make_logged_frame(tmp_path)).run(run_passes), VALUES.mean(axis=0)
    )
    assert (count_reads(tmp_path) == 1) == (spare_bytes > VALUES.nbytes)
    wait_until(lambda: get_scheduler_keys(on_cluster) | get_worker_keys(on_cluster) <= initial_keys)


def test_a_failed_fit_releases_the_cache_while_its_traceback_is_referenced(on_cluster, tmp_path):
    initial_keys = get_scheduler_keys(on_cluster)
    with pytest.raises(ZeroDivisionError) as exception_info:
        Dataset.from_arguments(make_logged_frame(tmp_path)).run(
            partial(run_passes, after_pass=lambda step: 1 / (step - 2))
        )
    wait_until(lambda: get_scheduler_keys(on_cluster) <= initial_keys)
    assert exception_info.tb is not None


def test_an_interrupted_row_count_is_released_while_its_traceback_is_referenced(
    on_cluster, tmp_path, monkeypatch
):
    def interrupt_gather(futures):
        raise KeyboardInterrupt

    initial_keys = get_scheduler_keys(on_cluster)
    monkeypatch.setattr(cache.PartitionCache, "_get_spare_bytes", lambda *_: 0)
    partition_cache = cache.PartitionCache(AlignedTables([make_logged_frame(tmp_path)]), None)
    request = SimpleNamespace(is_multipass=True, uses_cache=True, needs_row_offsets=True)
    with monkeypatch.context() as patch:
        patch.setattr(on_cluster, "gather", interrupt_gather)
        with pytest.raises(KeyboardInterrupt) as exception_info:
            partition_cache.fill_if_useful([request])
    on_cluster.submit(int, pure=False).result()  # The scheduler has now received the count.
    wait_until(lambda: get_scheduler_keys(on_cluster) <= initial_keys)
    assert exception_info.tb is not None


def test_the_error_of_a_read_is_raised(any_scheduler):
    frame = dd.from_map(lambda i: make_frame(VALUES[: 6 // i]), [1, 0], meta=make_frame(VALUES[:0]))
    with pytest.raises(ZeroDivisionError):
        Dataset.from_arguments(frame).run(run_passes)


def test_the_cache_is_freed_without_the_garbage_collector():
    references = []

    def read_tracked(index):
        frame = make_frame(VALUES[index::2].copy())
        references.append(weakref.ref(frame))
        return frame

    gc.disable()
    try:
        Dataset.from_arguments(
            dd.from_map(read_tracked, range(2), meta=make_frame(VALUES[:0]))
        ).run(run_passes)
        assert [reference() for reference in references] == [None, None]
    finally:
        gc.enable()


def exit_once(flag_path, step):
    if step == 1 and not flag_path.exists():
        flag_path.touch()
        os._exit(1)


def test_a_worker_lost_between_passes_does_not_change_the_result(tmp_path):
    algorithm = partial(run_passes, after_pass=partial(exit_once, tmp_path / "died"))
    with start_local_client(2) as client, use_client(client):
        assert_allclose(
            Dataset.from_arguments(make_logged_frame(tmp_path)).run(algorithm), VALUES.mean(axis=0)
        )
    assert (tmp_path / "died").exists()


def test_an_invalid_cache_setting_is_named():
    with dask.config.set({"dmlstats.cache": "yes"}), pytest.raises(ValueError, match="cache must"):
        Dataset.from_arguments(VALUES).run(run_passes)


@contextmanager
def fill_cache(*arguments):
    data = Dataset.from_arguments(*arguments)
    with closing(cache.PartitionCache(data.tables, data.reader.selections)) as partition_cache:
        partition_cache.fill_if_useful(next(run_passes(data.rows)))
        yield partition_cache.partitions


def test_a_few_columns_do_not_keep_the_rest_in_memory():
    references = []

    def read_wide_partition(_):
        values = np.ones((500, 50))
        references.append(weakref.ref(values))
        return pd.DataFrame(values, copy=False)

    frame = dd.from_map(read_wide_partition, range(2), meta=pd.DataFrame(np.ones((0, 50))))
    with fill_cache(frame[[0, 1]], frame[2]) as partitions:
        gc.collect()
        assert (len(partitions), [reference() for reference in references]) == (2, [None, None])


def test_fits_in_other_threads_share_the_free_memory(monkeypatch):
    monkeypatch.setattr(cache, "_estimated_sizes", {"another fit": 2**60})
    with fill_cache(make_dask_frame((3000, 3000), make_frame(VALUES))) as partitions:
        assert not partitions


def test_a_cluster_without_workers_yet_caches_the_input(tmp_path):
    with start_local_client(0, processes=False) as client, dask.config.set(scheduler=client):
        threading.Timer(0.3, client.cluster.scale, [1]).start()
        assert_allclose(
            Dataset.from_arguments(make_logged_frame(tmp_path)).run(run_passes), VALUES.mean(axis=0)
        )
    assert count_reads(tmp_path) == 1


def test_overlapping_changes_of_a_setting_end_with_the_last():
    first, second = override_config("some-key", 1), override_config("some-key", 1)
    first.__enter__(), second.__enter__(), first.__exit__(None, None, None)
    assert dask.config.get("some-key") == 1
    second.__exit__(None, None, None)
    assert dask.config.get("some-key", None) is None


def test_the_next_fit_need_not_wait_for_workers_to_report_a_release(
    on_cluster, tmp_path, monkeypatch
):
    reports = iter([4 * VALUES.nbytes, 19 * VALUES.nbytes // 10])
    monkeypatch.setattr(cache, "get_cluster_spare_memory", lambda *_: next(reports))
    monkeypatch.setattr(cache, "_last_releases", {})
    monkeypatch.setattr(cache, "_REPORT_DELAY_SECONDS", np.inf)
    for _ in range(2):
        Dataset.from_arguments(make_logged_frame(tmp_path)).run(run_passes)
    assert count_reads(tmp_path) == 2
