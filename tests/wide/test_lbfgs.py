import numpy as np
import pytest
from scipy.special import expit
from sklearn.linear_model import ElasticNet

from dmlstats._engine.core.algorithm import run_algorithm
from dmlstats._solvers.optimize import lbfgs
from dmlstats._solvers.optimize.lbfgs import minimize
from tests.error_metrics import compute_relative_error


def run_lbfgs(function, start, **options):
    def evaluate(x):
        yield []
        return function(x)

    return run_algorithm(minimize(evaluate, start, **options), list)[0]


def make_correlated(rng, n, p, correlation):
    X = rng.standard_normal((n, p))
    for j in range(1, p):
        X[:, j] = correlation * X[:, j - 1] + np.sqrt(1 - correlation**2) * X[:, j]
    return X * np.geomspace(0.1, 10, p)


@pytest.mark.parametrize("correlation", [0, 0.9, 0.99])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_logistic_loss_converges_within_the_tolerance(rng, correlation, dtype):
    X = make_correlated(rng, 1000, 60, correlation)
    y = rng.random(1000) < expit(X @ (rng.standard_normal(60) / X.std(axis=0)) / 4)
    expected = np.zeros(60)
    for _ in range(12):
        mean = expit(X @ expected)
        expected -= np.linalg.solve((X.T * mean * (1 - mean)) @ X, X.T @ (mean - y))

    def evaluate_loss(x):
        scores = X.astype(dtype) @ x.astype(dtype)
        return np.sum(np.logaddexp(0, scores) - y * scores), X.T @ (expit(scores) - y)

    solution = run_lbfgs(evaluate_loss, np.zeros(60), curvature=(X**2).sum(axis=0) / 4)
    assert solution.converged
    assert compute_relative_error(solution.x * X.std(axis=0), expected * X.std(axis=0)) < 1e-4


@pytest.mark.parametrize(("n", "correlation"), [(400, 0.5), (400, 0.98), (60, 0.8)])
@pytest.mark.parametrize("positive", [False, True])
def test_the_orthant_wise_form_solves_the_lasso(rng, n, correlation, positive):
    X = make_correlated(rng, n, 150, correlation)
    y = X[:, ::9] @ rng.standard_normal(17) + rng.standard_normal(n)
    lasso = ElasticNet(0.05, l1_ratio=1, fit_intercept=False, tol=1e-13, max_iter=10**5)
    expected = lasso.set_params(positive=positive).fit(X, y).coef_

    def evaluate_loss(x):
        errors = X @ x - y
        return errors @ errors / (2 * n), X.T @ errors / n

    curvature = (X**2).mean(axis=0)
    solution = run_lbfgs(
        evaluate_loss, np.zeros(150), l1=0.05, curvature=curvature, positive=positive, max_iter=5000
    )
    assert solution.converged
    assert compute_relative_error(solution.x * X.std(axis=0), expected * X.std(axis=0)) < 1e-4
    assert np.array_equal(solution.x == 0, expected == 0)


def test_steps_out_of_the_domain_are_shortened():
    def evaluate_loss(x):
        return (np.inf, x * np.nan) if x[0, 0] <= 0 else (np.sum(50 * x - np.log(x)), 50 - 1 / x)

    assert run_lbfgs(evaluate_loss, np.ones((1, 1))).x == pytest.approx(0.02, rel=1e-4)


def test_reaching_max_iter_is_reported():
    curvatures = np.geomspace(1, 1e4, 50)
    solution = run_lbfgs(
        lambda x: (curvatures @ (x - 1) ** 2 / 2, curvatures * (x - 1)), np.zeros(50), max_iter=5
    )
    assert (solution.n_iter, solution.converged) == (5, False)


def test_a_short_history_reaches_the_minimum_when_memory_is_short(rng, monkeypatch):
    monkeypatch.setattr(lbfgs, "get_spare_memory", lambda device: 0)
    assert lbfgs._choose_history_length(2**19, 2**22) == 3
    is_moving, target = np.arange(2**19) % 2 == 0, rng.standard_normal(2**19)
    factors = rng.choice([1.0, 1.5], 2**19)

    def evaluate_loss(x):
        return np.sum(factors * (x - target) ** 2) / 2, factors * (x - target)

    solution = run_lbfgs(evaluate_loss, np.ones(2**19), curvature=1.0 * is_moving)
    assert solution.converged
    assert compute_relative_error(solution.x, np.where(is_moving, target, 1)) < 1e-4
