"""The public collectives: argument checks, packing, and handles to the results."""

import operator
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from functools import cache, partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from dmlstats.collectives._host_transport import HostTransport
from dmlstats.collectives._packing import CallSignature, Layout, Packed, Payload, ReduceOp


class Work[T]:
    """A handle to a started collective, which progresses whether or not `wait` is called."""

    def __init__(self, pending: Future[Any], decode: Callable[[Any], T]) -> None:
        self._pending = pending
        # `wait` decodes, so that unpickling never blocks the worker's event loop.
        self._get_result = cache(lambda: decode(pending.result()))
        self._lock = threading.Lock()

    def done(self) -> bool:
        """Return whether the collective has finished or failed, so that `wait` will not block."""
        return self._pending.done()

    def wait(self) -> T:
        """Return the result, the same object on every call, or raise the collective's error."""
        with self._lock:
            return self._get_result()


class Communicator:
    """One rank's interface to the collectives of its group. `current` returns it.

    Every rank must make the same calls in the same order, from one thread at a time. Each call
    copies its input and returns a `Work` at once. Arrays have dtype uint8, int8, int16, int32,
    int64, float32 or float64. Ranks that receive a result all receive the same bits.

    Arrays on a GPU go through NCCL, and their results are CuPy arrays, ready on any stream. In one
    call, either every rank's arrays are on a GPU or none are.

    Attributes
    ----------
    rank : int
        This rank's index, from 0. Ranks on one host have consecutive indices.
    size : int
        The number of ranks.
    local_rank : int
        This rank's index among the ranks on its host.

    Examples
    --------
    >>> from dmlstats.collectives import current, run_single_rank
    >>> run_single_rank(lambda: current().allreduce([1.0, 2.0]).wait())
    array([1., 2.])
    """

    def __init__(self, transport: HostTransport, rank: int, size: int, local_rank: int) -> None:
        self._transport = transport
        self.rank = rank
        self.size = size
        self.local_rank = local_rank

    def __repr__(self) -> str:
        return f"Communicator(rank={self.rank}, size={self.size}, local_rank={self.local_rank})"

    def allreduce(self, x: ArrayLike, op: ReduceOp = ReduceOp.SUM) -> Work[np.ndarray]:
        """Reduce the ranks' arrays elementwise, and return the result on every rank.

        Parameters
        ----------
        x : array_like
            Of the same shape and dtype on every rank.
        op : ReduceOp, default=ReduceOp.SUM

        Returns
        -------
        Work
            Its result is a new array with the shape and dtype of `x`.
        """
        return self._reduce("allreduce", Payload.from_array(x), op, None)

    def reduce(
        self, x: ArrayLike, op: ReduceOp = ReduceOp.SUM, root: int = 0
    ) -> Work[np.ndarray | None]:
        """Reduce the ranks' arrays elementwise, and return the result on `root`.

        Parameters
        ----------
        x : array_like
            Of the same shape and dtype on every rank.
        op : ReduceOp, default=ReduceOp.SUM
        root : int, default=0
            The rank that gets the result.

        Returns
        -------
        Work
            Its result is that of `allreduce` on `root`, and None on other ranks.
        """
        return self._reduce("reduce", Payload.from_array(x), op, self._check_root(root))

    def allreduce_gradients(
        self, arrays: Sequence[ArrayLike] | Mapping[Any, ArrayLike], op: ReduceOp = ReduceOp.SUM
    ) -> Work[Any]:
        """Allreduce several arrays in one message.

        Parameters
        ----------
        arrays : list or dict of array_like
            They may differ in shape and dtype. Every rank lists them in the same order.
        op : ReduceOp, default=ReduceOp.SUM

        Returns
        -------
        Work
            Its result is a list of the reduced arrays, or a dict with the same keys.
        """
        return self._reduce("allreduce_gradients", Payload.from_arrays(arrays), op, None)

    def broadcast(self, x: Any, root: int = 0) -> Work[Any]:
        """Copy the root's arrays to every rank, in one message.

        Parameters
        ----------
        x : array, or list or dict of arrays
            The other ranks pass None, or arrays of the same shapes and dtypes as the root's.
        root : int, default=0
            The rank that sends.

        Returns
        -------
        Work
            Its result is a new array, list or dict.
        """
        payload = None if x is None and self.rank != root else Payload.from_arrays(x)
        return self._broadcast("broadcast", payload, root)

    def allgather(self, x: ArrayLike) -> Work[np.ndarray]:
        """Copy all the ranks' arrays to every rank.

        Parameters
        ----------
        x : array_like
            Of the same shape and dtype on every rank.

        Returns
        -------
        Work
            Its result is the arrays in rank order, stacked on a new first axis.
        """
        packed = Payload.from_array(x).pack()
        signature = self._build_signature("allgather", packed.layout)
        return self._start(
            lambda gathered: np.stack(_unpack_gathered(gathered)),
            self._transport.gather,
            signature,
            packed,
            None,
        )

    def barrier(self) -> Work[None]:
        """Return a `Work` that is done once every rank has called `barrier`."""
        return self._start_barrier("barrier")

    def broadcast_object[T](self, obj: T | None, root: int = 0) -> Work[T]:
        """Copy the root's picklable object to every rank. Only the root's `obj` is read."""
        payload = Payload.from_object(obj) if self.rank == root else None
        return self._broadcast("broadcast_object", payload, root)

    def allgather_object[T](self, obj: T) -> Work[list[T]]:
        """Copy all the ranks' picklable objects to every rank, in rank order."""
        return self._gather_objects("allgather_object", obj, None)

    def gather_object[T](self, obj: T, root: int = 0) -> Work[list[T] | None]:
        """Copy all the ranks' picklable objects to `root`, in rank order. Other ranks get None."""
        return self._gather_objects("gather_object", obj, self._check_root(root))

    def raise_if_aborted(self) -> None:
        """Raise if a peer has failed or the caller has cancelled the launch.

        This is cheap and thread-safe. Call it between long steps of local work.
        """
        self._transport.links.raise_if_aborted()

    def _start(self, decode: Callable[[Any], Any], collective: Any, *arguments: Any) -> Work[Any]:
        """Queue the coroutine `collective(*arguments)`. `decode` converts its result."""
        return Work(self._transport.links.start(partial(collective, *arguments)), decode)

    def _start_barrier(self, name: str) -> Work[None]:
        return self._start(lambda _: None, self._transport.match_calls, self._build_signature(name))

    def _reduce(self, name: str, payload: Payload, op: ReduceOp, root: int | None) -> Work[Any]:
        if not isinstance(op, ReduceOp):
            raise TypeError(f"op must be a ReduceOp, such as ReduceOp.SUM; got {op!r}.")
        signature = self._build_signature(name, payload.layout, op=op.name, root=root)
        arguments = signature, payload.pack(), op, root
        return self._start(
            lambda packed: packed and packed.unpack(), self._transport.reduce, *arguments
        )

    def _broadcast(self, name: str, payload: Payload | None, root: int) -> Work[Any]:
        root = self._check_root(root)
        signature = self._build_signature(name, payload.layout if payload else None, root=root)
        buffers = payload.pack().buffers if payload and self.rank == root else None
        return self._start(Packed.unpack, self._transport.broadcast, signature, buffers, root)

    def _gather_objects(self, name: str, obj: object, root: int | None) -> Work[Any]:
        arguments = self._build_signature(name, root=root), Payload.from_object(obj).pack(), root
        return self._start(_unpack_gathered, self._transport.gather, *arguments)

    def _build_signature(
        self, name: str, layout: Layout | None = None, **options: object
    ) -> CallSignature:
        texts = tuple(f"{key}={value}" for key, value in options.items() if value is not None)
        return CallSignature(self.rank, name, layout, texts)

    def _check_root(self, root: int) -> int:
        root = operator.index(root)
        if not 0 <= root < self.size:
            raise ValueError(f"root must be a rank from 0 to {self.size - 1}; got {root}.")
        return root


def _unpack_gathered(gathered: list[Packed] | None) -> Any:
    return gathered and [packed.unpack() for packed in gathered]
