"""Every input format that users pass. Each converter takes NumPy's X and y, and a directory."""

import os
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from typing import Any

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pyarrow as pa

from dmlstats.devices import cuda_device
from tests.gpus import has_real_gpu, to_host


def make_frame(X, index=None):
    return pd.DataFrame(X, columns=[f"c{j}" for j in range(X.shape[1])], index=index)


def make_ragged_lengths(n):
    """Return ragged partition sizes, with empty and one-row partitions among them."""
    return (0, 1, n // 3, 0, n - 1 - n // 3 - n // 4, n // 4)


def make_dask_array(lengths, values, columns=None):
    values = np.asarray(values)
    chunks = (tuple(lengths), columns or values.shape[1]) if values.ndim == 2 else (tuple(lengths),)
    # Through a task, since Dask keeps a NumPy array's chunks in the graph, as if persisted.
    return da.from_array(values, chunks).map_blocks(np.copy)


def make_dask_frame(lengths, frame):
    ends = np.cumsum([0, *lengths])
    return dd.from_map(
        lambda i: frame.iloc[ends[i] : ends[i + 1]], range(len(lengths)), meta=frame[:0]
    )


def write_parquet(frame, directory, n_files):
    for index, rows in enumerate(np.array_split(np.arange(len(frame)), n_files)):
        frame.iloc[rows].to_parquet(directory / f"{index:03}.parquet", index=False)
    return dd.read_parquet(directory)


def compute_to_host(result):
    return to_host(result.compute() if dask.is_dask_collection(result) else result)


class OnlyDLPack:
    def __init__(self, array):
        self.__dlpack__ = array.__dlpack__
        self.__dlpack_device__ = array.__dlpack_device__


def _make_read_only(array):
    array = array.copy()
    array.flags.writeable = False
    return array


def _make_memory_map(X, y, directory):
    np.save(directory / "X.npy", X)
    return np.load(directory / "X.npy", mmap_mode="r"), y


def _make_strided(X, y, _):
    padded = np.zeros((2 * len(X), 3 * X.shape[1]))
    padded[::-2, ::3] = X
    return padded[::-2, ::3], np.repeat(y, 2)[::2]


def _make_mixed_frame(X, y, _):
    frame = make_frame(X, index=np.arange(len(X))[::-1] // 2)
    decimals = frame["c2"].map(lambda value: Decimal(repr(value)))
    frame = frame.astype({"c0": "Float64", "c1": "float64[pyarrow]", "c3": "category"})
    return frame.assign(c2=decimals), pd.Series(y).astype("Float64")


def _make_unknown_chunks(X, y, _):
    row_mask = make_dask_array(make_ragged_lengths(len(X)), np.ones(len(X), bool))
    X, y = _make_lazy_arrays(X, y, _)
    return X[row_mask], y[row_mask]


def _make_lazy_arrays(X, y, _):
    return make_dask_array(make_ragged_lengths(len(X)), X), make_dask_array(
        make_ragged_lengths(len(X)), y
    )


def _make_column_chunks(X, y, _):
    return make_dask_array(make_ragged_lengths(len(X)), X, (1, X.shape[1] - 1)), make_dask_array(
        make_ragged_lengths(len(X)), y
    )


def _make_lazy_frames(X, y, _):
    frame = make_dask_frame(
        make_ragged_lengths(len(X)), make_frame(X, index=np.zeros(len(X), int)).assign(y=y)
    )
    return frame.drop(columns="y"), frame["y"]


def _make_parquet(X, y, directory):
    frame = write_parquet(make_frame(X).assign(y=y, unused="text"), directory, 6)
    return frame[list(frame.columns[:-2])], frame["y"]


def _make_misaligned_frames(X, y, _):
    lengths = make_ragged_lengths(len(X))
    return make_dask_frame(lengths, make_frame(X)), make_dask_frame(
        lengths[::-1], pd.Series(y, index=-np.arange(len(y)))
    )


def _add_persist(convert):
    return lambda X, y, directory: tuple(table.persist() for table in convert(X, y, directory))


def _select_after_persist(X, y, _):
    frame = make_dask_frame(make_ragged_lengths(len(X)), make_frame(X).assign(y=y)).persist()
    return frame[list(frame.columns[:-1])], frame["y"]


def to_gpu(array):
    return cuda_device(0).to_device(np.asarray(array))


def _make_cupy(X, y, _):
    return to_gpu(X), to_gpu(y)


def _make_strided_cupy(X, y, directory):
    padded, doubled = to_gpu(X.repeat(2, axis=0).repeat(3, axis=1)), to_gpu(y.repeat(2))
    return padded[::2, ::3], doubled[::2]


def _add_gpu_transfer(convert):
    return lambda *arguments: tuple(
        table.map_blocks(to_gpu, meta=to_gpu(table._meta)) for table in convert(*arguments)
    )


IN_PROCESS = {
    "C order": lambda X, y, _: (_make_read_only(X), _make_read_only(y)),
    "F order": lambda X, y, _: (np.asfortranarray(X), y),
    "strided": _make_strided,
    "big-endian": lambda X, y, _: (X.astype(">f8"), y.astype(">f8")),
    "memory map": _make_memory_map,
    "lists": lambda X, y, _: (X.tolist(), y.tolist()),
    "DLPack": lambda X, y, _: (OnlyDLPack(X), OnlyDLPack(y)),
    "pandas": lambda X, y, _: (make_frame(X), pd.Series(y)),
    "pandas, mixed types": _make_mixed_frame,
    "Arrow table": lambda X, y, _: (pa.table(make_frame(X)), pa.array(y)),
    "Dask y alone": lambda X, y, _: (X, make_dask_array(make_ragged_lengths(len(y)), y)),
    "Dask arrays": _make_lazy_arrays,
    "Dask arrays, unknown chunks": _make_unknown_chunks,
    "Dask arrays, split columns": _make_column_chunks,
    "Dask arrays, other chunks": lambda X, y, _: (
        _make_lazy_arrays(X, y, _)[0],
        da.from_array(y, 100),
    ),
    "Dask array, NumPy y": lambda X, y, _: (_make_unknown_chunks(X, y, _)[0], y),
    "Dask array, Dask Series": lambda X, y, _: (
        _make_lazy_arrays(X, y, _)[0],
        _make_lazy_frames(X, y, _)[1],
    ),
    "Dask frames": _make_lazy_frames,
    "Dask frames, other partitions": _make_misaligned_frames,
    "Parquet": _make_parquet,
    "persisted here": _add_persist(_make_column_chunks),
    "persisted Parquet columns": _add_persist(_make_parquet),
}
ON_CLUSTER = {
    "cluster, lazy arrays": _make_lazy_arrays,
    "cluster, Parquet": _make_parquet,
    "cluster, persisted arrays": _add_persist(_make_column_chunks),
    "cluster, persisted frame": _select_after_persist,
    "cluster, persisted apart": _add_persist(_make_misaligned_frames),
}
ON_GPU = {
    "CuPy": _make_cupy,
    "CuPy, F order": lambda X, y, _: _make_cupy(np.asfortranarray(X), y, _),
    "CuPy, strided": _make_strided_cupy,
    "CuPy, through DLPack": lambda *arguments: tuple(map(OnlyDLPack, _make_cupy(*arguments))),
    "CuPy, Dask arrays": _add_gpu_transfer(_make_lazy_arrays),
    "CuPy, persisted here": _add_persist(_add_gpu_transfer(_make_column_chunks)),
}
ON_GPU_CLUSTER = {
    "CuPy, cluster, lazy": _add_gpu_transfer(_make_lazy_arrays),
    "CuPy, cluster, persisted": _add_persist(_add_gpu_transfer(_make_column_chunks)),
}
INPUT_FORMATS = IN_PROCESS | ON_CLUSTER | ON_GPU | ON_GPU_CLUSTER
# The emulator is slow, so it runs two GPU formats unless DMLSTATS_ALL_GPU_FORMATS is set.
_USE_ALL_GPU_FORMATS = has_real_gpu() or "DMLSTATS_ALL_GPU_FORMATS" in os.environ
DEFAULT_INPUT_FORMATS = [
    *(
        INPUT_FORMATS
        if _USE_ALL_GPU_FORMATS
        else [*IN_PROCESS, *ON_CLUSTER, "CuPy", "CuPy, cluster, persisted"]
    )
]


@dataclass
class InputFormat:
    convert: Any
    directory: Path

    def __call__(self, X, y=None):
        directory = self.directory / str(len(list(self.directory.iterdir())))
        directory.mkdir()
        tables = self.convert(X, np.zeros(len(X)) if y is None else y.astype(float), directory)
        return tables[0] if y is None else tables
