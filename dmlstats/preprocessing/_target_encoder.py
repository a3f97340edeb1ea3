"""The transformer that replaces categories with means of the target."""

from functools import partial
from itertools import batched
from numbers import Integral
from typing import Any

import numpy as np
from sklearn.base import clone
from sklearn.utils import Tags
from sklearn.utils.metadata_routing import MetadataRouter, MethodMapping

from dmlstats._engine.dataset import Dataset
from dmlstats._engine.graph.row_order import has_shuffle_mark
from dmlstats._engine.inputs.table_types import is_dask, is_lazy
from dmlstats._estimator.base import (
    as_2d_table,
    create_missing_target_error,
    create_training_dataset,
)
from dmlstats._estimator.cross_fitting import cross_fit_and_apply, cross_fit_dataset
from dmlstats._estimator.cross_validation import (
    assign_folds,
    check_cv,
    draw_seed,
    get_fold_strategy,
    select_keys,
)
from dmlstats._estimator.eager_steps import split_named_columns
from dmlstats._estimator.serialization import declare_fields
from dmlstats._estimator.transformer import Step, is_frame_output
from dmlstats._solvers.cross_validation.folds import Folds
from dmlstats._solvers.cross_validation.split_strategies import (
    FoldStrategy,
    GroupKFoldStrategy,
    KFoldStrategy,
    StratifiedKFoldStrategy,
)
from dmlstats._solvers.preprocessing.category_encoding import ColumnCategories
from dmlstats._solvers.preprocessing.target_encoding import (
    RowFolds,
    TargetEncoding,
    TargetEncodingProblem,
    create_index_mapping,
    encode_targets,
)
from dmlstats._validation import (
    check_flags,
    check_options,
    check_seed,
    is_in_range,
    make_parameter_error,
)
from dmlstats.preprocessing._encoders import Encoder

# Fixed, so that results are reproducible and a search's candidates share their passes.
_DEFAULT_SEED = 0x7A6E_7F01
_UNSET = "deprecated"
_TARGET_FORMS = {"auto": "any", "continuous": "numbers", "binary": "labels", "multiclass": "labels"}


class TargetEncoder(Encoder):
    """Replace each category with its mean of the target, shrunk toward the overall mean.

    `fit_transform` is cross-fitted: a row's encoding comes from the other folds, so it does not
    depend on the row's own target. So is the output that trains the later steps of a pipeline.
    `transform` uses the means of all rows, and is meant for new rows. A fit makes two passes.

    Columns may hold whatever `OneHotEncoder` takes, with up to 1,000,000 categories each. Missing
    values are one category, and an unknown category gets `target_mean_`.

    Parameters
    ----------
    categories : "auto" or list of lists, default="auto"
        Each column's categories. The default is those that occur, sorted.
    target_type : {"auto", "continuous", "binary", "multiclass"}, default="auto"
        With "auto", y is continuous if any value has a fraction, so pass "continuous" for counts
        or whole prices. A multiclass target gives a column for each feature and class.
    smooth : "auto" or float, default="auto"
        How many rows the overall mean counts as. "auto" is each category's variance of the target,
        divided by the overall variance.
    cv : int, splitter or (train, test) pairs, default=5
        The folds, whose test sets must partition the rows. An integer gives random, unstratified
        folds that are the same in every run and for any partitioning. On Dask input a splitter
        must be `KFold` or, outside a `ColumnTransformer`, `StratifiedKFold` or `GroupKFold`.
    shuffle : bool, optional
    random_state : int or RandomState, optional
        For an integer `cv`: False for folds in the order of the rows, stratified for classes; and
        another seed. scikit-learn has deprecated both in favor of a splitter.

    Attributes
    ----------
    encodings_ : list of ndarray
        For each output column, the encoding of each category.
    categories_ : list of ndarray
    target_type_ : str
    target_mean_ : float, or ndarray of shape (n_classes,) for a multiclass target
    classes_ : ndarray, or None for a continuous target
    n_features_in_ : int
    feature_names_in_ : ndarray of shape (n_features,)
        Only after a fit on columns whose names are all strings.

    Examples
    --------
    >>> from dmlstats.preprocessing import TargetEncoder
    >>> trees, heights = [["ash"], ["elm"], ["ash"], ["elm"]], [20.5, 31.5, 22.5, 29.5]
    >>> TargetEncoder(smooth=1).fit(trees, heights).transform([["elm"], ["yew"]]).ravel()
    array([29., 26.])
    """

    _stored_fields = declare_fields("encodings_", "target_type_", "target_mean_", "classes_")
    _transient_attributes = ("_fold_encodings",)
    _needs_cross_fitting = True
    # The parameters of the other encoders, which the base class reads.
    dtype = np.float64
    handle_unknown = "ignore"
    min_frequency = None
    max_categories = None

    def __init__(
        self,
        categories: Any = "auto",
        target_type: str = "auto",
        smooth: float | str = "auto",
        cv: Any = 5,
        shuffle: bool | str = _UNSET,
        random_state: Any = _UNSET,
    ) -> None:
        self.categories = categories
        self.target_type = target_type
        self.smooth = smooth
        self.cv = cv
        self.shuffle = shuffle
        self.random_state = random_state

    def fit_transform(
        self, X: Any, y: Any = None, sample_weight: Any = None, *, groups: Any = None
    ) -> Any:
        """Fit to all rows, and return each row's encodings from the folds that do not contain it.

        Parameters
        ----------
        X, y, sample_weight
            As for `fit`. For Dask input the result is lazy, with the same partitions and index.
        groups : array, Series, Dask collection or column name, optional
            Each row's group, for a `cv` such as `GroupKFold`.
        """
        self._check_parameters()
        if y is None:
            raise create_missing_target_error(self)
        if groups is None and self._is_fusable(X):
            return cross_fit_and_apply(self, self.transform, X, y, sample_weight)
        self._require_parameter(
            "cv", groups is None or hasattr(self.cv, "split"), "a splitter where groups are given"
        )
        table = as_2d_table(X)
        strategy: Any = self._create_strategy(is_dask(table), has_shuffle_mark(table))
        # An integer `cv` gets here only with `shuffle=False`.
        is_integer_cv = strategy is not None and not hasattr(self.cv, "split")
        if is_integer_cv and clone(self).fit(X, y, sample_weight).target_type_ != "continuous":
            strategy = StratifiedKFoldStrategy(strategy.seed, strategy.n_splits)
        self._require_parameter(
            "cv",
            isinstance(strategy, KFoldStrategy | GroupKFoldStrategy | None),
            "a splitter whose test sets cover each sample index exactly once",
        )
        keys = select_keys(strategy, y, groups)
        data = create_training_dataset([self], X, y, sample_weight, keys=keys)
        folds = RowFolds(strategy.n_splits) if strategy else self._list_row_folds(X, y, groups)
        with assign_folds(data, strategy, key_count=data.reader.y is None) as data:
            fold_keys = data.reader.keys[-1:] if strategy else ()
            build_problem = partial(self._build_problem, folds)
            return self.transform(cross_fit_dataset(self, build_problem, data, fold_keys))

    def get_feature_names_out(self, input_features: Any = None) -> np.ndarray:
        """Return the input names or, for a multiclass target, names such as "tree_healthy"."""
        names = self._validate_input_names(input_features)
        if self.target_type_ != "multiclass":
            return names
        return np.array([f"{name}_{label}" for name in names for label in self.classes_], object)

    def get_metadata_routing(self) -> MetadataRouter:
        """Return a router that passes the metadata of `fit_transform` to `cv`."""
        mapping = MethodMapping().add(caller="fit_transform", callee="split")
        router = MetadataRouter(owner=self).add_self_request(self)
        return router.add(splitter=self.cv, method_mapping=mapping)

    @property
    def _target_types(self) -> set[str | None]:
        return {_TARGET_FORMS.get(str(self.target_type))}

    def _is_fusable(self, X: Any) -> bool:
        """Return whether a row's fold follows from its number alone."""
        if self.cv is None or isinstance(self.cv, Integral):
            return bool(self.shuffle) or self.target_type == "continuous"
        is_k_fold = type(self.cv).__name__ == KFoldStrategy.splitter_name
        # In memory, scikit-learn's shuffled `KFold` keeps its own folds.
        is_shuffled = getattr(self.cv, "shuffle", False)
        library = type(self.cv).__module__.partition(".")[0]
        is_ours = library == "dmlstats" or (
            library == "sklearn" and (is_lazy(X) or not is_shuffled)
        )
        return is_k_fold and is_ours

    def _check_parameters(self) -> None:
        super()._check_parameters()
        check_options(self, target_type=tuple(_TARGET_FORMS))
        is_auto = isinstance(self.smooth, str) and self.smooth == "auto"
        self._require_parameter(
            "smooth", is_auto or is_in_range(self.smooth, max_ndim=0), "'auto', or a number >= 0"
        )
        check_cv(self.cv, self)
        if self.shuffle != _UNSET:
            check_flags(self, "shuffle")
        if self.random_state != _UNSET:
            check_seed(self)

    def _check_column(self, column: ColumnCategories) -> None:
        """Accept any categories."""

    def _create_strategy(self, is_lazy: bool, has_mark: bool) -> FoldStrategy | None:
        if not (self.cv is None or isinstance(self.cv, Integral)):
            return get_fold_strategy(self.cv, is_lazy, has_mark)
        seed = _DEFAULT_SEED if self.random_state == _UNSET else self.random_state
        strategy = KFoldStrategy(draw_seed(bool(self.shuffle), seed), int(self.cv or 5))
        return strategy.adapt_to_shuffled_rows() if has_mark else strategy

    def _list_row_folds(self, X: Any, y: Any, groups: Any) -> RowFolds:
        """Return the folds of a table in memory, from the indices that `cv` yields."""
        X, columns = split_named_columns(X, {"y": y, "groups": groups})
        splits = self.cv
        if hasattr(splits, "split"):
            splits = splits.split(X, columns.get("y"), columns.get("groups"))
        folds: Any = Folds.from_indices(splits, row_count := as_2d_table(X).shape[0])
        if not folds.is_partition:
            raise ValueError(
                "Validation indices from `cv` must cover each sample index exactly once, and each "
                "training set must have all the other rows."
            )
        fold_ids = np.empty(row_count, np.int32)
        for fold, test_set in enumerate(folds.test_sets):
            fold_ids[test_set.indices] = fold
        return RowFolds(folds.n_splits, fold_ids=fold_ids)

    def _build_fit_algorithm(self, data: Dataset) -> Any:
        if not data.is_cross_fitted:
            return self._build_problem(None, data)
        strategy = self._create_strategy(True, data.has_shuffle_mark)
        if type(strategy) is not KFoldStrategy:
            raise make_parameter_error(self, "cv", "an integer or KFold inside this estimator")
        return self._build_problem(RowFolds(strategy.n_splits, strategy), data)

    def _build_problem(self, folds: RowFolds | None, data: Dataset) -> TargetEncodingProblem:
        if not (targets := [data.reader.y] if data.reader.y else data.reader.keys):
            raise create_missing_target_error(self)
        if (column_count := targets[0].n_columns) != 1:
            raise ValueError(f"y should be a 1d array, but it has {column_count} columns.")
        smooth = None if isinstance(self.smooth, str) else float(self.smooth)
        category_search = super()._build_fit_algorithm(data)
        return TargetEncodingProblem(category_search, self.target_type, smooth, folds)

    def _set_fitted_attributes(self, data: Dataset, result: TargetEncoding) -> None:  # type: ignore[override]
        super()._set_fitted_attributes(data, result.columns)
        self.target_type_, means = result.target_type, result.tables[0][-1].copy()
        self.target_mean_ = means if result.target_type == "multiclass" else means[0]
        self.encodings_ = [column.copy() for table in result.tables for column in table[:-1].T]
        is_text = data.has_text_key and data.reader.y is None and result.classes is not None
        self.classes_: Any = np.asarray(result.classes, str) if is_text else result.classes
        if result.folds is not None:
            self._fold_encodings = result.fold_tables, result.folds

    def _build_tables(self) -> list[np.ndarray]:
        """Return the `tables` of a `TargetEncoding`, from the public attributes."""
        means = np.atleast_1d(self.target_mean_)
        by_feature = batched(self.encodings_, len(means))
        return [np.vstack([np.column_stack(encodings), means]) for encodings in by_feature]

    def _build_step(self, data: Dataset) -> Step:
        tables, folds = (
            self._fold_encodings if data.is_cross_fitted else (self._build_tables(), None)
        )
        mappings = list(map(create_index_mapping, self.categories_))
        column_count = len(self.encodings_)
        return Step(
            partial(encode_targets, mappings, tables, folds), column_count, np.dtype(np.float64),
            self._get_step_names(), is_frame=is_frame_output(self), max_output_width=column_count,
        )  # fmt: skip

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.required = True
        return tags
