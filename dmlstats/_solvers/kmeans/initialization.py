"""Initial centers for k-means, in few passes.

As in k-means|| (Bahmani and others, 2012), each round draws many rows at once, in proportion to
their squared distance from the centers so far, and the drawn rows are clustered in memory. Here
they are weighted by the inverse of their inclusion probability, which saves a weighting pass, and
each round computes distances to only k centers, so that it costs one iteration.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import scipy.sparse as sp

from dmlstats._engine.core.algorithm import Algorithm, LazyRows, run_algorithm
from dmlstats._engine.core.resources import select_working_device
from dmlstats._solvers.kmeans.lloyd import (
    Clustering,
    LloydIterate,
    check_row_count,
    prepare_centers,
    run_lloyd,
)
from dmlstats._summaries.core.block import Block
from dmlstats._summaries.rows.centroid_sums import compute_all_distances, compute_min_distances
from dmlstats._summaries.rows.row_samples import TopRows, concat_rows, make_block, to_dense_points
from dmlstats.devices import Device, cpu_device
from dmlstats.devices.columns import Array
from dmlstats.devices.kernel_api.kmeans import Centers

_MAX_ROUNDS = 5
_ROWS_PER_CENTER, _MIN_ROWS_PER_CENTER = 32, 4
_DEFAULT_SAMPLE_SIZE, _MAX_SAMPLE_ELEMENTS = 1024, 2**22
# A table with fewer rows than this many samples is gathered, which costs less than rounds.
_MAX_GATHERED_SAMPLES = 4
_SAMPLE_ITERATIONS = 10
# With fewer rows × centers × columns, launches would dominate a GPU's time for a sample.
_MIN_GPU_SAMPLE_PRODUCTS = 2**22


@dataclass(frozen=True)
class _SamplingRound:
    """Draws rows without replacement. A row's score is its weight times its squared distance.

    Without `centers`, the score is the weight. The rows with the highest score over an exponential
    variate are drawn, so no total is needed beforehand, and blocks draw independently. `seed` is
    None if `size` covers every row.
    """

    seed: tuple[int, ...] | None
    size: int
    centers: Centers | None = None

    def __call__(self, block: Block) -> TopRows:
        keys = scores = self.compute_scores(block)
        if self.seed is not None:
            keys = scores / (_draw_exponentials(block, self.seed) + 1e-30)
        return TopRows.from_block(block, keys, self.size, float(scores.sum()))

    def compute_scores(self, block: Block) -> Array:
        if self.centers is not None:
            distances = compute_min_distances(block, self.centers)
            return distances if block.weights is None else distances * block.weights
        if block.weights is not None:
            return block.weights
        ones = block.device.allocate(block.X.n_rows, np.float64)
        ones[...] = 1
        return ones

    def compute_inclusion_probabilities(self, drawn: TopRows, sample: Block) -> np.ndarray:
        """Return the probability that each row's key exceeded the lowest key in `drawn`."""
        scores = sample.device.to_host(self.compute_scores(sample))
        if len(drawn.keys) < self.size:
            return (scores > 0).astype(np.float64)
        return -np.expm1(-scores / drawn.keys[-1])


def _draw_exponentials(block: Block, seed: tuple[int, ...]) -> Array:
    """Return a variate for each row. On the CPU it does not depend on the block boundaries."""
    entropy = [*seed, block.partition_index]
    if block.device.type == "cpu":
        bits = np.random.PCG64(entropy).advance(block.start_in_partition)
        return -np.log(1 - np.random.Generator(bits).random(block.X.n_rows))
    seed_state = np.random.SeedSequence([*entropy, block.start_in_partition]).generate_state(
        1, np.uint64
    )
    return block.device.generator(int(seed_state[0])).standard_exponential(block.X.n_rows)


def init_random(rows: LazyRows, n_clusters: int, seed: tuple[int, ...]) -> Algorithm[np.ndarray]:
    """Return distinct rows, drawn by weight. They repeat only if too few have weight."""
    drawn = yield from rows.reduce(_SamplingRound(seed, n_clusters))
    check_row_count(drawn.n_rows, n_clusters)
    return to_dense_points(drawn.values[np.arange(n_clusters) % len(drawn.keys)])


def init_with_function(
    rows: LazyRows, n_clusters: int, seed: tuple[int, ...], function: Callable[..., Any]
) -> Algorithm[np.ndarray]:
    """Return the centers that a user's function chooses for a sample, drawn by weight."""
    size = max(_MAX_SAMPLE_ELEMENTS // rows.n_features, _ROWS_PER_CENTER * n_clusters)
    size = min(size, rows.n_rows or size)
    element_count = 0 if rows.sparse else size * rows.n_features
    # Restarts share the sample.
    drawn = yield from rows.reduce(_SamplingRound(seed[:1], size), element_count=element_count)
    check_row_count(drawn.n_rows, n_clusters)
    random_state = np.random.RandomState(np.random.MT19937(seed))
    centers = function(drawn.values.copy(), n_clusters, random_state=random_state)
    points = np.array(centers.toarray() if sp.issparse(centers) else centers, np.float64)
    check_initial_centers(points, n_clusters, rows.n_features)
    return points


def check_initial_centers(points: np.ndarray, n_clusters: int, n_features: int) -> None:
    if points.shape != (n_clusters, n_features):
        has_wrong_count = points.shape[:1] != (n_clusters,)
        expected = (
            f"clusters {n_clusters}" if has_wrong_count else f"features of the data {n_features}"
        )
        raise ValueError(
            f"The shape of the initial centers {points.shape} does not match the number of "
            f"{expected}."
        )
    if not np.isfinite(points).all():
        raise ValueError("The initial centers, init, contain NaN or infinity.")


def init_scalable_kmeans_plusplus(
    rows: LazyRows, n_clusters: int, seed: tuple[int, ...], storage_device: Device
) -> Algorithm[np.ndarray]:
    """Return centers that are spread over the rows. All starts have the same `seed[0]`.

    A large sample is clustered on the working device for data on `storage_device`.
    """
    default_size = max(_DEFAULT_SAMPLE_SIZE, _ROWS_PER_CENTER * n_clusters)
    max_size = default_size if rows.sparse else _MAX_SAMPLE_ELEMENTS // rows.n_features
    size = max(min(default_size, max_size), _MIN_ROWS_PER_CENTER * n_clusters)
    is_small = rows.n_rows is not None and rows.n_rows < _MAX_GATHERED_SAMPLES * size
    # Restarts share the first round.
    rounds = [
        _SamplingRound(None, _MAX_GATHERED_SAMPLES * size)
        if is_small
        else _SamplingRound(seed[:1], size)
    ]
    element_count = 0 if rows.sparse else size * rows.n_features
    draws = [(yield from rows.reduce(rounds[0], element_count=element_count))]
    check_row_count(draws[0].n_rows, n_clusters)
    rng = np.random.default_rng(seed)
    is_large = len(draws[0].keys) * n_clusters * rows.n_features >= _MIN_GPU_SAMPLE_PRODUCTS
    is_dense = not sp.issparse(draws[0].values)
    device = (
        select_working_device(storage_device, "auto") if is_large and is_dense else cpu_device()
    )
    if len(draws[0].keys) < rounds[0].size:
        # Sort by a random projection, so that neither partitions nor repeated rows matter.
        values, weights = draws[0].values, draws[0].weights
        order = np.argsort(values @ rng.random(rows.n_features))
        return _init_greedy_kmeans_plusplus(
            rows, values[order], weights[order], n_clusters, rng, device
        )
    best = _cluster_sample(rows, rounds, draws, n_clusters, rng, device, None)
    for round_index in range(1, _MAX_ROUNDS + 1):
        rounds.append(
            _SamplingRound((*seed, round_index), size, prepare_centers(best.centers, rows))
        )
        draws.append(
            (yield from rows.reduce(rounds[-1], loss=best.inertia, element_count=element_count))
        )
        best = _cluster_sample(rows, rounds, draws, n_clusters, rng, device, best.centers)
        # Another round helps only if this one at least halved the inertia.
        if 2 * best.inertia >= draws[-1].total:
            break
    return best.centers


def _cluster_sample(
    rows: LazyRows,
    rounds: list[_SamplingRound],
    draws: list[TopRows],
    n_clusters: int,
    rng: np.random.Generator,
    device: Device,
    previous_centers: np.ndarray | None,
) -> Clustering:
    """Cluster all drawn rows, from new centers and from `previous_centers`. Return the better."""
    values = concat_rows([drawn.values for drawn in draws])
    weights = np.concatenate([drawn.weights for drawn in draws])
    with device.make_current():
        sample = make_block(values if sp.issparse(values) else device.to_device(values))
        sample = replace(sample, weights=device.to_device(weights))
        weights = weights / sum(
            sampling_round.compute_inclusion_probabilities(drawn, sample)
            for sampling_round, drawn in zip(rounds, draws, strict=True)
        )
        sample = replace(sample, weights=device.to_device(weights))
        new_centers = _init_greedy_kmeans_plusplus(rows, values, weights, n_clusters, rng, device)
        results = [
            run_algorithm(
                run_lloyd(
                    replace(rows, may_cache=False), LloydIterate(start), _SAMPLE_ITERATIONS, 1e-4
                ),
                lambda requests: [request.summarize(sample) for request in requests],
            )
            for start in (
                [new_centers] if previous_centers is None else [previous_centers, new_centers]
            )
        ]
    return min(results, key=lambda result: result.inertia)


def _init_greedy_kmeans_plusplus(
    rows: LazyRows,
    values: Any,
    weights: np.ndarray,
    n_clusters: int,
    rng: np.random.Generator,
    device: Device,
) -> np.ndarray:
    """Run greedy k-means++: draw a few rows by squared distance, and keep the best of them."""
    reference = prepare_centers(to_dense_points(values[:: len(weights) // 4 + 1]), rows)
    trial_count = -(-(2 + int(np.log(n_clusters))) // 4) * 4  # Kernels take four centers at a time.
    fractions, indices = rng.random((n_clusters, trial_count)), None
    if device.type == "cuda":
        from dmlstats.devices.cuda.kmeans_initialization import choose_greedy_rows  # It needs CuPy.

        with device.make_current():
            indices = choose_greedy_rows(
                values, weights, fractions, reference.shift, reference.dtype
            )
    # The CPU also takes over after an overflow, which it avoids or reports.
    if indices is None:
        indices = _choose_greedy_rows_on_cpu(values, weights, fractions, reference)
    return to_dense_points(values[indices])


def _choose_greedy_rows_on_cpu(
    values: Any, weights: np.ndarray, fractions: np.ndarray, reference: Centers
) -> np.ndarray:
    block = make_block(values)
    indices: list[int] = []
    min_distances, cumulative_scores = np.full(len(weights), np.inf), weights.cumsum()
    for variates in fractions:
        positions = (variates if indices else variates[:1]) * cumulative_scores[-1]
        trial_indices = cumulative_scores[:-1].searchsorted(positions, "right")
        candidates = Centers(
            to_dense_points(values[trial_indices]), reference.shift, reference.dtype
        )
        distances = np.ascontiguousarray(compute_all_distances(block, candidates).T, np.float64)
        np.fmin(distances, min_distances, out=distances)
        best = np.einsum("tr,r", distances, weights).argmin()
        min_distances, cumulative_scores = distances[best], (weights * distances[best]).cumsum()
        indices.append(trial_indices[best])
    return np.array(indices)
