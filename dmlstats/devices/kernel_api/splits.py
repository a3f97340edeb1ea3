"""The kernel interface for train-test splits and folds."""

from abc import ABC, abstractmethod

import numpy as np

from dmlstats.devices.columns import Array


class SplitKernels(ABC):
    """A base of `Device`. Every device assigns a row to the same split."""

    @abstractmethod
    def count_codes(self, codes: Array, code_count: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the codes that occur, in the order of first appearance, and their counts.

        `codes` are in `range(code_count)`. The results are on the host.
        """

    @abstractmethod
    def assign_splits(
        self,
        strata: Array | None,
        row_count: int,
        ranks: np.ndarray,
        edges: np.ndarray,
        keys: np.ndarray,
    ) -> Array:
        """Return each row's split id, as int32. Without `strata`, all rows are in stratum 0.

        The rows of stratum s have the ranks from `ranks[s]` on, which is advanced in place. Rank r
        goes to split k if `edges[s, k] <= r < edges[s, k + 1]`, after the permutation that
        `keys[s]` selects. If `keys` is empty, ranks are not permuted.
        """

    @abstractmethod
    def select_rows(
        self, split_ids: Array, split_id: int, is_outside: bool, selected_count: int | None = None
    ) -> Array:
        """Return the ascending indices of the rows in `split_id`, or with `is_outside` the others.

        Passing their number as `selected_count` saves a GPU a synchronization.
        """

    @abstractmethod
    def permute_rows(self, rows: Array, key: np.uint64) -> Array:
        """Return int64 row indices in the pseudorandom order that `key` selects."""

    @abstractmethod
    def take_rows(self, array: Array, indices: Array) -> Array:
        """Return a copy of the rows `indices`, which are in `range(len(array))`."""
