"""Building blocks for distributed algorithms that run as one rank per worker.

`run` calls a function on every rank with that rank's parts of each collection, as a `Matrix`. The
other functions are for use inside it. Every rank calls them in the same order, with the same
arguments.
"""

from dmlstats.opg._elementwise import divide_skip_zero, mean_add, mean_center, multiply
from dmlstats.opg._gather import (
    all_gather,
    all_gather_part,
    allreduce_single_sum,
    format_matrix,
    gather,
    gather_part,
    reduce_single_sum,
)
from dmlstats.opg._matrix import Layout, Matrix, PartDescriptor, RankSize
from dmlstats.opg._run import run
from dmlstats.opg._solve import eig_dc, eig_jacobi, lstsq_eig, svd_eig
from dmlstats.opg._statistics import (
    col_norm2,
    cov,
    gemm,
    mean,
    mean_squared_error,
    mm_ata,
    mv_atb,
    var,
)
from dmlstats.opg._storage import allocate, deallocate, randomize, reset

__all__ = [
    "Layout", "Matrix", "PartDescriptor", "RankSize", "all_gather", "all_gather_part", "allocate",
    "allreduce_single_sum", "col_norm2", "cov", "deallocate", "divide_skip_zero", "eig_dc",
    "eig_jacobi", "format_matrix", "gather", "gather_part", "gemm", "lstsq_eig", "mean", "mean_add",
    "mean_center", "mean_squared_error", "mm_ata", "multiply", "mv_atb", "randomize",
    "reduce_single_sum", "reset", "run", "svd_eig", "var",
]  # fmt: skip
