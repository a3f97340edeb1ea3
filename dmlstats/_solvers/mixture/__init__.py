"""Gaussian mixtures, by expectation-maximization (EM)."""
