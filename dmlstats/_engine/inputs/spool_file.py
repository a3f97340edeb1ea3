"""A temporary Arrow file, which holds a table that may not fit in memory."""

import os
import tempfile
import weakref
from collections.abc import Iterable, Sequence
from typing import Any

import dask
import pyarrow

from dmlstats._engine.inputs.arrow_conversion import is_unordered_dictionary


class SpoolFile:
    """An uncompressed file with a record batch for each of `tables`, in Dask's temporary directory.

    It is deleted with this object. An Arrow file has one dictionary for each column, so unordered
    dictionaries, which differ between batches, are stored decoded.
    """

    def __init__(self, schema: pyarrow.Schema, tables: Iterable[pyarrow.Table]) -> None:
        directory = dask.config.get("temporary-directory", None)
        if directory:
            os.makedirs(directory, exist_ok=True)
        descriptor, self.path = tempfile.mkstemp(".arrow", "dmlstats-", directory)
        os.close(descriptor)
        delete_file = weakref.finalize(self, os.remove, self.path)
        self.schema, self.batch_count = schema, 0
        stored_schema = pyarrow.schema(
            field.with_type(field.type.value_type) if is_unordered_dictionary(field.type) else field
            for field in schema
        )
        try:
            with pyarrow.ipc.new_file(self.path, stored_schema) as writer:
                for table in tables:
                    for batch in table.cast(stored_schema).combine_chunks().to_batches():
                        writer.write_batch(batch)
                        self.batch_count += 1
        except BaseException:
            delete_file()  # A traceback would keep it in a notebook.
            raise

    def read_batch(self, index: int, columns: Sequence[str]) -> pyarrow.Table:
        indices = list(map(self.schema.get_field_index, columns))
        options = pyarrow.ipc.IpcReadOptions(included_fields=indices, use_threads=False)
        with pyarrow.OSFile(self.path) as file:
            batch = pyarrow.ipc.open_file(file, options=options).get_batch(index)
        schema = pyarrow.schema(map(self.schema.field, indices))
        return pyarrow.Table.from_batches([batch]).select(columns).cast(schema)

    def open_dataset(self) -> Any:
        """Return an Arrow dataset. It holds the file open, so it outlasts the deletion."""
        from pyarrow import dataset

        file_format = dataset.IpcFileFormat()
        fragment = file_format.make_fragment(pyarrow.OSFile(self.path))
        return dataset.FileSystemDataset([fragment], self.schema, file_format)
