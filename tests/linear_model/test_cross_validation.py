import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from sklearn import linear_model as reference
from sklearn.model_selection import KFold, RepeatedKFold, ShuffleSplit, TimeSeriesSplit

from dmlstats.linear_model import ElasticNetCV, LassoCV, RidgeCV
from tests.error_metrics import compute_relative_error, fit_reference_least_squares
from tests.input_formats import make_dask_array
from tests.linear_model.problems import make_counting_input, make_regression

EXACT = {"tol": 1e-13, "max_iter": 10**6}
ALPHAS = np.geomspace(1e-2, 1e3, 6)
ROWS = np.arange(103)
FOLDS = {
    "number": 4,
    "two": 2,
    "shuffled": KFold(3, shuffle=True, random_state=0),
    "repeated": RepeatedKFold(n_splits=2, n_repeats=2, random_state=0),
    "overlapping": ShuffleSplit(3, test_size=0.4, train_size=0.5, random_state=0),
    "growing": TimeSeriesSplit(3),
    "one pair": [(ROWS[:60], ROWS[60:])],
    "with repeats": [(ROWS // 2, ROWS[40:]), (ROWS[::-2], [0, 0, 5, -1])],
    "masks": [(ROWS < 50, ROWS >= 50), (ROWS >= 50, ROWS < 50)],
}


def assert_same_search(model, expected, names=("alphas_", "mse_path_", "alpha_")):
    for name in (*names, "coef_", "intercept_"):
        assert np.shape(getattr(model, name)) == np.shape(getattr(expected, name)), name
        assert_allclose(getattr(model, name), getattr(expected, name), 1e-7, 1e-10, err_msg=name)


def assert_same_ridge(model, expected):
    assert_same_search(model, expected, ("alpha_", "best_score_"))


@pytest.mark.parametrize(
    ("noise", "alphas", "pass_count"),
    [(3, [1, 0.1, 0.01], 1), (0.01, [1, 0.1, 1e-4], 2)],
    ids=["noisy", "nearly exact"],
)
def test_float32_products_are_used_only_where_they_suffice(
    rng, recorded_passes, noise, alphas, pass_count
):
    X = rng.normal(size=(60_000, 20)).astype(np.float32)
    y = (X @ rng.normal(size=20) + rng.normal(0, noise, len(X))).astype(np.float32)
    model = LassoCV(alphas=alphas, cv=2, tol=1e-9).fit(X, y)
    assert len(recorded_passes) == pass_count
    expected = reference.LassoCV(alphas=alphas, cv=2, **EXACT).fit(X.astype(float), y.astype(float))
    assert model.alpha_ == expected.alpha_
    assert_allclose(model.mse_path_, expected.mse_path_, 1e-5)
    assert compute_relative_error(model.coef_, expected.coef_) < 1e-5


def test_searches_match_scikit_learn_however_data_is_passed(input_format, rng):
    X, y = make_regression(rng, 103)
    arguments = input_format(X, y)
    assert_same_search(
        LassoCV(alphas=9).fit(*arguments), reference.LassoCV(alphas=9, **EXACT).fit(X, y)
    )
    assert_same_ridge(RidgeCV(ALPHAS).fit(*arguments), reference.RidgeCV(ALPHAS).fit(X, y))


def test_defaults_choose_scikit_learns_alpha_on_real_data(dataset):
    assert_same_search(LassoCV().fit(*dataset), reference.LassoCV(**EXACT).fit(*dataset))
    assert_same_ridge(RidgeCV().fit(*dataset), reference.RidgeCV(gcv_mode="svd").fit(*dataset))


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("cv", FOLDS.values(), ids=FOLDS)
def test_any_folds_match_scikit_learn_in_one_pass(cv, weighted, rng, recorded_passes):
    data = *make_regression(rng, 103), rng.random(103) if weighted else None
    expected = reference.LassoCV(alphas=9, cv=cv, **EXACT).fit(*data)
    assert_same_search(LassoCV(alphas=9, cv=cv).fit(*data), expected)
    expected = reference.RidgeCV(ALPHAS[::2], cv=cv).fit(*data)
    assert_same_ridge(RidgeCV(ALPHAS[::2], cv=cv).fit(*data), expected)
    assert len(recorded_passes) == 2


def test_listed_folds_span_many_blocks(rng):
    X, y = make_regression(rng, 300_000)
    options = {"alphas": 3, "cv": FOLDS["overlapping"]}
    assert_same_search(
        LassoCV(**options).fit(X, y), reference.LassoCV(**options, **EXACT).fit(X, y)
    )


@pytest.mark.parametrize("shape", [(103, 6), (20, 30)])
@pytest.mark.parametrize(
    "options",
    [
        {"l1_ratio": [0.2, 0.9, 1], "alphas": 7},
        {"l1_ratio": [0.2, 0.9], "alphas": [0.1, 3, 1]},
        {"fit_intercept": False, "alphas": 7, "eps": 0.01},
        {"positive": True, "alphas": 7},
    ],
    ids=str,
)
def test_elastic_net_options_match_scikit_learn(options, shape, rng):
    X, y = make_regression(rng, *shape)
    model, expected = ElasticNetCV(**options), reference.ElasticNetCV(**options, **EXACT)
    assert_same_search(model.fit(X, y), expected.fit(X, y))
    assert model.l1_ratio_ == expected.l1_ratio_


@pytest.mark.parametrize("shape", [(103, 6, None), (103, 6, 3), (20, 30, 2)])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"fit_intercept": False},
        {"alpha_per_target": True},
        {"scoring": "r2"},
        {"scoring": "neg_root_mean_squared_error"},
        {"scoring": "neg_mean_squared_error", "cv": 3, "fit_intercept": False},
    ],
    ids=str,
)
def test_ridge_options_match_scikit_learn(options, shape, rng):
    data = *make_regression(rng, *shape), rng.random(shape[0]) + 0.1
    expected = reference.RidgeCV(ALPHAS, **options).fit(*data)
    assert_same_ridge(RidgeCV(ALPHAS, **options).fit(*data), expected)


@pytest.mark.parametrize("cv", [None, 3])
def test_ridge_stays_accurate_on_nearly_dependent_columns(cv, rng):
    X, y = make_regression(rng)
    X[:, 1] = X[:, 2] + 1e-5 * X[:, 1]
    expected = fit_reference_least_squares(X, y, alpha=1e-12)[0]
    assert compute_relative_error(RidgeCV([1e-12], cv=cv).fit(X, y).coef_, expected) < 1e-8


@pytest.mark.parametrize(
    ("model", "collection_type", "n_reads"),
    [
        (LassoCV(), "array", 1),
        (ElasticNetCV(l1_ratio=[0.5, 1], cv=KFold(3)), "array", 1),
        (RidgeCV(cv=5), "array", 1),
        (RidgeCV(), "frame", 2),
        (LassoCV(), "frame", 2),  # The rows are counted first.
    ],
    ids=str,
)
def test_read_counts(model, collection_type, n_reads):
    X, y, reads = make_counting_input(collection_type)
    model.fit(X, y)
    assert reads() == n_reads


@given(st.lists(st.integers(0, 30), min_size=1, max_size=5), st.integers(2, 6), st.integers(0, 99))
def test_any_partitioning_gives_the_same_folds(rows, cv, seed):
    rows = [*rows, 12]
    X, y = make_regression(np.random.default_rng(seed), sum(rows), 3)
    partitioned = make_dask_array(rows, X), make_dask_array(rows[::-1], y)
    assert_same_search(
        LassoCV(alphas=4, cv=cv).fit(*partitioned), LassoCV(alphas=4, cv=cv).fit(X, y)
    )


@pytest.mark.parametrize("estimator_class", [LassoCV, RidgeCV])
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cv": 104}, "n_splits=104 greater than the number of samples: n_samples=103"),
        ({"cv": [(ROWS, [])]}, "test set of fold 0 is empty"),
        ({"cv": [(ROWS, ROWS), ([], ROWS)]}, "training set of fold 1 is empty"),
        ({"cv": 11}, "test set of fold 0 is empty or has sum\\(sample_weight\\)=0"),
        ({"cv": [(ROWS, [103])]}, "row indices of X"),
        ({"cv": []}, "no folds"),
        ({"cv": 1}, "'cv' parameter"),
        ({"cv": "5"}, "'cv' parameter"),
        ({"alphas": [-1.0]}, "'alphas' parameter"),
        ({"alphas": []}, "'alphas' parameter"),
    ],
)
def test_bad_folds_and_penalties_are_explained_and_change_nothing(
    estimator_class, options, message, rng
):
    X, y = make_regression(rng, 103)
    model = estimator_class().fit(X, y).set_params(**options)
    before = pickle.dumps(model)
    with pytest.raises(ValueError, match=message):
        model.fit(X, y, ROWS >= 10)
    assert pickle.dumps(model) == before


def test_what_a_search_cannot_do_is_rejected_before_any_read():
    X, y, reads = make_counting_input()
    for model, target, message in [
        (LassoCV(cv=[([0], [1])]), y, "cv must be a number of folds"),
        (LassoCV(), X[:, :2], "takes one target"),
        (ElasticNetCV(l1_ratio=0), y, "a list where l1_ratio is 0"),
        (RidgeCV([0, 1]), y, "must be > 0"),
        (RidgeCV(scoring="max_error"), y, "'scoring' parameter"),
    ]:
        with pytest.raises(ValueError, match=message):
            model.fit(X, target)
    assert reads() == 0


def test_folds_that_are_not_pairs_are_rejected():
    with pytest.raises(ValueError, match=r"\(train, test\) pairs"):
        LassoCV(cv=[0, 0, 1, 1]).fit([[0], [1], [2], [3]], [1, 2, 5, 6])
