"""The parameter `categorical_features` of tree models."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
import pyarrow
from sklearn.utils.validation import check_is_fitted

from dmlstats._engine.dataset import Dataset
from dmlstats._estimator.serialization import declare_fields
from dmlstats._solvers.trees.categories import CategoryEncoder
from dmlstats._summaries.core.block import Block
from dmlstats.ensemble._base import TreeModel


class CategoricalTreeModel(TreeModel):
    """A tree model with `categorical_features`, whose fit sets `_encoder`."""

    _stored_fields = declare_fields(encoder=("_encoder", CategoryEncoder))
    _accepts_raw_columns = True
    categorical_features: Any
    _encoder: CategoryEncoder

    @property
    def is_categorical_(self) -> np.ndarray | None:
        """A mask of the categorical features, or None if there is none."""
        check_is_fitted(self)
        features = self._encoder.features
        return np.isin(np.arange(self.n_features_in_), features) if len(features) else None

    def _get_feature_transforms(self) -> tuple[Callable[[Block], Block], ...]:
        return (self._encoder,)

    def _find_object_features(self, data: Dataset, is_numeric: np.ndarray) -> np.ndarray:
        """Return the features outside the mask `is_numeric` that are categorical if they hold text.

        The dtype `object` also holds numbers, such as decimals, so only a read can tell.
        """
        dtypes = data.reader.X.dtypes if isinstance(self.categorical_features, str) else None
        features = np.flatnonzero([pd.api.types.is_object_dtype(dtype) for dtype in dtypes or ()])
        return features[~is_numeric[features]]

    def _find_categorical_features(self, data: Dataset) -> np.ndarray:
        """Return the sorted indices of the features that `categorical_features` selects."""
        selection, features = self.categorical_features, data.reader.X
        if isinstance(selection, str):
            requirement = "'from_dtype', None, or an array of indices, names or booleans"
            self._require_parameter("categorical_features", selection == "from_dtype", requirement)
            return np.flatnonzero([*map(_is_categorical_dtype, features.dtypes or ())])
        items = np.asarray(() if selection is None else selection)
        if not items.size:
            return np.empty(0, np.intp)
        types = sorted({type(item).__name__ for item in items.ravel().tolist()})
        if items.ndim != 1 or (items.dtype.kind not in "biu" and types != ["str"]):
            description = ", ".join(types) if items.dtype == object else items.dtype.name
            raise ValueError(
                "categorical_features must be an array-like of bool, int or str, got: "
                f"{description}."
            )
        if items.dtype == bool:
            if len(items) != features.n_columns:
                raise ValueError(
                    "categorical_features set as a boolean mask must have shape (n_features,), "
                    f"which is ({features.n_columns},), got {items.shape}."
                )
            return np.flatnonzero(items)
        if types == ["str"]:
            return np.unique(_find_feature_indices(items.tolist(), features.origin.names))
        if items.min() < 0 or items.max() >= features.n_columns:
            raise ValueError(
                "categorical_features set as integer indices must be in [0, n_features - 1], "
                f"which is [0, {features.n_columns - 1}], got {items.tolist()}."
            )
        return np.unique(items).astype(np.intp)


def _is_categorical_dtype(dtype: Any) -> bool:
    """Return whether a frame's column is declared to hold categories or text."""
    if isinstance(dtype, pd.ArrowDtype):
        return dtype.kind in "SU" or pyarrow.types.is_dictionary(dtype.pyarrow_dtype)
    return isinstance(dtype, pd.CategoricalDtype | pd.StringDtype)


def _find_feature_indices(names: list[str], feature_names: tuple[str, ...] | None) -> list[int]:
    if feature_names is None:
        raise ValueError(
            "categorical_features should be passed as an array of integers or as a boolean mask "
            f"when the model is fitted on data without feature names. It is {names}."
        )
    if unknown := [name for name in names if name not in feature_names]:
        raise ValueError(
            f"categorical_features has an item value {unknown[0]!r} which is not a valid feature "
            f"name of the training data. Those are {list(feature_names)!r:.300}."
        )
    return [feature_names.index(name) for name in names]
