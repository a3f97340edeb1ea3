"""Markdown output."""

import platform
from collections.abc import Iterable, Mapping
from importlib.metadata import distributions

from dask.system import CPU_COUNT

from benchmarks.peer_process import EXTERNAL_PEERS, PEER_PYTHON, run_in_peer_process
from benchmarks.timing import MAX_PEER_ERROR, TOLERANCE, Result, find_fastest_peer

Row = dict[str, object]

LIBRARIES = {"dask", "dask-ml", "dmlstats", "numba", "numpy", "pandas", "scikit-learn"}
EXTERNAL_LIBRARIES = {"glum", "numpy", "scikit-learn", "scikit-learn-intelex"}


def format_versions(libraries: set[str]) -> str:
    versions = sorted({f"{d.name} {d.version}" for d in distributions() if d.name in libraries})
    return ", ".join([f"Python {platform.python_version()}", *versions])


def print_environment() -> None:
    print(f"{CPU_COUNT} {platform.machine()} cores; {format_versions(LIBRARIES)}.")
    if PEER_PYTHON:
        print(f"In a second process: {run_in_peer_process(format_versions, EXTERNAL_LIBRARIES)}.\n")
    else:
        print(f"{' and '.join(EXTERNAL_PEERS)} are not timed: `make bench` installs them.\n")
    print(
        "Errors are against float64 arithmetic on the same values, relative to the largest value "
        "of the result. Targets follow the fastest peer with an error under "
        f"{MAX_PEER_ERROR:g}; it "
        "is marked as off where it misses the bound that dmlstats must meet. NumPy is its fastest "
        "formulation, from uncentered sums in the input's dtype."
    )


def print_table(title: str, caption: str, rows: Iterable[Row]) -> None:
    """Print each row as soon as it is measured, so that an interrupted run keeps its results."""
    print(f"\n## {title}\n\n{caption}\n", flush=True)
    for index, row in enumerate(rows):
        if index == 0:
            print(f"| {' | '.join(row)} |\n{'|---' * len(row)}|")
        print(f"| {' | '.join(map(str, row.values()))} |", flush=True)


def format_duration(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds >= 0.9995 else f"{seconds * 1000:.3g} ms"


def format_ratio(numerator: float, denominator: float) -> str:
    return f"{numerator / denominator:.2f}×"


def format_verdict(value: float, bound: float) -> str:
    return "met" if value <= bound else "**missed**"


def format_target_columns(seconds: float, bound: float) -> Row:
    return {"target": format_duration(bound), "result": format_verdict(seconds, bound)}


def format_peer_columns(candidate: Result, peers: Mapping[str, Result], dtype: str) -> Row:
    name = find_fastest_peer(peers)
    best = peers[name]
    remark = "" if best.error <= TOLERANCE[dtype] else f" (off by {best.error:.0e})"
    return {
        "ours": format_duration(candidate.seconds),
        "error": f"{candidate.error:.0e}",
        "fastest peer": f"{name} {format_duration(best.seconds)}{remark}",
        "peer ÷ ours": format_ratio(best.seconds, candidate.seconds),
    }


def format_all_peers(peers: Mapping[str, Result]) -> Row:
    descriptions = (
        f"{name} {format_duration(peer.seconds)} ({peer.error:.0e})" for name, peer in peers.items()
    )
    return {"every peer (error)": "; ".join(descriptions)}
