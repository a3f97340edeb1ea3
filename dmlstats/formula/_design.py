"""A fitted formula: its factors and their codings, and the transforms that give its matrix.

Three transforms follow one another: `FactorEvaluation`, `drop_incomplete_rows`, `MatrixAssembly`.
"""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import reduce
from itertools import accumulate
from typing import Any

import numpy as np

from dmlstats._engine.dataset import Dataset
from dmlstats._engine.inputs.column_ops import (
    RawPanel,
    iterate_columns,
    move_to_host,
    panel_to_keys,
    take_columns,
)
from dmlstats._engine.inputs.column_selection import Selection
from dmlstats._estimator.base import DERIVED_TABLE
from dmlstats._estimator.nested import LIVE_BLOCK_COPIES
from dmlstats._solvers.preprocessing.category_encoding import create_category_codes
from dmlstats._summaries.core.block import Block, Keys, Origin, describe_partition
from dmlstats._summaries.core.row_subsets import take_rows
from dmlstats.devices.columns import Columns
from dmlstats.devices.csr_view import SparsePanel
from dmlstats.formula._expressions import Expression, ExpressionReader

FLOAT64 = np.dtype(np.float64)


@dataclass(frozen=True)
class FittedFactor:
    """An expression whose values are labels, or else `column_count` columns of numbers.

    `levels` has the labels that a term codes. A fixed effect needs none.
    """

    expression: Expression
    is_categorical: bool
    column_count: int
    levels: np.ndarray | None = None


@dataclass(frozen=True)
class Coding:
    """The columns that factor number `factor` contributes to a term, of which there are `count`.

    For labels, `table` has a row for each level: its values or, if it has one dimension, the index
    of its indicator column or -1.
    """

    factor: int
    count: int
    table: np.ndarray | None = None

    @property
    def is_indicator(self) -> bool:
        return self.table is not None and self.table.ndim == 1


@dataclass(frozen=True)
class Design:
    """Each of `terms` is the product of its codings' columns, with the first varying fastest.

    The matrix has the columns `names`: the terms', and then the labels of each of `fixed_effects`,
    which lists factors by index.
    """

    target: Expression
    factors: list[FittedFactor]
    terms: list[list[Coding]]
    fixed_effects: list[list[int]]
    names: list[str]
    has_intercept: bool
    is_sparse: bool

    def to_fields(self) -> dict[str, Any]:
        """Return the design as builtins and arrays, for a stored model."""
        return asdict(self)

    @classmethod
    def from_fields(cls, fields: Mapping[str, Any]) -> "Design":
        factors = [
            FittedFactor(**{**factor, "expression": Expression(**factor["expression"])})
            for factor in fields["factors"]
        ]
        terms = [[Coding(**coding) for coding in term] for term in fields["terms"]]
        target = Expression(**fields["target"])
        return cls(**{**fields, "target": target, "factors": factors, "terms": terms})

    def list_columns(self, with_target: bool) -> set[str]:
        expressions = [factor.expression for factor in self.factors] + [self.target] * with_target
        return {name for expression in expressions for name in expression.variables.values()}


@dataclass(frozen=True)
class FactorEvaluation:
    """Replaces the features by the factors' values, and puts any target before the offset."""

    factors: Sequence[FittedFactor]
    readers: Sequence[ExpressionReader]
    target: ExpressionReader | None
    elements_per_row: int = 0

    @classmethod
    def from_dataset(
        cls,
        factors: Sequence[FittedFactor],
        target: Expression | None,
        context: Mapping[str, Any],
        data: Dataset,
    ) -> "FactorEvaluation":
        readers = [ExpressionReader.from_dataset(f.expression, context, data) for f in factors]
        if target is None:
            return cls(factors, readers, None)
        return cls(factors, readers, ExpressionReader.from_dataset(target, context, data))

    @property
    def needs_whole_table(self) -> bool:
        return any(reader.needs_whole_table for reader in (*self.readers, self.target) if reader)

    def limit_block_size(self, design: Design) -> "FactorEvaluation":
        """Return the evaluation with blocks that are short enough for the matrix of `design`."""
        width = count_stored_values(design.terms) if design.is_sparse else len(design.names)
        return replace(self, elements_per_row=LIVE_BLOCK_COPIES * width)

    def __call__(self, block: Block) -> Block:
        block, panels = move_to_host(block), list[Any]()
        for factor, reader in zip(self.factors, self.readers, strict=True):
            values = (reader.read_values if factor.is_categorical else reader.read_numbers)(block)
            if values.n_columns != factor.column_count:
                raise ValueError(
                    f"The formula's term {factor.expression.name} has {values.n_columns} or "
                    f"{factor.column_count} columns, depending on the rows."
                )
            panels += values.panels
        names = tuple(f.expression.name for f in self.factors for _ in range(f.column_count))
        y = self.target.read_numbers(block).hstack(block.y) if self.target else block.y
        origins = Origin("X", names), Origin("y", None)
        X = Columns(tuple(panels) or (np.empty((block.X.n_rows, 0)),))
        return replace(block, X=X, y=y, dtype=FLOAT64, origins=origins)


def count_stored_values(terms: Sequence[Sequence[Coding]]) -> int:
    """Return the most values that a row of the sparse matrix has."""
    return sum(int(np.prod([c.count for c in term if not c.is_indicator])) for term in terms)


def find_complete_rows(block: Block) -> np.ndarray | None:
    """Return the indices of the rows without a missing value, or None if that is all of them."""
    masks = []
    for panel in block.columns.panels:
        if isinstance(panel, RawPanel):
            if (keys := panel.to_keys("a factor")).has_missing_labels():
                masks.append(keys.codes < 0)
        elif panel.dtype.kind == "f" and np.isnan(panel.min(initial=0)):
            masks.append(np.isnan(panel).any(axis=1))
    return np.flatnonzero(~reduce(np.logical_or, masks)) if masks else None


def select_rows(block: Block, rows: np.ndarray | None) -> Block:
    if rows is None:
        return block
    keys = tuple(replace(key, codes=key.codes[rows]) for key in block.keys)
    return replace(take_rows(block, rows), keys=keys, row_offset=block.row_offset)


def drop_incomplete_rows(block: Block) -> Block:
    return select_rows(block, find_complete_rows(block))


def list_factor_starts(factors: Sequence[FittedFactor]) -> list[int]:
    """Return each factor's first column in the result of `FactorEvaluation`."""
    return list(accumulate((factor.column_count for factor in factors), initial=0))


@dataclass(frozen=True)
class MatrixAssembly:
    """Replaces the factors' values by the matrix. `has_labels` makes a target of 0 and 1 a key."""

    design: Design
    has_labels: bool

    def describe(self, data: Dataset, has_target: bool) -> Any:
        """Return the reader that describes the result, for blocks that `data` reads."""
        design, source = self.design, data.reader
        label_count, names = len(design.fixed_effects), tuple(design.names)
        dtypes = (FLOAT64,) * (len(names) - label_count) + (np.dtype(object),) * label_count
        X = Selection(
            DERIVED_TABLE, None, len(names), Origin("X", names), dtypes if label_count else None
        )
        target = Selection(DERIVED_TABLE, None, 1, Origin("y", (design.target.name,)))
        y = target if has_target and not self.has_labels else None
        keys = (target,) * self.has_labels + source.keys
        return replace(source, X=X, y=y, keys=keys, dtype=FLOAT64)

    def __call__(self, block: Block) -> Block:
        design, starts, values = self.design, list_factor_starts(self.design.factors), list[Any]()
        for factor, start in zip(design.factors, starts, strict=False):
            columns = take_columns(block.X, range(start, start + factor.column_count))
            is_coded = factor.levels is not None
            values.append(_find_levels(factor, columns, block) if is_coded else columns)
        panels = [panel for term in design.terms for panel in _assemble_term(term, values)]
        if not design.is_sparse:
            panels = list(Columns(tuple(panels)).to_dense().panels)
        panels += [
            _combine_labels([take_columns(block.X, [starts[j]]).panels[0] for j in effect], block)
            for effect in design.fixed_effects
        ]
        X = Columns(tuple(panels) or (np.empty((block.X.n_rows, 0)),))
        y_names = (design.target.name, "offset")
        origins = Origin("X", tuple(design.names)), Origin("y", y_names)
        if not self.has_labels:
            return replace(block, X=X, origins=origins)
        keys = _convert_to_labels(block.targets.panels[0][:, 0], design.target.name), *block.keys
        return replace(block, X=X, y=None, keys=keys, origins=origins)


def _find_levels(factor: FittedFactor, columns: Columns, block: Block) -> np.ndarray:
    assert factor.levels is not None
    keys = panel_to_keys(columns.panels[0], factor.expression.name, block)
    indices = np.arange(len(factor.levels), dtype=np.int32)
    codes = create_category_codes(factor.levels, indices, -1, "ignore")(keys, block)
    if codes.min(initial=0) < 0:
        is_counted = True if block.weights is None else block.weights > 0
        if (is_unknown := (codes < 0) & is_counted).any():
            label = keys.values[keys.codes[is_unknown][:1]].tolist()[0]
            raise ValueError(
                f"{factor.expression.name} has the value {label!r:.80}"
                f"{describe_partition(block.partition)}, which is not among its "
                f"{len(indices)} levels. Drop those rows, or fit on rows that have it."
            )
    return codes


def _assemble_term(term: Sequence[Coding], values: Sequence[Any]) -> list[Any]:
    """Return the term's panels: one sparse panel if it has indicators, or else dense ones."""
    if not all(coding.count for coding in term):
        return []
    if len(term) == 1 and term[0].table is None:
        return list(values[term[0].factor].panels)
    # The products of the other columns, by their offset from the row's indicator column.
    products: dict[int, Any] = {0: None}
    positions, is_stored, stride = None, None, 1
    for coding in term:
        source = values[coding.factor]
        if coding.table is not None and coding.is_indicator:
            indices = coding.table[source]
            positions = stride * indices if positions is None else positions + stride * indices
            is_stored = indices >= 0 if is_stored is None else is_stored & (indices >= 0)
        else:
            columns = source if coding.table is None else Columns((coding.table[source],))
            products = {
                offset + stride * index: (
                    column if product is None else np.multiply(product, column, dtype=FLOAT64)
                )
                for index, column in enumerate(iterate_columns(columns))
                for offset, product in products.items()
            }
        stride *= coding.count
    if positions is None or is_stored is None:
        return list(products.values())
    rows = np.flatnonzero(is_stored)
    stored = np.ones((len(rows), len(products)))
    for index, product in enumerate(products.values()):
        if product is not None:
            stored[:, index] = product[rows, 0]
    indices = positions[rows, None] + np.array(list(products), np.int32)
    starts = np.append(0, is_stored.cumsum() * len(products))
    return [SparsePanel(stored.ravel(), indices.ravel(), starts, stride)]


def _combine_labels(panels: Sequence[Any], block: Block) -> Any:
    """Return the labels of one factor, or the tuples of those of several."""
    if len(panels) == 1:
        return panels[0]
    keys = [panel_to_keys(panel, "a fixed effect", block) for panel in panels]
    codes = np.zeros(block.X.n_rows, np.int64)
    for key in keys:
        combined = codes * len(key.values) + key.codes
        _, first_rows, codes = np.unique(combined, return_index=True, return_inverse=True)
    labels = zip(*(key.values[key.codes[first_rows]].tolist() for key in keys), strict=True)
    return RawPanel(Keys(codes, np.fromiter(labels, object, len(first_rows)), "a fixed effect"))


def _convert_to_labels(target: np.ndarray, name: str) -> Keys:
    if (is_invalid := (target != 0) & (target != 1)).any():
        raise ValueError(
            f"The target {name} of a binomial model must be 0 or 1, got {target[is_invalid][0]}. "
            "For counts, pass a row for each outcome with the count as sample_weight."
        )
    return Keys(target.astype(np.intp), np.array([0, 1]), f"the target {name}")
