from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import replace
from functools import partial
from itertools import islice, pairwise
from typing import Any, Self

from sklearn import pipeline
from sklearn.base import BaseEstimator, clone, is_clusterer
from sklearn.exceptions import NotFittedError
from sklearn.frozen import FrozenEstimator
from sklearn.utils import Tags, get_tags
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted

from dmlstats._engine.core.algorithm import Algorithm, LazyRows
from dmlstats._engine.dataset import Dataset
from dmlstats._engine.inputs.column_roles import FeatureSchema, resolve_column
from dmlstats._engine.inputs.table_types import convert_foreign_table, is_lazy
from dmlstats._engine.operations.query_results import has_stable_order
from dmlstats._estimator.base import AlgorithmFactory, Estimator, convert_documents
from dmlstats._estimator.callbacks import has_callbacks
from dmlstats._estimator.composite import (
    Composite,
    FirstMemberAttribute,
    find_vectorizer,
    generate_names,
    is_transformer,
    set_members_output,
)
from dmlstats._estimator.cross_fitting import cross_fit_and_apply
from dmlstats._estimator.eager_steps import select_fitted_columns
from dmlstats._estimator.external_steps import ExternalAdapter, adapt_step
from dmlstats._estimator.fusion import (
    get_step_tags,
    has_fusable_steps,
    is_external,
    is_passthrough,
)
from dmlstats._estimator.nested import (
    FitResult,
    requests_weights,
    resolve_final_estimator,
    route_data,
    run_fit,
)
from dmlstats._estimator.step_adapters import Adapter, InputAdapter, PassthroughAdapter
from dmlstats._estimator.transformer import MAX_SPARSE_DENSITY, Step, build_step, match_columns
from dmlstats._warnings import mute_warnings
from dmlstats.devices import device_of
from dmlstats.pipeline._sequential import apply_sequentially, fit_sequentially, is_vector

_INPUT_ATTRIBUTES = "n_features_in_", "feature_names_in_", "_column_names"


def _final_step_has(*methods: str) -> Callable[["Pipeline"], bool]:
    def check(self: "Pipeline") -> bool:
        last = self.steps[-1][1] if self.steps else None
        if "transform" in methods and is_passthrough(last):
            return bool(self.steps)
        last = "passthrough" if last is None else last
        return any(hasattr(last, name) for name in methods) or getattr(last, methods[0])

    return check


class Pipeline(Composite, pipeline.Pipeline):
    """A sequence of transformers and an optional final model, as one estimator.

    Each block of rows goes through all the steps at once, so no intermediate table is stored.
    A fit makes the sum of its steps' passes over the data, and a prediction makes one pass.

    Parameters
    ----------
    steps : list of (name, estimator)
        They are fitted in place. In memory, a step may be "passthrough" or any estimator. On Dask
        input, one from another library must treat rows independently, and be either stateless or
        fitted already and wrapped in `sklearn.frozen.FrozenEstimator`.
    transform_input : list of str, default=("X_val",)
        The fit arguments that are tables like X, which the earlier steps transform.
    memory : str or joblib.Memory, optional
        Caches the fitted transformers and their outputs, where steps get whole tables in memory.
    verbose : bool, default=False
        Whether to show the fit's progress.

    Attributes
    ----------
    named_steps : Bunch
        The steps by name. `pipeline[name]`, `pipeline[-1]` and `pipeline[:-1]` work too.
    classes_ : ndarray
        Those of the last step, if it is a classifier.
    n_features_in_ : int
    feature_names_in_ : ndarray of shape (n_features,)
        Only after a fit on columns whose names are all strings.

    Examples
    --------
    >>> import pandas as pd
    >>> from dmlstats.linear_model import LinearRegression
    >>> from dmlstats.pipeline import Pipeline
    >>> from dmlstats.preprocessing import OneHotEncoder
    >>> df = pd.DataFrame({"tree": ["ash", "elm", "ash", "elm"], "height": [20, 31, 22, 29]})
    >>> steps = [("encode", OneHotEncoder(drop="first")), ("model", LinearRegression())]
    >>> Pipeline(steps).fit(df, y="height").summary()[["coef", "std_err"]].round(2)
               coef  std_err
    intercept  21.0     1.00
    tree_elm    9.0     1.41
    """

    _members_parameter = "steps"
    _accepts_sparse = True

    n_features_in_: Any = FirstMemberAttribute()
    feature_names_in_: Any = FirstMemberAttribute()

    def __init__(
        self,
        steps: Sequence[tuple[str, Any]],
        *,
        transform_input: Sequence[str] | None = ("X_val",),
        memory: Any = None,
        verbose: bool = False,
    ) -> None:
        self.steps = steps
        self.transform_input = transform_input
        self.memory = memory
        self.verbose = verbose

    def fit(
        self, X: Any, y: Any = None, sample_weight: Any = None, offset: Any = None, **params: Any
    ) -> Self:
        """Fit each step to the output of the previous ones. If that fails, none is changed.

        Parameters
        ----------
        X : array, DataFrame or Dask collection of shape (n_samples, n_features)
            Or whatever the first step takes, such as a list or a Series of texts.
        y : array, Series, DataFrame, Dask collection, column name or list of column names
            The target, paired with X by position. No step sees a column that it names.
        sample_weight : array, Series, Dask collection, column name or number, optional
            Frequency weights, for every step that takes them.
        offset : array, Series, Dask collection or column name, optional
            For a last step that takes one.
        **params
            Arguments for one step's fit, as `step__parameter`, or routed metadata.
        """
        if not self._is_fused(X, params):
            fit_sequentially(self, "fit", X, y, sample_weight, offset, params)
        elif y is None and isinstance(self[-1], FrozenEstimator) and not hasattr(self, "transform"):
            leading = Pipeline([*self.steps[:-1], (self.steps[-1][0], "passthrough")])
            _copy_input_attributes(leading.fit(X, None, sample_weight), self)
        else:
            X = convert_foreign_table(convert_documents([self], X), "X")
            self._check_steps()
            sets_labels = self._fits_clusterer and has_stable_order(X)
            if sets_labels and self._needs_cross_fitting and offset is None:
                cross_fit_and_apply(self, self._set_cluster_labels, X, y, sample_weight)
            else:
                self._run_fit(self._build_fit_algorithm, X, y, sample_weight, offset)
                if sets_labels:
                    self._set_cluster_labels(X)
        return self

    @available_if(_final_step_has("predict"))
    def predict(self, X: Any, offset: Any = None, **params: Any) -> Any:
        """Return the last step's predictions. Dask input gives a lazy result."""
        return self._call_final_step("predict", X, params, offset)

    @available_if(_final_step_has("predict_proba"))
    def predict_proba(self, X: Any, **params: Any) -> Any:
        """Return the last step's probability of each class."""
        return self._call_final_step("predict_proba", X, params)

    @available_if(_final_step_has("predict_log_proba"))
    def predict_log_proba(self, X: Any, **params: Any) -> Any:
        """Return the logs of `predict_proba`."""
        return self._call_final_step("predict_log_proba", X, params)

    @available_if(_final_step_has("decision_function"))
    def decision_function(self, X: Any, **params: Any) -> Any:
        """Return the last step's scores for the classes."""
        return self._call_final_step("decision_function", X, params)

    @available_if(_final_step_has("score_samples"))
    def score_samples(self, X: Any) -> Any:
        """Return the last step's score for each row."""
        return self._call_final_step("score_samples", X, {})

    @available_if(_final_step_has("transform"))
    def transform(self, X: Any, **params: Any) -> Any:
        """Apply all the steps. Dask input gives a lazy result."""
        return self._call_final_step("transform", X, params)

    @available_if(_final_step_has("transform", "fit_transform"))
    def fit_transform(self, X: Any, y: Any = None, sample_weight: Any = None, **params: Any) -> Any:
        """Fit to X, then transform it. The arguments are those of `fit`."""
        if not self._is_fused(X, params):
            return fit_sequentially(self, "fit_transform", X, y, sample_weight, None, params)
        return self._fit_and_apply(self.transform, X, y, sample_weight)

    @available_if(_final_step_has("fit_predict"))
    def fit_predict(self, X: Any, y: Any = None, sample_weight: Any = None, **params: Any) -> Any:
        """Fit to X, and return the cluster of each row. The arguments are those of `fit`."""
        if self._is_fused(X, params):
            return self._fit_and_apply(self.predict, X, y, sample_weight)
        return fit_sequentially(self, "fit_predict", X, y, sample_weight, None, params)

    @available_if(_final_step_has("score"))
    def score(
        self, X: Any, y: Any = None, sample_weight: Any = None, offset: Any = None, **params: Any
    ) -> float:
        """Return the last step's score, in one pass. The arguments are those of `fit`."""
        offset = self._offset_name if offset is None else offset
        if not self._is_fused(X, params):
            columns = {"y": y, "sample_weight": sample_weight, "offset": offset}
            return apply_sequentially(self, "score", X, columns, params)
        data = self._create_dataset_with_target(X, y, sample_weight, offset)
        for consumer in self._get_score_consumers()[1:]:
            data = route_data(consumer, "score", data)
        final, final_data = resolve_final_estimator(self, data)
        return final_data.run(final._build_score_algorithm(final_data))

    @available_if(_final_step_has("summary"))
    def summary(
        self, X: Any = None, y: Any = None, sample_weight: Any = None, **options: Any
    ) -> Any:
        """Return the last step's table of coefficients, under the names that the steps gave them.

        The arguments are those of its `summary`, with X as the pipeline takes it.
        """
        check_is_fitted(self)
        if X is not None and len(self) > 1:
            X = convert_foreign_table(X, "X")
            y, sample_weight = (
                resolve_column(X, y, "y"),
                resolve_column(X, sample_weight, "sample_weight"),
            )
            for role in {"groups", "offset"} & {*options}:
                options[role] = resolve_column(X, options[role], role)
            if self._needs_cross_fitting:  # The last step was fitted to out-of-fold features.
                X = clone(self[:-1]).fit_transform(select_fitted_columns(X, self), y, sample_weight)
            else:
                X = self[:-1].transform(X)
        sample_weight = sample_weight if requests_weights(self[-1], "fit") else None
        arguments = () if X is None else (X, y, sample_weight)
        return self[-1].summary(*arguments, **options)

    def get_metadata_routing(self) -> Any:
        """Return the pipeline's own requests if any are set, and otherwise its steps'."""
        if hasattr(self, "_metadata_request"):
            return BaseEstimator.get_metadata_routing(self)
        return pipeline.Pipeline.get_metadata_routing(self)

    def set_output(self, *, transform: str | None = None) -> Self:
        """Set the output container of every step to "pandas", "polars" or "default"."""
        set_members_output(self._list_steps(), transform)
        return self

    def __getitem__(self, key: int | str | slice) -> Any:
        if not isinstance(key, slice):
            return self.named_steps[key] if isinstance(key, str) else self.steps[key][1]
        part = super().__getitem__(key)
        part.transform_input = self.transform_input
        is_prefix = key.indices(len(self))[0] == 0 or not len(part)
        _copy_input_attributes(self if is_prefix else part[0], part)
        return part

    def _is_fused(self, X: Any, params: dict[str, Any]) -> bool:
        """Return whether a call runs all the steps on each block of X."""
        if isinstance(X, Dataset):
            return True
        is_external_first = any(map(is_external, self._list_steps()[:1]))
        needs_tables = params or has_callbacks(self) or (is_external_first and is_vector(X))
        return not needs_tables and has_fusable_steps(self, X)

    def _fit_and_apply(
        self, method: Callable[[Any], Any], X: Any, y: Any, sample_weight: Any
    ) -> Any:
        """Fit the steps, and return `method` of the training rows as the last step saw them."""
        X = convert_documents([self], X)  # An iterator can be read only once.
        if not self._needs_cross_fitting:
            self.fit(X, y, sample_weight)
            return method(X)

        def apply_out_of_fold(data: Dataset) -> Any:
            if self._fits_clusterer:
                self._set_cluster_labels(data)
            return method(data)

        return cross_fit_and_apply(self, apply_out_of_fold, X, y, sample_weight)

    @property
    def _fits_clusterer(self) -> bool:
        last = self._get_members()[-1]
        return not isinstance(last, Adapter) and is_clusterer(last)

    def _set_cluster_labels(self, X: Any) -> None:
        labels = self.predict(X)
        labels = labels if is_lazy(labels) else device_of(labels).to_host(labels)
        self._get_members()[-1].labels_ = labels

    def _get_members(self) -> list[Estimator]:
        *leading, last = (adapt_step(name, step) for name, step in self.steps or [("", None)])
        leading = [member for member in leading if type(member) is not PassthroughAdapter]
        return leading if leading and type(last) is PassthroughAdapter else [*leading, last]

    def _check_steps(self) -> None:
        self._check_names(2, "(name, estimator)")
        if not self.steps:
            raise ValueError("The pipeline is empty. Please add steps.")
        for name, step in self.steps[:-1]:
            if not (is_passthrough(step) or is_transformer(step)):
                raise TypeError(
                    "All intermediate steps should be transformers of X, or 'passthrough', but "
                    f"{name!r} is a {type(step).__name__}."
                )
        if not (is_passthrough(last := self.steps[-1][1]) or hasattr(last, "fit")):
            raise TypeError(
                "Last step of Pipeline should implement fit or be the string 'passthrough'. "
                f"Got {last!r:.80}."
            )
        self._require_parameter(
            "memory",
            self.memory is None or isinstance(self.memory, str) or hasattr(self.memory, "cache"),
            "None, a directory or a joblib.Memory",
        )
        self._require_parameter(
            "transform_input",
            self.transform_input is None or isinstance(self.transform_input, list | tuple),
            "None or a list of argument names",
        )
        self._check_distinct_steps()

    def _check_parameters(self) -> None:
        self._check_steps()
        for member in (members := self._get_members()):
            member._check_parameters()
        if invalid := [member for member in members[:-1] if not hasattr(member, "_build_step")]:
            raise TypeError(f"{invalid[0]!r:.80} does not transform X, so it cannot be a step.")

    def _list_mutated_estimators(self) -> list[Any]:
        return [self, *self._list_steps_fitted_in_place()]

    @property
    def _accepts_raw_columns(self) -> bool:
        return self._get_members()[0]._accepts_raw_columns

    @property
    def _accepts_offset(self) -> bool:
        return self._get_members()[-1]._accepts_offset

    def _get_vectorizer(self) -> Any:
        steps = (step for step in self._list_steps() if not isinstance(step, InputAdapter))
        return find_vectorizer(islice(steps, 1))

    def _get_unused_columns(self, data: Dataset) -> frozenset[int]:
        return self._get_members()[0]._get_unused_columns(data)

    def _create_sparse_error(self) -> Exception:
        return self._get_members()[0]._create_sparse_error()

    def _build_fit_algorithm(self, data: Dataset) -> AlgorithmFactory[list[FitResult]]:
        return partial(_fit_steps, list(map(_copy_for_fit, self._get_members())), data.get_schema())

    def _set_fitted_attributes(self, data: Dataset, fits: list[FitResult]) -> None:
        for member, fit in zip(self._get_members(), fits, strict=True):
            fit.apply_to(member)

    def _get_feature_schema(self) -> FeatureSchema:
        check_is_fitted(self)
        first = self._get_members()[0]
        if isinstance(first, InputAdapter):
            return None  # type: ignore[return-value]  # The next step checks its own features.
        if not isinstance(first, ExternalAdapter | PassthroughAdapter):
            schema = first._get_feature_schema()  # None for a vectorizer that knows no column.
            return schema and replace(schema, estimator_name=type(self).__name__)
        return self._find_feature_schema()

    @property
    def _offset_name(self) -> str | None:
        return getattr(self[-1], "_offset_name", None) if self.steps else None

    def _call_final_step(
        self, method: str, X: Any, params: dict[str, Any], offset: Any = None
    ) -> Any:
        if offset is not None and not self._accepts_offset:
            raise TypeError(f"{type(self[-1]).__name__} takes no offset.")
        offset = self._offset_name if offset is None else offset
        if not self._is_fused(X, params):
            return apply_sequentially(self, method, X, {"offset": offset}, params)
        last, data = resolve_final_estimator(self, self._create_dataset(X, offset))
        return getattr(last, method)(data)

    def _apply_leading_steps(self, data: Dataset) -> tuple[Estimator, Dataset]:
        """Return the last member, and `data` transformed by the members before it."""
        members = self._get_members()
        for member, next_member in pairwise(members):
            data = _build_step_before(next_member, member, data).map_dataset(data)
        return members[-1], data

    def _get_final_estimator(self, data: Dataset) -> tuple[Estimator, Dataset]:
        last, final_input = self._apply_leading_steps(data)
        return last._get_final_estimator(match_columns(last, final_input))

    def _get_score_consumers(self) -> list[Any]:
        return [self, *self._get_members()[-1]._get_score_consumers()]

    def _build_step(self, data: Dataset) -> Step:
        last, final_input = self._apply_leading_steps(data)
        step = build_step(last, final_input).prepend_transforms(final_input)
        if step.nonzeros_per_row == 0:  # A scaler preserves the number of nonzeros.
            counts = [
                getattr(transform, "nonzeros_per_row", None) or 0
                for transform in final_input.rows.transforms
            ]
            return replace(step, nonzeros_per_row=max(counts, default=0))
        return step

    def __sklearn_is_fitted__(self) -> bool:
        try:
            for step in self._list_steps():
                if isinstance(step, Estimator):
                    check_is_fitted(step)
            return "_column_names" in vars(self) or super().__sklearn_is_fitted__()
        except (NotFittedError, TypeError):
            return False

    def __sklearn_tags__(self) -> Tags:
        if not (step_tags := list(map(get_step_tags, self._list_steps()))):
            tags = BaseEstimator.__sklearn_tags__(self)
            tags.input_tags.sparse = bool(self.steps)
            return tags
        allow_nan = all(tags.input_tags.allow_nan for tags in step_tags)
        input_tags = replace(step_tags[0].input_tags, allow_nan=allow_nan)
        return replace(step_tags[-1], input_tags=input_tags, requires_fit=True, no_validation=False)


def make_pipeline(
    *steps: Any,
    memory: Any = None,
    transform_input: Sequence[str] | None = ("X_val",),
    verbose: bool = False,
) -> Pipeline:
    """Return a `Pipeline` whose steps are named after their classes, in lower case.

    Examples
    --------
    >>> from dmlstats.linear_model import Ridge
    >>> from dmlstats.pipeline import make_pipeline
    >>> from dmlstats.preprocessing import StandardScaler
    >>> make_pipeline(StandardScaler(), Ridge())
    Pipeline(steps=[('standardscaler', StandardScaler()), ('ridge', Ridge())])
    """
    named_steps = list(zip(generate_names(steps), steps, strict=True))
    return Pipeline(named_steps, transform_input=transform_input, memory=memory, verbose=verbose)


def _copy_input_attributes(source: Any, target: Pipeline) -> None:
    target.__dict__.update(
        {name: getattr(source, name) for name in _INPUT_ATTRIBUTES if hasattr(source, name)}
    )


def _copy_for_fit(member: Estimator) -> Estimator:
    """Return a clone, or a fitted copy if `warm_start` continues from the previous fit."""
    parameters = {} if isinstance(member, Adapter) else member.get_params()
    is_warm = any(value for key, value in parameters.items() if key.endswith("warm_start"))
    return deepcopy(member) if is_warm else clone(member)


def _fit_steps(
    members: list[Estimator], data: Dataset, rows: LazyRows
) -> Algorithm[list[FitResult]]:
    if sum(not isinstance(member, Adapter) for member in members) > 1:
        rows = rows.expect_more_passes()
    fits, is_output_cross_fitted = [], data.is_cross_fitted
    for member, next_member in pairwise(members):
        data = replace(data, is_cross_fitted=member._needs_cross_fitting)
        rows = rows.with_row_offsets() if data.is_cross_fitted else rows
        fits.append((yield from run_fit(member, data, rows)))
        with mute_warnings():  # The caller issues them, when it applies the fits.
            fitted = fits[-1].apply_to(clone(member))
        transformed = _build_step_before(next_member, fitted, data).map_dataset(data)
        data, rows = transformed.get_schema(), transformed.bind_transforms(rows)
    data = replace(data, is_cross_fitted=is_output_cross_fitted)
    return [*fits, (yield from run_fit(members[-1], data, rows))]


def _build_step_before(next_member: Estimator, fitted: Estimator, data: Dataset) -> Step:
    """Return the step of `fitted`. One-hot columns stay sparse if only a model will read them."""
    step = build_step(fitted, data)
    if step.is_sparse or step.nonzeros_per_row is None or hasattr(next_member, "transform"):
        return step
    has_low_density = step.nonzeros_per_row < MAX_SPARSE_DENSITY * step.n_columns
    return replace(step, is_sparse=has_low_density and get_tags(next_member).input_tags.sparse)
