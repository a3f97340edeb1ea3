"""Small bundled data sets, and lazy generators of synthetic data of any size."""

from dmlstats.datasets._digits_graph import load_digits_graph
from dmlstats.datasets._generators import make_blobs, make_classification, make_regression
from dmlstats.datasets._loaders import load_boston, load_breast_cancer, load_diabetes, load_digits

__all__ = [
    "load_boston",
    "load_breast_cancer",
    "load_diabetes",
    "load_digits",
    "load_digits_graph",
    "make_blobs",
    "make_classification",
    "make_regression",
]
