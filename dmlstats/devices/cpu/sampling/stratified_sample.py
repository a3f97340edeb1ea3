"""A sample of rows, stratified and in proportion to their weights."""

import numpy as np

from dmlstats.devices.cpu.codegen.jit import as_read_only, kernel


def sample_stratified_rows(
    total_rows: int,
    strata: np.ndarray | None,
    weights: np.ndarray | None,
    stratum_weights: np.ndarray,
    sample_size: int,
    rng: np.random.Generator,
) -> tuple[np.ndarray, np.ndarray]:
    """Return at most about `sample_size` ascending rows, and the weight that each represents.

    Each stratum gets an equal quota. Its cumulative weight is divided into equal intervals, and one
    point is drawn from each, so sorted and periodic rows are sampled without bias. A row with at
    least the weight of an interval is always selected, with its original weight.
    """
    quota = max(1, sample_size // max(int(np.count_nonzero(stratum_weights)), 1))
    capacity = (quota + 2) * len(stratum_weights)
    rows, sample_weights = np.empty(capacity, np.int64), np.empty(capacity)
    selected_count = _select_rows(
        total_rows, as_read_only(strata, np.int64), as_read_only(weights, np.float64),
        stratum_weights / quota, rng.random(capacity + len(stratum_weights)),
        np.empty((2, len(stratum_weights))), rows, sample_weights,
    )  # fmt: skip
    return rows[:selected_count], sample_weights[:selected_count]


@kernel
def _select_rows(
    total_rows: int,
    strata: np.ndarray,
    weights: np.ndarray,
    intervals: np.ndarray,
    draws: np.ndarray,
    state: np.ndarray,
    rows: np.ndarray,
    sample_weights: np.ndarray,
) -> int:
    weight_to_next, last_draw = state[0], state[1]
    for i in range(len(intervals)):
        weight_to_next[i], last_draw[i] = draws[i] * intervals[i], draws[i]
    selected_count, draw = 0, len(intervals)
    for r in range(total_rows):
        s = np.uint64(strata[r] if len(strata) else 0)
        weight = weights[r] if len(weights) else 1.0
        if weight < intervals[s]:
            weight_to_next[s] -= weight
            weight = 0.0
            while weight_to_next[s] < 0:
                weight_to_next[s] += (1 - last_draw[s] + draws[draw]) * intervals[s]
                last_draw[s], draw, weight = draws[draw], draw + 1, weight + intervals[s]
        if weight > 0:
            rows[selected_count], sample_weights[selected_count] = r, weight
            selected_count += 1
    return selected_count
