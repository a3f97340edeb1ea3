"""Ensembles of decision trees."""

from dmlstats.ensemble._boosting import (
    HistGradientBoostingClassifier,
    HistGradientBoostingRegressor,
)
from dmlstats.ensemble._isolation_forest import IsolationForest
from dmlstats.ensemble._random_forest_classifier import RandomForestClassifier
from dmlstats.ensemble._random_forest_regressor import RandomForestRegressor

__all__ = [
    "HistGradientBoostingClassifier",
    "HistGradientBoostingRegressor",
    "IsolationForest",
    "RandomForestClassifier",
    "RandomForestRegressor",
]
