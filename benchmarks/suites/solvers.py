"""The main solvers on one table, each against its own target."""

import math
from argparse import Namespace
from collections.abc import Iterator
from dataclasses import replace

from benchmarks import report
from benchmarks.data import Shape, Table
from benchmarks.jobs import JOBS
from benchmarks.suites import memory, out_of_core

SHAPE = Shape.parse("3Mx72")
# For each job: the speedup to reach, and the peers to time. Its other peers are slower or wrong.
TARGETS = {
    "pca-close-fit": (3, ["NumPy", "scikit-learn", "intelex"]),
    "var": (2, ["NumPy", "intelex"]),
    "median": (2, ["Polars"]),
    "cov": (math.inf, ["NumPy"]),  # Only the limit sets this target.
    "linear-fit": (3, ["NumPy", "intelex"]),
    "ridge-fit": (3, ["NumPy", "intelex"]),
    "lasso-fit": (35, ["scikit-learn"]),
    "lasso-cv": (80, ["scikit-learn"]),
    "logistic-standard-fit": (8, ["scikit-learn", "intelex"]),
    "poisson-fit": (6, ["scikit-learn, Newton", "glum"]),
    "kmeans-iterations-12": (4, ["scikit-learn", "intelex"]),
}
PARQUET_JOB, PARQUET_GIGABYTES, PARQUET_READ_RATIO = "pca-fit", 3.0, 1.1


def run(options: Namespace) -> None:
    caption = (
        f"{memory.describe_limits(['float32'])} The target is the larger of the fastest peer's "
        "time ÷ the speedup, and limit ÷ 0.8."
    )
    names = options.job or [*TARGETS, PARQUET_JOB]
    report.print_table("Solvers", caption, _measure(names, options))
    if PARQUET_JOB in names:
        parquet = {"job": [PARQUET_JOB], "gigabytes": PARQUET_GIGABYTES}
        out_of_core.run(Namespace(**vars(options) | parquet), PARQUET_READ_RATIO)


def _measure(names: list[str], options: Namespace) -> Iterator[report.Row]:
    jobs = {
        name: replace(
            JOBS[name],
            speedup=speedup,
            peers={p: JOBS[name].peers[p] for p in peers if p in JOBS[name].peers},
        )
        for name, (speedup, peers) in TARGETS.items()
        if name in names
    }
    for shape in options.shape or [SHAPE]:
        for row in memory.measure_jobs(jobs, Table(shape, "float32"), options):
            speedup = jobs[str(row["job"])].speedup
            del row["1.5× limit"]
            yield row | {"speedup": f"{speedup}×" if speedup < math.inf else ""}
