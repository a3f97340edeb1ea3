"""The benchmarks' input, and its float64 moments, from which reference results are computed."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import scipy.sparse
from numpy.typing import NDArray

N_FACTORS = 8
HEAD_ROWS = 20_000


class Shape(NamedTuple):
    n: int
    p: int

    @classmethod
    def parse(cls, text: str) -> Shape:
        """Read a shape such as 4Mx64, 250kx1000 or 2000x20."""
        match = re.fullmatch(r"([1-9]\d*)([kM]?)x([1-9]\d*)", text)
        if not match:
            raise ValueError(text)
        return cls(int(match[1]) * {"": 1, "k": 10**3, "M": 10**6}[match[2]], int(match[3]))

    def __str__(self) -> str:
        return f"{self.n:,}×{self.p:,}"


class JobInput(NamedTuple):
    """Features and a target, in any container."""

    X: Any
    y: Any

    def head(self) -> JobInput:
        """Return the rows on which models are fitted when only their use is timed."""
        return JobInput(self.X[:HEAD_ROWS], self.y[:HEAD_ROWS])

    def blocks(self, n_rows: int = 2**14) -> Iterator[JobInput]:
        for start in range(0, len(self.y), n_rows):
            yield JobInput(self.X[start : start + n_rows], self.y[start : start + n_rows])


def draw(shape: Shape, dtype: str, part_index: int = 0) -> JobInput:
    """Draw correlated columns of unequal scales and means, with a noisy linear target.

    Every `part_index` samples the same population for a given column count.
    """
    population = np.random.default_rng(0)
    # Factors of unequal strength keep the leading eigenvalues apart, so PCA has a unique solution.
    strengths = np.geomspace(0.5, 0.15, N_FACTORS)[:, np.newaxis]
    loadings = (strengths * population.standard_normal((N_FACTORS, shape.p))).astype(dtype)
    means = population.uniform(1, 3, shape.p).astype(dtype)
    scales = population.permutation(np.geomspace(0.5, 8, shape.p)).astype(dtype)
    coef = (population.standard_normal(shape.p) / scales / np.sqrt(shape.p)).astype(dtype)

    rng = np.random.default_rng([1, part_index])
    data = JobInput(np.empty(shape, dtype), np.empty(shape.n, dtype))
    for X, y in data.blocks():
        rng.standard_normal(out=X, dtype=dtype)
        X += rng.standard_normal((len(X), N_FACTORS), dtype) @ loadings + means
        X *= scales
        y[:] = X @ coef + 3 + rng.standard_normal(len(X), dtype)
    return data


def draw_sparse(shape: Shape, dtype: str, per_row: int) -> JobInput:
    """Draw a CSR matrix like the weights of words in texts, with a noisy linear target.

    A row has from 4/7 to 10/7 of `per_row` positive values, fewer where a word repeats. A few
    words are common and most are rare. Half of a row's come from its topic's vocabulary, and
    topics differ in size, which keeps the leading singular values apart.
    """
    rng = np.random.default_rng(0)
    vocabularies = np.array([rng.permutation(shape.p) for _ in range(N_FACTORS + 1)], np.int32)
    topic_weights = np.geomspace(1, 0.1, N_FACTORS)

    def draw_documents(n_rows: int) -> Any:
        lengths = rng.integers(per_row * 4 // 7, per_row * 10 // 7 + 1, n_rows)
        topics = (
            rng.choice(N_FACTORS, n_rows, p=topic_weights / topic_weights.sum()).repeat(lengths) + 1
        )
        is_topical, rarity, values = rng.random((3, len(topics)), np.float32)
        ranks = np.minimum((shape.p * rarity**3).astype(np.int32), shape.p - 1)
        words = vocabularies[topics * (is_topical < 0.5), ranks]
        starts = np.append(0, lengths.cumsum()).astype(np.int32)
        X = scipy.sparse.csr_array(((values + 0.5).astype(dtype), words, starts), (n_rows, shape.p))
        X.sum_duplicates()
        return X

    sizes = np.diff([*range(0, shape.n, 2**15), shape.n])
    X = scipy.sparse.vstack([draw_documents(size) for size in sizes], "csr")
    coef = rng.standard_normal(shape.p) / np.sqrt(per_row)
    return JobInput(X, (X @ coef + 3 + rng.standard_normal(shape.n)).astype(dtype))


def to_frame(data: JobInput) -> JobInput:
    names = [f"x{column}" for column in range(data.X.shape[1])]
    frame = pd.DataFrame(np.asfortranarray(data.X), columns=names, copy=False)
    return JobInput(frame, pd.Series(data.y, name="y"))


INTERFACES: dict[str, Callable[[JobInput], JobInput]] = {
    "C": lambda data: data,
    "F": lambda data: JobInput(np.asfortranarray(data.X), data.y),
    "frame": to_frame,
}


@dataclass(frozen=True)
class Table:
    """An input that is generated on first use. `per_row` makes it sparse."""

    shape: Shape
    dtype: str
    per_row: int | None = None

    def __str__(self) -> str:
        return f"{self.shape} {self.dtype}" + (f" {self.per_row} a row" if self.per_row else "")

    @property
    def stored(self) -> Shape:
        """The row count, and the number of stored values per row."""
        return Shape(self.shape.n, min(self.per_row or self.shape.p, self.shape.p))

    @cached_property
    def data(self) -> JobInput:
        if self.per_row:
            return draw_sparse(self.shape, self.dtype, self.stored.p)
        return draw(self.shape, self.dtype)

    @cached_property
    def moments(self) -> Moments:
        return Moments.from_blocks(self.data.blocks())


@dataclass(frozen=True)
class Moments:
    """Means, and centered sums of products, of X and y."""

    n: int
    mean: NDArray
    y_mean: float
    xx: NDArray
    xy: NDArray

    @classmethod
    def from_blocks(cls, blocks: Iterable[JobInput]) -> Moments:
        """Accumulate in float64, about the first block's mean, without dmlstats."""
        n, shift, sums, products = 0, None, 0.0, 0.0
        for block in blocks:
            X = block.X.toarray() if scipy.sparse.issparse(block.X) else block.X
            rows = np.column_stack([X, block.y]).astype(np.float64)
            shift = rows.mean(axis=0) if shift is None else shift
            rows -= shift
            n, sums, products = n + len(rows), sums + rows.sum(axis=0), products + rows.T @ rows
        mean, centered = shift + sums / n, products - np.outer(sums, sums) / n
        return cls(n, mean[:-1], mean[-1], centered[:-1, :-1], centered[:-1, -1])
