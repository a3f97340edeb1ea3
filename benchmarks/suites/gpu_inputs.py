"""The GPU benchmark's input arrays, generated on the GPU. Each has a role, such as "X" or "y"."""

from dataclasses import dataclass
from typing import Any

import numpy as np

CLASS_COUNT, GROUP_COUNT = 10, 1000
VALUE_RANGE = (-32.0, 32.0)  # Contains every value of X.
POINTS_PER_QUERY = 100
_FACTOR_COUNT = 8
_TARGET_MEAN = 3.0
_CHUNK_VALUES = 2**28
_MIN_ROWS = 400


@dataclass(frozen=True)
class Layout:
    """The shape and storage of a table. `size_fraction` is relative to `--gpu-gigabytes`."""

    label: str = ""
    column_count: int = 64
    dtype: str = "float32"
    order: str = "C"
    size_fraction: float = 1.0
    fixed_row_count: int | None = None
    # Without features, `column_count` is the number of values that a job reads in each row.
    has_features: bool = True
    on_host: bool = False

    def count_rows(self, table_bytes: float) -> int:
        row_bytes = self.column_count * np.dtype(self.dtype).itemsize
        row_count = int(self.size_fraction * table_bytes / row_bytes)
        # CuPy's column reductions need a row count with a large divisor.
        row_count -= row_count % 1000 if row_count > 1000 else 0
        return self.fixed_row_count or max(row_count, _MIN_ROWS, 2 * self.column_count)


DEFAULT = Layout()
FEW_COLUMNS, MANY_COLUMNS = Layout("16 columns", 16), Layout("512 columns", 512)
VECTORS = Layout(column_count=2, has_features=False)
PROBABILITIES = Layout(column_count=CLASS_COUNT + 1, has_features=False)
POINTS = Layout(size_fraction=1 / 32)
HOST = Layout("host data", size_fraction=1 / 2, on_host=True)
SMALL = Layout("1,000 rows", fixed_row_count=1000)
UNTUNED = (
    Layout("float64", dtype="float64"),
    Layout("column-major", order="F"),
    Layout("37 columns", 37),
)


class Inputs:
    """The arrays of one layout. Each is generated on first use, from a seed of its own.

    The columns of X are correlated and skewed, with unequal means and scales. The other roles
    derive from a noisy linear function of X.
    """

    def __init__(self, layout: Layout, table_bytes: float) -> None:
        import cupy

        self.layout, self.row_count = layout, layout.count_rows(table_bytes)
        self._cupy, self._arrays = cupy, {}
        rng, column_count = np.random.default_rng(0), layout.column_count
        self._scales = rng.permutation(np.geomspace(0.5, 2, column_count))
        strengths = np.geomspace(0.5, 0.15, _FACTOR_COUNT)[:, np.newaxis]
        self._loadings = (
            strengths * rng.standard_normal((_FACTOR_COUNT, column_count)) * self._scales
        )
        self._means = rng.uniform(1, 3, column_count) * self._scales
        coef = rng.standard_normal(column_count) / self._scales
        self._coef = coef / np.linalg.norm([*(self._loadings @ coef), *(self._scales * coef)])

    def get_arrays(self, roles: tuple[str, ...]) -> list[Any]:
        """Return the arrays for `roles`, and release the others that take much memory."""
        arrays = {role: self._get_array(role) for role in roles}
        if self.layout.on_host:
            self._arrays = {role: self._cupy.asnumpy(array) for role, array in arrays.items()}
        elif self.layout.has_features:
            retained = {role: a for role, a in self._arrays.items() if role == "X" or a.ndim == 1}
            self._arrays = retained | arrays
        else:
            self._arrays = arrays
        return [self._arrays[role] for role in roles]

    def _get_array(self, role: str) -> Any:
        if role not in self._arrays:
            generator = self._cupy.random.default_rng(int.from_bytes(role.encode()) % 2**31)
            self._arrays[role] = self._generate_array(role, generator)
        return self._arrays[role]

    def _generate_array(self, role: str, generator: Any) -> Any:
        cupy, get_array = self._cupy, self._get_array
        row_count, dtype = self.row_count, np.dtype(self.layout.dtype)
        match role:
            case "X":
                return self._generate_features(row_count, generator)
            case "queries":
                return self._generate_features(max(row_count // POINTS_PER_QUERY, 20), generator)
            case "query_y" | "query_label":
                return get_array(role.removeprefix("query_"))[: len(get_array("queries"))]
            case "with_missing":
                X = get_array("X").copy()
                X[::11, ::3] = np.nan
                return X
            case "counts":
                return cupy.floor(cupy.abs(get_array("X"))).clip(0, CLASS_COUNT - 1)
            case "categories":
                return get_array("counts")[:, :4].astype(np.int32)
            case "six_columns":
                return get_array("X")[:, :6].copy()
            case "y":
                noise = generator.standard_normal(row_count, dtype=dtype) + _TARGET_MEAN
                if not self.layout.has_features:
                    return noise
                signal = cupy.asarray(get_array("X")) @ cupy.asarray(self._coef.astype(dtype))
                return signal - float(self._means @ self._coef) + noise
            case "estimate":
                return get_array("y") + generator.standard_normal(row_count, dtype=dtype)
            case "positive":
                return cupy.exp((get_array("y") - _TARGET_MEAN) / 4)
            case "binary":
                return (get_array("y") > _TARGET_MEAN).astype(np.int32)
            case "label" | "predicted_label":
                scores = get_array("y" if role == "label" else "estimate") * 2 - 1
                return scores.clip(0, CLASS_COUNT - 1).astype(np.int32)
            case "probabilities":
                odds = generator.random((row_count, CLASS_COUNT), dtype=dtype) + 0.01
                return odds / (odds @ cupy.ones((CLASS_COUNT, 1), dtype))
            case "group":
                return generator.integers(0, GROUP_COUNT, row_count).astype(np.int32)
            case "weights":
                return generator.integers(1, 4, row_count).astype(dtype)
        raise KeyError(role)

    def _generate_features(self, row_count: int, generator: Any) -> Any:
        cupy, dtype, column_count = (
            self._cupy,
            np.dtype(self.layout.dtype),
            self.layout.column_count,
        )
        # A squared uniform variable has mean 1/3 and variance 4/45.
        loadings = self._loadings * np.sqrt(45 / 4)
        scales, offsets, loadings = (
            cupy.asarray(array.astype(dtype))
            for array in (self._scales, self._means - loadings.sum(0) / 3, loadings)
        )
        X, step = (
            cupy.empty((row_count, column_count), dtype, self.layout.order),
            _CHUNK_VALUES // column_count,
        )
        for start in range(0, row_count, step):
            length = min(step, row_count - start)
            factors = generator.random((length, _FACTOR_COUNT), dtype=dtype)
            noise = generator.standard_normal((length, column_count), dtype=dtype)
            X[start : start + length] = noise * scales + offsets + (factors * factors) @ loadings
        return X
