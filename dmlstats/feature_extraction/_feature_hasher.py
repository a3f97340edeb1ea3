from collections.abc import Iterable
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np
from sklearn import feature_extraction
from sklearn.utils import Tags, metadata_routing

from dmlstats._engine.dataset import Dataset
from dmlstats._engine.operations.row_outputs import SparseOutput
from dmlstats._estimator.transformer import get_sparse_container
from dmlstats._solvers.text.documents import describe_column, read_documents
from dmlstats._summaries.core.block import Block
from dmlstats._validation import check_options
from dmlstats.devices.csr_view import SparsePanel
from dmlstats.feature_extraction._base import HashingTransformer

_CONVERT_STRING_HINT = (
    "Dask converts a column of objects to strings, unless dataframe.convert-string is False in its "
    "configuration."
)


class FeatureHasher(HashingTransformer):
    """Sum each sample's values in the columns that the hashes of their names select.

    The hashes are scikit-learn's. X has one sample in each element, as a list or a Series of dicts
    does, or in each row of a frame.

    Parameters
    ----------
    n_features : int, default=2**20
        The number of columns. A power of two spreads the names most evenly.
    input_type : {"dict", "pair", "string"}, default="dict"
        Whether a sample maps names to values, lists (name, value) pairs, or lists names whose value
        is 1. A string as a value stands for the name "name=value" with the value 1. With "dict", a
        frame's row maps its columns' names to its values, and a dict's None values are skipped.
    dtype : dtype, default=float64
        That of the result.
    alternate_sign : bool, default=True
        Whether the hash also chooses the value's sign, so that collisions cancel on average.

    Examples
    --------
    >>> import pandas as pd
    >>> from dmlstats.feature_extraction import FeatureHasher
    >>> hasher = FeatureHasher(4)
    >>> hasher.transform([{"tree": "ash", "height": 20}]).toarray()
    array([[ 0.,  1.,  0., 20.]])
    >>> hasher.transform(pd.DataFrame({"tree": ["ash"], "height": [20]})).toarray()
    array([[ 0.,  1.,  0., 20.]])
    """

    __metadata_request__transform = {"raw_X": metadata_routing.UNUSED}  # noqa: RUF012

    def __init__(
        self,
        n_features: int = 2**20,
        *,
        input_type: str = "dict",
        dtype: Any = np.float64,
        alternate_sign: bool = True,
    ) -> None:
        self.n_features = n_features
        self.input_type = input_type
        self.dtype = dtype
        self.alternate_sign = alternate_sign

    def transform(self, raw_X: Any) -> Any:  # type: ignore[override]
        """Return a CSR matrix, or for Dask input a lazy array of CSR blocks."""
        return super().transform(raw_X)

    def _check_parameters(self) -> None:
        super()._check_parameters()
        check_options(self, input_type=("dict", "pair", "string"))

    def _as_document_table(self, X: Any) -> Any:
        # Each row of an array is a sample, even if it has one column.
        return super()._as_document_table(list(X) if type(X) is np.ndarray and X.ndim > 1 else X)

    def _check_documents(self, data: Dataset) -> None:
        if self.input_type == "dict" and data.reader.X.origin.names is None:
            super()._check_documents(data)

    def _build_transform_output(self, data: Dataset) -> SparseOutput:
        self._check_parameters()
        self._check_documents(data)
        hasher = _BlockHasher(self.get_params(deep=False) | {"dtype": np.dtype(self.dtype)})
        return SparseOutput(hasher, self.n_features, np.dtype(self.dtype), get_sparse_container())

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.string = self.input_type == "string"
        tags.input_tags.dict = self.input_type == "dict"
        return tags


@dataclass(frozen=True)
class _BlockHasher:
    """Calls scikit-learn's hasher, which reads Python objects as fast as they could be packed."""

    parameters: dict[str, Any]

    def __call__(self, block: Block) -> SparsePanel:
        names = "n_features", "input_type", "dtype", "alternate_sign"
        hasher = feature_extraction.FeatureHasher(**{key: self.parameters[key] for key in names})
        if not block.X.n_rows:
            return SparsePanel.from_scipy(hasher.transform([{}])[:0])
        return SparsePanel.from_scipy(hasher.transform(self._read_samples(block)))

    def _read_samples(self, block: Block) -> Iterable[Any]:
        columns = [read_documents(block, index).tolist() for index in range(block.X.n_columns)]
        names, input_type = block.origins[0].names, self.parameters["input_type"]
        types = set(map(type, columns[0]))
        if input_type == "dict" and len(columns) == 1 and types == {list}:  # An Arrow map.
            return map(dict, columns[0])
        has_mappings = all(hasattr(sample_type, "items") for sample_type in types)
        if input_type == "dict" and not (has_mappings and len(columns) == 1):
            if names is None or any(hasattr(sample_type, "items") for sample_type in types):
                raise TypeError(
                    f"With input_type='dict', a sample must be a dict, but {describe_column(block)}"
                    f" holds {sorted(sample_type.__name__ for sample_type in types)}."
                )
            if len(columns) == 1 and types == {str} and all(map(_is_dict_repr, columns[0])):
                raise TypeError(
                    f"{describe_column(block)} holds strings such as {columns[0][0]!r:.80}, not "
                    f"dicts. {_CONVERT_STRING_HINT}"
                )
            return (dict(zip(names, row, strict=True)) for row in zip(*columns, strict=True))
        if len(columns) > 1:
            return zip(*columns, strict=True)
        if any(issubclass(sample_type, str) for sample_type in types):
            raise ValueError(
                f"Samples can not be a single string, as in {describe_column(block)}. With "
                f"input_type={input_type!r}, each sample must be a list. {_CONVERT_STRING_HINT}"
            )
        has_nulls = types == {dict} and None in chain.from_iterable(map(dict.values, columns[0]))
        return map(_drop_null_values, columns[0]) if has_nulls else columns[0]


def _is_dict_repr(value: str) -> bool:
    return value == "{}" or (value.startswith(("{'", '{"')) and value.endswith("}"))


def _drop_null_values(sample: dict[Any, Any]) -> dict[Any, Any]:
    """Drop the keys that an Arrow or Parquet struct adds, with None, to a dict that lacks them."""
    return {name: value for name, value in sample.items() if value is not None}
