"""The inputs of the sweep: a base case, and others that each differ from it in one property."""

from __future__ import annotations

import time
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from pathlib import Path
from tempfile import mkdtemp
from typing import Any

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
from distributed import futures_of, wait
from numpy.typing import NDArray

from benchmarks.data import JobInput, Shape, draw

SMALL_ROWS = 2000
N_PARTITIONS = 8
TABLES = frozenset({"X", "counts", "categories"})
LABELS = frozenset({"label", "guess", "group", "odds"})
MIXED_TYPES = "float64", "float32", "int64", "Float64", "int16", "double[pyarrow]"
WORDS = np.array([f"kind {number:02}" for number in range(100)], object)

# Cases that take seconds per call run one call of each family.
FAMILIES = (
    "stats.mean", "stats.median", "stats.var by", "metrics.accuracy_score",
    "linear_model.LinearRegression.fit", "linear_model.LinearRegression.predict",
    "linear_model.LogisticRegression.fit",
)  # fmt: skip


@dataclass(frozen=True)
class Case:
    """A kind of input. It is for the calls that have one of its `roles`, or are among `only`."""

    name: str
    interface: str = "C"
    values: str = "floats"
    columns: int | None = None
    small: bool = False
    partitions: int = N_PARTITIONS
    roles: frozenset[str] = frozenset()
    only: tuple[str, ...] = ()

    @property
    def kind(self) -> tuple[str, str, int]:
        """The properties that, with the shape, determine the input."""
        return self.interface, self.values, self.partitions if self.on_dask else 0

    @property
    def on_dask(self) -> bool:
        return self.interface in {"persisted", "lazy", "parquet"}


CASES = [
    Case("base"),
    Case("small", small=True),
    Case("column-major", "F", roles=TABLES),
    Case("pandas", "frame"),
    Case("small pandas", "frame", small=True),
    Case("3 columns", columns=3),
    Case("300 columns", columns=300),
    Case("integers", values="integers", roles=frozenset({"X"})),
    Case("mixed types", "frame", "mixed", roles=TABLES | LABELS),
    Case("weights", values="weighted"),
    Case("missing values", values="missing"),
    Case("many classes", values="many classes", roles=LABELS),
    Case("persisted", "persisted"),
    Case("lazy", "lazy"),
    Case("Parquet", "parquet"),
    Case("small persisted", "persisted", small=True, only=FAMILIES),
    Case("small lazy", "lazy", small=True, only=FAMILIES),
    Case("one partition", "persisted", partitions=1, only=FAMILIES),
    Case("2,000 persisted partitions", "persisted", partitions=2000, only=FAMILIES),
    Case("2,000 lazy partitions", "lazy", partitions=2000, only=FAMILIES[4:5]),
]


@lru_cache(4)
def _draw_cached(shape: Shape) -> JobInput:
    return draw(shape, "float64")


@dataclass(frozen=True)
class Input:
    """A case at one shape. `input[role]` is built on first use, with files in `directory`."""

    case: Case
    shape: Shape
    directory: Path
    cache: dict[Any, Any] = field(default_factory=dict, compare=False)

    def __getitem__(self, role: str) -> Any:
        if role not in self.cache:
            self.cache[role] = self._convert(self._generate_values(role), role)
        return self.cache[role]

    @cached_property
    def in_memory(self) -> Input:
        """The in-memory input that `compute` would return."""
        interface = "frame" if self.case.interface == "parquet" else "C"
        case = replace(self.case, interface=interface)
        return Input(case, self.shape, self.directory) if self.case.on_dask else self

    @cached_property
    def training(self) -> Input:
        """The rows on which models are fitted when only their use is timed."""
        return Input(self.in_memory.case, Shape(SMALL_ROWS, self.shape.p), self.directory)

    def shrink(self, factor: int) -> Input:
        n_rows = max(self.shape.n // factor, SMALL_ROWS)
        partitions = max(self.case.partitions // factor, min(self.case.partitions, N_PARTITIONS))
        case = replace(self.case, partitions=partitions)
        smaller = Input(case, Shape(n_rows, self.shape.p), self.directory)
        return smaller if n_rows < self.shape.n else self

    def _generate_values(self, role: str) -> NDArray:
        (X, y), values = _draw_cached(self.shape), self.case.values
        rng = np.random.default_rng(list(role.encode()))
        has_many_classes = values == "many classes"
        n_classes = 30 if has_many_classes else 2
        match role:
            case "X" if values == "integers":
                return X.round().astype(np.int32)
            case "X" if values == "missing":
                return np.where(rng.random(X.shape, np.float32) < 0.05, np.nan, X)
            case "X":
                return X
            case "counts":
                return abs(X).round()
            case "documents":
                return np.fromiter(map(" ".join, WORDS[rng.integers(100, size=X.shape)]), object)
            case "samples":
                return np.fromiter(
                    (dict(zip(WORDS, row, strict=False)) for row in X.tolist()), object
                )
            case "categories":
                return rng.integers(10, size=X.shape)
            case "y":
                return y
            case "positive":
                return np.exp((y - y.mean()) / 2)
            case "estimate":
                return y + rng.standard_normal(len(y))
            case "label" | "guess":
                noisy = y + rng.standard_normal(len(y)) / 4
                return np.quantile(y, np.arange(1, n_classes) / n_classes).searchsorted(noisy)
            case "odds":
                odds = rng.random((len(y), n_classes)) + 0.1
                return odds / odds.sum(axis=1, keepdims=True)
            case "group":
                return rng.integers(len(y) // 40 if has_many_classes else 10, size=len(y))
            case "side":
                return (y > y.mean()).astype(np.int64)
            case "side guess":
                return (y + rng.standard_normal(len(y)) > y.mean()).astype(np.int64)
            case "positive estimate":
                return np.exp((y - y.mean() + rng.standard_normal(len(y))) / 2)
            case "weights":
                return rng.integers(1, 4, len(y)).astype(np.float64)
        raise KeyError(role)

    def _convert(self, values: NDArray, role: str) -> Any:
        interface = self.case.interface
        if interface in {"C", "F"}:
            return np.asarray(values, order=interface)
        if interface == "frame":
            return self._to_pandas(values, role)
        size = -(-len(values) // self.case.partitions)
        directory = mkdtemp(dir=self.directory)
        if interface == "parquet":
            frame = pd.DataFrame(self._to_pandas(values, role))
            for index, start in enumerate(range(0, len(frame), size)):
                partition = frame.iloc[start : start + size]
                partition.to_parquet(
                    f"{directory}/{index:04}.parquet", index=False, use_dictionary=False
                )
            table = dd.read_parquet(directory)
            return table if values.ndim == 2 else table[role]
        array = da.from_array(values, (size, *values.shape[1:]), name=False)
        with dask.config.set(scheduler="sync"):
            da.to_npy_stack(directory, array)
        lazy = da.from_npy_stack(directory, mmap_mode=None)
        return lazy if interface == "lazy" else persist_result(lazy)

    def _to_pandas(self, values: NDArray, role: str) -> Any:
        mixed = self.case.values == "mixed"
        if mixed and role in {"categories", "label", "guess", "group"}:
            values = WORDS[values]
        if values.ndim == 1:
            return pd.Series(values, name=role)
        frame = pd.DataFrame(np.asfortranarray(values), copy=False).add_prefix("x")
        if mixed and role in {"X", "counts"}:
            return frame.astype(dict(zip(frame, MIXED_TYPES * frame.shape[1], strict=False)))
        return frame


def get_dask_collections(result: Any) -> list[Any]:
    items = result if isinstance(result, list | tuple) else [result]
    return list(filter(dask.is_dask_collection, items))


def persist_result(result: Any) -> Any:
    """Compute the Dask collections in a result, without collecting them."""
    if not get_dask_collections(result):
        return result
    (result,) = dask.persist(result)
    wait(get_dask_collections(result))
    return result


def release_result(result: Any) -> None:
    """Release a persisted result, which Dask would otherwise reuse for the same call."""
    if not (futures := futures_of(get_dask_collections(result))):
        return
    client, keys = futures[0].client, {future.key for future in futures}
    for future in futures:
        future.release()
    for _ in range(1000):
        if not client.run_on_scheduler(_has_any_task, keys):
            return
        time.sleep(0.002)


def _has_any_task(keys: set[Any], dask_scheduler: Any) -> bool:
    return not keys.isdisjoint(dask_scheduler.tasks)
