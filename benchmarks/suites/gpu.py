"""Public calls that take CuPy, on one GPU, beside PyTorch, CuPy and the hardware's limit.

This process holds no GPU. A child measures the rows, and is replaced if it hangs or crashes.
"""

import json
import re
import time
import warnings
from argparse import Namespace
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.processes import compile_in_parallel, start_pool

COMPILE_TIMEOUT, ROW_TIMEOUT = 60, 40
EMULATOR_SLOWDOWN = 10


def initialize_process(emulate: bool) -> None:
    warnings.simplefilter("ignore")
    if emulate:
        from tests.devices import emulator

        emulator.install()


def read_records(path: Path | None, gigabytes: float) -> dict[str, dict[str, Any]]:
    """Return the last record of each title, among those for tables of this size."""
    lines = path.read_text().splitlines() if path and path.exists() else []
    records = (json.loads(line) for line in lines if line.endswith("}"))
    return {record["title"]: record for record in records if record["gigabytes"] == gigabytes}


def measure_rows(titles: list[str], options: Namespace) -> Iterator[dict[str, Any]]:
    from benchmarks.suites import gpu_measurement

    table_bytes, slowdown = options.gpu_gigabytes * 1e9, EMULATOR_SLOWDOWN**options.emulate
    initialize = partial(initialize_process, options.emulate)
    pool = start_pool(1, initialize)
    try:
        pool.apply_async(gpu_measurement.import_peers)
        compile_kernels = partial(gpu_measurement.compile_kernels, table_bytes=table_bytes)
        compile_in_parallel(compile_kernels, titles, COMPILE_TIMEOUT * slowdown, initialize)
        for title in titles:
            start, timeout = time.perf_counter(), ROW_TIMEOUT * slowdown
            pending = pool.apply_async(
                gpu_measurement.measure_row, (title, table_bytes, options.repeats)
            )
            pending.wait(timeout)
            record = pending.get() if pending.ready() else {"failure": f"no result in {timeout} s"}
            if not pending.ready() or record.pop("needs_restart", False):
                pool.terminate()
                pool = start_pool(1, initialize)
            yield record | {
                "title": title,
                "gigabytes": options.gpu_gigabytes,
                "wall_seconds": time.perf_counter() - start,
            }
    finally:
        pool.terminate()


def run(options: Namespace) -> None:
    # Imported on use: building the jobs loads every estimator.
    from benchmarks.suites import gpu_report
    from benchmarks.suites.gpu_catalog import JOBS

    selected = [title for title in JOBS if re.search(options.call, title)]
    if not selected:
        raise SystemExit(f"--call {options.call!r} matches no row of the gpu suite.")
    records = read_records(options.results, options.gpu_gigabytes)
    records = {title: record for title, record in records.items() if title in JOBS}
    pending = [t for t in selected if t not in records or gpu_report.is_failed(records[t])]
    print(f"\n## GPU\n\n{len(pending)} rows to measure, {len(selected) - len(pending)} resumed.\n")
    if options.results:
        options.results.parent.mkdir(parents=True, exist_ok=True)

    for index, record in enumerate(measure_rows(pending, options) if pending else ()):
        records[record["title"]] = record
        if index == 0:
            print(f"\n{gpu_report.format_caption([record])}\n\n{gpu_report.format_header()}")
        print(gpu_report.format_row(record), flush=True)
        if options.results:
            with options.results.open("a") as results:
                print(json.dumps(record), file=results)
            options.results.with_suffix(".md").write_text(gpu_report.format_document(records))
    if failed := [title for title in selected if gpu_report.is_failed(records[title])]:
        raise SystemExit(f"\nThese rows raised or gave a wrong answer: {'; '.join(failed)}.")
