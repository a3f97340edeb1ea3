"""Means, variances, higher moments, Gram matrices and QR factors."""
