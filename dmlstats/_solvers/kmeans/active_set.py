"""Lloyd's assignment step, which skips the rows whose labels cannot change.

This is Hamerly's method with one number for each row, its margin: a lower bound on the distance to
the second nearest center minus that to the nearest. By the triangle inequality, an iteration
reduces it by at most the move of the row's own center plus the largest move of another. Rows that
have no margin left are the active set, and only they are read. Partition state holds each block's
labels and margins, and its clusters' sums, which change only for the rows that get a new label.
"""

__lazy_modules__ = ["dmlstats.devices.cpu.kmeans.assign", "dmlstats.devices.cpu.kmeans.margins"]

from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from dmlstats._engine.core.algorithm import Algorithm, BlockState, LazyRows, LazyState
from dmlstats._summaries.core.base import ArraySum, SummaryTuple
from dmlstats._summaries.core.block import Block
from dmlstats._summaries.rows.centroid_sums import ClusterSums, promote_centers
from dmlstats.devices.columns import Array, Columns, is_column_major
from dmlstats.devices.cpu.kmeans.assign import assign_dense_rows
from dmlstats.devices.cpu.kmeans.margins import reduce_margins
from dmlstats.devices.kernel_api.kmeans import Centers

# The first moves are so long that they leave no margin.
_MIN_PASS_COUNT = 2
# In multiplications. With less work per row or per pass, the bookkeeping would dominate.
_MIN_ROW_WORK, _MIN_PASS_WORK = 2**4, 2**25
# With fewer rows, updating a block's sums costs more than the distances that are skipped.
_MIN_ROWS_PER_CENTER = 64
# Sums keep the rounding error of their largest value, so they are recomputed after this decrease.
_MAX_CANCELLATION = 16
# The lineage holds the centers of every step, so the state is recreated at this many values.
_MAX_LINEAGE_ELEMENTS = 2**22
# Transposing columns doubles the time of a pass. From this pass on, a cached row-major copy is read
# if the previous pass assigned more than this fraction of the rows. It costs about two passes.
_MIN_COPY_PASS_COUNT, _MIN_COPY_FRACTION = 5, 1 / 32


class ActiveSet:
    """Runs the assignment passes of one start, with partition state where that saves time."""

    def __init__(self, rows: LazyRows, with_labels: bool) -> None:
        self._rows = rows
        self._with_labels = with_labels
        self._may_skip = rows.is_in_memory and rows.may_cache and not rows.sparse
        self._pass_count = 0
        self._active_fraction = 1.0
        self._labels: tuple[Array, ...] = ()
        self._state: LazyState | None = None

    def sum_clusters(self, centers: Centers, loss: float | None) -> Algorithm[ClusterSums]:
        """Run one pass, and return the sums of the rows that are nearest to each center."""
        self._pass_count += 1
        if self._may_skip and self._pass_count > _MIN_PASS_COUNT:
            return (yield from self._sum_with_margins(centers, loss))
        summarize = partial(ClusterSums.from_block, centers, self._with_labels)
        sums = yield from self._rows.reduce(summarize, 0, loss, centers.points.size)
        self._labels = sums.labels
        self._may_skip &= (
            sums.cpu_row_count == sums.n_rows >= _MIN_ROWS_PER_CENTER * len(centers.points)
            and centers.points.size >= max(_MIN_ROW_WORK, _MIN_PASS_WORK / sums.n_rows)
            and len(centers.points) > 1
        )
        return replace(sums, labels=())

    def get_labels(self) -> Algorithm[tuple[Array, ...]]:
        """Return the labels of the last pass, for this process's blocks, if they were requested."""
        if self._state is None or not self._with_labels:
            return self._labels
        return (yield from self._state.reduce(_copy_labels)).labels

    @cached_property
    def _row_major_rows(self) -> LazyRows:
        return self._rows.cache_converted(_convert_to_row_major)

    def _sum_with_margins(self, centers: Centers, loss: float | None) -> Algorithm[ClusterSums]:
        state, size = self._state, centers.points.size
        if state is None or len(state.lineage) * size > _MAX_LINEAGE_ELEMENTS:
            state = self._rows.create_state(partial(_assign_all_rows, centers))
        else:
            state = state.update(partial(_assign_active_rows, centers))
        self._state, self._labels = state, ()
        # A new state is summed from the source, so that its rounding does not depend on the cache.
        is_late_update = len(state.lineage) > 1 and self._pass_count >= _MIN_COPY_PASS_COUNT
        if is_late_update and self._active_fraction > _MIN_COPY_FRACTION:
            state = replace(state, rows=self._row_major_rows)
        summary: Any = yield from state.reduce(_summarize_state, loss, size)
        sums, totals = summary.members
        self._active_fraction = sums.cpu_row_count / sums.n_rows
        current, peak = totals.values
        if (peak <= _MAX_CANCELLATION * current).all():
            return sums
        self._state = None
        return (yield from self._sum_with_margins(centers, loss))


def _convert_to_row_major(block: Block) -> Block:
    if len(block.X.panels) == 1 and not is_column_major(block.X.panels[0]):
        return block
    rows = np.empty((block.X.n_rows, block.X.n_columns), block.dtype)
    zeros = np.zeros(block.X.n_columns)
    block.device.apply_affine(block.X, zeros, np.ones(len(zeros), block.dtype), zeros, rows)
    return replace(block, X=Columns((rows,)))


def _assign_all_rows(centers: Centers, state: BlockState) -> dict[str, np.ndarray]:
    """Create a block's state. `totals` has the clusters' weights and inertias."""
    block = state.get_block()
    labels, margins = np.empty(block.X.n_rows, np.int32), np.empty(block.X.n_rows)
    sums, inertias = assign_dense_rows(block.X, centers, block.weights, labels, None, margins)
    if not np.isfinite(sums.inertia):
        return _assign_all_rows(promote_centers(block, centers), state)
    totals = np.array([sums.weight, inertias])
    return {
        "labels": labels,
        "margins": margins,
        "points": centers.points,
        "residual": sums.residual,
        "totals": totals,
        "peak_totals": totals,
        "active_count": np.array([len(labels)]),
    }


def _assign_active_rows(centers: Centers, state: BlockState) -> dict[str, np.ndarray]:
    """Move a block's sums to the new `centers`, and assign the rows that have no margin left."""
    arrays = state.arrays
    # Arrays that a worker has read back from disk are read-only.
    labels, margins = (np.require(arrays[name], requirements="W") for name in ("labels", "margins"))
    shifts, totals = centers.points - arrays["points"], arrays["totals"].copy()
    residual = arrays["residual"] - totals[0, :, None] * shifts
    totals[1] -= np.einsum("kj,kj->k", shifts, arrays["residual"] + residual)
    peak_totals = np.maximum(arrays["peak_totals"], totals)
    indices = np.empty(len(labels), np.int32)
    indices = indices[: reduce_margins(labels, _bound_margin_losses(shifts), margins, indices)]
    if len(indices):
        block = state.get_block()
        changes, inertia_changes = assign_dense_rows(
            block.X, centers, block.weights, labels, None, margins, indices
        )
        if not np.isfinite(changes.inertia):
            return _assign_all_rows(centers, state)
        residual += changes.residual
        totals += changes.weight, inertia_changes
    return {
        "labels": labels,
        "margins": margins,
        "points": centers.points,
        "residual": residual,
        "totals": totals,
        "peak_totals": np.maximum(peak_totals, totals),
        "active_count": np.array([len(indices)]),
    }


def _bound_margin_losses(shifts: np.ndarray) -> np.ndarray:
    """Return the length of each center's move plus that of the longest move of another."""
    moves = np.sqrt(np.einsum("kj,kj->k", shifts, shifts))
    second, longest = np.sort(moves)[-2:]
    return longest + np.minimum(moves, second)


def _summarize_state(state: BlockState) -> SummaryTuple:
    arrays = state.arrays
    weight, inertias = arrays["totals"]
    counts = len(arrays["labels"]), int(arrays["active_count"][0])
    sums = ClusterSums(*counts, weight.copy(), arrays["residual"].copy(), float(inertias.sum()))
    return SummaryTuple((sums, ArraySum(np.array([arrays["totals"], arrays["peak_totals"]]))))


def _copy_labels(state: BlockState) -> ClusterSums:
    sums: Any = _summarize_state(state).members[0]
    return replace(sums, labels=(state.arrays["labels"].copy(),))
