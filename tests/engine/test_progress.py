"""Progress bars, and Ctrl-C."""

import io
import os
import re
import signal
import sys
import threading
import time
from functools import partial

import dask
import numpy as np
import pytest

from dmlstats._engine.core.resources import get_default_client
from dmlstats._engine.dataset import Dataset
from dmlstats._summaries.moments.mean_variance import Moments
from dmlstats.devices.cpu.kernel_cache import report_compilation
from tests.dask_clusters import HANG_TIMEOUT_SECONDS, get_scheduler_keys, wait_until
from tests.input_formats import make_dask_array


class FakeTerminal(io.StringIO):
    """A stream that creates `flag_path` once it has received text that matches `pattern`."""

    def __init__(self, is_terminal, flag_path, pattern):
        super().__init__()
        self.isatty, self._flag_path, self._pattern = lambda: is_terminal, flag_path, pattern

    def write(self, text):
        if re.search(self._pattern, text):
            self._flag_path.touch()
        return super().write(text)


def summarize_after_flag(flag_path, timeout, block):
    deadline = time.monotonic() + timeout
    while block.partition == 3 and not flag_path.exists() and time.monotonic() < deadline:
        time.sleep(0.01)
    return Moments.from_block(block)


def run_two_passes(summarize, rows):
    yield from rows.reduce(Moments.from_block)
    return (yield from rows.reduce(summarize, loss=0.125))


@pytest.fixture(params=["lazy", "persisted", "cluster, lazy", "cluster, persisted"])
def lazy_or_persisted(request):
    if "cluster" in request.param:
        request.getfixturevalue("on_cluster")
    return lambda array: array.persist() if "persisted" in request.param else array


@pytest.fixture
def immediate_bar(monkeypatch):
    monkeypatch.setattr("dmlstats._engine.core.progress._DELAY_SECONDS", 0.0)
    monkeypatch.setattr("dmlstats._engine.core.progress._REDRAW_SECONDS", 0.02)


def capture_bar(X, terminal, flag_path, timeout, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(sys, "stderr", terminal)
        Dataset.from_arguments(X).run(
            partial(run_two_passes, partial(summarize_after_flag, flag_path, timeout))
        )
    return terminal.getvalue()


def test_a_bar_shows_passes_partitions_and_loss(
    lazy_or_persisted, immediate_bar, tmp_path, monkeypatch
):
    X, flag_path = lazy_or_persisted(make_dask_array((5,) * 4, np.ones((20, 2)))), tmp_path / "flag"
    terminal = FakeTerminal(True, flag_path, r"pass 2 .* [1-3]/4 partitions .*loss 0\.125")
    with dask.config.set(num_workers=2):  # Dask may start with the partition that waits.
        text = capture_bar(X, terminal, flag_path, HANG_TIMEOUT_SECONDS, monkeypatch)
    assert flag_path.exists(), text[-200:]
    assert text.rstrip("\r").rpartition("\r")[2].isspace()  # The bar is cleared at the end.


def summarize_while_compiling(flag_path, block):
    with report_compilation():
        return summarize_after_flag(flag_path, HANG_TIMEOUT_SECONDS, block)


def test_a_bar_says_that_kernels_are_compiling(
    lazy_or_persisted, immediate_bar, tmp_path, monkeypatch
):
    X, flag_path = lazy_or_persisted(make_dask_array((5,) * 4, np.ones((20, 2)))), tmp_path / "flag"
    monkeypatch.setattr(sys, "stderr", FakeTerminal(True, flag_path, "compiling kernels"))
    Dataset.from_arguments(X).reduce(partial(summarize_while_compiling, flag_path))
    assert flag_path.exists()


@pytest.mark.parametrize(
    ("setting", "is_terminal", "is_shown"),
    [("auto", False, False), (False, True, False), (True, False, True)],
)
def test_the_bar_follows_the_setting_and_the_terminal(
    immediate_bar, tmp_path, monkeypatch, setting, is_terminal, is_shown
):
    X, flag_path = make_dask_array((5,) * 4, np.ones((20, 2))), tmp_path / "flag"
    terminal = FakeTerminal(is_terminal, flag_path, "pass")
    with dask.config.set({"dmlstats.progress": setting}):
        assert (
            bool(
                capture_bar(
                    X, terminal, flag_path, HANG_TIMEOUT_SECONDS if is_shown else 0.3, monkeypatch
                )
            )
            == is_shown
        )


def test_short_work_shows_no_bar(tmp_path, monkeypatch):
    monkeypatch.setattr("dmlstats._engine.core.progress._DELAY_SECONDS", HANG_TIMEOUT_SECONDS)
    flag_path = tmp_path / "flag"
    assert (
        capture_bar(
            np.ones((20, 2)), FakeTerminal(True, flag_path, "pass"), flag_path, 0, monkeypatch
        )
        == ""
    )


def summarize_slowly(log, block):
    with log.open("a") as file:
        file.write(".")
    time.sleep(0.05)
    return Moments.from_block(block)


def run_forever(summarize, uses_cache, rows):
    rows = rows.cache() if uses_cache else rows
    while True:
        yield from rows.reduce(summarize)


@pytest.mark.parametrize("uses_cache", [False, True])
def test_ctrl_c_stops_the_work_everywhere(request, lazy_or_persisted, tmp_path, uses_cache):
    X, log = lazy_or_persisted(make_dask_array((2,) * 60, np.ones((120, 2)))), tmp_path / "log"
    client = get_default_client()

    def interrupt():
        wait_until(log.exists)
        os.kill(os.getpid(), signal.SIGINT)

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(partial(signal.signal, signal.SIGINT, previous))
    threading.Thread(target=interrupt).start()
    with pytest.raises(KeyboardInterrupt):
        Dataset.from_arguments(X).run(
            partial(run_forever, partial(summarize_slowly, log), uses_cache)
        )
    if client:
        wait_until(lambda: "dmlstats-" not in str(get_scheduler_keys(client)))
    assert Dataset.from_arguments(X).run(
        partial(run_two_passes, Moments.from_block)
    ).mean.tolist() == [
        1,
        1,
    ]
    stopped_at = log.stat().st_size
    time.sleep(0.2)
    assert log.stat().st_size == stopped_at < 60
