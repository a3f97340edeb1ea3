"""The estimator that fits each family of a generalized linear model."""

from typing import Any

import numpy as np

from dmlstats._estimator.base import Estimator
from dmlstats._validation import make_argument_error
from dmlstats.linear_model import (
    GammaRegressor,
    LogisticRegression,
    PoissonRegressor,
    TweedieRegressor,
)

# The links of each family. The first is the default.
_LINKS = {
    "gaussian": ("identity", "log"),
    "binomial": ("logit",),
    "poisson": ("log",),
    "gamma": ("log",),
    "inverse_gaussian": ("log",),
    "tweedie": ("log",),
}
_POWERS = {"gaussian": 0, "inverse_gaussian": 3}
# Inference needs more digits than prediction does.
_TOLERANCE = 1e-8


def describe_family(family: Any, link: str | None, power: float | None) -> dict[str, Any]:
    """Return the parameters `family`, `link` and `power` for a name or a statsmodels family."""
    if hasattr(family, "link"):
        name = type(family).__name__.replace("Inverse", "inverse_").lower()
        link, power = type(family.link).__name__.lower(), getattr(family, "var_power", None)
        return {"family": name, "link": link, "power": power}
    return {"family": family, "link": link, "power": power}


def create_glm(family: Any, link: str | None, power: Any, fit_intercept: bool) -> Estimator:
    """Return the estimator without a penalty."""
    if not isinstance(family, str) or family not in _LINKS:
        raise make_argument_error(family, "family", f"one of {tuple(_LINKS)}")
    if link not in (None, *_LINKS[family]):
        raise make_argument_error(link, f"The link of family={family!r}", f"in {_LINKS[family]}")
    if (power is None) == (family == "tweedie"):
        raise make_argument_error(power, "power", "a number for family='tweedie', and else None")
    options: dict[str, Any] = {"fit_intercept": fit_intercept, "tol": _TOLERANCE}
    if family == "binomial":
        return LogisticRegression(C=np.inf, **options)
    if family in ("poisson", "gamma"):
        return (PoissonRegressor if family == "poisson" else GammaRegressor)(alpha=0, **options)
    return TweedieRegressor(
        power=_POWERS.get(family, power), link=link or _LINKS[family][0], alpha=0, **options
    )
