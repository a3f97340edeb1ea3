"""The GPU's Gram matrix for every division of it among warps and thread blocks."""

import numpy as np
import pytest

from dmlstats._summaries.core.block import Block
from dmlstats._summaries.moments.qr_factor import QRFactor
from dmlstats.devices.columns import Columns
from tests.devices.emulator import runtime
from tests.devices.test_kernel_contracts import (
    F32,
    F64,
    LAYOUTS,
    Case,
    assert_gram_close,
    draw_values,
)
from tests.gpus import has_real_gpu

# Each count of groups in the last band and window, with and without a lone last group.
COLUMN_COUNTS = [*range(1, 140, 7), 64, 127, 128, 160, 256, 300]


def check_gram(device, row_count, column_count, index=0, dtype=F32):
    case = Case(
        device,
        draw_values((row_count, column_count), dtype),
        LAYOUTS[index % 4],
        weighted=index % 3,
    )
    gram, _ = device.compute_shifted_gram(*case.arguments, dtype)
    assert_gram_close(gram, case.compute_gram(), 1e-14)
    np.testing.assert_array_equal(gram, gram.T)


def test_float32_columns_of_any_width_are_multiplied_in_float64(cuda):
    for index, column_count in enumerate(COLUMN_COUNTS):
        check_gram(cuda, 45, column_count, index)


def check_dense_gram(device, row_count, column_count):
    """Check float32 quads in row-major order, with any further column in an array of its own."""
    values = draw_values((row_count, column_count), F32)
    arrays = np.hsplit(values, [column_count // 4 * 4])
    panels = [device.to_device(array.copy()) for array in arrays if array.size]
    case = Case(device, values, lambda *_: panels)
    gram, _ = device.compute_shifted_gram(*case.arguments, F32)
    assert_gram_close(gram, case.compute_gram(), 1e-14)


@pytest.mark.parametrize("column_count", [4, 8, 9, 16, 17, 33, 64, 65, 101, 128, 129])
def test_dense_float32_tables_with_or_without_a_target(cuda, column_count):
    for row_count in 3, 1280, 200_003 if has_real_gpu() else 2003:
        check_dense_gram(cuda, row_count, column_count)


@pytest.mark.parametrize(("row_count", "column_count"), [(100_001, 2), (20_000, 40)])
def test_long_sums_are_added_to_memory_in_parts(cuda, row_count, column_count):
    check_gram(cuda, row_count, column_count, dtype=F64)


def test_tiles_shrink_to_the_shared_memory_of_old_gpus(emulated, monkeypatch):
    from dmlstats.devices.cuda import launch

    monkeypatch.setattr(runtime, "MAX_SHARED_BYTES", 64 * 1024)
    monkeypatch.setattr(launch, "_get_attributes", launch._get_attributes.__wrapped__)
    for column_count in 3, 64, 300:
        check_gram(emulated, 200, column_count)


def test_each_plan_gets_thread_blocks_in_proportion_to_its_products():
    from dmlstats.devices.cuda.gram_plan import plan_gram

    block_counts = np.bincount(plan_gram(129, 132, 226 * 1024).plan_indices)
    assert block_counts.sum() == 132
    assert block_counts[:4].max() < block_counts[4:].min() < 1.6 * block_counts[:4].min()


@pytest.mark.parametrize("architecture", [750, 800])
def test_the_instructions_of_older_architectures_give_the_same_products(
    cuda, monkeypatch, architecture
):
    if not has_real_gpu():
        pytest.skip("The emulator has intrinsics of its own.")
    from dmlstats.devices.cuda import launch

    monkeypatch.setattr(launch, "OPTIONS", (*launch.OPTIONS, f"-DTARGET_ARCH={architecture}"))
    monkeypatch.setattr(launch, "_load_kernel", launch._load_kernel.__wrapped__)
    check_gram(cuda, 301, 70)


@pytest.mark.parametrize("condition", [1e2, 1e7, 1e12, np.inf])
def test_a_long_block_is_factored_as_accurately_as_by_qr(cuda, rng, condition):
    row_count, column_count = 2**14, 6
    left = np.linalg.qr(
        rng.normal(size=(row_count, column_count + 1)) * [0, *[1] * column_count] + 1
    )[0][:, 1:]
    right = np.linalg.qr(rng.normal(size=(column_count, column_count)))[0]
    singular_values = np.geomspace(1, max(1 / condition, 1e-12), column_count)
    singular_values[-1] = 1 / condition
    X = left * singular_values @ right

    factor = QRFactor.from_block(Block(Columns((cuda.to_device(X),))))

    actual = np.linalg.svd(factor.r_factor, compute_uv=False)
    np.testing.assert_allclose(actual, singular_values, rtol=1e-10, atol=1e-15)
