"""Splits and folds select the same rows on a GPU as on the CPU, and keep them on the GPU."""

import dask
import dask.array as da
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from dmlstats.linear_model import LassoCV, Ridge
from dmlstats.model_selection import (
    GroupKFold,
    KFold,
    StratifiedKFold,
    cross_val_score,
    train_test_split,
)
from tests.devices.emulator.arrays import ndarray
from tests.input_formats import compute_to_host, to_gpu

pytestmark = pytest.mark.usefixtures("cuda")
ROW_COUNT = 700
RNG = np.random.default_rng(0)
X, Y, GROUPS = RNG.normal(size=(ROW_COUNT, 4)), *RNG.integers(0, [[3], [20]], (2, ROW_COUNT))
SPLITTERS = [
    KFold(3),
    KFold(3, shuffle=True, random_state=1),
    StratifiedKFold(3),
    StratifiedKFold(3, shuffle=True, random_state=1),
    GroupKFold(3),
]


def to_gpu_chunks(array):
    return da.from_array(array, 300).map_blocks(to_gpu, meta=to_gpu(array[:0]))


def get_groups(cv, convert=np.asarray):
    return convert(GROUPS) if isinstance(cv, GroupKFold) else None


@pytest.mark.parametrize("convert", [to_gpu, to_gpu_chunks])
@pytest.mark.parametrize("mode", ["ordered", "shuffled", "stratified"])
def test_train_test_split_selects_the_rows_of_the_cpu(convert, mode):
    def split(X, y):
        options = {"shuffle": mode != "ordered", "stratify": y if mode == "stratified" else None}
        return train_test_split(X, y, train_size=0.5, test_size=0.2, random_state=3, **options)

    on_cpu = np.asarray if convert is to_gpu else da.from_array
    with dask.config.set(scheduler="sync"):
        subsets = split(convert(X), convert(Y)), split(on_cpu(X), on_cpu(Y))
        for actual, expected in zip(*subsets, strict=True):
            assert_array_equal(compute_to_host(actual), compute_to_host(expected))


def test_each_array_of_a_split_stays_on_its_device(cuda):
    expected = train_test_split(X, random_state=0)[0]
    for arrays in (to_gpu(X), X), (X, to_gpu(X)):
        for array, subset in zip(
            arrays, train_test_split(*arrays, random_state=0)[::2], strict=True
        ):
            assert type(subset) is type(array)
            assert_array_equal(cuda.to_host(subset), expected)


@pytest.mark.parametrize("cv", SPLITTERS, ids=repr)
def test_split_yields_the_host_indices_of_the_cpu(cv):
    actual = cv.split(to_gpu(X), to_gpu(Y), get_groups(cv, to_gpu))
    for pair, expected in zip(actual, cv.split(X, Y, get_groups(cv)), strict=True):
        assert_array_equal(np.concatenate(pair), np.concatenate(expected))


@pytest.mark.parametrize("convert", [to_gpu, to_gpu_chunks])
@pytest.mark.parametrize("cv", SPLITTERS, ids=repr)
def test_cross_validation_gives_the_scores_of_the_cpu(cv, convert):
    def compute_scores(convert):
        arguments, groups = (convert(X), convert(Y)), get_groups(cv, convert)
        options = {"cv": cv, "groups": groups, "error_score": "raise"}
        errors = LassoCV(alphas=[0.01], cv=cv, tol=1e-12).fit(*arguments, groups=groups).mse_path_
        return np.append(cross_val_score(Ridge(), *arguments, **options), errors)

    with dask.config.set(scheduler="sync"):
        assert_allclose(compute_scores(convert), compute_scores(np.asarray), 1e-8)


def test_folds_in_several_blocks_and_on_the_cpu_select_the_same_rows(cuda, monkeypatch):
    plan = cuda.plan_blocks(1)._replace(target_count=2, min_elements=64, max_elements=2048)
    monkeypatch.setattr(cuda, "plan_blocks", lambda *_, **__: plan)
    for cv in SPLITTERS[:2]:
        expected = cross_val_score(Ridge(), X, Y, cv=cv)
        for device, convert in ("auto", to_gpu), ("cpu", to_gpu), ("cuda", np.asarray):
            with dask.config.set({"dmlstats.device": device}):
                assert_allclose(cross_val_score(Ridge(), convert(X), convert(Y), cv=cv), expected)


@pytest.mark.usefixtures("emulated")
@pytest.mark.parametrize("cv", SPLITTERS, ids=repr)
def test_transfers_do_not_grow_with_the_rows(cv, monkeypatch):
    def collect_long_transfers(row_count):
        X_gpu, y_gpu = to_gpu(X[:row_count]), to_gpu(Y[:row_count])
        groups = get_groups(cv, lambda groups: to_gpu(groups[:row_count]))
        sizes, transfer = set(), ndarray._transfer

        def record_transfer(array, *arguments):
            sizes.add(array.size)
            transfer(array, *arguments)

        with monkeypatch.context() as patch:
            patch.setattr(ndarray, "_transfer", record_transfer)
            train_test_split(X_gpu, y_gpu, stratify=y_gpu)
            cross_val_score(Ridge(), X_gpu, y_gpu, cv=cv, groups=groups, error_score="raise")
            LassoCV(alphas=[0.01], cv=cv).fit(X_gpu, y_gpu, groups=groups)
        return {size for size in sizes if size > 100}

    assert collect_long_transfers(ROW_COUNT) == collect_long_transfers(ROW_COUNT - 99)
