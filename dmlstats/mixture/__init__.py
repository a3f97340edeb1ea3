"""Mixture models, for soft clustering and density estimation."""

from dmlstats.mixture._gaussian_mixture import GaussianMixture

__all__ = ["GaussianMixture"]
