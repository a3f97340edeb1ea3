"""`ols` and `glm`, which fit a formula with the functions and variables of their caller."""

import sys
from collections import ChainMap
from collections.abc import Mapping
from types import ModuleType
from typing import Any

from formulaic.transforms import TRANSFORMS

from dmlstats.formula._families import describe_family
from dmlstats.formula._model import FormulaRegression, as_named_table
from dmlstats.formula._parsing import parse_formula


def ols(
    formula: str,
    data: Any,
    *,
    sample_weight: Any = None,
    weight_type: str = "frequency",
    context: Mapping[str, Any] | None = None,
) -> FormulaRegression:
    """Fit a formula by least squares. Rows with a missing value in any term are dropped.

    Parameters
    ----------
    formula : str
        `"target ~ terms"`, or `"target ~ terms | fixed effects"`, in formulaic's grammar. It is
        Python code, so it must come from a source that you trust.
    data : DataFrame, Dask DataFrame or other table with named columns
    sample_weight : array, Series, Dask collection, column name or number, optional
    weight_type : {"frequency", "precision"}, default="frequency"
        As for `LinearRegression`. statsmodels' `wls` takes precisions.
    context : mapping, optional
        The functions and constants that the formula may use. The default is the caller's.

    Returns
    -------
    FormulaRegression

    Examples
    --------
    >>> import pandas as pd
    >>> from dmlstats.formula import ols
    >>> df = pd.DataFrame({"tree": ["ash", "elm"] * 2 + [None], "height": [20, 31, 22, 29, 5]})
    >>> model = ols("height ~ tree", df)
    >>> model.summary()[["coef", "std_err"]].round(2)
                 coef  std_err
    intercept    21.0     1.00
    tree[T.elm]   9.0     1.41
    >>> model.n_dropped_
    1
    """
    return _fit_formula(
        FormulaRegression(formula, weight_type=weight_type), data, context, sample_weight
    )


def glm(
    formula: str,
    data: Any,
    family: Any = "gaussian",
    *,
    link: str | None = None,
    power: float | None = None,
    sample_weight: Any = None,
    offset: Any = None,
    context: Mapping[str, Any] | None = None,
) -> FormulaRegression:
    """Fit a formula as a generalized linear model, without a penalty.

    Parameters
    ----------
    formula, data, sample_weight, context
        As for `ols`, but without fixed effects. The weights are frequencies.
    family : str or statsmodels family, default="gaussian"
        "gaussian", "binomial", "poisson", "gamma", "inverse_gaussian" or "tweedie". A binomial
        target is 0 or 1, or a boolean.
    link : str, optional
        The default is "identity" for "gaussian", which also takes "log". The only link is "logit"
        for "binomial", and "log" for the others.
    power : float, optional
        The variance's exponent, for "tweedie".
    offset : array, Series, Dask collection or column name, optional
        Added to the linear predictor, for any family but "binomial".

    Returns
    -------
    FormulaRegression

    Examples
    --------
    >>> import pandas as pd
    >>> from dmlstats.formula import glm
    >>> df = pd.DataFrame({"site": ["a", "a", "b", "b"], "count": [1, 3, 7, 9]})
    >>> glm("count ~ site", df, family="poisson").predict(df).round(6)
    array([2., 2., 8., 8.])
    """
    model = FormulaRegression(formula, **describe_family(family, link, power))
    return _fit_formula(model, data, context, sample_weight, offset)


def _fit_formula(
    model: FormulaRegression, data: Any, context: Any, sample_weight: Any, offset: Any = None
) -> FormulaRegression:
    """Fit `model`, which keeps only those values of `context` that its formula names."""
    model._check_parameters()
    caller = sys._getframe(2)
    scope = ChainMap[str, Any](caller.f_locals, caller.f_globals) if context is None else context
    table = as_named_table(data)
    names = parse_formula(model.formula, list(map(str, table.columns))).list_free_names()
    values = {name: scope[name] for name in sorted(names) if name in scope}
    # A caller's variable such as `scale = 2` or `C = 1.0` does not hide formulaic's function.
    values = {
        name: value
        for name, value in values.items()
        if not (name in TRANSFORMS and (value is TRANSFORMS[name] or not callable(value)))
    }
    imports = {name: v.__name__ for name, v in values.items() if isinstance(v, ModuleType)}
    model.context = {name: value for name, value in values.items() if name not in imports} or None
    model.imports = imports or None
    return model.fit(table, sample_weight=sample_weight, offset=offset)
