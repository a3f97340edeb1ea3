"""Problems for generalized linear models, and a reference that shares no code with them."""

import warnings

import numpy as np
import statsmodels.api as sm
from scipy.special import softmax
from sklearn import linear_model as sklearn_linear_model

from tests.error_metrics import compute_relative_error


def make_features(rng, n, p=5):
    """Return correlated columns of unequal scales and means."""
    X = rng.normal(size=(n, p)) + rng.normal(size=(n, 1))
    return (X + np.arange(p)) * np.geomspace(0.3, 30, p)


def draw_scores(rng, X, k=1):
    std = X.std(axis=0, dtype=float)
    standardized = (X - X.mean(axis=0, dtype=float)) / np.where(std > 0, std, 1)
    return standardized @ rng.normal(size=(X.shape[1], k)) / np.sqrt(X.shape[1])


def draw_classes(rng, X, k=2, bias=0.0):
    probabilities = softmax(draw_scores(rng, X, k) + bias * (np.arange(k) == k - 1), axis=1)
    return (probabilities.cumsum(axis=1) < rng.random((len(X), 1))).sum(axis=1)


def draw_tweedie_targets(rng, X, power, offset=0.0):
    """Return targets that suit a Tweedie power, about a log-linear mean."""
    mean = np.exp(0.5 * draw_scores(rng, X)[:, 0] + 1 + offset)
    if power == 1:
        return rng.poisson(mean).astype(float)
    values = rng.gamma(6, mean / 6)
    return values * (rng.random(len(X)) < 0.7) if 1 < power < 2 else values


def fit_reference(model, X, y, weights=None):
    """Return scikit-learn's tightly converged fit, in float64 and about the mean."""
    parameters = model.get_params() | {"tol": 1e-12, "max_iter": 1000, "solver": "newton-cholesky"}
    if parameters.get("l1_ratio"):
        parameters |= {"solver": "saga", "max_iter": 100_000, "tol": 1e-10}
    center = X.mean(axis=0, dtype=float) * model.fit_intercept
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        fitted = getattr(sklearn_linear_model, type(model).__name__)(**parameters).fit(
            X - center, y, weights
        )
    fitted.intercept_ = fitted.intercept_ - fitted.coef_ @ center
    return fitted


def compute_standardized_error(model, reference, X):
    std = X.std(axis=0, dtype=float)
    return compute_relative_error(model.coef_ * std, reference.coef_ * std)


def fit_statsmodels_glm(family, X, y, intercept=True, **options):
    design = sm.add_constant(X) if intercept else X
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return sm.GLM(y, design, family, **options).fit(tol=1e-13, maxiter=500)
