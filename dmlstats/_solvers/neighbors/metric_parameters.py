"""The parameters `metric`, `p` and `metric_params`, which together name one distance."""

from collections.abc import Mapping
from numbers import Real
from typing import Any

import numpy as np
from sklearn.neighbors import VALID_METRICS

from dmlstats._solvers.neighbors.distance_metric import DistanceMetric
from dmlstats._validation import make_argument_error, make_parameter_error
from dmlstats._warnings import warn

_ALIASES = {
    "l2": "euclidean",
    "l1": "manhattan",
    "cityblock": "manhattan",
    "infinity": "chebyshev",
    "p": "minkowski",
}
_NAMES_BY_POWER = {1: "manhattan", 2: "euclidean", np.inf: "chebyshev"}
_NAMES = {*VALID_METRICS["brute"], *_ALIASES}


def resolve_metric(
    model: Any, is_sparse: bool = False, default_power: float | None = None
) -> DistanceMetric:
    """Validate the model's parameters, and return their distance under its simplest name."""
    metric = model.metric
    if not (callable(metric) or (isinstance(metric, str) and metric in _NAMES)):
        raise make_parameter_error(model, "metric", f"a callable or one of {sorted(_NAMES)}")
    is_tree = model.algorithm in ("kd_tree", "ball_tree")
    if is_tree and not callable(metric) and metric not in VALID_METRICS[model.algorithm]:
        raise ValueError(
            f"Metric {metric!r} not valid for algorithm={model.algorithm!r}. Use algorithm='auto'."
        )
    if not isinstance(model.metric_params, Mapping | None):
        raise make_parameter_error(model, "metric_params", "a dict or None")
    name = metric if callable(metric) else _ALIASES.get(metric, metric)
    params = dict(model.metric_params or {})
    power = default_power if model.p is None else model.p
    power = params.get("p", power) if name == "minkowski" else power
    is_unused = power is None and name != "minkowski"
    if not (is_unused or (isinstance(power, Real) and float(power) > 0)):
        description = f"The 'p' parameter of {type(model).__name__}"
        raise make_argument_error(power, description, "a positive number")
    if name == "minkowski":
        if params.get("w") is not None or power not in _NAMES_BY_POWER:
            return DistanceMetric(name, {"w": None, **params, "p": power})
        name = _NAMES_BY_POWER[power]
        params = {key: value for key, value in params.items() if key not in ("p", "w")}
    if params and name in (*_NAMES_BY_POWER.values(), "cosine", "precomputed"):
        raise make_parameter_error(model, "metric_params", f"empty for the metric {name!r}")
    return DistanceMetric(name, params, is_sparse and callable(name))


def warn_if_power_repeats(model: Any) -> None:
    if model.p is not None and "p" in (model.metric_params or ()):
        warn(f"metric_params has 'p', which overrides p={model.p}.", SyntaxWarning)
