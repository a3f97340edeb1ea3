"""The splitters for cross-validation."""

from collections.abc import Iterator
from typing import Any, ClassVar

from sklearn.model_selection import BaseCrossValidator

from dmlstats._estimator.cross_validation import create_strategy, select_labels
from dmlstats._solvers.cross_validation.split_strategies import FoldStrategy
from dmlstats._validation import check_flag, check_integer
from dmlstats.model_selection._split import split_arrays


class Splitter(BaseCrossValidator):
    """The base of splitters. `_strategy_name` is the `splitter_name` of their strategy."""

    _strategy_name: ClassVar[str]
    n_splits: int

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if cls.__module__ == __name__:  # A pickle names the public module.
            cls.__module__ = __package__

    def get_n_splits(self, X: Any = None, y: Any = None, groups: Any = None) -> int:
        """Return the number of splits, whatever the arguments."""
        return self.n_splits

    def split(self, X: Any, y: Any = None, groups: Any = None) -> Iterator[tuple[Any, Any]]:
        """Yield the indices of each split's training rows and test rows.

        For Dask input they are lazy arrays, and `split_data` is faster than indexing with them.
        `y` and `groups` are data or column names.
        """
        strategy = self._create_strategy()
        return _iterate_indices(X, strategy, select_labels(strategy, y, groups))

    def split_data(self, *arrays: Any, y: Any = None, groups: Any = None) -> Iterator[list[Any]]:
        """Yield each split's rows of the collections, as `train_test_split` returns them."""
        strategy = self._create_strategy()
        return split_arrays(arrays, strategy, select_labels(strategy, y, groups))

    def _create_strategy(self) -> FoldStrategy:
        return create_strategy(self._strategy_name, self)


def _iterate_indices(X: Any, strategy: FoldStrategy, labels: Any) -> Iterator[tuple[Any, Any]]:
    yield from map(tuple, split_arrays([X], strategy, labels, as_indices=True))


class _StratifiedSplitter(Splitter):
    def split(self, X: Any, y: Any, groups: Any = None) -> Iterator[tuple[Any, Any]]:  # type: ignore[override]
        """Yield the indices of each split's training rows and test rows, as `KFold.split` does."""
        return super().split(X, y, groups)


class _KFoldSplitter(Splitter):
    """The base of splitters whose test sets partition the rows."""

    def __init__(
        self, n_splits: int = 5, *, shuffle: bool = False, random_state: Any = None
    ) -> None:
        self.n_splits = n_splits
        self.shuffle = shuffle
        self.random_state = random_state
        check_integer(n_splits, "n_splits", min_value=2)
        check_flag(shuffle, "shuffle")
        if not shuffle and random_state is not None:
            raise ValueError(
                f"random_state={random_state!r} has no effect since shuffle is False. Pass "
                "shuffle=True, or omit random_state."
            )


class KFold(_KFoldSplitter):
    """Folds whose sizes differ by one row at most. Without a shuffle, each is contiguous.

    Parameters
    ----------
    n_splits : int, default=5
    shuffle : bool, default=False
        Whether to choose the folds' rows at random. That moves no data.
    random_state : int, RandomState or Generator, optional
        One integer gives the same folds for any partitioning, but not scikit-learn's.

    Examples
    --------
    >>> from dmlstats.model_selection import KFold
    >>> [test.tolist() for train, test in KFold(2).split(range(5))]
    [[0, 1, 2], [3, 4]]
    """

    _strategy_name = "KFold"


class StratifiedKFold(_StratifiedSplitter, _KFoldSplitter):
    """Folds that each have the same number of rows of every class of y, to within one.

    The parameters are those of `KFold`.

    Examples
    --------
    >>> from dmlstats.model_selection import StratifiedKFold
    >>> [test.tolist() for train, test in StratifiedKFold(2).split(range(6), list("aaaabb"))]
    [[0, 1, 4], [2, 3, 5]]
    """

    _strategy_name = "StratifiedKFold"


class GroupKFold(_KFoldSplitter):
    """Folds that keep the rows of each of up to 1,000,000 groups together.

    The parameters are those of `KFold`. The folds have about as many rows each or, with a shuffle,
    about as many groups.

    Examples
    --------
    >>> from dmlstats.model_selection import GroupKFold
    >>> [test.tolist() for train, test in GroupKFold(2).split(range(5), groups=list("abaca"))]
    [[0, 2, 4], [1, 3]]
    """

    _strategy_name = "GroupKFold"
    __metadata_request__split: ClassVar = {"groups": True}


class ShuffleSplit(Splitter):
    """Independent random splits into a training set and a test set, which may overlap.

    Parameters
    ----------
    n_splits : int, default=10
    test_size, train_size : float or int, optional
        As for `train_test_split`, except that the default `test_size` is 0.1.
    random_state : int, RandomState or Generator, optional
        One integer gives the same sets for any partitioning, but not scikit-learn's.

    Examples
    --------
    >>> from dmlstats.model_selection import ShuffleSplit
    >>> [(len(train), len(test)) for train, test in ShuffleSplit(2, test_size=3).split(range(10))]
    [(7, 3), (7, 3)]
    """

    _strategy_name = "ShuffleSplit"

    def __init__(
        self,
        n_splits: int = 10,
        *,
        test_size: float | None = None,
        train_size: float | None = None,
        random_state: Any = None,
    ) -> None:
        self.n_splits = n_splits
        self.test_size = test_size
        self.train_size = train_size
        self.random_state = random_state


class StratifiedShuffleSplit(_StratifiedSplitter, ShuffleSplit):
    """Independent random splits in which both sets have the class proportions of y.

    The parameters are those of `ShuffleSplit`.

    Examples
    --------
    >>> import numpy as np
    >>> from dmlstats.model_selection import StratifiedShuffleSplit
    >>> y = np.array([0] * 6 + [1] * 3)
    >>> splits = StratifiedShuffleSplit(2, test_size=3).split(y, y)
    >>> [np.bincount(y[test]).tolist() for train, test in splits]
    [[2, 1], [2, 1]]
    """

    _strategy_name = "StratifiedShuffleSplit"


class TimeSeriesSplit(Splitter):
    """Consecutive test sets, each with earlier rows as its training set. Sort the rows by time.

    Parameters
    ----------
    n_splits : int, default=5
    max_train_size : int, optional
        Limits each training set to its latest rows.
    test_size : int, optional
        The default is `n_samples // (n_splits + 1)`.
    gap : int, default=0
        The number of rows between each training set and its test set.

    Examples
    --------
    >>> from dmlstats.model_selection import TimeSeriesSplit
    >>> [(train.tolist(), test.tolist()) for train, test in TimeSeriesSplit(2).split(range(4))]
    [([0, 1], [2]), ([0, 1, 2], [3])]
    """

    _strategy_name = "TimeSeriesSplit"

    def __init__(
        self,
        n_splits: int = 5,
        *,
        max_train_size: int | None = None,
        test_size: int | None = None,
        gap: int = 0,
    ) -> None:
        self.n_splits = n_splits
        self.max_train_size = max_train_size
        self.test_size = test_size
        self.gap = gap
        self._create_strategy()
