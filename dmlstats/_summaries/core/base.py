"""The summary protocol, and the generic summaries: a sum, a tuple, and a summary or an error."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

from dmlstats._summaries.core.reducer import LOCAL_REDUCER, Merge, Phase, Reducer, merge_in_lockstep
from dmlstats.devices.arrays import sum_arrays
from dmlstats.devices.columns import Array


class Summary(ABC):
    """A small, immutable statistic of some rows. A block without rows gives the identity.

    `merge_steps` is the only way in which summaries combine: between blocks, partitions and ranks.
    Inside a pass, an additive summary's arrays and counts may be on a GPU.
    """

    @classmethod
    @abstractmethod
    def merge_steps(cls, summaries: Sequence[Self], reducer: Reducer) -> Merge[Self]:
        """Return the summary of the rows of `summaries` and of the other ranks' summaries.

        Every GPU array of the result must come from `reducer.allreduce_sum`.
        """

    @classmethod
    def merge(cls, summaries: Sequence[Self], reducer: Reducer = LOCAL_REDUCER) -> Self:
        return reducer.run_merge(cls.merge_steps(summaries, reducer))

    def merge_pair(self, other: Self) -> Self:
        return self.merge([self, other])


class NonAdditiveSummary(Summary):
    """A summary on the host, which ranks gather and then merge in rank order."""

    @classmethod
    @abstractmethod
    def _merge_local(cls, summaries: Sequence[Self]) -> Self: ...

    @classmethod
    def merge_steps(cls, summaries: Sequence[Self], reducer: Reducer) -> Merge[Self]:
        merged = cls._merge_local(summaries)
        if reducer.size == 1:
            return merged
        return cls._merge_local((yield from reducer.allgather(merged)))


@dataclass(frozen=True)
class ArraySum(Summary):
    """An array that is summed elementwise over the blocks."""

    values: Array

    @classmethod
    def merge_steps(cls, summaries: Sequence[Self], reducer: Reducer) -> Merge[Self]:
        return cls(
            *(
                yield from reducer.allreduce_sum(
                    sum_arrays([summary.values for summary in summaries])
                )
            )
        )


@dataclass(frozen=True)
class SummaryTuple(Summary):
    """Several summaries of the same rows, which merge in lockstep."""

    members: tuple[Summary, ...]

    @classmethod
    def merge_steps(cls, summaries: Sequence[Self], reducer: Reducer) -> Merge[Self]:
        summaries_by_member = zip(*(summary.members for summary in summaries), strict=True)
        merges = (members[0].merge_steps(members, reducer) for members in summaries_by_member)
        return cls(tuple((yield from merge_in_lockstep(merges))))


@dataclass(frozen=True)
class SummaryOrError(Summary):
    """`outcome` is a summary, or else the first exception that computing it raised.

    One request's error then does not end a pass that it shares with others.
    """

    outcome: Any

    @classmethod
    def merge_steps(cls, summaries: Sequence[Self], reducer: Reducer) -> Merge[Self]:
        # Ranks must agree on whether to continue, or their exchanges would not match. The error
        # travels in the same gather as the summary's own items.
        merge = _merge_or_capture_error([summary.outcome for summary in summaries], reducer)
        try:
            exchange = next(merge)
        except StopIteration as stop:
            # Only an error, or a summary without content, ends before its first exchange.
            contribution = stop.value
        else:
            contribution = exchange.items if exchange.phase == Phase.GATHER else ()
        contributions = yield from reducer.allgather(contribution)
        if errors := [item for item in contributions if isinstance(item, Exception)]:
            return cls(errors[0])
        if isinstance(contribution, Summary):
            return cls(contribution)
        gathered = [list(items) for items in zip(*contributions, strict=True)]
        reply = gathered if exchange.phase == Phase.GATHER else (yield exchange)
        while True:
            try:
                exchange = merge.send(reply)
            except StopIteration as stop:
                return cls(stop.value)
            reply = yield exchange


def merge_or_return_error(outcomes: Sequence[Any]) -> Any:
    """Return the merged summaries, or the first error among them or in merging them."""
    return LOCAL_REDUCER.run_merge(_merge_or_capture_error(outcomes, LOCAL_REDUCER))


def _merge_or_capture_error(outcomes: Sequence[Any], reducer: Reducer) -> Merge[Any]:
    for outcome in outcomes:
        if isinstance(outcome, Exception):
            return outcome
    try:
        return (yield from outcomes[0].merge_steps(outcomes, reducer))
    except ValueError as error:
        return strip_traceback(error)


def strip_traceback(error: Exception) -> Exception:
    """Return `error` without its traceback, whose frames would keep blocks in memory."""
    error.__context__ = error.__cause__ = None
    return error.with_traceback(None)
