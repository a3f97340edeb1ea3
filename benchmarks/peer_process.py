"""A second Python process for the peers that do not support this Python or scikit-learn.

`make bench` installs them, and sets their interpreter in PEER_PYTHON. The process imports this
package too. Its Python differs, so functions are sent by name and must be defined at module level.
"""

import atexit
import os
import pickle
import subprocess
import sys
import traceback
import weakref
from collections.abc import Callable
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from itertools import count
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

EXTERNAL_PEERS = ("glum", "intelex")
PEER_PYTHON = os.environ.get("PEER_PYTHON")

_call_ids = count()
# In the main process: the calls that the peer process may drop. In the peer process: its calls.
_released_ids: list[int] = []
_calls: dict[int, Callable[[], Any]] = {}


def drop_unavailable[T](peers: dict[str, T]) -> dict[str, T]:
    """Return `peers`, without the external ones if they have no environment."""
    return {name: peer for name, peer in peers.items() if PEER_PYTHON or name not in EXTERNAL_PEERS}


class ExternalCall:
    """A handle to the call that `build_call(*arguments)` returns in the peer process."""

    def __init__(self, build_call: Callable[..., Callable[[], Any]], *arguments: Any) -> None:
        self._id = next(_call_ids)
        run_in_peer_process(_store_call, self._id, build_call, *arguments)
        weakref.finalize(self, _released_ids.append, self._id)

    def measure(self, timer: Callable[[Callable[[], Any]], Any]) -> Any:
        """Return `timer(call)` from the peer process, so that no transfer is timed."""
        return run_in_peer_process(_measure_call, self._id, timer)


def run_in_peer_process(function: Callable[..., Any], *arguments: Any) -> Any:
    """Return `function(*arguments)`. A fitted model arrives as a namespace of its attributes."""
    process = _start_process()
    released_ids = [_released_ids.pop() for _ in range(len(_released_ids))]
    pickle.dump(released_ids, process.stdin)
    pickle.dump((function, arguments), process.stdin)
    process.stdin.flush()
    result, error_text = pickle.load(process.stdout)
    if error_text:
        raise RuntimeError(f"The peer process raised an exception:\n{error_text}")
    return result


@cache
def _start_process() -> Any:
    if not PEER_PYTHON:
        raise SystemExit("This job needs glum, but PEER_PYTHON is not set. Run it with make bench.")
    script = f"from {__name__} import serve_requests; serve_requests()"
    process = subprocess.Popen(
        [Path(PEER_PYTHON).absolute(), "-W", "ignore", "-c", script],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        cwd=Path(__file__).parents[1],
    )
    atexit.register(process.communicate)
    return process


def serve_requests() -> None:
    """Run functions for the main process until it closes standard input."""
    from benchmarks.timing import wait_until_idle  # That module imports this one.

    # Whatever a library prints goes to standard error, and not into the replies.
    replies = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    # An import inside a warm-up would make the peer look too slow to be timed again.
    for name in filter(find_spec, ["glum", "sklearnex"]):
        import_module(name)
    while sys.stdin.buffer.peek(1):
        for call_id in pickle.load(sys.stdin.buffer):
            del _calls[call_id]
        function, arguments = pickle.load(sys.stdin.buffer)
        try:
            reply = _export_result(function(*arguments)), None
        except Exception:
            reply = None, traceback.format_exc()
        wait_until_idle()
        pickle.dump(reply, replies)
        replies.flush()
        del function, arguments, reply


def _store_call(call_id: int, build_call: Callable[..., Any], *arguments: Any) -> None:
    _calls[call_id] = build_call(*arguments)


def _measure_call(call_id: int, timer: Callable[..., Any]) -> Any:
    return timer(_calls[call_id])


def _export_result(result: Any) -> Any:
    """Replace each model with its numeric fitted attributes, which load without its library."""
    if isinstance(result, tuple):
        return tuple(map(_export_result, result))
    if not hasattr(result, "fit"):
        return result
    names = (name for name in dir(result) if name.endswith("_") and not name.startswith("_"))
    values = {name: getattr(result, name, None) for name in names}
    numeric_types = np.ndarray | np.number | int | float
    return SimpleNamespace(
        **{name: value for name, value in values.items() if isinstance(value, numeric_types)}
    )
