"""Statistics and scikit-learn-style models for data too big for one process."""

import importlib
from typing import Any

from dmlstats import _settings  # noqa: F401  Registers the defaults with Dask.
from dmlstats._version import __version__ as __version__
from dmlstats.devices.cpu.threads import get_num_threads, set_num_threads

_MODULES = [
    "calibration",
    "cluster",
    "collectives",
    "compose",
    "datasets",
    "decomposition",
    "devices",
    "discriminant_analysis",
    "ensemble",
    "feature_extraction",
    "feature_selection",
    "formula",
    "impute",
    "inspection",
    "linear_model",
    "metrics",
    "mixture",
    "model_selection",
    "naive_bayes",
    "neighbors",
    "opg",
    "pipeline",
    "plots",
    "preprocessing",
    "stats",
]
__all__ = ["fit_together", "get_num_threads", "precompile", "set_num_threads", *_MODULES]


def __getattr__(name: str) -> Any:
    # On first use, so that statistics do not wait for scikit-learn to load.
    if name == "fit_together":
        return importlib.import_module(f"{__name__}._estimator.nested").fit_together
    if name == "precompile":
        return importlib.import_module(f"{__name__}._precompile").precompile
    if name in _MODULES:
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
