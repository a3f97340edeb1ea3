"""What random forests and isolation forests share: seeds, warm starts and single trees."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from numbers import Integral, Real
from typing import Any

import numpy as np
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted

from dmlstats._engine.dataset import Dataset
from dmlstats._estimator.serialization import declare_fields
from dmlstats._solvers.forests.forest import Forest
from dmlstats._validation import check_flags, check_positive_integers, check_seed
from dmlstats._warnings import warn
from dmlstats.ensemble._base import TreeModel

NO_NEW_TREES = "Warm-start fitting without increasing n_estimators does not fit new trees."


@dataclass(frozen=True)
class LazySequence[T](Sequence[T]):
    """Creates an item at each access. A notebook's display reads every attribute of a model."""

    create_item: Callable[[int], T] = field(repr=False)
    length: int

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: Any) -> Any:
        indices = range(self.length)[index]
        if isinstance(indices, range):
            return [*map(self.create_item, indices)]
        return self.create_item(indices)


class ForestModel(TreeModel):
    """A sequence of independent trees, each with its own seed."""

    _stored_fields = declare_fields(
        seeds="_seeds", node_row_counts="_node_row_counts", node_impurities="_node_impurities"
    )
    _transient_attributes = ("_exported_trees",)
    _accepts_sparse = True
    n_estimators: int
    random_state: Any
    warm_start: bool
    _seeds: np.ndarray

    @property
    @abstractmethod
    def estimator_(self) -> Any:
        """An unfitted scikit-learn tree with the parameters of this forest's trees."""

    @abstractmethod
    def _export_tree(self, estimator: Any, index: int) -> None:
        """Set the fitted attributes of a scikit-learn tree to those of the tree `index`."""

    @property
    def estimators_(self) -> Sequence[Any]:
        """The trees, each of which is copied to a scikit-learn estimator on its first access."""
        return LazySequence(self._get_estimator, len(self))

    def _get_estimator(self, index: int) -> Any:
        exported = self.__dict__.setdefault("_exported_trees", {})
        if index not in exported:
            estimator = self.estimator_.set_params(random_state=int(self._seeds[index]))
            self._export_tree(estimator, index)
            exported[index] = estimator
        return exported[index]

    def _commit_fit(self, data: Dataset, result: Any) -> None:
        exported = vars(self).get("_exported_trees")
        super()._commit_fit(data, result)
        if exported and self.warm_start:
            self._exported_trees = exported

    def __len__(self) -> int:
        check_is_fitted(self)
        return len(self._seeds)

    def __bool__(self) -> bool:
        return True

    def __getitem__(self, index: Any) -> Any:
        return self.estimators_[index]

    def __iter__(self) -> Iterator[Any]:
        return iter(self.estimators_)

    def _check_parameters(self) -> None:
        check_positive_integers(self, "n_estimators")
        check_flags(self, "bootstrap", "warm_start")
        check_seed(self)

    def _require_count_or_fraction(
        self, name: str, min_count: int, max_fraction: float, alternatives: tuple[Any, ...] = ()
    ) -> None:
        value = getattr(self, name)
        if isinstance(value, Real) and not isinstance(value, bool):
            number = float(value)
            is_count = isinstance(value, Integral)
            is_valid = number >= min_count if is_count else 0 < number <= max_fraction
            is_valid &= number < np.inf
        else:
            is_valid = isinstance(value, str | None) and value in alternatives
        options = [*map(repr, alternatives), f"an integer of at least {min_count}"]
        requirement = f"{', '.join(options)} or a float in (0, {max_fraction}]"
        self._require_parameter(name, is_valid, requirement)

    def _get_forest(self) -> Forest:
        return Forest(self._trees, self._node_row_counts, self._node_impurities)

    def _set_forest(self, forest: Forest, seeds: np.ndarray) -> None:
        self._trees, self._seeds = forest.trees, seeds
        self._node_row_counts, self._node_impurities = forest.row_counts, forest.impurities

    def _plan_trees(self, data: Dataset) -> tuple[Forest | None, np.ndarray]:
        """Return the trees that a warm start keeps, and the seeds of all trees."""
        seeds = check_random_state(self.random_state).randint(2**31 - 1, size=self.n_estimators)
        if not (self.warm_start and hasattr(self, "_trees")):
            return None, seeds.astype(np.int64)
        if self.n_estimators < len(self):
            raise ValueError(
                f"n_estimators={self.n_estimators} must be larger or equal to the {len(self)} "
                "fitted trees when warm_start=True."
            )
        features = data.reader.X
        names = features.origin.names and list(features.origin.names)
        has_other_names = bool(names and self._column_names and names != self._column_names)
        if features.n_columns != self.n_features_in_ or has_other_names:
            raise ValueError(
                f"With warm_start=True, X must have the {self.n_features_in_} features of the "
                f"earlier fit, in their order, but it has {names or features.n_columns!r:.200}."
            )
        if self.n_estimators == len(self):
            warn(NO_NEW_TREES)
        return self._get_forest(), np.append(self._seeds, seeds[len(self) :])
