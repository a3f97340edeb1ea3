"""Decompositions of a table into a few directions."""

from dmlstats.decomposition._pca import PCA, TruncatedSVD

__all__ = ["PCA", "TruncatedSVD"]
