"""Transformers for groups of columns, and for the target."""

from dmlstats.compose._column_selection import make_column_selector
from dmlstats.compose._column_transformer import ColumnTransformer, make_column_transformer
from dmlstats.compose._target import TransformedTargetRegressor

__all__ = [
    "ColumnTransformer",
    "TransformedTargetRegressor",
    "make_column_selector",
    "make_column_transformer",
]
