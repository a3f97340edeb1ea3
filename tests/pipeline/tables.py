"""A small table with text, missing values and rare categories, in several frame formats."""

import numpy as np
import pandas as pd

from tests.input_formats import make_dask_frame, make_ragged_lengths

NUMBERS, LABELS = ["height", "age"], ["tree", "soil", "plot"]


def make_tree_table(row_count=200, seed=0):
    rng = np.random.default_rng(seed)
    table = pd.DataFrame(
        {
            "height": np.where(rng.random(row_count) < 0.1, np.nan, rng.normal(20, 5, row_count)),
            "tree": rng.choice(["oak", "elm", "ash", "yew"], row_count, p=[0.5, 0.3, 0.17, 0.03]),
            "age": rng.integers(1, 90, row_count),
            "soil": pd.Series(rng.choice(["clay", "sand", "peat"], row_count)).where(
                rng.random(row_count) > 0.15
            ),
            "plot": rng.integers(0, 12, row_count) * 10,
            "note": "unused",
        }
    )
    y = table["age"] / 10 + (table["tree"] == "oak") + rng.normal(size=row_count)
    return table.assign(y=y).set_axis(np.arange(row_count)[::-1] * 2)


def to_dask_frame(table):
    return make_dask_frame(make_ragged_lengths(len(table)), table)


def to_categorical_dask_frame(table):
    """Return a Dask frame whose partitions have different categories."""
    return to_dask_frame(table).astype(dict.fromkeys({*LABELS} & {*table.columns}, "category"))


FRAME_FORMATS = {
    "NumPy types": lambda table: table,
    "objects": lambda table: table.astype(
        dict.fromkeys({"tree", "soil", "note"} & {*table}, object)
    ),
    "nullable": lambda table: table.convert_dtypes(),
    "Arrow": lambda table: table.convert_dtypes(dtype_backend="pyarrow"),
    "Dask": to_dask_frame,
    "Dask, categoricals": to_categorical_dask_frame,
}
