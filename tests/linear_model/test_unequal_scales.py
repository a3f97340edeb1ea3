"""Every solver on drawn column scales, offsets and extreme rows, against exact arithmetic."""

import tracemalloc
from fractions import Fraction

import dask.array as da
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import expit

from dmlstats.decomposition import PCA, TruncatedSVD
from dmlstats.discriminant_analysis import LinearDiscriminantAnalysis
from dmlstats.linear_model import (
    ElasticNet,
    Lasso,
    LassoCV,
    LinearRegression,
    LogisticRegression,
    PoissonRegressor,
    Ridge,
    RidgeCV,
)

ROW_COUNT, FEATURE_COUNT = 240, 4
SEEDS = range(12)
to_fractions = np.vectorize(lambda value: Fraction(float(value)), otypes=[object])


def draw_problem(seed, dtype=np.float64):
    """Return features, and a linear signal in them that ignores any extreme row's values."""
    rng = np.random.default_rng(seed)
    standardized = rng.normal(size=(ROW_COUNT, FEATURE_COUNT))
    signal = standardized @ (rng.uniform(0.5, 1, FEATURE_COUNT) * [1, -1, 1, -1])
    if seed % 3 == 0:  # A sentinel in two columns of one row.
        standardized[rng.integers(ROW_COUNT), :2] = 10.0 ** rng.integers(5, 10)
        return standardized.astype(dtype), signal
    scales = 10.0 ** rng.permutation([0, 0, rng.integers(-6, 6), rng.integers(8, 17)])
    offsets = rng.choice([0, 50], FEATURE_COUNT)
    if seed % 3 == 1:
        standardized[rng.integers(ROW_COUNT), rng.integers(FEATURE_COUNT)] = 1e6
    return ((standardized + offsets) * scales).astype(dtype), signal


def draw_regression(seed, dtype=np.float64):
    X, signal = draw_problem(seed, dtype)
    return X, signal + 0.1 * np.random.default_rng([seed, 1]).normal(size=ROW_COUNT)


def compute_exact_products(X, y, centered=True):
    table = to_fractions(np.column_stack([X, y]))
    table = table - table.mean(axis=0) if centered else table
    return table.T @ table


def solve_exactly(matrix, right_side):
    """Solve a positive definite system of fractions by elimination."""
    system = np.column_stack([matrix, right_side])
    for j in range(len(system)):
        system[j] /= system[j, j]
        for i in set(range(len(system))) - {j}:
            system[i] -= system[i, j] * system[j]
    return system[:, -1]


def solve_ridge(products, alpha):
    penalty = np.diag([Fraction(alpha)] * FEATURE_COUNT)
    return solve_exactly(products[:-1, :-1] + penalty, products[:-1, -1])


def assert_coefficients_close(actual, expected, X, tolerance):
    """Compare coefficients scaled by the interquartile range of each column."""
    quartile_ranges = np.subtract(*np.quantile(X.astype(float), [0.75, 0.25], axis=0))
    expected = expected.astype(float) * quartile_ranges
    assert_allclose(
        actual * quartile_ranges, expected, rtol=0, atol=tolerance * abs(expected).max()
    )


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("alpha", [0.0, 1.0])
@pytest.mark.parametrize("seed", SEEDS)
def test_least_squares_equals_the_exact_solution(seed, alpha, dtype):
    X, y = draw_regression(seed, dtype)
    model = (Ridge(alpha) if alpha else LinearRegression()).fit(X, y)
    assert_coefficients_close(
        model.coef_, solve_ridge(compute_exact_products(X, y), alpha), X, 1e-5
    )


@pytest.mark.parametrize("cv", [None, 4])
@pytest.mark.parametrize("seed", [seed for seed in SEEDS if seed % 3 == 2])
def test_ridge_cv_scores_equal_those_of_separate_fits(seed, cv):
    X, y = (array[:48] for array in draw_regression(seed))
    alphas, errors = [1e5, 30.0, 0.1], []
    tests = np.split(np.arange(48), cv or 48)
    for alpha in alphas:
        fits = [Ridge(alpha).fit(np.delete(X, test, 0), np.delete(y, test)) for test in tests]
        errors += [
            np.mean([(f.predict(X[t]) - y[t]) ** 2 for f, t in zip(fits, tests, strict=True)])
        ]

    model = RidgeCV(alphas, cv=cv, scoring="neg_mean_squared_error").fit(X, y)

    assert model.alpha_ == alphas[np.argmin(errors)]
    assert_allclose(-model.best_score_, min(errors), rtol=1e-8)


def assert_elastic_net_is_optimal(model, alpha, l1_ratio, X, y):
    """Solve exactly for the model's signs, and check that this solution is the optimum."""
    products, signs = compute_exact_products(X, y) / len(y), np.sign(model.coef_).astype(int)
    l1, l2 = Fraction(alpha * l1_ratio), Fraction(alpha * (1 - l1_ratio))
    active, exact = np.flatnonzero(signs), np.zeros(FEATURE_COUNT, object)
    matrix = products[np.ix_(active, active)] + np.diag([l2] * len(active))
    exact[active] = solve_exactly(matrix, products[active, -1] - l1 * signs[active])
    correlations = products[:-1, -1] - products[:-1, :-1] @ exact
    assert (np.sign(exact.astype(float)) == signs).all()
    assert (abs(correlations[signs == 0]) <= l1 * 1.001).all()
    assert_coefficients_close(model.coef_, exact, X, 1e-4)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("l1_ratio", [1.0, 0.5])
@pytest.mark.parametrize("seed", SEEDS)
def test_the_elastic_net_reaches_its_optimum(seed, l1_ratio, dtype):
    X, y = draw_regression(seed, dtype)
    model = (Lasso(1e-3) if l1_ratio == 1 else ElasticNet(1e-3, l1_ratio=l1_ratio)).fit(X, y)
    assert_elastic_net_is_optimal(model, 1e-3, l1_ratio, X, y)


@pytest.mark.parametrize("seed", SEEDS)
def test_lasso_cv_ends_at_an_optimum(seed):
    X, y = draw_regression(seed)
    model = LassoCV(alphas=[1e-2, 1e-3], cv=3).fit(X, y)
    assert_elastic_net_is_optimal(model, model.alpha_, 1.0, X, y)


def count_negative_pivots(matrix):
    """Return the number of negative eigenvalues, by Sylvester's law of inertia."""
    negative_count = 0
    while len(matrix):
        negative_count += matrix[0, 0] < 0
        matrix = matrix[1:, 1:] - np.outer(matrix[1:, 0], matrix[0, 1:]) / matrix[0, 0]
    return negative_count


@pytest.mark.parametrize("model", [PCA(), PCA(3), TruncatedSVD(3)], ids=str)
@pytest.mark.parametrize("seed", SEEDS)
def test_every_singular_value_has_a_small_relative_error(seed, model):
    X, y = draw_regression(seed)
    gram = compute_exact_products(X, y, centered=isinstance(model, PCA))[:-1, :-1]
    for index, value in enumerate(model.fit(X).singular_values_):
        bounds = (
            np.diag([Fraction(value**2 * factor)] * FEATURE_COUNT)
            for factor in (1 - 1e-6, 1 + 1e-6)
        )
        below, above = (count_negative_pivots(gram - bound) for bound in bounds)
        assert below <= FEATURE_COUNT - 1 - index < above


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("family", ["binomial", "poisson"])
@pytest.mark.parametrize("seed", SEEDS)
def test_a_newton_step_does_not_improve_a_glm(seed, family, dtype):
    X, signal = draw_problem(seed, dtype)
    rng = np.random.default_rng([seed, 2])
    if family == "binomial":
        y, link_inverse, l2 = 1.0 * (rng.random(ROW_COUNT) < expit(signal)), expit, 1.0
        model = LogisticRegression().fit(X, y)
    else:
        y, link_inverse, l2 = 1.0 + rng.poisson(np.exp(signal / 2)), np.exp, ROW_COUNT * 1e-3
        model = PoissonRegressor(alpha=1e-3).fit(X, y)
    affine_map = model._build_affine_map()
    design = to_fractions(np.column_stack([X, np.ones(ROW_COUNT)]))
    design[:, :-1] -= to_fractions(affine_map.center)
    coef = to_fractions(np.append(affine_map.matrix, affine_map.bias))
    means = link_inverse((design @ coef).astype(float))
    curvatures = to_fractions(means * (1 - means) if family == "binomial" else means)
    penalty = to_fractions([l2] * FEATURE_COUNT + [0])
    gradient = to_fractions(means - y) @ design + penalty * coef
    step = solve_exactly(design.T * curvatures @ design + np.diag(penalty), gradient)
    assert float(step @ gradient) / ROW_COUNT < 1e-6


@pytest.mark.parametrize("seed", [0, 3, 6])
def test_an_extreme_row_in_a_later_chunk_or_partition_keeps_the_rank(seed):
    X, y = draw_regression(seed, np.float32)
    expected, chunked = solve_ridge(compute_exact_products(X, y), 0), LinearRegression()
    for rows in np.array_split(np.arange(ROW_COUNT), 5):
        chunked.partial_fit(X[rows], y[rows])
    for model in chunked, LinearRegression().fit(da.from_array(X, (7, -1)), y):
        assert model.rank_ == FEATURE_COUNT
        assert_coefficients_close(model.coef_, expected, X, 1e-5)


@pytest.mark.parametrize(
    "model",
    [LinearRegression(), Ridge(), RidgeCV(), Lasso(1e-3), PCA(), PoissonRegressor()],
    ids=str,
)
@pytest.mark.parametrize("sentinel", [1e15, 9.97e36])
def test_a_row_too_extreme_for_float64_is_an_error(model, sentinel):
    X, y = draw_regression(0)
    X[7, :2] = sentinel
    with pytest.raises(ValueError, match=r"features at indices \[0, 1\] share rows"):
        model.fit(X, abs(y))


def test_many_folds_hold_few_training_summaries_at_a_time(rng):
    X, fold_count = rng.normal(size=(2000, 60)), 200
    RidgeCV(cv=2).fit(X, X[:, 0] + X[::-1, 1])  # Compiles the kernels.
    tracemalloc.start()
    try:
        RidgeCV(cv=fold_count).fit(X, X[:, 0] + X[::-1, 1])
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak_bytes < 1.5 * fold_count * 61**2 * 8


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("seed", SEEDS[::3])
def test_discriminants_equal_the_exact_solution(seed, dtype):
    X, signal = draw_problem(seed, dtype)
    classes = [to_fractions(X[mask]) for mask in (signal <= 0, signal > 0)]
    centered = np.vstack([rows - rows.mean(axis=0) for rows in classes])
    difference = classes[1].mean(axis=0) - classes[0].mean(axis=0)
    expected = solve_exactly(centered.T @ centered / ROW_COUNT, difference).astype(float)
    assert_allclose(LinearDiscriminantAnalysis().fit(X, signal > 0).coef_[0], expected, rtol=1e-4)
