"""Distributed matrices that the ranks build from arrays that they all have."""

from dataclasses import dataclass
from itertools import pairwise, product

import numpy as np
from numpy.testing import assert_allclose

from dmlstats import opg
from dmlstats.collectives import current


@dataclass(frozen=True)
class MatrixFormat:
    dtype: type
    layout: opg.Layout

    @property
    def tolerance(self):
        return 1e-5 if self.dtype == np.float32 else 1e-9

    def round_values(self, values):
        """Round `values` to this format's dtype, and return them as float64."""
        return np.asarray(values, self.dtype).astype(np.float64)

    def draw_array(self, *shape, seed=0):
        return self.round_values(np.random.default_rng(seed).normal(1, 2, shape))

    def distribute(self, values):
        """Split into uneven parts, one of them empty. With over 2 ranks, rank 0 gets none."""
        comm, values = current(), values.reshape(len(values), *values.shape[1:] or [1])
        fractions = [0, 0.02, 0.1, 0.1, 0.25, 0.45, 0.6, 0.7, 0.9, 1]
        row_ranges = list(pairwise(round(fraction * len(values)) for fraction in fractions))
        ranks = range(comm.size > 2, comm.size)[::-1]
        parts = [
            (ranks[i % len(ranks)], stop - start) for i, (start, stop) in enumerate(row_ranges)
        ]
        descriptor = opg.PartDescriptor(*values.shape, parts, comm.rank, self.layout)
        local_parts = [
            values[slice(*row_ranges[i])] for i in descriptor.indices_owned_by(comm.rank)
        ]
        arrays = [np.array(part, self.dtype, order=self.layout.value) for part in local_parts]
        return opg.Matrix(arrays, descriptor, self.dtype)

    def assert_close(self, result, expected, dtype=None):
        """Check the dtype, and the values relative to the largest."""
        if isinstance(result, opg.Matrix):
            assert result.descriptor.layout == self.layout
            assert all(part.flags[self.layout.value] for part in result.parts)
            result = opg.all_gather(result)
        assert (result.dtype, result.shape) == (dtype or self.dtype, expected.shape)
        max_magnitude = np.abs(expected[np.isfinite(expected)]).max(initial=0)
        assert_allclose(result, expected, rtol=0, atol=self.tolerance * max_magnitude)


MATRIX_FORMATS = [
    MatrixFormat(dtype, layout) for dtype, layout in product([np.float32, np.float64], opg.Layout)
]


def check_formats(check):
    """Check both dtypes and both layouts: all four pairs on one rank, and fewer on more."""
    for index in {1: [0, 1, 2, 3], 2: [1, 2], 3: [0, 3], 5: [1], 8: [2]}[current().size]:
        check(MATRIX_FORMATS[index])
