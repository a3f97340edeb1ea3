"""The base of transformers that keep some of the columns."""

from functools import partial
from itertools import compress
from typing import Any

from sklearn.feature_selection import SelectorMixin

from dmlstats._engine.dataset import Dataset
from dmlstats._engine.inputs.table_types import get_common_dtype
from dmlstats._estimator.transformer import (
    Step,
    StepTransformer,
    get_column_dtypes,
    is_frame_output,
)
from dmlstats._solvers.preprocessing.feature_selection import insert_zero_columns, select_features
from dmlstats._warnings import warn


class Selector(StepTransformer, SelectorMixin):
    """A subclass implements `_get_support_mask`. Selected columns keep their names and dtypes."""

    _accepts_sparse = True

    def inverse_transform(self, X: Any) -> Any:
        """Return X with columns of zeros for the dropped features. On Dask the result is lazy."""
        data = self._create_inverse_dataset(X)
        table, sparse = data.tables[0], data.rows.sparse
        dtype = getattr(table, "dtype", data.reader.dtype)
        step = Step(
            partial(insert_zero_columns, self.get_support()), self.n_features_in_,
            dtype if dtype.kind in "biu" else data.reader.dtype, None, nonzeros_per_row=0,
            is_sparse=sparse,
        )  # fmt: skip
        return step.compute_transform(data, self._get_input_names)

    def _transform(self, data: Dataset) -> Any:
        if not self.get_support().any():
            warn("No features were selected: the result has no columns.")
        return super()._transform(data)

    def _get_step_names(self) -> tuple[str, ...]:
        """Name only the selected columns, which may be a small part of a wide table."""
        names, indices = self._column_names, self.get_support(indices=True).tolist()
        has_names = names and (self._has_derived_names or hasattr(self, "feature_names_in_"))
        return tuple(names[j] if names and has_names else f"x{j}" for j in indices)

    def _build_step(self, data: Dataset) -> Step:
        mask, input_dtypes = self.get_support(), get_column_dtypes(data)
        dtypes, sparse = tuple(compress(input_dtypes, mask.tolist())), data.rows.sparse
        return Step(
            partial(select_features, mask, self._accepts_nan), len(dtypes),
            get_common_dtype(dtypes or input_dtypes), self._get_step_names(), dtypes or None,
            nonzeros_per_row=0 if sparse else None, is_sparse=sparse,
            is_frame=is_frame_output(self),
        )  # fmt: skip
