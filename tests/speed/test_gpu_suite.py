import json
from argparse import Namespace
from dataclasses import replace

import pytest

from benchmarks.suites import gpu, gpu_catalog, gpu_measurement, gpu_report, sweep
from benchmarks.suites.gpu_catalog import JOBS


@pytest.fixture
def options(tmp_path):
    return Namespace(
        call=r"^stats\.(mean|var)$",
        results=tmp_path / "results.jsonl",
        gpu_gigabytes=1e-4,
        repeats=1,
        emulate=True,
    )


@pytest.fixture
def measure_in_process(emulated, monkeypatch):
    """Measure rows without child processes, and collect their titles."""
    measured = []

    def measure_rows(titles, options):
        for title in titles:
            measured.append(title)
            record = gpu_measurement.measure_row(title, 1e9 * options.gpu_gigabytes, 1)
            yield record | {"title": title, "gigabytes": options.gpu_gigabytes}

    monkeypatch.setattr(gpu, "measure_rows", measure_rows)
    monkeypatch.setattr(gpu_measurement, "_get_libraries", lambda: [gpu_measurement.CuPy()])
    return measured


def test_every_public_call_has_a_row_or_is_listed():
    public = {call.name.split()[0] for call in sweep.list_calls()}
    prefixes = *gpu_catalog.EXEMPT_CALLS, *gpu_catalog.UNTIMED_CALLS
    listed = {name for name in public if name.startswith(prefixes)}
    assert {job.name.split()[0] for job in JOBS.values()} == public - listed


@pytest.mark.parametrize(
    ("title", "peer", "expected"),
    [
        ("stats.mean", 100, 1.5 * 2),
        ("stats.median", 100, 3 * 2),
        ("stats.cov", 100, 1.5 * 4),
        ("stats.cov", 11, 11 / 2),
        ("stats.cov", 1, 4 / 0.8),
        ("neighbors.NearestNeighbors.kneighbors", 100, 100 / 2),
        ("stats.var, host data", 1, 2 / 0.7),
        ("stats.var, 1,000 rows", 1, 0.5e-3),
    ],
)
def test_a_target_is_the_strictest_that_applies(title, peer, expected):
    assert gpu_report.compute_target(JOBS[title], transfer=2, limit=4, peer=peer) == expected


def raise_memory_error(X):
    raise MemoryError("out of memory")


@pytest.mark.parametrize(
    ("call", "expected"), [(lambda X: X[0], "**wrong**"), (raise_memory_error, "out of memory")]
)
def test_a_bad_row_fails_the_run_and_alone_is_repeated(
    measure_in_process, options, monkeypatch, call, expected
):
    with monkeypatch.context() as patch:
        patch.setitem(JOBS, "stats.mean", replace(JOBS["stats.mean"], call=call))
        with pytest.raises(SystemExit, match=r"wrong answer: stats\.mean\.$"):
            gpu.run(options)
    assert expected in options.results.with_suffix(".md").read_text()
    gpu.run(options)
    assert measure_in_process == ["stats.mean", "stats.var", "stats.mean"]
    assert expected not in options.results.with_suffix(".md").read_text()


def test_a_slow_call_is_measured_on_the_smaller_table(measure_in_process, options, monkeypatch):
    monkeypatch.setattr(gpu_measurement, "MAX_PROBE_SECONDS", 0)
    gpu.run(options)
    assert options.results.with_suffix(".md").read_text().count("(1/32 of the rows)") == 2


def test_the_run_continues_after_a_row_times_out(options, monkeypatch):
    monkeypatch.setattr(gpu, "compile_in_parallel", lambda *_: None)
    monkeypatch.setattr(gpu, "ROW_TIMEOUT", 0)
    with pytest.raises(SystemExit, match=r"stats\.mean; stats\.var"):
        gpu.run(options)
    failures = [json.loads(line)["failure"] for line in options.results.read_text().splitlines()]
    assert failures == ["no result in 0 s"] * 2
