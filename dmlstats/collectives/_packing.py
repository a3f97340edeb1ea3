"""The contents of messages: values packed into flat buffers, and the signatures of calls."""

import math
from collections.abc import Hashable, Iterable, Mapping
from enum import Enum
from typing import Any, Literal, NamedTuple

import numpy as np

from dmlstats.collectives import _pickling
from dmlstats.collectives._errors import CollectiveMismatchError
from dmlstats.devices import Device, common_device
from dmlstats.devices.columns import Array

Buffers = list[Array]
"""One flat array for each dtype in a message."""

_DTYPES = ("uint8", "int8", "int16", "int32", "int64", "float32", "float64")


class GpuBuffers(Buffers):
    """GPU buffers, whose values are valid once the CUDA event `ready_event` has completed."""

    def __init__(self, groups: Iterable[list[Array]], device: Device) -> None:
        self.device = device
        for group in groups:
            with group[0].device:
                self.append(np.concatenate([array.ravel() for array in group]))
        with self[0].device:
            self.ready_event = device.current_stream().record()


type Field = tuple[Hashable, str, tuple[int, ...]]
"""The name, dtype and shape of one array of a message."""


class Layout(NamedTuple):
    """The metadata from which a value is rebuilt from its buffers."""

    container: Literal["array", "list", "dict", "pickle"]
    fields: tuple[Field, ...]
    on_gpu: bool = False

    def get_buffer_lengths(self) -> dict[str, int]:
        """Return the dtype and length of each buffer, in order."""
        lengths: dict[str, int] = {}
        for _, dtype, shape in self.fields:
            lengths[dtype] = lengths.get(dtype, 0) + math.prod(shape)
        return lengths

    @property
    def nbytes(self) -> int:
        return sum(
            np.dtype(dtype).itemsize * length for dtype, length in self.get_buffer_lengths().items()
        )

    def __str__(self) -> str:
        arrays = [
            (f"{name!r}: " if self.container == "dict" else "") + f"{dtype}{list(shape)}"
            for name, dtype, shape in self.fields
        ]
        template = {"array": "{}", "list": "[{}]", "dict": "{{{}}}", "pickle": "object"}
        return template[self.container].format(", ".join(arrays)) + " on a GPU" * self.on_gpu


class Packed(NamedTuple):
    """A value as flat buffers, ready to send."""

    layout: Layout
    buffers: Buffers

    def unpack(self) -> Any:
        """Rebuild the value. Arrays are views of the buffers; an object is a copy."""
        remaining = dict(zip(self.layout.get_buffer_lengths(), self.buffers, strict=True))
        arrays = {}
        for name, dtype, shape in self.layout.fields:
            length = math.prod(shape)
            arrays[name] = remaining[dtype][:length].reshape(shape)
            remaining[dtype] = remaining[dtype][length:]
        match self.layout.container:
            case "array":
                return arrays[None]
            case "list":
                return list(arrays.values())
            case "dict":
                return arrays
            case "pickle":
                return _pickling.loads(list(arrays.values()))


class Payload(NamedTuple):
    """The caller's arrays, validated but not yet copied."""

    layout: Layout
    arrays: list[Array]
    gpu: Device | None = None

    @classmethod
    def from_array(cls, x: Any) -> "Payload":
        return cls._from_mapping("array", {None: x})

    @classmethod
    def from_arrays(cls, x: Any) -> "Payload":
        """Accept a list, tuple or dict of arrays, or a single array."""
        if isinstance(x, Mapping):
            return cls._from_mapping("dict", x)
        if isinstance(x, list | tuple):
            return cls._from_mapping("list", dict(enumerate(x)))
        return cls.from_array(x)

    @classmethod
    def from_object(cls, obj: object) -> "Payload":
        return cls._from_mapping("pickle", dict(enumerate(_pickling.dumps(obj))))

    @classmethod
    def _from_mapping(cls, container: Any, values: Mapping[Any, Any]) -> "Payload":
        gpu = _find_common_gpu(values)
        arrays = [gpu.adopt(value) if gpu else np.asarray(value) for value in values.values()]
        fields = tuple(
            (name, array.dtype.name, array.shape)
            for name, array in zip(values, arrays, strict=True)
        )
        for name, dtype, _ in fields:
            if dtype not in _DTYPES:
                description = "the array" if name is None else f"array {name!r}"
                raise TypeError(
                    f"{description} has dtype {dtype}. Convert it to one of {', '.join(_DTYPES)}."
                )
        return cls(Layout(container, fields, gpu is not None), arrays, gpu)

    def pack(self) -> Packed:
        """Copy the arrays into one flat buffer per dtype, so that the caller may modify them."""
        groups: dict[str, list[np.ndarray]] = {}
        for (_, dtype, _), array in zip(self.layout.fields, self.arrays, strict=True):
            groups.setdefault(dtype, []).append(array)
        if self.gpu:
            return Packed(self.layout, GpuBuffers(groups.values(), self.gpu))
        buffers = [np.concatenate(group, axis=None, dtype=dtype) for dtype, group in groups.items()]
        return Packed(self.layout, buffers)


def _find_common_gpu(values: Mapping[Any, Any]) -> Device | None:
    """Return the GPU that holds all the arrays, or None if all are on the host."""
    # Test for host arrays first, because creating the CPU device would import Numba.
    if all(isinstance(x, np.ndarray) or not hasattr(x, "__dlpack__") for x in values.values()):
        return None
    device = common_device({f"array {name!r}": value for name, value in values.items()})
    return None if device.type == "cpu" else device


RETURN = "return"
"""The name of the implicit last call of every rank, after its function has returned."""


class ReduceOp(Enum):
    """How a reduction combines the ranks' elements. Integers wrap around, and NaN propagates."""

    SUM = "sum"
    PRODUCT = "product"
    MIN = "min"
    MAX = "max"


class CallSignature(NamedTuple):
    """One rank's call, which the ranks compare before they interpret received buffers.

    `layout` is None if this rank does not specify it.
    """

    rank: int
    name: str
    layout: Layout | None = None
    options: tuple[str, ...] = ()

    def merge(self, other: "CallSignature") -> "CallSignature":
        """Return whichever of two matching signatures has a layout. Raise if they do not match."""
        layouts_differ = self.layout and other.layout and self.layout != other.layout
        if layouts_differ or (self.name, self.options) != (other.name, other.options):
            raise CollectiveMismatchError(
                f"{self}, but {other}. Every rank must call the same collectives in the same "
                "order, with the same shapes and dtypes."
            )
        return self if self.layout else other

    def __str__(self) -> str:
        if self.name == RETURN:
            return f"rank {self.rank} returned from its function"
        arguments = (str(self.layout), *self.options) if self.layout else self.options
        return f"rank {self.rank} called {self.name}({', '.join(arguments)})"
