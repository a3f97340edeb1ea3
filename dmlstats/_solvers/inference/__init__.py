"""Covariances of coefficients, sandwich estimators and the bootstrap."""
