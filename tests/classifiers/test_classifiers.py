"""Naive Bayes and linear discriminants, against scikit-learn."""

import pickle

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import discriminant_analysis, naive_bayes

import dmlstats
from dmlstats import datasets
from dmlstats.discriminant_analysis import LinearDiscriminantAnalysis
from dmlstats.naive_bayes import GaussianNB, MultinomialNB
from tests.engine.test_reads import READS, counted  # noqa: F401
from tests.error_metrics import compute_relative_error
from tests.input_formats import compute_to_host, make_dask_array, make_dask_frame, make_frame

LDA = LinearDiscriminantAnalysis
REFERENCES = {
    GaussianNB: naive_bayes.GaussianNB,
    MultinomialNB: naive_bayes.MultinomialNB,
    LDA: discriminant_analysis.LinearDiscriminantAnalysis,
}
for_each_classifier = pytest.mark.parametrize("model_class", REFERENCES)
for_each_incremental_classifier = pytest.mark.parametrize(
    "model_class", [GaussianNB, MultinomialNB]
)


def make_classification(n=90, p=5, n_classes=3, seed=0):
    rng = np.random.default_rng(seed)
    y = np.arange(n) * n_classes // n  # Sorted, so that partitions see different classes.
    return rng.gamma(2, 1, (n, p)) + rng.random((n_classes, p))[y], y


def assert_same_fit(model, expected, tolerance=1e-9):
    assert_array_equal(model.classes_, expected.classes_)
    for name, value in vars(expected).items():
        if name.endswith("_") and name not in ("classes_", "scalings_", "feature_names_in_"):
            assert compute_relative_error(getattr(model, name), value) < tolerance, name


def test_classifiers_match_scikit_learn_for_every_input_format(input_format):
    X, y = make_classification()
    input_X, labels = input_format(X, y)
    for model in dmlstats.fit_together(
        [model_class() for model_class in REFERENCES], input_X, labels
    ):
        expected = REFERENCES[type(model)]().fit(X, y)
        assert_same_fit(model, expected)
    assert_array_equal(compute_to_host(model.predict(input_X)), expected.predict(X))
    assert model.score(input_X, labels) == expected.score(X, y)


@for_each_classifier
@pytest.mark.parametrize("name", ["breast_cancer", "digits"])
def test_every_method_matches_on_real_data(model_class, name):
    X, y = map(np.asarray, getattr(datasets, f"load_{name}")(return_X_y=True))
    model, expected = model_class().fit(X, y), REFERENCES[model_class]().fit(X.astype(float), y)
    assert_same_fit(model, expected)
    for method in ("predict", "predict_proba", "predict_log_proba", "predict_joint_log_proba",
                   "decision_function"):  # fmt: skip
        assert hasattr(model, method) == hasattr(expected, method)
        if hasattr(model, method):
            assert (
                compute_relative_error(getattr(model, method)(X), getattr(expected, method)(X))
                < 1e-9
            )
    if model_class is LDA:
        assert compute_relative_error(abs(model.transform(X)), abs(expected.transform(X))) < 1e-9


@pytest.mark.parametrize(
    ("model_class", "options"),
    [
        (GaussianNB, {"priors": [0.2, 0.1, 0.7], "var_smoothing": 0.1}),
        (MultinomialNB, {"alpha": [0, 1, 2, 3, 4], "fit_prior": False}),
        (MultinomialNB, {"alpha": 0.5, "class_prior": [0.2, 0.1, 0.7]}),
        (LDA, {"store_covariance": True, "n_components": 1}),
        (LDA, {"store_covariance": True, "priors": [0.2, 0.1, 0.7]}),
        (LDA, {"tol": 0.9}),
    ],
)
def test_options_match_and_weights_are_frequencies(model_class, options, rng):
    (X, y), weights = make_classification(), rng.integers(0, 4, 90)
    model = model_class(**options).fit(X, y, weights)
    expected = REFERENCES[model_class](**options).fit(X.repeat(weights, axis=0), y.repeat(weights))
    assert_same_fit(model, expected)
    assert_allclose(model.predict_proba(X), expected.predict_proba(X), rtol=1e-9)
    assert model.score(X, y, weights) == pytest.approx(expected.score(X, y, weights))


@for_each_classifier
@pytest.mark.parametrize("labels", [[7, 3], ["yes", "no"], [True, False], [2.0, -1.0]], ids=str)
def test_predictions_are_lazy_and_keep_the_label_type_and_index(model_class, labels):
    y = pd.Series(np.repeat(labels, 2), [30, 10, 40, 20], name="y")
    table = make_frame(np.array([[9, 1], [8, 3], [1, 7], [0, 9.0]]), y.index).assign(y=y)
    lazy = make_dask_frame((2, 0, 2), table)
    model = model_class().fit(lazy, "y")
    assert model.predict(lazy).dtype == y.dtype
    pd.testing.assert_series_equal(model.predict(lazy).compute(), y)
    assert list(model.predict_proba(lazy).columns) == list(map(str, sorted(labels)))
    assert model.score(lazy, "y") == 1


@for_each_incremental_classifier
@given(sizes=st.lists(st.integers(1, 30), min_size=3, max_size=6))
def test_partial_fits_add_up_to_one_fit(model_class, sizes):
    (X, y), model = make_classification(sum(sizes) + 3), model_class()
    for rows in np.split(np.arange(len(y)), np.cumsum(sizes)):
        model = pickle.loads(pickle.dumps(model.partial_fit(X[rows], y[rows], classes=[2, 0, 1])))
    assert_same_fit(model, REFERENCES[model_class]().fit(X, y))


@for_each_incremental_classifier
def test_new_classes_are_added_unless_the_classes_were_declared(model_class):
    X, y = make_classification()
    model = (
        model_class()
        .partial_fit(X[30:], y[30:])
        .partial_fit(make_dask_array((9, 21), X[:30]), y[:30])
    )
    assert_same_fit(model, REFERENCES[model_class]().fit(X, y))
    before = pickle.dumps(model := model_class().partial_fit(X[:30], y[:30], classes=[0, 1]))
    assert_array_equal(model.predict_proba(X[:1]), [[1, 0]])
    with pytest.raises(ValueError, match=r"labels \[2\] in y do not exist"):
        model.partial_fit(X, y)
    with pytest.raises(ValueError, match="not the same as the classes so far"):
        model.partial_fit(X, y, classes=[0, 1, 2])
    with pytest.raises(ValueError, match="expecting 5 features"):
        model.partial_fit(X[:30, :2], y[:30])
    assert pickle.dumps(model) == before


@pytest.mark.parametrize("model_class", [GaussianNB, LDA])
def test_float32_with_a_large_mean_is_accurate_in_one_pass(model_class, recorded_passes):
    X, y = make_classification(200_000, 8)
    X = (X + 1e6).astype(np.float32)
    unshifted = X.astype(float) - 1e6
    actual = model_class().fit(X, y).predict_proba(X)
    assert (actual.dtype, len(recorded_passes)) == (np.float32, 1)
    assert (
        compute_relative_error(
            actual, REFERENCES[model_class]().fit(unshifted, y).predict_proba(unshifted)
        )
        < 1e-6
    )


@pytest.mark.parametrize(("class_distance", "noise"), [(1e4, 1), (1e9, 1), (0, 1e-3), (0, 0)])
def test_lda_takes_a_second_pass_if_the_scatter_difference_cancels(
    class_distance, noise, recorded_passes
):
    X, y = make_classification(600, n_classes=2)
    X[:, 0] = X[:, 1] + noise * X[:, 0]
    X[:, 2] += class_distance * y
    model = LDA(store_covariance=True).fit(X, y)
    assert len(recorded_passes) == 2
    unshifted = X - class_distance * np.outer(y, np.arange(5) == 2)
    expected = REFERENCES[LDA](store_covariance=True).fit(unshifted, y)
    assert compute_relative_error(model.covariance_, expected.covariance_) < 1e-13
    if not class_distance:
        assert compute_relative_error(model.coef_, expected.coef_) < 1e-9


def test_a_zero_count_gives_a_zero_probability_and_no_nan():
    model = MultinomialNB(alpha=0).fit([[2, 0], [1, 1]], ["a", "b"])
    assert_allclose(model.predict_proba([[0, 1], [1, 0]]), [[0, 1], [2 / 3, 1 / 3]])


def test_scores_of_many_classes_are_correct_across_chunks():
    X, y = make_classification(3000, 2, n_classes=600)
    assert_array_equal(
        GaussianNB().fit(X, y).predict(X), naive_bayes.GaussianNB().fit(X, y).predict(X)
    )


@for_each_classifier
def test_a_fit_and_a_score_read_once_and_predictions_not_at_all(model_class, counted):  # noqa: F811
    X, y = abs(counted[0]), counted[1] > 0
    model = model_class().fit(X, y)
    model.predict(X), model.predict_proba(X), model.score(X, y)
    assert sorted(READS) == sorted(2 * list(range(20)))


@for_each_classifier
@pytest.mark.parametrize(
    ("y", "message"),
    [
        (np.arange(20_002) / 7, "y is continuous"),
        (np.ones(20_002), "only one class: 1.0"),
        (np.arange(20_002) // 2, "over 10,000 classes"),
        (np.append(np.arange(20_001) % 2, np.nan), "y has missing values"),
        (np.array(["a", 1] * 10_001, object), "of one kind"),
        (np.ones((20_002, 2)), "y should be a 1d array"),
    ],
)
def test_a_bad_target_is_named_and_changes_nothing(model_class, y, message):
    before = pickle.dumps(model := model_class().fit(*make_classification()))
    with pytest.raises(ValueError, match=message):
        model.fit(make_dask_array((10_000, 10_002), make_classification(20_002, 2)[0]), y)
    assert pickle.dumps(model) == before


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (MultinomialNB(), "Negative values .* column 'c1' has -2"),
        (MultinomialNB(alpha=-1), "'alpha' parameter"),
        (MultinomialNB(alpha=[1, 2, 3]), "'alpha' parameter"),
        (GaussianNB(priors=[0.5, 0.6]), "sum is 1"),
        (GaussianNB(priors=[1]), "1 priors and 2 classes"),
        (GaussianNB(var_smoothing=0), "Column 0 has no variance in class 0"),
        (LDA(n_components=2), "n_components cannot be larger"),
        (LDA(priors=[-1, 2]), "'priors' parameter"),
    ],
)
def test_bad_parameters_and_counts_are_named(model, message):
    X = make_frame(np.array([[1, 5], [1, -2], [3, 0], [4, 4]]))
    with pytest.raises(ValueError, match=message):
        model.fit(X, [0, 0, 1, 1]).predict(X)


@pytest.mark.parametrize("priors", [None, [0.2, 0.5, 0.3]])
@pytest.mark.parametrize(("shrinkage", "p"), [(0.0, 5), (0.3, 5), (1, 5), (0.3, 120)])
def test_shrinkage_matches_scikit_learn(shrinkage, p, priors):
    X, y = make_classification(p=p)
    if shrinkage:
        X[:, 0] = 7
    options = {"shrinkage": shrinkage, "priors": priors}
    expected = REFERENCES[LDA](solver="lsqr", **options).fit(X, y)
    model = LDA(store_covariance=True, **options).fit(make_dask_array((40, 0, 50), X), y)
    assert_allclose(model.predict_proba(X), expected.predict_proba(X), atol=1e-9)
    assert_allclose(model.covariance_, expected.covariance_, atol=1e-9)
    assert not hasattr(LDA(**options).fit(X, y), "covariance_")


@pytest.mark.parametrize("shrinkage", ["best", -0.1, 1.5, np.nan])
def test_shrinkage_must_be_between_0_and_1(shrinkage):
    with pytest.raises(ValueError, match=r"shrinkage.*in \[0, 1\]"):
        LDA(shrinkage=shrinkage).fit(*make_classification())
