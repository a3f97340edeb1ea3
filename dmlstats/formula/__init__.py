"""Regression models that a formula specifies, as in R and statsmodels."""

from dmlstats.formula._functions import glm, ols
from dmlstats.formula._model import FormulaRegression

__all__ = ["FormulaRegression", "glm", "ols"]
