"""The base of transformers, and the `Step` with which a fitted one is chained in a pipeline."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
from scipy.sparse import csr_array, csr_matrix
from sklearn import get_config
from sklearn.base import OneToOneFeatureMixin, TransformerMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from dmlstats._engine.dataset import Dataset
from dmlstats._engine.inputs.block_reader import needs_whole_table
from dmlstats._engine.inputs.column_ops import (
    allocate_features,
    as_numbers,
    check_lossless_cast,
    move_columns,
    move_to_host,
    take_columns,
    write_columns,
)
from dmlstats._engine.inputs.column_roles import FeatureSchema
from dmlstats._engine.inputs.column_selection import Selection, VectorSelection
from dmlstats._engine.inputs.table_types import (
    get_column_labels,
    get_float_dtype,
    is_dask,
    is_dask_frame,
)
from dmlstats._engine.operations.row_outputs import (
    AnyOutput,
    Output,
    SparseOutput,
    TableOutput,
    TransformChain,
    compute_output,
)
from dmlstats._estimator.base import DERIVED_TABLE, Estimator, as_2d_table
from dmlstats._estimator.nested import LIVE_BLOCK_COPIES, adapt_features
from dmlstats._solvers.direct.affine import Affine
from dmlstats._summaries.core.block import Block, Origin
from dmlstats.devices.columns import Array, Columns
from dmlstats.devices.csr_view import SparsePanel
from dmlstats.devices.indicator_panel import MAX_INDICATOR_COLUMNS, can_expand

# A model that accepts sparse input gets one-hot columns in sparse form, up to this density.
MAX_SPARSE_DENSITY = 0.3
# A wider sparse step may have no names, which every task and every later model would hold.
MAX_NAMED_COLUMNS = 2**14


class _InMemoryTransformer(TransformerMixin, Estimator):
    """scikit-learn wraps this `transform` for `set_output`, which would compute Dask input."""

    def transform(self, X: Any, compute_result: Callable[[], Any]) -> Any:
        return compute_result()


@dataclass(frozen=True)
class Step:
    """A transform that replaces a block's features with the result of `build_columns`.

    For a block on a GPU, `build_columns` may return host columns. A dense result is then uploaded.
    With a sparse result, the whole block moves to the host.

    Attributes
    ----------
    dtype : dtype
        The dtype of the result as one array.
    dtypes : tuple or None
        The dtype of each column, if some may be raw.
    nonzeros_per_row : float or None
        The approximate number of stored values in a row, if some panels are sparse.
    is_sparse : bool
        Whether the result is sparse. If not, sparse panels are densified.
    is_frame : bool
        Whether the result in memory is a DataFrame.
    max_output_width : int
        The maximum number of dense elements that `build_columns` allocates for a row.
    write_on_gpu : callable or None
        Writes a GPU block's result directly to an array, which saves `transform` a copy.
    needs_whole_table : bool
        Whether a row's result may depend on other rows, so that a table in memory is one block.
    is_vector : bool
        Whether scikit-learn would pass the result on with one dimension.
    """

    build_columns: Callable[[Block], Columns]
    n_columns: int
    dtype: np.dtype
    names: tuple[str, ...] | None = field(repr=False)
    dtypes: tuple[Any, ...] | None = None
    nonzeros_per_row: float | None = None
    is_sparse: bool = False
    is_frame: bool = False
    max_output_width: int = 0
    write_on_gpu: Callable[[Block, Array], None] | None = None
    needs_whole_table: bool = False
    is_vector: bool = False

    @property
    def output_names(self) -> list[str]:
        return [*map(str, self.names or (f"x{index}" for index in range(self.n_columns)))]

    @property
    def elements_per_row(self) -> int:
        """The elements that a row occupies, from which the reader limits the rows per block."""
        is_densified = self.nonzeros_per_row is not None and not self.is_sparse
        return LIVE_BLOCK_COPIES * max(self.max_output_width, self.n_columns * is_densified)

    def __call__(self, block: Block) -> Block:
        if not self.is_sparse:
            return self._replace_features(
                block, move_columns(self.build_columns(block).to_dense(), block.device)
            )
        result = self.apply_without_densifying(block)
        is_too_wide = (
            self.nonzeros_per_row is not None and result.X.indicator_count > MAX_INDICATOR_COLUMNS
        )
        return move_to_host(result) if is_too_wide else result

    def apply_without_densifying(self, block: Block) -> Block:
        result = self._replace_features(block, self.build_columns(block))
        return result if result.device is block.device else move_to_host(result)

    def _replace_features(self, block: Block, X: Columns) -> Block:
        origins = Origin("X", self.names), block.origins[1]
        return replace(block, X=X, dtype=get_float_dtype([self.dtype]), origins=origins)

    def map_dataset(self, data: Dataset) -> Dataset:
        """Return `data` with this step appended to its transforms."""
        labels = self.names if self.is_frame or _has_names(data.reader.X) else None
        features = (VectorSelection if self.is_vector else Selection)(
            DERIVED_TABLE, labels, self.n_columns, Origin("X", self.names), self.dtypes,
            is_array=not self.is_frame,
        )  # fmt: skip
        reader = replace(data.reader, X=features, dtype=get_float_dtype([self.dtype]))
        return data.with_transform(self, reader, self.is_sparse)

    def prepend_transforms(self, data: Dataset) -> Step:
        """Return one step that applies the transforms of `data`, and then this step."""
        if not (transforms := data.rows.transforms):
            return self
        max_output_width = max(
            self.max_output_width,
            *(
                getattr(transform, "elements_per_row", 0) // LIVE_BLOCK_COPIES
                for transform in transforms
            ),
        )
        build_columns = TransformChain(transforms, self.build_columns)
        return replace(
            self, build_columns=build_columns, max_output_width=max_output_width, write_on_gpu=None,
            needs_whole_table=needs_whole_table([self, *transforms]),
        )  # fmt: skip

    def compute_transform(self, data: Dataset, get_names: Callable[[], Sequence[Any]]) -> Any:
        """Return the result of `transform`. `get_names` labels the columns of a frame."""
        if self.needs_whole_table:
            data = replace(
                data, source_reader=replace(data.source_reader or data.reader, is_unsplit=True)
            )
        return compute_output(data, self._build_output(data), get_names)

    def _build_output(self, data: Dataset) -> AnyOutput:
        """Return the output type that suits this step's dtypes and the input's container."""
        if self.is_sparse:
            build_csr = TransformChain((self.apply_without_densifying, as_numbers), _to_csr)
            return SparseOutput(build_csr, self.n_columns, self.dtype, get_sparse_container())
        as_frame = self.is_frame or is_dask_frame(data.tables[0])
        is_numeric = self.dtype.kind in "biuf"
        if self.dtypes is not None and (
            not is_numeric or (as_frame and set(self.dtypes) != {self.dtype})
        ):
            return TableOutput(self, self.dtypes, self.dtype, self.is_frame)
        return Output(self._write_result, self.n_columns, self.dtype)

    def _write_result(self, block: Block, out: Array) -> None:
        if self.write_on_gpu and block.device.type == "cuda":
            self.write_on_gpu(block, out)
        else:
            TransformChain((self.apply_without_densifying, as_numbers), write_features)(block, out)


class Transformer(_InMemoryTransformer, auto_wrap_output_keys=None):  # type: ignore[call-arg]
    """Provides `transform`, and the step for a pipeline.

    A subclass implements `get_feature_names_out`, and either `_build_transform_output` or, if the
    transform is affine, `_build_forward_map(dtype)`, which returns the `Affine` for input of
    `dtype`.
    """

    def transform(self, X: Any) -> Any:  # type: ignore[override]
        """Transform X. For Dask input the result is lazy, with the same partitions and index."""
        data = self._create_dataset(X)
        return self._apply_output_setting(data.tables[0], partial(self._transform, data))

    def fit_transform(self, X: Any, y: Any = None, sample_weight: Any = None) -> Any:
        """Fit to X, then transform it. The arguments are those of `fit`."""
        return self.fit(X, y, sample_weight).transform(X)

    def _apply_output_setting(self, X: Any, compute_result: Callable[[], Any]) -> Any:
        """Return the transform of X in the container that `set_output` selects."""
        return compute_result() if is_dask(X) else super().transform(X, compute_result)

    def _transform(self, data: Dataset) -> Any:
        return compute_output(data, self._build_transform_output(data), self.get_feature_names_out)

    def _build_transform_output(self, data: Dataset) -> Output | SparseOutput:
        return self._build_affine_output(data, self._build_forward_map(data.reader.dtype))

    def _build_affine_output(self, data: Dataset, affine: Affine) -> Output | SparseOutput:
        return Output(affine, len(affine.bias), data.reader.dtype)

    def _apply_inverse_map(self, X: Any, fallback_names: list[str] | None = None) -> Any:
        """Return `inverse_transform(X)`, for a subclass that implements `_build_inverse_map`."""
        data = self._create_inverse_dataset(X, fallback_names)
        output = self._build_affine_output(data, self._build_inverse_map(data.reader.dtype))
        return compute_output(data, output, self._get_input_names)

    def _create_inverse_dataset(self, X: Any, fallback_names: list[str] | None = None) -> Dataset:
        """Return the dataset for `inverse_transform`, whose columns are the outputs.

        A frame is matched by the output names if it has them, and otherwise by `fallback_names`.
        Any other table is matched by position.
        """
        check_is_fitted(self)
        table, output_names, names = as_2d_table(X), list(self.get_feature_names_out()), None
        if (labels := get_column_labels(table)) is not None:
            names = output_names if set(output_names) <= set(labels) else fallback_names
        if names is None and table.shape[1] != len(output_names):
            raise ValueError(
                f"Shape of the passed X data is not correct: X has {table.shape[1]} features, but "
                f"{type(self).__name__} is expecting {len(output_names)} features as input."
            )
        schema = FeatureSchema(type(self).__name__, len(output_names), names)
        return Dataset.from_arguments(table, expected=schema)

    def _get_input_names(self) -> Sequence[Any]:
        return self._column_names or [f"x{index}" for index in range(self.n_features_in_)]

    def _validate_input_names(self, input_features: Any) -> np.ndarray:
        check_is_fitted(self)
        return OneToOneFeatureMixin.get_feature_names_out(self, input_features)

    def _build_step(self, data: Dataset) -> Step:
        """Return the transform as a step of a pipeline."""
        output = self._build_transform_output(data)
        is_sparse = isinstance(output, SparseOutput)
        return Step(
            partial(_compute_columns, output), output.n_columns, output.dtype,
            self._get_step_names(), nonzeros_per_row=0 if is_sparse else None, is_sparse=is_sparse,
            is_frame=is_frame_output(self), max_output_width=0 if is_sparse else output.n_columns,
        )  # fmt: skip

    def _get_step_names(self) -> tuple[str, ...] | None:
        """Return the output names, or None if they would only repeat unnamed inputs."""
        has_names = self._has_derived_names or hasattr(self, "feature_names_in_")
        inputs = self._column_names if has_names else None
        if inputs is None and isinstance(self, OneToOneFeatureMixin):
            return None
        return tuple(self.get_feature_names_out(inputs))

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags


class StepTransformer(Transformer):
    """A transformer that takes raw columns, and defines its transform by `_build_step`."""

    _accepts_raw_columns = True

    def _transform(self, data: Dataset) -> Any:
        return self._build_step(data.get_schema()).compute_transform(
            data, self.get_feature_names_out
        )


def build_step(fitted: Estimator, data: Dataset) -> Step:
    """Return the step of the transformer `fitted`, with the conversions that `data` needs."""
    adapted = adapt_features(fitted, match_columns(fitted, data.get_schema()))
    return fitted._build_step(adapted.get_schema()).prepend_transforms(adapted)


def match_columns(fitted: Estimator, data: Dataset) -> Dataset:
    """Return `data` with its features in the order of the fit, or raise if they differ."""
    names, fitted_names = data.reader.X.origin.names, getattr(fitted, "_column_names", None)
    is_documents = isinstance(data.reader.X, VectorSelection) and data.reader.X.table == 0
    if names and fitted_names and list(names) != fitted_names and not is_documents:
        if not fitted._has_derived_names and set(fitted_names) <= set(names):
            return select_columns(data, [names.index(name) for name in fitted_names])
        if _has_names(data.reader.X) and hasattr(fitted, "feature_names_in_"):
            raise ValueError(
                f"{type(fitted).__name__} was fitted with the columns {fitted_names!r:.300}, but "
                f"is given {list(names)!r:.300}. If an earlier step was changed or refitted "
                "since, for example by another pipeline that shares it, fit the pipeline again."
            )
    feature_count = data.reader.X.n_columns
    if feature_count != getattr(fitted, "n_features_in_", feature_count):
        raise ValueError(
            f"X has {feature_count} features, but {type(fitted).__name__} is expecting "
            f"{fitted.n_features_in_} features as input."
        )
    return data


def select_columns(data: Dataset, indices: Sequence[int], is_vector: bool = False) -> Dataset:
    """Return `data` with only the features at `indices`, which keep their names."""
    source = data.reader.X

    def take(values: Any) -> Any:
        return None if values is None else tuple(values[index] for index in indices)

    names = take(source.origin.names) if source.labels is None or _has_names(source) else None
    names = names or tuple(f"x{index}" for index in indices)
    dtypes = take(source.dtypes)
    dtype = data.reader.dtype if dtypes is None else get_float_dtype(dtypes)
    features = (VectorSelection if is_vector else Selection)(
        DERIVED_TABLE, take(source.labels), len(indices), Origin("X", names), dtypes,
        is_array=source.is_array,
    )  # fmt: skip
    take_features = partial(_take_features, np.array(indices, np.intp))
    step = Step(take_features, len(indices), dtype, names, is_sparse=True)  # Never densifies.
    return data.with_transform(
        step, replace(data.reader, X=features, dtype=dtype), data.rows.sparse
    )


def _has_names(features: Selection) -> bool:
    """Return whether the columns have labels that scikit-learn counts as feature names."""
    return bool(features.labels) and all(isinstance(label, str) for label in features.labels or ())


def get_column_dtypes(data: Dataset) -> tuple[Any, ...]:
    return data.reader.X.dtypes or (data.reader.dtype,) * data.reader.X.n_columns


def is_frame_output(transformer: Any) -> bool:
    """Return whether `set_output`, or scikit-learn's configuration, asks for DataFrames."""
    container = getattr(transformer, "_sklearn_output_config", {}).get("transform")
    return (container or get_config()["transform_output"]) != "default"


def check_sparse_output(transformer: Any, data: Dataset, is_sparse: bool, remedy: str) -> None:
    """Raise if a sparse result in memory would have to be a DataFrame."""
    if is_sparse and is_frame_output(transformer) and not is_dask(data.tables[0]):
        raise ValueError(
            f"Pandas output does not support sparse data. Set {remedy}, or call "
            "set_output(transform='default'). The same holds for Polars."
        )


def get_sparse_container() -> type:
    return csr_array if get_config().get("sparse_interface") == "sparray" else csr_matrix


def _take_features(indices: np.ndarray, block: Block) -> Columns:
    return take_columns(block.X, indices)


def _compute_columns(output: Output | SparseOutput, block: Block) -> Columns:
    if isinstance(output, SparseOutput):
        is_on_gpu = block.device.type == "cuda"
        if not (is_on_gpu and output.write_dense and can_expand(block.X.n_rows, output.n_columns)):
            return Columns((output.make(move_to_host(block)),))
        output = Output(output.write_dense, output.n_columns, output.dtype)
    out = allocate_features(block, output.n_columns, output.dtype)
    if len(out):
        output.write(block, out)
    return Columns((out,))


def _to_csr(block: Block) -> SparsePanel:
    # Imported here, since Numba is slow to import.
    from dmlstats.devices.cpu.loaders.dense_sparse_split import convert_to_sparse_panel

    return convert_to_sparse_panel(block.X)


def write_features(block: Block, out: Array) -> None:
    if out.dtype.kind != "f":
        check_lossless_cast(block, out.dtype)
    write_columns(block.X, out)
