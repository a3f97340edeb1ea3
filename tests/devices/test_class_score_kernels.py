"""Labels and probabilities from class scores, fused or not, against SciPy."""

from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import log_softmax
from scipy.stats import norm

from dmlstats._solvers.classification.decision_scores import ClassScores, GaussianClassScores
from dmlstats._solvers.direct.affine import Affine
from dmlstats._summaries.core.block import Block
from dmlstats.devices.columns import Columns
from dmlstats.devices.kernel_api.linalg import ScoreOutput


def compute_output(device, method, X, column_count, dtype, order):
    out = device.allocate((len(X), column_count), dtype, order)
    method(Block(Columns((device.to_device(X),))), out)
    return device.to_host(out)


@pytest.mark.parametrize(
    ("score_count", "order"), [(1, "C"), (3, "F"), (10, "C"), (32, "C"), (35, "F")]
)
@pytest.mark.parametrize("model", ["linear", "normal"])
def test_outputs_follow_from_the_scores(device, rng, model, score_count, order):
    X, class_count = rng.normal(1e6, 3, (77, 19)), max(score_count, 2)
    if model == "linear":
        matrix, bias = rng.normal(size=(19, score_count)), rng.normal(size=score_count)
        write, scores = Affine(np.full(19, 1e6), matrix, bias), (X - 1e6) @ matrix + bias
        scores = np.hstack([0 * scores, scores]) if score_count == 1 else scores
    else:
        means, variances = (
            rng.normal(1e6, 1, (class_count, 19)),
            rng.gamma(5, size=(class_count, 19)),
        )
        priors = rng.dirichlet(np.ones(class_count))
        write = GaussianClassScores(priors, means, variances)
        scores = norm.logpdf(X[:, None], means, np.sqrt(variances)).sum(axis=2) + np.log(priors)
    model, expected = ClassScores(write, np.arange(class_count)), log_softmax(scores, axis=1)

    labels = compute_output(device, model.write_best_class, X, 1, np.intp, order)
    logs = compute_output(
        device,
        partial(model.write_output, ScoreOutput.LOG_PROBABILITIES),
        X,
        class_count,
        np.float64,
        order,
    )
    probabilities = compute_output(
        device,
        partial(model.write_output, ScoreOutput.PROBABILITIES),
        X,
        class_count,
        np.float32,
        order,
    )

    assert_array_equal(labels[:, 0], scores.argmax(axis=1))
    assert_allclose(logs, expected, rtol=1e-12, atol=1e-12)
    assert_allclose(probabilities, np.exp(expected), rtol=2e-7, atol=1e-37)


def test_equal_scores_give_the_first_class_and_an_impossible_class_none(device):
    write = Affine(np.zeros(2), np.ones((2, 4)), np.array([-np.inf, 1, 1, 0]))
    model, X = ClassScores(write, np.arange(4)), np.ones((5, 2))
    assert_array_equal(compute_output(device, model.write_best_class, X, 1, np.intp, "C"), 1)
    assert_array_equal(
        compute_output(
            device, partial(model.write_output, ScoreOutput.PROBABILITIES), X, 4, np.float64, "C"
        )[:, 0],
        0,
    )
