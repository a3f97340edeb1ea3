"""DBSCAN on an explicit graph of neighbors, whose edges may have a direction."""

import numpy as np
from scipy.sparse import csr_array

from dmlstats.devices.cpu.codegen.jit import as_read_only, kernel


def label_graph(graph: csr_array, is_core: np.ndarray) -> np.ndarray:
    """Return each row's cluster or -1. A row joins the first core row that has a path to it."""
    labels, stack = np.full(len(is_core), -1, np.int64), np.empty(len(is_core), np.int64)
    starts, neighbors = as_read_only(graph.indptr, np.int64), as_read_only(graph.indices, np.int32)
    _expand_clusters(starts, neighbors, as_read_only(is_core), stack, labels)
    return labels


@kernel
def _expand_clusters(
    starts: np.ndarray,
    neighbors: np.ndarray,
    is_core: np.ndarray,
    stack: np.ndarray,
    labels: np.ndarray,
) -> None:
    cluster_count = 0
    for seed in range(len(labels)):
        if labels[seed] >= 0 or not is_core[seed]:
            continue
        labels[seed], stack[0], depth = cluster_count, seed, 1
        while depth:
            depth -= 1
            row = stack[depth]
            for entry in range(starts[row], starts[row + 1]):
                neighbor = neighbors[entry]
                if labels[neighbor] < 0:
                    labels[neighbor], stack[depth] = cluster_count, neighbor
                    depth += is_core[neighbor]
        cluster_count += 1
