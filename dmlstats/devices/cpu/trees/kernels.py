"""The CPU's implementation of `TreeGrowthKernels`."""

from dmlstats.devices.cpu.trees import binning, gradients, histograms, row_index, split_search
from dmlstats.devices.kernel_api.trees import TreeGrowthKernels


class CpuTreeGrowthKernels(TreeGrowthKernels):
    assign_bins = staticmethod(binning.assign_bins)
    create_row_index = staticmethod(row_index.create_row_index)
    compute_gradients = staticmethod(gradients.compute_gradients)
    reset_rows = staticmethod(row_index.reset_rows)
    partition_rows = staticmethod(row_index.partition_rows)
    build_histograms = staticmethod(histograms.build_histograms)
    find_splits = staticmethod(split_search.find_splits)
    add_leaf_values = staticmethod(row_index.add_leaf_values)
    sum_residual_digits = staticmethod(gradients.sum_residual_digits)
