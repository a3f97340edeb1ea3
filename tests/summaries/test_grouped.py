"""Summaries by group: their merge laws, and their accuracy."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from dmlstats._engine.inputs.column_conversion import as_keys
from dmlstats._summaries.core.block import Block
from dmlstats._summaries.counts.group_sums import GroupSums
from dmlstats._summaries.moments.mean_variance import GroupedMoments
from dmlstats.devices.columns import Columns
from tests.summaries.test_merge_laws import view_moments

VIEWS = {GroupedMoments: lambda s: view_moments(s.moments), GroupSums: lambda s: [s.totals]}


def make_block(X, keys, weights=None):
    return Block(Columns((X,)), weights=weights, keys=tuple(as_keys(key, "by") for key in keys))


@pytest.mark.parametrize("summary_type", VIEWS, ids=lambda summary_type: summary_type.__name__)
@given(
    sizes=st.tuples(*[st.integers(0, 25)] * 3),
    key_count=st.integers(1, 3),
    center=st.sampled_from([0, 1e9]),
    seed=st.integers(0, 99),
)
def test_merging_in_any_order_gives_the_summary_of_all_rows(
    summary_type, sizes, key_count, center, seed
):
    rng, n = np.random.default_rng(seed), sum(sizes)
    X, weights = rng.normal(center, 1, (n, 5)), rng.integers(0, 3, n) * 0.7
    X[rng.random(X.shape) < 0.05] = np.nan
    keys = [rng.choice(np.array(labels), n) for labels in (["b", "a", None], [7, 2], [0.5, np.nan])]

    def summarize_rows(start, stop):
        rows = slice(start, stop)
        return summary_type.from_block(
            make_block(X[rows], [key[rows] for key in keys[:key_count]], weights[rows])
        )

    ends = np.cumsum([0, *sizes])
    a, b, c = (summarize_rows(*ends[i : i + 2]) for i in range(3))
    single_block, empty = summarize_rows(0, n).sort_by_label(), summarize_rows(0, 0)
    for merged in (
        a.merge_pair(b).merge_pair(c),
        a.merge_pair(b.merge_pair(c)),
        summary_type.merge([c, empty, a, b]),
    ):
        assert list(merged.groups) == list(single_block.groups)
        for actual, expected in zip(
            VIEWS[summary_type](merged), VIEWS[summary_type](single_block), strict=True
        ):
            assert_allclose(actual, expected, rtol=1e-11, atol=1e-11)


def test_every_group_keeps_its_digits_however_far_from_the_others(rng):
    codes, centers = np.arange(9000) % 3, np.array([1e12, -3e9, 0])
    X = np.column_stack([centers[codes] + rng.normal(size=9000), centers[codes] + 0.1])
    summaries = [GroupedMoments.from_block(make_block(X[i::2], [codes[i::2]])) for i in range(2)]
    variance = GroupedMoments.merge(summaries).moments.compute_variance(0)
    expected = [np.var(X[codes == g, 0] - centers[g]) for g in range(3)]
    assert_allclose(variance[:, 0], expected, rtol=1e-12)
    assert_array_equal(variance[:, 1], 0)


def test_a_low_weight_outlier_in_the_first_row_costs_no_digits(rng):
    x, weights = np.append(1e9, rng.normal(size=999)), np.append(1e-20, np.ones(999))
    moments = GroupedMoments.from_block(make_block(x[:, None], [np.zeros(1000)], weights)).moments
    assert_allclose(moments.compute_variance(0), np.cov(x, aweights=weights, ddof=0), rtol=1e-13)
