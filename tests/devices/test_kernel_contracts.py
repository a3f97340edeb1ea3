"""Every device's kernels against NumPy, in every layout and for sizes that leave partial
vectors."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from dmlstats._summaries.moments.gram import _FLOAT32_TILE_ERROR
from dmlstats.devices.columns import STORAGE_DTYPES, Columns

F32, F64 = np.dtype(np.float32), np.dtype(np.float64)
# Around the sizes of a vector, a register block, a column window and the widest fused product.
SHAPES = [(1, 1), (3, 5), (2051, 3), (1032, 16), (700, 67), (131, 119), (140, 175), (68, 261)]


def upload_row_major(device, values):
    return [device.to_device(np.ascontiguousarray(values))]


def upload_column_major(device, values):
    return [device.to_device(np.asfortranarray(values))]


def upload_frame(device, values):
    return [device.to_device(values[:, [j]]) for j in range(values.shape[1])]


def upload_with_target(device, values):
    target = device.to_device(values[:, -1].astype(F64))[:, None]
    return [*upload_row_major(device, values[:, :-1]), target] if values.shape[1] > 1 else [target]


def upload_misaligned(device, values):
    padded = np.pad(values, ((1, 0), (1, -(values.shape[1] + 1) % 4)), constant_values=np.nan)
    return [device.to_device(padded)[1:, 1 : 1 + values.shape[1]]]


def upload_reversed_strided(device, values):
    return [device.to_device(values[::-1, ::-1].repeat(2, axis=0))[::-2, ::-1]]


LAYOUTS = [
    upload_row_major,
    upload_column_major,
    upload_frame,
    upload_with_target,
    upload_misaligned,
    upload_reversed_strided,
]


class Case:
    """A table on a device, with its shifted values and its weights in NumPy."""

    def __init__(self, device, values, layout=upload_row_major, weighted=False):
        self.columns = Columns(tuple(layout(device, values)))
        self.values = values.astype(F64)
        self.shift = np.linspace(2, 4, values.shape[1]).astype(F32).astype(F64)
        self.shifted = self.values - self.shift
        self.w = np.arange(1, len(values) + 1) % 7 / 3 if weighted else np.ones(len(values))
        self.weights = device.to_device(self.w.repeat(2))[::2] if weighted else None
        self.arguments = self.columns, self.shift, self.weights

    def compute_gram(self):
        design = np.column_stack([self.shifted, np.ones(len(self.w))])
        return design.T @ (design * self.w[:, None])


def draw_values(shape, dtype=F64, missing=False):
    rng = np.random.default_rng(shape)
    values = rng.normal(3, 2, shape).astype(dtype)
    if missing:
        values[rng.random(shape) < 0.1] = np.nan
    return values


@pytest.fixture(params=[F32, F64], ids=str)
def dtype(request):
    return request.param


@pytest.fixture(params=LAYOUTS)
def cases(request, device, dtype):
    """Make a case of each shape, in one layout. Every other one is weighted."""

    def make_cases(shapes=SHAPES, missing=False):
        for index, shape in enumerate(shapes, LAYOUTS.index(request.param)):
            yield Case(device, draw_values(shape, dtype, missing), request.param, index % 2)

    return make_cases


def assert_gram_close(actual, expected, tolerance):
    norms = np.sqrt(expected.diagonal())
    assert actual.shape == expected.shape
    assert (np.abs(actual - expected) <= tolerance * np.outer(norms, norms)).all()


def compute_expected_sums(case):
    present = ~np.isnan(case.shifted)
    d = np.where(present, case.shifted, 0)
    return np.array([case.w @ terms for terms in (present, d, d * d, ~present)])


def test_sample_takes_evenly_spaced_rows(device, cases):
    for case in cases(missing=True):
        expected = case.values[:: max(1, len(case.values) // 63)][:63].T
        np.testing.assert_array_equal(device.sample_rows(case.columns, 63), expected, strict=True)


def test_the_shift_is_finite_near_the_mean_and_rounded(device, cases):
    for case in cases(missing=True):
        shift = device.estimate_shift(case.columns)
        np.testing.assert_array_equal(shift, case.columns.round_shift(shift), strict=True)
        assert (abs(shift - 3) < (2 if len(case.w) > 100 else 10)).all()


def test_the_shift_ignores_outliers_and_is_exact_for_constants(device):
    values = np.tile([0.1, np.nan, 1e9, 5.0], (640, 1))
    values[0, 2:] = 1e300, np.inf
    shift = device.estimate_shift(Case(device, values).columns)
    np.testing.assert_array_equal(shift, [0.1, 0, 1e9, 5])


@pytest.mark.parametrize("shape", [(1027, 1), (1024, 3), (1101, 37)])
def test_folded_rows_give_the_same_sums(cuda, monkeypatch, shape):
    monkeypatch.setattr("dmlstats.devices.cuda.column_descriptors._MIN_FOLDED_VALUES", 0)
    case = Case(cuda, draw_values(shape, F32, missing=True))
    sums = cuda.compute_shifted_sums(*case.arguments)
    np.testing.assert_allclose(sums, compute_expected_sums(case), rtol=1e-13, atol=1e-11)
    expected = np.nanmin(case.values, axis=0), np.nanmax(case.values, axis=0)
    np.testing.assert_array_equal(cuda.compute_min_max(case.columns, None), expected)


def test_sums_skip_and_count_missing_values(device, cases):
    for case in cases(missing=True):
        sums = device.compute_shifted_sums(*case.arguments)
        np.testing.assert_allclose(sums, compute_expected_sums(case), rtol=1e-13, atol=1e-11)


def test_pairwise_sums_cover_the_masked_pairs(device, cases):
    for case in cases([(1, 1), (3, 5), (501, 16), (230, 35)], missing=True):
        column_count = len(case.shift)
        shift = draw_values((column_count, column_count))
        is_selected = np.isin(np.arange(column_count), [0, 2, 33])
        pair_mask = is_selected | is_selected[:, None]
        d = case.values[:, :, None] - shift
        present = ~np.isnan(d + d.mT) & pair_mask
        d = np.where(present, d, 0)
        expected = [np.tensordot(case.w, terms, 1) for terms in (present, d, d * d, d * d.mT)]
        sums = device.compute_pairwise_sums(case.columns, shift, case.weights, pair_mask)
        np.testing.assert_allclose(sums, expected, rtol=1e-13, atol=1e-11)


def test_shifted_gram_is_the_weighted_gram_matrix(device, cases, dtype):
    for case in cases():
        compute_gram, squared_increments = device.compute_shifted_gram(*case.arguments, dtype)
        assert_gram_close(compute_gram, case.compute_gram(), 1e-6 if dtype == F32 else 1e-14)
        np.testing.assert_allclose(compute_gram, compute_gram.T, rtol=1e-15)
        # Between one tile for each row, and one for them all.
        upper_bound = compute_gram.diagonal()[:-1] ** 2
        assert (
            (upper_bound / len(case.w) * 0.999 <= squared_increments)
            & (squared_increments <= upper_bound * 1.001)
        ).all()


def test_the_r_factor_has_the_ones_column_first(device, cases):
    for case in cases(SHAPES[:6]):
        r_factor = device.compute_shifted_qr(*case.arguments)
        column_count = len(case.shift) + 1
        assert r_factor.shape == (min(len(case.w), column_count), column_count)
        assert not np.tril(r_factor, -1).any()
        assert_gram_close(r_factor.T @ r_factor, np.roll(case.compute_gram(), 1, (0, 1)), 1e-13)


def apply_padded_affine(device, case, matrix, order="C", out_dtype=None):
    """Write the map to the inner rows of an array. Return it, minus the bias, and the flag."""
    bias = np.arange(matrix.shape[-1]) / 4
    host = np.full((len(case.w) + 8, len(bias)), -7, out_dtype or matrix.dtype, order)
    padded_out = device.to_device(host)
    may_have_non_finite = device.apply_affine(
        case.columns, case.shift, matrix, bias, padded_out[4:-4]
    )
    result = device.to_host(padded_out)
    assert (result[:4] == -7).all()
    assert (result[-4:] == -7).all()
    return result[4:-4] - bias, may_have_non_finite


@pytest.mark.parametrize("n_outputs", [None, 1, 6, 13, 19, 35])
def test_affine_maps_every_row(device, cases, dtype, n_outputs):
    for index, case in enumerate(cases([(1, 1), (3, 5), (1032, 16), (301, 67), (68, 261)])):
        column_count = len(case.shift)
        matrix = (
            draw_values((column_count,) if n_outputs is None else (column_count, n_outputs), dtype)
            - 3
        )
        full = np.diag(matrix) if n_outputs is None else matrix
        result, may_have_non_finite = apply_padded_affine(
            device, case, matrix, "CF"[(index + column_count // 64) % 2]
        )
        size = np.abs(case.shifted) @ np.abs(full) + np.arange(full.shape[1])
        assert (np.abs(result - case.shifted @ full) <= 8 * np.finfo(dtype).eps * size).all()
        assert not may_have_non_finite


@pytest.mark.parametrize("order", "CF")
def test_affine_writes_float64_from_a_float32_matrix(device, order):
    case = Case(device, draw_values((52, 8), F32))
    result, _ = apply_padded_affine(device, case, np.full(8, 2, F32), order, F64)
    np.testing.assert_allclose(result, 2 * case.shifted, atol=2e-6)


@pytest.mark.parametrize("shape", [(9,), (9, 2), (9, 20), (9, 40)])
@pytest.mark.parametrize("non_finite", [np.nan, -np.inf])
def test_affine_reports_non_finite_values_despite_a_zero_factor(device, shape, non_finite):
    values = draw_values((77, 9))
    values[76, 8] = non_finite
    _, may_have_non_finite = apply_padded_affine(device, Case(device, values), np.zeros(shape))
    assert may_have_non_finite == (np.isinf(non_finite) or len(shape) == 2)


def test_every_storage_dtype_is_read_to_its_limits(device):
    panels = []
    for dtype in STORAGE_DTYPES:
        limits = (np.iinfo(dtype).min, np.iinfo(dtype).max) if dtype.kind in "iu" else (0, 1.5)
        panels.append(np.resize(np.array([*limits, 1], dtype), (13, 5)))
    values = np.hstack([panel.astype(F64) for panel in panels])
    case = Case(device, values, lambda device, _: map(device.to_device, panels), weighted=True)
    np.testing.assert_array_equal(device.sample_rows(case.columns, 13), values.T)
    assert_gram_close(
        device.compute_shifted_gram(*case.arguments, F64)[0], case.compute_gram(), 1e-14
    )


def test_no_rows_give_zeros(device):
    case = Case(device, draw_values((0, 3)), weighted=True)
    pair_mask = np.ones((3, 3), bool)
    assert device.sample_rows(case.columns, 63).shape == (3, 0)
    assert device.compute_shifted_qr(*case.arguments).shape == (0, 4)
    for result, shape in [
        (device.compute_shifted_sums(*case.arguments), (4, 3)),
        (device.compute_shifted_gram(*case.arguments, F32)[0], (4, 4)),
        (device.compute_pairwise_sums(case.columns, np.ones((3, 3)), None, pair_mask), (4, 3, 3)),
    ]:
        np.testing.assert_array_equal(result, np.zeros(shape), strict=True)


def test_an_infinity_without_weight_is_not_summed(device):
    values = draw_values((9, 4))
    case = Case(device, values, weighted=True)
    expected = compute_expected_sums(case)
    values[case.w == 0] = np.inf
    sums = device.compute_shifted_sums(*Case(device, values, weighted=True).arguments)
    np.testing.assert_allclose(sums, expected, rtol=1e-13)


@pytest.mark.parametrize("column_count", [9, 200])
def test_a_nan_affects_only_its_columns_products(device, dtype, column_count):
    values = draw_values((101, column_count), dtype)
    values[100, 4] = np.nan
    compute_gram, _ = device.compute_shifted_gram(*Case(device, values).arguments, dtype)
    has_nan = np.arange(column_count + 1) == 4
    np.testing.assert_array_equal(np.isnan(compute_gram), has_nan | has_nan[:, None])


def test_a_broadcast_weight_scales_the_sums(device):
    case = Case(device, draw_values((50, 4)))
    weights = device.to_device(np.broadcast_to(2.0, 50))
    sums = device.compute_shifted_sums(case.columns, case.shift, weights)
    np.testing.assert_allclose(sums, 2 * compute_expected_sums(case), rtol=1e-13)


def measure_float32_tile_error(device, values):
    """Return the error of the diagonal, per tile if the tiles' errors are independent."""
    case = Case(device, values.astype(F32))
    compute_gram, squared_increments = device.compute_shifted_gram(*case.arguments, F32)
    exact = np.square(case.shifted.T, order="C").sum(axis=1)
    return np.sqrt(np.mean((compute_gram.diagonal()[:-1] - exact) ** 2 / squared_increments))


@pytest.mark.parametrize("shape", [(200_000, 7), (20_000, 64), (3000, 175)])
def test_float32_error_is_what_the_summaries_assume(device, shape):
    assert measure_float32_tile_error(device, draw_values(shape)) < _FLOAT32_TILE_ERROR


def test_float32_errors_of_similar_tiles_do_not_accumulate(device):
    # With two values in a column, all of a lane's 128 roundings can go the same way. Each is on
    # average a quarter of the last digit of a sum that is on average half of the total.
    one_tile = 128 * np.finfo(F32).eps / 4 / 2
    assert (
        measure_float32_tile_error(device, np.where(draw_values((300_000, 23)) > 3, 4.1, 1.7))
        < one_tile
    )


def test_results_are_bitwise_reproducible(device, dtype):
    case = Case(device, draw_values((5000, 20), dtype), weighted=True)
    first, second = (
        (
            device.compute_shifted_sums(*case.arguments),
            *device.compute_shifted_gram(*case.arguments, dtype),
        )
        for _ in range(2)
    )
    np.testing.assert_equal(first, second)


def test_adam_follows_its_formula(device, dtype):
    start, gradient = draw_values((2, 3, 201), dtype)
    parameters, mean, mean_square = (device.to_device(start * k) for k in (1, 2, 0))
    device.adam_step(
        parameters, device.to_device(gradient), mean, mean_square, 3, learning_rate=0.1,
        weight_decay=0.5,
    )  # fmt: skip
    start, gradient = start.astype(F64), gradient.astype(F64)
    first, second = 0.9 * 2 * start + (1 - 0.9) * gradient, (1 - 0.999) * gradient**2
    step = 0.1 * first / (1 - 0.9**3) / (np.sqrt(second / (1 - 0.999**3)) + 1e-8)
    precision = 4 * np.finfo(dtype).eps
    for actual, expected in (parameters, 0.95 * start - step), (mean, first), (mean_square, second):
        np.testing.assert_allclose(device.to_host(actual), expected, precision, precision * 8)


# It compiles every kernel instance.
@pytest.mark.slow
@pytest.mark.timeout(900)
def test_kernels_stay_in_bounds_under_the_address_sanitizer(emulated):
    library = subprocess.check_output(["g++", "-print-file-name=libasan.so"], text=True).strip()
    sanitizer = {"LD_PRELOAD": library, "ASAN_OPTIONS": "detect_leaks=0"}
    run = subprocess.run(
        [sys.executable, "-m", "tests.devices.ragged_sweep"], env=os.environ | sanitizer,
        cwd=Path(__file__).parents[2], capture_output=True, text=True,
    )  # fmt: skip
    assert run.returncode == 0, run.stderr[-5000:]
