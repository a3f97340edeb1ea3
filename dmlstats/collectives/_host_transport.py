"""The transport for host memory: recursive doubling for small messages, a ring for large ones.

A buffer that was sent or received is never modified, because sockets flush asynchronously and
in-process workers pass references.
"""

import math
from collections.abc import Callable, Coroutine, Iterator, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any

import numpy as np

from dmlstats.collectives._packing import Buffers, CallSignature, Layout, Packed, ReduceOp

# Up to this size, the latency of a step exceeds its transfer time.
SMALL_BYTES = 256 * 1024
# The maximum size of one message of the ring, which bounds how long it blocks the event loop.
CHUNK_BYTES = 4 * 1024 * 1024

_UFUNCS: dict[ReduceOp, np.ufunc] = {
    ReduceOp.SUM: np.add,
    ReduceOp.PRODUCT: np.multiply,
    ReduceOp.MIN: np.minimum,
    ReduceOp.MAX: np.maximum,
}

type ArraysByRank = Sequence[np.ndarray] | np.ndarray


class Links:
    """Ordered messages between one rank and its peers. This base class serves a single rank."""

    def start[T](self, algorithm: Callable[[], Coroutine[Any, Any, T]]) -> Future[T]:
        """Run `algorithm` after those started before it. It fails if the ranks are aborted."""
        future: Future[T] = Future()
        try:
            algorithm().send(None)  # Without peers it never suspends.
        except StopIteration as stop:
            future.set_result(stop.value)
        return future

    async def send(self, peer: int, message: object) -> None:
        """Deliver `message`, whether or not `peer` has called `receive` yet."""
        raise LookupError(f"there is no rank {peer}")

    async def receive(self, peer: int) -> Any:
        raise LookupError(f"there is no rank {peer}")

    def exchange(self, outgoing: ArraysByRank, incoming: ArraysByRank) -> None:
        """Send `outgoing[peer]` to each peer, and overwrite `incoming[peer]` with the one it sends.

        The arrays are C-contiguous, and the rank's own entries are ignored. This blocks, and does
        not compare the ranks' calls, so it is only for ranks that run the same program.
        """

    def raise_if_aborted(self) -> None:
        """Raise the error that aborted the ranks. A single rank is never aborted."""


def is_small_message(nbytes: int, rank_count: int) -> bool:
    """Return whether sending `nbytes` log₂ n times is faster than the 2(n − 1) steps of a ring."""
    return nbytes <= SMALL_BYTES * max(rank_count - 1, 1) / max(math.log2(rank_count), 1)


class HostTransport:
    """Collectives over flat NumPy buffers, or those of any device when there is only one rank.

    Every collective begins with `match_calls`, so mismatched calls raise instead of deadlocking.
    Small payloads are sent in the same messages.

    The transport takes ownership of input buffers. The caller owns the results, except that those
    of `gather` are read-only. If `root` is None, every rank gets the result.
    """

    def __init__(self, links: Links, rank: int, size: int) -> None:
        self.links = links
        self._rank = rank
        self._size = size

    async def match_calls(
        self,
        signature: CallSignature,
        payload: Any = None,
        merge: Callable[[Any, Any], Any] = lambda a, b: a or b,
    ) -> tuple[CallSignature, Any]:
        """Return the signature that all ranks share, and the merge of their payloads."""
        return await self._merge_all(
            (signature, payload), lambda low, high: (low[0].merge(high[0]), merge(low[1], high[1]))
        )

    async def reduce(
        self, signature: CallSignature, packed: Packed, op: ReduceOp, root: int | None
    ) -> Packed | None:
        results = await self._reduce_buffers(signature, packed, op, root)
        return Packed(packed.layout, results) if root in (None, self._rank) else None

    async def broadcast(
        self, signature: CallSignature, buffers: Buffers | None, root: int
    ) -> Packed:
        layout = signature.layout
        is_small = layout and not layout.on_gpu and is_small_message(layout.nbytes, self._size)
        signature, shared = await self.match_calls(signature, buffers if is_small else None)
        assert signature.layout
        if shared:
            return Packed(signature.layout, [buffer.copy() for buffer in shared])
        return Packed(
            signature.layout, await self._broadcast_buffers(signature.layout, buffers, root)
        )

    async def gather(
        self, signature: CallSignature, packed: Packed, root: int | None
    ) -> list[Packed] | None:
        # A large payload that only the root needs is sent to it directly.
        is_shared = root is None or packed.layout.nbytes * self._size <= SMALL_BYTES
        local = {self._rank: packed}
        _, shared = await self.match_calls(
            signature, local if is_shared else {}, lambda a, b: a | b
        )
        if root is not None and root != self._rank:
            if not is_shared:
                await self.links.send(root, packed)
            return None
        by_rank = shared | local
        return [by_rank.get(rank) or await self.links.receive(rank) for rank in range(self._size)]

    async def _reduce_buffers(
        self, signature: CallSignature, packed: Packed, op: ReduceOp, root: int | None
    ) -> Buffers:
        if self._size == 1:
            return packed.buffers
        combine = partial(_combine, op)
        if is_small_message(packed.layout.nbytes, self._size):
            _, shared = await self.match_calls(
                signature, packed.buffers, lambda a, b: list(map(combine, a, b))
            )
            return [buffer.copy() for buffer in shared]
        await self.match_calls(signature)
        results = [np.empty_like(buffer) for buffer in packed.buffers]
        for chunks, out in zip(self._split(packed.buffers), self._split(results), strict=True):
            await self._gather_into(out, await self._reduce_scatter(chunks, combine), root)
        return results

    async def _broadcast_buffers(
        self, layout: Layout, buffers: Buffers | None, root: int
    ) -> Buffers:
        """Return copies of the root's buffers, which `match_calls` did not carry."""
        if buffers and self._size == 1:
            return buffers
        results = [np.empty(length, dtype) for dtype, length in layout.get_buffer_lengths().items()]
        sources = self._split(buffers or [])
        for out in self._split(results):
            await self._gather_into(out, await self._scatter(next(sources, None), root), None)
        return results

    def _split(self, buffers: Buffers) -> Iterator[list[np.ndarray]]:
        """Yield consecutive segments of the buffers, each as one chunk per rank."""
        for buffer in buffers:
            segment_length = self._size * CHUNK_BYTES // buffer.itemsize
            for start in range(0, len(buffer), segment_length):
                yield np.array_split(buffer[start : start + segment_length], self._size)

    # The communication patterns. A list of `chunks` has one array per rank.

    async def _merge_all[T](self, value: T, merge: Callable[[T, T], T]) -> T:
        """Return the merge of all ranks' values on every rank, in at most log2(size) + 2 steps.

        Both partners compute `merge(lower rank's, higher rank's)`, so their results are bitwise
        equal. A rank beyond the largest power of two delegates to the rank `group_size` below it.
        """
        rank, links = self._rank, self.links
        group_size = 1 << (self._size.bit_length() - 1)
        if rank >= group_size:
            await links.send(rank - group_size, value)
            return await links.receive(rank - group_size)
        has_extra_rank = rank + group_size < self._size
        if has_extra_rank:
            value = merge(value, await links.receive(rank + group_size))
        for bit in range(group_size.bit_length() - 1):
            partner = rank ^ (1 << bit)
            await links.send(partner, value)
            received = await links.receive(partner)
            value = merge(value, received) if rank < partner else merge(received, value)
        if has_extra_rank:
            await links.send(rank + group_size, value)
        return value

    async def _reduce_scatter(
        self, chunks: list[np.ndarray], combine: Callable[[np.ndarray, np.ndarray], np.ndarray]
    ) -> np.ndarray:
        """Return the reduction of `chunks[rank]` over all ranks."""
        reduced = chunks[self._rank - 1]
        for step in range(2, self._size + 1):
            reduced = combine(await self._shift_ring(reduced), chunks[self._rank - step])
        return reduced

    async def _scatter(self, chunks: list[np.ndarray] | None, root: int) -> np.ndarray:
        """Return the root's `chunks[rank]`. Other ranks pass `chunks=None`."""
        if chunks is None:
            return await self.links.receive(root)
        for peer, chunk in enumerate(chunks):
            if peer != root:
                await self.links.send(peer, chunk)
        return chunks[root]

    async def _gather_into(
        self, chunks: list[np.ndarray], chunk: np.ndarray, root: int | None
    ) -> None:
        """Fill `chunks` with each rank's `chunk`, on `root`, or on all ranks if it is None."""
        if root is None:
            chunks[self._rank][:] = chunk
            for step in range(1, self._size):
                chunk = await self._shift_ring(chunk)
                chunks[self._rank - step][:] = chunk
        elif root == self._rank:
            for rank, out in enumerate(chunks):
                out[:] = chunk if rank == root else await self.links.receive(rank)
        else:
            await self.links.send(root, chunk)

    async def _shift_ring(self, chunk: np.ndarray) -> np.ndarray:
        """Send `chunk` to the next rank, and return that of the previous rank."""
        await self.links.send((self._rank + 1) % self._size, chunk)
        return await self.links.receive((self._rank - 1) % self._size)


def _combine(op: ReduceOp, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    # An overflow warning would come from the event loop of an arbitrary rank.
    with np.errstate(all="ignore"):
        return _UFUNCS[op](a, b)
