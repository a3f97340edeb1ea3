"""A function that many tasks carry, of which each process keeps one copy."""

from collections.abc import Callable
from typing import Any
from uuid import uuid4
from weakref import WeakValueDictionary


class SharedFunction:
    """Calls `function`. Unpickling returns the process's earlier copy, if that is still in use.

    A worker holds a task's arguments as long as its result, and cannot spill them. Copies of a
    pass's arrays for each task that awaits a merge would pause it permanently.
    """

    def __init__(self, function: Callable[..., Any], token: str | None = None) -> None:
        self._function, self._token = function, token or uuid4().hex

    def __call__(self, *arguments: Any) -> Any:
        return self._function(*arguments)

    def __reduce__(self) -> tuple[Any, ...]:
        return _intern_function, (self._function, self._token)

    def __dask_tokenize__(self) -> str:
        return self._token


_functions_by_token: WeakValueDictionary[str, SharedFunction] = WeakValueDictionary()


def _intern_function(function: Callable[..., Any], token: str) -> SharedFunction:
    return _functions_by_token.setdefault(token, SharedFunction(function, token))
