"""The library avoids the operations that are cheap in NumPy and very slow in CuPy."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from dmlstats.devices.arrays import shares_memory
from dmlstats.linear_model import PoissonRegressor, RidgeCV
from dmlstats.preprocessing import OrdinalEncoder, StandardScaler
from tests.devices.emulator import runtime
from tests.devices.emulator.arrays import SINGLE_BLOCK_LENGTHS
from tests.input_formats import to_gpu

ROW_COUNT = 313


@pytest.mark.usefixtures("cuda")
@pytest.mark.parametrize("model", [RidgeCV([0.1, 10, 1000]), PoissonRegressor(tol=1e-10)], ids=repr)
def test_no_reduction_leaves_all_the_rows_to_one_thread_block(model, rng):
    def fit_and_score(table):
        X, y, weights = table[:, :3], table[:, 3], table[:, 4]
        score = model.fit(X, y, sample_weight=weights).score(X, y, sample_weight=weights)
        return [score, getattr(model, "best_score_", 0), *model.coef_]

    table = rng.uniform(1, 2, (ROW_COUNT, 5))
    table[:, 3] += table[:, 0]
    SINGLE_BLOCK_LENGTHS.clear()
    assert_allclose(fit_and_score(to_gpu(table)), fit_and_score(table), rtol=1e-7)
    assert ROW_COUNT not in SINGLE_BLOCK_LENGTHS


@pytest.mark.usefixtures("cuda")
@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        (np.s_[:3], np.s_[3:], False),
        (np.s_[:4], np.s_[3:], True),
        (np.s_[:, ::2], np.s_[:, 1::2], False),
        (np.s_[::-2], np.s_[::2], False),
        (np.s_[::-1], np.s_[:1], True),
        (np.s_[:], np.s_[:0], False),
    ],
)
def test_overlap_is_found_from_addresses_and_strides(first, second, expected):
    array = to_gpu(np.zeros((6, 4)))
    assert shares_memory(array[first], array[second]) is expected


@pytest.mark.usefixtures("cuda")
@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.int8, np.uint64, np.bool_])
def test_categories_of_whole_numbers_are_counted_without_codes(dtype, rng, monkeypatch):
    X = rng.choice([0, 3, 4, 9], (ROW_COUNT, 3), p=[0.45, 0.05, 0.3, 0.2]).astype(dtype)
    expected = OrdinalEncoder(min_frequency=40).fit(X)
    monkeypatch.delattr("dmlstats._solvers.preprocessing.category_encoding.panel_to_keys")
    actual = OrdinalEncoder(min_frequency=40).fit(to_gpu(X))
    for column, categories, on_host in zip(
        X.T, actual.categories_, expected.categories_, strict=True
    ):
        assert categories.tolist() == np.unique(column).tolist()
        assert categories.dtype == on_host.dtype
    np.testing.assert_equal(actual.infrequent_categories_, expected.infrequent_categories_)


@pytest.mark.usefixtures("cuda")
def test_leave_one_out_projects_in_several_fused_launches(rng, monkeypatch):
    X, weights = rng.normal(3, 1, (ROW_COUNT, 37)), rng.integers(0, 3, ROW_COUNT)
    y = X[:, :2] + rng.normal(size=(ROW_COUNT, 2))
    model = RidgeCV([0.1, 10, 1000], alpha_per_target=True)
    expected = model.fit(X, y, sample_weight=weights).best_score_
    monkeypatch.delattr("dmlstats.devices.cuda.affine._project_with_cublas")
    model.fit(to_gpu(X), to_gpu(y), sample_weight=to_gpu(weights))
    assert_allclose(model.best_score_, expected, rtol=1e-10)


def test_scaling_float32_allocates_only_the_result(emulated, rng):
    X = rng.normal(3, 2, (4000, 8)).astype(np.float32)
    scaler, gpu_array = StandardScaler().fit(X), emulated.to_device(X)
    runtime.memory.peak = initial_bytes = runtime.memory.used
    scaled = scaler.transform(gpu_array)
    assert runtime.memory.peak - initial_bytes < 1.1 * X.nbytes
    assert_allclose(scaled.get(), (X - scaler.mean_) / scaler.scale_, rtol=1e-7)
