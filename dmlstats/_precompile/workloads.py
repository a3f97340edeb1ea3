"""A small call of each public estimator, statistic and metric, which compiles its kernels.

They are found through `__all__`, and their arguments through their tags and parameter names, so a
new one needs an entry here only for arguments that cannot be inferred.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from inspect import Parameter, isfunction, signature
from itertools import islice
from pkgutil import resolve_name
from types import ModuleType
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse, special
from sklearn.base import BaseEstimator
from sklearn.utils import get_tags

import dmlstats

_FUNCTION_MODULES = "stats", "metrics"
_OTHER_FUNCTIONS = "calibration.calibration_curve", "model_selection.train_test_split"
# These have no kernels of their own: they call those of the estimators that they are given.
_COMPOSITE_ESTIMATORS = frozenset({
    "ColumnTransformer", "FeatureUnion", "FormulaRegression", "GridSearchCV", "Pipeline",
    "RandomizedSearchCV", "TransformedTargetRegressor", "TunedThresholdClassifierCV",
})  # fmt: skip
# Some kernels are used only for long tables.
_SHORT_ROWS, _LONG_ROWS = 300, 300_000
_METHOD_ROWS = {
    **dict.fromkeys(["predict", "predict_proba", "decision_function", "transform"], 5000),
    **dict.fromkeys(["score_samples", "kneighbors", "radius_neighbors", "apply", "shap_values"], 5),
}
_SHORT_FIT = {
    "max_iter": 3,
    "n_estimators": 2,
    "max_depth": 8,
    "n_init": 1,
    "n_resamples": 10,
    "cv": 2,
}
# The arguments of each call, where the defaults are incomplete or leave out a common kernel.
_VARIANTS: dict[str, list[dict[str, Any]]] = {
    "CalibratedClassifierCV": [{"method": "sigmoid"}, {"method": "isotonic"}],
    "CountVectorizer": [{}, {"ngram_range": (1, 2)}],
    "FixedEffectsRegression": [{"fixed_effects": [0]}, {"fixed_effects": [0, 1, 2]}],
    "GroupedRegression": [{"by": [0]}],
    "HistGradientBoostingRegressor": [{}, {"categorical_features": [0]}],
    "KMeans": [{"n_clusters": 30, "max_iter": 5}],  # A smaller fit uses no distance bounds.
    "NearestNeighbors": [{}, {"metric": "manhattan"}],
    "PCA": [{}, {"n_components": 2}],
    "RandomForestRegressor": [{}, {"categorical_features": [0]}],
    "auc": [{"x": [0, 1], "y": [0, 1]}],
    "corr": [{}, {"method": "spearman"}],
    "fbeta_score": [{"beta": 2}],
    "ks_1samp": [{"cdf": special.ndtr}],
    "mean_pinball_loss": [{"alpha": 0.3}],
    "ttest_1samp": [{"popmean": 0.5}],
}
# The functions that compare two numeric vectors, and not two of labels.
_NUMERIC_SUFFIXES = "_error", "_deviance", "pinball_loss", "r2_score", "variance_score", "ttest_rel"


@dataclass(frozen=True)
class _Input:
    """A positive `X` whose first three columns have few values, and vectors of its length."""

    X: Any
    values: np.ndarray
    labels: np.ndarray
    weights: np.ndarray | None = None


def list_workloads() -> list[str]:
    return [*_iterate_members(dmlstats), *_OTHER_FUNCTIONS]


def _iterate_members(module: ModuleType) -> Iterator[str]:
    module_name = module.__name__.partition(".")[2]
    for name in sorted(set(module.__all__) - _COMPOSITE_ESTIMATORS):
        member = getattr(module, name)
        is_estimator = isinstance(member, type) and issubclass(member, BaseEstimator)
        if is_estimator or (module_name in _FUNCTION_MODULES and isfunction(member)):
            yield f"{module_name}.{name}"
        elif isinstance(member, ModuleType):
            yield from _iterate_members(member)


def select_workloads(prefixes: Sequence[str]) -> list[str]:
    """Return the workloads that are named in `prefixes` or whose module is, or else all."""
    workloads, selected = list_workloads(), []
    for prefix in prefixes:
        matches = [name for name in workloads if f"{name}.".startswith(f"{prefix}.")]
        if not matches:
            raise ValueError(
                "names must be modules with kernels or their members, such as 'stats' or "
                f"'cluster.KMeans', got {prefix!r}."
            )
        selected += matches
    return list(dict.fromkeys(selected)) or workloads


def run_workload(name: str, dtype: str, covers_all_inputs: bool) -> None:
    """Call a workload on a long frame, and with `covers_all_inputs` on short tables too."""
    member = resolve_name(f"dmlstats.{name}")
    call, parameters = _fit if isinstance(member, type) else _call, signature(member).parameters
    options = {key: value for key, value in _SHORT_FIT.items() if key in parameters}
    frame_rows = _SHORT_ROWS if "silhouette" in name else _LONG_ROWS  # Its time is quadratic.
    for data in islice(_iterate_inputs(frame_rows, dtype), None if covers_all_inputs else 1):
        for arguments in _VARIANTS.get(member.__name__, [{}]):
            call(member, options | arguments, data)


def _iterate_inputs(frame_rows: int, dtype: str) -> Iterator[_Input]:
    """Yield a narrow frame, a wider row-major array with weights and three classes, and CSR."""
    rng = np.random.default_rng(0)

    def draw_input(row_count: int, column_count: int, class_count: int) -> _Input:
        X = rng.uniform(0.1, 0.9, (row_count, column_count + 1)).round(3).astype(dtype)
        X[:, :3] = rng.integers(1, 30, (row_count, 3))
        return _Input(X[:, :-1].copy(), X[:, -1].copy(), np.arange(row_count) % class_count)

    data = draw_input(frame_rows, 4, 2)
    yield replace(data, X=pd.DataFrame(np.asfortranarray(data.X)))
    data = draw_input(_SHORT_ROWS, 20, 3)
    yield replace(data, weights=rng.integers(1, 3, _SHORT_ROWS).astype(np.float64))
    yield replace(data, X=sparse.csr_array(data.X * (rng.random(data.X.shape) < 0.2)))


def _fit(cls: type, arguments: dict[str, Any], data: _Input) -> None:
    model = cls(**arguments)
    tags, X = get_tags(model), data.X
    if sparse.issparse(X) and (not tags.input_tags.sparse or "categorical_features" in arguments):
        return
    if tags.input_tags.string and not tags.input_tags.two_d_array:
        X = [f"word{label} Étude" for label in data.labels[:_SHORT_ROWS]]
    elif tags.input_tags.dict and not tags.input_tags.two_d_array:
        X = [{f"word{label}": 1} for label in data.labels[:_SHORT_ROWS]]
    elif tags.target_tags.one_d_labels:
        X = data.labels
    y = data.values if tags.estimator_type == "regressor" else data.labels
    parameters = signature(model.fit).parameters
    weights = {"sample_weight": data.weights} if "sample_weight" in parameters else {}
    model.fit(X, *([y] if len(parameters) > 1 else []), **weights)
    for method, row_count in _METHOD_ROWS.items():
        if hasattr(model, method):
            getattr(model, method)(X[:row_count])


def _call(function: Callable[..., Any], arguments: dict[str, Any], data: _Input) -> None:
    if sparse.issparse(data.X):  # The estimators compile the sparse kernels.
        return
    name, parameters = function.__name__, signature(function).parameters
    if "stratify" in parameters:
        for strata in (None, data.labels):
            function(data.X, stratify=strata)
        return
    labels, scores = data.labels % 2, data.values[::-1].copy()
    pair = (data.values, scores) if name.endswith(_NUMERIC_SUFFIXES) else (labels, labels[::-1])
    candidates = {
        "X": labels if name == "value_counts" else data.X,
        **dict.fromkeys(["a", "y_true", "labels", "labels_true"], pair[0]),
        **dict.fromkeys(["b", "y_pred", "labels_pred"], pair[1]),
        **dict.fromkeys(["y_score", "y_prob", "y_proba"], scores),
    }
    required = [
        key
        for key, parameter in parameters.items()
        if parameter.default is Parameter.empty or key in ("X", "y_proba")
    ]
    arguments = {key: candidates[key] for key in required if key in candidates} | arguments
    arguments |= dict.fromkeys(parameters.keys() & {"sample_weight", "weights"}, data.weights)
    if "by" in parameters:
        function(**arguments, by=labels)
    if "column" not in parameters:  # A test that has this parameter needs groups.
        function(**arguments)
