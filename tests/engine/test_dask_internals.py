"""Each use of the private API of Dask and distributed, which a new release may change."""

import asyncio
import pickle
import re
from pathlib import Path

import dask.array as da
import dask.dataframe as dd
import numpy as np
import polars as pl
import pytest
from dask.task_spec import Task, TaskRef
from distributed import Event, wait
from distributed.comm import connect, listen

from dmlstats import _dask_internals as internals
from dmlstats._engine.inputs.table_types import as_table
from tests.dask_clusters import start_local_client, wait_until
from tests.engine.shuffled_frames import FRAME, LOOKUP, SHUFFLES


def find_persisted_shuffles(table):
    return internals.find_persisted_shuffles(internals.find_persisted_sources(table))


def test_dask_has_every_class_that_is_matched_by_name():
    names, classes = set(), [dd.dask_expr._expr.Expr]
    while classes:
        names.add((expression_class := classes.pop()).__name__)
        classes += expression_class.__subclasses__()
    assert names >= internals._EXPENSIVE_CLASSES | internals._SORT_CLASSES
    assert names >= {"FromGraph", "FromDelayed", "Projection", "DiskShuffle", "Repartition"}
    assert names >= {"FusedIO", "FusedParquetIO"}


def test_a_deferred_frame_takes_its_snapshot_only_for_partitions():
    column = as_table(pl.LazyFrame({"a": [1, 2], "b": [3, 4]}), "X")["b"]
    source = internals.get_deferred_source(column)
    assert internals.get_deferred_source(doubled := 2 * column) is None
    assert internals.find_deferred_sources(doubled) == {source}
    assert not source.has_snapshot
    assert doubled.compute().tolist() == [6, 8]
    assert pickle.loads(pickle.dumps(column)).compute().tolist() == [3, 4]


@pytest.mark.parametrize("shuffle", SHUFFLES)
def test_a_shuffle_is_found_in_expressions_and_graphs(source, shuffle):
    frame = SHUFFLES[shuffle](source)
    assert internals.has_shuffle_expression(frame)
    assert internals.has_shuffle_expression(frame.optimize())
    array = frame.y.values
    assert (names := internals.find_graph_shuffles(array))
    assert internals.find_graph_shuffles(dd.from_dask_array(array + 1)) == names
    assert internals.find_graph_shuffles(dd.from_delayed(frame.to_delayed(), meta=frame._meta))


@pytest.mark.parametrize("shuffle", ["merge", "set_index", "shuffle", "task shuffle"])
@pytest.mark.usefixtures("on_cluster")
def test_the_scheduler_knows_the_shuffle_of_a_persisted_collection(shuffle):
    frame = SHUFFLES[shuffle](dd.from_pandas(FRAME, 6)).persist()
    assert (names := find_persisted_shuffles(frame))
    assert find_persisted_shuffles(frame.y.values.persist()) == names


def test_a_shuffle_is_traced_from_futures_under_other_keys(on_cluster):
    array = SHUFFLES["shuffle"](dd.from_pandas(FRAME, 6)).y.values.persist()
    graph = {("alias", index): future for index, future in enumerate(on_cluster.futures_of(array))}
    alias = da.Array(graph, "alias", array.chunks, meta=array._meta)
    assert (names := find_persisted_shuffles(alias))
    assert names == find_persisted_shuffles(array)


@pytest.mark.parametrize("shuffle", ["merge", "set_index"])
def test_a_locally_persisted_frame_has_its_shuffle_in_its_key_name(shuffle):
    assert find_persisted_shuffles(SHUFFLES[shuffle](dd.from_pandas(FRAME, 6)).y.persist())


def test_operations_that_keep_the_row_order_are_not_shuffles(source):
    for frame in (
        source.merge(LOOKUP),
        source.assign(y=source.y * 2).dropna(),
        source[source.a > 0].repartition(npartitions=2),
        source.groupby("key").sum(),
    ):
        assert not internals.has_shuffle_expression(frame)
        assert not internals.find_graph_shuffles(frame.y.values)
        assert not find_persisted_shuffles(frame.y.persist())


def test_no_other_module_uses_private_names():
    pattern = re.compile(
        r"from (distributed\.|dask\.(_|layers|hashing|dataframe\.))"
        r"|\._meta\b|worker\.(state|memory_manager)\b|\._instances\b"
        r"|(?<!\bfactor)(?<!\bast)(?<!\bnode)\.expr\b"  # Those three are not Dask's.
    )
    paths = Path(internals.__file__).parent.rglob("*.py")
    assert [path.name for path in paths if pattern.search(path.read_text())] == [
        "_dask_internals.py"
    ]


def test_every_reexported_name_exists():
    for names in internals._REEXPORTED_NAMES.values():
        assert all(getattr(internals, name) for name in names)


def test_a_collection_has_a_meta_without_rows():
    frame = dd.from_pandas(FRAME, 3)
    for table in (frame, frame.y, frame.index, frame.values):
        assert len(internals.get_meta(table)) == 0
    assert internals.get_meta(FRAME) is FRAME


def test_a_persisted_collection_is_one_layer_of_its_partitions():
    frame = dd.from_pandas(FRAME, 3).map_partitions(abs).persist()
    names = {internals.get_graph_source(table).name for table in (frame.y, frame[["a", "y"]].a)}
    assert len(names) == 1
    assert internals.get_graph_source(frame + 1) is None
    assert list(map(len, internals.get_output_nodes(frame.y)[0])) == [200] * 3
    nodes, column_chunk_count = internals.get_output_nodes(da.ones((4, 6), chunks=2).persist())
    assert ([node.shape for node in nodes], column_chunk_count) == ([(2, 2)] * 6, 3)
    assert internals.get_output_nodes(da.ones(4) + 1)[0] == []


def test_dependencies_are_read_from_both_task_formats():
    graph = {"a": 1, "b": (abs, "a"), "c": Task("c", abs, TaskRef("future"))}
    dependencies = [set(internals.get_task_dependencies(graph, key)) for key in graph]
    assert dependencies == [set(), {"a"}, {"future"}]


def test_a_common_shuffle_is_found_and_replaced():
    frame = SHUFFLES["shuffle"](unshuffled := dd.from_pandas(FRAME, 3))
    frames = [frame[["a", "b"]] * 2, frame.y]
    ancestor = internals.find_common_shuffle(frames)
    assert internals.find_selected_columns(ancestor, frames) == {"a", "b", "y"}
    assert internals.find_selected_columns(ancestor, [frame, frame.y]) is None
    assert internals.replace_ancestor(frame.y, ancestor, unshuffled).compute().equals(FRAME.y)
    assert internals.find_common_shuffle([frame, unshuffled.shuffle("a")]) is None


def test_a_disk_shuffle_is_found_and_replaced():
    frame = dd.from_pandas(FRAME, 3).shuffle("key", shuffle_method="disk")
    for table in (frame.optimize(fuse=False), frame.values, frame.values.dask):
        assert internals.has_disk_shuffle(table)
    assert not internals.has_disk_shuffle(internals.replace_disk_shuffles(frame).values)


def test_partitions_that_depend_on_the_columns_are_recognized():
    frame = dd.from_pandas(FRAME, 3)
    assert internals.is_repartitioned_by_size(frame.repartition(partition_size="1kB").y)
    assert not internals.is_repartitioned_by_size(frame.repartition(npartitions=2))
    assert internals.is_partitioned_by_quantiles(frame.set_index("a").y)
    assert not internals.is_partitioned_by_quantiles(frame)


def test_joins_and_user_functions_are_expensive():
    frame = dd.from_pandas(FRAME, 3)
    for table in (frame.merge(LOOKUP), frame.map_partitions(abs), frame.shuffle("key").values):
        assert internals.is_expensive_to_compute(table)
    assert not internals.is_expensive_to_compute(frame.dropna() - frame.a.mean())


def test_the_source_expression_of_the_rows_is_identified():
    frame = dd.from_pandas(FRAME, 3)
    assert list(internals.get_unsorted_source_meta(frame.dropna().y)) == list(FRAME)
    assert internals.get_unsorted_source_meta(frame.sort_values("a")) is None
    rows, shift = da.ones((6, 2), chunks=2), da.zeros((1, 2))
    names = set(internals.iterate_source_names(rows - shift))
    assert rows.name in names
    assert shift.name not in names


def test_the_scheduler_knows_persisted_ancestors_and_finished_tasks(on_cluster):
    frame = SHUFFLES["shuffle"](dd.from_pandas(FRAME, 3)).persist()
    wait(column := (frame.y + 1).persist())
    assert internals.has_persisted_ancestor(internals.find_persisted_sources(column))
    assert not internals.has_persisted_ancestor(internals.find_persisted_sources(frame))
    key = on_cluster.futures_of(column)[0].key
    assert on_cluster.run_on_scheduler(internals.count_finished_tasks, key) == 3


def test_a_detached_socket_outlives_its_connection():
    async def detach_both_ends():
        accepted = asyncio.Queue()

        async def accept(comm):
            accepted.put_nowait(internals.detach_socket(comm))

        async with listen("tcp://127.0.0.1:0", accept) as listener:
            comm = await connect(listener.contact_address)
            return comm, internals.detach_socket(comm), await accepted.get()

    comm, sender, receiver = asyncio.run(detach_both_ends())
    with sender, receiver:
        sender.send(b"x")
        receiver.settimeout(30)
        assert (comm.closed(), receiver.recv(1)) == (True, b"x")


def test_the_state_of_a_worker_is_read():
    def wait_for_event():
        Event("started").set()
        Event("finish").wait(30)

    with start_local_client(1, processes=False) as client:
        worker = next(iter(client.cluster.workers.values()))
        assert worker in internals.list_local_workers()
        assert internals.get_worker_thread_count(worker) == client.nthreads()[worker.address]
        limit = client.scheduler_info()["workers"][worker.address]["memory_limit"]
        assert internals.get_worker_memory_limit(worker) == limit
        (stored := client.submit(np.ones, 100)).result()
        assert stored.key in internals.get_unspilled_data(worker)
        assert internals.get_gpu_result_bytes(worker) == 800
        future = client.submit(wait_for_event)
        Event("started", client).wait(30)
        assert not internals.is_task_cancelled(worker, future.key)
        future.cancel()
        wait_until(lambda: internals.is_task_cancelled(worker, future.key))
        Event("finish", client).set()
