"""Filling in missing values."""

from dmlstats.impute._simple_imputer import SimpleImputer

__all__ = ["SimpleImputer"]
