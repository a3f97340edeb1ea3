"""scikit-learn's parameters `n_jobs` and `verbose`, applied to our threads and progress bar."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any, cast

import numpy as np

from dmlstats._engine.core.progress import request_progress_bar
from dmlstats._engine.core.resources import limit_threads
from dmlstats._validation import is_integer, make_argument_error


@contextmanager
def apply_resource_parameters(n_jobs: Any, verbose: Any, owner_name: str) -> Iterator[None]:
    """Validate both parameters, and apply them to the work that this thread starts.

    The workers of a cluster use their own thread counts.
    """
    if n_jobs is not None and not (is_integer(n_jobs, np.iinfo(np.int64).min) and n_jobs):
        name = f"The 'n_jobs' parameter of {owner_name}"
        raise make_argument_error(n_jobs, name, "None or a nonzero integer")
    if not (isinstance(verbose, bool | np.bool_) or is_integer(verbose, 0)):
        name = f"The 'verbose' parameter of {owner_name}"
        raise make_argument_error(verbose, name, "a boolean or a non-negative integer")
    with limit_threads(n_jobs), request_progress_bar(bool(verbose)):
        yield


def with_resource_parameters[F: Callable[..., Any]](method: F) -> F:
    """Decorate a method to run with its estimator's `n_jobs` and `verbose`, if it has them."""

    @wraps(method)
    def run_method(self: Any, *arguments: Any, **options: Any) -> Any:
        n_jobs, verbose = getattr(self, "n_jobs", None), getattr(self, "verbose", 0)
        with apply_resource_parameters(n_jobs, verbose, type(self).__name__):
            return method(self, *arguments, **options)

    return cast(F, run_method)
