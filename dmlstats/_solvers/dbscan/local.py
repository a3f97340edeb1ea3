"""DBSCAN's steps on rows in one process: find the core rows, join them, and label the others.

The result is one code for each row: a core row's cluster, -1 for noise, or -2 - cluster for a
border row. Clusters are numbered in the order of their first core rows, and a border row joins the
lowest-numbered one among its neighbors, so the codes do not depend on how the rows are divided.
"""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from dmlstats._engine.core.algorithm import Algorithm, LazyRows
from dmlstats._engine.core.resources import get_thread_budget
from dmlstats._solvers.dbscan.neighborhood import Index, Neighborhood
from dmlstats._solvers.neighbors.training_rows import gather_checked_block
from dmlstats._summaries.core.block import Block
from dmlstats._summaries.rows.knn_candidates import GatheredRows
from dmlstats.devices import Device
from dmlstats.devices.columns import Columns

NOISE = -1
# Instead of a component: the row is not a core row, but may be a neighbor of one.
UNDECIDED = -2
# Above every label.
NO_LABEL = np.iinfo(np.int64).max
# The working memory for each row: copies of its float64 features, and arrays of indices.
_FEATURE_COPIES, _INDEX_BYTES = 6, 96


class Rows(NamedTuple):
    """Embedded rows on the host, their rounded weights, and the device that works on them."""

    points: np.ndarray
    weights: np.ndarray | None
    device: Device

    @classmethod
    def from_gathered(
        cls, neighborhood: Neighborhood, gathered: GatheredRows, first_row: int = 0
    ) -> Rows:
        """`gathered` merges the results of `gather_block`."""
        points, weights = neighborhood.embed_rows(gathered.concat_points(), first_row), None
        if gathered.blocks[0].payload.shape[1] > 1:
            weights = neighborhood.round_weights(gathered.concat_payload()[0][:, 1])
        return cls(points, weights, gathered.device)

    def take(self, indices: np.ndarray) -> Rows:
        weights = None if self.weights is None else self.weights[indices]
        return Rows(self.points.take(indices, axis=0), weights, self.device)


def estimate_row_bytes(column_count: int) -> int:
    return 8 * _FEATURE_COPIES * column_count + _INDEX_BYTES


def gather_block(neighborhood: Neighborhood, block: Block) -> GatheredRows:
    """Validate and copy a block. Weights travel as a target, since rows of weight 0 get labels."""
    y = None if block.weights is None else Columns((block.weights[:, None],))
    block = replace(neighborhood.metric.prepare_block(block), y=y, weights=None)
    return gather_checked_block(False, False, block)


def check_total_weight(total_weight: float) -> None:
    if not total_weight:
        raise ValueError("Every weight is zero. At least one row needs a positive weight.")


def cluster_in_process(neighborhood: Neighborhood, source: LazyRows) -> Algorithm[np.ndarray]:
    """Gather all rows in one pass, and return their codes."""
    summarize = partial(gather_block, neighborhood)
    gathered = yield from source.with_partition_indices().reduce(summarize)
    rows = Rows.from_gathered(neighborhood, gathered)
    del gathered
    check_total_weight(len(rows.points) if rows.weights is None else rows.weights.sum())
    index = neighborhood.choose_index(rows.points, rows.device, get_thread_budget())(rows.points)
    totals = index.sum_weights(index, rows.weights, neighborhood.min_samples)
    core_index = index.select_rows(totals >= neighborhood.min_samples)
    components, cluster_count = find_components(neighborhood, rows, totals, core_index)
    undecided_index = index.select_rows(components == UNDECIDED)
    labels = label_rows(components, np.arange(cluster_count), core_index, undecided_index)
    return encode_labels(labels, components >= 0, cluster_count)


def find_components(
    neighborhood: Neighborhood, rows: Rows, totals: np.ndarray, core_index: Index
) -> tuple[np.ndarray, int]:
    """Return each row's component, `UNDECIDED` or `NOISE`, and the number of components."""
    components = np.full(len(totals), UNDECIDED)
    if rows.weights is None and neighborhood.power is not None:
        components[totals == 1] = NOISE  # Its only neighbor is the row itself.
    numbers, component_count = number_sets(core_index.find_components())
    components[np.flatnonzero(totals >= neighborhood.min_samples)] = numbers
    return components, component_count


def number_sets(forest: np.ndarray) -> tuple[np.ndarray, int]:
    """Number the sets of a flattened forest by their roots. Return those numbers, and the count."""
    is_root = forest == np.arange(len(forest))
    return (is_root.cumsum() - 1)[forest], int(is_root.sum())


def label_rows(
    components: np.ndarray, component_labels: np.ndarray, core_index: Index, undecided_index: Index
) -> np.ndarray:
    """Return each core row's label, and for the others a core neighbor's least or `NO_LABEL`."""
    labels = np.append(component_labels, [NO_LABEL, NO_LABEL])[components]
    least_labels = core_index.find_min_labels(
        undecided_index, labels.compress(components >= 0), NO_LABEL
    )
    labels[components == UNDECIDED] = least_labels
    return labels


def encode_labels(labels: np.ndarray, is_core: np.ndarray, cluster_count: int) -> np.ndarray:
    """Return the codes, in the smallest type that holds them."""
    codes = np.where(is_core, labels, -2 - np.where(labels == NO_LABEL, NOISE, labels))
    return codes.astype(np.min_scalar_type(-2 - cluster_count))


def decode_labels(codes: np.ndarray) -> np.ndarray:
    return np.maximum(codes, -2 - codes).astype(np.intp)
