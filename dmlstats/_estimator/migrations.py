"""Conversion of states in earlier stored formats to the current one, one format at a time.

Formats 1 and 2 are `vars(estimator)`. This module refers only to public class names and to strings
in stored states, so renames elsewhere must never change it.
"""

from typing import Any

import numpy as np

# fmt: off
_TWEEDIE_CLASSES = {"GammaRegressor", "PoissonRegressor", "TweedieRegressor"}
_GLM_CLASSES = {"LogisticRegression", *_TWEEDIE_CLASSES}
_LINEAR_CLASSES = {"ElasticNet", "ElasticNetCV", "LinearRegression", "Ridge", "RidgeCV"}
_MIN_MAX_CLASSES = {"MaxAbsScaler", "MinMaxScaler"}
_CLASSIFIER_CLASSES = {
    "GaussianNB", "KNeighborsClassifier", "LinearDiscriminantAnalysis", "LogisticRegression",
    "MultinomialNB",
}
# For sets of classes, each private attribute of format 2 and its field in format 3. The items of an
# attribute with a tuple of fields become separate fields.
_FORMAT_2_FIELDS: list[tuple[set[str], dict[str, Any]]] = [
    (_CLASSIFIER_CLASSES, {"_target_name": "target_name", "_fitted_type": "fitted_dtype"}),
    (_LINEAR_CLASSES | _GLM_CLASSES, {"_coef": "coef", "_intercept": "intercept", "_bias": "bias"}),
    (_LINEAR_CLASSES, {"_factor": "qr_factor", "_mean": "mean", "_target_names": "target_names"}),
    ({"LinearRegression"}, {
        "_log_weights": "log_weight_sum", "_centred": "has_intercept",
        "_constrained": "is_constrained", "_precisions": "has_precision_weights",
    }),
    (_GLM_CLASSES, {"_centre": "center", "_errors": "standard_errors"}),
    (_TWEEDIE_CLASSES, {
        "_fitted_family": "family", "_target_name": "target_name", "_offset_name": "offset_name",
        "_requires_offset": "requires_offset",
    }),
    ({"PCA", "TruncatedSVD"}, {"_factor": "qr_factor", "_axes": "components"}),
    ({"PCA"}, {"_mean": "mean", "_mean_remainder": "mean_remainder"}),
    ({"LinearDiscriminantAnalysis"}, {
        "_precise": ("coef", "intercept", "center", "scalings"), "_bias": "bias",
        "_n_features_out": "output_count",
    }),
    ({"GaussianNB"}, {
        "_stored": "class_moments", "_closed": "has_declared_classes",
        "_precise": ("priors", "means", "variances"),
    }),
    ({"MultinomialNB"}, {"_stored": "class_sums", "_closed": "has_declared_classes"}),
    ({"KMeans"}, {"_centres": "centers", "_remainders": "center_remainders"}),
    ({"KNeighborsClassifier", "KNeighborsRegressor", "NearestNeighbors"}, {"_index": "index"}),
    ({"KNeighborsRegressor"}, {"_is_flat": "has_flat_target", "_target_names": "target_names"}),
    ({"ColumnTransformer"}, {"_positions": "column_indices", "_names_made": "output_names"}),
    ({"SimpleImputer"}, {
        "_takes_labels": "accepts_labels", "_has_gaps": "has_missing",
        "_kept": "retained_indices", "_indicated": "indicator_indices",
    }),
    ({"StandardScaler"}, {"_moments": "moments"}),
    (_MIN_MAX_CLASSES, {"_extremes": "min_max", "_remainders": "min_max_remainders"}),
    ({"MinMaxScaler"}, {"_range": "output_range", "_scale": "scale"}),
    ({"RobustScaler"}, {"_median": "median", "_median_remainder": "median_remainder"}),
    ({"OneHotEncoder", "OrdinalEncoder"}, {
        "_infrequent": "infrequent_masks", "_has_limits": "has_frequency_limits",
    }),
    ({"OneHotEncoder"}, {"_dropped": "dropped_groups", "_stored": "nonzeros_per_row"}),
    ({"PolynomialFeatures"}, {"_polynomials": "expansion"}),
]
_MOMENTS_FIELDS = {
    "weight": "weight_sum", "origin": "origin", "offset": "offset", "squares": "sum_of_squares",
    "missing": "missing_weight",
}
_QR_FACTOR_FIELDS = {
    "n_rows": "row_count", "triangle": "r_factor", "narrow": "float32_counts",
    "typical_sizes": "typical_magnitudes",
}
# fmt: on
# Format 2 held these records as dicts or sequences. The inner keys are their keys or indices.
_FORMAT_2_RECORDS: dict[str, dict[Any, str]] = {
    "moments": _MOMENTS_FIELDS,
    "class_moments": dict(enumerate(_MOMENTS_FIELDS.values())),
    "min_max": {"least": "minimum", "most": "maximum", "n_rows": "row_count"},
    "family": {0: "power", 1: "has_log_link"},
    "index": {0: "points", 1: "targets"},
    "expansion": dict(
        enumerate(["feature_count", "min_degree", "max_degree", "interaction_only", "include_bias"])
    ),
}


def migrate_state(cls: type, state: dict[str, Any]) -> dict[str, Any]:
    """Return the state of an estimator of class `cls` in the current format."""
    if state["format"] == 3:
        return state
    class_names = {base.__name__ for base in cls.__mro__ if base.__module__.startswith("dmlstats.")}
    attributes = dict(state["attributes"])
    if state["format"] == 1 and "n_features_in_" in attributes:
        _add_format_2_attributes(class_names, attributes)
    return _convert_to_format_3(class_names, attributes)


def _add_format_2_attributes(class_names: set[str], attributes: dict[str, Any]) -> None:
    zeros = np.zeros(attributes["n_features_in_"])
    # Format 1 did not record an offset that was passed as data.
    requires_offset = attributes.get("_offset_name") is not None
    defaults = [
        (_LINEAR_CLASSES | _GLM_CLASSES, "_bias", None),
        (_TWEEDIE_CLASSES, "_requires_offset", requires_offset),
        ({"PCA"}, "_mean_remainder", zeros),
        ({"KMeans"}, "_remainders", 0.0),
        (_MIN_MAX_CLASSES, "_remainders", np.zeros((2, 1))),
        ({"RobustScaler"}, "_median_remainder", zeros),
    ]
    attributes |= {name: value for owners, name, value in defaults if owners & class_names}
    if class_names & {"PCA", "TruncatedSVD", *_LINEAR_CLASSES} and (
        factor := attributes["_factor"]
    ):
        attributes["_factor"] = factor | {"typical_sizes": np.full(len(factor["weight"]), np.nan)}


def _convert_to_format_3(class_names: set[str], attributes: dict[str, Any]) -> dict[str, Any]:
    renames: dict[str, Any] = {name: name for name in attributes if name.endswith("_")}
    renames |= {"_column_names": "column_names", "_names_are_derived": "has_derived_names"}
    for owners, class_renames in _FORMAT_2_FIELDS:
        if owners & class_names:
            renames |= class_renames
    fields: dict[str, Any] = {}
    for attribute in [name for name in attributes if name in renames]:
        name, value = renames[attribute], attributes.pop(attribute)
        if isinstance(name, tuple):
            fields.update(zip(name, value, strict=True))
        elif name == "qr_factor" and value is not None:
            moments = _rename_items(value, _MOMENTS_FIELDS)
            fields[name] = _rename_items(value, _QR_FACTOR_FIELDS) | {"moments": moments}
        elif name in _FORMAT_2_RECORDS:
            fields[name] = _rename_items(value, _FORMAT_2_RECORDS[name])
        else:
            fields[name] = value
    return {"format": 3, "fields": fields, "attributes": attributes}


def _rename_items(record: Any, names: dict[Any, str]) -> dict[str, Any]:
    return {name: record[key] for key, name in names.items()}
