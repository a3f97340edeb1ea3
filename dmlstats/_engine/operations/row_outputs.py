"""Results with one row for each row of the input: eager in memory, and lazy on Dask."""

from __future__ import annotations

from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np
import pandas as pd
import pyarrow

from dmlstats._dask_internals import get_meta
from dmlstats._engine.core.resources import (
    check_memory_limit,
    get_current_worker,
    get_memory_limit,
    get_thread_budget,
    select_working_device,
)
from dmlstats._engine.dataset import Dataset
from dmlstats._engine.executors.block_scheduler import map_block_tasks
from dmlstats._engine.executors.local_pass import make_no_rows_error
from dmlstats._engine.graph.map_partitions import get_known_lengths, map_to_array, map_to_frame
from dmlstats._engine.graph.row_order import mark_array, set_meta_mark
from dmlstats._engine.graph.shared_function import SharedFunction
from dmlstats._engine.inputs.block_reader import (
    BlockChunks,
    BlockReader,
    BlockTask,
    count_whole_table_transforms,
)
from dmlstats._engine.inputs.column_conversion import concat_sparse_panels
from dmlstats._engine.inputs.column_ops import columns_to_frame
from dmlstats._engine.inputs.table_types import create_empty_frame, is_dask, is_dask_array
from dmlstats._engine.operations.query_results import (
    check_stable_order,
    convert_query_result,
    export_frames,
)
from dmlstats._summaries.core.block import Block
from dmlstats.devices import Device, cpu_device, device_of
from dmlstats.devices.columns import Array, is_column_major
from dmlstats.devices.csr_view import SparsePanel

# Partitions are sized for their own columns, and not for an output that is this many times wider.
_WIDE_OUTPUT_RATIO = 8
Transforms = tuple[Callable[[Block], Block], ...]


@dataclass(frozen=True)
class TransformChain:
    """Calls `function` on a block after `transforms`, which may move it to the host."""

    transforms: Transforms
    function: Callable[..., Any]

    def __call__(self, block: Block, out: Array | None = None) -> Any:
        for transform in self.transforms:
            block = transform(block)
        if out is None:
            return self.function(block)
        if block.device.holds(out):
            return self.function(block, out)
        host_output = np.empty(out.shape, out.dtype, "F" if is_column_major(out) else "C")
        self.function(block, host_output)
        return device_of(out).copy(host_output, out)


@dataclass(frozen=True)
class Output:
    """The dense rows that `write(block, out)` writes. A `flat` output has one dimension.

    With `labels`, `write` writes indexes into them, and the result holds the labels.
    """

    write: Callable[[Block, Array], None]
    n_columns: int
    dtype: np.dtype
    flat: bool = False
    labels: np.ndarray | None = None

    def compute_block(self, block: Block) -> Array:
        """Return what `write` writes for a block, in a new array on its device."""
        out = block.device.allocate((block.X.n_rows, self.n_columns), self.dtype, "F")
        if len(out):
            self.write(block, out)
        return out

    def prepend_transforms(self, transforms: Transforms) -> Output:
        return replace(self, write=TransformChain(transforms, self.write)) if transforms else self

    def compute_array(self, reader: BlockReader, index: int | None, *partitions: Any) -> Array:
        tasks, X = _create_block_tasks(reader, index, partitions), partitions[0]
        storage_device, shape = tasks[0].storage_device, (tasks[-1].rows.stop, self.n_columns)
        # The result has the layout of the input, and a frame is column-major.
        is_frame = isinstance(X, pd.DataFrame | pyarrow.Table)
        by_columns = is_frame or (storage_device.holds(X) and is_column_major(X))
        # It returns to the storage device, through the host if another device does the work.
        device = storage_device if tasks[0].device is storage_device else cpu_device()
        if device.type == "cpu":
            _check_output_size(shape, np.dtype(self.dtype), reader.X.n_columns)
        out = device.allocate(shape, self.dtype, "F" if by_columns else "C")

        def write_block(block: Block, task: BlockTask) -> None:
            with task.device.staged_output(out[task.rows]) as staged:
                self.write(block, staged)

        list(map_block_tasks(tasks if len(out) else [], write_block))
        return self._finalize(out, storage_device)

    def create_empty_array(self, device: Device) -> Array:
        return self._finalize(np.empty((0, self.n_columns), self.dtype), device)

    def compute_frame(
        self, reader: BlockReader, names: list[Any], index: int | None, *partitions: Any
    ) -> Any:
        values = self.compute_array(reader, index, *partitions)
        result = _wrap_in_pandas(values, names) if len(values) else self.create_empty_frame(names)
        if not isinstance(partitions[0], pyarrow.Table):
            result.index = partitions[0].index
        return result

    def create_empty_frame(self, names: list[Any]) -> Any:
        # From one row, because pandas infers its string dtype only from values.
        row = np.zeros((1, self.n_columns), self.dtype)
        return _wrap_in_pandas(self._finalize(row, cpu_device()), names).iloc[:0]

    def _finalize(self, out: Array, storage_device: Device) -> Array:
        """Return the result for `out`: on `storage_device`, unless its labels are not numbers."""
        out, device, labels = out[:, 0] if self.flat else out, device_of(out), self.labels
        if labels is None or (labels.dtype == np.intp and (labels == np.arange(len(labels))).all()):
            return storage_device.to_device(out)
        if labels.dtype.kind not in "biuf":
            return labels[device.to_host(out)]
        if device.type == "cpu":
            return storage_device.to_device(labels[out])
        # Allocated on the caller's stream, since CuPy reuses memory in that stream's order.
        result = device.allocate(out.shape, labels.dtype)
        with device.activate():
            result[...] = device.to_device(labels)[out]
        return result


@dataclass(frozen=True)
class _AllocatingOutput[T]:
    """An output whose rows `make(block)` returns, instead of writing them to an array."""

    make: Callable[[Block], T]

    def prepend_transforms(self, transforms: Transforms) -> Self:
        return replace(self, make=TransformChain(transforms, self.make)) if transforms else self


@dataclass(frozen=True)
class SparseOutput(_AllocatingOutput[SparsePanel]):
    """The sparse rows that `make(block)` returns. `container` is a CSR class of SciPy's.

    `write_dense(block, out)` writes the same rows to an array, for a pipeline step on a GPU.
    """

    n_columns: int
    dtype: np.dtype
    container: type
    write_dense: Callable[[Block, Array], None] | None = None

    def compute_array(self, reader: BlockReader, index: int | None, *partitions: Any) -> Any:
        if not (panels := _map_on_host(self.make, reader, index, partitions)):
            return self.create_empty_array(cpu_device())
        thread_count = reader.get_task_thread_count()
        return concat_sparse_panels(panels, self.dtype, self.container, thread_count)

    def create_empty_array(self, _: Device) -> Any:
        return self.container((0, self.n_columns), dtype=self.dtype)


@dataclass(frozen=True)
class TableOutput(_AllocatingOutput[Block]):
    """The features of `make(block)`, which need not be numbers, and have these `dtypes`.

    Unless it is a frame, as for a Dask DataFrame, the result is one array of type `dtype`.
    """

    dtypes: tuple[Any, ...]
    dtype: np.dtype
    is_frame: bool

    def compute_array(self, reader: BlockReader, index: int | None, *partitions: Any) -> np.ndarray:
        frame = self.compute_frame(reader, range(len(self.dtypes)), index, *partitions)
        return frame.to_numpy(self.dtype, copy=True)

    def create_empty_array(self, _: Device) -> np.ndarray:
        return np.empty((0, len(self.dtypes)), self.dtype)

    def compute_frame(
        self, reader: BlockReader, names: Sequence[Any], index: int | None, *partitions: Any
    ) -> Any:
        convert = TransformChain((self.make,), lambda block: columns_to_frame(block.X, self.dtypes))
        frames = _map_on_host(convert, reader, index, partitions)
        frame = pd.concat(frames, ignore_index=True) if frames else self.create_empty_frame(names)
        frame, X = frame.set_axis(names, axis=1).copy(), partitions[0]  # X's memory is not shared.
        return frame.set_axis(X.index) if isinstance(X, pd.DataFrame) else frame

    def create_empty_frame(self, names: Sequence[Any]) -> pd.DataFrame:
        return create_empty_frame(self.dtypes, names)


# Each computes the result for one partition, as an array or a frame, and can create an empty one.
AnyOutput = Output | SparseOutput | TableOutput


def compute_output(data: Dataset, output: AnyOutput, get_names: Callable[[], Sequence[Any]]) -> Any:
    """Return `output` for every row of `data`. `get_names` returns the columns of a frame.

    For a query, a dense result is a `LazyFrame` or an Arrow dataset.
    """
    check_stable_order(query := data.tables.query)
    if isinstance(output, SparseOutput) or (stream := data.batch_stream) is None:
        return convert_query_result(compute_unconverted_output(data, output, get_names), query)
    output, names = output.prepend_transforms(data.rows.transforms), list(get_names())
    reader = replace(stream.reader, is_in_memory=True).adapt_to_transforms(data.rows.transforms)

    def read_frames() -> Generator[Any]:
        with closing(stream.items()) as batches:
            for index, partitions in batches:
                yield output.compute_frame(reader, names, index, *partitions)

    meta = output.create_empty_frame(names)
    return export_frames(read_frames, meta, data.library, data.has_shuffle_mark)


def compute_unconverted_output(
    data: Dataset, output: AnyOutput, get_names: Callable[[], Sequence[Any]]
) -> Any:
    """Do `compute_output`, but return a Dask collection for a query."""
    X, transforms, source = data.tables[0], data.rows.transforms, data.table_reader
    reader = source.adapt_to_transforms(transforms)
    leading_count = count_whole_table_transforms(transforms)
    # The CPU transforms a whole table in host memory, and then works on chunks of the result.
    if (
        leading_count
        and not source.is_unsplit
        and not is_dask(X)
        and (device_of(X) is cpu_device() is select_working_device(cpu_device(), reader.device))
    ):
        reader = replace(reader, leading_transforms=transforms[:leading_count])
    output = output.prepend_transforms(transforms[len(reader.leading_transforms) :])
    if not is_dask(X):
        if X.shape[0] == 0:
            raise make_no_rows_error(reader.X.n_columns)
        tables = data.tables.compute(reader.selections)
        if isinstance(output, TableOutput) and output.is_frame:
            return output.compute_frame(reader, list(get_names()), None, *tables)
        return output.compute_array(reader, None, *tables)
    # Unused columns are not dropped first: Dask would merge files and change the partitions.
    map_tables = partial(data.map_partitions, purpose="apply", reads_all_columns=True)
    if is_dask_array(X) or isinstance(output, SparseOutput):
        task = partial(output.compute_array, reader)
        meta = output.create_empty_array(device_of(get_meta(X)))
        if len(data.tables) == 1 and is_dask_array(X):
            array = map_to_array(task, X, meta)
        else:
            lengths: Any = get_known_lengths(X) or [np.nan] * reader.n_partitions
            array = map_tables(SharedFunction(task)).to_array(lengths, meta)
        return mark_array(array) if data.has_shuffle_mark else array
    task = partial(output.compute_frame, reader, names := list(get_names()))
    meta = output.create_empty_frame(names).set_axis(get_meta(X.index))
    meta = set_meta_mark(meta, data.has_shuffle_mark)
    if len(data.tables) == 1:
        return map_to_frame(task, X, meta)
    return map_tables(task).to_frame(meta, X.divisions)


def _create_block_tasks(
    reader: BlockReader, index: int | None, partitions: Sequence[Any]
) -> list[BlockTask]:
    tasks = reader.split_into_blocks(partitions, index, reader.get_task_thread_count())
    if not reader.leading_transforms:
        return tasks
    (task,) = tasks
    transform_block = TransformChain(reader.leading_transforms, lambda block: block)
    chunks = BlockChunks(lambda: transform_block(task.create_block()), task.chunk_count)
    return [
        replace(
            task, rows=chunks.get_rows(i, task.rows.stop), create_block=partial(chunks.get_chunk, i)
        )
        for i in range(chunks.chunk_count)
    ]


def _map_on_host[T](
    function: Callable[[Block], T], reader: BlockReader, index: int | None, partitions: Any
) -> list[T]:
    """Return `function(block)` for the partitions' blocks on the CPU, or [] without rows."""
    tasks = _create_block_tasks(replace(reader, device="cpu"), index, partitions)
    return list(map_block_tasks(tasks if tasks[-1].rows.stop else [], lambda b, _: function(b)))


def _wrap_in_pandas(values: np.ndarray, names: list[Any]) -> Any:
    if values.ndim == 1:
        return pd.Series(values, name=names[0], copy=False)
    return pd.DataFrame(values, columns=names, copy=False)


def _check_output_size(shape: tuple[int, int], dtype: np.dtype, feature_count: int) -> None:
    def get_limit() -> int:
        # On a worker, each thread holds a result and what the next task computes from it.
        is_wide = shape[1] > _WIDE_OUTPUT_RATIO * feature_count
        is_shared = is_wide and get_current_worker() is not None
        return get_memory_limit() // (2 * get_thread_budget() if is_shared else 1)

    check_memory_limit(
        shape[0] * shape[1] * dtype.itemsize,
        f"The result, {shape[0]:,} rows of {shape[1]:,} columns,",
        "Request sparse output or fewer columns, or use a Dask collection with smaller partitions.",
        get_limit,
    )
