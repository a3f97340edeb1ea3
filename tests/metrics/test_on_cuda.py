"""The metrics and rank statistics of GPU arrays, against their results on the host."""

from functools import partial

import numpy as np
import pytest
import scipy.stats
from numpy.testing import assert_allclose

from dmlstats import metrics, stats
from dmlstats.calibration import calibration_curve
from tests.input_formats import to_gpu

LABEL_METRICS = [
    metrics.balanced_accuracy_score,
    metrics.matthews_corrcoef,
    metrics.precision_score,
    metrics.recall_score,
    metrics.f1_score,
    metrics.jaccard_score,
    partial(metrics.fbeta_score, beta=2),
    lambda *pair: metrics.classification_report(*pair, output_dict=True)["1"]["f1-score"],
]
SCORE_METRICS = [
    metrics.average_precision_score,
    metrics.brier_score_loss,
    metrics.max_error,
    metrics.mean_poisson_deviance,
    calibration_curve,
    partial(metrics.roc_auc_score, max_fpr=0.5),
    lambda *pair: metrics.precision_recall_curve(*pair)[:2],
    lambda y, x: metrics.mean_gamma_deviance(y + 1, x),
    lambda y, x: stats.kruskal(x, by=y),
    lambda y, x: tuple(stats.ks_2samp(samples=[x, y])),
    lambda y, x: tuple(stats.ks_1samp(x, scipy.stats.norm.cdf)),
    lambda y, x: tuple(stats.ttest_rel(x, y)),
    lambda y, x: stats.histogram(x, 3, by=y)[0],
]
MULTILABEL_METRICS = [
    partial(metrics.roc_auc_score, average="samples"),
    partial(metrics.average_precision_score, average="micro"),
    lambda y, x: metrics.f1_score(y, x > 0.3, average="samples"),
    metrics.log_loss,
]


@pytest.mark.parametrize("metric", LABEL_METRICS + SCORE_METRICS + MULTILABEL_METRICS)
def test_gpu_arrays_give_the_result_of_the_host(metric, cuda, rng):
    y, x = rng.integers(0, 2, 40), rng.random(40)
    if metric in LABEL_METRICS:
        x = rng.integers(0, 2, 40)
    elif metric in MULTILABEL_METRICS:
        y, x = np.eye(3)[rng.integers(0, 3, 40)], rng.dirichlet(np.ones(3), 40)
    assert_allclose(metric(to_gpu(y), to_gpu(x)), metric(y, x), rtol=1e-12)
