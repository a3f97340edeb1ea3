"""The kernel interface for Gaussian mixtures. All arithmetic is in float64."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from dmlstats.devices.arrays import stack_arrays
from dmlstats.devices.columns import Array, Columns

# The second moments to sum: each component's matrix, the sum of those, or each one's diagonal.
type ScatterType = Literal["full", "tied", "diag"]


@dataclass(frozen=True)
class Components:
    """Component k gives a row x the score `bias[k] − |(x − means[k]) @ factors[k]|² / 2`.

    `factors` has an upper-triangular matrix for each component, or one matrix that all share, or
    only each component's diagonal. A row's responsibilities are the softmax of its scores. With
    `is_hard`, the components with the highest score share the row equally.
    """

    means: np.ndarray
    factors: np.ndarray
    bias: np.ndarray
    is_hard: bool = False

    @property
    def is_diagonal(self) -> bool:
        return self.factors.ndim == 2

    def pack_factors(self, row_count: int, panel_width: int) -> np.ndarray:
        """Return the matrices as [component][panel of columns][row][column], padded with zeros."""
        component_count, column_count = self.means.shape
        padded = np.zeros((component_count, row_count, column_count + -column_count % panel_width))
        padded[:, :column_count, :column_count] = self.factors
        return padded.reshape(component_count, row_count, -1, panel_width).swapaxes(1, 2).copy()


class ResponsibilitySums(NamedTuple):
    """For each component, Σr, Σrd and Σrdd′, with r = weight × responsibility, d = row − origin.

    The `ScatterType` gives `scatter` the shape (k, p, p), (1, p, p) or (k, p).
    """

    weight: Array
    residual: Array
    scatter: Array

    @classmethod
    def from_grams(cls, grams: Array, scatter_type: ScatterType) -> "ResponsibilitySums":
        """Split each component's weighted Gram matrix of `[d, 1]`."""
        scatter = grams[:, :-1, :-1]
        scatter = scatter.sum(axis=0)[None] if scatter_type == "tied" else scatter
        return cls(grams[:, -1, -1], grams[:, -1, :-1], scatter)


def convert_to_responsibilities(scores: Array, is_hard: bool = False) -> Array:
    """Overwrite `scores[component, row]` with responsibilities, and return the log-likelihoods."""
    maxima = scores.max(axis=0)
    scores -= maxima
    if is_hard:
        scores[...] = scores == 0
    else:
        np.exp(scores, out=scores)
    totals = scores.sum(axis=0)
    scores /= totals
    return maxima + np.log(totals)


class MixtureKernels(ABC):
    """A base of `Device`. Columns are dense, and NaN or infinity propagates to the results."""

    # The number of scores in a chunk of rows. They fit in a cache.
    score_chunk_size = 2**17

    def split_into_chunks(
        self, columns: Columns, component_count: int
    ) -> Iterator[tuple[slice, Columns]]:
        """Yield row ranges whose scores take bounded memory. Each starts on an aligned row."""
        step = 64 * max(1, self.score_chunk_size // (64 * component_count))
        for start in range(0, columns.n_rows, step):
            yield slice(start, start + step), columns.slice_rows(start, start + step)

    @abstractmethod
    def compute_component_scores(self, columns: Columns, components: Components) -> Array:
        """Return `scores[component, row]`, in C order, for at least one row."""

    @abstractmethod
    def sum_components(
        self,
        columns: Columns,
        components: Components,
        weights: Array | None,
        origins: np.ndarray,
        scatter_type: ScatterType,
    ) -> tuple[Array, ResponsibilitySums]:
        """Return the weighted log-likelihood, and the sums of at least one row about `origins`."""

    def sum_responsibilities(
        self: Any,
        columns: Columns,
        responsibilities: Array,
        origins: np.ndarray,
        scatter_type: ScatterType,
    ) -> ResponsibilitySums:
        """Return the sums for weighted `responsibilities[component, row]`, in a read for each."""
        arguments = [(columns, origin, responsibilities[k]) for k, origin in enumerate(origins)]
        if scatter_type == "diag":
            sums = stack_arrays([self.compute_shifted_sums(*operands) for operands in arguments])
            return ResponsibilitySums(sums[:, 0, 0], sums[:, 1], sums[:, 2])
        dtype = np.dtype(np.float64)
        grams = [self.compute_shifted_gram(*operands, dtype)[0] for operands in arguments]
        return ResponsibilitySums.from_grams(stack_arrays(grams), scatter_type)
