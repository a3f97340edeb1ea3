import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from dmlstats._summaries.core.block import Block, Keys
from dmlstats._summaries.rows.row_samples import RowSample, SamplePlan
from dmlstats.devices.columns import Columns


def sample_blocks(plan, labels, weights, sections):
    """Sample blocks whose one feature is the row's number."""
    for partition, rows in enumerate(np.split(np.arange(len(labels)), sections)):
        values, codes = np.unique(labels[rows], return_inverse=True)
        X, keys = Columns((rows[:, None] * 1.0,)), (Keys(codes, values, "y"),)
        yield RowSample.from_block(
            plan, Block(X, None, weights[rows], partition=partition, keys=keys)
        )


def test_complete_samples_merge_to_all_the_weighted_rows_in_any_grouping(rng):
    labels, weights = np.sort(rng.integers(3, 7, 50)), rng.integers(0, 3, 50) * 1.0
    a, empty, b, c = sample_blocks(SamplePlan(50, None, True, 0), labels, weights, [10, 10, 30])
    for merged in (
        a.merge_pair(empty).merge_pair(b).merge_pair(c),
        empty.merge_pair(a.merge_pair(b.merge_pair(c))),
    ):
        assert merged.complete
        assert_array_equal(merged.X[:, 0], np.flatnonzero(weights))
        assert_array_equal(merged.labels[merged.y[:, 0].astype(int)], labels[weights > 0])
        assert_array_equal(merged.weights, weights[weights > 0])


@pytest.mark.parametrize("n_rows", [None, 40_000])
def test_a_sample_stays_small_keeps_rare_labels_and_represents_all_rows(n_rows, rng):
    labels, weights = (np.arange(40_000) % 1000 == 7) * 1, rng.random(40_000) + 0.5
    merged, *other_samples = sample_blocks(SamplePlan(1000, n_rows, True, 0), labels, weights, 20)
    for other in other_samples:
        merged = merged.merge_pair(other)
    assert not merged.complete
    assert len(merged.weights) <= 2000
    assert merged.y.sum() == 40
    assert_allclose(merged.weights.sum(), weights.sum(), rtol=0.03)
    assert_allclose(np.average(merged.X[:, 0], weights=merged.weights), 20_000, rtol=0.03)
