"""Splits, cross-validation and searches, which move no rows between workers."""

from dmlstats.model_selection._cross_predict import cross_val_predict
from dmlstats.model_selection._cross_validate import cross_val_score, cross_validate
from dmlstats.model_selection._search import GridSearchCV, RandomizedSearchCV
from dmlstats.model_selection._split import train_test_split
from dmlstats.model_selection._splitters import (
    GroupKFold,
    KFold,
    ShuffleSplit,
    StratifiedKFold,
    StratifiedShuffleSplit,
    TimeSeriesSplit,
)
from dmlstats.model_selection._threshold import TunedThresholdClassifierCV

__all__ = [
    "GridSearchCV",
    "GroupKFold",
    "KFold",
    "RandomizedSearchCV",
    "ShuffleSplit",
    "StratifiedKFold",
    "StratifiedShuffleSplit",
    "TimeSeriesSplit",
    "TunedThresholdClassifierCV",
    "cross_val_predict",
    "cross_val_score",
    "cross_validate",
    "train_test_split",
]
