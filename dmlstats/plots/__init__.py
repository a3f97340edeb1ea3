"""Plots drawn from summaries and fitted models, never from all the rows.

They need matplotlib: `pip install matplotlib`. Each takes `ax=`, and returns the Axes that it drew
on. Column names show as plain text, whatever matplotlib's settings.
"""

from dmlstats.plots._evaluation import (
    calibration_curve,
    confusion_matrix,
    precision_recall_curve,
    roc_curve,
)
from dmlstats.plots._importances import importances
from dmlstats.plots._models import coefficients, scree
from dmlstats.plots._tables import correlation, density, histograms

__all__ = [
    "calibration_curve",
    "coefficients",
    "confusion_matrix",
    "correlation",
    "density",
    "histograms",
    "importances",
    "precision_recall_curve",
    "roc_curve",
    "scree",
]
