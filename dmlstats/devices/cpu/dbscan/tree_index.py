"""DBSCAN's searches on a k-d tree: the layout of their operands, and their threads."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import numpy as np

from dmlstats.devices.cpu.codegen.jit import as_read_only
from dmlstats.devices.cpu.dbscan.leaf_distances import Ball
from dmlstats.devices.cpu.dbscan.tree_traversal import (
    Search,
    add_neighbor_weights,
    join_neighbors,
    lower_to_neighbor_labels,
)
from dmlstats.devices.cpu.dbscan.union_find import flatten_forest
from dmlstats.devices.cpu.neighbors.brute_force import (
    BLOCK_POINTS,
    GROUP_QUERIES,
    MAX_SQUARE,
    MIN_SQUARE,
    choose_scale,
    compute_error_margin,
    estimate_median,
)
from dmlstats.devices.cpu.neighbors.kd_tree import LEAF_ROWS, KdTree
from dmlstats.devices.cpu.threads import run_in_order

# With fewer columns, the boxes leave too few distances for a float32 product to save time.
_MIN_PREFILTER_COLUMNS = 8
# A job has this many leaves, divided by the square of the column count.
_JOB_SIZE, _MIN_JOB_LEAVES = 4096, 16
_PACKED_VALUES_PER_STEP = 2**17


class TreeIndex:
    """Points whose neighbors have a Minkowski key of at most `limit`.

    The queries of a search are a `TreeIndex` too, which may be this one. Arrays with a value for
    each point or query are in the order of the original rows.
    """

    def __init__(
        self, points: np.ndarray, power: float, limit: float, threads: int, order: Any = None
    ) -> None:
        """An `order` of the rows in which near ones are adjacent replaces the tree's splits."""
        self._points = points = as_read_only(points)
        if order is None:
            tree = KdTree.from_points(points, threads, fills_leaves=True)
        else:
            tree = KdTree.from_order(points, order)
        shape = len(tree.rows) // LEAF_ROWS, points.shape[1], LEAF_ROWS
        self._leaves = tree.leaves[: math.prod(shape)].reshape(shape).astype(float, copy=False)
        self._rows, self._boxes = tree.rows.reshape(-1, LEAF_ROWS), tree.boxes
        self._row_count, self._threads = len(points), threads
        repeated_row = len(points) - 1 if order is None else tree.rows[-1:]
        self._padding = np.flatnonzero(tree.rows == repeated_row)[1:]
        self._ball = Ball(points.shape[1], float(power), float(limit))
        self._scale = choose_scale(math.sqrt(limit))

    def select_rows(self, is_selected: np.ndarray) -> TreeIndex:
        """Return the index of some of the points. Its rows are their positions in that subset."""
        rows = self._rows.ravel()
        is_kept = is_selected[rows]
        is_kept[self._padding] = False
        order = (is_selected.cumsum() - 1)[rows.compress(is_kept)]
        points, ball = self._points.compress(is_selected, axis=0), self._ball
        return TreeIndex(points, ball.power, ball.limit, self._threads, order)

    def sum_weights(
        self, queries: TreeIndex, weights: np.ndarray | None, max_total: float
    ) -> np.ndarray:
        """Return the weight of each query's neighbors, or any number from `max_total` on."""
        leaf_weights = np.ones(self._rows.shape) if weights is None else weights[self._rows]
        leaf_weights.flat[self._padding] = 0
        node_weights = self._reduce_nodes(np.add, leaf_weights.sum(axis=1), 0)
        totals = np.zeros(queries._rows.shape)
        arguments = leaf_weights, node_weights, float(max_total), totals
        self._run_search(add_neighbor_weights, queries, *arguments)
        return queries._restore_order(totals)

    def find_min_labels(self, queries: TreeIndex, labels: np.ndarray, default: int) -> np.ndarray:
        """Return the least of `default` and the int64 labels of each query's neighbors."""
        leaf_labels = labels[self._rows]
        node_labels = self._reduce_nodes(np.minimum, leaf_labels.min(axis=1), default)
        results = np.full(queries._rows.shape, default, np.int64)
        self._run_search(lower_to_neighbor_labels, queries, leaf_labels, node_labels, results)
        return queries._restore_order(results)

    def find_components(self) -> np.ndarray:
        """Return the lowest row of each point's connected component."""
        # Elements in leaf order keep a search's part of the forest in the cache.
        forest = np.arange(self._rows.size, dtype=np.int64)
        elements = forest.reshape(self._rows.shape).copy()
        self._join_leaves(self, elements, elements, forest)
        first_rows = np.full(len(forest), self._row_count)
        np.minimum.at(first_rows, forest, self._rows.ravel())
        return self._restore_order(first_rows[forest])

    def join_sets(
        self,
        queries: TreeIndex,
        elements: np.ndarray,
        query_elements: np.ndarray,
        forest: np.ndarray,
    ) -> None:
        """Join the sets of each query's and its neighbors' elements, and flatten `forest`."""
        self._join_leaves(queries, elements[self._rows], query_elements[queries._rows], forest)

    def _join_leaves(
        self,
        queries: TreeIndex,
        elements: np.ndarray,
        query_elements: np.ndarray,
        forest: np.ndarray,
    ) -> None:
        node_elements = np.full(2 * len(self._boxes), -1, np.int64)
        self._run_search(join_neighbors, queries, elements, query_elements, node_elements, forest)
        flatten_forest(forest)

    def _restore_order(self, values: np.ndarray) -> np.ndarray:
        result = np.empty(self._row_count, values.dtype)
        result[self._rows.ravel()] = values.ravel()
        return result

    def _reduce_nodes(self, function: np.ufunc, leaf_values: np.ndarray, empty: float) -> Any:
        """Return a value for each node of the tree, from those of its leaves."""
        values = np.full(2 * (width := len(self._boxes)), empty, leaf_values.dtype)
        values[width:][: len(leaf_values)] = leaf_values
        while width := width // 2:
            children = values[2 * width : 4 * width]
            function(children[::2], children[1::2], out=values[width : 2 * width])
        return values

    def _run_search(self, kernel: Callable[..., None], queries: TreeIndex, *arguments: Any) -> None:
        column_count, leaf_count = self._ball.column_count, len(queries._leaves)
        if self._ball.power == 2 and column_count >= _MIN_PREFILTER_COLUMNS and self._row_count:
            groups, packed_queries = self._groups, self._pack_rows(queries._leaves)
        else:
            groups, packed_queries = np.empty((0, 0, 0), np.float32), np.empty((0, 0), np.float32)

        def run_job(start: int) -> None:
            search = Search(
                self._ball, queries is self, self._leaves, self._boxes, groups, queries._leaves,
                queries._boxes, packed_queries, np.empty(2 * 64, np.int64),
                np.zeros((BLOCK_POINTS, column_count + 1), np.float32),
                np.empty((1, BLOCK_POINTS), np.int64),
            )  # fmt: skip
            kernel(search, start, min(start + step, leaf_count), *arguments)

        step = max(_JOB_SIZE // column_count**2, _MIN_JOB_LEAVES)
        jobs = (partial(run_job, start) for start in range(0, leaf_count, step))
        list(run_in_order(jobs, self._threads))

    def _pack_rows(self, leaves: np.ndarray) -> np.ndarray:
        """Return float32 rows of scaled offsets from the center, and half their reduced norm."""
        leaf_count, column_count, _ = leaves.shape
        rows = np.empty((leaf_count, LEAF_ROWS, column_count + 1), np.float32)
        factor = (1 - compute_error_margin(column_count)) / 2
        step = max(1, _PACKED_VALUES_PER_STEP // (column_count * LEAF_ROWS))
        center = estimate_median(self._leaves[:, :, :1])
        with np.errstate(over="ignore"):
            for start in range(0, leaf_count, step):
                offsets = (leaves[start : start + step] - center) * self._scale
                norms = np.einsum("ljr,ljr->lr", offsets, offsets)
                rows[start : start + step, :, :-1] = offsets.transpose(0, 2, 1)
                rows[start : start + step, :, -1] = np.where(
                    norms < MAX_SQUARE, factor * norms, np.nan
                )
        return rows.reshape(-1, column_count + 1)

    @cached_property
    def _groups(self) -> np.ndarray:
        """The points as the vectors of `prefilter_block`: negated offsets, and then limits."""
        rows, margin = self._pack_rows(self._leaves), compute_error_margin(self._ball.column_count)
        radius = self._ball.limit * self._scale * self._scale * (1 + margin) + MIN_SQUARE
        np.negative(rows, out=rows)
        rows[:, -1] += radius / 2 if radius < MAX_SQUARE else np.nan
        return rows.reshape(-1, GROUP_QUERIES, rows.shape[1]).transpose(0, 2, 1).copy()
