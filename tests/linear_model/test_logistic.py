import dask
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from scipy.optimize import minimize_scalar
from scipy.special import expit, logit
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning

from dmlstats._solvers.glm import driver, warm_start
from dmlstats.linear_model import LogisticRegression
from tests.input_formats import (
    compute_to_host,
    make_dask_array,
    make_dask_frame,
    make_frame,
    to_gpu,
)
from tests.linear_model.glm_problems import (
    compute_standardized_error,
    draw_classes,
    draw_scores,
    fit_reference,
    make_features,
)

pytestmark = pytest.mark.filterwarnings("error::sklearn.exceptions.ConvergenceWarning")
N = 30_000


@pytest.fixture
def forced_sampling(monkeypatch):
    """Use the sampled warm start and several passes for small tables too."""
    monkeypatch.setattr(warm_start, "_MAX_UNSAMPLED_ELEMENTS", 0)


@pytest.fixture
def fit_by_lbfgs(monkeypatch):
    """Return a function that fits as if the table were too wide for a Hessian."""

    def fit(model, X, y):
        with monkeypatch.context() as patch:
            patch.setattr(driver, "is_wide", lambda rows: True)
            return clone(model).fit(X, y)

    return fit


def test_every_input_format_gives_the_optimum(input_format, rng, forced_sampling):
    X = make_features(rng, 600, 4)
    y = draw_classes(rng, X, 3)
    model = LogisticRegression()
    reference, (input_X, input_y) = fit_reference(model, X, y), input_format(X, y)
    assert compute_standardized_error(model.fit(input_X, input_y), reference, X) < 1e-5
    assert_allclose(
        compute_to_host(model.predict_proba(input_X)), reference.predict_proba(X), atol=1e-5
    )


def _add_rare_categories(rng, X, y):
    codes = np.minimum(rng.geometric(0.6, N), 10) - 1
    y = draw_scores(rng, X)[:, 0] + 1.5 * np.cos(2 * codes) + rng.logistic(size=N) > 0
    return np.hstack([X, np.eye(10, dtype=X.dtype)[codes]]), y


WELL_POSED = {
    "unscaled": lambda rng, X, y: (X * np.float32([1e-4, 1, 1e5, 1, 1]), y),
    "float64": lambda rng, X, y: (X.astype(float), y),
    "sorted by class": lambda rng, X, y: (X[np.argsort(y)], np.sort(y)),
    "sorted by a feature": lambda rng, X, y: (X[X[:, 0].argsort()], y[X[:, 0].argsort()]),
    "far from the origin": lambda rng, X, y: (X + np.float32(1e5), y),
    "no signal": lambda rng, X, y: (X, rng.permutation(y)),
    "a rare class": lambda rng, X, y: (X, draw_classes(rng, X, bias=-7)),
    "rare categories, all one-hot": _add_rare_categories,
    "redundant columns": lambda rng, X, y: (np.hstack([X, X[:, :2] + X[:, 2:4], X**0]), y),
    "skewed weights": lambda rng, X, y: (X, y, rng.lognormal(0, 2, N) * (rng.random(N) < 0.5)),
    "four classes": lambda rng, X, y: (X, draw_classes(rng, X, 4)),
    "three classes, one rare": lambda rng, X, y: (X, draw_classes(rng, X, 3, bias=-6)),
}
ILL_CONDITIONED = {
    "separable": lambda rng, X, y: (X, draw_scores(rng, X)[:, 0] > 0),
    "heavy tails": lambda rng, X, y: (np.exp(2 * draw_scores(rng, X, 3)), y),
    "beyond float32's squares": lambda rng, X, y: (X * np.float32(1e25), y),
}


@pytest.mark.parametrize("name", [*WELL_POSED, *ILL_CONDITIONED])
def test_hard_problems_converge_by_default_in_few_passes(
    name, rng, forced_sampling, recorded_passes
):
    X = make_features(rng, N).astype(np.float32)
    X, *other_arguments = (WELL_POSED | ILL_CONDITIONED)[name](rng, X, draw_classes(rng, X))
    model = LogisticRegression().fit(X, *other_arguments)
    if name == "beyond float32's squares":  # The penalty is negligible at this scale.
        reference = fit_reference(LogisticRegression(C=np.inf), X / 1e25, *other_arguments)
        reference.coef_ /= 1e25
    else:
        reference = fit_reference(model, X, *other_arguments)
    assert compute_standardized_error(model, reference, X) < 1e-4
    assert_allclose(model.predict_proba(X), reference.predict_proba(X.astype(float)), atol=2e-4)
    assert len(recorded_passes) <= (8 if name in WELL_POSED else 20)


def test_a_plain_problem_needs_no_hessian_of_all_the_rows(rng, forced_sampling, recorded_passes):
    X = make_features(rng, N)
    LogisticRegression().fit(X, draw_classes(rng, X))
    assert len(recorded_passes) <= 5
    assert not any(request.matrix_count for requests in recorded_passes for request in requests)


@pytest.mark.parametrize(("cache", "max_reads"), [("auto", 1), (False, 8)])
@pytest.mark.parametrize("C", [1, np.inf])
def test_lazy_data_is_read_once_with_a_cache_and_few_times_without(
    cache, max_reads, C, rng, monkeypatch
):
    monkeypatch.setattr(warm_start, "_MAX_STREAMED_SAMPLE_ELEMENTS", 6000)
    X, reads = make_features(rng, 12_000), []
    y = draw_classes(rng, X)
    frame = make_dask_frame([3000] * 4, make_frame(X).assign(y=y).sort_values("y"))
    frame = frame.map_partitions(lambda partition: reads.append(1) or partition, meta=frame._meta)
    with dask.config.set({"dmlstats.cache": cache, "scheduler": "sync"}):
        model = LogisticRegression(C=C).fit(frame, "y")
    assert 4 <= len(reads) <= 4 * max_reads
    assert compute_standardized_error(model, fit_reference(model, X, y), X) < 1e-4


@settings(max_examples=10)
@given(st.lists(st.integers(0, 150), min_size=1, max_size=5))
def test_partitions_do_not_change_the_fit(boundaries):
    rng, rows = np.random.default_rng(0), np.diff([0, *sorted(boundaries), 150])
    X = make_features(rng, 150, 3)
    y = np.sort(draw_classes(rng, X, 3))
    actual = LogisticRegression().fit(make_dask_array(rows, X), make_dask_array(rows, y))
    assert_allclose(actual.coef_, LogisticRegression().fit(X, y).coef_, rtol=1e-8)


@pytest.mark.parametrize("k", [2, 3])
@pytest.mark.parametrize(
    "parameters",
    [
        {"C": 0.01, "l1_ratio": 1},
        {"C": 0.01, "l1_ratio": 0.5, "fit_intercept": False},
        {"class_weight": "balanced"},
        {"class_weight": {1: 5}, "fit_intercept": False},
    ],
    ids=str,
)
def test_penalties_and_class_weights_match_scikit_learn(parameters, k, rng, forced_sampling):
    X, weights = rng.normal(size=(1500, 6)), rng.integers(0, 3, 1500)
    y = draw_classes(rng, X[:, :3], k, bias=-1)
    model = LogisticRegression(**parameters).fit(X, y, weights)
    reference = fit_reference(model, X, y, weights)
    assert compute_standardized_error(model, reference, X) < 1e-4
    assert_array_equal(model.coef_ == 0, reference.coef_ == 0)
    assert_allclose(model.predict_log_proba(X), reference.predict_log_proba(X), atol=1e-4)


@pytest.mark.parametrize(
    ("p", "k", "l1_ratio"), [(30, 2, 0), (30, 3, 0), (1500, 2, 0), (1500, 3, 1)]
)
def test_sparse_rows_reach_the_optimum(p, k, l1_ratio, rng, forced_sampling):
    X = sparse.random_array((3000, p), density=8 / p, format="csr", rng=rng)
    y = (X @ rng.normal(size=(p, k)) + rng.gumbel(size=(3000, k))).argmax(axis=1)
    model = LogisticRegression(l1_ratio=l1_ratio).fit(X, y)
    errors = (model.predict_proba(X) - np.eye(k)[y])[:, k == 2 :]
    gradient, coef = (X.T @ errors).T, model.coef_
    gradient += np.where(coef != 0, np.sign(coef), np.clip(-gradient, -1, 1)) if l1_ratio else coef
    assert np.abs(gradient).max() < 1e-4 * np.abs(coef).max()
    assert np.abs(errors.sum(axis=0)).max() < 1e-2


@pytest.mark.parametrize("class_weight", [None, {0: 1e-4}], ids=str)
def test_many_classes_are_fitted_without_a_hessian(class_weight, rng, recorded_passes):
    X = make_features(rng, 1500, 4)
    y = draw_classes(rng, X, 20)
    model = LogisticRegression(class_weight=class_weight).fit(X, y)
    assert compute_standardized_error(model, fit_reference(model, X, y), X) < 1e-4
    assert max(request.matrix_count for requests in recorded_passes for request in requests) == 1


@pytest.mark.parametrize(
    ("C", "l1_ratio", "gap"), [(1, 0, 0), (1, 0, 1e-3), (1, 1, 1e-3), (np.inf, 0, 3e-3)]
)
def test_lbfgs_resolves_nearly_equal_columns(C, l1_ratio, gap, rng, fit_by_lbfgs):
    X = 30 * rng.normal(size=(1000, 6))
    y, model = draw_classes(rng, X), LogisticRegression(C=C, l1_ratio=l1_ratio)
    X[:, 0] = (1 if gap else 3) * X[:, 1] + gap * rng.normal(size=1000)
    assert compute_standardized_error(fit_by_lbfgs(model, X, y), model.fit(X, y), X) < 1e-4


@pytest.mark.parametrize(("k", "l1_ratio"), [(2, 0.5), (3, 1)])
def test_lbfgs_resolves_a_weak_l1_penalty(k, l1_ratio, rng, fit_by_lbfgs):
    X = rng.normal(size=(1000, 4))
    y, model = draw_classes(rng, X, k), LogisticRegression(C=1e6, l1_ratio=l1_ratio)
    X[:, 2] = (y == 1) & (np.arange(1000) < 40)
    if k == 2:
        X[:, 0] = 3 * X[:, 1]
    assert compute_standardized_error(fit_by_lbfgs(model, X, y), model.fit(X, y), X) < 1e-4
    with pytest.warns(ConvergenceWarning):
        fit_by_lbfgs(model.set_params(C=1e15), X[:, [1, 1, 3]] * [1, 3, 1], y)


@pytest.mark.parametrize("k", [2, 3])
def test_a_gpu_fit_matches_the_cpu(k, cuda, rng, forced_sampling):
    X, weights = make_features(rng, 700, 3).astype(np.float32), rng.random(700)
    data, model = (X, draw_classes(rng, X, k), weights), LogisticRegression(class_weight="balanced")
    actual, expected = clone(model).fit(*map(to_gpu, data)), model.fit(*data)
    assert compute_standardized_error(actual, expected, X) < 1e-4
    scores = compute_to_host(actual.decision_function(to_gpu(X)))
    assert_allclose(scores, expected.decision_function(X), atol=1e-4)


@pytest.mark.parametrize("k", [2, 4])
@pytest.mark.parametrize("intercept", [True, False])
def test_summary_matches_statsmodels_with_frequency_weights(k, intercept, rng, forced_sampling):
    X, weights = make_features(rng, 1000, 3), rng.integers(0, 3, 1000)
    y = draw_classes(rng, X, k)
    model = LogisticRegression(C=np.inf, fit_intercept=intercept).fit(X, y, weights)
    design = sm.add_constant(X) if intercept else X
    reference = sm.MNLogit(y.repeat(weights), design.repeat(weights, axis=0)).fit(disp=False)
    table = model.summary(alpha=0.1)
    expected = [values.T.ravel() for values in (reference.params, reference.bse, reference.pvalues)]
    assert_allclose(table[["coef", "std_err", "p_value"]].T, expected, rtol=1e-4, atol=1e-7)
    assert_allclose(table[["ci_low", "ci_high"]], reference.conf_int(0.1).reshape(-1, 2), atol=1e-5)
    assert table.index[-1] == ("x2" if k == 2 else (3, "x2"))


@pytest.mark.parametrize("k", [2, 3])
def test_dependent_columns_get_the_minimum_norm_solution_and_nan_errors(k, rng):
    X = make_features(rng, 400, 2)
    y = draw_classes(rng, X, k)
    full_rank = LogisticRegression(C=np.inf).fit(X, y)
    model = LogisticRegression(C=np.inf).fit(np.column_stack([X, 2 * X[:, 1]]), y)
    assert_allclose(model.coef_, full_rank.coef_ @ [[1, 0, 0], [0, 0.2, 0.4]], rtol=1e-6)
    errors = model.summary()["std_err"].to_numpy().reshape(k - 1, 4)
    assert_allclose(
        errors[:, :2], full_rank.summary()["std_err"].to_numpy().reshape(k - 1, 3)[:, :2]
    )
    assert np.isnan(errors[:, 2:]).all()


def test_small_cases_have_their_known_answers():
    X = np.repeat([[0, 0], [1, 0], [0, 1]], [3, 4, 2], axis=0)
    y = [0, 0, 1, 1, 1, 1, 0, 1, 0]
    model = LogisticRegression(C=np.inf).fit(make_dask_array((5, 4), X), make_dask_array((5, 4), y))
    assert_allclose([*model.coef_[0], *model.intercept_], np.log([6, 2, 0.5]))
    x, y = np.array([[0], [1], [5], [6], [10], [11]]), np.arange(6) // 2
    model = LogisticRegression().fit(make_dask_array((2, 2, 2), x), make_dask_array((2, 2, 2), y))
    assert_allclose(model.coef_[:, 0], [-0.90156337, 0, 0.90156337], atol=1e-8)
    for labels in [7, 7, 3, 3], ["yes", "yes", "no", "no"]:
        model = LogisticRegression().fit(x := [[-2], [-1], [1], [2]], labels)
        assert model.predict(x).tolist() == labels
        assert_allclose(model.coef_, [[-1.00659431]])


def test_a_worker_without_rows_changes_nothing(on_cluster):
    frame = pd.DataFrame({"x": [0] * 4 + [1] * 4, "y": [0, 0, 0, 1, 0, 1, 1, 1]})
    active_worker, empty_worker = on_cluster.scheduler_info()["workers"]
    futures = [
        on_cluster.scatter([partition], workers=[worker], hash=False)[0]
        for partition, worker in [
            (frame[:4], active_worker),
            (frame[:0], empty_worker),
            (frame[4:], active_worker),
        ]
    ]
    persisted = dask.dataframe.from_delayed(futures, frame[:0], verify_meta=False).persist()
    model = LogisticRegression(C=np.inf).fit(persisted, "y")
    assert_allclose([model.coef_[0, 0], model.intercept_[0]], np.log([9, 1 / 3]))


def test_a_class_without_weight_is_never_predicted(rng):
    X = make_features(rng, 300, 2)
    y = draw_classes(rng, X, 4)
    model = LogisticRegression(C=np.inf).fit(X, y, y != 0)
    reference = LogisticRegression(C=np.inf).fit(X[y != 0], y[y != 0])
    assert_allclose(model.predict_proba(X), np.pad(reference.predict_proba(X), [(0, 0), (1, 0)]))
    pd.testing.assert_frame_equal(model.summary(), reference.summary())


@pytest.mark.parametrize("separation", ["whole", "one category", "one of three classes", "wide"])
def test_separable_classes_are_named_in_a_warning(separation, rng):
    X = make_features(rng, 300, 3)
    y = X[:, 0] > 0 if separation == "whole" else draw_classes(rng, X)
    if separation == "one category":
        X[:, 2] = y * (np.arange(300) < 20)
    elif separation == "one of three classes":
        y[X[:, 1] > 8] = 2
    elif separation == "wide":
        X = rng.normal(size=(300, 2100))
    with pytest.warns(ConvergenceWarning, match="classes are separable"):
        model = LogisticRegression(C=np.inf).fit(X, y)
    assert np.isfinite(model.coef_).all()
    assert separation not in ("whole", "wide") or model.score(X, y) == 1


@pytest.mark.parametrize("weight", [1, 1e-8])
def test_a_category_with_one_outcome_warns_for_any_weight(weight, rng):
    X = make_features(rng, 2000, 3)
    y = draw_classes(rng, X)
    X[:, 2] = np.arange(2000) == y.argmax()
    with pytest.warns(ConvergenceWarning, match="classes are separable"):
        LogisticRegression(C=np.inf).fit(X, y, np.where(X[:, 2], weight, 1))


@pytest.mark.parametrize(("C", "l1_ratio"), [(1, 0), (1, 1), (np.inf, 0)])
def test_a_correctly_classified_outlier_changes_nothing(C, l1_ratio, rng):
    X = rng.normal(size=(2000, 3))
    y = X.sum(axis=1) + rng.logistic(size=2000) > 0
    X[0, 0], y[0] = 9_999_999_999, True
    model = LogisticRegression(C=C, l1_ratio=l1_ratio)
    assert_allclose(clone(model).fit(X, y).coef_, model.fit(X[1:], y[1:]).coef_, rtol=1e-5)


@pytest.mark.parametrize(
    ("k", "C", "container"),
    [(2, 1, np.array), (3, 0.01, sparse.csr_array), (2, np.inf, np.array), (3, np.inf, np.array)],
)
def test_a_column_difference_below_the_hessians_resolution_is_used(k, C, container, rng):
    start, seconds, tiny = rng.normal([[1.7e9], [0], [0]], [[3e7], [1], [1e-9]], (3, 2000))
    X = np.column_stack([start, start + seconds, tiny, 2 * tiny])
    # A rotation, which keeps the penalty, and in which every sum here is exact.
    rotation = np.array([[1, 1, 0, 0], [-1, 1, 0, 0], [0, 0, 1, 2]]) / np.sqrt([[2], [2], [5]])
    rotated = np.column_stack([X[:, 0] + X[:, 1], X[:, 1] - X[:, 0], 5 * tiny]) / np.sqrt([2, 2, 5])
    y = draw_classes(rng, rotated, k)
    model, expected = LogisticRegression(C=C).fit(container(X), y), LogisticRegression(C=C)
    assert_allclose(model.coef_, expected.fit(rotated, y).coef_ @ rotation, rtol=1e-4)
    assert_allclose(model.predict_proba(X), expected.predict_proba(rotated), atol=1e-5)
    if np.inf == C:
        actual, reference_errors = (
            m.summary()["std_err"].to_numpy().reshape(k - 1, -1) for m in (model, expected)
        )
        assert_allclose(actual[:, 1:3], reference_errors[:, [2, 2]] / np.sqrt(2), rtol=1e-4)
        assert_allclose(actual[:, 0], reference_errors[:, 0], rtol=1e-4)
        assert np.isnan(actual[:, 3:]).all()


def test_an_l1_penalty_warns_about_nearly_collinear_columns(rng):
    start, seconds = rng.normal(1.7e9, 3e7, 2000), rng.normal(size=2000)
    y = draw_classes(rng, seconds[:, None])
    with pytest.warns(ConvergenceWarning):
        LogisticRegression(l1_ratio=0.5).fit(np.column_stack([start, start + seconds]), y)


@pytest.mark.parametrize(("k", "l1_ratio"), [(2, 0), (2, 0.5), (2, 1), (17, 0.5)])
def test_a_separated_class_is_stationary_under_a_weak_penalty(k, l1_ratio, rng):
    X = make_features(rng, 1000, 3) * 1e3
    y = np.where(X[:, 1] > 8e3, k, draw_classes(rng, X, k))
    model = LogisticRegression(C=1e8, l1_ratio=l1_ratio).fit(X, y)
    probabilities = model.predict_proba(X)
    errors = np.where(y == k, -probabilities[:, :k].sum(axis=1), probabilities[:, k])
    coef = model.coef_[k, 1]
    # The relative error of the gradient is about twenty times that of the coefficient.
    negative_gradient = -1e8 * errors @ (X[:, 1] - 8e3)
    assert negative_gradient == pytest.approx((1 - l1_ratio) * coef + l1_ratio, rel=2e-4)


def test_a_weak_elastic_net_determines_a_full_set_of_dummies(rng):
    codes = rng.integers(0, 3, 3000)
    y = rng.random(3000) < np.array([0.1, 0.2, 0.9])[codes]
    odds = logit(np.bincount(codes, y) / np.bincount(codes))
    shift = minimize_scalar(lambda s: (0.01 * abs(odds - s) + 0.99 * (odds - s) ** 2 / 2).sum()).x
    model = LogisticRegression(C=1e8, l1_ratio=0.01).fit(np.eye(3)[codes], y)
    assert_allclose(model.coef_[0], odds - shift, atol=1e-4)


def test_a_weak_l1_penalty_determines_the_shift_common_to_all_classes(rng):
    X = make_features(rng, 500, 3)
    y = draw_classes(rng, X, 3)
    unpenalized = LogisticRegression(C=np.inf).fit(X, y).coef_
    actual = LogisticRegression(C=1e12, l1_ratio=1).fit(X, y).coef_
    assert_allclose(actual, unpenalized - np.median(unpenalized, axis=0), atol=1e-6)


def test_few_rows_for_each_coefficient_take_few_hessians(rng, forced_sampling, recorded_passes):
    X = rng.normal(size=(3000, 110)).astype(np.float32)
    y = draw_classes(rng, X)
    model = LogisticRegression().fit(X, y)
    assert compute_standardized_error(model, fit_reference(model, X, y), X) < 1e-4
    assert sum(request.matrix_count for requests in recorded_passes for request in requests) <= 2


def test_too_few_iterations_warn_and_a_tight_tolerance_is_met(rng):
    X = make_features(rng, 300, 3)
    y = draw_classes(rng, X)
    with pytest.warns(ConvergenceWarning, match="in 1 iterations. Increase max_iter"):
        LogisticRegression(max_iter=1).fit(X, y)
    model = LogisticRegression(tol=0).fit(X, y)
    gradient = (expit(model.decision_function(X)) - y) @ X + model.coef_[0]
    assert np.abs(gradient).max() < 1e-6


@pytest.mark.parametrize(
    ("parameters", "y", "weights", "message"),
    [
        ({}, [1, 1, 1], None, "only one class: 1"),
        ({}, [0, 1, 1], [0, 1, 1], "only one class: 1"),
        ({}, [0, 1, 1], [0, 0, 0], "Every weight is zero"),
        ({"class_weight": {0: 0, 1: 0}}, [0, 1, 1], None, "weight of zero"),
        ({"class_weight": {"1": 2}}, [0, 1, 1], None, "not in class_weight"),
        ({"class_weight": {1: -2}}, [0, 1, 1], None, "'class_weight' parameter"),
        ({"C": 0}, [0, 1, 1], None, "'C' parameter"),
        ({"l1_ratio": 2}, [0, 1, 1], None, "'l1_ratio' parameter"),
    ],
)
def test_bad_input_is_named(parameters, y, weights, message):
    with pytest.raises(ValueError, match=message):
        LogisticRegression(**parameters).fit([[0], [1], [2]], y, weights)


def test_a_missing_value_outside_the_sample_is_named(rng, forced_sampling):
    frame = make_frame(make_features(rng, 3000)).assign(y=np.arange(3000) % 2, w=1)
    frame.loc[1234, ["c3", "w"]] = np.nan, 0
    with pytest.raises(ValueError, match="column 'c3' has missing values"):
        LogisticRegression().fit(frame, "y", "w")


def test_a_penalized_fit_has_no_summary():
    with pytest.raises(ValueError, match=r"without a penalty \(alpha=0 or C=numpy.inf\)"):
        LogisticRegression().fit([[0], [1]], [0, 1]).summary()
