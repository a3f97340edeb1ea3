"""The progress bar. Executors only update counters, which a separate thread polls and draws."""

from __future__ import annotations

import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, TextIO

from dmlstats._settings import get_boolean_setting
from dmlstats.devices.cpu.kernel_cache import is_compiling

_DELAY_SECONDS = 2.0
_REDRAW_SECONDS = 0.3
_FORMAT = "{desc} {percentage:3.0f}%|{bar}| {n:.0f}/{total} {unit} [{elapsed}{postfix}]"
_UNKNOWN_TOTAL_FORMAT = "{desc}: {n:.0f} batches [{elapsed}{postfix}]"


@dataclass
class Progress:
    """The counters of a fit. If it runs in other processes, `refresh` fetches them."""

    passes: int = 0
    total: int = 1
    done: float = 0
    loss: float | None = None
    refresh: Callable[[Progress], None] | None = None
    is_shown: bool = False
    unit: str = "partitions"

    def start_pass(self, requests: Sequence[Any], n_partitions: int) -> None:
        losses = [request.loss for request in requests if request.loss is not None]
        self.passes, self.total, self.done = self.passes + 1, n_partitions, 0
        self.loss, self.unit = min(losses, default=self.loss), "partitions"


_current_progress: ContextVar[Progress] = ContextVar("progress")
_is_verbose = ContextVar("is_verbose", default=False)


def get_current_progress() -> Progress:
    return _current_progress.get(None) or Progress()


@contextmanager
def request_progress_bar(is_verbose: bool) -> Iterator[None]:
    """If `is_verbose`, show the bar as if the `progress` setting were true."""
    token = _is_verbose.set(is_verbose or _is_verbose.get())
    try:
        yield
    finally:
        _is_verbose.reset(token)


@contextmanager
def show_progress_bar() -> Iterator[None]:
    """Set the current `Progress`, and draw it if the block runs for `_DELAY_SECONDS`."""
    stream = _select_stream()
    token = _current_progress.set(progress := Progress(is_shown=stream is not None))
    try:
        with nullcontext() if stream is None else _draw_in_thread(progress, stream):
            yield
    finally:
        _current_progress.reset(token)


@contextmanager
def _draw_in_thread(progress: Progress, stream: TextIO) -> Iterator[None]:
    from dmlstats._engine.core.resources import get_default_client  # It imports this module.

    finished, draw_lock, bars = threading.Event(), threading.Lock(), list[Any]()
    arguments = progress, stream, finished, draw_lock, bars, get_default_client()
    threading.Thread(target=_draw_until_finished, args=arguments, daemon=True).start()
    try:
        yield
    finally:
        # The thread is not joined: it may be waiting for an unresponsive worker.
        with draw_lock:
            finished.set()
            for bar in bars:
                bar.close()


def _select_stream() -> TextIO | None:
    """Return the stream to draw on, or None. Only the main thread draws, to avoid overlaps."""
    setting = _is_verbose.get() or get_boolean_setting("progress")
    if setting is False or threading.current_thread() is not threading.main_thread():
        return None
    if type(sys.stdout).__module__.startswith("ipykernel."):
        return sys.stdout  # A notebook shows the error stream in red.
    return sys.stderr if setting or (sys.stderr is not None and sys.stderr.isatty()) else None


def _draw_until_finished(
    progress: Progress,
    stream: TextIO,
    finished: threading.Event,
    draw_lock: Any,
    bars: list[Any],
    client: Any,
) -> None:
    start_time, interval = time.time(), _DELAY_SECONDS
    while not finished.wait(interval):
        from tqdm import tqdm

        interval = _REDRAW_SECONDS
        compiles = is_compiling()
        with suppress(Exception):  # The fit itself reports a cluster's errors.
            if refresh := progress.refresh:
                refresh(progress)
            if client is not None and not compiles:
                compiles = any(client.run(is_compiling, on_error="ignore").values())
        with draw_lock:
            if finished.is_set():
                return
            name = f"dmlstats, pass {max(progress.passes, 1)}"
            if not bars:
                bars.append(tqdm(None, name, progress.total, False, stream, bar_format=_FORMAT))
            bar = bars[0]
            bar.start_t, bar.desc, bar.total = start_time, name, progress.total
            bar.n, bar.unit = min(progress.done, progress.total or progress.done), progress.unit
            bar.bar_format = _FORMAT if progress.total else _UNKNOWN_TOTAL_FORMAT
            loss = "" if progress.loss is None else f"loss {progress.loss:.6g}"
            bar.set_postfix_str("compiling kernels" if compiles else loss)
