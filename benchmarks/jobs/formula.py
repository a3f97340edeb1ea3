"""Formula models, with a factor of ten levels, an interaction, functions and a stateful term."""

from collections.abc import Callable
from typing import Any

import dask.dataframe as dd
import numpy as np

from benchmarks.data import JobInput, to_frame
from benchmarks.implementations import import_object
from benchmarks.job import Job

TERMS = "C(x0 * 100 // 1 % 10) * x1 + center(x2) + I(x3**2) + np.log1p(np.abs(x4)) + x5 * x6 + x7"


def to_table(data: JobInput) -> Any:
    X, y = data
    if isinstance(X, np.ndarray):
        X, y = to_frame(data)
    elif not hasattr(X, "columns"):
        X, y = dd.from_dask_array(X, [f"x{j}" for j in range(X.shape[1])]), y.to_dask_dataframe()
    return X.assign(y=y)


def get_sorted_coefficients(model: Any) -> np.ndarray:
    """Return the coefficients by size, since the libraries order the terms differently."""
    return np.sort(model.params if hasattr(model, "params") else model.summary()["coef"])


def make_job(function: str, target: str, get_options: Callable[[], dict[str, Any]] = dict) -> Job:
    def fit_model(module: str, data: JobInput) -> Any:
        fit = import_object(f"{module}.{function}")
        return fit(f"{target} ~ {TERMS}", to_table(data), **get_options())

    def fit_reference(data: JobInput) -> Any:
        return fit_model("statsmodels.formula.api", data).fit()

    return Job(
        candidate=lambda data: fit_model("dmlstats.formula", data),
        peers={"statsmodels": fit_reference},
        exact=fit_reference,
        extract_values=get_sorted_coefficients,
        operations=lambda shape: shape.n * 28**2,
        speedup=10,
        tolerance=1e-4,
        shapes=("500kx16",),
    )


JOBS = {
    "formula-ols": make_job("ols", "y"),
    "formula-glm": make_job(
        "glm",
        "I(1 * (y > 0))",
        lambda: {"family": import_object("statsmodels.genmod.families.Binomial")()},
    ),
}
