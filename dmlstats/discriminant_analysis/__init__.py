"""Discriminant analysis."""

from dmlstats.discriminant_analysis._linear import LinearDiscriminantAnalysis

__all__ = ["LinearDiscriminantAnalysis"]
