"""Factories of the callables that run a job in dmlstats or in a peer."""

import platform
from contextlib import AbstractContextManager
from importlib import import_module
from typing import Any
from unittest import mock

import numpy as np
from numpy.typing import NDArray

from benchmarks.data import JobInput
from benchmarks.job import Implementation


def import_object(path: str) -> Any:
    # Import on first use, so that a run loads only the libraries that it times.
    module, _, name = path.rpartition(".")
    return getattr(import_module(module), name)


def make_statistic(name: str) -> Implementation:
    return lambda data: import_object(f"dmlstats.stats.{name}")(data.X)


def make_fit(path: str, **parameters: Any) -> Implementation:
    return lambda data: import_object(path)(**parameters).fit(data.X)


def make_supervised_fit(path: str, **parameters: Any) -> Implementation:
    return lambda data: import_object(path)(**parameters).fit(data.X, data.y)


def with_float64_input(implementation: Implementation) -> Implementation:
    """Return `implementation` on float64 input. Integer labels in y keep their dtype."""

    def run(data: JobInput) -> Any:
        y = data.y.astype(np.float64, copy=False) if data.y.dtype.kind == "f" else data.y
        return implementation(JobInput(data.X.astype(np.float64, copy=False), y))

    return run


def get_linear_coefficients(model: Any) -> NDArray:
    return np.append(model.coef_, model.intercept_)


def patch_dask_ml_lbfgs() -> AbstractContextManager[Any]:
    """Let dask-ml's L-BFGS run: it passes the logging option `iprint`, which SciPy 1.18 removed."""

    def minimize(*arguments: Any, iprint: int = -1, **options: Any) -> Any:
        return import_object("scipy.optimize.fmin_l_bfgs_b")(*arguments, **options)

    return mock.patch("dask_glm.algorithms.fmin_l_bfgs_b", minimize)


def make_intelex_peer(implementation: Implementation) -> dict[str, Implementation]:
    """Return scikit-learn-intelex as a peer, on the one architecture that it is built for."""
    return {"intelex": implementation} if platform.machine() in {"x86_64", "AMD64"} else {}
