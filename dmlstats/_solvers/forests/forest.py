"""The trees of a fitted forest."""

__lazy_modules__ = ["dmlstats.devices.cpu.forests.flatten"]

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from dmlstats.devices.cpu.forests.flatten import FlatNodes
from dmlstats.devices.tree_ensemble import TreeEnsemble


@dataclass(frozen=True)
class Forest:
    """Trees whose outputs are averaged, with each node's number of distinct rows and impurity."""

    trees: TreeEnsemble
    row_counts: np.ndarray
    impurities: np.ndarray

    @classmethod
    def from_nodes(
        cls, nodes: FlatNodes, category_starts: Any = (0,), category_words: Any = ()
    ) -> "Forest":
        """Return one tree."""
        trees = TreeEnsemble(
            np.array([0, len(nodes.features)]), np.zeros(1, np.int32), *nodes[:-2],
            np.asarray(category_starts, np.int64), np.asarray(category_words, np.uint32),
            np.zeros(nodes.values.shape[1]),
        )  # fmt: skip
        return cls(trees, nodes.row_counts, nodes.impurities)

    @classmethod
    def concatenate(cls, parts: Sequence["Forest"]) -> "Forest":
        trees = [part.trees for part in parts]
        tree_count = sum(part.tree_count for part in trees)
        return cls(
            TreeEnsemble.concatenate(trees, trees[0].baseline, float(tree_count)),
            np.concatenate([part.row_counts for part in parts]),
            np.concatenate([part.impurities for part in parts]),
        )

    def get_tree(self, index: int) -> "Forest":
        """Return a view of one tree."""
        nodes = slice(*self.trees.tree_starts[index : index + 2])
        tree = self.trees.slice_trees(index, index + 1)
        return Forest(tree, self.row_counts[nodes], self.impurities[nodes])

    @property
    def nbytes(self) -> int:
        return self.trees.nbytes + self.row_counts.nbytes + self.impurities.nbytes
