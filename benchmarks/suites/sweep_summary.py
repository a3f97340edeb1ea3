"""The summary of the sweep's rows, for each kind of input."""

from itertools import groupby
from operator import attrgetter
from statistics import median
from typing import NamedTuple

from benchmarks import report

N_WORST, TARGET_SPEEDUP = 25, 2


class Outcome(NamedTuple):
    call: str
    case: str
    speedup: float  # The peer's time over dmlstats's.
    excess: float  # dmlstats's time over the target.
    agreed: bool
    is_small: bool


def summarize(outcomes: list[Outcome]) -> None:
    """Print the summary, and fail if any result was wrong."""
    cases = (
        _summarize_case(case, list(outcome))
        for case, outcome in groupby(outcomes, attrgetter("case"))
    )
    caption = (
        "A call meets its target by twice the peer's speed, near the hardware's limit, or by the "
        "allowance for small input. The last column is the farthest call, with ours ÷ target."
    )
    report.print_table("By input", caption, [*cases, _summarize_case("all", outcomes)])
    missed = sorted(
        (outcome for outcome in outcomes if outcome.excess > 1), key=lambda outcome: -outcome.excess
    )
    print("\nFarthest from the target:\n")
    for outcome in missed[:N_WORST]:
        print(f"- {outcome.excess:.2f}× {outcome.call}, {outcome.case}")
    if differing := [
        f"{outcome.call}, {outcome.case}" for outcome in outcomes if not outcome.agreed
    ]:
        raise SystemExit(f"dmlstats failed, or no peer agrees with it, on: {'; '.join(differing)}.")


def _summarize_case(case: str, outcomes: list[Outcome]) -> report.Row:
    worst = max(outcomes, key=attrgetter("excess"))
    met_below_target_speedup = [o for o in outcomes if o.speedup < TARGET_SPEEDUP and o.excess <= 1]
    return {
        "input": case,
        "calls": len(outcomes),
        "twice as fast": sum(outcome.speedup >= TARGET_SPEEDUP for outcome in outcomes),
        "else at the limit": sum(not outcome.is_small for outcome in met_below_target_speedup),
        "else in the allowance": sum(outcome.is_small for outcome in met_below_target_speedup),
        "missed": sum(outcome.excess > 1 for outcome in outcomes),
        "slower than the peer": sum(outcome.speedup < 1 for outcome in outcomes),
        "median peer ÷ ours": f"{median(outcome.speedup for outcome in outcomes):.1f}×",
        "farthest": f"{worst.call} {worst.excess:.2f}×",
    }
