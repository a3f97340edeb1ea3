"""Many ranks in one process, on links that count the host transport's messages and bytes."""

import asyncio
import pickle
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from dmlstats.collectives import Communicator, _host_transport


class CountingLinks:
    """Links through queues. `step_count` is the longest chain of messages to this rank."""

    def __init__(self, queues: Any, rank: int) -> None:
        self.queues, self.rank = queues, rank
        self.step_count = self.message_count = self.sent_bytes = self.received_bytes = 0

    def start(self, algorithm: Callable[[], Any]) -> Any:
        self.task = asyncio.ensure_future(algorithm())
        return self.task

    async def send(self, peer: int, message: object) -> None:
        serialized = pickle.dumps(message)
        self.message_count += 1
        self.sent_bytes += len(serialized)
        self.queues[self.rank, peer].put_nowait((self.step_count + 1, serialized))

    async def receive(self, peer: int) -> Any:
        step_count, serialized = await self.queues[peer, self.rank].get()
        self.step_count = max(self.step_count, step_count)
        self.received_bytes += len(serialized)
        return pickle.loads(serialized)


def simulate_collective(
    size: int, call: Callable[[Communicator], Any]
) -> tuple[list, list[CountingLinks]]:
    """Make one collective call on each rank. Return the results and the links."""

    async def run_ranks() -> tuple[list, list[CountingLinks]]:
        queues: Any = defaultdict(asyncio.Queue)
        links = [CountingLinks(queues, rank) for rank in range(size)]
        handles = [
            call(Communicator(_host_transport.HostTransport(link, rank, size), rank, size, rank))
            for rank, link in enumerate(links)
        ]
        await asyncio.wait_for(asyncio.gather(*(link.task for link in links)), 30)
        assert all(queue.empty() for queue in queues.values())
        return [work.wait() for work in handles], links

    return asyncio.run(run_ranks())
