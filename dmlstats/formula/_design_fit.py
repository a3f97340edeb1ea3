"""Finds a formula's stateful terms, levels and codings from all the rows."""

import ast
import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from math import prod
from typing import Any

import numpy as np
import pandas as pd
from formulaic import SimpleFormula
from formulaic.parser.types import Factor, Term
from formulaic.transforms import TRANSFORMS
from formulaic.transforms.contrasts import Contrasts, CustomContrasts, TreatmentContrasts

from dmlstats._engine.core.algorithm import Algorithm, LazyRows, run_in_shared_passes
from dmlstats._engine.core.resources import check_memory_limit
from dmlstats._engine.dataset import Dataset
from dmlstats._engine.inputs.column_ops import take_columns
from dmlstats._estimator.transformer import MAX_SPARSE_DENSITY
from dmlstats._solvers.preprocessing.category_encoding import CategorySearch, validate_categories
from dmlstats._summaries.core.block import Block, Origin
from dmlstats.formula._design import (
    Coding,
    Design,
    FactorEvaluation,
    FittedFactor,
    count_stored_values,
    drop_incomplete_rows,
    list_factor_starts,
)
from dmlstats.formula._dtype_inference import infer_example
from dmlstats.formula._expressions import (
    Expression,
    ExpressionReader,
    evaluate_options,
    find_function,
    is_numeric,
)
from dmlstats.formula._parsing import ParsedFormula
from dmlstats.formula._stateful_terms import fit_state

MAX_DESIGN_COLUMNS = 100_000


@dataclass(frozen=True)
class _FactorSpecification:
    """What the formula and the dtypes say about a factor. `fields` names columns of numbers."""

    factor: FittedFactor
    fields: list[Any]
    dtype: Any
    contrasts: Contrasts
    declared_levels: Any = None


def fit_design(
    formula: ParsedFormula, context: dict[str, Any], data: Dataset, rows: LazyRows
) -> Algorithm[Design]:
    """Return the design. Stateful terms and unknown functions take passes, and all levels one."""
    target, *expressions = yield from run_in_shared_passes(
        fit_state(expression, context, data, rows)
        for expression in (formula.target, *formula.factors.values())
    )
    if ExpressionReader.from_dataset(target, context, data).create_example().shape[1] != 1:
        raise ValueError(f"The target {target.name} must be a single column.")
    coded_names = {name for term in formula.terms for name in term}
    indices = {name: index for index, name in enumerate(formula.factors)}
    specifications = yield from run_in_shared_passes(
        _specify_factor(e, e.name in coded_names, context, data, rows) for e in expressions
    )
    factors = [specification.factor for specification in specifications]
    coded = [j for name, j in indices.items() if name in coded_names and factors[j].is_categorical]
    if coded:
        starts = list_factor_starts(factors)
        evaluation = FactorEvaluation.from_dataset(factors, target, context, data)
        labels = rows.expect_more_passes().map(evaluation).map(drop_incomplete_rows, n_rows=None)
        select = partial(_select_labels, [starts[index] for index in coded])
        search = CategorySearch(tuple(specifications[index].dtype for index in coded))
        columns = yield from search(labels.map(select, n_features=len(coded), n_targets=0))
        for index, column in zip(coded, columns, strict=True):
            levels = _order_levels(specifications[index], column.categories)
            factors[index] = replace(factors[index], levels=levels)
    terms, names = list[list[Coding]](), list[str]()
    for term in _choose_ranks(formula, {factors[index].expression.name for index in coded}):
        codings, column_names = zip(
            *(
                _code_factor(j := indices[name], factors[j], specifications[j], is_reduced)
                for name, is_reduced in term
            ),
            strict=True,
        )
        _check_column_count(len(names) + prod(map(len, column_names)), [name for name, _ in term])
        terms.append(list(codings))
        names += [":".join(reversed(parts)) for parts in product(*reversed(column_names))]
    is_sparse = count_stored_values(terms) < MAX_SPARSE_DENSITY * len(names)
    fixed_effects = [[indices[name] for name in effect] for effect in formula.fixed_effects]
    names += [":".join(effect) for effect in formula.fixed_effects]
    return Design(
        target, factors, terms, fixed_effects, names, formula.has_intercept,
        is_sparse and not fixed_effects,
    )  # fmt: skip


def _specify_factor(
    expression: Expression,
    is_in_term: bool,
    context: Mapping[str, Any],
    data: Dataset,
    rows: LazyRows,
) -> Algorithm[_FactorSpecification]:
    call, options = expression.parse(), dict[str, Any]()
    is_marked = isinstance(call, ast.Call) and find_function(call, context) is TRANSFORMS["C"]
    if isinstance(call, ast.Call) and is_marked and call.args:
        arguments, keywords = evaluate_options(call, context)
        options = inspect.signature(TRANSFORMS["C"]).bind(None, *arguments, **keywords).arguments
        expression = expression.select_node(call.args[0])
    example = yield from infer_example(
        ExpressionReader.from_dataset(expression, context, data), rows
    )
    is_categorical = is_marked or not is_in_term or not all(map(is_numeric, example.dtypes))
    if is_categorical and example.shape[1] != 1:
        raise ValueError(f"The formula's term {expression.name} has several columns of labels.")
    contrasts = options.get("contrasts")
    contrasts = TreatmentContrasts if contrasts is None else contrasts
    contrasts = contrasts() if isinstance(contrasts, type) else contrasts
    return _FactorSpecification(
        FittedFactor(expression, is_categorical, example.shape[1]),
        example.columns.tolist(),
        example.dtypes.iloc[0],
        contrasts if isinstance(contrasts, Contrasts) else CustomContrasts(contrasts),
        options.get("levels"),
    )


def _select_labels(indices: list[int], block: Block) -> Block:
    names = block.origins[0].names or ()
    origins = Origin("X", tuple(names[index] for index in indices)), block.origins[1]
    return replace(block, X=take_columns(block.X, indices), y=None, origins=origins)


def _order_levels(specification: _FactorSpecification, observed: np.ndarray) -> np.ndarray:
    """Return `levels=`, or else the observed labels: in a categorical's order, or sorted."""
    name, dtype = specification.factor.expression.name, specification.dtype
    if specification.declared_levels is not None:
        return validate_categories(list(specification.declared_levels), dtype, name)
    if not len(observed):
        raise create_no_complete_rows_error()
    if isinstance(dtype, pd.CategoricalDtype):
        order = dtype.categories.get_indexer(pd.Index(observed))
        if (order >= 0).all():  # Dask may not know the categories.
            return observed[order.argsort()]
    return observed


def create_no_complete_rows_error() -> ValueError:
    return ValueError("Every row has a missing value in a term of the formula, or a weight of 0.")


def _choose_ranks(formula: ParsedFormula, label_names: set[str]) -> list[list[tuple[str, bool]]]:
    """Return formulaic's terms of full rank: each factor's name, and whether it drops a level."""
    terms = [Term(Factor(name, eval_method="lookup") for name in term) for term in formula.terms]
    intercept = [Term([Factor("1", eval_method="literal")])] * formula.has_intercept
    example = pd.DataFrame(
        {
            name: pd.Categorical([0, 1]) if name in label_names else [0.0, 1.0]
            for name in formula.factors
        },
        index=[0, 1],
    )
    matrix = SimpleFormula([*intercept, *terms]).get_model_matrix(example, output="numpy")
    return [
        [(item.factor.expr, item.reduced) for item in term.factors]
        for entry in matrix.model_spec.structure
        for term in entry.scoped_terms
        if term.factors
    ]


def _code_factor(
    index: int, factor: FittedFactor, specification: _FactorSpecification, is_reduced: bool
) -> tuple[Coding, list[str]]:
    """Return a factor's coding in one term, and the names of its columns."""
    name, contrasts = factor.expression.name, specification.contrasts
    if factor.levels is None:
        is_vector = specification.fields == [None]
        names = [name] if is_vector else [f"{name}[{field}]" for field in specification.fields]
        return Coding(index, len(names)), names
    _check_column_count(len(factor.levels), [name])
    levels = pd.Index(factor.levels, tupleize_cols=False).tolist()
    name_format = contrasts.get_factor_format(levels, is_reduced)
    fields = contrasts.get_coding_column_names(levels, is_reduced)
    if type(contrasts) is TreatmentContrasts:
        table = pd.Index(fields, tupleize_cols=False).get_indexer(levels).astype(np.int32)
    else:
        remedy = "Use the default contrasts, or absorb it as a fixed effect."
        check_memory_limit(8 * len(levels) ** 2, f"The contrast matrix of {name}", remedy)
        table = contrasts.get_coding_matrix(levels, is_reduced).to_numpy(np.float64)
    names = [name_format.format(name=name, field=field) for field in fields]
    return Coding(index, len(names), table), names


def _check_column_count(column_count: int, factor_names: Sequence[str]) -> None:
    if column_count > MAX_DESIGN_COLUMNS:
        raise ValueError(
            f"With the term {':'.join(factor_names)}, the formula has {column_count:,} columns, "
            f"but the limit is {MAX_DESIGN_COLUMNS:,}. Absorb it as a fixed effect, after |."
        )
