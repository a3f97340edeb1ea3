"""Sparse features from documents."""

from dmlstats.feature_extraction.text._count import CountVectorizer
from dmlstats.feature_extraction.text._hashing import HashingVectorizer
from dmlstats.feature_extraction.text._tfidf import TfidfTransformer, TfidfVectorizer

__all__ = ["CountVectorizer", "HashingVectorizer", "TfidfTransformer", "TfidfVectorizer"]
