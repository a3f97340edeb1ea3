"""The histograms of a tree's open nodes: their sums over the ranks, and their best splits."""

from itertools import pairwise

import numpy as np

from dmlstats._engine.core.rank_program import RankContext
from dmlstats._solvers.trees.training_table import TrainingTable
from dmlstats.devices.kernel_api.trees import HistogramLayout, Shard, SplitRules

# The histograms of one exchange, whose copies then stay in the cache.
_EXCHANGE_BYTES = 2**21


class HistogramPool:
    """Every rank has the whole histograms, after an allreduce, and searches all of them."""

    def __init__(
        self, context: RankContext, table: TrainingTable, layout: HistogramLayout, slot_count: int
    ) -> None:
        self._context, self._table, self._layout = context, table, layout
        shape = slot_count, 3, int(layout.starts[-1])
        self._histograms = table.device.allocate(shape, np.float64)

    def build(
        self, shard: Shard, output: int, node_indices: np.ndarray, slots: np.ndarray, adds: bool
    ) -> None:
        """Sum a shard's rows. See `TreeGrowthKernels.build_histograms`."""
        self._table.device.build_histograms(
            shard, output, self._layout, node_indices, slots, self._histograms, adds,
            self._context.thread_count,
        )  # fmt: skip

    def find_splits(
        self,
        rules: SplitRules,
        nodes: np.ndarray,
        pairs: np.ndarray,
        slots: np.ndarray,
        is_allowed: np.ndarray,
    ) -> None:
        """Sum the `slots` that were built over the ranks. See `TreeGrowthKernels.find_splits`."""
        context, table, histograms = self._context, self._table, self._histograms
        if context.size > 1:
            indices = table.device.to_device(slots)
            local_sums = histograms[indices]
            if not table.local_row_count:
                local_sums[...] = 0
            histograms[indices] = context.allreduce(local_sums)
        table.device.find_splits(
            histograms, self._layout, rules, nodes, pairs, is_allowed, context.thread_count
        )


class ScatteredHistogramPool:
    """Each rank has the sums of one range of columns, and the ranks compare their best splits.

    A rank sends half the bytes of an allreduce, and searches only its own columns. The methods are
    those of `HistogramPool`, and all arrays are on the host.
    """

    def __init__(
        self,
        context: RankContext,
        table: TrainingTable,
        layout: HistogramLayout,
        slot_count: int,
        max_built_count: int,
    ) -> None:
        self._context, self._table, self._layout = context, table, layout
        starts = layout.starts
        bounds = starts.searchsorted(np.arange(context.size + 1) * starts[-1] // context.size)
        self._first_columns = bounds[:-1]
        self._cell_ranges = [slice(*cells) for cells in pairwise(starts[bounds].tolist())]
        first, stop = bounds[context.rank : context.rank + 2]
        self._columns = slice(first, stop)
        self._range_layout = HistogramLayout(
            starts[first : stop + 1] - starts[first],
            layout.is_categorical[first:stop],
            layout.monotonic_signs[first:stop],
        )
        range_shape = 3, self._range_layout.starts[-1]
        self._histograms = np.empty((slot_count, *range_shape))
        self._local_sums = np.zeros((max_built_count, 3, starts[-1]))
        self._local_slots = np.arange(max_built_count, dtype=np.int32)
        self._chunk_size = size = max(_EXCHANGE_BYTES // self._local_sums[0].nbytes, 1)
        self._outgoing = [np.empty((size, 3, count)) for count in np.diff(starts[bounds])]
        self._incoming = np.empty((context.size, size, *range_shape))

    def build(
        self, shard: Shard, output: int, node_indices: np.ndarray, slots: np.ndarray, adds: bool
    ) -> None:
        self._table.device.build_histograms(
            shard, output, self._layout, node_indices, self._local_slots[: len(slots)],
            self._local_sums, adds, self._context.thread_count,
        )  # fmt: skip

    def find_splits(
        self,
        rules: SplitRules,
        nodes: np.ndarray,
        pairs: np.ndarray,
        slots: np.ndarray,
        is_allowed: np.ndarray,
    ) -> None:
        context = self._context
        for start in range(0, len(slots), self._chunk_size):
            chunk = slots[start : start + self._chunk_size]
            self._histograms[chunk] = self._reduce_scatter(self._local_sums[start:][: len(chunk)])
        self._table.device.find_splits(
            self._histograms, self._range_layout, rules, nodes, pairs,
            np.ascontiguousarray(is_allowed[:, :, self._columns]), context.thread_count,
        )  # fmt: skip
        indices = pairs[pairs >= 0]
        words = nodes.view(np.int64).reshape(len(nodes), -1)
        candidates = context.allgather_array(words[indices])
        # The first of equal gains has the lowest column.
        best_ranks = candidates.view(nodes.dtype)["gain"][..., 0].argmax(axis=0)
        words[indices] = candidates[best_ranks, np.arange(len(indices))]
        nodes["column"][indices] += self._first_columns[best_ranks]

    def _reduce_scatter(self, local_sums: np.ndarray) -> np.ndarray:
        """Return the sums over the ranks of this rank's columns, in a reused buffer."""
        rank, count = self._context.rank, len(local_sums)
        outgoing, incoming = (
            [buffer[:count] for buffer in self._outgoing],
            self._incoming[:, :count],
        )
        for peer, cells in enumerate(self._cell_ranges):
            if peer != rank:
                outgoing[peer][...] = local_sums[:, :, cells]
        self._context.exchange(outgoing, incoming)
        total = local_sums[:, :, self._cell_ranges[rank]]
        for peer, terms in enumerate(incoming):
            if peer != rank:
                total = np.add(terms, total, out=terms)
        return total


def create_histogram_pool(
    context: RankContext,
    table: TrainingTable,
    layout: HistogramLayout,
    slot_count: int,
    max_built_count: int,
) -> HistogramPool | ScatteredHistogramPool:
    """All ranks must call this together. A round builds at most `max_built_count` histograms."""
    if context.size > 1 and all(context.allgather(table.device.type == "cpu")):
        return ScatteredHistogramPool(context, table, layout, slot_count, max_built_count)
    return HistogramPool(context, table, layout, slot_count)
