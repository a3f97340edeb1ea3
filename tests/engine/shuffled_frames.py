"""A frame with y = 2a − b, and the Dask operations that shuffle its rows."""

import dask.dataframe as dd
import numpy as np
import pandas as pd

_rng = np.random.default_rng(0)
FRAME = pd.DataFrame(_rng.normal(size=(600, 3)), columns=["a", "b", "unused"])
FRAME = FRAME.assign(key=_rng.integers(40, size=600), y=2 * FRAME.a - FRAME.b)
LOOKUP = pd.DataFrame({"key": np.arange(40), "z": 1.0})

SHUFFLES = {
    "merge": lambda frame: frame.merge(dd.from_pandas(LOOKUP, 3), on="key", broadcast=False),
    "broadcast merge": lambda frame: frame.merge(dd.from_pandas(LOOKUP, 2), broadcast=True),
    "set_index": lambda frame: frame.set_index("key"),
    "sort_values": lambda frame: frame.sort_values("key"),
    "shuffle": lambda frame: frame.shuffle("key"),
    "task shuffle": lambda frame: frame.shuffle("key", shuffle_method="tasks"),
    "staged shuffle": lambda frame: frame.shuffle("key", shuffle_method="tasks", max_branch=2),
    "drop_duplicates": lambda frame: frame.drop_duplicates("a"),
    "groupby": lambda frame: frame.groupby("key").sum(split_out=3),
    "groupby apply": lambda frame: frame.groupby("key", group_keys=False)[["a", "b", "y"]].apply(
        pd.DataFrame.cumsum, meta={"a": float, "b": float, "y": float}
    ),
}
