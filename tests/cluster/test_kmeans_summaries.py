"""The merge laws of the summaries behind KMeans."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from dmlstats._summaries.core.block import Block
from dmlstats._summaries.rows.centroid_sums import ClusterSums
from dmlstats._summaries.rows.row_samples import TopRows
from dmlstats.devices.columns import Columns
from dmlstats.devices.kernel_api.kmeans import Centers

CENTERS = Centers.from_points(np.array([[0.0, 0], [1, 1], [-1, 2]]))
SUMMARIES = {
    "ClusterSums": (
        lambda block: ClusterSums.from_block(CENTERS, False, block),
        ["n_rows", "cpu_row_count", "weight", "residual", "inertia"],
    ),
    # The weights as keys have many ties.
    "TopRows": (
        lambda block: TopRows.from_block(block, block.weights, 7, block.sum_weights()),
        ["n_rows", "total", "keys", "row_ids", "weights", "values"],
    ),
}


@pytest.mark.parametrize("name", SUMMARIES)
@given(sizes=st.tuples(*[st.integers(0, 25)] * 3), seed=st.integers(0, 99))
def test_merging_in_any_order_gives_the_summary_of_all_rows(name, sizes, seed):
    rng, (summarize, fields) = np.random.default_rng(seed), SUMMARIES[name]
    X, weights = rng.normal(size=(sum(sizes), 2)), rng.integers(0, 4, sum(sizes)) * 0.7

    def summarize_rows(start, stop):
        rows = slice(start, stop)
        return summarize(
            Block(Columns((X[rows],)), weights=weights[rows], start_in_partition=start)
        )

    boundaries = np.cumsum([0, *sizes])
    a, b, c = (summarize_rows(*boundaries[i : i + 2]) for i in range(3))
    expected, empty = summarize_rows(0, len(X)), summarize_rows(0, 0)
    for merged in (
        a.merge_pair(b).merge_pair(c),
        a.merge_pair(b.merge_pair(c)),
        a.merge([c, empty, a, b]),
    ):
        for field in fields:
            assert_allclose(getattr(merged, field), getattr(expected, field), 1e-12, 1e-12)
