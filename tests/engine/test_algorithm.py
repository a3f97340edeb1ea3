from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from dmlstats._engine.core.algorithm import run_in_shared_passes
from dmlstats._engine.dataset import Dataset
from dmlstats._solvers.linear.direct_least_squares import LeastSquaresProblem
from dmlstats._summaries.core.base import NonAdditiveSummary
from dmlstats._summaries.moments.mean_variance import Moments
from tests.input_formats import make_dask_array


def compute_mean(n_passes, rows):
    for _ in range(n_passes):
        moments = yield from rows.reduce(Moments.from_block)
    return moments.mean if n_passes else None


def swap_roles(block):
    return replace(block, X=block.y, y=block.X)


def run_several_algorithms(rows):
    swapped = rows.map(swap_roles, n_features=1, n_targets=2)
    nested = run_in_shared_passes(
        [compute_mean(1, swapped), LeastSquaresProblem().fit_direct(rows)]
    )
    ridge = LeastSquaresProblem(alpha=5.0).fit_direct(rows)
    return run_in_shared_passes(
        [compute_mean(0, rows), compute_mean(1, rows), compute_mean(3, rows), nested, ridge]
    )


@pytest.fixture
def table(rng):
    return rng.normal(size=(50, 2)), rng.normal(size=50)


def test_algorithms_share_passes_and_equal_requests(table, recorded_passes):
    Dataset.from_arguments(*table).run(run_several_algorithms)
    assert [len(requests) for requests in recorded_passes] == [3, 1, 1]


@pytest.mark.parametrize("persist", [False, True])
def test_shared_passes_do_not_change_results(table, persist, on_cluster):
    tables = [make_dask_array((20, 0, 30), array) for array in table]
    data = Dataset.from_arguments(*(array.persist() if persist else array for array in tables))
    none, once, thrice, (swapped, unpenalized), ridge = data.run(run_several_algorithms)
    expected = np.column_stack(table).mean(axis=0)
    assert none is None
    assert_allclose(once, expected)
    assert_array_equal(thrice, once)
    assert_allclose(swapped, np.roll(expected, 1))
    assert_array_equal(unpenalized.coef, data.run(LeastSquaresProblem().fit_direct).coef)
    assert np.linalg.norm(ridge.coef) < np.linalg.norm(unpenalized.coef)


def test_the_same_partitions_give_the_same_bits(rng, on_cluster):
    X = make_dask_array((100,) * 40, rng.normal(size=(4000, 5)))
    for table in (X, X.persist()):
        first, *other_results = (
            Dataset.from_arguments(table).run(partial(compute_mean, 1)) for _ in range(4)
        )
        assert_array_equal(other_results, [first] * 3)


@dataclass(frozen=True)
class RowRecords(NonAdditiveSummary):
    """Each row's value, global index, total row count and key, as its block gave them."""

    rows: tuple

    @classmethod
    def from_block(cls, block):
        (start, total), (keys,) = block.row_offset, block.keys
        values = block.device.to_host(block.X.panels[0][:, 0])
        labels = [
            keys.values[code] if code >= 0 else None for code in block.device.to_host(keys.codes)
        ]
        return cls(tuple((v, start + r, total, labels[r]) for r, v in enumerate(values)))

    @classmethod
    def _merge_local(cls, summaries):
        return cls(sum((summary.rows for summary in summaries), ()))


def record_rows(rows):
    return rows.with_row_offsets().reduce(RowRecords.from_block)


def test_blocks_have_row_offsets_and_keys(input_format):
    X, labels = np.arange(40.0)[:, None] * np.ones(4), [None, "oak", "elm", "oak"] * 10
    table, y = input_format(X, np.arange(40) % 3)
    for keys, expected in ((y, np.arange(40) % 3), (labels, labels)):
        records = Dataset.from_arguments(table, keys={"by": keys}).run(record_rows)
        assert sorted(records.rows) == [(r, r, 40, expected[r]) for r in range(40)]
