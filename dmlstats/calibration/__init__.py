"""Probabilities that match the observed frequencies of the classes."""

from dmlstats.calibration._calibrated_classifier import CalibratedClassifierCV
from dmlstats.metrics._calibration_curve import calibration_curve

__all__ = ["CalibratedClassifierCV", "calibration_curve"]
