import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

from dmlstats._engine.dataset import Dataset


def read_first_column(frame):
    data = Dataset.from_arguments(frame)
    (task,) = data.reader.split_into_blocks(data.tables, None)
    return task.create_block().X.panels[0][:, 0]


@pytest.mark.parametrize("dtype", ["Float32", "Int16", "double[pyarrow]", "uint8[pyarrow]"])
def test_nullable_numbers_are_read_in_place_unless_they_have_nulls(dtype):
    frame = pd.DataFrame({"a": [9, 3, 1, None]}, dtype=dtype)
    complete = frame[1:3]
    assert_array_equal(read_first_column(complete), [3, 1])
    assert np.shares_memory(read_first_column(complete), read_first_column(complete))
    assert_array_equal(read_first_column(frame), [9, 3, 1, np.nan])
    assert_array_equal(read_first_column(pd.concat([complete, complete])), [3, 1, 3, 1])
