"""Polynomial features for a row-major result."""

import numpy as np

from dmlstats.devices.cpu.codegen.jit import ordered_kernel


@ordered_kernel
def multiply_rows(
    features: np.ndarray, plan: np.ndarray, terms: np.ndarray, bias: int, out: np.ndarray
) -> None:
    """Compute each row's terms of all degrees in `terms`, and write the last ones after `bias`
    ones.

    `terms` starts with 1 and the features. A row of `plan` has three indices into it (a factor, the
    first
    term to multiply and the first product) and then the product count. It is unsigned, so that
    Numba
    emits no checks for negative indices.
    """
    output_count = out.shape[1] - bias
    output_terms = terms[len(terms) - output_count :]
    for r in range(len(out)):
        for j in range(features.shape[1]):
            terms[1 + j] = features[r, j]
        for k in range(len(plan)):
            factor, source, target = terms[plan[k, 0]], plan[k, 1], plan[k, 2]
            for step in range(plan[k, 3]):
                terms[target + step] = terms[source + step] * factor
        row = out[r, bias:]
        out[r, 0] = 1
        for j in range(output_count):
            row[j] = output_terms[j]
