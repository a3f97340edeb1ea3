from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from functools import partial
from importlib import import_module
from typing import Any, Self

import numpy as np
from sklearn.base import clone
from sklearn.utils import RegressorTags, Tags
from sklearn.utils.validation import check_is_fitted

from dmlstats._engine.core.algorithm import Algorithm, LazyRows, run_in_shared_passes
from dmlstats._engine.dataset import Dataset
from dmlstats._engine.inputs.table_types import as_table, get_column_labels
from dmlstats._engine.operations.row_outputs import Output, compute_output
from dmlstats._estimator.base import AlgorithmFactory, Estimator, create_training_dataset
from dmlstats._estimator.nested import FitResult, run_fit, run_score
from dmlstats._estimator.serialization import declare_fields
from dmlstats._summaries.core.base import ArraySum
from dmlstats._summaries.core.block import Block
from dmlstats._validation import check_options
from dmlstats.devices.columns import Array
from dmlstats.formula._design import (
    FLOAT64,
    Design,
    FactorEvaluation,
    MatrixAssembly,
    drop_incomplete_rows,
    find_complete_rows,
    select_rows,
)
from dmlstats.formula._design_fit import create_no_complete_rows_error, fit_design
from dmlstats.formula._families import create_glm
from dmlstats.formula._parsing import ParsedFormula, parse_formula
from dmlstats.linear_model import FixedEffectsRegression, Inference, LinearRegression
from dmlstats.linear_model._inference_mixin import InferenceMixin
from dmlstats.linear_model._ols_inference import WEIGHT_TYPES

# A GLM's many passes are faster on a narrow matrix in dense form: 1.7 times at about 50 columns.
_MAX_DENSE_GLM_COLUMNS = 64


class FormulaRegression(InferenceMixin):
    """A regression that a formula specifies, which `ols` and `glm` return fitted.

    Its methods take tables with the formula's columns, and evaluate it one block at a time.

    Parameters
    ----------
    formula : str
        As for `ols`.
    family, link, power
        As for `glm`, with the family as a name. The default, None, is least squares.
    weight_type : {"frequency", "precision"}, default="frequency"
        As for `LinearRegression`. A `family` needs frequencies.
    context : mapping, optional
        The functions and constants that the formula uses, by name.
    imports : mapping, optional
        The names of the modules that it uses, by their alias, such as `{"pd": "pandas"}`.

    Attributes
    ----------
    estimator_ : estimator
        The fit to the formula's matrix. Its attributes, such as `coef_`, `intercept_`, `aic_`,
        `r_squared_` and `fixed_effects_`, are this model's too.
    term_names_ : ndarray
        The name of each of `coef_`.
    n_rows_ : int
        The number of rows without a missing value.
    n_dropped_ : int
        The number of the other rows.
    n_features_in_ : int
    feature_names_in_ : ndarray of shape (n_features,)
        The columns of the data.

    Examples
    --------
    >>> import pandas as pd
    >>> from dmlstats.formula import FormulaRegression
    >>> df = pd.DataFrame({"x": [0, 1, 2, 3], "y": [1, 2, 5, 10]})
    >>> FormulaRegression("y ~ I(x**2)").fit(df).predict(pd.DataFrame({"x": [4, None]})).round(6)
    array([17., nan])
    """

    _stored_fields = declare_fields(
        "estimator_", "n_rows_", "n_dropped_", design="_design_fields", offset_name="_offset_name"
    )
    _accepts_raw_columns = _accepts_nan = True
    estimator_: Any

    def __init__(
        self,
        formula: str,
        *,
        family: str | None = None,
        link: str | None = None,
        power: float | None = None,
        weight_type: str = "frequency",
        context: Mapping[str, Any] | None = None,
        imports: Mapping[str, str] | None = None,
    ) -> None:
        self.formula = formula
        self.family = family
        self.link = link
        self.power = power
        self.weight_type = weight_type
        self.context = context
        self.imports = imports

    def __getattr__(self, name: str) -> Any:
        if name.endswith("_") and not name.startswith("_") and "estimator_" in vars(self):
            return getattr(self.estimator_, name)
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

    @property
    def term_names_(self) -> np.ndarray:
        design = self._get_design()
        return np.array(design.names[: len(design.names) - len(design.fixed_effects)], object)

    def fit(self, X: Any, y: None = None, sample_weight: Any = None, offset: Any = None) -> Self:
        """Fit the formula to the table X, which has the target too. See `ols` and `glm`."""
        self._check_parameters()
        table = as_named_table(X, y)
        reserved = [value for value in (sample_weight, offset) if isinstance(value, str)]
        columns = parse_formula(self.formula, list(map(str, table.columns)), reserved).columns
        weights, offsets = (_resolve_role(table, v, columns) for v in (sample_weight, offset))
        self._run_fit(self._build_fit_algorithm, table, None, weights, offsets)
        self._offset_name = offset if isinstance(offset, str) else None
        return self

    def predict(self, X: Any, offset: Any = None) -> Any:
        """Return each row's mean: for "binomial" a probability, and with a missing value NaN.

        X need not have the target. Dask input gives a lazy result, with its partitions and index.
        """
        data = self._create_prediction_dataset(X, offset)
        name = self._get_design().target.name
        return compute_output(data, self._build_mean_output(data), lambda: [name])

    def predict_interval(self, X: Any, **options: Any) -> Any:
        """Do `Inference.predict_interval` on a table like that of `predict`."""
        return self.compute_inference().predict_interval(X, **options)

    def score(self, X: Any, y: None = None, sample_weight: Any = None, offset: Any = None) -> float:
        """Return the score of `estimator_` on the rows of X that have no missing value."""
        data = self._create_table_dataset(as_named_table(X, y), sample_weight, offset)
        return data.run(self._build_score_algorithm(data))

    def compute_inference(
        self,
        X: Any = None,
        y: None = None,
        sample_weight: Any = None,
        *,
        cov_type: str = "nonrobust",
        groups: Any = None,
        offset: Any = None,
    ) -> Inference:
        """Return the coefficients with their covariance, for tests and intervals.

        Parameters
        ----------
        X, y, sample_weight, offset
            The arguments of the fit, which every `cov_type` but "nonrobust" needs.
        cov_type, groups
            As for `LinearRegression.compute_inference`. `groups` may name any column of X.
        """
        check_is_fitted(self)
        data = None
        if X is not None and cov_type != "nonrobust":
            table = as_named_table(X, y)
            keys = self._parse_groups(table, groups)
            data = self._map_to_matrix(
                self._create_table_dataset(table, sample_weight, offset, keys)
            )
        inference = self.estimator_.compute_inference(
            data, cov_type=cov_type, groups=None if groups is None else True
        )
        values = {item.name: getattr(inference, item.name) for item in fields(inference)}
        return _FormulaInference(**values, _model=self)

    def compute_likelihood(self, X: Any, sample_weight: Any = None) -> Any:
        """Return a GLM's log-likelihood, AIC and BIC. Only "tweedie" needs this method."""
        data = self._create_table_dataset(as_named_table(X), sample_weight, None)
        return self.estimator_.compute_likelihood(self._map_to_matrix(data), None)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.estimator_type, tags.regressor_tags = "regressor", RegressorTags()
        return tags

    @property
    def _accepts_offset(self) -> bool:
        return self.family not in (None, "binomial")

    def _check_parameters(self) -> None:
        self._require_parameter("formula", isinstance(self.formula, str), "a string")
        check_options(self, weight_type=WEIGHT_TYPES if self.family is None else ("frequency",))
        for name in "context", "imports":
            is_valid = isinstance(getattr(self, name), Mapping | None)
            self._require_parameter(name, is_valid, "None or a mapping")
        if self.family is not None:
            create_glm(self.family, self.link, self.power, True)._check_parameters()

    def _get_design(self) -> Design:
        check_is_fitted(self, "estimator_")
        return Design.from_fields(self._design_fields)

    def _build_context(self) -> dict[str, Any]:
        modules = {alias: import_module(name) for alias, name in (self.imports or {}).items()}
        return {**modules, **(self.context or {})}

    def _parse_formula(self, data: Dataset) -> ParsedFormula:
        formula = parse_formula(self.formula, data.reader.X.origin.names or ())
        if formula.fixed_effects and self.family is not None:
            raise ValueError(
                f"formula={self.formula!r} has fixed effects, which only least squares absorbs. "
                "Write them as terms in C()."
            )
        return formula

    def _get_unused_columns(self, data: Dataset) -> frozenset[int]:
        return _find_other_columns(data.reader.X.origin.names, self._parse_formula(data).columns)

    def _create_estimator(self, design: Design) -> Estimator:
        if self.family is not None:
            return create_glm(self.family, self.link, self.power, design.has_intercept)
        if not (count := len(design.fixed_effects)):
            return LinearRegression(
                fit_intercept=design.has_intercept, weight_type=self.weight_type
            )
        return FixedEffectsRegression(design.names[-count:], weight_type=self.weight_type)

    def _build_fit_algorithm(self, data: Dataset) -> AlgorithmFactory[Any]:
        return partial(clone(self)._fit_rows, self._parse_formula(data), data.get_schema())

    def _fit_rows(self, formula: ParsedFormula, data: Dataset, rows: LazyRows) -> Algorithm[Any]:
        design = yield from fit_design(formula, self._build_context(), data, rows)
        if self.family is not None and len(design.names) <= _MAX_DENSE_GLM_COLUMNS:
            design = replace(design, is_sparse=False)
        matrix = self._map_to_matrix(data.get_schema(rows), design)
        evaluated = rows.map(matrix.rows.transforms[0])
        algorithms: list[Algorithm[Any]] = [
            _count_rows(evaluated),
            run_fit(
                self._create_estimator(design), matrix.get_schema(),
                replace(matrix.bind_transforms(rows), n_rows=None),
            ),
        ]  # fmt: skip
        return design, *(yield from run_in_shared_passes(algorithms))

    def _set_fitted_attributes(
        self, data: Dataset, result: tuple[Design, ArraySum, FitResult]
    ) -> None:
        design, counts, fit = result
        self.estimator_ = fit.apply_to(self._create_estimator(design))
        self.n_rows_, self.n_dropped_ = map(int, counts.values)
        self._design_fields = design.to_fields()
        self._offset_name = getattr(self.estimator_, "_offset_name", None)

    def _create_evaluation(
        self, data: Dataset, design: Design, has_target: bool
    ) -> FactorEvaluation:
        target, context = design.target if has_target else None, self._build_context()
        evaluation = FactorEvaluation.from_dataset(design.factors, target, context, data)
        return evaluation.limit_block_size(design)

    def _map_to_matrix(self, data: Dataset, design: Design | None = None) -> Dataset:
        """Return the complete rows of `data` as the matrix and the target of `estimator_`."""
        design = design or self._get_design()
        assembly = MatrixAssembly(design, self.family == "binomial")
        reader, evaluation = (
            assembly.describe(data, True),
            self._create_evaluation(data, design, True),
        )
        for transform in evaluation, drop_incomplete_rows, assembly:
            data = data.with_transform(transform, reader, design.is_sparse)
        return replace(data, has_flat_target=True, transformed_rows=replace(data.rows, n_rows=None))

    def _get_schema(self, has_target: bool) -> Any:
        columns = self._get_design().list_columns(has_target)
        schema = super()._get_feature_schema()
        return replace(schema, unused_indices=_find_other_columns(schema.names, columns))

    def _get_feature_schema(self) -> Any:
        return self._get_schema(has_target=True)

    def _get_prediction_schema(self) -> Any:
        return self._get_schema(has_target=False)

    def _resolve_roles(self, table: Any, sample_weight: Any, offset: Any) -> list[Any]:
        offset = self._offset_name if offset is None else offset
        if offset is not None and not self._accepts_offset:
            raise TypeError(f"family={self.family!r} takes no offset.")
        columns = self._get_design().list_columns(True)
        return [_resolve_role(table, value, columns) for value in (sample_weight, offset)]

    def _create_table_dataset(
        self, table: Any, sample_weight: Any, offset: Any, keys: Mapping[str, Any] | None = None
    ) -> Dataset:
        schema = self._get_feature_schema()
        weights, offset = self._resolve_roles(table, sample_weight, offset)
        return create_training_dataset([self], table, None, weights, schema, keys, offset)

    def _create_prediction_dataset(self, X: Any, offset: Any, sample_weight: Any = None) -> Dataset:
        """Return the rows of X with the factors' values as their features."""
        data, schema = X, self._get_prediction_schema()
        if not isinstance(X, Dataset):
            weights, offset = self._resolve_roles(table := as_named_table(X), sample_weight, offset)
            data = Dataset.from_arguments(
                table, weights=weights, expected=schema, raw=True, offset=offset
            )
        evaluation = self._create_evaluation(data, self._get_design(), False)
        return data.with_transform(evaluation, data.reader, False)

    def _build_mean_output(self, data: Dataset) -> Output:
        """Return the predictions for blocks whose features are the factors' values."""
        matrix = replace(
            data, reader=MatrixAssembly(self._get_design(), False).describe(data, False)
        )
        if self.family == "binomial":
            return self._fill_incomplete_rows(self.estimator_._build_proba_output(matrix), [1])
        return self._fill_incomplete_rows(self.estimator_._build_predict_output(matrix), [0])

    def _fill_incomplete_rows(self, output: Output, columns: list[int]) -> Output:
        """Return `columns` of an output on the matrix, as one on the factors' values."""
        output = output.prepend_transforms((MatrixAssembly(self._get_design(), False),))
        write = partial(_write_complete_rows, output, columns)
        return Output(write, len(columns), FLOAT64, len(columns) == 1)

    def _build_predict_output(self, data: Dataset) -> Output:
        data = self._create_prediction_dataset(data.get_schema(), None)
        return self._build_mean_output(data).prepend_transforms(data.rows.transforms)

    def _build_score_algorithm(self, data: Dataset) -> AlgorithmFactory[float]:
        return partial(_score_matrix, self.estimator_, self._map_to_matrix(data.get_schema()))


@dataclass(frozen=True, eq=False)
class _FormulaInference(Inference):
    """Takes the formula's columns in `predict_interval`."""

    _model: Any = field(default=None, repr=False)

    def _prepare_interval_rows(
        self, X: Any, output: Output, offset: Any, sample_weight: Any
    ) -> tuple[Dataset, Output]:
        data = self._model._create_prediction_dataset(X, offset, sample_weight)
        return data, self._model._fill_incomplete_rows(output, list(range(output.n_columns)))


def as_named_table(X: Any, y: Any = None) -> Any:
    if y is not None:
        raise ValueError("The formula names the target, which is a column of X. Pass no y.")
    if get_column_labels(table := as_table(X, "X")) is None:
        raise TypeError(f"A formula needs a table with named columns, got {type(X).__name__}.")
    return table


def _resolve_role(table: Any, value: Any, formula_columns: set[str]) -> Any:
    """Return a column that the formula uses as data, since one that is named is no feature."""
    return table[value] if isinstance(value, str) and value in formula_columns else value


def _find_other_columns(names: Any, used: set[str]) -> frozenset[int]:
    return frozenset(index for index, name in enumerate(names or ()) if name not in used)


def _count_rows(rows: LazyRows) -> Algorithm[ArraySum]:
    """Return the numbers of complete and of incomplete rows."""
    if (counts := (yield from rows.reduce(_count_block_rows))).values[0] == 0:
        raise create_no_complete_rows_error()
    return counts


def _count_block_rows(block: Block) -> ArraySum:
    count = block.X.n_rows if (rows := find_complete_rows(block)) is None else len(rows)
    return ArraySum(np.array([count, block.X.n_rows - count], np.float64))


def _score_matrix(estimator: Estimator, matrix: Dataset, rows: LazyRows) -> Algorithm[float]:
    return run_score(estimator, matrix, replace(matrix.bind_transforms(rows), n_rows=None))


def _write_complete_rows(output: Output, columns: list[int], block: Block, out: Array) -> None:
    if (rows := find_complete_rows(block)) is not None:
        out[...] = np.nan
    values = output.compute_block(select_rows(block, rows))
    out[slice(None) if rows is None else rows] = values[:, columns]
