"""The data that a cross-validation gets, and its folds."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from numbers import Integral, Real
from typing import Any, Self, cast

from sklearn import get_config
from sklearn.base import is_classifier
from sklearn.utils import get_tags

from dmlstats._engine.dataset import Dataset
from dmlstats._engine.graph.row_order import has_shuffle_mark
from dmlstats._engine.inputs.arrow_conversion import convert_from_pandas
from dmlstats._engine.inputs.column_roles import FeatureSchema, parse_column_names, resolve_column
from dmlstats._engine.inputs.table_types import (
    as_table,
    convert_foreign_table,
    get_library,
    is_dask,
)
from dmlstats._estimator.base import create_training_dataset
from dmlstats._estimator.cross_validation import (
    assign_folds,
    get_assigned_folds,
    get_fold_strategy,
    select_keys,
)
from dmlstats._estimator.eager_steps import split_named_columns
from dmlstats._estimator.fusion import is_fusable, unfreeze_step
from dmlstats._solvers.cross_validation.folds import Folds
from dmlstats._solvers.cross_validation.split_strategies import FoldStrategy
from dmlstats._validation import make_argument_error
from dmlstats.devices import device_of
from dmlstats.metrics._arguments import count_columns
from dmlstats.model_selection._split import as_splittable

# A strategy whose seed is drawn, or row indices. Either gives the same folds each time.
type ResolvedCv = FoldStrategy | Folds


@dataclass(frozen=True)
class FitArguments:
    """The caller's data. `columns` has `sample_weight` and `offset`, unless they are None.

    `params` are further arguments of the estimator's `fit`.
    """

    X: Any
    y: Any
    groups: Any
    columns: dict[str, Any]
    params: dict[str, Any]
    weighs_scores: bool = True

    @classmethod
    def from_keywords(
        cls, X: Any, y: Any, groups: Any, params: Mapping[str, Any], **columns: Any
    ) -> Self:
        if isinstance(weight := columns.get("sample_weight"), Real):
            columns["sample_weight"] = float(weight)  # An integer could be a column's name.
        columns = {name: _convert_if_lazy(v, name) for name, v in columns.items() if v is not None}
        y, groups = _convert_if_lazy(y, "y"), _convert_if_lazy(groups, "groups")
        table = convert_foreign_table(X, "X")
        names = (parse_column_names(table, value) for value in (y, groups, *columns.values()))
        return cls(table if is_dask(table) or any(names) else X, y, groups, columns, dict(params))

    @classmethod
    def from_params(cls, X: Any, y: Any, groups: Any, params: Any, **columns: Any) -> Self:
        """As `from_keywords`, for a function whose `params` may hold the weights or the offset.

        As in scikit-learn, those weights count in the scores only through metadata routing.
        """
        if not isinstance(params, Mapping | None):
            raise make_argument_error(params, "params", "None or a dict")
        params, is_routed = dict(params or {}), get_config()["enable_metadata_routing"]
        weighs_scores = is_routed or "sample_weight" not in params
        columns["groups"] = groups
        for name in {"sample_weight", "offset", *["groups"] * is_routed}.intersection(params):
            if columns.get(name) is not None:
                raise ValueError(f"{name} was passed both as a keyword and in params.")
            columns[name] = params.pop(name)
        arguments = cls.from_keywords(X, y, columns.pop("groups"), params, **columns)
        return replace(arguments, weighs_scores=weighs_scores)

    def check_groups(self, cv: Any) -> None:
        if self.groups is not None and (cv is None or isinstance(cv, Integral)):
            raise ValueError(
                f"cv={cv!r} would ignore groups, and put a group's rows in both the training and "
                f"the test set. Pass cv=GroupKFold({cv or 5}), or omit groups."
            )

    def needs_scikit_learn(self, estimators: Sequence[Any], is_requested: bool = False) -> bool:
        """Return whether scikit-learn cross-validates: in host memory, what shares no passes."""
        if is_dask(self.X) or "offset" in self.columns or device_of(self.X).type != "cpu":
            return False
        return (
            is_requested
            or bool(self.params)
            or not all(is_fusable(unfreeze_step(each), self.X) for each in estimators)
            or any(get_tags(estimator).input_tags.pairwise for estimator in estimators)
            or any(self.count_label_columns(estimator) > 1 for estimator in estimators[:1])
        )

    def count_label_columns(self, estimator: Any) -> int:
        """Return the number of columns of y for a classifier, and 0 for any other estimator."""
        if self.y is None or not is_classifier(estimator):
            return 0
        return count_columns(as_table(resolve_column(self.X, self.y, "y"), "y"))

    def resolve_tables(self) -> dict[str, Any]:
        """Return the tables that are not None, by parameter, with named columns removed from X."""
        columns = {"y": self.y, "groups": self.groups, **self.columns}
        X, tables = split_named_columns(self.X, columns)
        return {"X": X if is_dask(X) else convert_from_pandas(X, get_library(X)), **tables}

    def resolve_cv(self, cv: Any, estimator: Any) -> ResolvedCv:
        if self.y is None and get_tags(estimator).target_tags.required:
            raise ValueError(
                f"{type(estimator).__name__} requires y to be passed, but the target y is None."
            )
        is_stratified = self.count_label_columns(estimator) == 1
        options = is_dask(self.X), has_shuffle_mark(self.X), is_stratified
        return get_fold_strategy(cv, *options) or self._create_indexed_folds(cv)

    def _create_indexed_folds(self, cv: Any) -> Folds:
        X, expected_count = as_splittable(self.X), None
        if hasattr(cv, "split"):
            y, groups = resolve_column(X, self.y, "y"), resolve_column(X, self.groups, "groups")
            expected_count = cv.get_n_splits(X, y, groups) if hasattr(cv, "get_n_splits") else None
            cv = cv.split(X, y, groups)
        folds = Folds.from_indices(cv, X.shape[0])
        if expected_count not in (None, folds.n_splits):
            raise ValueError(
                f"cv.split yields {folds.n_splits} splits, but cv.get_n_splits returns "
                f"{expected_count}."
            )
        if not all(row_set.n_rows for row_set in (*folds.train_sets, *folds.test_sets)):
            raise ValueError("cv has a fold with no training rows, or no test rows.")
        return folds

    def open_fitted_folds(
        self, models: Sequence[Any], cv: ResolvedCv
    ) -> AbstractContextManager[tuple[Dataset, Dataset, Folds]]:
        """Do `open_folds` for the predictions of the folds' fitted models."""
        return self.open_folds(models[:1], cv, models[0]._get_feature_schema())

    @contextmanager
    def open_folds(
        self, estimators: Sequence[Any], cv: ResolvedCv, expected: FeatureSchema | None = None
    ) -> Iterator[tuple[Dataset, Dataset, Folds]]:
        """Yield the dataset with its fold keys, the schema of a fold's rows, and the folds."""
        strategy = cv if isinstance(cv, FoldStrategy) else None
        data = create_training_dataset(
            estimators, self.X, self.y, self.columns.get("sample_weight"), expected,
            select_keys(strategy, self.y, self.groups), self.columns.get("offset"),
        )  # fmt: skip
        has_labels = any("labels" in estimator._target_types for estimator in estimators)
        reader = replace(data.reader, keys=data.reader.keys[:has_labels])
        # The rows of a shuffled split keep their order, so any folds within them must be drawn.
        has_mark = data.has_shuffle_mark or getattr(cv, "order_seed", None) is not None
        schema = replace(data, reader=reader, has_shuffle_mark=has_mark).get_schema()
        with assign_folds(data, strategy, has_labels) as data:
            yield data, schema, get_assigned_folds(data) or cast(Folds, cv)


def _convert_if_lazy(data: Any, role: str) -> Any:
    """Return a query as a Dask collection. Estimators of other libraries get the rest as it is."""
    return table if is_dask(table := convert_foreign_table(data, role)) else data
