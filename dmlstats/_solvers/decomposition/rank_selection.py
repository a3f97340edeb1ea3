"""The number of principal components with the highest Bayesian evidence.

This is the Laplace approximation in Minka, "Automatic choice of dimensionality for PCA" (2000).
"""

import numpy as np
from scipy.special import gammaln


def select_rank_by_evidence(eigenvalues: np.ndarray, sample_count: float) -> int:
    """Return a rank from 1 to p − 1, given all p eigenvalues in descending order, at any scale."""
    n, p = sample_count, len(eigenvalues)
    if n < p:
        raise ValueError(
            f"n_components='mle' is only supported if n_samples >= n_features, got {n:g} < {p}."
        )
    rank = int(np.count_nonzero(eigenvalues))
    if rank < p or p == 1:  # The evidence of a model without noise is unbounded.
        return max(rank, 1)
    values, ranks = eigenvalues / eigenvalues[0], np.arange(1, p)
    noise = values[::-1].cumsum()[::-1][1:] / (p - ranks)
    log_likelihoods = -n / 2 * (np.log(values).cumsum()[:-1] + (p - ranks) * np.log(noise))
    half_dimensions = (p - ranks + 1) / 2
    log_priors = (gammaln(half_dimensions) - half_dimensions * np.log(np.pi) - np.log(2)).cumsum()
    # The Hessian's determinant has a factor for each pair of a kept axis and a later one. Equal
    # eigenvalues would make it 0, so a gap is at least their rounding error.
    log_determinants, gap_terms, retained_terms = np.empty(p - 1), 0.0, 0.0
    for k in ranks:
        gap_terms += _sum_log_gaps(values[k - 1], values[k:])
        retained_terms += _sum_log_gaps(1 / values[k - 1], 1 / values[: k - 1])
        noise_terms = (p - k) * _sum_log_gaps(1 / noise[k - 1], 1 / values[:k])
        log_determinants[k - 1] = gap_terms + retained_terms + noise_terms
    parameter_counts = p * ranks - ranks * (ranks + 1) / 2 + ranks
    log_volumes = parameter_counts / 2 * np.log(2 * np.pi / n) - log_determinants / 2
    return int((log_likelihoods + log_priors + log_volumes).argmax()) + 1


def _sum_log_gaps(value: float, smaller_values: np.ndarray) -> float:
    return float(np.log(np.maximum(value - smaller_values, np.spacing(value))).sum())
