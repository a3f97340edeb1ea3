from dataclasses import replace

import pytest

from dmlstats.opg import Layout, PartDescriptor, RankSize

PARTS = [RankSize(1, 4), RankSize(0, 0), RankSize(1, 6)]
DESCRIPTOR = PartDescriptor(10, 3, PARTS, 0, Layout.COLUMN_MAJOR)


def test_a_descriptor_counts_what_each_rank_owns():
    assert DESCRIPTOR.total_blocks == 3
    assert DESCRIPTOR.offsets == (0, 4, 4, 10)
    assert DESCRIPTOR.blocks_owned_by(1) == [PARTS[0], PARTS[2]]
    assert DESCRIPTOR.indices_owned_by(1) == [0, 2]
    assert [DESCRIPTOR.total_blocks_owned_by(rank) for rank in range(3)] == [1, 2, 0]
    assert [DESCRIPTOR.total_elements_owned_by(rank) for rank in range(3)] == [0, 30, 0]


def test_equality_ignores_the_rank_and_nothing_else():
    assert len({DESCRIPTOR, replace(DESCRIPTOR, rank=1)}) == 1
    for change in [
        {"n_cols": 4},
        {"layout": Layout.ROW_MAJOR},
        {"parts": PARTS[::-1]},
        {"parts": [(0, 4), (0, 0), (1, 6)]},
    ]:
        assert replace(DESCRIPTOR, **change) != DESCRIPTOR


def test_the_repr_of_many_parts_is_short():
    text = repr(PartDescriptor(1000, 3, [(0, 1)] * 1000, 0))
    assert text.endswith("on rank 0, and 992 more])")
    assert len(text) < 250


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"n_rows": 11}, "parts sum to 10, but n_rows is 11"),
        ({"n_cols": 0}, "at least 1"),
        ({"parts": [(0, 11), (0, -1)]}, "must not be negative"),
        ({"parts": [(0, 10.0)]}, "integer"),
        ({"layout": "C"}, "must be a Layout"),
    ],
)
def test_invalid_descriptors_are_rejected(change, message):
    with pytest.raises((ValueError, TypeError), match=message):
        replace(DESCRIPTOR, **change)
