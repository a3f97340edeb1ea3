"""How `kernels/gram.cu` divides a Gram matrix among thread blocks and warps.

A group is 8 columns, a band is 4 groups, and a window is 4 bands. There is one plan for each pair
of windows. A last group that would be a band of its own, such as a target and the ones beside 64
features, joins every band's triangle instead.
"""

import heapq
from itertools import combinations, product
from typing import NamedTuple

import numpy as np

WARP_COUNT = 16
_BAND_GROUPS, _WINDOW_GROUPS = 4, 16
# Warp w issues to the tensor core of partition w % 4 of its multiprocessor.
_PARTITION_COUNT = 4
_TRIANGLE_PRODUCTS = {1: 1, 2: 2, 3: 3, 4: 5, 5: 8}
# Loading 8 rows of a quad takes about as long as this many products on each partition.
_PRODUCTS_PER_QUAD = 0.1
_IDLE_WARP = -1, 0, 0, 0, 0, 0, 0, 0


class GramPlans(NamedTuple):
    """The kernel's `Plan`s as int32 rows, each thread block's plan, and what the largest needs."""

    plans: np.ndarray
    plan_indices: np.ndarray
    shared_bytes: int
    product_count: int


class _Task(NamedTuple):
    """The fields of the kernel's `Task` that all its warps share."""

    is_triangle: bool
    left: int
    right: int
    group_count: int
    has_corner: bool = False

    @property
    def product_count(self) -> int:
        return _TRIANGLE_PRODUCTS[self.group_count] if self.is_triangle else 2 * self.group_count


def plan_gram(quad_count: int, multiprocessor_count: int, max_shared_bytes: int) -> GramPlans:
    """Plan the Gram matrix of a table of `quad_count` quads."""
    group_count = -(-quad_count // 2)
    has_extra = group_count > 1 and group_count % _BAND_GROUPS == 1
    banded_count = group_count - has_extra
    windows = [
        range(start, min(start + _WINDOW_GROUPS, banded_count))
        for start in range(0, banded_count, _WINDOW_GROUPS)
    ]
    extra = range(banded_count, group_count)
    pairs = [(window, extra, _list_diagonal_tasks(window, has_extra)) for window in windows]
    pairs += [(a, b, _list_rectangles(len(a), len(b))) for a, b in combinations(windows, 2)]

    plans, costs, shared_bytes = [], [], 0
    for *ranges, tasks in pairs:
        first_quads = [2 * groups.start for groups in ranges]
        counts = [max(min(2 * groups.stop, quad_count) - 2 * groups.start, 0) for groups in ranges]
        # As `GramTile` lays them out, in two buffers.
        step_bytes = 2 * 16 * (2 * ((9 * (sum(counts) + 1) | 7) + 5) + 1)
        max_steps = max_shared_bytes // step_bytes
        split_count = 1 << min(WARP_COUNT // len(tasks), max_steps).bit_length() - 1
        # About one patch for each thread.
        rounds = max(round(16 * WARP_COUNT / sum(counts) / split_count), 1)
        step_count = split_count * min(rounds, max_steps // split_count)
        warps, max_products = _assign_warps(tasks, split_count)
        plans.append([*first_quads, *counts, step_count, split_count, 0, 0, *np.ravel(warps)])
        costs.append(max_products / split_count + _PRODUCTS_PER_QUAD * sum(counts))
        shared_bytes = max(shared_bytes, step_count * step_bytes)

    block_counts, table = _divide_blocks(costs, multiprocessor_count), np.array(plans, np.int32)
    table[:, 6], table[:, 7] = block_counts.cumsum() - block_counts, block_counts
    plan_indices = np.arange(len(plans), dtype=np.int32).repeat(block_counts)
    product_count = max(task.product_count for *_, tasks in pairs for task in tasks)
    return GramPlans(table, plan_indices, shared_bytes, product_count)


def _list_diagonal_tasks(window: range, has_extra: bool) -> list[_Task]:
    size, starts = len(window), range(0, len(window), _BAND_GROUPS)
    triangles = [
        _Task(True, start, size, min(size - start, _BAND_GROUPS) + has_extra, window[start] == 0)
        for start in starts
    ]
    return triangles + [
        _Task(False, left, right, min(size - right, _BAND_GROUPS))
        for left, right in combinations(starts, 2)
    ]


def _list_rectangles(left_size: int, right_size: int) -> list[_Task]:
    starts = product(range(0, left_size, _BAND_GROUPS), range(0, right_size, _BAND_GROUPS))
    return [
        _Task(False, left, left_size + right, min(right_size - right, _BAND_GROUPS))
        for left, right in starts
    ]


def _assign_warps(tasks: list[_Task], split_count: int) -> tuple[list[tuple[int, ...]], int]:
    """Return each warp's fields, and the most products that any partition has in a round."""
    warps: list[tuple[int, ...]] = [_IDLE_WARP] * WARP_COUNT
    free_warps = [(0, warp) for warp in range(_PARTITION_COUNT)]
    max_products = 0
    longest_first = sorted(enumerate(tasks), key=lambda item: -item[1].product_count)
    for (index, task), split in product(longest_first, range(split_count)):
        products, warp = heapq.heappop(free_warps)
        warps[warp] = index, *task, split, warp // _PARTITION_COUNT % 2
        max_products = max(max_products, products := products + task.product_count)
        if warp + _PARTITION_COUNT < WARP_COUNT:
            heapq.heappush(free_warps, (products, warp + _PARTITION_COUNT))
    return warps, max_products


def _divide_blocks(costs: list[float], block_count: int) -> np.ndarray:
    """Assign each plan one thread block, and each further one to the slowest plan."""
    counts = np.ones(len(costs), np.int32)
    for _ in range(block_count - len(costs)):
        counts[np.argmax(np.divide(costs, counts))] += 1
    return counts
