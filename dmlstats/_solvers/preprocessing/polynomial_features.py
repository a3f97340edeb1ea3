"""Products of a block's columns, ordered by degree and then by their factors."""

__lazy_modules__ = [
    "dmlstats.devices.cpu.elementwise.polynomial_features",
    "dmlstats.devices.cpu.loaders.dense_sparse_split",
]

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import chain, combinations, combinations_with_replacement
from math import comb
from typing import ClassVar

import numpy as np

from dmlstats._summaries.core.block import Block
from dmlstats.devices.columns import Array, Columns
from dmlstats.devices.cpu.elementwise.polynomial_features import multiply_rows
from dmlstats.devices.cpu.loaders.dense_sparse_split import convert_to_sparse_panel
from dmlstats.devices.csr_view import SparsePanel
from dmlstats.devices.deferred import assume


@dataclass(frozen=True)
class PolynomialExpansion:
    """The products of `min_degree` to `max_degree` features, after any column of ones.

    With `interaction_only`, no feature occurs twice in a product.
    """

    n_features: int
    min_degree: int
    max_degree: int
    interaction_only: bool
    include_bias: bool

    _stored_fields: ClassVar = {
        "feature_count": "n_features",
        "min_degree": "min_degree",
        "max_degree": "max_degree",
        "interaction_only": "interaction_only",
        "include_bias": "include_bias",
    }

    def count_terms(self, degree: int) -> int:
        return comb(self.n_features + (0 if self.interaction_only else degree - 1), degree)

    @property
    def n_columns(self) -> int:
        return self.include_bias + sum(
            map(self.count_terms, range(self.min_degree, self.max_degree + 1))
        )

    def iterate_terms(self) -> Iterator[tuple[int, ...]]:
        """Yield the factors of each column."""
        choose = combinations if self.interaction_only else combinations_with_replacement
        degrees = [0] * self.include_bias + list(range(self.min_degree, self.max_degree + 1))
        return chain.from_iterable(choose(range(self.n_features), degree) for degree in degrees)

    def write(self, block: Block, out: Array) -> None:
        """Write the products in chunks: by rows if `out` is row-major, or else by columns."""
        device, feature_count = block.device, self.n_features
        term_count = 1 + sum(map(self.count_terms, range(1, max(self.max_degree, 1) + 1)))
        if device.type == "cuda":
            self._write_on_gpu(block, term_count, out)
            return
        is_row_major = out.flags.c_contiguous
        in_place = not is_row_major and term_count == self.n_columns
        scratch_column_count = feature_count if is_row_major else term_count
        chunk_size = min(
            len(out), max(1, (2**17 if is_row_major else 2**22) // scratch_column_count)
        )
        order = "C" if is_row_major else "F"
        scratch = (
            out
            if in_place
            else device.allocate((chunk_size, scratch_column_count), out.dtype, order)
        )
        for start in range(0, len(out), chunk_size):
            chunk = out[start : start + chunk_size]
            terms = chunk if in_place else scratch[: len(chunk)]
            features = terms if is_row_major else terms[:, 1 : 1 + feature_count]
            for column_slice, panel in block.X.slice_rows(
                start, start + chunk_size
            ).iterate_panels():
                features[:, column_slice] = panel
            if not bool(np.isfinite(features).all()):
                replace(block, y=None).check_finite()
            if is_row_major:
                self._multiply_rows(features, term_count, chunk)
                continue
            terms[:, 0] = 1
            for feature, source, target in self._iterate_products():
                np.multiply(
                    terms[:, source], features[:, feature : feature + 1], out=terms[:, target]
                )
            if not in_place:
                chunk[:, : self.include_bias] = 1
                chunk[:, self.include_bias :] = terms[
                    :, term_count - self.n_columns + self.include_bias :
                ]

    def _write_on_gpu(self, block: Block, term_count: int, out: Array) -> None:
        from dmlstats.devices.cuda.column_maps import multiply_terms

        terms = np.zeros((term_count, 2), np.int32)
        terms[1 : 1 + self.n_features, 0] = np.arange(self.n_features)
        for feature, source, target in self._iterate_products():
            terms[target, 0], terms[target, 1] = feature, np.arange(source.start, source.stop)
        output_terms = np.arange(term_count - self.n_columns, term_count)
        output_terms[: self.include_bias] = 0
        is_valid = multiply_terms(block.X, terms, output_terms, out)
        if self.n_columns == self.include_bias or not assume(
            is_valid
        ):  # The bias reads no feature.
            replace(block, y=None).check_finite()

    def _multiply_rows(self, features: np.ndarray, term_count: int, out: np.ndarray) -> None:
        segments = [
            (1 + feature, source.start, target.start, target.stop - target.start)
            for feature, source, target in self._iterate_products()
        ]
        plan = np.array(segments, np.uint64).reshape(-1, 4)
        multiply_rows(features, plan, np.ones(term_count, out.dtype), int(self.include_bias), out)

    def _iterate_products(self) -> Iterator[tuple[int, slice, slice]]:
        """Yield a feature, the lower-degree terms that it multiplies, and the products' slice."""
        starts = list(range(1, self.n_features + 2))  # Of the terms with each first factor.
        for _ in range(2, self.max_degree + 1):
            end, next_starts = starts[-1], [starts[-1]]
            for feature in range(self.n_features):
                first = starts[feature + self.interaction_only]
                next_starts.append(next_starts[-1] + end - first)
                if first < end:
                    yield feature, slice(first, end), slice(*next_starts[-2:])
            starts = next_starts

    def expand_sparse(self, block: Block) -> SparsePanel:
        """Multiply only the stored values of each row, by extending each term by one factor."""
        csr = convert_to_sparse_panel(block.X)
        values, features = csr.values[csr.stored_slice], csr.indices[csr.stored_slice]
        if not np.isfinite(values).all():
            replace(block, y=None).check_finite()
        starts = csr.starts - csr.starts[0]
        panels: list[Array] = [np.ones((len(csr), 1), csr.dtype)] * self.include_bias
        # For each stored term: its value, column, and the index of its last factor in `values`.
        terms, columns, last_indices, bounds = values, features, np.arange(len(values)), starts
        row_ends = np.repeat(starts[1:], np.diff(starts))
        last_features = np.arange(self.n_features)  # For each column of the current degree.
        for degree in range(1, self.max_degree + 1):
            if degree > 1:
                next_features = last_features + self.interaction_only
                _, last_features, child_offsets = _concatenate_ranges(
                    next_features, self.n_features
                )
                parents, last_indices, offsets = _concatenate_ranges(
                    last_indices + self.interaction_only, row_ends[last_indices]
                )
                columns = (child_offsets[:-1] - next_features)[columns[parents]] + features[
                    last_indices
                ]
                terms, bounds = terms[parents] * values[last_indices], offsets[bounds]
            if degree >= self.min_degree and self.count_terms(degree):
                panels.append(
                    SparsePanel(terms, columns.astype(np.int32), bounds, self.count_terms(degree))
                )
        return convert_to_sparse_panel(Columns(tuple(panels)))


def _concatenate_ranges(starts: np.ndarray, stops: np.ndarray | int) -> tuple[np.ndarray, ...]:
    """Concatenate ranges. Return each element's range index, the elements, and the offsets."""
    counts = stops - starts
    offsets = np.append(0, counts.cumsum())
    range_indices = np.repeat(np.arange(len(starts)), counts)
    return range_indices, np.arange(offsets[-1]) + (starts - offsets[:-1])[range_indices], offsets
