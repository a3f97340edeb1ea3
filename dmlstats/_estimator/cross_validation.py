"""The `cv` parameter of searches, and the base of estimators that tune their penalty."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from numbers import Integral, Real
from typing import Any, Self

import numpy as np

from dmlstats._engine.dataset import Dataset
from dmlstats._engine.graph.row_order import has_shuffle_mark
from dmlstats._engine.inputs.column_selection import Selection
from dmlstats._engine.inputs.table_types import as_table, is_dask
from dmlstats._engine.operations.split_assignment import FoldIdColumn
from dmlstats._engine.operations.split_tables import count_split_rows
from dmlstats._estimator.base import Estimator, create_training_dataset
from dmlstats._solvers.cross_validation.folds import Folds
from dmlstats._solvers.cross_validation.holdout_strategies import (
    ShuffleSplitStrategy,
    StratifiedShuffleSplitStrategy,
    TimeSeriesStrategy,
)
from dmlstats._solvers.cross_validation.split_strategies import (
    FoldStrategy,
    GroupKFoldStrategy,
    KFoldStrategy,
    StratifiedKFoldStrategy,
)
from dmlstats._summaries.core.block import Origin
from dmlstats._validation import (
    check_flag,
    check_integer,
    is_integer,
    make_argument_error,
    make_parameter_error,
)
from dmlstats._warnings import warn

_STRATEGIES: dict[str, type[FoldStrategy]] = {
    strategy.splitter_name: strategy
    for strategy in (
        KFoldStrategy, StratifiedKFoldStrategy, GroupKFoldStrategy, ShuffleSplitStrategy,
        StratifiedShuffleSplitStrategy, TimeSeriesStrategy,
    )
}  # fmt: skip


def draw_seed(shuffle: bool, random_state: Any) -> int | None:
    """Return the seed of a shuffle, or None. It is drawn once, so that all lazy results agree."""
    check_flag(shuffle, "shuffle")
    if isinstance(random_state, Integral) and int(random_state) >= 0:
        return int(random_state) if shuffle else None
    if not isinstance(random_state, np.random.RandomState | np.random.Generator | None):
        raise make_argument_error(
            random_state, "random_state", "None, an integer of at least 0 or a NumPy generator"
        )
    return int.from_bytes((random_state or np.random).bytes(8)) if shuffle else None


def check_split_sizes(train_size: Any, test_size: Any) -> tuple[Any, Any]:
    """Return both sizes as None, a Python integer or a float."""
    sizes = _check_size(train_size, "train_size"), _check_size(test_size, "test_size")
    if isinstance(sizes[0], float) and isinstance(sizes[1], float) and sizes[0] + sizes[1] > 1:
        raise ValueError(
            f"test_size={test_size} and train_size={train_size} sum to more than 1. Reduce one of "
            "them."
        )
    return sizes


def _check_size(size: Any, name: str) -> float | int | None:
    if size is None:
        return None
    if is_integer(size):
        return int(size)
    if isinstance(size, Real) and 0 < float(size) < 1:
        return float(size)
    raise make_argument_error(size, name, "a fraction in (0, 1) or an integer of at least 1")


def create_strategy(name: str, splitter: Any) -> FoldStrategy:
    """Return the strategy for the splitter class `name`, with the parameters of `splitter`."""
    strategy_class = _STRATEGIES[name]
    if issubclass(strategy_class, ShuffleSplitStrategy):
        sizes = check_split_sizes(splitter.train_size, splitter.test_size)
        n_splits = check_integer(splitter.n_splits, "n_splits")
        return strategy_class(draw_seed(True, splitter.random_state), n_splits, *sizes)
    n_splits = check_integer(splitter.n_splits, "n_splits", min_value=2)
    if strategy_class is not TimeSeriesStrategy:
        return strategy_class(draw_seed(splitter.shuffle, splitter.random_state), n_splits)
    max_train_size, test_size = (
        None if (size := getattr(splitter, name)) is None else check_integer(size, name)
        for name in ("max_train_size", "test_size")
    )
    gap = check_integer(splitter.gap, "gap", min_value=0)
    return TimeSeriesStrategy(None, n_splits, max_train_size, test_size, gap)


def check_cv(cv: Any, estimator: object = None) -> None:
    """Check the type of `cv`. The error names the `estimator` that has this parameter, if any."""
    has_splits = (hasattr(cv, "split") or isinstance(cv, Iterable)) and not isinstance(cv, str)
    if not (cv is None or is_integer(cv, 2) or has_splits):
        expected = "None, an integer of at least 2, a splitter or (train, test) pairs"
        raise (
            make_argument_error(cv, "cv", expected)
            if estimator is None
            else make_parameter_error(estimator, "cv", expected)
        )


def get_fold_strategy(
    cv: Any, is_lazy: bool, has_shuffle_mark: bool, is_stratified: bool = False
) -> FoldStrategy | None:
    """Return the strategy that assigns the folds, or None if `cv` yields row indices.

    `is_stratified` applies if `cv` is None or an integer.
    """
    check_cv(cv)
    # A subclass may override `split`. In memory, scikit-learn's splitters keep their shuffle.
    name, library = type(cv).__name__, type(cv).__module__.partition(".")[0]
    is_shuffled = getattr(cv, "shuffle", name.endswith("ShuffleSplit"))
    strategy: FoldStrategy
    if cv is None or isinstance(cv, Integral):
        strategy = (StratifiedKFoldStrategy if is_stratified else KFoldStrategy)(None, int(cv or 5))
    elif name in _STRATEGIES and (
        library == "dmlstats" or (library == "sklearn" and (is_lazy or not is_shuffled))
    ):
        strategy = create_strategy(name, cv)
    elif is_lazy:
        raise ValueError(
            f"On Dask input, cv must be a number of folds or one of {', '.join(_STRATEGIES)}. "
            f"A {name} would list every row index in one process."
        )
    else:
        return None
    return strategy.adapt_to_shuffled_rows() if has_shuffle_mark else strategy


def select_labels(strategy: FoldStrategy, y: Any, groups: Any) -> Any:
    """Return `y` or `groups`, whichever the folds depend on, or None."""
    if groups is not None and strategy.role != "groups":
        warn(f"The groups parameter is ignored by {strategy.splitter_name}.")
    labels = {"y": y, "groups": groups}.get(strategy.role)
    if strategy.role and labels is None:
        raise ValueError(f"{strategy.splitter_name} needs {strategy.role}, which is None.")
    return labels


def select_keys(strategy: FoldStrategy | None, y: Any, groups: Any) -> dict[str, Any]:
    """Return the `keys` argument of a dataset for `assign_folds`."""
    keys = {} if groups is None else {"groups": groups}
    if strategy is not None and (labels := select_labels(strategy, y, groups)) is not None:
        keys[strategy.role] = labels
    return keys


@contextmanager
def assign_folds(
    data: Dataset, strategy: FoldStrategy | None, key_count: int = 0
) -> Iterator[Dataset]:
    """Yield `data` with its first `key_count` keys, and then a `FoldIdColumn` per assignment."""
    tables, keys = data.tables, data.reader.keys[:key_count]
    if not is_dask(tables[0]):
        tables = tables.compute(data.reader.selections)
    with tables.fix_row_order() as tables:
        if strategy is not None:
            key = next((key for key in data.reader.keys if key.origin.role == strategy.role), None)
            counts = count_split_rows(tables, key, strategy.count_rows)
            source = key or Selection(0, (), 1, Origin("X", None))
            keys += tuple(
                FoldIdColumn(
                    source.table, source.labels, 1, source.origin,
                    key=key, assignment=assignment, splits=tuple(strategy.list_splits()),
                )
                for assignment in strategy.create_assignments(counts)
            )  # fmt: skip
        yield replace(data, reader=replace(data.reader, keys=keys), tables=tables)


def get_assigned_folds(data: Dataset) -> Folds | None:
    """Return the folds of a dataset from `assign_folds`, or None if it has no `FoldIdColumn`."""
    columns = [key for key in data.reader.keys if isinstance(key, FoldIdColumn)]
    return Folds.from_columns(columns) if columns else None


class CrossValidatedEstimator(Estimator):
    cv: Any

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None, *, groups: Any = None) -> Self:
        """Select the penalty, and fit all rows with it. On failure, the estimator is unchanged.

        Parameters
        ----------
        X, y, sample_weight
            As for `LinearRegression.fit`.
        groups : array, Series, Dask collection or column name, optional
            Each row's group, for `GroupKFold`. A column that it names is not a feature.
        """
        self._check_parameters()
        X = as_table(X, "X")
        strategy = get_fold_strategy(self.cv, is_dask(X), has_shuffle_mark(X))
        self._require_parameter(
            "cv",
            groups is None or (strategy is not None and strategy.role == "groups"),
            "dmlstats' GroupKFold where groups are given",
        )
        keys = select_keys(strategy, y, groups)
        data = create_training_dataset([self], X, y, sample_weight, keys=keys)
        needs_assignment = strategy is not None and type(strategy) is not KFoldStrategy
        with assign_folds(data, strategy) if needs_assignment else nullcontext(data) as data:
            result = data.run(self._build_fit_algorithm(data))
        self._commit_fit(data, result)
        return self

    def _create_folds(self, data: Dataset) -> Folds:
        """Return the folds. In a pipeline or a search, `data` has no tables."""
        if folds := get_assigned_folds(data):
            return folds
        cv, tables, n_rows = self.cv, data.tables, data.rows.n_rows
        is_lazy = is_dask(tables[0]) if tables else n_rows is None
        strategy = get_fold_strategy(cv, is_lazy, data.has_shuffle_mark)
        if type(strategy) is KFoldStrategy:
            return Folds.from_strategy(strategy)
        if strategy is not None and (is_lazy or (strategy.role and not tables)):
            raise ValueError(
                f"cv={type(cv).__name__} is not supported when {type(self).__name__} is nested in "
                "another fit, such as a Pipeline or GridSearchCV. Use cv=KFold(...), or tune alpha "
                "with GridSearchCV."
            )
        assert n_rows is not None
        if hasattr(cv, "split"):
            cv = cv.split(*_get_X_y(data)) if tables else cv.split(np.empty((n_rows, 0)))
        return Folds.from_indices(cv, n_rows)


def _get_X_y(data: Dataset) -> tuple[Any, Any]:
    X, targets = data.tables[0], data.reader.y
    assert targets is not None
    return X, X[list(targets.labels or ())] if targets.table == 0 else data.tables[targets.table]
