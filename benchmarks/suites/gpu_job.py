"""One row of the GPU benchmark: a public call, the formula of its peers, and its target."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from benchmarks.suites.gpu_inputs import DEFAULT, Layout
from benchmarks.timing import TOLERANCE


def count_gram_operations(row_count: int, column_count: int) -> float:
    return row_count * column_count * (column_count + 1)


@dataclass(frozen=True)
class GpuJob:
    """`call` takes the arrays of `roles`, and `formula` takes a `Library` and then the same arrays.

    With `train`, both get the fitted model before the arrays. The formula on the input's dtype is
    a peer. On float64 copies it is the reference.
    """

    name: str  # The public name, and after a space, what distinguishes this row.
    roles: tuple[str, ...]
    call: Callable[..., Any]
    formula: Callable[..., Any]
    layout: Layout = DEFAULT
    # Converts the result of `call` to what `formula` returns.
    get_answer: Callable[[Any], Any] = lambda result: result
    # Reduces an answer of either to the numbers that are compared. It is not timed.
    summarize_answer: Callable[[Any], Any] = lambda answer: answer
    # Takes a function from roles to arrays, and returns a fitted model. It is not timed.
    train: Callable[..., Any] | None = None
    # The answer has a row for each row of the first array. A sample of them is checked.
    is_per_row: bool = False
    # The allowed error, in place of that of a direct solver on this dtype.
    tolerance: float | None = None
    # If set, the time is this statistic of the durations of the passes, and not the whole call's.
    pass_statistic: Callable[[list[float]], float] | None = None

    # The limit: reads of the input that any method needs, and operations for the first array's
    # shape. Output on the GPU counts as one write.
    read_count: int = 1
    count_operations: Callable[[int, int], float] = lambda row_count, column_count: 0

    # Targets in addition to twice the peer's speed: multiples of the time to move the bytes, and
    # of the limit.
    max_transfer_ratio: float | None = None
    max_limit_ratio: float | None = None

    @property
    def title(self) -> str:
        return ", ".join(filter(None, [self.name, self.layout.label]))

    def get_tolerance(self) -> float:
        return self.tolerance or TOLERANCE[self.layout.dtype]

    def with_layout(self, layout: Layout) -> "GpuJob":
        return replace(self, layout=layout)


BANDWIDTH_BOUND: dict[str, Any] = {"max_transfer_ratio": 1.5}
GRAM_BOUND: dict[str, Any] = {"count_operations": count_gram_operations, "max_limit_ratio": 1.5}
PER_ROW: dict[str, Any] = {"is_per_row": True, **BANDWIDTH_BOUND}
ITERATIVE_TOLERANCE = 1e-4
