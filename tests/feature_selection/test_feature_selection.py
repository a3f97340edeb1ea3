from functools import partial

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn import feature_selection as reference
from sklearn import model_selection as reference_selection
from sklearn import naive_bayes as reference_models
from sklearn import pipeline as reference_pipeline

from dmlstats import feature_selection, fit_together
from dmlstats.feature_selection import SelectKBest, SelectPercentile, VarianceThreshold
from dmlstats.model_selection import GridSearchCV
from dmlstats.naive_bayes import GaussianNB
from dmlstats.pipeline import make_pipeline
from tests.estimator.estimator_registry import to_dense_array
from tests.input_formats import make_dask_array, make_dask_frame, make_frame, make_ragged_lengths

SCORE_NAMES = ["f_classif", "chi2", "f_regression", "r_regression"]
LENGTHS = make_ragged_lengths(60)
Y = np.arange(60) // 20  # Sorted, so that a partition lacks some classes.


@pytest.fixture
def X(rng):
    return rng.poisson(0.6 + np.outer(Y, [0, 1, 0.1, 0.4, 0])).astype(float)


@pytest.mark.parametrize("name", SCORE_NAMES)
def test_scores_agree_with_scikit_learn_on_repeated_rows(name, X, rng):
    function, expected = getattr(feature_selection, name), getattr(reference, name)
    weights = rng.integers(0, 3, len(X))
    repeated = expected(X.repeat(weights, axis=0), Y.repeat(weights))
    for table in X, sparse.csr_array(X), make_dask_array(LENGTHS, X):
        assert_allclose(function(table, Y), expected(X, Y), atol=1e-15)
        assert_allclose(function(table, Y, sample_weight=weights), repeated)
    assert_allclose(function(make_frame(X).assign(y=Y), "y"), expected(X, Y), atol=1e-15)


def test_chi2_takes_a_multilabel_target(X, rng):
    y = rng.integers(0, 2, (len(X), 3))
    assert_allclose(feature_selection.chi2(X, y), reference.chi2(X, y))
    with pytest.raises(ValueError, match="only 0 and 1"):
        feature_selection.chi2(X, 2 * y)


def test_every_input_format_gives_the_same_selection(input_format, X):
    functions = [getattr(reference, name) for name in SCORE_NAMES[:3]]
    models = [VarianceThreshold(0.9), *(SelectKBest(function, k=2) for function in functions)]
    table, y = input_format(X, Y)
    fit_together(models, table, y)
    assert_allclose(models[0].variances_, X.var(axis=0))
    for model, function in zip(models[1:], functions, strict=True):
        assert_allclose([model.scores_, model.pvalues_], function(X, Y), atol=1e-15)
    expected = reference.SelectKBest(functions[-1], k=2).fit_transform(X, Y)
    assert_array_equal(to_dense_array(models[-1].transform(table)).astype(float), expected)


def test_scikit_learns_functions_take_one_shared_pass(X, recorded_passes):
    functions = [getattr(reference, name) for name in SCORE_NAMES]
    uncentered = partial(reference.f_regression, center=False)
    models = fit_together([SelectKBest(item, k=1) for item in [*functions, uncentered]], X, Y, 1.0)
    assert len(recorded_passes) == 1
    assert_allclose(models[-1].scores_, uncentered(X, Y)[0])


@pytest.mark.parametrize("name", ["f_classif", "f_regression"])
def test_scores_keep_their_digits_far_from_zero(name, X):
    actual = getattr(feature_selection, name)((X + 2**23).astype(np.float32), Y + 10**9)
    assert_allclose(actual, getattr(reference, name)(X, Y), rtol=1e-7)


def test_constant_and_perfect_features_get_the_extreme_scores():
    X, y = np.column_stack([np.full(6, 0.1), [0, 0, 0, 2, 2, 2]]), np.repeat([0, 1], 3)
    with pytest.warns(UserWarning, match=r"Features \[0\] are constant"):
        assert_array_equal(feature_selection.f_classif(X, y), [[np.nan, np.inf], [np.nan, 0]])
    scores, p_values = feature_selection.f_regression(X, y)
    assert (scores[0], p_values[0]) == (0, 1)
    assert 1e15 < scores[1] < np.inf
    assert np.isnan(feature_selection.f_regression(X, y, force_finite=False)[0][0])


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *(("SelectKBest", {"k": k}) for k in (0, 2, "all")),
        *(("SelectPercentile", {"percentile": value}) for value in (0, 45, 70, 100)),
    ],
)
def test_ties_and_nan_are_resolved_as_in_scikit_learn(name, options, X):
    def score_features(X, y):
        return np.array([1, np.nan, 1, 3, 1])

    actual, expected = (
        getattr(library, name)(score_features, **options).fit(X).get_support()
        for library in (feature_selection, reference)
    )
    assert_array_equal(actual, expected)


@pytest.mark.parametrize("y", [Y + 0.5, np.array(list("abc"))[Y]], ids=["numbers", "text"])
def test_any_other_score_function_gets_all_rows_in_order(X, y):
    def score_features(features, target):
        assert_array_equal(features, X)
        assert_array_equal(target, y, strict=True)
        return features.sum(axis=0)

    model = SelectKBest(score_features, k=1)
    model.fit(make_dask_frame(LENGTHS, make_frame(X).assign(y=y)), "y")
    assert_array_equal(model.scores_, X.sum(axis=0))
    assert model.pvalues_ is None
    with pytest.raises(ValueError, match="takes no sample_weight"):
        model.fit(X, y, 2.0)


def test_variances_skip_nan_and_are_zero_for_constants(X):
    X[::3, 0], X[:, 1], X[:, 2] = np.nan, 0.1, np.nan
    for table in X, sparse.csr_array(X), make_dask_array(LENGTHS, X):
        model = VarianceThreshold().fit(table)
        expected = [np.nanvar(X[:, 0]), 0, np.nan, *X[:, 3:].var(axis=0)]
        assert_allclose(model.variances_, expected)
        assert_array_equal(to_dense_array(model.transform(table)), X[:, [0, 3, 4]])


@pytest.mark.parametrize("convert", [np.asarray, sparse.csr_matrix])
def test_transform_and_its_inverse_keep_the_dtype(convert, X):
    table = convert(X.astype(np.int32))
    model, expected = SelectKBest(k=2).fit(table, Y), reference.SelectKBest(k=2).fit(table, Y)
    for method in "transform", "inverse_transform":
        actual, table = getattr(model, method)(table), getattr(expected, method)(table)
        assert sparse.issparse(actual) == sparse.issparse(table)
        assert_array_equal(to_dense_array(actual), to_dense_array(table), strict=True)


def test_frames_keep_their_names_and_dtypes(X):
    frame = make_frame(X).astype({"c1": np.int16, "c3": "Float32"}).set_index(np.arange(60)[::-1])
    model = SelectKBest(k=2).set_output(transform="pandas").fit(frame, Y)
    for result in (
        model.transform(frame),
        model.transform(make_dask_frame(LENGTHS, frame)).compute(),
    ):
        pd.testing.assert_frame_equal(result, frame[["c1", "c3"]])


def test_an_empty_selection_warns(X):
    with pytest.warns(UserWarning, match="No features were selected"):
        assert SelectKBest(k=0).fit_transform(X, Y).shape == (60, 0)


def test_a_search_selects_within_each_training_set(X, on_cluster):
    grid = {"selectkbest__k": [1, 3]}
    steps = reference.SelectKBest(), reference_models.GaussianNB()
    expected = reference_selection.GridSearchCV(
        reference_pipeline.make_pipeline(*steps), grid, cv=2
    )
    search = GridSearchCV(make_pipeline(SelectKBest(), GaussianNB()), grid, cv=2)
    search.fit(make_dask_frame(LENGTHS, make_frame(X).assign(y=Y)).persist(), "y")
    scores = expected.fit(X, Y).cv_results_["mean_test_score"]
    assert_allclose(search.cv_results_["mean_test_score"], scores)


@pytest.mark.parametrize(
    ("model", "value", "message"),
    [
        (SelectKBest(), np.nan, "column 'c1' has missing values"),
        (SelectKBest(feature_selection.f_regression), np.inf, "column 'c1' contains infinity"),
        (SelectKBest(feature_selection.chi2), -1, "chi2: column 'c1' has -1"),
        (SelectKBest(k=-1), 0, "'k' parameter"),
        (SelectPercentile(percentile=101), 0, "'percentile' parameter"),
        (VarianceThreshold(99), 0, "No feature in X meets the variance threshold 99"),
    ],
)
def test_bad_input_is_named(model, value, message, X):
    X[5, 1] = value
    with pytest.raises(ValueError, match=message):
        model.fit(make_frame(X), Y)
