from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Self

import numpy as np
from sklearn import compose
from sklearn.base import clone
from sklearn.preprocessing import FunctionTransformer
from sklearn.utils import Bunch, _safe_indexing

from dmlstats._engine.core.algorithm import Algorithm, LazyRows
from dmlstats._engine.dataset import Dataset
from dmlstats._engine.inputs.arrow_conversion import convert_from_pandas
from dmlstats._engine.inputs.column_roles import FeatureSchema
from dmlstats._engine.inputs.table_types import get_column_labels
from dmlstats._estimator.base import AlgorithmFactory, Estimator, as_2d_table
from dmlstats._estimator.branches import Branch, BranchComposite, fit_branches
from dmlstats._estimator.composite import (
    Composite,
    find_vectorizer,
    generate_names,
    set_members_output,
    set_table_attributes,
)
from dmlstats._estimator.eager_steps import NamedArray
from dmlstats._estimator.external_steps import adapt_step
from dmlstats._estimator.fusion import is_drop, is_external, is_passthrough
from dmlstats._estimator.gathered_table import gather_table
from dmlstats._estimator.nested import FitResult
from dmlstats._estimator.serialization import declare_fields
from dmlstats._estimator.step_adapters import InputAdapter
from dmlstats._validation import check_nonnegative
from dmlstats.compose._column_selection import (
    is_by_name,
    select_from_schema,
    select_from_table,
)


class ColumnTransformer(BranchComposite):
    """Apply a transformer to each group of columns, and concatenate the results.

    The transformers share their passes, and columns that none of them uses are not read.

    Parameters
    ----------
    transformers : list of (name, transformer, columns)
        A transformer is "drop" or anything that may be a step of a `Pipeline`. Columns are names,
        positions, a slice, a mask, or a function that returns one of those for X, such as
        `make_column_selector`. A function that reads values gets X in memory, at the cost of one
        more pass. A column that y or the weights name does not count. One name or position, not in
        a list, gives an estimator from another library a single column, not a table.
    remainder : "drop", "passthrough" or transformer, default="drop"
        What to do with the other columns.
    sparse_threshold : float, default=0.3
        If any transformer's output is sparse, the result is sparse below this density.
    n_jobs : int, optional
        The number of threads.
    transformer_weights : dict, optional
        Factors for the results, by name.
    verbose : bool, default=False
        Whether to show the fit's progress.
    verbose_feature_names_out : bool, str or callable, default=True
        Whether a result's name starts with its transformer's; or a format with the fields
        `transformer_name` and `feature_name`; or a function of those two.

    Attributes
    ----------
    transformers_ : list of (name, transformer, columns)
        With fitted clones, and with the remainder if there is one.
    named_transformers_ : Bunch
    sparse_output_ : bool
    output_indices_ : dict
        The slice of each transformer's columns in the result.
    n_features_in_ : int
    feature_names_in_ : ndarray of shape (n_features,)
        Only after a fit on columns whose names are all strings.

    Examples
    --------
    >>> import pandas as pd
    >>> from dmlstats.compose import ColumnTransformer
    >>> from dmlstats.preprocessing import OneHotEncoder, StandardScaler
    >>> df = pd.DataFrame({"tree": ["ash", "elm"], "height": [20, 30], "id": [1, 2]})
    >>> steps = [("size", StandardScaler(), ["height"]), ("kind", OneHotEncoder(), ["tree"])]
    >>> ColumnTransformer(steps).set_output(transform="pandas").fit_transform(df)
       size__height  kind__tree_ash  kind__tree_elm
    0          -1.0             1.0             0.0
    1           1.0             0.0             1.0
    """

    _stored_fields = declare_fields(
        "output_indices_",
        "sparse_output_",
        transformers_="_fitted_entries",
        column_indices="_column_indices",
        output_names="_output_names",
    )
    _members_parameter = "transformers"
    # A pipeline then passes an array as a `NamedArray`.
    _selects_by_name = True
    _counterpart = compose.ColumnTransformer

    def __init__(
        self,
        transformers: Sequence[tuple[str, Any, Any]],
        *,
        remainder: Any = "drop",
        sparse_threshold: float = 0.3,
        n_jobs: int | None = None,
        transformer_weights: dict[str, float] | None = None,
        verbose: bool = False,
        verbose_feature_names_out: bool | str | Callable[[str, str], str] = True,
    ) -> None:
        self.transformers = transformers
        self.remainder = remainder
        self.sparse_threshold = sparse_threshold
        self.n_jobs = n_jobs
        self.transformer_weights = transformer_weights
        self.verbose = verbose
        self.verbose_feature_names_out = verbose_feature_names_out

    @property
    def transformers_(self) -> list[tuple[str, Any, Any]]:
        entries = self._fitted_entries
        if not any(is_passthrough(transformer) for _, transformer, _ in entries):
            return entries
        return [
            (name, self._create_identity(name) if is_passthrough(item) else item, columns)
            for name, item, columns in entries
        ]

    @property
    def named_transformers_(self) -> Bunch:
        return Bunch(**{name: transformer for name, transformer, _ in self.transformers_})

    def __getitem__(self, name: str) -> Any:
        if not hasattr(self, "transformers_"):
            raise TypeError("ColumnTransformer is subscriptable after it is fitted.")
        if name not in self.named_transformers_:
            raise KeyError(f"{name!r} is not a valid transformer name.")
        return self.named_transformers_[name]

    def set_output(self, *, transform: str | None = None) -> Self:
        """Set the output container, also of the transformers: "pandas", "polars" or "default"."""
        set_members_output([entry[1] for entry in getattr(self, "_fitted_entries", [])], transform)
        return super().set_output(transform=transform)

    def get_feature_names_out(self, input_features: Any = None) -> np.ndarray:
        """Return the names of the output columns of `transform`."""
        input_names = self._validate_input_names(input_features)
        return self._combine_names(lambda branch: input_names[branch.indices])

    def _create_identity(self, name: str) -> FunctionTransformer:
        """Return the fitted transformer by which scikit-learn represents "passthrough"."""
        identity = FunctionTransformer(accept_sparse=True, feature_names_out="one-to-one")
        identity.n_features_in_ = len(indices := self._column_indices[name] or [])
        if hasattr(self, "feature_names_in_"):
            identity.feature_names_in_ = self.feature_names_in_[indices]
        return identity

    def _list_steps(self) -> list[Any]:
        is_estimator = not (is_drop(self.remainder) or is_passthrough(self.remainder))
        return super()._list_steps() + [self.remainder] * is_estimator

    def _get_members(self) -> list[Estimator]:
        remainder = [] if is_drop(self.remainder) else [adapt_step("remainder", self.remainder)]
        return super()._get_members() + remainder

    def _check_transformers(self) -> None:
        self._check_names(3, "(name, transformer, columns)")
        check_nonnegative(self, "sparse_threshold", max_value=1)
        name_format = self.verbose_feature_names_out
        self._require_parameter(
            "verbose_feature_names_out",
            isinstance(name_format, bool | np.bool_ | str) or callable(name_format),
            "a bool, a format or a function",
        )
        super()._check_transformers()

    def _resolve_branches(self, data: Dataset, table: Any = None) -> list[Branch] | None:
        """Return the branches, or None if a selector reads values and there is no `table`."""
        branches = []
        for name, transformer, columns in self.transformers:
            if (selection := select_from_schema(columns, data)) is None:
                if table is None:
                    return None
                selection = select_from_table(columns, table, data)
            branches.append(Branch(name, transformer, *selection))
        if remainder_indices := sorted(_find_other_indices(branches, data.reader.X.n_columns)):
            names = data.reader.X.origin.names
            columns = remainder_indices
            if names and branches and all(is_by_name(branch.columns) for branch in branches):
                columns = [names[index] for index in remainder_indices]
            elif branches and all(np.asarray(b.columns).dtype == bool for b in branches):
                columns = np.isin(range(data.reader.X.n_columns), remainder_indices).tolist()
            branches.append(Branch("remainder", self.remainder, columns, remainder_indices))
        return branches

    def _list_fitted_branches(self) -> list[Branch]:
        branches = (
            Branch(*entry, self._column_indices[entry[0]]) for entry in self._fitted_entries
        )
        return [branch for branch in branches if branch.is_used]

    def _get_unused_columns(self, data: Dataset) -> frozenset[int]:
        if (branches := self._resolve_branches(data)) is None:
            return frozenset()
        return _find_other_indices(
            [branch for branch in branches if branch.is_used], data.reader.X.n_columns
        )

    def _get_feature_schema(self) -> FeatureSchema:
        schema = super()._get_feature_schema()
        return replace(
            schema,
            unused_indices=_find_other_indices(self._list_fitted_branches(), schema.feature_count),
        )

    def _build_fit_algorithm(self, data: Dataset) -> AlgorithmFactory[Any]:
        if (branches := self._resolve_branches(data)) is None:
            return partial(clone(self)._select_and_fit, data.get_schema())
        return partial(
            fit_branches, [branch.clone_transformer() for branch in branches], data.get_schema()
        )

    def _select_and_fit(self, data: Dataset, rows: LazyRows) -> Algorithm[Any]:
        branches = self._resolve_branches(data, (yield from gather_table(data, rows)))
        assert branches is not None
        return (yield from fit_branches(branches, data, rows))

    def _set_fitted_attributes(
        self, data: Dataset, result: tuple[list[Branch], dict[str, FitResult]]
    ) -> None:
        branches, fits = result
        self._set_branches(branches)
        for branch in self._list_fitted_branches():
            fits[branch.name].apply_to(branch.member)
        self._set_attributes_from_steps(data)

    def _set_branches(self, branches: list[Branch]) -> None:
        self._fitted_entries = [branch.clone_transformer()[:3] for branch in branches]
        self._column_indices = {branch.name: branch.indices for branch in branches}

    def _set_output_attributes(self, density: float, has_sparse_branch: bool) -> None:
        self.output_indices_ = dict.fromkeys([*self._get_named_members(), "remainder"], slice(0, 0))
        stop = 0
        for name, names in self._output_names.items():
            self.output_indices_[name] = slice(stop, stop := stop + len(names))
        self.sparse_output_ = bool(has_sparse_branch and density < self.sparse_threshold)

    def _is_sparse_output(self, has_sparse_branch: bool) -> bool:
        return self.sparse_output_

    def _prepare_table_fit(self, X: Any) -> None:
        data = Dataset.from_arguments(as_2d_table(X), raw=True)
        set_table_attributes(self, table := data.tables[0])
        if isinstance(X, NamedArray):
            data = InputAdapter(X.names, False)._build_step(data).map_dataset(data)
            self._set_input_attributes(data)
        branches = self._resolve_branches(data, table)
        assert branches is not None
        self._set_branches(branches)

    def _split_input(self, X: Any) -> list[tuple[Branch, Any]]:
        data = Dataset.from_arguments(as_2d_table(X), expected=self._get_feature_schema(), raw=True)
        table, features = data.tables[0], data.reader.X

        def take_columns(branch: Branch) -> Any:
            indices: Any = branch.indices
            is_vector = np.isscalar(branch.columns) and not _needs_two_dimensions(
                branch.transformer
            )
            if (labels := get_column_labels(table)) is None:
                return _safe_indexing(table, indices[0] if is_vector else indices, axis=1)
            indices = [labels.get_loc(features.labels[index]) for index in indices]  # type: ignore[index]
            columns = table.iloc[:, indices[0] if is_vector else indices]
            return convert_from_pandas(columns, data.library)

        return [(branch, take_columns(branch)) for branch in self._list_fitted_branches()]


def make_column_transformer(
    *transformers: tuple[Any, Any],
    remainder: Any = "drop",
    sparse_threshold: float = 0.3,
    n_jobs: int | None = None,
    verbose: bool = False,
    verbose_feature_names_out: bool | str | Callable[[str, str], str] = True,
) -> ColumnTransformer:
    """Return a `ColumnTransformer` of (transformer, columns) pairs, named after their classes.

    Examples
    --------
    >>> from dmlstats.compose import make_column_transformer
    >>> from dmlstats.preprocessing import MaxAbsScaler
    >>> columns = make_column_transformer((MaxAbsScaler(), [1]), remainder="passthrough")
    >>> columns.fit_transform([[7, 1], [8, 2]])
    array([[0.5, 7. ],
           [1. , 8. ]])
    """
    names = generate_names([transformer for transformer, _ in transformers])
    return ColumnTransformer(
        [(name, *pair) for name, pair in zip(names, transformers, strict=True)],
        remainder=remainder,
        sparse_threshold=sparse_threshold,
        n_jobs=n_jobs,
        verbose=verbose,
        verbose_feature_names_out=verbose_feature_names_out,
    )


def _needs_two_dimensions(step: Any) -> bool:
    """Return whether a step, or the first of a pipeline, is one of ours that takes no vector."""
    while isinstance(step, Composite) and (steps := step._list_steps()):
        step = steps[0]
    return not is_external(step) and find_vectorizer([step]) is None


def _find_other_indices(branches: Iterable[Branch], column_count: int) -> frozenset[int]:
    return frozenset(range(column_count)).difference(*(branch.indices or () for branch in branches))
