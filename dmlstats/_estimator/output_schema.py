"""The columns that an external transformer returns, which lazy results must know in advance."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import pandas as pd

from dmlstats._engine.inputs.table_types import as_table, get_common_dtype, is_dask, is_sparse
from dmlstats._summaries.core.base import NonAdditiveSummary

# Holds a plain tuple on the transformer itself, so that it follows slices and pickles.
_RECORD_ATTRIBUTE = "_dmlstats_output_schema"


class OutputSchema(NamedTuple):
    """A frame has `names`, and a dtype for each column. Any other table has one dtype.

    `is_numbered` says that a frame's columns have pandas' default labels, as after `str.split`.
    """

    column_count: int
    dtypes: tuple[Any, ...]
    names: tuple[str, ...] | None = None
    is_sparse: bool = False
    is_vector: bool = False
    is_numbered: bool = False

    @classmethod
    def from_output(cls, output: Any) -> "OutputSchema":
        table = as_output_table(output)
        if not isinstance(table, pd.DataFrame):
            return cls(table.shape[1], (table.dtype,), None, is_sparse(table), _is_vector(output))
        is_numbered = isinstance(table.columns, pd.RangeIndex) and not _is_vector(output)
        names = tuple(map(str, table.columns))
        return cls(len(names), tuple(table.dtypes), names, False, _is_vector(output), is_numbered)

    @property
    def column_dtypes(self) -> tuple[Any, ...]:
        return self.dtypes if self.names is not None else self.dtypes * self.column_count

    def describe_columns(self) -> str:
        return f"{self.column_count} columns" if self.names is None else f"{self.names!r:.200}"


def _is_vector(output: Any) -> bool:
    if isinstance(output, list):
        return not (output and isinstance(output[0], list | tuple))
    return getattr(output, "ndim", 2) == 1


def as_output_table(output: Any) -> Any:
    """Return a step's result as a two-dimensional table in memory."""
    table = as_table(output, "X")
    table = table.compute() if is_dask(table) else table
    if table.ndim == 2:
        return table
    return table.to_frame() if isinstance(table, pd.Series) else table[:, None]


def create_varying_columns_error(
    description: object, first: OutputSchema, second: OutputSchema
) -> ValueError:
    return ValueError(
        f"{description} returns {first.describe_columns()} or {second.describe_columns()}, "
        "depending on the rows. A step that runs on blocks must return the same columns for any "
        "rows. Use an encoder, or compute the columns beforehand."
    )


@dataclass(frozen=True)
class ObservedSchema(NonAdditiveSummary):
    """The schema that holds the output of every block, or None without rows."""

    description: str
    schema: OutputSchema | None

    @classmethod
    def _merge_local(cls, summaries: Sequence[Self]) -> Self:
        if not (schemas := [summary.schema for summary in summaries if summary.schema]):
            return summaries[0]
        description = summaries[0].description
        widest = max(schemas, key=lambda schema: schema.column_count)
        for schema in schemas:
            is_equal = (schema.column_count, schema.names) == (widest.column_count, widest.names)
            if not (is_equal or (schema.is_numbered and widest.is_numbered)):
                raise create_varying_columns_error(description, schema, widest)
        dtype_sets = (
            {schema.dtypes[index] for schema in schemas if index < len(schema.dtypes)}
            for index in range(len(widest.dtypes))
        )
        dtypes = tuple(
            get_common_dtype(dtypes) if len(dtypes) > 1 else dtypes.pop() for dtypes in dtype_sets
        )
        return cls(description, widest._replace(dtypes=dtypes))


def set_recorded_schema(step: Any, schema: OutputSchema | None) -> None:
    vars(step).pop(_RECORD_ATTRIBUTE, None)
    if schema is not None:
        vars(step)[_RECORD_ATTRIBUTE] = tuple(schema)


def get_recorded_schema(step: Any) -> OutputSchema | None:
    """Return the schema that the step's last fit in a composite observed, if any."""
    record = vars(step).get(_RECORD_ATTRIBUTE)
    return record and OutputSchema(*record)


def find_output_names(
    step: Any, input_names: Sequence[str] | None, column_count: int
) -> tuple[str, ...] | None:
    """Return the names for a fitted step's array output. One that keeps the count keeps them."""
    names: Any = input_names
    with suppress(AttributeError, TypeError, ValueError):  # It, or a step in it, has no names.
        names = step.get_feature_names_out(None if hasattr(step, "feature_names_in_") else names)
    return tuple(map(str, names)) if names is not None and len(names) == column_count else None
