"""A whole fit by EM: several starts in shared passes, with one pass for each iteration."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from dmlstats._engine.core.algorithm import Algorithm, LazyRows, run_in_shared_passes
from dmlstats._engine.core.checkpoints import Checkpoint
from dmlstats._engine.executors.local_pass import RowCount
from dmlstats._solvers.direct.integer_origin import subtract_origin
from dmlstats._solvers.kmeans.driver import KMeansProblem, find_origin
from dmlstats._solvers.kmeans.initialization import init_random, init_scalable_kmeans_plusplus
from dmlstats._solvers.mixture.parameters import CovarianceModel, Estimates, MixtureParameters
from dmlstats._summaries.core.block import Block
from dmlstats._summaries.rows.component_sums import ComponentSums
from dmlstats.devices import Device
from dmlstats.devices.kernel_api.mixture import Components

# The defaults of `KMeans`.
_KMEANS_MAX_ITER, _KMEANS_TOL = 300, 1e-4
# Each attempt brings an origin about 15 digits closer to its mean, from at most 1e154.
_MAX_ORIGIN_ATTEMPTS = 24
# Starts whose bounds are this close have the same optimum, so rounding must not choose one.
_LOWER_BOUND_ATOL = 1e-10


class MixtureFit(NamedTuple):
    """The state between two iterations, whose means are those of the rows minus `origin`.

    `lower_bounds` has the mean log-likelihood before each M step.
    """

    origin: np.ndarray
    parameters: MixtureParameters
    covariances: np.ndarray
    lower_bound: float = -np.inf
    lower_bounds: tuple[float, ...] = ()
    is_converged: bool = False


class InitialValues(NamedTuple):
    """The user's part of the initial `MixtureParameters`."""

    weights: np.ndarray | None
    means: np.ndarray | None
    factors: np.ndarray | None


def check_row_count(n_rows: int, n_components: int) -> None:
    if n_rows < max(n_components, 2):
        raise ValueError(
            f"Expected n_samples >= n_components: n_samples={n_rows}, n_components={n_components}."
            if n_rows < n_components
            else "A mixture needs at least 2 rows, but X has 1 sample."
        )


@dataclass(frozen=True)
class MixtureProblem:
    """The parameters of `GaussianMixture`, validated. Calling it runs the fit.

    There is a start for each of `seeds`. `storage_device` is as for `KMeansProblem`.
    """

    n_components: int
    model: CovarianceModel
    init_params: str
    initial: InitialValues | MixtureFit
    seeds: tuple[int, ...]
    max_iter: int
    tol: float
    storage_device: Device

    def __call__(self, rows: LazyRows) -> Algorithm[MixtureFit]:
        rows = rows.cache()
        n_rows = rows.n_rows or (yield from rows.reduce(RowCount.from_block)).n_rows
        check_row_count(n_rows, self.n_components)
        fits = yield from run_in_shared_passes(self._run_start(rows, seed) for seed in self.seeds)
        min_lower_bound = max(fit.lower_bound for fit in fits) - _LOWER_BOUND_ATOL
        best = next(fit for fit in fits if fit.lower_bound >= min_lower_bound)
        self.model.factor_covariances(best.covariances, is_final=True)
        return best

    def _run_start(self, rows: LazyRows, seed: int) -> Algorithm[MixtureFit]:
        checkpoint, model = Checkpoint(self, rows.transforms, seed), self.model
        (fit,) = checkpoint.load() or [(yield from self._initialize(rows, seed))]
        rows = _shift_rows(rows, fit.origin)
        while len(fit.lower_bounds) < self.max_iter and not fit.is_converged:
            summarize = partial(ComponentSums.from_block, model.build_components(fit.parameters))
            loss = -fit.lower_bound if fit.lower_bounds else None
            (weights, means, covariances, _), lower_bound = yield from self._run_step(
                rows, summarize, fit.parameters.means, loss
            )
            fit = MixtureFit(
                fit.origin,
                MixtureParameters(weights, means, model.factor_covariances(covariances)),
                covariances,
                lower_bound,
                (*fit.lower_bounds, lower_bound),
                abs(lower_bound - fit.lower_bound) < self.tol,
            )
            if checkpoint.is_due:
                checkpoint.save(fit)
        return fit

    def _run_step(
        self,
        rows: LazyRows,
        summarize: Callable[..., ComponentSums],
        origins: np.ndarray,
        loss: float | None = None,
    ) -> Algorithm[tuple[Estimates, float]]:
        """Return the estimates from `summarize(scatter_type, origins, block)`, and the bound.

        The pass is repeated if a mean moved so far that the sums about `origins` lost digits.
        """
        element_count = origins.size * (rows.n_features if self.model.has_matrices else 2)
        for _ in range(_MAX_ORIGIN_ATTEMPTS):
            summarize_block: Callable[[Block], ComponentSums] = partial(
                summarize, self.model.scatter_type, origins
            )
            sums = yield from rows.reduce(summarize_block, loss=loss, element_count=element_count)
            estimates = self.model.estimate_parameters(sums, origins)
            if estimates.is_accurate:
                break
            origins = estimates.means
        return estimates, float(sums.log_likelihood / sums.weight.sum())

    def _initialize(self, rows: LazyRows, seed: int) -> Algorithm[MixtureFit]:
        if isinstance(self.initial, MixtureFit):
            return self.initial
        (weights, means, factors), model = self.initial, self.model
        if weights is None or means is None or factors is None:
            origin, estimates = yield from self._estimate_start(rows, seed)
            weights = estimates.weights if weights is None else weights
            means = estimates.means if means is None else means - origin
            if factors is None:
                factors = model.factor_covariances(estimates.covariances)
                parameters = MixtureParameters(weights, means, factors)
                return MixtureFit(origin, parameters, estimates.covariances)
        else:
            means = means - (origin := find_origin(means, rows))
        parameters = MixtureParameters(weights, means, factors)
        return MixtureFit(origin, parameters, model.compute_covariances(factors))

    def _estimate_start(self, rows: LazyRows, seed: int) -> Algorithm[tuple[np.ndarray, Estimates]]:
        """Return the origin of the rows, and the parameters that `init_params` gives."""
        k, device = self.n_components, self.storage_device
        remainders: np.ndarray | float = 0.0
        sampled_rows = rows.with_partition_indices()
        if self.init_params == "kmeans":
            problem = KMeansProblem(k, "k-means++", 1, _KMEANS_MAX_ITER, _KMEANS_TOL, seed, device)
            clustering = yield from problem(rows)
            points, remainders = clustering.centers, clustering.remainders
        elif self.init_params == "k-means++":
            points = yield from init_scalable_kmeans_plusplus(sampled_rows, k, (seed, 0), device)
        else:
            points = yield from init_random(sampled_rows, k, (seed, 0))
        origin = find_origin(points, rows)
        points, rows = points - origin + remainders, _shift_rows(rows, origin)
        if self.init_params == "kmeans":
            nearest = Components(points, np.ones(points.shape), np.zeros(k), is_hard=True)
            summarize = partial(ComponentSums.from_block, nearest)
        elif self.init_params == "random":
            summarize = partial(ComponentSums.from_random_responsibilities, seed)
            rows = rows.with_row_offsets()
        else:
            covariances = self.model.create_regularization(*points.shape)
            return origin, Estimates(np.full(k, 1 / k), points, covariances, True)
        return origin, (yield from self._run_step(rows, summarize, points))[0]


def _shift_rows(rows: LazyRows, origin: np.ndarray) -> LazyRows:
    return rows.map(partial(subtract_origin, origin)) if origin.any() else rows
