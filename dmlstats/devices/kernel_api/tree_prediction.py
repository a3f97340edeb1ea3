"""The kernel interface for applying fitted trees to rows."""

from abc import ABC, abstractmethod

from dmlstats.devices.columns import Array, Columns
from dmlstats.devices.tree_ensemble import TreeEnsemble


class TreePredictionKernels(ABC):
    """A base of `Device`. `out` is on the device, in any layout, and `trees` is on the host."""

    @abstractmethod
    def sum_leaf_values(self, columns: Columns, trees: TreeEnsemble, out: Array) -> None:
        """Set `out[row, output]`, float32 or float64, to the output of `trees`.

        The baseline and then the leaves' values are added in float64, in the order of the trees,
        so that the result does not depend on the other rows or on the device.
        """

    @abstractmethod
    def find_leaves(self, columns: Columns, trees: TreeEnsemble, out: Array) -> None:
        """Set `out[row, tree]`, int64, to the index of the row's leaf within that tree."""

    @abstractmethod
    def compute_shap_values(self, columns: Columns, trees: TreeEnsemble, out: Array) -> None:
        """Set `out[row, feature * trees.output_count + output]` to the exact TreeSHAP value."""
