"""Binning, the histogram engine and gradient boosting."""
