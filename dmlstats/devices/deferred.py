"""Results that stay on the GPU, and checks of them that wait until the end of a pass.

By default a kernel's small results are copied to the host at once, which waits for the GPU. Inside
`defer_results` they stay on the GPU, so that blocks are queued and merged without any wait.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import wraps
from typing import NamedTuple

import numpy as np

from dmlstats.devices.arrays import is_on_gpu
from dmlstats.devices.columns import Array

# A larger condition is reduced at once, so that a pass does not accumulate one flag for each row.
_MAX_STORED_ELEMENTS = 2**16


class Assumption(NamedTuple):
    """An elementwise predicate that should hold on GPU arrays of one shape."""

    predicate: Callable[..., Array]
    operands: tuple[Array, ...]


_assumptions: ContextVar[list[Assumption] | None] = ContextVar("assumptions", default=None)


class AssumptionError(RuntimeError):
    """A deferred condition is false, so the host must not use the results that follow it."""


@contextmanager
def defer_results() -> Iterator[list[Assumption]]:
    """Keep this thread's results on the GPU, and collect the conditions that `assume` receives.

    If any element of a condition is false, the results are invalid: repeat the work without this.
    """
    assumptions: list[Assumption] = []
    token = _assumptions.set(assumptions)
    try:
        yield assumptions
    finally:
        _assumptions.reset(token)


def is_deferring() -> bool:
    return _assumptions.get() is not None


@contextmanager
def _suspend_deferral() -> Iterator[None]:
    verify_assumptions()
    token = _assumptions.set(None)
    try:
        yield
    finally:
        _assumptions.reset(token)


def run_eagerly[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    """Decorate a function that needs its kernels' results on the host, even in a deferred pass."""

    # Class methods are pickled by value, so this must not refer to the context variable itself.
    @wraps(function)
    def eager_function(*arguments: P.args, **options: P.kwargs) -> T:
        if not is_deferring():
            return function(*arguments, **options)
        with _suspend_deferral():
            return function(*arguments, **options)

    return eager_function


def deliver_result(array: Array) -> Array:
    """Return a GPU array as it is inside `defer_results`, and otherwise as a NumPy array."""
    return array.get() if _assumptions.get() is None and is_on_gpu(array) else array


def deliver_scalar[T](value: Array, scalar_type: type[T]) -> T:
    """Do `deliver_result` for a single value, which on the host becomes a `scalar_type`."""
    return value if is_deferring() and is_on_gpu(value) else scalar_type(value)  # type: ignore[call-arg]


def combine_assumptions(assumptions: Sequence[Assumption]) -> Array:
    """Return whether all the assumptions hold, as a value on the GPU if there are any."""
    by_predicate: dict[Callable[..., Array], list[tuple[Array, ...]]] = {}
    for predicate, operands in assumptions:
        by_predicate.setdefault(predicate, []).append(operands)
    conditions = [
        predicate(*map(_concatenate_flat, zip(*calls, strict=True)))
        for predicate, calls in by_predicate.items()
    ]
    return _concatenate_flat(conditions).all() if conditions else True


def _concatenate_flat(arrays: Sequence[Array]) -> Array:
    vectors = [array if array.ndim == 1 else array.ravel() for array in arrays]
    return np.concatenate(vectors) if len(vectors) > 1 else vectors[0]


def verify_assumptions() -> None:
    """Check this thread's pending conditions now, before host code uses what depends on them."""
    if assumptions := _assumptions.get():
        if not combine_assumptions(assumptions):
            raise AssumptionError("A deferred check failed, so the pass must be repeated eagerly.")
        assumptions.clear()


def assume(condition: Array) -> bool:
    """Return whether all elements of a boolean array are true, which is the expected case.

    Inside `defer_results`, a condition on the GPU is recorded and counts as true.
    """
    if not is_on_gpu(condition):
        return bool(condition.all() if isinstance(condition, np.ndarray) else condition)
    if (assumptions := _assumptions.get()) is None:
        return bool((condition if condition.size <= 1024 else condition.all()).get().all())
    flags = condition if condition.size <= _MAX_STORED_ELEMENTS else condition.all()
    assumptions.append(Assumption(_get_condition, (flags,)))
    return True


def _get_condition(condition: Array) -> Array:
    return condition


def assume_elementwise(predicate: Callable[..., Array], *operands: Array) -> bool:
    """Do `assume(predicate(*operands))` for arrays of one shape, which must not change afterward.

    Inside `defer_results`, the predicate runs once on the concatenated operands of many blocks.
    """
    assumptions, first = _assumptions.get(), operands[0]
    if assumptions is None or not is_on_gpu(first) or first.size > _MAX_STORED_ELEMENTS:
        return assume(predicate(*operands))
    assumptions.append(Assumption(predicate, operands))
    return True


def compact_assumptions(assumptions: Sequence[Assumption]) -> list[Assumption]:
    """Return at most one equivalent assumption, which holds none of the operands."""
    return [Assumption(_get_condition, (combine_assumptions(assumptions),))] if assumptions else []
