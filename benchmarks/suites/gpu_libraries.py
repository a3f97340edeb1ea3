"""PyTorch and CuPy behind one interface, so that each peer's formula is written once.

Where the libraries differ, each method is the fastest call of its library that we know. PyTorch
runs in eager mode, and neither uses TF32. Other attributes are those of the library's module.
"""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import numpy as np

# Up to this many groups, a product with indicators is faster than contended atomic additions.
_MAX_INDICATOR_COLUMNS = 32


class PassTimer:
    """The durations of the passes of an iterative fit. A pass must end with a copy to the host."""

    def __init__(self) -> None:
        self.durations: list[float] = []

    @contextmanager
    def time_pass(self) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.durations.append(time.perf_counter() - start)


PASS_TIMER = PassTimer()


class CuPy:
    def __init__(self) -> None:
        self._module = import_module("cupy")

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)

    def from_cupy(self, array: Any) -> Any:
        return self.asarray(array)

    def upload(self, values: Any, like: Any) -> Any:
        return self.asarray(np.ascontiguousarray(values, like.dtype))

    def copy_to_host(self, array: Any) -> np.ndarray:
        return array.get()

    def download(self, array: Any) -> np.ndarray:
        """Return a float64 NumPy copy, for the small solve."""
        return self.copy_to_host(array).astype(np.float64)

    def cast(self, array: Any, dtype: Any) -> Any:
        return array.astype(dtype, copy=False)

    def create_range(self, length: int) -> Any:
        return self.arange(length, dtype=np.int32)

    def release_memory(self) -> None:
        self.get_default_memory_pool().free_all_blocks()

    def reduce_columns(self, X: Any, method: str) -> Any:
        # CuPy gives a reduction with few outputs few thread blocks, so make more outputs first.
        fold = math.gcd(len(X), 1000)
        if not X.flags.c_contiguous:
            return getattr(getattr(X.T.reshape(X.shape[1], fold, -1), method)(2), method)(1)
        partial = getattr(X.reshape(-1, fold * X.shape[1]), method)(0)
        return getattr(partial.reshape(fold, -1), method)(0)

    def compute_extremes(self, X: Any) -> tuple[Any, Any]:
        return self.reduce_columns(X, "min"), self.reduce_columns(X, "max")

    def compute_variance(self, X: Any) -> Any:
        centered = X - self.reduce_columns(X, "sum") / len(X)
        centered *= centered
        return self.reduce_columns(centered, "sum") / (len(X) - 1)

    def sum_squares(self, vector: Any) -> float:
        return float((vector * vector).sum())

    def multiply_add(self, X: Any, scale: Any, offset: Any) -> Any:
        result = X * scale
        result += offset
        return result

    def apply_affine(self, X: Any, matrix: Any, offset: Any) -> Any:
        result = X @ matrix
        result += offset
        return result

    def apply_softmax(self, scores: Any) -> Any:
        odds = self.exp(scores - scores.max(1)[:, None])
        return odds / odds.sum(1)[:, None]

    def sort_values(self, vector: Any) -> Any:
        return self.sort(vector)

    def select_smallest(self, scores: Any, count: int) -> tuple[Any, Any]:
        indices = self.argpartition(scores, count - 1, axis=1)[:, :count]
        order = self.argsort(self.take_along_axis(scores, indices, 1), axis=1)
        indices = self.take_along_axis(indices, order, 1)
        return self.take_along_axis(scores, indices, 1), indices

    def count_in_bins(self, column: Any, bin_count: int, low: float, high: float) -> Any:
        return self.histogram(column, bin_count, (low, high))[0]

    def copy_transposed(self, X: Any) -> Any:
        return self.ascontiguousarray(X.T)

    def draw_permutation(self, length: int) -> Any:
        return self.argsort(self.random.default_rng(0).random(length))

    def sum_by_group(self, X: Any, groups: Any, group_count: int) -> Any:
        if group_count <= _MAX_INDICATOR_COLUMNS:
            return self.cast(groups[:, None] == self.create_range(group_count), X.dtype).T @ X
        return self._scatter_add(self.upload(np.zeros((group_count, X.shape[1])), X), groups, X)

    def _scatter_add(self, sums: Any, groups: Any, X: Any) -> Any:
        self.add.at(sums, groups, X)
        return sums


class PyTorch(CuPy):
    def __init__(self) -> None:
        self._module = import_module("torch")

    def from_cupy(self, array: Any) -> Any:
        return self.from_dlpack(array).cuda()

    def upload(self, values: Any, like: Any) -> Any:
        return self.tensor(np.array(values, order="C"), dtype=like.dtype, device=like.device)

    def copy_to_host(self, array: Any) -> np.ndarray:
        return array.cpu().numpy()

    def cast(self, array: Any, dtype: Any) -> Any:
        return array.to(getattr(self._module, dtype) if isinstance(dtype, str) else dtype)

    def create_range(self, length: int) -> Any:
        return self.arange(length, dtype=self.int32, device="cuda")

    def release_memory(self) -> None:
        self.cuda.empty_cache()

    def reduce_columns(self, X: Any, method: str) -> Any:
        return getattr(X, {"min": "amin", "max": "amax"}.get(method, method))(0)

    def compute_extremes(self, X: Any) -> tuple[Any, Any]:
        return self.aminmax(X, dim=0)

    def compute_variance(self, X: Any) -> Any:
        return X.var(0)

    def sum_squares(self, vector: Any) -> float:
        return float(vector @ vector)

    def multiply_add(self, X: Any, scale: Any, offset: Any) -> Any:
        return self.addcmul(offset, X, scale)

    def apply_affine(self, X: Any, matrix: Any, offset: Any) -> Any:
        return (self.addmv if matrix.ndim == 1 else self.addmm)(offset, X, matrix)

    def apply_softmax(self, scores: Any) -> Any:
        return scores.softmax(1)

    def sort_values(self, vector: Any) -> Any:
        return vector.sort().values

    def select_smallest(self, scores: Any, count: int) -> tuple[Any, Any]:
        return scores.topk(count, largest=False)

    def count_in_bins(self, column: Any, bin_count: int, low: float, high: float) -> Any:
        return column.histc(bin_count, low, high)

    def copy_transposed(self, X: Any) -> Any:
        return X.T.contiguous()

    def draw_permutation(self, length: int) -> Any:
        return self.randperm(length, device="cuda")

    def _scatter_add(self, sums: Any, groups: Any, X: Any) -> Any:
        return sums.index_add_(0, groups, X)


type Library = CuPy | PyTorch


def load_libraries() -> list[Library]:
    """Return the peers that can use the GPU. The first also computes the references."""
    has_torch = find_spec("torch") and import_module("torch").cuda.is_available()
    return [PyTorch(), CuPy()] if has_torch else [CuPy()]
