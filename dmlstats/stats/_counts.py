"""Counts of labels, and of pairs of labels."""

from typing import Any

import numpy as np
import pandas as pd

from dmlstats._engine.dataset import Dataset
from dmlstats._engine.inputs.table_types import is_sparse
from dmlstats._solvers.classification.labels import build_label_data, reduce_labels
from dmlstats._summaries.counts.group_sums import GroupSums
from dmlstats._validation import check_flag, check_option
from dmlstats.stats._arguments import use_group_blocks
from dmlstats.stats._group_keys import align_keys
from dmlstats.stats._results import get_groupby_order, get_key_names_and_dtypes

_MAX_CROSSTAB_SIZE = 10**8


def value_counts(X: Any, *, weights: Any = None, normalize: bool = False) -> pd.Series:
    """Return how often each value occurs, the most frequent first and ties in sorted order.

    Parameters
    ----------
    X : array, Series, DataFrame or Dask collection
        Labels of any type. Of a table, whole rows are counted. Missing values are left out.
    weights : array, Series or Dask collection, optional
        How many times each row counts.
    normalize : bool, default=False
        Whether to give proportions.

    Examples
    --------
    >>> from dmlstats import stats
    >>> stats.value_counts(["elm", "oak", None, "oak"]).to_dict()
    {'oak': 2, 'elm': 1}
    """
    check_flag(normalize, "normalize")
    if is_sparse(X):
        raise TypeError("Sparse data was passed for X, but dense data is required.")
    counts = _count_labels(build_label_data({"X": X}, weights, "weights", is_single_column=False))
    if isinstance(index := counts.index, pd.CategoricalIndex):
        all_categories = pd.CategoricalIndex(index.categories, dtype=index.dtype, name=index.name)
        counts = counts.reindex(all_categories, fill_value=0)
    counts = counts.sort_values(ascending=False, kind="stable")
    return (counts / counts.sum()).rename("proportion") if normalize else counts


def crosstab(a: Any, b: Any, *, weights: Any = None, normalize: bool | str = False) -> pd.DataFrame:
    """Return how often each label of `a`, in the rows, occurs with each label of `b`.

    Parameters
    ----------
    a, b : array, Series or Dask collection
        Labels of any type. Two pandas objects are paired by index, and others by position. A row
        that lacks either label is left out.
    weights : array, Series or Dask collection, optional
        How many times each row counts.
    normalize : bool, "all", "index" or "columns", default=False
        Normalizes nothing, the whole table, each row or each column to a sum of 1.

    Examples
    --------
    >>> from dmlstats import stats
    >>> stats.crosstab(["x", "y", "x"], [0, 1, 1]).to_numpy()
    array([[1, 1],
           [0, 1]])
    """
    axes = {True: None, "all": None, "index": 1, "columns": 0}
    check_option(normalize, "normalize", (False, *axes))
    data = build_label_data({"a": a, **align_keys(a, {"b": b}, "a")}, weights, "weights")
    counts = _count_labels(data)
    (a_codes, a_labels), (b_codes, b_labels) = (
        counts.index.get_level_values(level).factorize(sort=True) for level in (0, 1)
    )
    if len(a_labels) * len(b_labels) > _MAX_CROSSTAB_SIZE:
        raise ValueError(
            f"A table of {len(a_labels):,} by {len(b_labels):,} labels is too large. Bin "
            "the columns, or use value_counts, which lists only the pairs that occur."
        )
    table = np.zeros((len(a_labels), len(b_labels)), counts.dtype)
    table[a_codes, b_codes] = counts
    if normalize:
        totals = table.sum(axis=axes[normalize], keepdims=True)
        table = table / np.where(totals > 0, totals, 1)
    (a_name, _), (b_name, _) = get_key_names_and_dtypes(data)
    a_labels = a_labels.rename("row_0" if a_name is None else a_name)
    return pd.DataFrame(
        table,
        a_labels,
        b_labels.rename("col_0" if b_name is None else b_name),
    )


def _count_labels(data: Dataset) -> pd.Series:
    totals = reduce_labels(use_group_blocks(data), GroupSums.from_block).sort_by_label()
    counts = totals.weight.astype(np.int64 if data.reader.weights is None else np.float64)
    index, order = get_groupby_order(data, totals.groups)
    return pd.Series(counts[order], index, name="count")
