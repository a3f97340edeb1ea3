from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from sklearn import pipeline
from sklearn.exceptions import NotFittedError
from sklearn.utils import Bunch
from sklearn.utils.validation import check_is_fitted

from dmlstats._engine.dataset import Dataset
from dmlstats._engine.inputs.column_roles import FeatureSchema
from dmlstats._estimator.base import AlgorithmFactory
from dmlstats._estimator.branches import Branch, BranchComposite, fit_branches
from dmlstats._estimator.composite import (
    FirstMemberAttribute,
    find_vectorizer,
    generate_names,
    set_table_attributes,
)
from dmlstats._estimator.eager_steps import select_fitted_columns
from dmlstats._estimator.fusion import is_passthrough
from dmlstats._estimator.nested import FitResult
from dmlstats._estimator.serialization import declare_fields
from dmlstats._validation import check_flags


class FeatureUnion(BranchComposite):
    """Apply several transformers to the same input, and concatenate the results.

    The transformers share their passes. The result is sparse if any of theirs is.

    Parameters
    ----------
    transformer_list : list of (name, transformer)
        They are fitted in place. A transformer is "drop" or anything that may be a step of a
        `Pipeline`.
    n_jobs : int, optional
        The number of threads.
    transformer_weights : dict, optional
        Factors for the results, by name.
    verbose : bool, default=False
        Whether to show the fit's progress.
    verbose_feature_names_out : bool, default=True
        Whether a result's name starts with its transformer's.

    Attributes
    ----------
    named_transformers : Bunch
        The transformers by name. `union[name]` works too.
    n_features_in_ : int
    feature_names_in_ : ndarray of shape (n_features,)
        Only after a fit on columns whose names are all strings.

    Examples
    --------
    >>> from dmlstats.pipeline import FeatureUnion
    >>> from dmlstats.preprocessing import MaxAbsScaler
    >>> FeatureUnion([("raw", "passthrough"), ("scaled", MaxAbsScaler())]).fit_transform([[1], [4]])
    array([[1.  , 0.25],
           [4.  , 1.  ]])
    """

    _stored_fields = declare_fields(output_names="_output_names")
    _members_parameter = "transformer_list"
    _counterpart = pipeline.FeatureUnion
    _broadcasts_arguments = True
    _progress_prefix = "step "
    n_features_in_: Any = FirstMemberAttribute()
    feature_names_in_: Any = FirstMemberAttribute()

    def __init__(
        self,
        transformer_list: Sequence[tuple[str, Any]],
        *,
        n_jobs: int | None = None,
        transformer_weights: dict[str, float] | None = None,
        verbose: bool = False,
        verbose_feature_names_out: bool = True,
    ) -> None:
        self.transformer_list = transformer_list
        self.n_jobs = n_jobs
        self.transformer_weights = transformer_weights
        self.verbose = verbose
        self.verbose_feature_names_out = verbose_feature_names_out

    @property
    def named_transformers(self) -> Bunch:
        return Bunch(**dict(self.transformer_list))

    def __getitem__(self, name: str) -> Any:
        if not isinstance(name, str):
            raise KeyError(f"Only string keys are supported, got {name!r}.")
        return self.named_transformers[name]

    def get_feature_names_out(self, input_features: Any = None) -> np.ndarray:
        """Return the names of the output columns of `transform`."""

        def get_input_names(branch: Branch) -> Any:
            is_needed = is_passthrough(branch.transformer)
            return self._validate_input_names(input_features) if is_needed else input_features

        return self._combine_names(get_input_names)

    def _check_transformers(self) -> None:
        self._check_names(2, "(name, transformer)")
        check_flags(self, "verbose_feature_names_out")
        super()._check_transformers()
        self._check_distinct_steps()

    def _list_mutated_estimators(self) -> list[Any]:
        return [self, *self._list_steps_fitted_in_place()]

    def _list_fitted_branches(self) -> list[Branch]:
        branches = (Branch(*entry) for entry in self.transformer_list)
        return [branch for branch in branches if branch.is_used]

    def _get_vectorizer(self) -> Any:
        return find_vectorizer(self._list_steps())

    def _is_sparse_output(self, has_sparse_branch: bool) -> bool:
        return has_sparse_branch

    def _build_fit_algorithm(self, data: Dataset) -> AlgorithmFactory[Any]:
        branches = [branch.clone_transformer() for branch in self._list_fitted_branches()]
        return partial(fit_branches, branches, data.get_schema())

    def _set_fitted_attributes(
        self, data: Dataset, result: tuple[list[Branch], dict[str, FitResult]]
    ) -> None:
        for branch in self._list_fitted_branches():
            result[1][branch.name].apply_to(branch.member)
        self._set_attributes_from_steps(data)

    def _get_feature_schema(self) -> FeatureSchema:
        check_is_fitted(self)
        return self._find_feature_schema()

    def _prepare_table_fit(self, X: Any) -> None:
        set_table_attributes(self, X)

    def _split_input(self, X: Any) -> list[tuple[Branch, Any]]:
        X = select_fitted_columns(X, self)
        return [(branch, X) for branch in self._list_fitted_branches()]

    def __sklearn_is_fitted__(self) -> bool:
        if hasattr(self, "_output_names"):
            return True
        try:
            for step in self._list_steps():
                check_is_fitted(step)
        except (NotFittedError, TypeError):
            return False
        return True


def make_union(
    *transformers: Any,
    n_jobs: int | None = None,
    verbose: bool = False,
    verbose_feature_names_out: bool = True,
) -> FeatureUnion:
    """Return a `FeatureUnion` whose transformers are named after their classes, in lower case.

    Examples
    --------
    >>> from dmlstats.pipeline import make_union
    >>> from dmlstats.preprocessing import MaxAbsScaler, MinMaxScaler
    >>> make_union(MaxAbsScaler(), MinMaxScaler()).fit([[1], [4]]).get_feature_names_out()
    array(['maxabsscaler__x0', 'minmaxscaler__x0'], dtype=object)
    """
    return FeatureUnion(
        list(zip(generate_names(transformers), transformers, strict=True)),
        n_jobs=n_jobs,
        verbose=verbose,
        verbose_feature_names_out=verbose_feature_names_out,
    )
