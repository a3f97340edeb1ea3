"""The parameters of a random forest, and their conversion to the kernels' settings."""

from dataclasses import dataclass
from math import ceil, log
from numbers import Integral
from typing import Any

import numpy as np

from dmlstats._solvers.trees.binning import Binning
from dmlstats.devices.kernel_api.forests import (
    ABSOLUTE_ERROR,
    CATEGORICAL,
    ENTROPY,
    POISSON,
    SETTINGS,
    SQUARED_ERROR,
    Record,
)

_UNLIMITED_DEPTH = 2**31 - 1


@dataclass(frozen=True)
class ForestParameters:
    """The estimator's validated parameters, with a seed for each tree to grow.

    `memory_budget` is the bytes that a rank may use for gathered rows and histograms. By default it
    is a share of the spare memory. It never changes the trees.
    """

    seeds: np.ndarray
    criterion: str
    max_depth: int | None
    min_samples_split: float
    min_samples_leaf: float
    min_weight_fraction_leaf: float
    max_features: str | float | None
    max_leaf_nodes: int | None
    min_impurity_decrease: float
    bootstrap: bool
    max_samples: float | None
    ccp_alpha: float
    class_weight: Any
    monotonic_signs: np.ndarray
    categorical_features: np.ndarray
    object_features: np.ndarray
    memory_budget: int | None

    def create_settings(
        self, binning: Binning, row_count: int, target_count: int, class_counts: list[int] | None
    ) -> Record:
        """Return the settings of every tree. `class_counts` has each target's number of classes."""
        settings = np.zeros(1, SETTINGS)[0]
        settings["criterion"] = criterion = _encode_criterion(self.criterion)
        # One target with two classes is a regression on the indicator of the second.
        settings["is_one_hot"] = is_one_hot = class_counts not in (None, [2])
        settings["target_count"] = target_count
        settings["channel_count"] = sum(class_counts or ()) if is_one_hot else target_count
        settings["impurity_scale"] = (
            1 / log(2) if criterion == ENTROPY else 2 if class_counts == [2] else 1
        ) / target_count
        min_leaf_rows = _count_rows(self.min_samples_leaf, row_count)
        min_split_rows = max(_count_rows(self.min_samples_split, row_count), 2 * min_leaf_rows)
        settings["min_samples_leaf"], settings["min_samples_split"] = min_leaf_rows, min_split_rows
        settings["cell_width"] = 1 + settings["channel_count"] + (min_leaf_rows > 1)
        settings["count_offset"] = (settings["cell_width"] - 1) * (min_leaf_rows > 1)
        settings["max_depth"] = min(self.max_depth or _UNLIMITED_DEPTH, _UNLIMITED_DEPTH)
        settings["max_leaf_nodes"] = min(self.max_leaf_nodes or 0, row_count + 1)
        # A feature with very many categories has several columns.
        column_count, feature_count = len(binning.features), binning.features[-1] + 1
        settings["feature_count"] = column_count
        selected_count = count_max_features(self.max_features, feature_count)
        settings["max_features"] = selected_count * column_count // feature_count
        return settings

    def get_feature_kinds(self, binning: Binning) -> np.ndarray:
        """Return `CATEGORICAL` or the monotonic direction for each column."""
        return np.where(binning.is_categorical, CATEGORICAL, self.monotonic_signs[binning.features])


def count_max_features(max_features: Any, feature_count: int) -> int:
    """Return the number of features that the parameter `max_features` selects."""
    if max_features is None or isinstance(max_features, Integral):
        return min(int(max_features or feature_count), feature_count)
    if isinstance(max_features, str):
        return max(
            1, int(np.sqrt(feature_count) if max_features == "sqrt" else np.log2(feature_count))
        )
    return max(1, int(max_features * feature_count))


def _count_rows(count_or_fraction: float, row_count: int) -> int:
    if isinstance(count_or_fraction, Integral):
        return min(int(count_or_fraction), row_count + 1)
    return ceil(count_or_fraction * row_count)


def _encode_criterion(name: str) -> int:
    codes = {
        "gini": SQUARED_ERROR,
        "entropy": ENTROPY,
        "log_loss": ENTROPY,
        "squared_error": SQUARED_ERROR,
        "friedman_mse": SQUARED_ERROR,
        "poisson": POISSON,
        "absolute_error": ABSOLUTE_ERROR,
    }
    return codes[name]
