"""The loss of score when one feature's values are permuted across all rows.

The rows of X are shuffled once, into a table of donors. Each repeat pairs row i with donor
(i + shift) mod n, which is a uniformly random permutation, and reads the donors in order.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import accumulate
from math import prod
from numbers import Real
from typing import Any
from uuid import uuid4

import numpy as np
import pandas as pd
import sklearn.inspection
from sklearn.utils import Bunch

from dmlstats._dask_internals import get_meta
from dmlstats._engine.core.algorithm import Algorithm, LazyRows
from dmlstats._engine.core.resources import get_memory_limit, get_thread_budget
from dmlstats._engine.dataset import Dataset
from dmlstats._engine.graph.alignment import AlignedTables
from dmlstats._engine.inputs.column_ops import RawPanel, iterate_columns
from dmlstats._engine.inputs.table_types import (
    as_table,
    drop_missing_partitions,
    is_dask,
    is_labeled,
    is_sparse,
)
from dmlstats._engine.operations.split_tables import take_table_rows
from dmlstats._estimator.cross_validation import draw_seed
from dmlstats._estimator.fusion import is_external, unfreeze_step
from dmlstats._estimator.resource_parameters import apply_resource_parameters
from dmlstats._solvers.cross_validation.batch_scheduler import PassScheduler, forward_requests
from dmlstats._summaries.core.block import Block
from dmlstats._validation import check_integer, is_integer, make_argument_error
from dmlstats.devices import cpu_device
from dmlstats.devices.columns import Array
from dmlstats.devices.cpu.threads import run_in_order
from dmlstats.inspection._columns import get_feature_indices, replace_column
from dmlstats.inspection._donors import Donors, sample_donors
from dmlstats.inspection._linear_models import is_reducible, reduce_to_each_feature
from dmlstats.model_selection import train_test_split
from dmlstats.model_selection._fit_arguments import FitArguments
from dmlstats.model_selection._meta_estimator import as_pass_estimator, is_applied_in_passes
from dmlstats.model_selection._scorers import (
    Scorer,
    build_score_algorithm,
    create_scoring_dataset,
    has_algorithm,
    is_multimetric,
    parse_scoring,
    score_tables,
)

# Every task on Dask input receives the donors. Beyond this many values they are a sample of rows.
MAX_LAZY_DONOR_VALUES, MIN_DONOR_ROWS = 2**20, 2**12
_CHUNK_ELEMENTS = 2**17


def permutation_importance(
    estimator: Any,
    X: Any,
    y: Any,
    *,
    scoring: Any = None,
    n_repeats: int = 5,
    n_jobs: int | None = None,
    random_state: Any = None,
    sample_weight: Any = None,
    max_samples: float = 1.0,
) -> Any:
    """Return how much a fitted estimator's score falls when each feature is permuted.

    All features, repeats and scores share their passes. Values move across all partitions, so X
    may be sorted. If Dask input has over 2²⁰ values, or a copy of X would take over a quarter of
    the memory, every row is still scored, but with values from a sample. That takes two more
    passes, and keeps the exact count of each column's rare and extreme values.

    Parameters
    ----------
    estimator : fitted estimator or pipeline
    X, y, sample_weight
        As for the estimator's `score`.
    scoring : str, callable, or a list or dict of several, optional
        As for `GridSearchCV`.
    n_repeats : int, default=5
    n_jobs : int, optional
        As for `GridSearchCV`.
    random_state : int, RandomState or Generator, optional
        One integer gives the same result for any partitioning, but not scikit-learn's.
    max_samples : float or int, default=1.0
        The fraction or number of rows to use, drawn at random. They give the baseline too.

    Returns
    -------
    Bunch, or for several metrics a dict of them
        `importances` has a row for each column of X that no argument names, and a column for each
        repeat. `importances_mean` and `importances_std` summarize the repeats.

    Examples
    --------
    >>> from dmlstats.datasets import load_diabetes
    >>> from dmlstats.inspection import permutation_importance
    >>> from dmlstats.linear_model import Ridge
    >>> X, y = load_diabetes(return_X_y=True, chunks=100)
    >>> result = permutation_importance(Ridge().fit(X, y), X, y, random_state=0)
    >>> result.importances.shape, bool(result.importances_mean[2] > 0.1)
    ((10, 5), True)
    """
    n_repeats = check_integer(n_repeats, "n_repeats")
    if not (is_integer(max_samples) or (isinstance(max_samples, Real) and 0 < max_samples <= 1)):
        raise make_argument_error(max_samples, "max_samples", "a fraction in (0, 1] or a row count")
    tables = FitArguments.from_keywords(
        X, y, None, {}, sample_weight=sample_weight
    ).resolve_tables()
    tables, scorers = {"y": None} | tables, parse_scoring(scoring, estimator)
    if is_dask(tables["X"]) and is_external(estimator):
        estimator = as_pass_estimator(estimator)
    shares_passes = is_applied_in_passes(estimator, tables["X"]) and all(
        has_algorithm(scorer, estimator) for scorer in scorers.values()
    )
    if not (shares_passes or is_dask(tables["X"])):
        return sklearn.inspection.permutation_importance(
            estimator, **tables, scoring=scoring, n_repeats=n_repeats, n_jobs=n_jobs,
            random_state=random_state, max_samples=max_samples,
        )  # fmt: skip
    rng = np.random.default_rng(draw_seed(True, random_state))
    with apply_resource_parameters(n_jobs, 0, "permutation_importance"):
        tables["X"] = drop_missing_partitions(as_table(tables["X"], "X"))
        tables, row_count = _draw_rows(tables, max_samples, rng)
        seed, shifts = int(rng.integers(2**63)), rng.integers(row_count, size=n_repeats).tolist()
        draw = _Draw(row_count, _get_sample_size(tables["X"]), seed, shifts)
        compute = _compute_in_passes if shares_passes else _compute_sequentially
        importances = compute(unfreeze_step(estimator), scorers, tables, draw)
    results = {
        name: Bunch(
            importances_mean=each.mean(axis=1), importances_std=each.std(axis=1), importances=each
        )
        for name, each in importances.items()
    }
    return results if is_multimetric(scoring) or "score" not in results else results["score"]


def _list_table_names(tables: dict[str, Any]) -> list[str]:
    return [name for name, table in tables.items() if not isinstance(table, Real | None)]


def _draw_rows(
    tables: dict[str, Any], max_samples: Any, rng: np.random.Generator
) -> tuple[dict[str, Any], int]:
    """Return the tables with only `max_samples` rows, and the number of those."""
    row_count = sum(AlignedTables([tables["X"]]).get_partition_lengths())
    size = int(max_samples if is_integer(max_samples) else max_samples * row_count)
    if not 0 < size <= row_count:
        raise ValueError(f"max_samples={max_samples} must select from 1 to {row_count} rows.")
    if size < row_count:
        names = _list_table_names(tables)
        sides = train_test_split(*map(tables.get, names), train_size=size, random_state=rng)
        tables = tables | dict(zip(names, sides[::2], strict=True))
    return tables, size


@dataclass(frozen=True)
class _Draw:
    """The donors are a sample if `sample_size` is below `row_count`. Each repeat has a shift."""

    row_count: int
    sample_size: int
    seed: int
    shifts: list[int]


def _get_sample_size(X: Any) -> int:
    max_values = MAX_LAZY_DONOR_VALUES if is_dask(X) else get_memory_limit() // 32
    width = 1 if is_sparse(X) and not is_dask(X) else prod(X.shape[1:])
    return max(max_values // width, MIN_DONOR_ROWS)


def _shuffle_rows(X: Any, seed: int) -> Any:
    """Return the rows of X in memory, in random order."""
    X = X.compute() if is_dask(X) else X
    order = cpu_device().permute_rows(np.arange(X.shape[0]), np.uint64(seed))
    if type(X) is not np.ndarray or not X.flags.c_contiguous:
        return take_table_rows(X, order, get_thread_budget())
    # Each permutation reads one column, so transpose the rows while they are in the CPU's cache.
    donors, step = np.empty_like(X, order="F"), -(-_CHUNK_ELEMENTS // prod(X.shape[1:]))

    def copy_rows(start: int) -> None:
        donors[start : start + step] = X.take(order[start : start + step], axis=0)

    jobs = (partial(copy_rows, start) for start in range(0, len(X), step))
    list(run_in_order(jobs, get_thread_budget()))
    return donors


@dataclass(frozen=True)
class _PermuteColumn:
    """Replaces feature `index` of a block by `donors`, whose values are a panel."""

    donors: Donors
    index: int
    shift: int
    token: str = field(default_factory=lambda: uuid4().hex)

    def __call__(self, block: Block) -> Block:
        assert block.row_offset is not None
        panel = self.donors.take_values(block.row_offset.start + self.shift, block.X.n_rows)
        return replace_column(block, self.index, panel)

    def __dask_tokenize__(self) -> str:
        return self.token


def _compute_in_passes(
    model: Any, scorers: dict[str, Scorer], tables: dict[str, Any], draw: _Draw
) -> dict[str, np.ndarray]:
    data = create_scoring_dataset(model, **tables)
    features, shifts = data.reader.X, draw.shifts
    if draw.sample_size < draw.row_count:
        donors = sample_donors(data, draw.sample_size, draw.row_count, draw.seed)
        donors = {
            j: replace(each, values=_convert_to_panel(each.values)) for j, each in donors.items()
        }
    else:
        arrays = features.take([_shuffle_rows(tables["X"], draw.seed)], None)
        panels = enumerate(iterate_columns(features.convert(arrays, slice(None), None)))
        donors = {
            j: Donors(panel, draw.row_count)
            for j, panel in panels
            if j not in features.unused_indices
        }
    if hasattr(model, "_get_prediction_schema"):  # A formula's target is a column of X.
        unused_indices = model._get_prediction_schema().unused_indices
        donors = {j: each for j, each in donors.items() if j not in unused_indices}
    scores = data.run(
        partial(_score_permutations, model, [*scorers.values()], data.get_schema(), donors, shifts)
    )
    # A column that the model does not read has no importance.
    importances = np.zeros((tables["X"].shape[1], len(shifts), len(scorers)))
    indices = np.take(get_feature_indices(data), list(donors))
    importances[indices] = (scores[0] - scores[1:]).reshape(-1, len(shifts), len(scorers))
    return dict(zip(scorers, np.moveaxis(importances, 2, 0), strict=True))


def _convert_to_panel(values: pd.Series) -> Array:
    if not isinstance(values.dtype, np.dtype):
        return RawPanel(values.array)
    column = values.to_numpy()
    return column[:, None] if column.dtype.kind in "biuf" else RawPanel(column)


def _score_permutations(
    model: Any,
    scorers: Sequence[Scorer],
    schema: Dataset,
    donors: dict[int, Donors],
    shifts: list[int],
    rows: LazyRows,
) -> Algorithm[np.ndarray]:
    """Return a row of scores for the unchanged rows, and then one for each feature and shift."""
    rows, scheduler = rows.with_row_offsets(), PassScheduler()
    reduced = reduce_to_each_feature(model, rows) if is_reducible(model, rows) else None
    variants = [(model, rows)]
    for index, each in donors.items():
        each_model, each_rows = reduced[index] if reduced else (model, rows)
        permute = partial(_PermuteColumn, each, each_rows.n_features - 1 if reduced else index)
        variants += [(each_model, each_rows.map(permute(shift))) for shift in shifts]
    jobs = [
        scheduler.run_when_admitted(build_score_algorithm(scorer, each_model, schema, each_rows))
        for each_model, each_rows in variants
        for scorer in scorers
    ]
    return np.reshape((yield from scheduler.run(jobs, forward_requests)), (-1, len(scorers)))


def _compute_sequentially(
    model: Any, scorers: dict[str, Scorer], tables: dict[str, Any], draw: _Draw
) -> dict[str, np.ndarray]:
    """Call the scorers on a lazy copy of Dask input for each feature and repeat."""
    # A permuted copy pairs with y and the weights only if all come from one run of any shuffle.
    names = _list_table_names(tables)
    with AlignedTables([as_table(tables[name], name) for name in names]).fix_row_order() as fixed:
        tables = tables | {
            name: table for name, table in zip(names, fixed, strict=True) if is_dask(table)
        }
    X, aligned = tables["X"], AlignedTables([tables["X"]])
    lengths = aligned.get_partition_lengths()
    starts = list(accumulate(lengths, initial=0))
    if draw.sample_size < draw.row_count:
        data = Dataset.from_arguments(X, raw=True)
        sampled = sample_donors(data, draw.sample_size, draw.row_count, draw.seed).values()
        donors = [replace(each, values=each.values.array) for each in sampled]
    else:
        table = _shuffle_rows(X, draw.seed)
        columns = [column.array for _, column in table.items()] if is_labeled(X) else table.T
        donors = [Donors(column, draw.row_count) for column in columns]

    def compute_scores(table: Any) -> dict[str, float]:
        scores = {
            name: score_tables(scorer, model, **tables | {"X": table})
            for name, scorer in scorers.items()
        }
        return scores["score"] if isinstance(scores.get("score"), dict) else scores

    def permute_column(index: int, shift: int) -> Any:
        task = partial(
            _permute_partition, donors[index], index, [start + shift for start in starts]
        )
        partitions, meta = aligned.map_partitions(task, "permute"), get_meta(X)
        if is_labeled(X):
            return partitions.to_frame(meta, X.divisions)
        return partitions.to_array(lengths, meta.reshape(0, X.shape[1]))

    baseline = compute_scores(X)
    scores = [
        [compute_scores(permute_column(index, shift)) for shift in draw.shifts]
        for index in range(len(donors))
    ]
    return {
        name: value - np.array([[repeat[name] for repeat in repeats] for repeats in scores])
        for name, value in baseline.items()
    }


def _permute_partition(
    donors: Donors, column_index: int, starts: list[int], index: int, partition: Any
) -> Any:
    table = np.hstack(partition) if isinstance(partition, list) else partition.copy()
    column = donors.take_values(starts[index], len(table))
    if isinstance(table, pd.DataFrame):
        table.isetitem(column_index, column)
    else:
        table[:, column_index] = column
    return table
