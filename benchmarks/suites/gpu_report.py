"""Checks the GPU benchmark's records against the targets, and formats them as Markdown."""

import math

from benchmarks import report
from benchmarks.suites.gpu_catalog import JOBS, SECTIONS
from benchmarks.suites.gpu_job import GpuJob
from benchmarks.suites.gpu_measurement import PROBE_DIVISOR, Record
from benchmarks.timing import Result, find_fastest_peer

MIN_PINNED_FRACTION = 0.7
MAX_STREAMING_BYTES = 2e9
MAX_SMALL_SECONDS = 0.5e-3
COLUMNS = "call", "ours", "limit", "ours ÷ limit", "fastest peer", "peer ÷ ours", "target", "result"


def is_failed(record: Record) -> bool:
    return "failure" in record or not record["error"] <= record["tolerance"]


def compute_target(job: GpuJob, transfer: float, limit: float, peer: float) -> float:
    """Return the most seconds that meet every target of the job, from the times in seconds."""
    if job.layout.on_host:
        return transfer / MIN_PINNED_FRACTION
    if job.layout.fixed_row_count:
        return MAX_SMALL_SECONDS
    return min(
        max(peer / 2, limit / 0.8),
        transfer * (job.max_transfer_ratio or math.inf),
        limit * (job.max_limit_ratio or math.inf),
    )


def _describe_peer(record: Record) -> tuple[str, float]:
    """Return the text and the seconds of the peer that sets the target: 0 if none ran."""
    peers = {name: peer for name, peer in record["peers"].items() if "failure" not in peer}
    if not peers:
        return "failed" if record["peers"] else "", 0.0
    name = find_fastest_peer({n: Result(p["seconds"], p["error"] or 0) for n, p in peers.items()})
    seconds, error = peers[name]["seconds"], peers[name]["error"]
    if error is None:
        return f"{name} ~{report.format_duration(seconds)}", seconds
    remark = f" (off by {error:.0e})" if error > record["tolerance"] else ""
    return f"{name} {report.format_duration(seconds)}{remark}", seconds


def _describe_call(job: GpuJob) -> str:
    path, _, variant = job.name.partition(" ")
    call = f"`{path.partition('.')[2] or path}` {variant}".strip()
    reads = f"{job.read_count} reads" if job.read_count > 1 else ""
    return ", ".join(filter(None, [call, job.layout.label, reads]))


def format_row(record: Record) -> str:
    job = JOBS[record["title"]]
    call = _describe_call(job)
    if "failure" in record:
        failure = record["failure"].replace("|", "/")
        return f"| {call} {'| ' * (len(COLUMNS) - 1)}**failed**: {failure} |"

    seconds, transfer = record["seconds"], record["transfer_seconds"]
    limit = max(transfer, record["compute_seconds"])
    peer, peer_seconds = _describe_peer(record)
    target = compute_target(job, transfer, limit, peer_seconds)
    result = report.format_verdict(seconds, target)
    if (peak_bytes := record["peak_bytes"]) is not None:
        result = result if peak_bytes <= MAX_STREAMING_BYTES else "**missed**"
        result += f": {transfer / seconds:.0%} of the pinned rate"
        result += f", {peak_bytes / 1e6:,.0f} MB of GPU memory"
    if is_failed(record):
        result = f"**wrong** by {record['error']:.0e}"
    if record["is_reduced"]:
        call += f" (1/{PROBE_DIVISOR} of the rows)"
    fields = (
        call,
        report.format_duration(seconds),
        report.format_duration(limit),
        report.format_ratio(seconds, limit),
        peer,
        report.format_ratio(peer_seconds, seconds) if peer_seconds else "",
        report.format_duration(target),
        result,
    )
    return f"| {' | '.join(fields)} |"


def format_header() -> str:
    return f"| {' | '.join(COLUMNS)} |\n{'|---' * len(COLUMNS)}|"


def format_caption(records: list[Record]) -> str:
    if not (measured := [record for record in records if "rates" in record]):
        return ""
    rates = measured[0]["rates"]
    return (
        f"{rates['gpu']}: memory {rates['memory'] / 1e9:,.0f} GB/s, pinned copies "
        f"{rates['pinned'] / 1e9:.1f} GB/s, GEMM {rates['float32'] / 1e12:.1f} TFLOP/s in float32 "
        f"and {rates['float64'] / 1e12:.1f} in float64. Tables are {measured[0]['gigabytes']:g} GB "
        "of float32 in 64 row-major columns, unless the row says otherwise. The limit is the "
        "longer of moving the bytes and doing the arithmetic. A peer is marked as off where its "
        "error exceeds the tolerance that dmlstats must meet."
    )


def format_document(records: dict[str, Record]) -> str:
    parts = [format_caption(list(records.values()))]
    for heading, jobs in SECTIONS.items():
        if rows := [format_row(records[job.title]) for job in jobs if job.title in records]:
            parts += [f"### {heading}", "\n".join([format_header(), *rows])]
    return "\n\n".join(parts) + "\n"
