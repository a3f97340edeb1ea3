"""Records where a cluster's workers compute summaries, and how often they call NCCL."""

from collections import Counter
from contextlib import ExitStack, contextmanager
from unittest import mock

from dmlstats._engine.executors.local_pass import PassRunner

_patches = ExitStack()
_counts = Counter()


def _start_recording():
    from dmlstats.devices.cuda.nccl import Nccl

    evaluate_node, allreduce = PassRunner._evaluate_node, Nccl.allreduce

    def count_rows(runner, node, key, get_block, *arguments):
        evaluate_node(runner, node, key, get_block, *arguments)
        if node.requests:
            _counts[f"{get_block().device.type} rows"] += get_block().X.n_rows

    def count_allreduce(*arguments):
        _counts["NCCL allreduces"] += 1
        return allreduce(*arguments)

    _counts.clear()
    _patches.enter_context(mock.patch.object(PassRunner, "_evaluate_node", count_rows))
    _patches.enter_context(mock.patch.object(Nccl, "allreduce", count_allreduce))


def _stop_recording():
    _patches.close()
    return dict(_counts)


@contextmanager
def record_workers(client):
    """Yield a list that, on exit, holds each worker's `Counter`.

    Its keys are "cuda rows" and "cpu rows", for the blocks that were summarized, and
    "NCCL allreduces".
    """
    counts = []
    client.run(_start_recording)
    try:
        yield counts
    finally:
        counts += map(Counter, client.run(_stop_recording).values())
