"""The command line."""

from argparse import ArgumentDefaultsHelpFormatter, ArgumentParser
from pathlib import Path

from benchmarks.data import INTERFACES, Shape
from benchmarks.jobs import ALL_JOBS
from benchmarks.report import print_environment
from benchmarks.suites import DEFAULT_SUITES, SUITES


def parse_positive_integer(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def main() -> None:
    parser = ArgumentParser(
        "python -m benchmarks",
        description="Time dmlstats against its peers, and print Markdown tables. A wrong result "
        "from dmlstats fails the run; a missed target does not.",
        formatter_class=ArgumentDefaultsHelpFormatter,
    )
    add = parser.add_argument
    add("--suite", nargs="+", choices=SUITES, default=DEFAULT_SUITES, help="what to measure")
    add("--job", nargs="+", choices=ALL_JOBS, help="None is each suite's default")
    add("--shape", nargs="+", type=Shape.parse, help="as 4Mx64 or 2000x20; None is the default")
    add("--dtype", nargs="+", choices=["float32", "float64"], help="None is the default")
    add("--interface", nargs="+", choices=INTERFACES, default=["C"], help="for the memory suite")
    add("--repeats", type=parse_positive_integer, default=3, help="timed rounds after the warm-up")
    add("--gigabytes", type=float, default=4.0, help="size of the out-of-core table")
    add(
        "--copies", type=parse_positive_integer, default=30, help="of the flights table, in Parquet"
    )
    add("--gpu-gigabytes", type=float, default=8.0, help="size of the gpu suite's tables")
    add("--results", type=Path, help="JSON lines that the gpu suite appends to and resumes from")
    add("--emulate", action="store_true", help="run the gpu suite on the tests' emulator")
    add("--growth-gigabytes", type=float, default=100.0, help="of the growth suite's longest fit")
    add("--call", default="", help="a regular expression for the names of calls, as stats.*by")
    add("--case", default="", help="a regular expression for the sweep's inputs, as small|lazy")
    add("--cpu-time", action="store_true", help="sweep in CPU time on one thread")
    options = parser.parse_args()

    print_environment()
    for suite in options.suite:
        SUITES[suite](options)


if __name__ == "__main__":
    main()
