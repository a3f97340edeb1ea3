"""The sweep's calls of feature engineering and feature selection."""

from collections.abc import Iterator
from dataclasses import replace
from operator import attrgetter
from typing import Any

import numpy as np

from benchmarks.implementations import import_object
from benchmarks.suites.sweep_call import Call
from benchmarks.suites.sweep_estimators import make_calls
from benchmarks.suites.sweep_functions import make_sklearn_call

CASES = "base", "small", "pandas", "persisted", "Parquet"
# scikit-learn's default is a sample, whose quantiles differ from the exact ones.
ALL_ROWS = {"subsample": None}


def make_transformer_calls(path: str, fitted: str, *roles: str, **fields: Any) -> Iterator[Call]:
    return make_calls(path, fitted, roles or ("X",), **{"cases": CASES} | fields)


def make_function_call(path: str, *roles: str, **options: Any) -> Call:
    def call(library: str, *arguments: Any) -> Any:
        return import_object(f"{library}.{path}")(*arguments, **options)

    return make_sklearn_call(path, roles, call, cases=CASES)


CALLS = [
    *make_transformer_calls(
        "preprocessing.TargetEncoder", "encodings_", "categories", "y", columns=4, row_divisor=2
    ),
    *make_transformer_calls(
        "preprocessing.QuantileTransformer", "quantiles_", parameters=ALL_ROWS, row_divisor=4
    ),
    *make_transformer_calls(
        "preprocessing.KBinsDiscretizer",
        "bin_edges_",
        parameters=ALL_ROWS,
        fit={"extract_values": lambda model: np.hstack(model.bin_edges_)},
        row_divisor=2,
    ),
    *make_transformer_calls(
        "preprocessing.SplineTransformer",
        "bsplines_",
        fit={"extract_values": lambda model: [spline.t for spline in model.bsplines_]},
        row_divisor=8,
    ),
    *make_transformer_calls(
        "preprocessing.LabelBinarizer",
        "classes_",
        "group",
        trained_on=attrgetter("in_memory"),
        columns=1,
    ),
    replace(
        make_function_call("preprocessing.label_binarize", "group", classes=range(10)), columns=1
    ),
    # With a threshold of 0, scikit-learn reports a column's range where that is below its variance.
    *make_transformer_calls(
        "feature_selection.VarianceThreshold", "variances_", parameters={"threshold": 1e-9}
    ),
    *make_transformer_calls("feature_selection.SelectKBest", "scores_", "X", "label"),
    *make_transformer_calls("feature_selection.SelectPercentile", "scores_", "X", "label"),
    make_function_call("feature_selection.f_classif", "X", "label"),
    make_function_call("feature_selection.chi2", "counts", "label"),
    make_function_call("feature_selection.f_regression", "X", "y"),
    make_function_call("feature_selection.r_regression", "X", "y"),
]
