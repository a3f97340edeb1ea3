"""Lazy partitions as keys of one Dask graph, and how they are computed and merged."""

from __future__ import annotations

import sys
from collections import Counter, UserDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from operator import itemgetter
from typing import Any
from uuid import uuid4

from dask import threaded
from dask.base import get_scheduler
from dask.callbacks import Callback
from dask.core import get
from dask.delayed import Delayed
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import Alias, DataNode, List, Task, TaskRef

from dmlstats._dask_internals import (
    count_finished_tasks,
    get_task_dependencies,
    is_future,
    is_task_cancelled,
    traverse,
)
from dmlstats._engine.core.progress import get_current_progress
from dmlstats._engine.core.resources import get_current_worker, get_default_client
from dmlstats._engine.inputs.table_types import Table, is_dask

# With fewer, some threads would idle for long at the end of a pass.
_MIN_TASKS_PER_THREAD = 8
# Enough for X, y and weights. A larger subgraph is work that the cluster should distribute.
_MAX_FUSED_READS, _MAX_FUSED_TASKS = 3, 16


@dataclass(frozen=True, eq=False, repr=False)  # Dask would print and hash all its tasks.
class Subgraph:
    """A partition's key with all the tasks that it needs, so that it can run anywhere."""

    key: Any
    tasks: dict[Any, Any]

    def compute(self) -> Any:
        return get(self.tasks, [self.key])[0]

    @property
    def is_fusible(self) -> bool:
        """Whether it is small and has only ordinary tasks. A shuffle has a class of its own."""
        nodes = self.tasks.values()
        read_count = sum(type(node) is Task and not node.dependencies for node in nodes)
        is_small = read_count <= _MAX_FUSED_READS and len(nodes) <= _MAX_FUSED_TASKS
        return is_small and set(map(type, nodes)) <= {Task, Alias, DataNode}


@dataclass(frozen=True)
class LazyPartitions:
    """The keys of a table's partitions, in order, and the graph that computes them."""

    graph: HighLevelGraph
    keys: list[Any]

    @classmethod
    def from_delayed(cls, partitions: Sequence[Delayed]) -> LazyPartitions:
        return cls(partitions[0].dask, [partition.key for partition in partitions])

    @classmethod
    def from_tasks(cls, tasks: Sequence[Any], *inputs: LazyPartitions) -> LazyPartitions:
        """Return the results of `tasks`, whose keys share a name, and which may use `inputs`."""
        name = tasks[0].key[0]
        base = HighLevelGraph.merge(*(partitions.graph for partitions in inputs))
        layers = {**base.layers, name: {task.key: task for task in tasks}}
        graph = HighLevelGraph(layers, {**base.dependencies, name: set(base.layers)})
        return cls(graph, [task.key for task in tasks])

    @classmethod
    def from_values(cls, values: Sequence[Any], purpose: str = "value") -> LazyPartitions:
        """Return one partition for each value. A cluster sends it to a worker only once."""
        name = create_unique_name(purpose)
        return cls.from_tasks([DataNode((name, i), value) for i, value in enumerate(values)])

    def map_each(self, functions: Sequence[Callable[[Any], Any]]) -> LazyPartitions:
        """Return `functions[i](partition)` for each partition i."""
        name, pairs = create_unique_name("each"), zip(functions, self.keys, strict=True)
        tasks = [Task((name, i), function, TaskRef(key)) for i, (function, key) in enumerate(pairs)]
        return LazyPartitions.from_tasks(tasks, self)

    def with_futures(self, tables: Sequence[Table]) -> LazyPartitions:
        """Return these partitions with the futures of `tables` in the graph, for a lazy result.

        `to_delayed` leaves none, so persisted data would be released when the caller drops it.
        """
        if "distributed" not in sys.modules:
            return self
        from distributed import futures_of

        futures = {future.key: future for future in futures_of(list(filter(is_dask, tables)))}
        if not futures:
            return self
        name, graph = create_unique_name("futures"), self.graph
        dependencies = {layer: {*inputs, name} for layer, inputs in graph.dependencies.items()}
        graph = HighLevelGraph({name: futures, **graph.layers}, {name: set(), **dependencies})
        return LazyPartitions(graph, self.keys)

    def persist(self, client: Any) -> LazyPartitions:
        """Start computing the partitions on a cluster, which keeps them and their lineage."""
        futures = client.get(self.graph, self.keys, sync=False)
        name, layer = self.keys[0][0], dict(zip(self.keys, futures, strict=True))
        return LazyPartitions(HighLevelGraph({name: layer}, {name: set()}), self.keys)

    def to_array(self, lengths: Sequence[float], meta: Any) -> Any:
        """Return the partitions as a Dask array. `meta` is such an array with no rows."""
        import dask.array as da

        name, row_shape = create_unique_name("array"), meta.shape[1:]
        keys: Any = [(name, index, *[0] * len(row_shape)) for index in range(len(self.keys))]
        graph = LazyPartitions.from_tasks(list(map(Alias, keys, self.keys)), self).graph
        return da.Array(graph, name, (tuple(lengths), *((size,) for size in row_shape)), meta=meta)

    def to_frame(
        self, meta: Any, divisions: Sequence[Any] | None = None, purpose: str = "frame"
    ) -> Any:
        """Return the partitions as a Dask DataFrame or Series. `meta` is one with no rows."""
        import dask.dataframe as dd

        divisions = tuple(divisions or [None] * (len(self.keys) + 1))
        graph = _UnhashedGraph(self.graph.to_dict())
        return dd.from_graph(graph, meta, divisions, self.keys, f"dmlstats-{purpose}")

    def compute_locally(self, on_result: Callable[[Any], None]) -> list[Any]:
        """Return the partitions from a local scheduler. `on_result` gets each, and may raise."""
        scheduler: Any = get_scheduler() or threaded.get
        graph = self.graph.cull(set(self.keys))
        return list(scheduler(graph, self.keys, **_create_callback_options(self.keys, on_result)))

    def reduce(self, merge: Callable[[list[Any]], Any], fan_in: int) -> Any:
        """Compute the partitions and merge them, in order, in a tree."""
        client, leaves = get_default_client(), self
        if client is not None:
            max_threads = len(self.keys) // (fan_in * _MIN_TASKS_PER_THREAD)
            is_batched = max_threads > 0 and max_threads >= sum(client.nthreads().values())
            leaves = self.fuse_tasks(merge, fan_in) if is_batched else self.fuse_tasks()
        name, keys = create_unique_name("merge"), leaves.keys
        tasks: list[Task] = []
        while len(keys) > 1 or not tasks:
            groups = [keys[start : start + fan_in] for start in range(0, len(keys), fan_in)]
            keys = [(name, len(tasks) + index) for index in range(len(groups))]
            for key, group in zip(keys, groups, strict=True):
                tasks.append(Task(key, merge, List(*map(TaskRef, group))))
        result = Delayed(keys[0], LazyPartitions.from_tasks(tasks, leaves).graph, layer=name)
        if get_current_worker() is None:
            batch_size = 1 if len(leaves.keys) == len(self.keys) else fan_in
            return result.compute(**self._track_progress(leaves.keys, batch_size, client))
        from distributed import worker_client

        with worker_client() as client:  # Gives up this task's thread, which the pass may need.
            return client.compute(result).result()

    def _track_progress(self, keys: list[Any], batch_size: int, client: Any) -> dict[str, Any]:
        """Make the progress bar count `keys`, and return the options for `compute`."""
        progress = get_current_progress()
        progress.total, progress.done = len(self.keys), 0

        def count_result(_: Any) -> None:
            progress.done += 1

        def query_scheduler(_: Any) -> None:
            progress.done = batch_size * client.run_on_scheduler(count_finished_tasks, keys[0])

        if progress.is_shown and client is None:
            return _create_callback_options(keys, count_result)
        progress.refresh = query_scheduler
        return {}

    def extract_subgraphs(self, max_uses: int = 1) -> list[Subgraph] | None:
        """Return each partition's subgraph, or None if a task is in more than `max_uses` of them.

        With `max_uses` above 1, any number may share a task without inputs, such as an open file.
        The result is also None if a task has annotations or needs a future.
        """
        layers = self.graph.layers.values()
        if any(layer.annotations for layer in layers):
            return None
        graph = {key: node for layer in layers for key, node in layer.items()}
        use_counts, get_inputs = Counter[Any](), partial(get_task_dependencies, graph)
        subgraphs = [Subgraph(key, {}) for key in self.keys]
        for subgraph in subgraphs:
            for key in traverse(subgraph.key, get_inputs):
                node = subgraph.tasks[key] = graph.get(key)
                use_counts[key] += 1
                if node is None or is_future(node.value if isinstance(node, DataNode) else node):
                    return None
                if use_counts[key] > max_uses and (max_uses == 1 or get_inputs(key)):
                    return None
        return subgraphs

    def fuse_tasks(
        self, merge: Callable[[list[Any]], Any] = itemgetter(0), batch_size: int = 1
    ) -> LazyPartitions:
        """Return one task for the merge of each `batch_size` partitions, if they share no work.

        A cluster's scheduler spends milliseconds on each task.
        """
        subgraphs = self.extract_subgraphs()
        if subgraphs is None or not all(subgraph.is_fusible for subgraph in subgraphs):
            return self
        name, starts = create_unique_name("read"), enumerate(range(0, len(subgraphs), batch_size))
        batches = {(name, i): subgraphs[j : j + batch_size] for i, j in starts}
        tasks = [Task(key, partial(_compute_batch, key, batches[key], merge)) for key in batches]
        return LazyPartitions.from_tasks(tasks)


def _compute_batch(key: Any, subgraphs: list[Subgraph], merge: Callable[[list[Any]], Any]) -> Any:
    """Compute `subgraphs` in turn, in the fused task `key`, and merge their results."""
    results, worker = [], get_current_worker()
    for subgraph in subgraphs:
        if worker is not None and is_task_cancelled(worker, key):
            raise RuntimeError(f"Task {key} was cancelled.")
        results.append(subgraph.compute())
    return merge(results)


class _UnhashedGraph(UserDict):
    """A graph that Dask need not hash, because the keys that are passed with it are unique."""

    def __dask_tokenize__(self) -> str:
        return "graph"


def _create_callback_options(
    keys: Sequence[Any], on_result: Callable[[Any], None]
) -> dict[str, Any]:
    """Return the options with which a local scheduler passes each key's result to `on_result`.

    A `Callback` context is global, so a computation in another thread could take it.
    """
    key_set = set(keys)

    def handle_result(key: Any, result: Any, *_: Any) -> None:
        if key in key_set:
            on_result(result)

    return {"callbacks": [*Callback.active, (None, None, None, handle_result, None)]}


def create_unique_name(purpose: str) -> str:
    return f"dmlstats-{purpose}-{uuid4().hex}"
