"""Calls a method of an estimator from another library on a block."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from dmlstats._engine.inputs.arrow_conversion import Library, convert_from_pandas
from dmlstats._engine.inputs.column_selection import Selection
from dmlstats._estimator.output_schema import (
    OutputSchema,
    as_output_table,
    create_varying_columns_error,
)
from dmlstats._estimator.row_dependence import call_with_row_check
from dmlstats._estimator.table_format import TableFormat
from dmlstats._summaries.core.block import Block, Origin
from dmlstats.devices.columns import Columns


@dataclass(frozen=True)
class ExternalMethod:
    """Calls a method of `estimator` on a block, and converts the output that `schema` describes.

    With `may_mix_rows`, a block that is not the whole table is checked for results that depend on
    other rows. With `is_vector`, the method gets the table's only column.
    """

    estimator: Any
    name: str
    input_format: TableFormat
    is_vector: bool
    may_mix_rows: bool
    library: Library
    schema: OutputSchema | None = None

    def __call__(self, block: Block) -> Columns:
        schema = self.schema
        assert schema is not None
        if (row_count := block.X.n_rows) == 0:
            return Columns((np.empty((0, schema.column_count)),))
        table, description = self.input_format.convert_columns(block.X), self.description
        if self.may_mix_rows and not block.is_whole_table:
            output = call_with_row_check(self._compute_table, table, self.input_format, description)
        else:
            output = self._compute_table(table)
        if output.shape[0] != row_count:
            raise ValueError(
                f"{description} returned shape {output.shape} for {row_count} rows. A step must "
                "return one row for each row."
            )
        actual = OutputSchema.from_output(output)
        if actual.column_count != schema.column_count or schema.names not in (None, actual.names):
            raise create_varying_columns_error(description, actual, schema)
        origin = Origin("X", schema.names)
        result = Selection(0, None, schema.column_count, origin, schema.column_dtypes)
        return result.convert(result.take([output], block.partition), slice(None), block.partition)

    @property
    def description(self) -> object:
        return _Description(self.estimator)

    def prepare_input(self, table: Any) -> Any:
        if not isinstance(table, pd.DataFrame):
            return table[:, 0] if self.is_vector else table
        return convert_from_pandas(table.iloc[:, 0] if self.is_vector else table, self.library)

    def create_example(self, row_count: int = 1) -> Any:
        return self.prepare_input(self.input_format.create_example(row_count))

    def find_example_schema(self) -> OutputSchema | None:
        """Return the schema for a synthetic row or else for none, or None if both fail."""
        for row_count in (1, 0):
            # The function is the user's, and the row may be invalid for it.
            with suppress(Exception), np.errstate(all="ignore"):
                method = getattr(self.estimator, self.name)
                return OutputSchema.from_output(method(self.create_example(row_count)))
        return None

    def _compute_table(self, table: Any) -> Any:
        output = as_output_table(getattr(self.estimator, self.name)(self.prepare_input(table)))
        schema = self.schema
        assert schema is not None
        if schema.is_numbered and isinstance(output, pd.DataFrame):
            # Other rows have more fields, so a call on all the rows would pad these.
            for index in range(output.shape[1], schema.column_count):
                output[index] = pd.Series(index=output.index, dtype=schema.dtypes[index])
        return output


@dataclass(frozen=True)
class _Description:
    """Formats an estimator only for an error, since its `repr` takes milliseconds."""

    estimator: Any

    def __str__(self) -> str:
        return f"{self.estimator!r:.80}"
