"""The sweep's calls of Gaussian mixtures and of cluster scores."""

from typing import Any

import numpy as np

from benchmarks.suites.sweep_estimators import make_calls
from benchmarks.suites.sweep_functions import make_metric_call

COMPONENT_COUNT = 4
CASES = "base", "small", "pandas", "persisted", "Parquet"


def make_mixture_parameters(_: str, column_count: int) -> dict[str, Any]:
    """Return one start for both libraries. Its second iteration meets the tolerance."""
    return {
        "n_components": COMPONENT_COUNT,
        "tol": 1e9,
        "weights_init": np.full(COMPONENT_COUNT, 1 / COMPONENT_COUNT),
        "means_init": np.eye(COMPONENT_COUNT, column_count),
        "precisions_init": np.stack([np.eye(column_count)] * COMPONENT_COUNT),
    }


CALLS = [
    *make_calls(
        "mixture.GaussianMixture",
        "lower_bound_",
        parameters=make_mixture_parameters,
        row_divisor=4,
        operations=lambda p: COMPONENT_COUNT * p * p,
        cases=CASES,
    ),
    *(
        make_metric_call(name, "label", "guess", cases=CASES)
        for name in ("rand_score", "adjusted_rand_score")
    ),
    *(
        make_metric_call(name, "X", "label", columns=None, cases=CASES)
        for name in ("calinski_harabasz_score", "davies_bouldin_score")
    ),
    *(
        make_metric_call(name, "X", "label", columns=None, row_divisor=100, cases=CASES)
        for name in ("silhouette_score", "silhouette_samples")
    ),
]
