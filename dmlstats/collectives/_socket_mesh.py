"""Sockets between all ranks of a launch, which each rank's own thread reads and writes.

A message through a worker's event loop takes about a millisecond, and is copied several times. That
is too slow for a program with thousands of exchanges. Each socket is opened as a Dask connection to
the peer's worker, so it has the cluster's TLS, and needs no other port.
"""

import asyncio
import socket
from selectors import EVENT_READ, EVENT_WRITE, DefaultSelector
from ssl import SSLWantReadError, SSLWantWriteError
from typing import Any

import numpy as np
from distributed import Worker

from dmlstats._dask_internals import connect, detach_socket
from dmlstats.collectives._errors import CollectiveMismatchError
from dmlstats.collectives._host_transport import ArraysByRank
from dmlstats.collectives._point_to_point import DaskLinks

_ABORT_POLL_SECONDS = 0.05

# The bytes that remain to be sent or received, by the peer's rank and the selector's event.
type _Transfers = dict[tuple[int, int], memoryview]


class SocketMesh:
    """Connects at the first exchange. `accept` and `close` run on the worker's event loop."""

    def __init__(self, worker: Worker, links: DaskLinks, rank: int) -> None:
        self._worker, self._links, self._rank = worker, links, rank
        self._peers = [peer for peer in range(len(links.addresses)) if peer != rank]
        self._sockets: dict[int, socket.socket] = {}
        self._is_complete = asyncio.Event()
        self._is_connected, self._is_closed = not self._peers, False

    def exchange(self, outgoing: ArraysByRank, incoming: ArraysByRank) -> None:
        """See `Links.exchange`."""
        if not self._is_connected:
            self._connect()
        # The sizes go first, so that no array is sent until every rank reads. A connection with
        # unread data would otherwise exceed Dask's TCP timeout while a slow peer computes.
        sizes = np.array([[array.nbytes] for array in outgoing], np.int64)
        received_sizes = np.empty_like(sizes)
        self._transfer(sizes, self._peers, received_sizes, self._peers)
        for peer in self._peers:
            if (size := received_sizes[peer, 0]) != incoming[peer].nbytes:
                raise CollectiveMismatchError(
                    f"rank {peer} sent {size} bytes to rank {self._rank}, which expected "
                    f"{incoming[peer].nbytes}."
                )
        self._transfer(outgoing, self._peers, incoming, self._peers)

    def accept(self, comm: Any, source: int) -> None:
        """Take the socket of a Dask connection to the rank `source`."""
        if self._is_closed:  # The connection to another peer failed while this one was opened.
            comm.abort()
            return
        self._sockets[source] = detach_socket(comm)
        if len(self._sockets) == len(self._peers):
            self._is_complete.set()

    def close(self) -> None:
        self._is_closed = True
        for connection in self._sockets.values():
            connection.close()

    def _connect(self) -> None:
        self._links.submit(self._open_sockets).result()
        # The accepting rank writes first: until it has detached, its event loop would read.
        flags = np.zeros((len(self._peers) + 1, 1), np.uint8)
        self._transfer(flags, self._peers[self._rank :], flags, self._peers[: self._rank])
        self._is_connected = True

    async def _open_sockets(self) -> None:
        await asyncio.gather(*map(self._open_socket, range(self._rank)))
        await self._is_complete.wait()

    async def _open_socket(self, peer: int) -> None:
        message = {"launch": self._links.launch, "source": self._rank, "reply": False}
        try:
            comm = await connect(self._links.addresses[peer], **self._worker.connection_args)
            await comm.write({"op": "dmlstats_accept", **message})
        except OSError as error:
            raise self._links.make_lost_peer_error(peer) from error
        self.accept(comm, peer)

    def _transfer(
        self, outgoing: ArraysByRank, targets: list[int], incoming: ArraysByRank, sources: list[int]
    ) -> None:
        directions = (EVENT_WRITE, outgoing, targets), (EVENT_READ, incoming, sources)
        transfers = {
            (peer, event): arrays[peer].data.cast("B")
            for event, arrays, peers in directions
            for peer in peers
            if arrays[peer].size
        }
        while transfers:
            if not self._advance(transfers):
                self._wait(transfers)

    def _advance(self, transfers: _Transfers) -> bool:
        """Move the bytes that need no waiting, and return whether there were any."""
        has_advanced = False
        for (peer, event), view in list(transfers.items()):
            connection = self._sockets[peer]
            try:
                count = (connection.recv_into if event == EVENT_READ else connection.send)(view)
            except (BlockingIOError, SSLWantReadError, SSLWantWriteError):
                continue
            except OSError as error:
                raise self._links.make_lost_peer_error(peer) from error
            if not count:
                raise self._links.make_lost_peer_error(peer)
            transfers[peer, event], has_advanced = view[count:], True
            if count == len(view):
                del transfers[peer, event]
        return has_advanced

    def _wait(self, transfers: _Transfers) -> None:
        with DefaultSelector() as selector:
            for peer in {peer for peer, _ in transfers}:
                events = sum(e for e in (EVENT_READ, EVENT_WRITE) if (peer, e) in transfers)
                selector.register(self._sockets[peer], events)
            selector.select(_ABORT_POLL_SECONDS)
        self._links.raise_if_aborted()
