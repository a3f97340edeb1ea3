"""The samples of a test: the groups of one table, or separate tables."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from dmlstats._engine.dataset import Dataset
from dmlstats._engine.inputs.column_ops import take_columns
from dmlstats._engine.inputs.column_roles import parse_column_names
from dmlstats._engine.inputs.table_types import as_table, get_column_labels
from dmlstats._solvers.statistics.ranking import (
    Ranking,
    RankStatistic,
    map_rows,
    rank_datasets,
    subtract_integer_origin,
)
from dmlstats._solvers.statistics.value_ranges import ValueRange
from dmlstats._summaries.core.block import Block, Keys
from dmlstats.stats._arguments import check_weight_sum, create_dataset
from dmlstats.stats._results import get_column_index, get_groupby_order

ALTERNATIVES = "two-sided", "less", "greater"


def create_sample_datasets(
    test_name: str,
    X: Any,
    positional: tuple[Any, ...],
    by: Any,
    samples: Any,
    weights: Any,
    skipna: bool,
) -> list[Dataset]:
    """Return one dataset whose keys are the groups, or one for each sample, with the same columns.

    `positional` holds the positional arguments after X.
    """
    usage = (
        f"Pass separate samples as {test_name}(samples=[a, b]), or one table and its rows' group "
        f"labels as {test_name}(X, by=labels)."
    )
    if positional:
        if (
            X is None
            or positional[1:]
            or parse_column_names(as_table(X, "X"), positional[0]) is None
        ):
            raise TypeError(f"The second positional argument may only name a column of X. {usage}")
        if by is not None:
            raise TypeError(f"The groups are given twice: as {positional[0]!r} and in by.")
        by = positional[0]
    if samples is None and X is not None and by is not None:
        return [create_dataset(X, weights, skipna, by=by)]
    if samples is not None and X is None and by is None:
        return _create_separate_datasets(samples, weights, skipna)
    raise TypeError(f"{test_name} takes either samples, or both X and by. {usage}")


def _create_separate_datasets(samples: Any, weights: Any, skipna: bool) -> list[Dataset]:
    if not isinstance(samples, list | tuple):
        raise TypeError(f"samples must be a list of samples, got {type(samples).__name__}.")
    if len(samples) < 2:
        raise ValueError(f"The test needs 2 samples, but samples has {len(samples)}.")
    if weights is None or isinstance(weights, str | Real):
        weights = [weights] * len(samples)
    elif not isinstance(weights, list | tuple) or len(weights) != len(samples):
        raise ValueError(
            f"With samples, weights must be a column name, or a list with the weights of each of "
            f"the {len(samples)} samples. Got {weights!r:.80}."
        )
    datasets = [create_dataset(*pair, skipna) for pair in zip(samples, weights, strict=True)]
    return [_match_columns(datasets[0], data, index) for index, data in enumerate(datasets)]


def _match_columns(first: Dataset, data: Dataset, index: int) -> Dataset:
    """Return sample `index` with its columns in the order of the first sample's."""
    expected, actual = get_column_index(first), get_column_index(data)
    are_frames = all(get_column_labels(sample.tables[0]) is not None for sample in (first, data))
    if len(actual) == len(expected):
        if not are_frames or actual.equals(expected):
            return data
        if actual.is_unique and set(actual) == set(expected):
            return map_rows(data, partial(_reorder_columns, actual.get_indexer(expected)))
    raise ValueError(
        f"The samples must have the same columns, but samples[0] has {expected.tolist()!r:.80} and "
        f"samples[{index}] has {actual.tolist()!r:.80}."
    )


def _reorder_columns(indices: np.ndarray, block: Block) -> Block:
    return replace(block, X=take_columns(block.X, indices))


def check_group_count(groups: pd.Index, pair_test_name: str | None = None) -> None:
    """Raise for fewer than two groups, or for more if a test of two is named."""
    if len(groups) < 2:
        raise ValueError(f"The test needs 2 groups, but by has only {groups.tolist()}.")
    if pair_test_name and len(groups) > 2:
        raise ValueError(
            f"{pair_test_name} compares 2 groups, but there are {len(groups):,}. Use kruskal."
        )


@dataclass(frozen=True)
class RankedSamples[T]:
    """The ranking of samples, whose values were shifted by `origin`.

    `order` lists the ranking's groups as the caller sees them, and `data` has the result's layout.
    """

    data: Dataset
    ranking: Ranking[T]
    order: np.ndarray
    origin: np.ndarray

    @classmethod
    def from_datasets(
        cls,
        datasets: list[Dataset],
        summarize: Callable[[ValueRange], T],
        pair_test_name: str | None = None,
    ) -> "RankedSamples[T]":
        """Rank the result of `create_sample_datasets`. See `check_group_count`."""
        data, check_groups = datasets[0], partial(check_group_count, pair_test_name=pair_test_name)
        if are_separate := len(datasets) > 1:
            check_groups(pd.RangeIndex(len(datasets)))
            datasets = [map_rows(d, partial(_label_sample, i)) for i, d in enumerate(datasets)]
        shifted, origin = subtract_integer_origin(datasets)
        ranking = rank_datasets(shifted, RankStatistic(summarize, check_groups))
        for sample in datasets:
            check_rank_weights(sample, ranking)
        order = np.arange(len(ranking.groups))
        if not are_separate:
            order = order[get_groupby_order(data, ranking.groups)[1]]
        return cls(data, ranking, order, origin)


def _label_sample(index: int, block: Block) -> Block:
    block.device.zero(codes := block.device.allocate(block.X.n_rows, np.int64))
    return replace(block, keys=(Keys(codes, np.array([index]), "samples"),))


def check_rank_weights(data: Dataset, ranking: Ranking[Any]) -> None:
    """Raise for weights that were normalized, from which a p-value would be meaningless."""
    has_several_rows = np.array([ranking.row_count > len(ranking.weights)])
    check_weight_sum(data, ranking.weights, has_several_rows, 1, "1 for a test's p-value")
