"""The sweep's calls of forests, each compared through a statistic that sampling barely changes."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from benchmarks.suites.sweep_call import Call
from benchmarks.suites.sweep_estimators import make_calls

CASES = "base", "small", "pandas", "persisted", "Parquet"
PARAMETERS = {"n_estimators": 20, "random_state": 0, "n_jobs": -1}


def make_forest_calls(name: str, *target: str) -> Iterator[Call]:
    calls = make_calls(
        f"ensemble.{name}",
        "n_features_in_",
        ("X", *target),
        PARAMETERS | ({"max_depth": 12} if target else {}),
        extra_peers="intelex" if target else "",
        row_divisor=4,
        tolerance=0.1,
        cases=CASES,
    )
    for call in calls:
        is_fit = call.name.endswith(".fit")
        yield call if is_fit else replace(call, extract_values=np.mean)


CALLS = [
    *make_forest_calls("RandomForestClassifier", "label"),
    *make_forest_calls("RandomForestRegressor", "y"),
    *make_forest_calls("IsolationForest"),
]
