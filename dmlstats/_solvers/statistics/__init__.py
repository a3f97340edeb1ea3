"""Quantiles, histogram bins, regression errors and ROC AUC."""
