"""Summaries that stay on the GPU until they are merged, within one process."""

from dataclasses import replace
from functools import partial

import dask
import dask.array as da
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from dmlstats import stats
from dmlstats._engine.dataset import Dataset
from dmlstats._summaries.moments.mean_variance import Moments
from dmlstats.devices import cuda_device
from dmlstats.devices.columns import Columns
from dmlstats.devices.deferred import assume
from dmlstats.devices.device import BlockPlan
from dmlstats.linear_model import LinearRegression
from tests.gpu.counters import count_passes
from tests.gpu.workloads import (
    WORKLOADS,
    create_arrays,
    partition_arrays,
    partition_on_gpu,
    partition_on_host,
)
from tests.input_formats import to_gpu

ARRAYS = create_arrays()
X = ARRAYS["X"]


@pytest.mark.parametrize("name", WORKLOADS)
def test_gpu_partitions_give_the_cpu_result(cuda, name):
    expected = WORKLOADS[name](**partition_on_host(ARRAYS))
    actual = WORKLOADS[name](**partition_on_gpu(ARRAYS))
    assert type(actual) is type(expected)
    assert_allclose(actual, expected, rtol=1e-7)


@pytest.mark.parametrize("name", ["mean", "cov", "PCA", "least squares", "extremes", "skew"])
@pytest.mark.parametrize("lengths", [(120, 120), (12,) * 20], ids=["2", "20"])
def test_a_pass_over_many_partitions_takes_one_download_and_no_other_wait(cuda, name, lengths):
    arrays = ARRAYS | {"weights": ARRAYS["weights"] + 1}
    expected, partitions = WORKLOADS[name](**arrays), partition_on_gpu(arrays, lengths)
    WORKLOADS[name](**partitions)  # This uploads the Gram kernel's plan, and waits for that.
    with count_passes() as counts:
        actual = WORKLOADS[name](**partitions)
    assert counts == [[{"read": 1, "download": 1}]]
    assert_allclose(actual, expected, rtol=1e-9)


def test_a_streamed_task_merges_its_staged_blocks_on_the_gpu(cuda, monkeypatch):
    plan = BlockPlan(target_count=20, min_elements=1, max_elements=X.size // 40, concurrency=3)
    monkeypatch.setattr(type(cuda), "plan_blocks", lambda *_, **__: plan)
    lazy = da.from_array(X, (120, -1)) + 0
    with dask.config.set({"dmlstats.device": "cuda"}, scheduler="sync"), count_passes() as counts:
        actual = stats.cov(lazy)
    assert_allclose(actual, np.cov(X.T), rtol=1e-12)
    assert [task["download"] for task in counts[0]] == [1, 1]
    assert all(task["stream wait"] > 16 for task in counts[0])  # One for each staged block.


def test_partitions_on_the_host_and_on_two_gpus_merge(emulated):
    converters = [np.asarray, cuda_device(1).to_device, to_gpu]
    partitions = partition_arrays(ARRAYS, lambda i, rows: converters[i % 3](rows), (40,) * 6)
    assert_allclose(stats.cov(partitions["X"]), np.cov(X.T), rtol=1e-12)


def test_missing_values_repeat_the_pass(cuda):
    incomplete = X.copy()
    incomplete[-50::7, 2] = np.nan
    with count_passes() as counts:
        actual = stats.cov(partition_on_gpu({"X": incomplete})["X"])
    assert_allclose(actual, pd.DataFrame(incomplete).cov(), rtol=1e-12)
    assert counts[0][0]["read"] == 2


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("X", np.nan, r"column 0 of X has missing values, NaN \(partition 2\)"),
        ("y", np.inf, r"the target y contains infinity \(partition 2\)"),
        ("weights", -1, r"Negative values in sample_weight \(partition 2\), such as -1"),
        ("weights", np.nan, r"sample_weight \(partition 2\) has missing values"),
    ],
)
@pytest.mark.parametrize("workload", ["least squares", "lasso folds"])
def test_deferred_checks_raise_the_eager_error(cuda, workload, name, value, message):
    arrays = ARRAYS | {name: ARRAYS[name].copy()}
    arrays[name][100] = value
    with pytest.raises(ValueError, match=message):
        WORKLOADS[workload](**partition_on_gpu(arrays))


def test_an_earlier_blocks_deferred_error_precedes_a_later_blocks_error(cuda):
    def summarize(block):
        if block.partition == 3:
            raise KeyError("later error")
        return Moments.from_finite_block(block)

    invalid = X.copy()
    invalid[0, 1] = np.inf
    with pytest.raises(KeyError, match="later error"):
        Dataset.from_arguments(partition_on_gpu(ARRAYS)["X"]).run(
            lambda rows: rows.reduce(summarize)
        )
    with pytest.raises(ValueError, match=r"column 1 of X contains infinity \(partition 0\)"):
        Dataset.from_arguments(partition_on_gpu({"X": invalid})["X"]).run(
            lambda rows: rows.reduce(summarize)
        )


def test_a_failed_assumption_drops_cached_blocks_and_repeats_only_one_pass(cuda):

    def clip_if_needed(block):
        (values,) = block.X.panels
        is_small = assume(values < 6)
        return block if is_small else replace(block, X=Columns((np.minimum(values, 6),)))

    def compute_means(rows):
        rows, means = rows.map(clip_if_needed).cache(), []
        for _ in range(3):
            means.append((yield from rows.reduce(Moments.from_block)).mean)
        return means

    with count_passes() as counts:
        means = Dataset.from_arguments(partition_on_gpu(ARRAYS)["X"]).run(compute_means)
    assert_allclose(means, [np.minimum(X, 6).mean(axis=0)] * 3, rtol=1e-13)
    assert [events["read"] for events in counts[0]] == [2, 1, 1]


def test_deferred_passes_give_the_same_bits(cuda):
    partitions = partition_on_gpu(ARRAYS)
    fit = partial(LinearRegression().fit, partitions["X"], partitions["y"])
    assert_array_equal(fit().coef_.copy(), fit().coef_)
