"""The distance of a neighbor search, and the CPU search by one that has no device kernel."""

__lazy_modules__ = ["dmlstats.devices.cpu.neighbors.minkowski"]

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from scipy.sparse import csr_matrix

from dmlstats._engine.core.resources import check_memory_limit
from dmlstats._summaries.core.block import Block
from dmlstats.devices.columns import Array, Columns
from dmlstats.devices.cpu.neighbors.minkowski import (
    build_minkowski_tree,
    find_minkowski_neighbors,
    select_nearest,
)
from dmlstats.devices.csr_view import SparsePanel
from dmlstats.devices.indicator_panel import expand_indicators

_MAX_MATRIX_ELEMENTS = 2**20
# Stands for NaN in a row, or for a distance that a sparse graph lacks, since rows must be finite.
MISSING_VALUE = 1e100
_POWERS = {"manhattan": 1.0, "chebyshev": np.inf}


@dataclass(frozen=True)
class DistanceMetric:
    """A metric of scikit-learn's `pairwise_distances`, and its keyword arguments.

    A search orders rows by a key: a squared Euclidean distance if `has_device_kernel`, and
    otherwise the distance itself. With `takes_sparse_rows`, a function gets its rows in CSR form.
    """

    name: str | Callable[..., float]
    params: Mapping[str, Any] = field(default_factory=dict)
    takes_sparse_rows: bool = False

    @property
    def has_device_kernel(self) -> bool:
        return self.name in ("euclidean", "cosine")

    @property
    def power(self) -> float | None:
        """The power of an unweighted Minkowski distance, or None for any other metric."""
        if self.name == "minkowski" and self.params.get("w") is None:
            return float(self.params["p"])
        return _POWERS.get(self.name) if isinstance(self.name, str) else None

    def convert_keys(self, keys: Array) -> Array:
        """Return the distances of these search keys."""
        if not self.has_device_kernel:
            return keys
        return np.minimum(keys / 2, 2) if self.name == "cosine" else np.sqrt(keys)

    def compute_key_limit(self, distance: float) -> float:
        """Return a device kernel's search key that is beyond `distance`, despite rounding."""
        key = 2 * distance if self.name == "cosine" else distance**2
        return key * (1 + 1e-9) + 1e-300

    def build_tree(self, points: np.ndarray) -> Any:
        return None if self.power is None else build_minkowski_tree(points, self.power)

    def find_neighbors(
        self, points: np.ndarray, queries: np.ndarray, k: int, tree: Any, first_row: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Search `points`, which are the training rows from `first_row` on."""
        if self.power is not None:
            return find_minkowski_neighbors(points, queries, k, self.power, tree)
        return select_nearest(len(queries), k, self.compute_matrices(points, queries, first_row))

    def compute_matrices(
        self, points: np.ndarray, queries: np.ndarray, first_row: int
    ) -> Iterator[np.ndarray]:
        """Yield the distances from float64 `queries` to consecutive ranges of `points`."""
        from sklearn.metrics import pairwise_distances

        pair: Iterator[Any]
        params = dict(self.params)
        if self.name == "mahalanobis" and "V" in params:
            params["VI"] = np.linalg.inv(params.pop("V"))
        step = max(1, _MAX_MATRIX_ELEMENTS // len(queries))
        for start in range(0, len(points), step):
            chunk = points[start : start + step].astype(np.float64, copy=False)
            if self.name == "precomputed":
                yield queries[:, first_row + start :][:, : len(chunk)]
            elif self.name == "nan_euclidean":
                pair = (np.where(rows == MISSING_VALUE, np.nan, rows) for rows in (queries, chunk))
                # Rows without a column in common are the farthest.
                yield np.nan_to_num(pairwise_distances(*pair, self.name, **params), nan=np.inf)
            else:
                pair = map(csr_matrix if self.takes_sparse_rows else np.asarray, (queries, chunk))
                if np.isnan(matrix := pairwise_distances(*pair, self.name, **params)).any():
                    raise ValueError(f"metric={self.name!r} gives NaN for some pairs of rows.")
                yield matrix

    def check_complete(self, keys: Array) -> None:
        """Raise if a query's nearest rows include one that a sparse graph has no distance for."""
        if self.name == "precomputed" and (is_missing := keys == MISSING_VALUE).any():
            raise ValueError(
                f"{keys.shape[1]} neighbors per samples are required, but some samples have only "
                f"{int((~is_missing).sum(axis=1).min())} in the sparse graph. Reduce n_neighbors."
            )

    def prepare_block(self, block: Block) -> Block:
        """Return `block` with the dense features that a search takes."""
        if block.X.is_sparse:
            check_memory_limit(
                8 * block.X.n_rows * block.X.n_columns,
                f"The neighbor search's dense copy of {block.X.n_rows:,} sparse rows",
                "Reduce X with TruncatedSVD first, or use smaller partitions.",
            )
        if self.name == "precomputed":
            return replace(block, X=Columns(tuple(map(_expand_distances, block.X.panels))))
        X = block.X.to_dense()
        if self.name == "nan_euclidean":
            panels = (panel.astype(np.float64) for panel in map(expand_indicators, X.panels))
            X = Columns(tuple(np.where(np.isnan(panel), MISSING_VALUE, panel) for panel in panels))
        return replace(block, X=X)


def _expand_distances(panel: Array) -> Array:
    if isinstance(panel, SparsePanel):
        graph, panel = panel.to_scipy().tocoo(), np.full(panel.shape, MISSING_VALUE)
        panel[graph.coords] = graph.data
    if (panel < 0).any():
        raise ValueError("Negative values in data passed to precomputed distance matrix X.")
    return panel
