"""One factor of a formula, as a column or as Python code, and its evaluation on blocks.

Only the formula's own text is ever compiled. Column names and values are looked up by key.
"""

import ast
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from types import MappingProxyType
from typing import Any

import numpy as np
import pandas as pd
from formulaic.materializers.types import FactorValues
from formulaic.parser.types import Factor
from formulaic.transforms import TRANSFORMS
from formulaic.utils.code import sanitize_variable_names
from formulaic.utils.stateful_transforms import stateful_eval

from dmlstats._engine.dataset import Dataset
from dmlstats._engine.inputs.column_ops import RawPanel, iterate_columns, take_columns
from dmlstats._engine.inputs.column_selection import Selection
from dmlstats._engine.inputs.table_types import create_empty_frame
from dmlstats._estimator.row_dependence import call_with_row_check
from dmlstats._estimator.table_format import TableFormat
from dmlstats._estimator.transformer import get_column_dtypes
from dmlstats._summaries.core.block import Block, Origin
from dmlstats.devices.columns import Columns

_ROW_WISE_NODES = (
    ast.Expression, ast.Name, ast.Constant, ast.BinOp, ast.UnaryOp, ast.Compare, ast.List,
    ast.Tuple, ast.keyword, ast.operator, ast.unaryop, ast.cmpop, ast.expr_context,
)  # fmt: skip
_ROW_WISE_FUNCTIONS = {"I", "Q", "abs", "np.where", "np.clip"}


@dataclass(frozen=True)
class Expression:
    """`code` reads the columns that `variables` maps its identifiers to. A column has no code.

    `name` is the formula's text, and `state` has that of each stateful call, by the call's code.
    """

    name: str
    code: str | None
    variables: dict[str, str]
    state: dict[str, dict[str, Any]] = field(default_factory=dict)

    @classmethod
    def from_factor(cls, factor: Factor, columns: Collection[str]) -> "Expression":
        if factor.eval_method is Factor.EvalMethod.LOOKUP:
            if factor.expr not in columns:
                raise ValueError(
                    f"The formula names {factor.expr!r}, but the data has only the columns "
                    f"{list(columns)!r:.300}."
                )
            return cls(factor.expr, None, {factor.expr: factor.expr})
        aliases: dict[str, str] = {}
        code = sanitize_variable_names(factor.expr, dict.fromkeys(columns), aliases)
        tree = ast.parse(code, mode="eval").body
        known = {name: name for name in columns} | {
            k: v for k, v in aliases.items() if v in columns
        }
        return cls(factor.expr, None, known).select_node(tree)

    def select_node(self, node: ast.expr) -> "Expression":
        """Return the expression for a part of the code, with the same name and state."""
        calls = [child for child in ast.walk(node) if isinstance(child, ast.Call)]
        functions = [call.func for call in calls]  # A column does not hide a function.
        names = [n.id for n in ast.walk(node) if isinstance(n, ast.Name) and n not in functions]
        names += [name for call in calls if (name := _get_quoted_name(call)) is not None]
        variables = {name: self.variables[name] for name in names if name in self.variables}
        is_column = variables and (isinstance(node, ast.Name) or _get_quoted_name(node) is not None)
        return replace(self, code=None if is_column else ast.unparse(node), variables=variables)

    def parse(self) -> ast.expr | None:
        return None if self.code is None else ast.parse(self.code, mode="eval").body


def _get_quoted_name(node: ast.AST) -> str | None:
    """Return the column name in a call such as `Q("unit price")`, or None for any other node."""
    match node:
        case ast.Call(func=ast.Name(id="Q"), args=[ast.Constant(value=str(name))]):
            return name
    return None


def find_function(call: ast.Call, context: Mapping[str, Any]) -> Any:
    """Return the function that a call names, or None if it is a method or is computed."""
    root, *attributes = ast.unparse(call.func).split(".")
    function = context.get(root, TRANSFORMS.get(root))
    for attribute in attributes:
        function = getattr(function, attribute, None)
    return function


def is_stateful(function: Any) -> bool:
    return getattr(function, "__is_stateful_transform__", False) and function is not TRANSFORMS["Q"]


def evaluate_options(
    call: ast.Call, context: Mapping[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Return the arguments of `call` after the first, which may not refer to columns."""
    capture = ast.Call(ast.Name("_capture"), call.args[1:], call.keywords)
    names = {**TRANSFORMS, **context, "_capture": lambda *args, **kwargs: (args, kwargs)}
    try:
        return stateful_eval(ast.unparse(capture), names, None, None, None)
    except NameError as error:
        raise ValueError(
            f"The options of {ast.unparse(call)} must not depend on columns: {error}."
        ) from None


def _may_mix_rows(tree: ast.AST, context: Mapping[str, Any]) -> bool:
    if not isinstance(tree, ast.Call):
        is_known = isinstance(tree, _ROW_WISE_NODES) and not isinstance(tree, ast.MatMult)
        return not is_known or any(_may_mix_rows(n, context) for n in ast.iter_child_nodes(tree))
    function, name = find_function(tree, context), ast.unparse(tree.func)
    if is_stateful(function):
        return _may_mix_rows(tree.args[0], context)
    is_ufunc = isinstance(function, np.ufunc) and not function.signature
    is_row_wise = is_ufunc or (name in _ROW_WISE_FUNCTIONS and name not in context)
    return not is_row_wise or any(_may_mix_rows(n, context) for n in [*tree.args, *tree.keywords])


def is_numeric(dtype: Any) -> bool:
    return pd.api.types.is_numeric_dtype(dtype)


@dataclass(frozen=True)
class ExpressionReader:
    """Evaluates an expression on blocks whose features at `indices` are its columns."""

    expression: Expression
    context: Mapping[str, Any]
    indices: tuple[int, ...]
    dtypes: tuple[Any, ...]
    needs_whole_table: bool

    @classmethod
    def from_dataset(
        cls, expression: Expression, context: Mapping[str, Any], data: Dataset
    ) -> "ExpressionReader":
        names, dtypes = data.reader.X.origin.names or (), get_column_dtypes(data)
        if missing := [name for name in expression.variables.values() if name not in names]:
            raise ValueError(f"The formula needs the columns {missing}, which X lacks.")
        indices = tuple(map(names.index, expression.variables.values()))
        may_mix_rows = (tree := expression.parse()) is not None and _may_mix_rows(tree, context)
        return cls(expression, context, indices, tuple(dtypes[j] for j in indices), may_mix_rows)

    def read_values(self, block: Block) -> Columns:
        """Return the values for a block on the host. Those that are not plain numbers are raw."""
        if self.expression.code is None:
            return take_columns(block.X, self.indices)
        values = self.read_frame(block)
        result = Selection(0, None, values.shape[1], Origin("X", None), tuple(values.dtypes))
        return result.convert(result.take([values], None), slice(None), None)

    def read_frame(self, block: Block) -> pd.DataFrame:
        """Return the result of the expression's code for a block on the host."""
        columns = take_columns(block.X, self.indices)
        triples = zip(
            iterate_columns(columns), self.dtypes, self._format.labels or (), strict=False
        )
        panels = (
            panel.to_numbers(name) if isinstance(panel, RawPanel) and is_numeric(dtype) else panel
            for panel, dtype, name in triples
        )
        table = self._format.convert_columns(Columns(tuple(panels)))
        if self.needs_whole_table and not block.is_whole_table and len(table):
            return call_with_row_check(self._evaluate, table, self._format, self._description)
        return self._evaluate(table)

    def read_numbers(self, block: Block) -> Columns:
        panels = self.read_values(block).panels
        name = self._description
        return Columns(tuple(p.to_numbers(name) if isinstance(p, RawPanel) else p for p in panels))

    def create_example(self) -> pd.DataFrame:
        """Return a frame with the columns and dtypes of the values. One column is labeled None."""
        if self.expression.code is None:
            return create_empty_frame(self.dtypes, [None])
        if not self.indices:
            self._evaluate(pd.DataFrame())  # Raises for an unknown name.
            raise ValueError(f"{self._description} uses no column of the data.")
        try:
            return self._evaluate(create_empty_frame(self._format.dtypes, self._format.labels))
        except ValueError:  # Some functions need a row.
            return self._evaluate(self._format.create_example(1))

    @property
    def _description(self) -> str:
        return f"The formula's term {self.expression.name}"

    @property
    def _format(self) -> TableFormat:
        # formulaic's functions need NumPy's numbers, not nullable ones.
        dtypes = tuple(
            np.dtype(np.float64) if is_numeric(dtype) and not isinstance(dtype, np.dtype) else dtype
            for dtype in self.dtypes
        )
        return TableFormat(dtypes, list(self.expression.variables), False)

    def _evaluate(self, table: pd.DataFrame) -> pd.DataFrame:
        columns = {name: _use_nan_for_text(column) for name, column in table.items()}
        names = {**TRANSFORMS, "Q": columns.__getitem__, **self.context, **columns}
        # Read-only, so that a stateful function cannot learn from the rows of one block.
        state: Any = MappingProxyType(self.expression.state)
        try:
            with np.errstate(all="ignore"):  # A row whose result is NaN is dropped and counted.
                values = _convert_to_frame(
                    stateful_eval(self.expression.code or "", names, None, state, None)
                )
        except Exception as error:
            raise ValueError(
                f"{self._description} cannot be evaluated. {type(error).__name__}: {error}"
            ) from error
        if self.indices and len(values) != len(table):
            raise ValueError(f"{self._description} has {len(values)} values for {len(table)} rows.")
        return values


def _use_nan_for_text(column: pd.Series) -> pd.Series:
    """Return text with NaN for NA, so that it compares alike before and after Dask converts it."""
    dtype = column.dtype
    is_text = isinstance(dtype, pd.StringDtype) or (
        isinstance(dtype, pd.ArrowDtype) and dtype.kind == "U"
    )
    return column.astype(pd.StringDtype("pyarrow", np.nan)) if is_text else column


def _convert_to_frame(values: Any) -> pd.DataFrame:
    fields, is_categorical = None, False
    if isinstance(values, FactorValues):
        metadata, values = values.__formulaic_metadata__, values.__wrapped__
        fields, is_categorical = metadata.column_names, metadata.kind is Factor.Kind.CATEGORICAL
    if isinstance(values, dict | pd.DataFrame):
        return pd.DataFrame(values, copy=False).reset_index(drop=True)
    if np.ndim(values) == 2:
        return pd.DataFrame(values, columns=fields, copy=False)
    column = pd.Series(values, dtype="category" if is_categorical else None, copy=False)
    return column.reset_index(drop=True).to_frame().set_axis([None], axis=1)
