"""`dmlstats.precompile`, its workloads, and compilation in the background."""

import subprocess
import sys
import threading
import warnings
from types import SimpleNamespace

import dask
import numpy as np
import psutil
import pytest

import dmlstats
from dmlstats import _precompile, stats
from dmlstats._engine.core import compile_processes, resources
from dmlstats._precompile import workloads
from tests.dask_clusters import wait_until
from tests.estimator.estimator_registry import create_instance, list_public_estimators


def test_every_public_estimator_has_a_workload_or_contains_other_estimators():
    covered = {name.rpartition(".")[2] for name in workloads.list_workloads()}
    for cls in list_public_estimators():
        if cls.__name__ not in covered:
            assert any("__" in key for key in create_instance(cls).get_params()), cls
    assert set(compile_processes.COMMON_WORKLOADS) <= set(workloads.list_workloads())


@pytest.mark.parametrize("name", workloads.list_workloads())
def test_a_workload_runs(name, monkeypatch):
    monkeypatch.setattr(workloads, "_LONG_ROWS", 300)
    with warnings.catch_warnings(action="ignore"):
        workloads.run_workload(name, "float64", covers_all_inputs=True)


def test_names_select_modules_and_members():
    selected = workloads.select_workloads(["stats.var", "decomposition", "decomposition.PCA"])
    assert selected == ["stats.var", "decomposition.PCA", "decomposition.TruncatedSVD"]
    with pytest.raises(ValueError, match="got 'KMeans'"):
        dmlstats.precompile("KMeans")


def test_a_process_fills_the_cache_and_reports_an_error(tmp_path, monkeypatch):
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))
    (tmp_path / "sklearn.py").write_text("raise SystemExit('The script of a user was run.')")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend("")
    commands = ["metrics.mean_pinball_loss float64 frame", "stats.missing float64 all"]
    with pytest.raises(
        RuntimeError, match=r"(?s)'stats.missing float64 all' failed.*AttributeError"
    ):
        compile_processes.run_commands(commands, 1)
    assert list(tmp_path.glob("dmlstats/_sum_pinball_losses-*.nbc"))


@pytest.mark.parametrize("error_type", [KeyboardInterrupt, RuntimeError])
def test_an_interrupt_or_an_error_kills_all_processes(error_type, monkeypatch):
    processes, script = [], "import time; time.sleep(600 * (input() == 'sleep'))"

    def start_process(log):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
        processes.append(process := subprocess.Popen([sys.executable, "-c", script], **pipes))
        return process

    def interrupt_join(thread):
        wait_until(lambda: len(processes) == 2)
        raise KeyboardInterrupt

    monkeypatch.setattr(compile_processes, "_start_process", start_process)
    monkeypatch.setattr(compile_processes, "get_spare_memory", lambda *_: 2**40)
    is_interrupted = error_type is KeyboardInterrupt
    with monkeypatch.context() as patch:
        if is_interrupted:
            patch.setattr(threading.Thread, "join", interrupt_join)
        with pytest.raises(error_type):
            compile_processes.run_commands(["sleep", "sleep" if is_interrupted else "exit"], 2)
    wait_until(lambda: all(process.poll() is not None for process in processes))


def test_a_process_exits_during_a_workload_when_its_parent_is_gone(tmp_path):
    with (tmp_path / "log").open("wb") as log, compile_processes._start_process(log) as process:
        process.stdin.write(b"stats.describe float64 all\n")
        process.stdin.close()
        assert process.stdout.read() == b""
    assert process.returncode == 0


def test_an_unwritable_cache_is_an_error(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path / "file"))
    with pytest.raises(PermissionError, match="Set NUMBA_CACHE_DIR"):
        dmlstats.precompile("stats.var")


def test_the_workers_of_a_host_divide_the_commands(on_cluster):
    def record_calls():
        calls = _precompile.calls = []
        _precompile.run_commands = lambda *arguments: calls.append(arguments[:2])

    def restore():
        from dmlstats._engine.core.compile_processes import run_commands

        _precompile.run_commands = run_commands
        return vars(_precompile).pop("calls")

    on_cluster.run(record_calls)
    try:
        dmlstats.precompile("stats.var")
    finally:
        calls = sorted(on_cluster.run(restore).values())
    assert calls == [[(["stats.var float32 all"], 1)], [(["stats.var float64 all"], 1)]]


@pytest.mark.parametrize(
    ("setting", "gibibytes", "process_count"),
    [("auto", 14, 2), ("auto", 1, 0), (False, 14, 0)],
)
def test_background_compilation_starts_once_for_a_cache(
    setting, gibibytes, process_count, tmp_path, monkeypatch
):
    X, calls = np.ones((3, 2)), []
    stats.mean(X)  # Loads its kernels from the usual cache.
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(compile_processes, "CPU_COUNT", 8)
    monkeypatch.setattr(resources, "get_memory_limit", lambda **_: gibibytes * 2**30)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=2**40))
    monkeypatch.setattr(psutil.Process, "memory_info", lambda _: SimpleNamespace(rss=2**30))
    monkeypatch.setattr(compile_processes, "_ProcessPool", lambda *items: calls.append(items))
    with dask.config.set({"dmlstats.background-compilation": setting}):
        for _ in range(2):
            compile_processes.start_background_compilation.cache_clear()  # As in a new process.
            stats.mean(X)
    commands = [f"{name} float64 frame" for name in compile_processes.COMMON_WORKLOADS]
    assert calls == [(commands, process_count)] * bool(process_count)
