"""Arrays and frames in this process, against NumPy, scikit-learn, intelex and pandas."""

from argparse import Namespace
from collections.abc import Iterator
from itertools import product
from typing import Any

from benchmarks import report
from benchmarks.data import INTERFACES, JobInput, Shape, Table
from benchmarks.job import CANDIDATE, Job
from benchmarks.jobs import JOBS, bind_peer, core
from benchmarks.limits import (
    compute_limit,
    compute_target,
    measure_gemm_rate,
    measure_read_bandwidth,
)
from benchmarks.peer_process import EXTERNAL_PEERS, ExternalCall, drop_unavailable
from benchmarks.timing import compare_calls, find_fastest_peer

SHAPES = [Shape.parse(text) for text in ("16Mx16", "4Mx64", "1Mx256", "250kx1000", "2000x20")]


def describe_limits(dtypes: list[str]) -> str:
    rates = ", ".join(
        f"{measure_gemm_rate(dtype) / 1e9:.0f} GFLOP/s in {dtype}" for dtype in dtypes
    )
    return (
        f"This machine reads {measure_read_bandwidth() / 1e9:.1f} GB/s and multiplies at {rates}."
    )


def run(options: Namespace) -> None:
    dtypes = options.dtype or ["float32", "float64"]
    caption = (
        f"{describe_limits(dtypes)} The target is max(peer ÷ 2, limit ÷ 0.8), or the peer plus "
        "1 ms on a small input. From 64 columns up, a second target is 1.5× the limit."
    )
    jobs_by_input: dict[tuple[Shape, int | None], dict[str, Job]] = {}
    for name in options.job or JOBS:
        for shape in options.shape or [*map(Shape.parse, JOBS[name].shapes)] or SHAPES:
            jobs_by_input.setdefault((shape, JOBS[name].sparse), {})[name] = JOBS[name]
    rows = (
        row
        for (shape, per_row), dtype in product(jobs_by_input, dtypes)
        for row in measure_jobs(
            jobs_by_input[shape, per_row], Table(shape, dtype, per_row), options
        )
    )
    report.print_table("In memory", caption, rows)


def _bind_calls(job_name: str, job: Job, data: JobInput, interface: str) -> dict[str, Any]:
    peers = drop_unavailable(job.peers) | (job.frame_peers if interface == "frame" else {})
    return job.bind_calls(data, {}) | {
        name: ExternalCall(bind_peer, job_name, name, data)
        if name in EXTERNAL_PEERS
        else job.bind(peer, data)
        for name, peer in peers.items()
    }


def measure_jobs(jobs: dict[str, Job], table: Table, options: Namespace) -> Iterator[report.Row]:
    shape, dtype, generated = table.stored, table.dtype, table.data
    for interface in ["CSR"] if table.per_row else options.interface:
        convert = INTERFACES["C" if table.per_row else interface]
        converted = convert(generated)
        for name, job in jobs.items():
            arrays = job.prepare(generated)
            data = converted if arrays is generated else convert(arrays)
            calls = _bind_calls(name, job, data, interface)
            peers = compare_calls(
                calls,
                job.build_table_error_function(table, arrays),
                dtype,
                options.repeats,
                None,
                job.tolerance,
            )
            candidate = peers.pop(CANDIDATE)
            limit = compute_limit(job, table)
            peer = peers[find_fastest_peer(peers)].seconds
            bound = compute_target(shape, peer, limit, speedup=job.speedup, allowance=0.001)
            yield {
                "job": name,
                "input": f"{table} {interface}",
                **report.format_peer_columns(candidate, peers, dtype),
                "limit": report.format_duration(limit),
                "ours ÷ limit": report.format_ratio(candidate.seconds, limit),
                **report.format_target_columns(candidate.seconds, bound),
                "1.5× limit": report.format_verdict(candidate.seconds, 1.5 * limit)
                if shape.p >= 64 and name in core.JOBS
                else "",
                **report.format_all_peers(peers),
            }
