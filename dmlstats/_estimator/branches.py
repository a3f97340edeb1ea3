"""The base of composites that apply transformers side by side, and concatenate the results."""

from abc import abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain, starmap
from time import perf_counter
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import pandas as pd
from sklearn.base import clone
from sklearn.utils import Tags
from sklearn.utils.metadata_routing import process_routing
from sklearn.utils.parallel import Parallel, delayed

from dmlstats._engine.core.algorithm import Algorithm, LazyRows, run_in_shared_passes
from dmlstats._engine.dataset import Dataset
from dmlstats._engine.inputs.block_reader import needs_whole_table
from dmlstats._engine.inputs.table_types import (
    get_common_dtype,
    get_float_dtype,
    is_lazy,
    is_sparse,
)
from dmlstats._estimator.base import Estimator, convert_documents, roll_back_on_failure
from dmlstats._estimator.composite import Composite, is_transformer, set_members_output
from dmlstats._estimator.concatenation import (
    build_numeric_columns,
    cast_columns,
    count_nonzeros_per_row,
    hstack_columns,
    hstack_frames,
    hstack_sparse,
    multiply_columns,
)
from dmlstats._estimator.cross_fitting import cross_fit_and_apply
from dmlstats._estimator.eager_steps import (
    FIT_METHODS,
    fit_transform_step,
    get_weight_arguments,
    split_named_columns,
)
from dmlstats._estimator.external_steps import adapt_step
from dmlstats._estimator.fusion import (
    get_step_tags,
    has_fusable_steps,
    is_drop,
    is_fusable_step,
    is_passthrough,
)
from dmlstats._estimator.nested import FitResult, check_routing_enabled, run_fit
from dmlstats._estimator.output_schema import as_output_table, find_output_names
from dmlstats._estimator.transformer import (
    MAX_NAMED_COLUMNS,
    Step,
    StepTransformer,
    build_step,
    is_frame_output,
    select_columns,
)

_MAX_REPORTED_NAMES = 5


class Branch(NamedTuple):
    """A transformer, its column specification, and the indices of those columns or None for all."""

    name: str
    transformer: Any
    columns: Any = None
    indices: list[int] | None = None

    @property
    def is_used(self) -> bool:
        return self.indices != [] and not is_drop(self.transformer)

    @property
    def member(self) -> Estimator:
        return adapt_step(self.name, self.transformer)

    def clone_transformer(self) -> "Branch":
        return self._replace(transformer=clone(self.transformer, safe=False))

    def select_input(self, data: Dataset) -> Dataset:
        if self.indices is None:
            return data
        return select_columns(data, self.indices, is_vector=np.isscalar(self.columns))


class BranchComposite(Composite, StepTransformer, auto_wrap_output_keys=None):  # type: ignore[call-arg]
    """Its branches share their passes. If one cannot run on blocks, all get whole tables.

    A subclass has the parameters `n_jobs`, `transformer_weights`, `verbose` and
    `verbose_feature_names_out`. `_output_names` has each branch's names from the last fit, or a
    `range` for a wide branch whose step has none.
    """

    # scikit-learn's class of the same name, whose router distributes metadata.
    _counterpart: ClassVar[type]
    # Whether every transformer gets the arguments of a fit, if metadata routing is disabled.
    _broadcasts_arguments: ClassVar[bool] = False
    _progress_prefix: ClassVar[str] = ""
    _output_names: dict[str, list[str] | range]

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None, **params: Any) -> Self:
        """Fit the transformers. If that fails, none is changed.

        Parameters
        ----------
        X, y, sample_weight
            As for `Pipeline.fit`.
        **params
            Further arguments for the transformers, as in scikit-learn. They need X in memory.
        """
        if self._is_fused(X, params):
            return super().fit(X, y, sample_weight)
        self._fit_tables(X, y, sample_weight, params)
        return self

    def fit_transform(self, X: Any, y: Any = None, sample_weight: Any = None, **params: Any) -> Any:
        """Fit to X, then transform it. The arguments are those of `fit`."""
        if not self._is_fused(X, params):
            return self._concatenate_tables(X, self._fit_tables(X, y, sample_weight, params))
        X = convert_documents([self], X)  # An iterator can be read only once.
        if self._needs_cross_fitting:
            return cross_fit_and_apply(self, self.transform, X, y, sample_weight)
        return super().fit_transform(X, y, sample_weight)

    def transform(self, X: Any, **params: Any) -> Any:  # type: ignore[override]
        """Transform X. For Dask input the result is lazy, with the same partitions and index."""
        if self._is_fused(X, params):
            return super().transform(X)
        check_routing_enabled(self, "transform", params)
        inputs = self._split_input(X)
        routed = process_routing(self, "transform", **params) if params else None

        def transform_branch(branch: Branch, table: Any) -> Any:
            if is_passthrough(branch.transformer):
                return table
            arguments = routed[branch.name]["transform"] if routed else {}
            return branch.transformer.transform(table, **arguments)

        return self._concatenate_tables(X, self._map_branches(transform_branch, inputs))

    def get_metadata_routing(self) -> Any:
        """Return this estimator's own requests if any are set, and else its transformers'."""
        if hasattr(self, "_metadata_request"):
            return super().get_metadata_routing()
        return self._counterpart(**self.get_params(deep=False)).get_metadata_routing()

    def set_output(self, *, transform: str | None = None) -> Self:
        """Set the output container, also of the transformers: "pandas", "polars" or "default"."""
        set_members_output(self._list_steps(), transform)
        return super().set_output(transform=transform)

    @abstractmethod
    def _list_fitted_branches(self) -> list[Branch]:
        """Return the branches that contribute to the output."""

    @abstractmethod
    def _prepare_table_fit(self, X: Any) -> None:
        """Set the attributes that describe X and the branches, before those are fitted."""

    @abstractmethod
    def _split_input(self, X: Any) -> list[tuple[Branch, Any]]:
        """Return each fitted branch with its table."""

    @abstractmethod
    def _is_sparse_output(self, has_sparse_branch: bool) -> bool:
        """Return whether the concatenated output is sparse, unless it is a frame."""

    def _set_output_attributes(self, density: float, has_sparse_branch: bool) -> None:
        """Set what depends on the fit's output, after `_output_names`."""

    def _is_fused(self, X: Any, params: dict[str, Any]) -> bool:
        if not params and (isinstance(X, Dataset) or has_fusable_steps(self, X)):
            return True
        if is_lazy(X):
            steps = [step for step in self._list_steps() if not is_fusable_step(step, X)]
            raise TypeError(
                f"{type(self).__name__} needs X in memory for "
                f"{f'{steps[0]!r:.80}' if steps else f'the arguments {list(params)}'}, since on "
                "Dask input its transformers run inside shared passes."
            )
        return False

    def _get_members(self) -> list[Estimator]:
        members = self._get_named_members().items()
        return [adapt_step(name, member) for name, member in members if not is_drop(member)]

    def _check_transformers(self) -> None:
        weights = self.transformer_weights
        names = {*self._get_named_members(), *["remainder"] * hasattr(self, "remainder")}
        self._require_parameter(
            "transformer_weights",
            weights is None or (isinstance(weights, dict) and set(weights) <= names),
            f"None, or a dict with keys of {names}",
        )
        for step in self._list_steps():
            if not is_transformer(step):
                raise TypeError(
                    "All estimators should implement fit and transform, or be 'drop' or "
                    f"'passthrough'. Got {step!r:.80}."
                )

    def _check_parameters(self) -> None:
        self._check_transformers()
        for member in self._get_members():
            member._check_parameters()

    def _add_prefix(self, name: str, features: Iterable[str]) -> list[str]:
        name_format = self.verbose_feature_names_out
        if callable(name_format):
            return [name_format(name, feature) for feature in features]
        if isinstance(name_format, str):
            return [
                name_format.format(transformer_name=name, feature_name=feature)
                for feature in features
            ]
        return [f"{name}__{feature}" for feature in features] if name_format else list(features)

    def _combine_names(self, get_input_names: Callable[[Branch], Any]) -> np.ndarray:
        """Return the result of `get_feature_names_out`."""
        names = []
        for branch in self._list_fitted_branches():
            output_names = get_input_names(branch)
            if not is_passthrough(branch.transformer):
                try:
                    output_names = branch.transformer.get_feature_names_out(output_names)
                except AttributeError:  # The transformer, or a step in it, has no such method.
                    if branch.name not in getattr(self, "_output_names", ()):
                        raise
                    output_names = _list_names(self._output_names[branch.name])
            names += self._add_prefix(branch.name, output_names)
        duplicates = sorted(name for name, count in Counter(names).items() if count > 1)
        if duplicates and not callable(self.verbose_feature_names_out):
            suffix = ", ..." * (len(duplicates) > _MAX_REPORTED_NAMES)
            raise ValueError(
                f"Output feature names: [{', '.join(map(repr, duplicates[:_MAX_REPORTED_NAMES]))}"
                f"{suffix}] are not unique. Please set verbose_feature_names_out=True to add "
                "prefixes to feature names."
            )
        return np.array(names, object)

    def _get_weight(self, branch_name: str) -> float | None:
        return (self.transformer_weights or {}).get(branch_name)

    def _set_attributes_from_steps(self, data: Dataset) -> None:
        steps = self._build_branch_steps(data.get_schema())
        self._output_names = {
            name: range(step.n_columns) if _is_wide_and_unnamed(step) else step.output_names
            for name, step in steps.items()
        }
        column_count = sum(step.n_columns for step in steps.values())
        sparse_steps = [step for step in steps.values() if step.is_sparse]
        zero_count = sum(s.n_columns for s in sparse_steps) - count_nonzeros_per_row(sparse_steps)
        density = (column_count - zero_count) / max(column_count, 1)
        self._set_output_attributes(density, bool(sparse_steps))

    def _build_branch_steps(self, data: Dataset) -> dict[str, Step]:
        steps = {}
        for branch in self._list_fitted_branches():
            branch_data = branch.select_input(data)
            step = build_step(branch.member, branch_data)
            if (factor := self._get_weight(branch.name)) is not None:
                multiply = partial(multiply_columns, factor, step)
                dtype = get_float_dtype([step.dtype])
                step = replace(step, build_columns=multiply, dtype=dtype, dtypes=None)
            elif step.dtypes is None and step.dtype.kind in "biu" and is_frame_output(self):
                step = replace(step, build_columns=partial(cast_columns, step))
            steps[branch.name] = step.prepend_transforms(branch_data)
        return steps

    def _build_step(self, data: Dataset) -> Step:
        steps_by_name = self._build_branch_steps(data)
        steps, is_frame = list(steps_by_name.values()), is_frame_output(self)
        is_sparse = self._is_sparse_output(any(step.is_sparse for step in steps))
        builders, names, dtypes = [step.build_columns for step in steps], None, None
        if is_sparse and not is_frame and any(map(_is_wide_and_unnamed, steps)):
            builders = [partial(build_numeric_columns, step) for step in steps]
        else:
            names = tuple(chain(*starmap(self._get_branch_names, steps_by_name.items())))
            dtypes = tuple(chain(*(s.dtypes or (s.dtype,) * s.n_columns for s in steps)))
        dtype = get_common_dtype([step.dtype for step in steps])
        return Step(
            partial(hstack_columns, builders),
            sum(step.n_columns for step in steps),
            get_float_dtype([dtype]) if is_sparse and dtype.kind == "O" else dtype,
            names,
            dtypes,
            None
            if all(step.nonzeros_per_row is None for step in steps)
            else count_nonzeros_per_row(steps),
            is_sparse=is_sparse and not is_frame,
            is_frame=is_frame,
            max_output_width=sum(step.max_output_width for step in steps),
            needs_whole_table=needs_whole_table(steps),
        )

    def _get_branch_names(self, name: str, step: Step) -> list[str]:
        """Return the prefixed names from the fit, unless the branch was replaced since."""
        names = _list_names(getattr(self, "_output_names", {}).get(name, []))
        return self._add_prefix(name, names if len(names) == step.n_columns else step.output_names)

    def _fit_tables(
        self, X: Any, y: Any, sample_weight: Any, params: dict[str, Any]
    ) -> dict[str, Any]:
        """Fit each transformer through its public methods, and return its output by name."""
        self._check_transformers()
        if not self._broadcasts_arguments:
            check_routing_enabled(self, "fit_transform", params)
        X, columns = split_named_columns(X, {"y": y, "sample_weight": sample_weight})
        y = columns.pop("y", None)
        routed = None
        if self._uses_routing(params):
            routed = process_routing(self, "fit_transform", **columns, **params)

        def fit_branch(branch: Branch, table: Any) -> Any:
            if is_passthrough(step := branch.transformer):
                return table
            if routed:
                return fit_transform_step(step, table, y, routed[branch.name])
            weights = get_weight_arguments(step, columns.get("sample_weight"), False)
            return fit_transform_step(step, table, y, dict.fromkeys(FIT_METHODS, weights | params))

        with roll_back_on_failure([self]):
            self._prepare_table_fit(X)
            inputs = self._split_input(X)
            outputs = self._map_branches(fit_branch, inputs, self.verbose)
            self._set_attributes_from_tables(inputs, outputs)
        return outputs

    def _map_branches(
        self,
        function: Callable[[Branch, Any], Any],
        inputs: Sequence[tuple[Branch, Any]],
        verbose: bool = False,
    ) -> dict[str, Any]:
        """Return the weighted result of `function` for each branch, as a table, by name."""

        def run_branch(index: int, branch: Branch, table: Any) -> Any:
            start = perf_counter()
            output = as_output_table(function(branch, table))
            if verbose:
                print(
                    f"[{type(self).__name__}] ({self._progress_prefix}{index} of {len(inputs)}) "
                    f"Processing {branch.name}, total={perf_counter() - start:6.1f}s"
                )
            return output if (factor := self._get_weight(branch.name)) is None else output * factor

        jobs = (delayed(run_branch)(index, *item) for index, item in enumerate(inputs, 1))
        outputs = Parallel(self.n_jobs, require="sharedmem")(jobs)
        return {branch.name: output for (branch, _), output in zip(inputs, outputs, strict=True)}

    def _set_attributes_from_tables(
        self, inputs: Sequence[tuple[Branch, Any]], outputs: dict[str, Any]
    ) -> None:
        self._output_names = {}
        for branch, _ in inputs:
            output = outputs[branch.name]
            names: Sequence[str] | None = self._get_branch_input_names(branch)
            if isinstance(output, pd.DataFrame):
                names = list(map(str, output.columns))
            else:
                names = find_output_names(branch.transformer, names, output.shape[1])
            self._output_names[branch.name] = [
                *(names or map("x{}".format, range(output.shape[1])))
            ]
        tables = outputs.values()
        size = sum(np.prod(table.shape) for table in tables)
        stored_count = sum(t.nnz if is_sparse(t) else np.prod(t.shape) for t in tables)
        self._set_output_attributes(stored_count / max(size, 1), any(map(is_sparse, tables)))

    def _get_branch_input_names(self, branch: Branch) -> list[str] | None:
        if not hasattr(self, "n_features_in_"):
            return None
        names = list(self._get_input_names())
        return names if branch.indices is None else [names[index] for index in branch.indices]

    def _concatenate_tables(self, X: Any, outputs: dict[str, Any]) -> Any:
        tables = [table for table in outputs.values() if table.shape[1]]
        tables = tables or [np.empty((np.shape(X)[0], 0))]
        if len(row_counts := {table.shape[0] for table in tables}) > 1:
            raise ValueError(
                "The transformers returned an inconsistent number of samples: "
                f"{sorted(row_counts)}. Each must return one row for each row."
            )
        if is_frame_output(self):
            result = hstack_frames(tables, X).set_axis(self.get_feature_names_out(), axis=1)
        elif self._is_sparse_output(any(map(is_sparse, tables))):
            result = hstack_sparse(tables)
        else:
            result = np.hstack([table.toarray() if is_sparse(table) else table for table in tables])
        return self._apply_output_setting(X, lambda: result)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        input_tags = [get_step_tags(step).input_tags for step in self._list_steps()]
        tags.input_tags.sparse = all(item.sparse for item in input_tags)
        tags.input_tags.allow_nan = all(item.allow_nan for item in input_tags)
        return tags


def _is_wide_and_unnamed(step: Step) -> bool:
    return step.is_sparse and step.names is None and step.n_columns > MAX_NAMED_COLUMNS


def _list_names(names: list[str] | range) -> list[str]:
    return [f"x{index}" for index in names] if isinstance(names, range) else names


def fit_branches(
    branches: list[Branch], data: Dataset, rows: LazyRows
) -> Algorithm[tuple[list[Branch], dict[str, FitResult]]]:
    inputs = {
        branch.name: (branch.member, branch.select_input(data))
        for branch in branches
        if branch.is_used
    }
    fits = yield from run_in_shared_passes(
        run_fit(member, member_data, member_data.bind_transforms(rows))
        for member, member_data in inputs.values()
    )
    return branches, dict(zip(inputs, fits, strict=True))
