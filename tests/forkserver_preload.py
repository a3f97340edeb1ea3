"""Imports of the fork server that starts the tests' workers, which saves seconds per worker."""

import gc

import dask.array
import dask.dataframe  # noqa: F401
import numpy as np
import pytest  # noqa: F401

import dmlstats.collectives.gang
import dmlstats.linear_model
import dmlstats.opg
import dmlstats.stats

dmlstats.stats.mean(np.ones((2, 2)))  # Numba initializes at the first kernel call.
gc.freeze()
