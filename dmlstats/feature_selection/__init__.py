"""Transformers that keep some of the columns, and the scores by which they choose."""

from dmlstats.feature_selection._scores import chi2, f_classif, f_regression, r_regression
from dmlstats.feature_selection._univariate import SelectKBest, SelectPercentile
from dmlstats.feature_selection._variance_threshold import VarianceThreshold

__all__ = [
    "SelectKBest",
    "SelectPercentile",
    "VarianceThreshold",
    "chi2",
    "f_classif",
    "f_regression",
    "r_regression",
]
