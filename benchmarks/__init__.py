"""Benchmarks of dmlstats against its peers and this machine's limits: `python -m benchmarks -h`."""

import os

# These can pin NumPy to slow kernels. OpenBLAS reads them as it loads, so they must go first.
os.environ.pop("OPENBLAS_CORETYPE", None)
os.environ.pop("OPENBLAS_L2_SIZE", None)
# It would take cores from the first timings. The start-up suite enables it for its own processes.
os.environ.setdefault("DASK_DMLSTATS__BACKGROUND_COMPILATION", "False")
