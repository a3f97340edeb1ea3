"""Run every kernel instance on ragged sizes. A test runs this under the address sanitizer."""

from itertools import product

from dmlstats.devices import cuda_device
from dmlstats.devices.cuda.sources import INSTANCES
from tests.devices import (
    emulator,
    test_centering_kernels,
    test_column_map_kernels,
    test_glm_kernels,
    test_gram_kernel,
    test_group_kernels,
    test_higher_moment_kernels,
    test_kmeans_kernels,
    test_kmeans_on_cuda,
    test_label_kernels,
    test_metric_kernels,
    test_mixture_kernels,
    test_neighbors_kernels,
    test_quantile_kernels,
    test_split_kernels,
    test_tree_growth_kernels,
    test_tree_prediction_kernels,
)
from tests.devices import test_kernel_contracts as contracts
from tests.ensemble import test_forests_on_cuda
from tests.wide import test_normal_product_kernels as wide

SHAPES = [(3, 5), (236, 12), (45, 119)]


def run_contract_tests(device, layout, dtype):
    def cases(shapes=None, missing=False):
        for index, shape in enumerate(shapes if missing and shapes else SHAPES):
            values = contracts.draw_values(shape, dtype, missing)
            yield contracts.Case(device, values, layout, weighted=index % 2)

    contracts.test_sums_skip_and_count_missing_values(device, cases)
    contracts.test_pairwise_sums_cover_the_masked_pairs(device, cases)
    contracts.test_shifted_gram_is_the_weighted_gram_matrix(device, cases, dtype)
    for n_outputs in None, 6, 13, 19:
        contracts.test_affine_maps_every_row(device, cases, dtype, n_outputs)
    contracts.test_the_shift_is_finite_near_the_mean_and_rounded(device, cases)
    contracts.test_adam_follows_its_formula(device, dtype)
    for name, shape in zip(wide.DENSE, SHAPES, strict=True):
        wide.check_products(device, wide.DENSE[name], shape, 5, dtype)


if __name__ == "__main__":
    emulator.install()
    # These layouts end exactly where their allocations do.
    layouts = contracts.upload_row_major, contracts.upload_column_major
    for layout, dtype in product(layouts, (contracts.F32, contracts.F64)):
        run_contract_tests(cuda_device(0), layout, dtype)
    contracts.test_every_storage_dtype_is_read_to_its_limits(cuda_device(0))
    test_gram_kernel.check_gram(cuda_device(0), 45, 141)
    for module in (
        test_kmeans_kernels,
        test_glm_kernels,
        test_group_kernels,
        test_higher_moment_kernels,
    ):
        module.check_ragged_shapes(cuda_device(0))
    for module in test_column_map_kernels, test_split_kernels:
        module.check_ragged_shapes(cuda_device(0))
    test_quantile_kernels.check_ragged_shapes(cuda_device(0))
    test_label_kernels.check_ragged_shapes(cuda_device(0))
    test_metric_kernels.check_ragged_shapes(cuda_device(0))
    test_mixture_kernels.check_ragged_shapes(cuda_device(0))
    test_kmeans_on_cuda.check_ragged_shapes(cuda_device(0))
    test_neighbors_kernels.check_ragged_shapes(cuda_device(0))
    test_centering_kernels.check_ragged_shapes(cuda_device(0))
    test_tree_prediction_kernels.check_ragged_shapes(cuda_device(0))
    test_tree_growth_kernels.check_ragged_shapes(cuda_device(0))
    test_forests_on_cuda.check_ragged_shapes(cuda_device(0))
    assert set(INSTANCES) == emulator.kernels.LAUNCHED
