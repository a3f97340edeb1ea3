"""The laws that let summaries be merged in any grouping. Add each new summary to `VIEWS`."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from dmlstats._engine.executors.local_pass import RowCount
from dmlstats._summaries.core.block import Block
from dmlstats._summaries.moments.gram import Comoments, PairwiseComoments
from dmlstats._summaries.moments.mean_variance import Moments
from dmlstats._summaries.moments.qr_factor import QRFactor
from dmlstats.devices.columns import Columns


def view_moments(moments):
    return [moments.weight_sum, moments.mean, moments.sum_of_squares, moments.missing_weight]


# What each summary means, independent of its representation.
VIEWS = {
    RowCount: lambda s: [s.n_rows, s.weight],
    Moments: view_moments,
    Comoments: lambda s: [s.n_rows, s.products, *view_moments(s.moments)],
    PairwiseComoments: lambda s: [s.expand_pairs()[1], *view_moments(s.expand_pairs()[0])],
    QRFactor: lambda s: [s.n_rows, s.r_factor.T @ s.r_factor, *view_moments(s.moments)],
}
SKIP_MISSING = {Moments, PairwiseComoments}


@pytest.mark.parametrize("summary_type", VIEWS, ids=lambda summary_type: summary_type.__name__)
@given(
    sizes=st.tuples(*[st.integers(0, 25)] * 3),
    column_count=st.integers(1, 5),
    center=st.sampled_from([0, 1e9]),
    weighted=st.booleans(),
    seed=st.integers(0, 99),
)
def test_merging_in_any_order_gives_the_summary_of_all_rows(
    summary_type, sizes, column_count, center, weighted, seed
):
    rng = np.random.default_rng(seed)
    X = rng.normal(center, 1, (sum(sizes), column_count))
    weights = rng.integers(0, 3, len(X)) * 0.7
    if summary_type in SKIP_MISSING:
        X[rng.random(X.shape) < 0.05] = np.nan

    def summarize_rows(start, stop):
        rows = slice(start, stop)
        return summary_type.from_block(
            Block(Columns((X[rows],)), weights=weights[rows] if weighted else None)
        )

    ends = np.cumsum([0, *sizes])
    a, b, c = (summarize_rows(*ends[i : i + 2]) for i in range(3))
    single_block, empty = summarize_rows(0, len(X)), summarize_rows(0, 0)
    groupings = (
        a.merge_pair(b).merge_pair(c),
        a.merge_pair(b.merge_pair(c)),
        summary_type.merge([c, a, b]),
    )
    for merged in (*groupings, single_block.merge_pair(empty), empty.merge_pair(single_block)):
        for actual, expected in zip(
            VIEWS[summary_type](merged), VIEWS[summary_type](single_block), strict=True
        ):
            assert_allclose(actual, expected, rtol=1e-11, atol=1e-11)
