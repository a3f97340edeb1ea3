import os
from functools import partial

import numpy as np

from dmlstats._engine.dataset import Dataset
from dmlstats._summaries.core.base import NonAdditiveSummary
from tests.input_formats import make_dask_array


class Addresses(NonAdditiveSummary):
    """The process and the address of each copy of an array."""

    def __init__(self, pairs):
        self.pairs = pairs

    @classmethod
    def _merge_local(cls, summaries):
        return cls(set().union(*(summary.pairs for summary in summaries)))


def record_address(array, block):
    return Addresses({(os.getpid(), array.ctypes.data)})


def test_a_worker_holds_one_copy_of_the_arrays_of_a_streamed_pass(on_cluster):
    data = Dataset.from_arguments(make_dask_array([1] * 8, np.ones((8, 2))))
    pairs = data.run(lambda rows: rows.reduce(partial(record_address, np.ones(1000)))).pairs
    assert len(pairs) == len({pid for pid, _ in pairs})
