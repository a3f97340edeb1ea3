"""Dates and durations, which statistics summarize as counts of their unit."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd
import pyarrow

from dmlstats._engine.inputs.column_ops import as_numbers, iterate_columns
from dmlstats._summaries.core.base import NonAdditiveSummary
from dmlstats._summaries.core.block import Block
from dmlstats._summaries.core.group_codes import encode_optional_groups
from dmlstats.devices import cpu_device
from dmlstats.devices.columns import Columns

# The NumPy or time zone dtype of each feature that holds dates or durations, by its index.
type TimeDtypes = Mapping[int, Any]

_NAT = np.iinfo(np.int64).min
_MAX_COUNT = np.nextafter(2.0**63, 0)
# A count that is this close to an integer differs from it only by rounding.
_COUNT_TOLERANCE = 1e-4


def is_time_dtype(dtype: Any) -> bool:
    return dtype.kind in "mM"


def to_time_index(values: Any) -> pd.Index:
    """Return dates or durations of any library as an index that is backed by NumPy."""
    if isinstance(values.dtype, pd.ArrowDtype):
        values = pyarrow.array(values).to_pandas(date_as_object=False)
    return pd.Index(values)


def find_time_dtypes(dtypes: Sequence[Any]) -> TimeDtypes:
    return {
        index: to_time_index(
            np.empty(0, dtype) if isinstance(dtype, np.dtype) else pd.array([], dtype)
        ).dtype
        for index, dtype in enumerate(dtypes)
        if is_time_dtype(dtype)
    }


def _get_unit(dtype: Any) -> Any:
    return np.datetime_data(dtype.base)[0]


def _read_times(panel: Any) -> pd.Index:
    return to_time_index(panel.move_to(cpu_device()).column)


def convert_times(time_dtypes: TimeDtypes, block: Block) -> Block:
    """Return a block of raw columns as numbers, with times as counts of their declared unit."""
    panels = list(iterate_columns(block.X))
    for index, dtype in time_dtypes.items():
        if is_time_dtype(panels[index].dtype):  # A block without rows may have floats.
            times = _read_times(panels[index])
            # A partition may have another unit than the collection declares.
            scale = np.timedelta64(1, times.unit) / np.timedelta64(1, _get_unit(dtype))
            counts = np.where(times.asi8 == _NAT, np.nan, times.asi8 * scale)
            panels[index] = block.device.to_device(counts[:, None])
    return as_numbers(replace(block, X=Columns(tuple(panels))))


def convert_counts(counts: Any, dtype: Any) -> pd.Index:
    """Return a statistic's values as times. Fractions of the unit are truncated, as in pandas."""
    counts = np.ravel(counts)
    counts = np.clip(counts + np.copysign(_COUNT_TOLERANCE, counts), -_MAX_COUNT, _MAX_COUNT)
    times = pd.Index(np.where(np.isnan(counts), _NAT, counts).astype(np.int64).view(dtype.base))
    return times.tz_localize("UTC").tz_convert(dtype.tz) if hasattr(dtype, "tz") else times


def get_duration_dtypes(time_dtypes: TimeDtypes) -> TimeDtypes:
    """Return the dtypes of the differences of times."""
    return {index: np.dtype(f"m8[{_get_unit(dtype)}]") for index, dtype in time_dtypes.items()}


def restore_times(result: Any, time_dtypes: TimeDtypes, is_column: bool) -> Any:
    """Return the statistics of one column, or those of a table, with times in place of counts."""
    if not time_dtypes:
        return result
    if isinstance(result, pd.DataFrame):
        for index, dtype in time_dtypes.items():
            result.isetitem(index, convert_counts(result.iloc[:, index], dtype))
        return result
    if isinstance(result, pd.Series) and not is_column:
        values = result.tolist()
        for index, dtype in time_dtypes.items():
            values[index] = convert_counts(values[index], dtype)[0]
        is_uniform = len(time_dtypes) == len(values) and len(set(time_dtypes.values())) == 1
        return pd.Series(values, result.index, time_dtypes[0] if is_uniform else object)
    times = convert_counts(result, time_dtypes[0])
    if isinstance(result, pd.Series):
        return pd.Series(times, result.index, name=result.name)
    return times.to_numpy().reshape(result.shape) if result.ndim else times[0]


@dataclass(frozen=True)
class TimeExtremes(NonAdditiveSummary):
    """The exact minimum and maximum of a column of times, in each group that has one.

    float64 rounds a present-day date in nanoseconds to a multiple of 256.
    """

    extremes: pd.DataFrame | None

    @classmethod
    def from_block(cls, index: int, block: Block) -> Self:
        if block.X.n_rows == 0:
            return cls(None)
        times = _read_times(list(iterate_columns(block.X))[index])
        if block.weights is not None:
            times = times.where(block.device.to_host(block.weights) > 0)
        codes, groups, _ = encode_optional_groups(block, bool(block.keys))
        if groups is None:
            return cls(pd.DataFrame({"min": [times.min()], "max": times.max()}, dtype=times.dtype))
        extremes = pd.Series(times).groupby(block.device.to_host(codes)).agg(["min", "max"]).loc[0:]
        return cls(extremes.set_axis(groups[extremes.index]))

    @classmethod
    def _merge_local(cls, summaries: Sequence[Self]) -> Self:
        if not (frames := [item.extremes for item in summaries if item.extremes is not None]):
            return cls(None)
        extremes = pd.concat(frames)
        groups = extremes.groupby(level=list(range(extremes.index.nlevels)))
        return cls(groups.agg({"min": "min", "max": "max"}))
