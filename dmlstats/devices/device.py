"""The interface of a processor and its memory."""

import time
import weakref
from abc import abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from dmlstats.devices.columns import Array, Columns, is_column_major
from dmlstats.devices.kernel_api.forests import ForestKernels
from dmlstats.devices.kernel_api.glm import GlmKernels
from dmlstats.devices.kernel_api.grouped import GroupKernels
from dmlstats.devices.kernel_api.kmeans import KMeansKernels
from dmlstats.devices.kernel_api.linalg import LinalgKernels
from dmlstats.devices.kernel_api.metrics import MetricKernels
from dmlstats.devices.kernel_api.mixture import MixtureKernels
from dmlstats.devices.kernel_api.moments import MomentKernels
from dmlstats.devices.kernel_api.neighbors import NeighborKernels
from dmlstats.devices.kernel_api.quantiles import QuantileKernels, SegmentKernels
from dmlstats.devices.kernel_api.splits import SplitKernels
from dmlstats.devices.kernel_api.tree_prediction import TreePredictionKernels
from dmlstats.devices.kernel_api.trees import TreeGrowthKernels


class BlockPlan(NamedTuple):
    """How to split a table into blocks for a device.

    Attributes
    ----------
    target_count : int
        The number of blocks that saturates the device, if the table is large enough.
    min_elements, max_elements : int
        Bounds on a block's rows × columns.
    concurrency : int
        The number of blocks to run in parallel, each on its own thread.
    """

    target_count: int
    min_elements: int
    max_elements: int
    concurrency: int


@dataclass
class Timer:
    """The result of `Device.timer`. `seconds` is set when the timed block ends."""

    seconds: float = float("nan")


class Device(
    LinalgKernels,
    ForestKernels,
    GlmKernels,
    KMeansKernels,
    NeighborKernels,
    GroupKernels,
    MetricKernels,
    MixtureKernels,
    MomentKernels,
    SplitKernels,
    QuantileKernels,
    SegmentKernels,
    TreeGrowthKernels,
    TreePredictionKernels,
):
    """A processor and its memory. Only its kernels are written once for each kind of device.

    Tables, weights and outputs live on the device. Shifts, matrices and sums, which are small, are
    NumPy arrays on the host. A shift is float64, with float32 values for float32 columns.

    Attributes
    ----------
    type : str
        The device type: "cpu" or "cuda".
    index : int
        The index among the devices of that type.
    """

    type: str
    index: int

    def __init__(self) -> None:
        self._allocated: dict[int, int] = {}

    def __repr__(self) -> str:
        return f"Device({self.type}:{self.index})"

    def __reduce__(self) -> tuple[Any, ...]:
        from dmlstats.devices import cpu_device, cuda_device

        return (cpu_device, ()) if self.type == "cpu" else (cuda_device, (self.index,))

    @abstractmethod
    def activate(self, after: Any = None) -> AbstractContextManager[None]:
        """Return a context in which the calling thread works on this device, on its own stream.

        Work in the context follows what the thread has queued so far. Leaving the context waits
        for that work, so its results can then be used on any stream.

        Parameters
        ----------
        after : stream, optional
            Another stream to follow: `current_stream()` of the thread that produced the data.
        """

    def make_current(self) -> AbstractContextManager[Any]:
        """Return a context in which the calling thread works on this device, with no waits."""
        return nullcontext()

    @abstractmethod
    def current_stream(self) -> Any:
        """Return the stream on which the calling thread queues work. The CPU's is None."""

    @abstractmethod
    def order_streams(self, first: Any, then: Any) -> None:
        """Make later work on `then` follow what is queued on `first`. The host does not wait."""

    @abstractmethod
    def synchronize(self) -> None:
        """Wait for all the work that is queued on the device."""

    @contextmanager
    def timer(self) -> Iterator[Timer]:
        """Time a block of code, with the work that it queues and without earlier work.

        Examples
        --------
        >>> from dmlstats.devices import cpu_device
        >>> with cpu_device().timer() as timer:
        ...     total = sum(range(1000))
        >>> timer.seconds > 0
        True
        """
        timer = Timer()
        self.synchronize()
        start = time.perf_counter()
        yield timer
        self.synchronize()
        timer.seconds = time.perf_counter() - start

    @abstractmethod
    def generator(self, seed: int) -> Any:
        """Return a NumPy-style random generator of arrays on the device.

        A seed always gives the same numbers on one kind of device, and others on another kind.
        """

    def allocate(self, shape: int | tuple[int, ...], dtype: Any, order: str = "C") -> Array:
        """Return a new array, in order "C" or "F", with uninitialized values."""
        array = self._empty(shape, dtype, order)
        self._allocated[id(array)] = array.nbytes
        weakref.finalize(array, self._allocated.pop, id(array))
        return array

    @abstractmethod
    def _empty(self, shape: int | tuple[int, ...], dtype: Any, order: Any) -> Array: ...

    @abstractmethod
    def free(self, array: Array) -> None:
        """Release an array, in stream order.

        Its memory is reused only when the work queued on the current stream has finished and the
        last reference to it is dropped. So a live view stays valid.
        """

    @property
    def allocated_bytes(self) -> int:
        """The size of the arrays from `allocate` whose memory cannot be reused yet."""
        return sum(self._allocated.copy().values())

    @abstractmethod
    def holds(self, array: Array) -> bool:
        """Return whether this is the device's own type of array, in the device's own memory."""

    def adopt(self, data: Any) -> Array:
        """Return DLPack data on this device as the device's own type of array, without a copy.

        The current stream is ordered after the work that produces the data.
        """
        from dmlstats.devices import device_of

        if self.holds(data):
            return data
        if (actual := device_of(data)) is not self:
            raise ValueError(f"The data is on {actual}, so {self} cannot use it without a copy.")
        return self._from_dlpack(data)

    @abstractmethod
    def _from_dlpack(self, data: Any) -> Array: ...

    def copy(self, source: Array, out: Array) -> None:
        """Copy an array to one of the same shape and dtype. Either may be on the host instead.

        A host source may change, and a host `out` is complete, as soon as this returns.
        """
        _check_same_type(source=source, out=out)
        for name, array in ("source", source), ("out", out):
            if not isinstance(array, np.ndarray):
                self._check_on_device(**{name: array})
        self._copy(source, out)

    @abstractmethod
    def _copy(self, source: Array, out: Array) -> None: ...

    def zero(self, array: Array) -> None:
        """Set every value of an array to zero."""
        self._check_on_device(array=array)
        array[...] = 0

    def add(self, source: Array, out: Array) -> None:
        """Add an array to `out`, which has the same shape and dtype."""
        self._check_on_device(source=source, out=out)
        _check_same_type(source=source, out=out)
        out += source

    @abstractmethod
    def to_host(self, array: Array) -> np.ndarray:
        """Return the array's values in NumPy, without a copy if they are on the host already."""

    def to_device(self, array: Array) -> Array:
        """Return a NumPy array's values on the device. Its own arrays are returned as they are."""
        if self.holds(array):
            return array
        out = self._allocate_like(array)
        self.copy(array, out)
        return out

    def stage(self, columns: Columns) -> Columns:
        """Return the columns on the device. Each panel keeps its dtype and memory order."""
        return Columns(tuple(map(self.to_device, columns.panels)))

    @contextmanager
    def staged_output(self, out: Array) -> Iterator[Array]:
        """Yield an array on the device to fill, which is copied to `out` when the context ends."""
        if self.holds(out):
            yield out
            return
        on_device = self._allocate_like(out)
        yield on_device
        self.copy(on_device, out)

    def _allocate_like(self, array: Array) -> Array:
        return self.allocate(array.shape, array.dtype, "F" if is_column_major(array) else "C")

    def _check_on_device(self, **arrays: Array) -> None:
        from dmlstats.devices import device_of

        for name, array in arrays.items():
            if self.holds(array):
                continue
            if (actual := device_of(array)) is self:
                raise TypeError(
                    f"{name} is a {type(array).__name__}, which {self} must adopt first."
                )
            raise ValueError(f"{name} is on {actual}, not on {self}. Copy it there first.")

    @abstractmethod
    def plan_blocks(self, threads: int, staged: bool = False) -> BlockPlan:
        """Return the block sizes that fit in the free memory, and how many blocks run in parallel.

        Parameters
        ----------
        threads : int
            The number of cores that the caller may use.
        staged : bool
            Whether the blocks come from the host, through `stage`.
        """

    def adam_step(
        self,
        parameters: Array,
        gradient: Array,
        mean: Array,
        mean_square: Array,
        step: int,
        *,
        learning_rate: float = 1e-3,
        beta1: float = 0.9,
        beta2: float = 0.999,
        epsilon: float = 1e-8,
        weight_decay: float = 0.0,
    ) -> None:
        """Take one step of Adam, in place and in one pass over the arrays.

        Parameters
        ----------
        parameters, gradient, mean, mean_square : arrays
            C-contiguous, of one shape, and all float32 or all float64. `mean` and `mean_square`
            are the running moments of the gradient; start them at zero. `gradient` is only read.
        step : int
            The number of this step, from 1, for the bias correction.
        learning_rate, beta1, beta2, epsilon : float
            As in Kingma and Ba (2015).
        weight_decay : float
            Decoupled, as in AdamW: parameters shrink by `learning_rate * weight_decay` a step.

        Examples
        --------
        >>> import numpy as np
        >>> from dmlstats.devices import cpu_device
        >>> w, mean, mean_square = np.ones(2), np.zeros(2), np.zeros(2)
        >>> gradient = np.array([3.0, -4.0])
        >>> cpu_device().adam_step(w, gradient, mean, mean_square, 1, learning_rate=0.1)
        >>> w.round(6)
        array([0.9, 1.1])
        """
        arrays = {
            "parameters": parameters,
            "gradient": gradient,
            "mean": mean,
            "mean_square": mean_square,
        }
        if parameters.dtype not in (np.float32, np.float64):
            raise TypeError(f"parameters must be float32 or float64, got {parameters.dtype}.")
        self._check_on_device(**arrays)
        _check_same_type(**arrays)
        for name, array in arrays.items():
            if name != "gradient" and not array.flags.c_contiguous:
                raise ValueError(f"{name} must be C-contiguous, to be updated in place.")
        if step < 1:
            raise ValueError(f"step must be at least 1, got {step}.")
        if not (0 <= beta1 < 1 and 0 <= beta2 < 1):
            raise ValueError(f"beta1 and beta2 must be in [0, 1), got {beta1} and {beta2}.")
        if min(learning_rate, epsilon, weight_decay) < 0:
            raise ValueError(
                f"learning_rate, epsilon and weight_decay must not be negative, got "
                f"{learning_rate}, {epsilon} and {weight_decay}."
            )
        step_size = learning_rate / (1 - beta1**step)
        shrinkage = 1 - learning_rate * weight_decay
        scalars = beta1, beta2, step_size, 1 / (1 - beta2**step), epsilon, shrinkage
        self._adam_update(*(array.ravel() for array in arrays.values()), *map(float, scalars))

    @abstractmethod
    def _adam_update(self, *arguments: Any) -> None:
        """Run the fused update; `cpu.elementwise.adam` names the arguments."""


def _check_same_type(**arrays: Array) -> None:
    (first_name, first), *other_arrays = arrays.items()
    for name, array in other_arrays:
        if (array.shape, array.dtype) != (first.shape, first.dtype):
            raise ValueError(
                f"{name} is {array.dtype} of shape {array.shape}, but {first_name} is "
                f"{first.dtype} of shape {first.shape}."
            )
