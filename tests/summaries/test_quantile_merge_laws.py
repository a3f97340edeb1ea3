"""The merge laws of the summaries behind quantiles and descriptions, which may have groups."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from dmlstats._engine.inputs.column_conversion import as_keys
from dmlstats._summaries.core.block import Block
from dmlstats._summaries.moments.higher_moments import HigherMoments, MinMax
from dmlstats._summaries.quantiles.bucket_counts import BucketSpec, BucketSummary
from dmlstats._summaries.quantiles.sketch import Capacity
from dmlstats.devices.columns import Columns

SPEC = BucketSpec(np.tile([-1.0, 0, 1], (1, 2, 1)), np.tile([False, True, True, False], (1, 2, 1)))


def view_bucket_summary(summary):
    sketch = summary.sketch.sort_segments(np.arange(summary.min_weights.size))
    return [
        summary.bucket_weights,
        summary.min_weights,
        summary.row_count,
        sketch.counts,
        sketch.values,
        sketch.weight_sums,
    ]


VIEWS = {
    MinMax: lambda s: [s.minimum, s.maximum, s.n_rows],
    HigherMoments: lambda s: [
        s.weight_sum,
        s.missing_weight,
        s.mean,
        s.central_moments,
        s.extremes,
    ],
    BucketSummary: view_bucket_summary,
}


@pytest.mark.parametrize(
    "summarize",
    [
        MinMax.from_block,
        HigherMoments.from_block,
        partial(HigherMoments.from_block, is_grouped=True),
        partial(BucketSummary.from_block, spec=SPEC),
        partial(BucketSummary.from_block, spec=replace(SPEC, is_grouped=True)),
    ],
)
@given(sizes=st.tuples(*[st.integers(0, 25)] * 3), weighted=st.booleans(), seed=st.integers(0, 99))
def test_merging_in_any_order_gives_the_summary_of_all_rows(summarize, sizes, weighted, seed):
    rng, ends = np.random.default_rng(seed), np.cumsum([0, *sizes])
    X = np.where(rng.random((ends[-1], 2)) < 0.1, np.nan, rng.normal(size=(ends[-1], 2)).round(1))
    weights, labels = rng.integers(0, 3, len(X)) * 0.7, rng.choice(["a", "b", None], len(X))

    def summarize_rows(*bounds):
        rows = slice(*bounds)
        fields = {
            "weights": weights[rows] if weighted else None,
            "keys": (as_keys(labels[rows], "by"),),
        }
        return summarize(Block(Columns((X[rows],)), **fields))

    a, b, c = (summarize_rows(*ends[i : i + 2]) for i in range(3))
    single_block, view = summarize_rows(0, len(X)).merge_pair(summarize_rows(0, 0)), VIEWS[type(a)]
    for merged in a.merge_pair(b).merge_pair(c), a.merge_pair(b.merge_pair(c)), a.merge([c, a, b]):
        for actual, expected in zip(view(merged), view(single_block), strict=True):
            assert_allclose(actual, expected, rtol=1e-11, atol=1e-11)


def test_compacted_sketch_is_small_and_within_its_error_bound(rng):
    spec, x = (
        replace(BucketSpec.collect_all(1), capacity=Capacity(100)),
        rng.lognormal(size=(20, 500, 1)),
    )
    summaries = [BucketSummary.from_block(Block(Columns((values,))), spec) for values in x]
    sketch = BucketSummary.merge(
        [BucketSummary.merge(summaries[:7]), *summaries[7:]]
    ).sketch.sort_segments(np.array([0]))
    ranks = np.arange(0.5, x.size, 97)
    true_ranks = np.sort(x.ravel()).searchsorted(sketch.select_ranks(np.array([0]), ranks[None])[0])
    assert len(sketch.values) <= 100
    assert (
        abs(true_ranks - ranks).max()
        <= sketch.rank_error_bound[0] + sketch.weights.max()
        < x.size / 10
    )
