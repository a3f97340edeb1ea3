from itertools import pairwise

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from dmlstats._summaries.core.base import ArraySum
from dmlstats._summaries.core.block import Block, RowOffset
from dmlstats._summaries.core.row_subsets import SubsetSummaries
from dmlstats.devices.columns import Columns


def sum_columns(block):
    return ArraySum(block.X.panels[0].sum(axis=0))


@given(st.tuples(*[st.integers(0, 25)] * 3), st.integers(0, 99))
def test_merging_in_any_order_gives_each_sets_summary(sizes, seed):
    rng, n = np.random.default_rng(seed), sum(sizes)
    X = rng.integers(0, 99, (n, 2))
    sets = [range(n // 3), range(n // 4, n), np.sort(rng.integers(0, max(n, 1), n // 2))]

    def get_row_sets(block):
        first, end = block.row_offset.start, block.row_offset.start + block.X.n_rows
        return [np.array([r - first for r in row_set if first <= r < end], int) for row_set in sets]

    a, b, c = (
        SubsetSummaries.from_block(
            sum_columns, get_row_sets, Block(Columns((X[i:j],)), row_offset=RowOffset(i, n))
        )
        for i, j in pairwise(np.cumsum([0, *sizes]))
    )
    expected = {k: X[rows].sum(axis=0).tolist() for k, rows in enumerate(sets) if len(rows)}
    for merged in (
        a.merge_pair(b).merge_pair(c),
        a.merge_pair(b.merge_pair(c)),
        SubsetSummaries.merge([c, a, b]),
    ):
        assert {k: summary.values.tolist() for k, summary in merged.summaries.items()} == expected
