"""The sums from which a Gaussian mixture's next parameters follow, and its results for each row."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from dmlstats._summaries.core.base import Summary
from dmlstats._summaries.core.block import Block, describe_partition
from dmlstats._summaries.core.reducer import Merge, Reducer
from dmlstats.devices.arrays import sum_arrays
from dmlstats.devices.columns import Array
from dmlstats.devices.deferred import assume
from dmlstats.devices.kernel_api.mixture import Components, ResponsibilitySums, ScatterType


@dataclass(frozen=True)
class ComponentSums(Summary):
    """The fields of `ResponsibilitySums`, with the weighted log-likelihood of all rows.

    Every block uses the same origins, so the sums are additive, on any device.
    """

    n_rows: int
    log_likelihood: Array
    weight: Array
    residual: Array
    scatter: Array

    @classmethod
    def from_block(
        cls, components: Components, scatter_type: ScatterType, origins: np.ndarray, block: Block
    ) -> Self:
        if not block.X.n_rows:
            return cls._create_identity(scatter_type, origins)
        with np.errstate(all="ignore"):
            log_likelihood, sums = block.device.sum_components(
                block.X, components, block.weights, origins, scatter_type
            )
        _check_finite(block, log_likelihood, sums.scatter)
        return cls(block.X.n_rows, log_likelihood, *sums)

    @classmethod
    def from_random_responsibilities(
        cls, seed: int, scatter_type: ScatterType, origins: np.ndarray, block: Block
    ) -> Self:
        """Use normalized uniform variates, which depend on a row's number and not on its block."""
        assert block.row_offset is not None
        total, device = cls._create_identity(scatter_type, origins), block.device
        bits = np.random.PCG64(seed).advance(block.row_offset.start * len(origins))
        for rows, chunk in device.split_into_chunks(block.X, len(origins)):
            variates = 1 - np.random.Generator(bits).random((chunk.n_rows, len(origins)))
            responsibilities = device.to_device((variates.T / variates.sum(axis=1)).copy())
            if block.weights is not None:
                responsibilities *= block.weights[rows]
            sums: ResponsibilitySums = device.sum_responsibilities(
                chunk, responsibilities, origins, scatter_type
            )
            _check_finite(block, sums.scatter)
            total = total.merge_pair(cls(chunk.n_rows, 0.0, *sums))
        return total

    @classmethod
    def _create_identity(cls, scatter_type: ScatterType, origins: np.ndarray) -> Self:
        k, p = origins.shape
        shape = {"full": (k, p, p), "tied": (1, p, p), "diag": (k, p)}[scatter_type]
        return cls(0, 0.0, np.zeros(k), np.zeros((k, p)), np.zeros(shape))

    @classmethod
    def merge_steps(cls, summaries: Sequence[Self], reducer: Reducer) -> Merge[Self]:
        fields = zip(*(vars(summary).values() for summary in summaries), strict=True)
        n_rows, *sums = yield from reducer.allreduce_sum(*map(sum_arrays, fields))
        return cls(int(n_rows), *sums)


def iterate_scores(components: Components, block: Block) -> Iterator[tuple[slice, Array]]:
    """Yield ranges of the block's rows, each with its `scores[component, row]`."""
    for rows, chunk in block.device.split_into_chunks(block.X, len(components.means)):
        scores = block.device.compute_component_scores(chunk, components)
        _check_finite(block, scores.max(axis=0).min())
        yield rows, scores


def _check_finite(block: Block, *results: Array) -> None:
    if not all(assume(np.isfinite(result)) for result in results):
        replace(block, y=None).check_finite()
        raise ValueError(
            f"X has values too large to square in float64{describe_partition(block.partition)}. "
            "Rescale it."
        )
