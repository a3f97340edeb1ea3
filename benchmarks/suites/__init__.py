"""The suites. Each measures one execution mode, and prints one table."""

from benchmarks.suites import (
    boosting,
    dask_arrays,
    flights,
    gpu,
    gpu_trees,
    growth,
    memory,
    out_of_core,
    queries,
    ranks,
    scaling,
    solvers,
    startup,
    sweep,
    text,
    threads,
)

SUITES = {
    "memory": memory.run,
    "solvers": solvers.run,
    "dask": dask_arrays.run,
    "out-of-core": out_of_core.run,
    "queries": queries.run,
    "flights": flights.run,
    "text": text.run,
    "startup": startup.run,
    "ranks": ranks.run,
    "scaling": scaling.run,
    "growth": growth.run,
    "sweep": sweep.run,
    "boosting": boosting.run,
    "threads": threads.run,
    "gpu": gpu.run,
    "gpu-trees": gpu_trees.run,
}
DEFAULT_SUITES = [
    name
    for name in SUITES
    if name not in {"solvers", "boosting", "growth", "threads", "gpu", "gpu-trees"}
]
