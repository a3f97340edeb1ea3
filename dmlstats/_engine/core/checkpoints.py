"""Checkpoints, from which an algorithm on workers resumes after one of them is lost."""

import pickle
import time
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakSet

from dmlstats._engine.core.tokenize import compute_token

# A save takes a round trip to the scheduler, which is longer than a small pass.
_SAVE_INTERVAL_SECONDS = 0.5


@dataclass
class CheckpointStore:
    """The pickled values that earlier launches saved, and the function that saves another."""

    saved: Mapping[str, bytes]
    send: Callable[[str, bytes], None]
    live_checkpoints: WeakSet[Any] = field(default_factory=WeakSet)


# None unless the algorithm runs on a worker, since elsewhere it outlives every worker.
CHECKPOINT_STORE: ContextVar[CheckpointStore | None] = ContextVar("checkpoint store", default=None)


class Checkpoint:
    """A list of values that outlives the workers, until the fit ends.

    `inputs` must include everything on which the values depend, except for the source data.
    """

    def __init__(self, *inputs: Any) -> None:
        self._store = CHECKPOINT_STORE.get()
        self._last_save_time = time.monotonic()
        if self._store:
            self._token = compute_token(inputs)
            self._store.live_checkpoints.add(self)

    @property
    def is_due(self) -> bool:
        """Whether the last save is old enough that another adds a negligible cost.

        The interval grows with the number of live checkpoints, so that all share one save rate.
        """
        age, store = time.monotonic() - self._last_save_time, self._store
        return bool(store and age >= _SAVE_INTERVAL_SECONDS * len(store.live_checkpoints))

    def save(self, value: Any, index: int = 0) -> None:
        """Set the value at `index`. A model that grows saves only its newest part."""
        if self._store:
            self._store.send(f"{self._token}-{index}", pickle.dumps(value))
            self._last_save_time = time.monotonic()

    def load(self) -> list[Any]:
        """Return the values that earlier launches of this fit saved, from index 0."""
        values: list[Any] = []
        while self._store and (pickled := self._store.saved.get(f"{self._token}-{len(values)}")):
            values.append(pickle.loads(pickled))
        return values
