"""Every use of the private API of Dask and distributed.

The scheduler plugin and the worker extension in `collectives` also use the state and the handlers
of their `Scheduler` and `Worker`, which is distributed's interface for extensions.

tests/engine/test_dask_internals.py has a test for each, which fails when a release changes it.
A `table` may be any value here. A `frame` is a Dask DataFrame or Series.

A shuffle's row order depends on thread timing, or on its input partitions, which Dask's optimizer
chooses anew for each set of columns. So two runs of one shuffle cannot be paired by position, and
much of this module finds the shuffles behind a collection: in its expression, graph or key names.
"""

import asyncio
import math
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache, partial
from importlib import import_module
from itertools import product
from operator import attrgetter
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from dask.core import get_dependencies
from dask.highlevelgraph import MaterializedLayer
from dask.task_spec import Alias, DataNode, Task

# Undocumented names that other modules import from this one, by the module that defines them.
_REEXPORTED_NAMES = {
    "dask.dataframe.utils": ["clear_known_categories"],
    "dask.hashing": ["hash_buffer"],
    "dask.layers": ["ArrayBlockIdDep", "ArraySliceDep"],
    "distributed.comm": ["connect"],
    "distributed.core": ["Status", "clean_exception", "error_message"],
    "distributed.protocol.serialize": ["ToPickle", "deserialize"],
    "distributed.scheduler": ["TaskState", "WorkerState", "heartbeat_interval"],
    "distributed.system": ["MEMORY_LIMIT"],
}

# Expression classes, by name.
_SHUFFLE_CLASSES = {"ShuffleBase", "BaseSetIndexSortValues", "HashJoinP2P", "BroadcastJoin"}
# These shuffle or not, depending on their partitions and options.
_OPTIONAL_SHUFFLE_CLASSES = {
    "Merge", "JoinRecursive", "ApplyConcatApply", "ShuffleReduce", "GroupByApply",
    "MaybeAlignPartitions",
}  # fmt: skip
_EXPENSIVE_CLASSES = _SHUFFLE_CLASSES | _OPTIONAL_SHUFFLE_CLASSES | {"MapPartitions", "Apply"}
_ROW_WISE_CLASSES = {"IO", "Elemwise", "Filter", "Query", "DropnaFrame"}
_SORT_CLASSES = {"SortValues", "SetIndex", "SetIndexBlockwise"}

# Tasks that Dask never fuses: of a shuffle through disk, through P2P and through tasks.
_SHUFFLE_KEY = re.compile(
    r"zpartd-|shuffle-barrier-|split-(stage-\d+-)?(task|simple)shuffle-|inter-broadcastjoin-"
)
# What is left of a shuffle in the fused name of its result. A merge drops a column of each side.
_SHUFFLE_RESULT_KEY = re.compile(r"sort_index|getitem-getitem-blockwisemerge")
# The sides of a split ("each") have a fixed order, and fitted neighbors ("group") order no queries.
_BOUNDARY_KEY = re.compile(r"dmlstats-(each|group)")
_SUBMISSION_POLL_SECONDS, _SUBMISSION_POLL_COUNT = 0.01, 500

# By a persisted collection's first future. Its history does not change.
_persisted_shuffles: WeakKeyDictionary[Any, frozenset[str]] = WeakKeyDictionary()


def __getattr__(name: str) -> Any:
    """Import one of `_REEXPORTED_NAMES` on first use, since importing distributed is slow."""
    for module, names in _REEXPORTED_NAMES.items():
        if name in names:
            return globals().setdefault(name, getattr(import_module(module), name))
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def traverse[T](
    start: T, get_inputs: Callable[[T], Iterable[T]], get_id: Callable[[T], Any] = lambda node: node
) -> Iterator[T]:
    """Yield each node that `start` reaches, once, before `get_inputs` is called on it."""
    stack, visited = [start], set()
    while stack:
        if (node_id := get_id(node := stack.pop())) not in visited:
            visited.add(node_id)
            yield node
            stack += get_inputs(node)


# Collections


def get_meta(table: Any) -> Any:
    """Return an example of a Dask collection's partitions, without rows, or else `table` itself."""
    return table._meta if _is_frame(table) or _is_array(table) else table


def _is_frame(table: Any) -> bool:
    return hasattr(type(table), "known_divisions")


def _is_array(table: Any) -> bool:
    return hasattr(type(table), "numblocks")


def is_future(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("distributed"), "Future", ()))


class GraphSource(NamedTuple):
    """The fixed graph, such as that of `persist`, from which a frame only selects columns."""

    name: str
    meta: Any
    graph: Mapping[Any, Any]
    keys: list[Any]


def get_graph_source(table: Any) -> GraphSource | None:
    node = _skip_projections(table)
    if type(node).__name__ == "DeferredFrame" and node.source.has_snapshot:
        node = node.source.get_snapshot().expr
    if type(node).__name__ != "FromGraph":
        return None
    return GraphSource(node._name, node._meta, node.operand("layer"), node.operand("keys"))


def _skip_projections(table: Any) -> Any:
    """Return the expression from which a frame only selects columns, or None for other tables."""
    node: Any = table.expr if _is_frame(table) else None
    while type(node).__name__ == "Projection":
        node = node.frame
    return node


def get_output_nodes(table: Any) -> tuple[list[Any], int]:
    """Return the graph values of all chunks, and how many of them make one partition.

    The list is empty unless the collection is one materialized layer, as after `persist`.
    """
    nodes, column_chunk_count = [], 1
    if (source := get_graph_source(table)) is not None:
        nodes = [source.graph[key] for key in source.keys if key in source.graph]
    elif _is_array(table) and len(layers := table.dask.layers) == 1:
        column_chunk_count = math.prod(table.numblocks[1:])
        if isinstance(layer := layers[table.name], MaterializedLayer):
            # Faster than `__dask_keys__`, which matters for a launch on a thousand partitions.
            keys = product([table.name], *map(range, table.numblocks))
            nodes = list(map(layer.mapping.get, keys))
    if DataNode in set(map(type, nodes)):
        nodes = [node.value if isinstance(node, DataNode) else node for node in nodes]
    return nodes, column_chunk_count


def get_task_dependencies(graph: Mapping[Any, Any], key: Any) -> Iterable[Any]:
    """Return the keys that a task refers to. Those of futures may be missing from `graph`."""
    node = graph[key]
    return node.dependencies if isinstance(node, Task | Alias) else get_dependencies(graph, key)


# The expressions of DataFrames


def _walk_row_sources(expression: Any, stop_name: str | None = None) -> Iterator[Any]:
    """Yield the expressions whose rows become those of `expression`, each before its inputs.

    Scalars and broadcast partitions are left out, and so is everything from `stop_name` down.
    """

    def get_inputs(node: Any) -> list[Any]:
        if len(inputs := [] if node._name == stop_name else node.dependencies()) < 2:
            return inputs
        tables = [other for other in inputs if other.ndim]
        return [other for other in tables if other.npartitions > 1] or tables

    nodes = traverse(expression, get_inputs, attrgetter("_name"))
    return (node for node in nodes if node._name != stop_name)


def _is_instance(node: Any, class_names: set[str]) -> bool:
    return any(base.__name__ in class_names for base in type(node).__mro__)


def _is_shuffle(node: Any) -> bool:
    """Return whether an expression moves rows between partitions, whatever its inputs do."""
    if _is_instance(node, _SHUFFLE_CLASSES):
        return any(other.npartitions > 1 for other in node.dependencies())
    if not _is_instance(node, _OPTIONAL_SHUFFLE_CLASSES) or (lowered := node._lower()) is None:
        return False
    old_names = {other._name for other in node.walk()}
    return any(_is_shuffle(other) for other in lowered.walk() if other._name not in old_names)


def has_shuffle_expression(table: Any, stop_name: str | None = None) -> bool:
    """Return whether a frame's rows come from a shuffle that is not yet a graph of tasks."""
    return _is_frame(table) and any(map(_is_shuffle, _walk_row_sources(table.expr, stop_name)))


def is_expensive_to_compute(table: Any) -> bool:
    """Return whether the rows come from a join, shuffle, aggregation or a frame's user function."""
    nodes = _walk_row_sources(table.expr) if _is_frame(table) else ()
    has_expensive_node = any(_is_instance(node, _EXPENSIVE_CLASSES) for node in nodes)
    return has_expensive_node or bool(find_graph_shuffles(table))


def find_common_shuffle(frames: Sequence[Any]) -> Any:
    """Return the last frame from which all `frames` derive without a further shuffle, or None."""
    from dask.dataframe.dask_expr import new_collection

    for node in _walk_row_sources(frames[0].expr):
        if not any(has_shuffle_expression(frame, node._name) for frame in frames):
            return new_collection(node)
    return None


def find_selected_columns(ancestor: Any, frames: Sequence[Any]) -> set[Any] | None:
    """Return the columns that `frames` select from `ancestor`, or None if any uses it whole."""
    name = ancestor.expr._name
    consumers = [
        node
        for frame in frames
        for node in frame.expr.walk()
        if any(other._name == name for other in node.dependencies())
    ]
    is_used_whole = any(frame.expr._name == name for frame in frames)
    if is_used_whole or any(type(node).__name__ != "Projection" for node in consumers):
        return None
    return {label for node in consumers for label in node.columns}


def replace_ancestor(frame: Any, ancestor: Any, replacement: Any) -> Any:
    return type(frame)(frame.expr.substitute(ancestor.expr, replacement.expr))


def replace_disk_shuffles(frame: Any) -> Any:
    """Return `frame` with task shuffles in place of those whose method is set to "disk"."""
    for node, name in product(frame.expr.walk(), ("shuffle_method", "method")):
        with suppress(ValueError, IndexError):  # The node has no such operand.
            if isinstance(method := node.operand(name), str) and method == "disk":
                changed = node.substitute_parameters({name: "tasks"})
                return replace_disk_shuffles(type(frame)(frame.expr.substitute(node, changed)))
    return frame


def _find_nodes(table: Any, *class_names: str) -> list[Any]:
    nodes = table.expr.walk() if _is_frame(table) else ()
    return [node for node in nodes if type(node).__name__ in class_names]


def is_repartitioned_by_size(frame: Any) -> bool:
    return any(node.operand("partition_size") for node in _find_nodes(frame, "Repartition"))


def is_partitioned_by_quantiles(frame: Any) -> bool:
    return bool(_find_nodes(frame, "SetIndex", "SortValues"))


def get_unsorted_source_meta(frame: Any) -> Any:
    """Return the meta of the source of a frame's rows, or None if they were sorted since."""
    node = frame.expr
    # The first operand gives the rows. The others may be statistics or lookup tables.
    while type(node).__name__ not in _SORT_CLASSES and (operands := node.dependencies()):
        node = operands[0]
    return None if node.dependencies() else node._meta


# Frames whose partitions are deferred


def create_deferred_frame(source: Any, meta: Any) -> Any:
    """Return a frame that calls `source.get_snapshot()` only once Dask needs its partitions."""
    from dask.dataframe.dask_expr import new_collection

    return new_collection(_define_deferred_class()(source, meta))


@cache  # Importing `dask.dataframe` is slow.
def _define_deferred_class() -> type:
    from dask.dataframe.dask_expr._expr import Expr

    class DeferredFrame(Expr):
        _parameters = ["source", "meta"]  # noqa: RUF012

        @property
        def _meta(self) -> Any:
            return self.operand("meta")

        def _lower(self) -> Any:
            return self.source.get_snapshot().expr

        _simplify_down = _lower

        def _divisions(self) -> tuple[Any, ...]:
            return self._lower().divisions

        def __dask_tokenize__(self) -> str:
            return self.source.token

        def __reduce__(self) -> Any:
            return self._lower().__reduce__()

    return DeferredFrame


def get_deferred_source(table: Any) -> Any:
    """Return the source of a deferred frame or of a selection of its columns, or else None."""
    node = _skip_projections(table)
    return node.source if type(node).__name__ == "DeferredFrame" else None


def find_deferred_sources(table: Any) -> set[Any]:
    """Return the sources of all the deferred frames from which a table is computed."""
    return {node.source for node in _find_nodes(table, "DeferredFrame")}


# Task graphs


def iterate_source_names(array: Any) -> Iterator[str]:
    """Yield the names of the layers and tasks whose rows become those of a Dask array."""

    def get_inputs(name: str) -> Iterable[str]:
        layer, inputs = array.dask.layers.get(name), array.dask.dependencies.get(name, set())
        if layer is not None and not inputs and layer.is_materialized():
            # An array that was taken from a frame has the frame's whole graph in one layer.
            return set(map(_get_name, layer))
        # Of a blockwise operation's inputs, the one with most row blocks gives the rows.
        blocks = {n: size[:1] for n, size in getattr(layer, "numblocks", {}).items() if n in inputs}
        return [max(blocks, key=blocks.__getitem__)] if blocks else inputs

    return traverse(array.name, get_inputs)


def has_disk_shuffle(table: Any) -> bool:
    """Return whether a collection or a `HighLevelGraph` has a disk shuffle that is lowered."""
    if _is_array(table) or hasattr(type(table), "cull_layers"):
        layers = _get_materialized_layers(table.dask if _is_array(table) else table)
        return any(_get_name(key).startswith("zpartd-") for layer in layers for key in layer)
    return bool(_find_nodes(table, "DiskShuffle"))


def will_shuffle_through_disk(table: Any) -> bool:
    """Return whether a frame's rows come from a shuffle that the current settings lower to disk."""
    return has_shuffle_expression(table) and has_disk_shuffle(table.optimize(fuse=False))


def will_merge_files(table: Any) -> bool:
    """Return whether Dask's optimizer will read several files as one partition of a later step."""
    if not _is_frame(table):
        return False
    # Dask merges files only for a read that another step follows.
    step = table.map_partitions(len, meta=get_meta(table))
    return bool(_find_nodes(step.optimize(fuse=False), "FusedIO", "FusedParquetIO"))


def depends_on_file_merging(frame: Any) -> bool:
    """Return whether merging files can change a step's result, as for `sample` or `repartition`."""
    nodes = _walk_row_sources(frame.expr)
    is_row_wise = all(_is_instance(node, _ROW_WISE_CLASSES) for node in nodes)
    return not is_row_wise and will_merge_files(frame)


def record_source_frame(graph_frame: Any, source: Any) -> None:
    """Record that `graph_frame`, a result of `from_graph`, has the tasks of the frame `source`."""
    graph_frame.expr.operand("layer").source_frame = source


def restore_source_frames(table: Any) -> Any:
    """Return `table` with each frame from `record_source_frame` in place of its tasks."""
    for node in _find_nodes(table, "FromGraph"):
        if (source := getattr(node.operand("layer"), "source_frame", None)) is not None:
            table = type(table)(table.expr.substitute(node, source.expr))
    return table


def find_graph_shuffles(table: Any) -> frozenset[str]:
    """Return the names of the shuffles that are already tasks in the table's graph."""
    shuffles: set[str] = set()
    for graph, first_key, last_key in _iterate_graphs(table):
        names = {_get_name(key) for layer in _get_materialized_layers(graph) for key in layer}
        if any(map(_SHUFFLE_KEY.match, names)):
            shuffles |= _trace_shuffles(partial(get_dependencies, dict(graph)), first_key, last_key)
    return frozenset(shuffles)


def find_persisted_sources(table: Any) -> dict[str, Mapping[Any, Any]]:
    """Return the layers of the persisted collections that the table is made from, by key name."""
    sources = {}
    for graph, _, _ in _iterate_graphs(table):
        for layer in filter(None, _get_materialized_layers(graph)):
            # An array that was taken from a frame has the frame's whole graph in one layer.
            for name, key in {_get_name(key): key for key in layer}.items():
                is_stored = not isinstance(layer[key], Task | Alias)
                if is_future(layer[key]) or (is_stored and _SHUFFLE_RESULT_KEY.search(name)):
                    sources[name] = layer
    return sources


def _trace_shuffles(
    get_inputs: Callable[[Any], Iterable[Any]], first_key: Any, last_key: Any
) -> frozenset[str]:
    """Return the last shuffles on the path to the partition `first_key`.

    Tasks that `last_key` needs too are skipped: a shuffle behind one is broadcast, as for a mean.
    """

    def get_ordering_inputs(shared_keys: set[Any], key: Any) -> Iterable[Any]:
        is_last = _SHUFFLE_KEY.match(name := _get_name(key)) or _BOUNDARY_KEY.search(name)
        return () if is_last or key in shared_keys else get_inputs(key)

    shared = (
        () if first_key == last_key else traverse(last_key, partial(get_ordering_inputs, set()))
    )
    keys = traverse(first_key, partial(get_ordering_inputs, set(shared)))
    return frozenset(filter(_SHUFFLE_KEY.match, map(_get_name, keys)))


def _iterate_graphs(table: Any) -> Iterator[tuple[Mapping[Any, Any], Any, Any]]:
    """Yield each task graph that holds the table's rows, with its first and last partitions."""
    if _is_array(table):
        last_block = [block_count - 1 for block_count in table.numblocks]
        yield table.dask, (table.name, *[0] * table.ndim), (table.name, *last_block)
    for node in _walk_row_sources(table.expr) if _is_frame(table) else ():
        if type(node).__name__ == "FromGraph":
            graph, keys = node.operand("layer"), node.operand("keys")
        elif type(node).__name__ == "FromDelayed":
            graph, keys = node.__dask_graph__(), node.__dask_keys__()
        else:
            continue
        if keys := [key for key in keys if key in graph]:
            yield graph, keys[0], keys[-1]


def _get_materialized_layers(graph: Any) -> list[Mapping[Any, Any]]:
    if not hasattr(graph, "layers"):
        return [graph]
    return [layer for layer in graph.layers.values() if layer.is_materialized()]


def _get_name(key: Any) -> str:
    return str(key[0] if isinstance(key, tuple) else key)


# The scheduler's state


def find_persisted_shuffles(sources: Mapping[str, Mapping[Any, Any]]) -> frozenset[str]:
    """Return the names of the shuffles that produced the result of `find_persisted_sources`.

    A scheduler retains their tasks. Without one, only a trace in the key name is left.
    """
    shuffles: set[str] = set()
    for name, layer in sources.items():
        key = next(key for key in layer if _get_name(key) == name)
        if not is_future(future := layer[key]):
            shuffles.add(name)
            continue
        # A closed client has no scheduler, which the computation reports.
        if (
            future not in _persisted_shuffles
            and (client := _get_client(future)).scheduler is not None
        ):
            # The scheduler knows the futures' own keys, which can differ from the graph's.
            keys = sorted(key for key in layer if _get_name(key) == name and is_future(layer[key]))
            ends = layer[keys[0]].key, layer[keys[-1]].key
            _persisted_shuffles[future] = client.run_on_scheduler(_trace_on_scheduler, *ends)
        shuffles |= _persisted_shuffles.get(future, set())
    return frozenset(shuffles)


async def _trace_on_scheduler(first_key: Any, last_key: Any, dask_scheduler: Any) -> frozenset[str]:
    tasks = dask_scheduler.tasks
    # `persist` returns before the scheduler has its graph.
    for _ in range(_SUBMISSION_POLL_COUNT):
        if all(key in tasks and tasks[key].state != "released" for key in (first_key, last_key)):
            return _trace_shuffles(
                lambda key: [task.key for task in tasks[key].dependencies], first_key, last_key
            )
        await asyncio.sleep(_SUBMISSION_POLL_SECONDS)
    return frozenset()


def has_persisted_ancestor(sources: Mapping[str, Mapping[Any, Any]]) -> bool:
    """Return whether a cluster holds another collection between a source and its last shuffle."""
    return any(
        _get_client(future).run_on_scheduler(_has_ancestor_with_client, future.key)
        for layer in sources.values()
        if is_future(future := next(iter(layer.values())))
    )


def _has_ancestor_with_client(key: Any, dask_scheduler: Any) -> bool:
    def get_inputs(task: Any) -> list[Any]:
        return [
            other for other in task.dependencies if not _SHUFFLE_KEY.match(_get_name(other.key))
        ]

    tasks = traverse(dask_scheduler.tasks[key], get_inputs)
    return any(task.who_wants and task.key != key for task in tasks)


def _get_client(future: Any) -> Any:
    """Return a future's client. A future that was unpickled in a task has none of its own."""
    from distributed import get_client

    return future.client or get_client()


def count_finished_tasks(key: Any, dask_scheduler: Any) -> int:
    """Return how many tasks in the group of `key` have run. Call it with `run_on_scheduler`."""
    from distributed.utils import key_split_group

    states = dask_scheduler.task_groups[key_split_group(key)].states
    return states["memory"] + states["released"] + states["forgotten"]


# A worker's state


def is_task_cancelled(worker: Any, key: Any) -> bool:
    task = worker.state.tasks.get(key)
    return task is not None and task.state == "cancelled"


def get_worker_thread_count(worker: Any) -> int:
    return worker.state.nthreads


def get_worker_memory_limit(worker: Any) -> int | None:
    return worker.memory_manager.memory_limit


def get_unspilled_data(worker: Any) -> Mapping[Any, Any]:
    """Return the in-memory half of `worker.data`. Only that is safe to read off the event loop."""
    return worker.data if type(worker.data) is dict else getattr(worker.data, "memory", {})


def get_gpu_result_bytes(worker: Any) -> int:
    """Return the size of a dask-cuda worker's task results on the GPU."""
    try:
        return worker.data.device_buffer.fast.total_weight
    except AttributeError:  # With spilling disabled, host and GPU results are counted together.
        return worker.state.nbytes


def detach_socket(comm: Any) -> Any:
    """Close a TCP or TLS connection without pending data, and return its socket, still open."""
    stream = comm.stream
    stream.close_fd = lambda: None
    comm.abort()
    return stream.socket


def list_local_workers() -> list[Any]:
    """Return the workers in this process, whichever thread calls."""
    worker_class = getattr(sys.modules.get("distributed"), "Worker", None)
    return list(worker_class._instances) if worker_class else []
