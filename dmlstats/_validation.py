"""Checks of parameters, whose errors name the parameter and its value.

`check_flags`, `check_options`, `check_positive_integers`, `check_nonnegative` and `check_seed` take
an estimator. The other checks take a function's argument and its name.
"""

from numbers import Integral
from typing import Any

import numpy as np
from numpy.typing import NDArray


class InvalidParameterError(ValueError, TypeError):
    """A parameter has an invalid value or type. It has both base classes, as in scikit-learn."""


def make_argument_error(value: Any, name: str, requirement: str) -> InvalidParameterError:
    return InvalidParameterError(f"{name} must be {requirement}, got {value!r}.")


def make_parameter_error(estimator: object, name: str, requirement: str) -> InvalidParameterError:
    return make_argument_error(*_get_parameter(estimator, name), requirement)


def _get_parameter(estimator: object, name: str) -> tuple[Any, str]:
    """Return the value of the parameter `name`, and its description for an error message."""
    return getattr(estimator, name), f"The {name!r} parameter of {type(estimator).__name__}"


def is_integer(value: Any, min_value: int = 1) -> bool:
    """Return whether `value` is an integer of at least `min_value`. A bool is not."""
    return isinstance(value, Integral) and not isinstance(value, bool) and int(value) >= min_value


def is_in_range(
    value: Any, *, min_value: float = 0, max_value: float = np.inf, max_ndim: int = 1
) -> bool:
    """Return whether `value` is a number, or a nonempty array of them, finite and in the range."""
    array = np.asarray(value)
    if array.dtype.kind not in "iuf" or array.ndim > max_ndim or array.size == 0:
        return False
    return bool((np.isfinite(array) & (array >= min_value) & (array <= max_value)).all())


def check_flag(value: Any, name: str) -> None:
    if not isinstance(value, bool | np.bool_):
        raise make_argument_error(value, name, "True or False")


def check_option(value: Any, name: str, options: tuple[Any, ...]) -> None:
    if np.ndim(value) or value not in options:
        raise make_argument_error(value, name, f"one of {options}")


def check_integer(value: Any, name: str, *, min_value: int = 1, max_value: float = np.inf) -> int:
    """Return `value` as a Python integer, which cannot overflow."""
    if not is_integer(value, min_value) or value > max_value:
        raise make_argument_error(value, name, f"an integer in [{min_value}, {max_value}]")
    return int(value)


def check_numbers(
    value: Any,
    name: str,
    *,
    min_value: float = -np.inf,
    max_value: float = np.inf,
    max_ndim: int = 1,
) -> NDArray[np.float64]:
    """Return a float64 copy of `value`, which must satisfy `is_in_range`."""
    if not is_in_range(value, min_value=min_value, max_value=max_value, max_ndim=max_ndim):
        expected = f"finite numbers with ndim <= {max_ndim}" if max_ndim else "a finite number"
        raise make_argument_error(value, name, f"{expected} in [{min_value}, {max_value}]")
    return np.array(value, dtype=np.float64)


def check_number(
    value: Any, name: str, *, min_value: float = -np.inf, max_value: float = np.inf
) -> float:
    return float(check_numbers(value, name, min_value=min_value, max_value=max_value, max_ndim=0))


def check_flags(estimator: object, *names: str) -> None:
    for name in names:
        check_flag(*_get_parameter(estimator, name))


def check_positive_integers(estimator: object, *names: str) -> None:
    for name in names:
        check_integer(*_get_parameter(estimator, name))


def check_nonnegative(estimator: object, *names: str, max_value: float = np.inf) -> None:
    """Check that each parameter is one finite number from 0 to `max_value`."""
    for name in names:
        check_number(*_get_parameter(estimator, name), min_value=0, max_value=max_value)


def check_options(estimator: object, **options: tuple[Any, ...]) -> None:
    """Check that each parameter named by a keyword has one of the values given for it."""
    for name, values in options.items():
        check_option(*_get_parameter(estimator, name), values)


def check_seed(estimator: object) -> None:
    """Check `random_state`, for an estimator that stores it and draws nothing with it."""
    value, name = _get_parameter(estimator, "random_state")
    if not (value is None or is_integer(value, 0) or isinstance(value, np.random.RandomState)):
        raise make_argument_error(value, name, "None, a non-negative integer or a RandomState")
