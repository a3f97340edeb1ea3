"""Quantile sketches of GPU partitions on several ranks."""

import dask
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn import metrics

from dmlstats import stats
from dmlstats._solvers.statistics import ranking
from dmlstats.metrics import roc_auc_score
from tests.gpu.counters import count_passes
from tests.gpu.workloads import partition_on_workers
from tests.input_formats import to_gpu


@pytest.mark.parametrize("allows_nccl", [True, False])
@pytest.mark.parametrize("lengths", [(9000, 11_000, 0, 7), (20_007, 0)], ids=len)
def test_brackets_of_all_ranks_give_exact_quantiles(on_gpu_cluster, rng, allows_nccl, lengths):
    X = rng.normal(size=(20_007, 2)).astype(np.float32)
    labels, weights = np.sort(rng.integers(0, 2, len(X))), rng.integers(0, 3, len(X))
    arrays = {"X": X, "by": labels, "weights": weights}
    partitions = partition_on_workers(on_gpu_cluster, arrays, lengths=lengths)
    with dask.config.set({"dmlstats.nccl": allows_nccl}):
        medians, actual = stats.median(partitions["X"]), stats.quantile(q=[0.1, 0.5], **partitions)
    assert_allclose(medians, np.median(X, axis=0), rtol=0)
    expected = pd.DataFrame(X.repeat(weights, 0), dtype=float).groupby(labels.repeat(weights))
    assert_allclose(actual, expected.quantile([0.1, 0.5]), rtol=1e-14)


def test_auc_of_persisted_gpu_scores_takes_one_pass(on_gpu_cluster, rng, monkeypatch):
    monkeypatch.setattr(ranking, "MAX_GATHERED_VALUES", 0)
    y, scores = rng.integers(0, 2, 240), rng.random(240).astype(np.float32)
    partitions = partition_on_workers(on_gpu_cluster, {"y": y, "scores": scores})
    scores_on_gpus = partitions["scores"].copy()
    scores_on_gpus._meta = to_gpu(scores[:0])
    with count_passes(on_gpu_cluster) as counts:
        actual = roc_auc_score(partitions["y"], scores_on_gpus)
    assert_allclose(actual, metrics.roc_auc_score(y, scores), rtol=1e-14)
    assert [len(passes) for passes in counts] == [1, 1]
    assert all(passes[0]["NCCL allreduce"] == 2 for passes in counts)
