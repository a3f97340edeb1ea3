"""The stored format of estimators: what `pickle`, `joblib` and `copy.deepcopy` see.

A state is `{"format": 3, "fields": {...}, "attributes": {...}}`. `fields` has the fitted values,
under the stable names that the classes declare in `_stored_fields`. `attributes` has the rest under
its own names: the parameters, and whatever scikit-learn, a user or a subclass has set.

pandas objects are encoded with NumPy and the standard library, since their pickles do not open
under every version of pandas. Columns and indexes become arrays. Scalars and frames become tuples
that start with `_PANDAS_TAG`, and are rebuilt on loading.
"""

import inspect
from collections.abc import Callable, Mapping
from datetime import timedelta, timezone
from functools import cache
from operator import attrgetter
from typing import Any

import numpy as np
import pandas as pd

from dmlstats._estimator.migrations import migrate_state

STORED_FORMAT = 3
# An attribute's name, or its name and the dataclass that it holds, which has `_stored_fields` too.
type FieldSource = str | tuple[str, type]

_PANDAS_TAG = "dmlstats: from pandas"
_SCALAR_TYPES = {str, int, float, bool, type(None)}
# For each stored name of a pandas type: the type, and the conversions to and from a tuple.
_PANDAS_CODECS: dict[str, tuple[type, Callable[[Any], tuple], Callable[..., Any]]] = {
    "NA": (type(pd.NA), lambda _: (), lambda: pd.NA),
    "NaT": (type(pd.NaT), lambda _: (), lambda: pd.NaT),
    "Timestamp": (
        pd.Timestamp,
        lambda value: (value.to_datetime64(), value.tz and _get_time_zone(value)),
        lambda instant, zone: pd.Timestamp(instant, tz="UTC").tz_convert(zone),
    ),
    "Timedelta": (pd.Timedelta, lambda value: (value.to_timedelta64(),), pd.Timedelta),
    "Period": (
        pd.Period,
        attrgetter("ordinal", "freqstr"),
        lambda ordinal, frequency: pd.Period(ordinal=ordinal, freq=frequency),
    ),
    "Interval": (pd.Interval, attrgetter("left", "right", "closed"), pd.Interval),
    "DataFrame": (
        pd.DataFrame,
        lambda frame: (frame.to_numpy(), frame.columns.tolist()),
        lambda values, columns: pd.DataFrame(values, columns=columns),
    ),
}


def declare_fields(*public_names: str, **sources: FieldSource) -> Mapping[str, FieldSource]:
    """Return a value for `_stored_fields`. A public attribute is stored under its own name."""
    return {name: name for name in public_names} | sources


@cache
def collect_fields(cls: type) -> dict[str, tuple[str, type | None]]:
    """Return the attribute and any record class for each stored name of `cls` and its bases."""
    return {
        name: (source, None) if isinstance(source, str) else source
        for base in reversed(cls.__mro__)
        for name, source in vars(base).get("_stored_fields", {}).items()
    }


@cache
def list_fitted_attributes(cls: type) -> frozenset[str]:
    """Return the stored and the transient attributes of `cls` and its bases."""
    stored = frozenset(attribute for attribute, _ in collect_fields(cls).values())
    return stored.union(*(vars(base).get("_transient_attributes", ()) for base in cls.__mro__))


def serialize_state(estimator: Any) -> dict[str, Any]:
    cls: type = type(estimator)
    fitted = list_fitted_attributes(cls)
    attributes = {name: value for name, value in vars(estimator).items() if name not in fitted}
    return {
        "format": STORED_FORMAT,
        "fields": _serialize_fields(cls, vars(estimator)),
        "attributes": _encode_pandas(attributes),
    }


def deserialize_state(cls: type, state: dict[str, Any]) -> dict[str, Any]:
    """Return the `__dict__` of an estimator of class `cls`, from a state in any format."""
    if state["format"] > STORED_FORMAT:
        raise ValueError(
            f"This {cls.__name__} was stored in format {state['format']}, but this release of "
            f"dmlstats reads up to format {STORED_FORMAT}. Upgrade dmlstats."
        )
    state = migrate_state(cls, _decode_pandas(state))
    fields = _deserialize_fields(cls, state["fields"])
    return _get_default_parameters(cls) | state["attributes"] | fields


def _serialize_fields(cls: type, values: dict[str, Any]) -> dict[str, Any]:
    """Return the stored fields in `values`, the `__dict__` of an estimator or a record."""
    return {
        name: _encode_pandas(values[attribute])
        if record_class is None or values[attribute] is None
        else _serialize_fields(record_class, vars(values[attribute]))
        for name, (attribute, record_class) in collect_fields(cls).items()
        if attribute in values
    }


def _deserialize_fields(cls: type, fields: dict[str, Any]) -> dict[str, Any]:
    values = {}
    for name, value in fields.items():
        # Formats 1 and 2 do not tell a subclass's fitted attributes from ours.
        attribute, record_class = collect_fields(cls).get(name, (name, None))
        if record_class is not None and value is not None:
            value = record_class(**_deserialize_fields(record_class, value))
        values[attribute] = value
    return values


@cache
def _get_default_parameters(cls: type) -> dict[str, Any]:
    """Return the defaults of our parameters, for a model stored before one of them was added."""
    library_class = next(base for base in cls.__mro__ if base.__module__.startswith("dmlstats."))
    return {
        name: parameter.default
        for name, parameter in inspect.signature(library_class).parameters.items()
        if parameter.default is not parameter.empty and not hasattr(cls, name)
    }


def _encode_pandas(value: Any) -> Any:
    if isinstance(value, (pd.Index, pd.Series, pd.api.extensions.ExtensionArray)):
        value = np.asarray(value)
    elif type(value).__module__.startswith("pandas"):
        for name, (pandas_type, encode, _) in _PANDAS_CODECS.items():
            if isinstance(value, pandas_type):
                value = _PANDAS_TAG, name, *encode(value)
    return _map_items(_encode_pandas, value)


def _decode_pandas(value: Any) -> Any:
    value = _map_items(_decode_pandas, value)
    if type(value) is tuple and value and type(value[0]) is str and value[0] == _PANDAS_TAG:
        return _PANDAS_CODECS[value[1]][2](*value[2:])
    return value


def _get_time_zone(timestamp: pd.Timestamp) -> str | timezone:
    name = getattr(timestamp.tz, "key", None) or getattr(timestamp.tz, "zone", None)
    return name or timezone(timestamp.utcoffset() or timedelta())


def _map_items(convert: Callable[[Any], Any], value: Any) -> Any:
    """Return a container with `convert` applied to its items, and any other value unchanged."""
    if type(value) is dict:
        return {convert(key): convert(item) for key, item in value.items()}
    if type(value) in (list, tuple) and not _SCALAR_TYPES.issuperset(map(type, value)):
        return type(value)(map(convert, value))
    if isinstance(value, np.ndarray) and value.dtype == object:
        items = np.asarray(value).ravel().tolist()
        if not _SCALAR_TYPES.issuperset(map(type, items)):
            value = value.copy()  # Preserves the mask of a masked array.
            np.asarray(value).flat[:] = np.fromiter(map(convert, items), object, len(items))
    return value
