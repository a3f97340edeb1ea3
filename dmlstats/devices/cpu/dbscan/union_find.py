"""A union-find forest that several threads may update at once.

`parents[node]` is at most `node`, so a set's root is its lowest node, in any order of the unions.
A parent is only ever replaced by another ancestor, so a stale read is harmless.
"""

from typing import Any

import numpy as np
from numba import types

from dmlstats.devices.cpu.codegen import llvm_ir
from dmlstats.devices.cpu.codegen.jit import (
    ArrayOperand,
    Int64,
    as_read_only,
    define_intrinsic,
    kernel,
    subroutine,
)
from dmlstats.devices.cpu.codegen.simd import get_row_pointer


def join_pairs(parents: np.ndarray, first_nodes: np.ndarray, second_nodes: np.ndarray) -> None:
    """Join the sets of each pair of nodes, and then make each node's parent its root."""
    _join_pairs(parents, as_read_only(first_nodes, np.int64), as_read_only(second_nodes, np.int64))


def flatten_forest(parents: np.ndarray) -> None:
    """Make each node's parent its root."""
    join_pairs(parents, parents[:0], parents[:0])


@kernel
def _join_pairs(parents: np.ndarray, first_nodes: np.ndarray, second_nodes: np.ndarray) -> None:
    for pair in range(len(first_nodes)):
        join_sets(get_row_pointer(parents, 0), first_nodes[pair], second_nodes[pair])
    for node in range(len(parents)):
        parents[node] = parents[parents[node]]


@subroutine
def find_root(parents: Any, node: int) -> int:
    """Return the root of `node`, and shorten the path to it."""
    child, parent = node, parents[node]
    grandparent = parents[parent]
    while grandparent != parent:
        parents[child] = grandparent
        child, parent, grandparent = parent, grandparent, parents[grandparent]
    return parent


@subroutine
def join_sets(parents: Any, first: int, second: int) -> None:
    while True:
        root, other = find_root(parents, first), find_root(parents, second)
        if root == other or _attach_root(parents, max(root, other), min(root, other)):
            return


@define_intrinsic(types.boolean)
def _attach_root(builder: Any, parents: ArrayOperand, root: Int64, parent: Int64) -> Any:
    """Set the parent of `root` atomically. Return False if it is no longer a root."""
    address = llvm_ir.add_offsets(builder, parents.address, (root, 8))
    pointer = builder.inttoptr(address, llvm_ir.INT64.as_pointer())
    return builder.extract_value(builder.cmpxchg(pointer, root, parent, "seq_cst"), 1)
