"""The sweep's calls of fixed effects, regressions by group and the bootstrap."""

from typing import Any

import numpy as np
import pandas as pd

from benchmarks.data import JobInput
from benchmarks.jobs import JOBS, inference
from benchmarks.suites.sweep_call import Call
from dmlstats import linear_model, stats

CASES = "base", "small", "pandas", "persisted", "lazy", "Parquet"


def to_named_frame(X: Any, y: Any) -> JobInput:
    return JobInput(pd.DataFrame(X).rename(columns="v{}".format), np.asarray(y))


def fit_fixed_effects(X: Any, y: Any) -> Any:
    return linear_model.FixedEffectsRegression([X.shape[1] - 2, X.shape[1] - 1]).fit(X, y).coef_


def fit_groups(X: Any, y: Any) -> Any:
    return linear_model.GroupedRegression(X.shape[1] - 1).fit(X, y).coef_


CALLS = [
    Call(
        "linear_model.FixedEffectsRegression.fit",
        ("categories", "y"),
        fit_fixed_effects,
        {
            "pyfixest": lambda X, y: JOBS["fixed-effects-easy"].peers["pyfixest"](
                to_named_frame(X, y)
            )
        },
        extract_values=np.asarray,
        cases=CASES,
    ),
    Call(
        "linear_model.GroupedRegression.fit",
        ("categories", "y"),
        fit_groups,
        {"pandas and NumPy": lambda X, y: inference.fit_groups_in_pandas(to_named_frame(X, y))},
        cases=CASES,
    ),
    Call(
        "stats.bootstrap",
        ("y",),
        lambda y: (
            stats.bootstrap(y, n_resamples=inference.N_RESAMPLES, random_state=0).standard_error
        ),
        {"SciPy": lambda y: inference.bootstrap_mean_in_scipy(JobInput(None, np.asarray(y)))},
        tolerance=0.15,
        columns=1,
        row_divisor=10,
        operations=lambda p: 4 * inference.N_RESAMPLES,
        cases=CASES,
    ),
]
