"""Sparse features from names and values. `text` has those from documents."""

from dmlstats.feature_extraction import text
from dmlstats.feature_extraction._feature_hasher import FeatureHasher

__all__ = ["FeatureHasher", "text"]
