"""The definition of a benchmark job."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from benchmarks.data import JobInput, Moments, Shape, Table

CANDIDATE = "dmlstats"

Implementation = Callable[[JobInput], Any]


@dataclass(frozen=True)
class Job:
    """One task: its implementations, its reference result and its minimum cost."""

    candidate: Implementation
    peers: dict[str, Implementation]
    operations: Callable[[Shape], float]
    # The reference result: from float64 moments, or if they do not suffice, from the arrays.
    reference: Callable[[Moments], Any] | None = None
    exact: Callable[[JobInput], Any] | None = None
    # Converts the generated arrays to this job's input, such as class labels for y.
    prepare: Callable[[JobInput], JobInput] = lambda data: data
    # How many times faster than the fastest peer the job must be, in memory.
    speedup: float = 2
    # The tolerance of an iterative solver, which replaces that of a direct one.
    tolerance: float | None = None
    # The shapes to use when the command line names none, for a job whose peers are very slow.
    shapes: tuple[str, ...] = ()
    dask_peers: dict[str, Implementation] = field(default_factory=dict)
    frame_peers: dict[str, Implementation] = field(default_factory=dict)
    # Converts a result to the numbers that are compared.
    extract_values: Callable[[Any], NDArray] = np.asarray
    # The small dense problem that ends the job.
    solve: Callable[[Moments], Any] | None = None
    # Values that are read or written for each row, given the column count of X.
    values_per_row: Callable[[int], int] = lambda p: p
    # If set, the models are fitted beforehand, and only this method is timed.
    method: str | None = None
    # If set, X is a CSR matrix with about this many values in a row. `operations` and
    # `values_per_row` then get that number as the column count.
    sparse: int | None = None

    def for_method(self, method: str, **changes: Any) -> "Job":
        """Return the job of calling a method of the models that this job fits."""
        return replace(
            self, **{"method": method, "extract_values": np.asarray, "solve": None, **changes}
        )

    def bind_calls(
        self, data: JobInput, peers: dict[str, Implementation]
    ) -> dict[str, Callable[[], Any]]:
        """Return the calls to time, dmlstats's first."""
        implementations = {CANDIDATE: self.candidate, **peers}
        return {
            name: self.bind(implementation, data)
            for name, implementation in implementations.items()
        }

    def bind(self, implementation: Implementation, data: JobInput) -> Callable[[], Any]:
        """Return one implementation's call to time."""
        if not self.method:
            return partial(implementation, data)
        return partial(getattr(implementation(data.head()), self.method), data.X)

    def build_table_error_function(self, table: Table, data: JobInput) -> Callable[[Any], float]:
        """Call `build_error_function`. A job with `exact` skips the moments, which may not fit."""
        return self.build_error_function(None if self.exact else table.moments, data)

    def build_error_function(
        self, moments: Moments | None, data: JobInput | None = None
    ) -> Callable[[Any], float]:
        """Return a function that computes a result's error, relative to the largest expected value.

        A job with a `method` or `exact` needs `data`, as arrays. A method is checked on evenly
        spaced rows.
        """
        rows = slice(None)
        if self.exact:
            expected = self.extract_values(self.exact(data))
        elif self.method:
            rows = slice(None, None, 1 + moments.n // 10_000)
            model = self.reference(Moments.from_blocks(data.head().blocks()))
            expected = self.extract_values(
                getattr(model, self.method)(data.X[rows].astype(np.float64))
            )
        else:
            expected = self.extract_values(self.reference(moments))

        def compute_error(result: Any) -> float:
            actual = self.extract_values(result[rows] if self.method and not self.exact else result)
            return float(np.abs(actual - expected).max() / np.abs(expected).max())

        return compute_error
