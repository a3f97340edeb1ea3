"""Naive Bayes classifiers, each fitted in one pass."""

from dmlstats.naive_bayes._naive_bayes import GaussianNB, MultinomialNB

__all__ = ["GaussianNB", "MultinomialNB"]
