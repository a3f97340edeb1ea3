"""The growth of one tree from rows that no rank can hold.

The ranks build histograms of the top levels on their devices and add them up, through NCCL between
GPUs. All then make the same splits, on the host. As soon as a node's rows are small enough, they
are sent to one rank, which grows the node's subtree.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import batched, pairwise
from typing import Any

import numpy as np

from dmlstats._engine.core.rank_program import PartLoader, RankContext
from dmlstats._solvers.forests.sampling import TreeSample
from dmlstats._solvers.forests.training_rows import (
    TrainingRows,
    gather_items,
    map_parts,
    run_on_device,
)
from dmlstats._solvers.forests.tree_builder import TreeBuilder, create_root
from dmlstats.devices.arrays import sum_arrays
from dmlstats.devices.columns import Array
from dmlstats.devices.cpu.forests.draws import draw_features
from dmlstats.devices.cpu.forests.growth import initialize_children
from dmlstats.devices.cpu.forests.node_sums import is_splittable
from dmlstats.devices.cpu.forests.records import Scratch
from dmlstats.devices.cpu.forests.top_levels import search_node_sums
from dmlstats.devices.kernel_api.forests import (
    BIN_COUNT,
    RowGroups,
    TreeArrays,
    count_max_nodes,
    keep_best_splits,
)
from dmlstats.devices.tree_ensemble import LEAF

# Rows that travel are held by the sender, the transport and the receiver, which concatenates them.
_ROW_COPIES = 4
_MAX_HISTOGRAM_BYTES = 2**26


class DistributedTree:
    """Every rank calls `grow` with the same arguments. Only rank 0 gets the subtrees.

    `budget` is the bytes that a rank may use. `check_node_count` is given the number of nodes
    that the tree has so far, while it grows.
    """

    def __init__(
        self,
        context: RankContext,
        builder: TreeBuilder,
        sample: TreeSample,
        budget: int,
        check_node_count: Callable[[int], None],
    ) -> None:
        self._context, self._builder, self._sample = context, builder, sample
        self._device = builder.device
        self._budget, self._check_node_count = budget, check_node_count
        self._settings, self._tree = builder.settings, builder.allocate_tree(1)
        self._tree.nodes[0] = create_root(sample.seed)
        self._thread_counts = context.allgather(context.thread_count)
        self._histogram_length = BIN_COUNT * int(builder.settings["cell_width"])

    def grow(self) -> TreeArrays:
        frontier, subtree_roots = [0], list[int]()
        while frontier:
            extremes = self._measure_nodes(frontier)
            if frontier == [0]:
                self._settings = self._builder.scale_settings(self._tree.nodes["weight"][0])
            for index in frontier:
                if self._is_subtree_root(index, extremes[index]):
                    subtree_roots.append(index)
                    del extremes[index]
            self._search_nodes(extremes)
            frontier = self._add_children(list(extremes))
            if max_leaf_nodes := self._settings["max_leaf_nodes"]:
                leaves = set(keep_best_splits(self._tree.nodes, max_leaf_nodes))
                frontier = [index for index in frontier if index in leaves]
                subtree_roots = [index for index in subtree_roots if index in leaves]
            self._check_node_count(len(self._tree.nodes))
        tree = _graft(self._tree, dict(self._grow_subtrees(subtree_roots)))
        if max_leaf_nodes:
            keep_best_splits(tree.nodes, max_leaf_nodes)
        return tree

    def _group_rows(self, indices: list[int], rows: TrainingRows) -> RowGroups:
        """Return the tree's rows in the nodes `indices`, with a group for each."""
        tree, device = self._tree, self._device
        groups = np.full(len(tree.nodes), -1, np.int32)
        groups[indices] = np.arange(len(indices))
        # A node that an earlier batch or range of features has split has no children yet.
        nodes = tree.nodes.copy()
        nodes["feature"][nodes["left_child"] == 0] = LEAF
        arrays = map(device.to_device, (rows.bins, rows.targets, self._sample.draw_weights(rows)))
        return device.group_rows_by_leaf(tree._replace(nodes=nodes), groups, *arrays)

    def _measure_nodes(self, indices: list[int]) -> dict[int, np.ndarray]:
        """Set the nodes' weights and row counts, and return their targets' minima and maxima."""
        context, device = self._context, self._device
        signs = np.repeat([1, -1], self._settings["target_count"])

        def measure_part(rows: TrainingRows) -> tuple[np.ndarray, ...]:
            groups = self._group_rows(indices, rows)
            return np.diff(groups.starts), *device.measure_row_groups(self._settings, groups)

        sums, minima = np.zeros((2, len(indices))), np.full((len(indices), len(signs)), np.inf)
        for row_counts, weights, extremes in map_parts(context, measure_part, device):
            present = np.flatnonzero(row_counts)
            sums[:, present] += row_counts[present], weights
            minima[present] = np.minimum(minima[present], signs * extremes)
        nodes = self._tree.nodes
        nodes["row_count"][indices], nodes["weight"][indices] = context.allreduce(sums)
        return dict(zip(indices, signs * np.min(context.allgather(minima), axis=0), strict=True))

    def _is_subtree_root(self, index: int, extremes: np.ndarray) -> bool:
        """Return whether the node's rows fit in a thread, and are smaller than its histograms."""
        node, builder, thread_counts = self._tree.nodes[index], self._builder, self._thread_counts
        row_count = int(node["row_count"])
        split_count = count_max_nodes(self._settings, row_count, int(node["depth"])) // 2
        histogram_bytes = 8 * self._histogram_length * int(self._settings["max_features"])
        return (
            is_splittable(self._settings, node, extremes)
            and row_count * builder.row_bytes <= split_count * histogram_bytes
            and self._estimate_subtree_bytes(index) <= self._budget // max(thread_counts)
        )

    def _estimate_subtree_bytes(self, index: int) -> int:
        row_count, builder = int(self._tree.nodes["row_count"][index]), self._builder
        return _ROW_COPIES * row_count * builder.row_bytes + builder.estimate_working_bytes(
            row_count
        )

    def _search_nodes(self, extremes: dict[int, np.ndarray]) -> None:
        """Set the nodes' values and splits, from histograms of a range of features at a time."""
        settings, nodes = self._settings, self._tree.nodes
        max_bytes = min(self._budget // (2 * max(self._thread_counts) + 2), _MAX_HISTOGRAM_BYTES)
        max_histograms = max(max_bytes // (8 * self._histogram_length), 1)
        pending = [i for i in extremes if is_splittable(settings, nodes[i], extremes[i])]
        if leaves := sorted(extremes.keys() - pending):
            self._search_features({index: extremes[index] for index in leaves}, 0, 0, {})
        start, has_varied = 0, dict.fromkeys(pending, False)
        while has_varied:
            is_required = start < settings["max_features"]
            limit = settings["max_features"] if is_required else settings["feature_count"]
            stop = int(min(start + max_histograms, limit))
            for batch in batched(list(has_varied), max_histograms // (stop - start)):
                self._search_features({i: extremes[i] for i in batch}, start, stop, has_varied)
            start = stop

    def _search_features(
        self, extremes: dict[int, np.ndarray], start: int, stop: int, has_varied: dict[int, bool]
    ) -> None:
        """Search a range of each node's features. A complete node is removed from `has_varied`."""
        settings, tree, indices = self._settings, self._tree, list(extremes)
        scratch = Scratch.allocate(settings, self._builder.feature_kinds)
        total_length, positions = len(scratch.totals), range(start, stop)
        sums = self._sum_nodes(extremes, positions, total_length)
        for index, node_sums in zip(indices, sums, strict=True):
            order = scratch.feature_order.copy()
            draw_features(tree.nodes["key"][index], order, 0, stop, len(order))
            arrays = scratch._replace(
                feature_order=order, extremes=extremes[index],
                totals=node_sums[:total_length], histograms=node_sums[None, total_length:],
            )  # fmt: skip
            has_varied[index], is_complete = search_node_sums(
                settings, arrays, tree.nodes[index], tree.values[index],
                tree.left_bins[min(index, len(tree.left_bins) - 1)], start, stop,
                has_varied.get(index, False),
            )  # fmt: skip
            if is_complete:
                del has_varied[index]

    def _sum_nodes(
        self, extremes: dict[int, np.ndarray], positions: range, total_length: int
    ) -> np.ndarray:
        """Return the result of `add_node_sums` for the rows of all ranks, on the host."""
        context, device, indices = self._context, self._device, list(extremes)
        shape = len(indices), total_length + len(positions) * self._histogram_length
        arguments = self._tree.nodes[indices], np.stack(list(extremes.values())), positions

        def sum_parts(parts: Sequence[PartLoader]) -> Array:
            device.zero(sums := device.allocate(shape, np.float64))
            for rows in filter(len, (TrainingRows.from_state(load()) for load in parts)):
                groups = self._group_rows(indices, rows.move_bins(device))
                device.add_node_sums(self._settings, groups, *arguments, sums)
            return sums

        count = max(min(context.thread_count, len(context.parts)), 1)
        jobs = (partial(sum_parts, context.parts[i::count]) for i in range(count))
        thread_sums = list(run_on_device(device, jobs, count))
        sums = device.to_host(context.allreduce(sum_arrays(thread_sums)))
        return np.require(sums, requirements="W")

    def _add_children(self, indices: list[int]) -> list[int]:
        """Give two children to each of these nodes that has a split, and return them."""
        parents = [index for index in indices if self._tree.nodes["feature"][index] != LEAF]
        first = len(self._tree.nodes)
        self._tree = TreeArrays.concatenate(
            [self._tree, self._builder.allocate_tree(2 * len(parents))]
        )
        nodes, kinds = self._tree.nodes, self._builder.feature_kinds
        for parent, left in zip(parents, range(first, len(nodes), 2), strict=True):
            nodes["left_child"][parent], kind = left, kinds[nodes["feature"][parent]]
            initialize_children(nodes[parent], nodes[left], nodes[left + 1], kind)
        return list(range(first, len(nodes)))

    def _grow_subtrees(self, roots: list[int]) -> Iterator[tuple[int, TreeArrays]]:
        """Yield each root's subtree on rank 0. Each pass fills the memory of every rank once."""
        context, row_counts = self._context, self._tree.nodes["row_count"]
        pending, node_count = sorted(roots, key=row_counts.__getitem__), len(row_counts)
        while pending:
            assignment, loads = [list[int]() for _ in range(context.size)], np.zeros(context.size)
            while pending:
                rank, nbytes = loads.argmin(), self._estimate_subtree_bytes(pending[-1])
                if loads[rank] + nbytes > self._budget:
                    break
                loads[rank] += nbytes
                assignment[rank].append(pending.pop())
            chunks = self._exchange_rows(assignment)
            jobs = (partial(self._grow_subtree, i, chunks.pop(i)) for i in list(chunks))
            subtrees = list(run_on_device(self._device, jobs, context.thread_count))
            for index, subtree in gather_items(context, subtrees):
                node_count += len(subtree.nodes) - 1  # Its root is a node of the top levels.
                yield index, subtree
            self._check_node_count(node_count)

    def _exchange_rows(self, assignment: list[list[int]]) -> dict[int, list[Any]]:
        """Send the rows of the nodes `assignment[rank]` to that rank, and return this rank's."""
        indices = [index for assigned in assignment for index in assigned]

        def extract_rows(rows: TrainingRows) -> list[Any]:
            groups = self._group_rows(indices, rows)
            arrays = groups.bins[groups.indices], groups.targets.copy(), groups.weights.copy()
            host_arrays = list(map(self._device.to_host, arrays))
            ranges = pairwise(groups.starts)
            return [[array[start:stop] for array in host_arrays] for start, stop in ranges]

        by_part = list(map_parts(self._context, extract_rows, self._device))
        chunks = {index: [part[slot] for part in by_part] for slot, index in enumerate(indices)}
        received: dict[int, list[Any]] = {}
        for rank, assigned in enumerate(assignment):
            items = [(index, chunk) for index in assigned for chunk in chunks.pop(index)]
            for index, chunk in gather_items(self._context, items, rank):
                received.setdefault(index, []).append(chunk)
        return received

    def _grow_subtree(self, index: int, chunks: list[Any]) -> tuple[int, TreeArrays]:
        bins, targets, weights = map(np.concatenate, zip(*chunks, strict=True))
        root = self._tree.nodes[index]
        return index, self._builder.grow(self._settings, root, bins, targets, weights)


def _graft(top: TreeArrays, subtrees: dict[int, TreeArrays]) -> TreeArrays:
    """Return `top` with each subtree's root copied over the node at its index."""
    tree, first = TreeArrays.concatenate([top, *subtrees.values()]), len(top.nodes)
    for index, subtree in subtrees.items():
        tree.nodes["left_child"][first : first + len(subtree.nodes)] += first
        for array in tree:
            if len(array) == len(tree.nodes):
                array[index] = array[first]
        first += len(subtree.nodes)
    return tree
