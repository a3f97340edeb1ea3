"""Collective operations between the ranks of a distributed algorithm.

A rank is one call of a function on one Dask worker, or in this process when there is no cluster.
Inside it, `current()` returns the `Communicator`. Importing this package does not import
`distributed`; `dmlstats.collectives.gang`, which starts ranks on a cluster, does.
"""

from dmlstats.collectives._communicator import Communicator, Work
from dmlstats.collectives._context import (
    current,
    inside_rank,
    run_single_rank,
    single_rank_communicator,
)
from dmlstats.collectives._errors import CollectiveMismatchError, RankAbortedError, RankLostError
from dmlstats.collectives._packing import ReduceOp

__all__ = [
    "CollectiveMismatchError",
    "Communicator",
    "RankAbortedError",
    "RankLostError",
    "ReduceOp",
    "Work",
    "current",
    "inside_rank",
    "run_single_rank",
    "single_rank_communicator",
]
