"""What collectives send, counted for 2 to 16 ranks, and the model of time that follows."""

import math
from argparse import Namespace
from collections.abc import Iterator
from operator import methodcaller

import numpy as np
from dask.utils import format_bytes

from benchmarks import report
from dmlstats.collectives._host_transport import is_small_message
from tests.collectives.fake_transport import simulate_collective

COLLECTIVES = ["allreduce", "reduce", "broadcast", "allgather", "gather_object"]
RANKS = 2, 3, 4, 8, 12, 16
SIZES = 2**15, 2**23

# One step between two workers, as the ranks suite measures it; 10 Gb/s; a task's cost to Dask.
STEP_SECONDS, BYTES_PER_SECOND, TASK_SECONDS = 1.4e-3, 1.25e9, 2.5e-3


def run(options: Namespace) -> None:
    caption = "Steps in the longest chain / messages / bytes that the busiest rank sends."
    report.print_table("Collectives, counted", caption, _count_all())
    caption = "The allreduce's formula beside its count, as steps / bytes."
    report.print_table("The formula", caption, _compare_formula())
    caption = (
        f"A model, not a measurement: {report.format_duration(STEP_SECONDS)} a step, "
        f"{BYTES_PER_SECOND * 8e-9:g} Gb/s, "
        f"{report.format_duration(TASK_SECONDS)} to start each rank."
    )
    report.print_table("Time beside the kernels", caption, _estimate_times())


def _count_collective(name: str, n_ranks: int, nbytes: int) -> tuple[int, int, int]:
    call = methodcaller(name, *([np.ones(nbytes // 8)] if nbytes else []))
    _, links = simulate_collective(n_ranks, call)
    steps, messages, sent = np.max(
        [[link.step_count, link.message_count, link.sent_bytes] for link in links], axis=0
    )
    return steps, messages, sent


def _count_all() -> Iterator[report.Row]:
    for name, nbytes in [("barrier", 0), *((name, size) for size in SIZES for name in COLLECTIVES)]:
        row: report.Row = {"collective": name, "from each rank": format_bytes(nbytes)}
        for n_ranks in RANKS:
            steps, messages, sent = _count_collective(name, n_ranks, nbytes)
            row[f"{n_ranks} ranks"] = f"{steps} / {messages} / {format_bytes(sent)}"
        yield row


def estimate_allreduce_cost(n_ranks: int, nbytes: int) -> tuple[float, float]:
    """Return the steps and the bytes per rank, for a power of two of ranks."""
    doubling = math.log2(n_ranks)
    if is_small_message(nbytes, n_ranks):
        return doubling, doubling * nbytes
    return doubling + 2 * (n_ranks - 1), 2 * nbytes * (1 - 1 / n_ranks)


def _compare_formula() -> Iterator[report.Row]:
    for n_ranks in (2, 4, 8, 16):
        row: report.Row = {"ranks": n_ranks}
        for nbytes in SIZES:
            steps, _, sent = _count_collective("allreduce", n_ranks, nbytes)
            expected_steps, expected = estimate_allreduce_cost(n_ranks, nbytes)
            row[f"{format_bytes(nbytes)}, counted"] = f"{steps} / {format_bytes(sent)}"
            row[f"{format_bytes(nbytes)}, formula"] = (
                f"{expected_steps:g} / {format_bytes(expected)}"
            )
        yield row


def _estimate_times() -> Iterator[report.Row]:
    def estimate_seconds(n_ranks: int, *sizes: int) -> float:
        costs = (estimate_allreduce_cost(n_ranks, nbytes) for nbytes in sizes)
        return sum(steps * STEP_SECONDS + sent / BYTES_PER_SECOND for steps, sent in costs)

    for n_ranks in (16, 64, 1024):
        row: report.Row = {
            "workers": n_ranks,
            "launch": report.format_duration(n_ranks * TASK_SECONDS),
        }
        for p in (64, 1000):
            # A covariance's pass: the count and the means, the products, and a small gather.
            pass_seconds = estimate_seconds(n_ranks, 24 * p, 8 * p * p, 1024)
            row[f"a pass, {p:,} columns"] = report.format_duration(pass_seconds)
        yield row
