"""Estimators on sparse input, against scikit-learn on its dense equivalent."""

import dask.array as da
import numpy as np
import pytest
import scipy.sparse as sp
import statsmodels.api as sm
from numpy.testing import assert_allclose, assert_array_equal
from scipy.linalg import svdvals
from sklearn import decomposition, linear_model, naive_bayes, preprocessing

import dmlstats.linear_model
from dmlstats._summaries.core.block import Block
from dmlstats._summaries.moments import qr_factor
from dmlstats.decomposition import PCA, TruncatedSVD
from dmlstats.devices import cpu_device
from dmlstats.discriminant_analysis import LinearDiscriminantAnalysis
from dmlstats.linear_model import LinearRegression
from dmlstats.naive_bayes import GaussianNB, MultinomialNB
from dmlstats.preprocessing import MaxAbsScaler, MinMaxScaler, RobustScaler, StandardScaler
from tests.error_metrics import compute_relative_error, fit_reference_least_squares
from tests.input_formats import compute_to_host
from tests.sparse.tables import (
    make_edge_case_columns,
    make_lazy_csr,
    make_mostly_zeros,
    split_into_panels,
)

SPARSE_SCALERS = [
    (StandardScaler, {"with_mean": False}),
    (MaxAbsScaler, {}),
    (RobustScaler, {"with_centering": False, "quantile_range": (5, 95)}),
]


@pytest.fixture
def problem(rng):
    X = make_mostly_zeros(400, 7)
    return X, X @ rng.normal(size=7) + 3 + rng.normal(size=400)


def csr_to_dense(result):
    result = result.compute() if hasattr(result, "compute") else result
    assert result.format == "csr"
    return result.toarray()


def test_scalers_preserve_sparsity(sparse_input_format):
    X = make_mostly_zeros(300, 5)
    X[4, 2] = np.nan
    sparse = sparse_input_format(X)
    for scaler, options in SPARSE_SCALERS:
        model = scaler(**options)
        scaled = model.fit_transform(sparse)
        expected = getattr(preprocessing, scaler.__name__)(**options).fit_transform(X)
        assert_allclose(csr_to_dense(scaled), expected, 1e-12)
        assert_allclose(csr_to_dense(model.inverse_transform(scaled)), X, 1e-12)


@pytest.mark.parametrize("container", [sp.csr_array, sp.csr_matrix])
def test_a_scaled_matrix_is_a_new_one_of_the_same_kind(container):
    X = container(np.array([[0, 8], [-1, 0], [4, 1]], np.float32))
    scaled = MaxAbsScaler(clip=True).fit([[2, 4]]).transform(X)
    assert (type(scaled), scaled.dtype) == (container, np.float32)
    assert scaled.toarray().tolist() == [[0, 1], [-0.5, 0], [1, 0.25]]
    assert not np.shares_memory(scaled.indices, X.indices)
    assert X.data.tolist() == [8, -1, 4, 1]


def test_sparse_blocks_that_are_declared_dense_are_not_densified(problem):
    X = da.from_array(problem[0], (150, -1)).map_blocks(sp.csr_array, meta=np.empty((0, 0)))
    model = MaxAbsScaler().fit(X)
    with pytest.raises(TypeError, match="declares dense blocks but holds sparse ones"):
        model.transform(X).compute()
    declared = X.map_blocks(sp.csr_array, meta=sp.csr_array((0, 0), dtype=X.dtype))
    assert_allclose(csr_to_dense(model.transform(declared)), model.transform(problem[0]))


@pytest.mark.parametrize(
    ("model", "error", "message"),
    [
        (StandardScaler(), ValueError, "Cannot center sparse.*with_mean=False"),
        (RobustScaler(), ValueError, "Cannot center sparse.*with_centering=False"),
        (MinMaxScaler(), TypeError, "MinMaxScaler does not take sparse data"),
        (GaussianNB(), TypeError, "GaussianNB does not take sparse data"),
        (LinearDiscriminantAnalysis(), TypeError, "does not take sparse data"),
    ],
)
def test_models_that_would_densify_reject_sparse_input(model, error, message, problem):
    X, y = problem[0], np.arange(400) % 2
    with pytest.raises(error, match=message):
        model.fit(sp.csr_array(X), y)
    model.fit(X, y)
    for method in {"transform", "inverse_transform", "predict"} & set(dir(model)):
        with pytest.raises(error, match=message):
            getattr(model, method)(make_lazy_csr(X))


def test_least_squares_is_exact_with_a_timestamp_and_a_constant(sparse_input_format, rng):
    X = make_edge_case_columns(500)
    y = (X - X[0]) @ rng.normal(size=9) + rng.normal(size=500)
    sparse, (coef, intercept) = sparse_input_format(X), fit_reference_least_squares(X - X[0], y)
    model, expected = LinearRegression().fit(sparse, y), (X - X[0]) @ coef + intercept
    assert compute_relative_error(model.coef_, coef) < 1e-9
    assert compute_relative_error(compute_to_host(model.predict(sparse)), model.predict(X)) < 1e-12
    assert model.score(sparse, y) == pytest.approx(1 - np.var(y - expected) / np.var(y))


def test_nearly_collinear_columns_take_the_qr(problem, rng, recorded_passes):
    X, y = problem
    X[:, 1] = X[:, 0] * (1 + 1e-6 * rng.normal(size=400))
    coef = LinearRegression().fit(sp.csr_array(X), y).coef_
    assert compute_relative_error(coef, fit_reference_least_squares(X, y)[0]) < 1e-7
    assert len(recorded_passes) == 2


@pytest.fixture
def indicators(rng, monkeypatch):
    """Return three full sets of one-hot columns, one with an unused level, and a timestamp."""
    one_hot_groups = [
        np.eye(level_count)[rng.integers(0, level_count, 3000)] for level_count in (3, 11, 20)
    ]
    monkeypatch.setattr(qr_factor, "_PROJECTION_CHUNK_ELEMENTS", 4000)
    return np.c_[*one_hot_groups, np.zeros(3000), 1.7e9 + 1e6 * rng.random(3000)]


@pytest.mark.parametrize("gap", [0, 1e-3, 1e-6, 1e-10])
def test_a_sparse_factor_is_as_accurate_as_a_qr_without_densifying(
    indicators, gap, rng, monkeypatch
):
    X = np.c_[indicators, indicators[:, 4] * (1 + gap * rng.normal(size=3000))]
    weights = rng.random(3000) * (np.arange(3000) % 7 > 0)
    centered = X - X[1] - np.average(X - X[1], 0, weights)
    design = np.sqrt(weights)[:, None] * centered
    norms = np.linalg.norm(design, axis=0) + (np.ptp(X, axis=0) == 0)
    monkeypatch.delattr(type(cpu_device()), "compute_shifted_qr")
    r_factor = qr_factor.QRFactor.from_block(
        Block(split_into_panels(X, "ssd"), weights=weights)
    ).r_factor
    assert_allclose(svdvals(r_factor / norms), svdvals(design / norms), 1e-9, 1e-14)
    assert_allclose(
        r_factor.T @ r_factor / norms / norms[:, None],
        design.T @ design / norms / norms[:, None],
        atol=1e-13,
    )


@pytest.mark.parametrize("noise", [0, 1])
def test_full_sets_of_one_hot_columns_get_the_minimum_norm_solution(indicators, noise, rng):
    X = indicators - np.append(np.zeros(35), 1.7e9)
    X[:, -1] /= 1e6
    y = X @ rng.normal(size=36) + noise * rng.normal(size=3000)
    expected, _, rank, _ = np.linalg.lstsq(X - X.mean(axis=0), y - y.mean(), 1e-10)
    for convert in sp.csr_array, make_lazy_csr:
        model = LinearRegression().fit(convert(X), y)
        assert model.rank_ == rank == 32
        assert compute_relative_error(model.coef_, expected) < 1e-9


def test_standard_errors_match_statsmodels(problem):
    (X, y), groups = problem, np.arange(400) % 20
    sparse, reference = sp.csr_array(X), sm.OLS(y, sm.add_constant(X))
    model = LinearRegression().fit(sparse, y)
    for table, expected in [
        (model.summary(), reference.fit()),
        (model.summary(sparse, y, cov_type="HC1"), reference.fit(cov_type="HC1")),
        (
            model.summary(sparse, y, cov_type="cluster", groups=groups),
            reference.fit(cov_type="cluster", cov_kwds={"groups": groups}),
        ),
    ]:
        assert_allclose(table["std_err"], expected.bse, 1e-9)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("Ridge", {"alpha": 30}),
        ("RidgeCV", {"alphas": (0.1, 10, 1000)}),
        ("Lasso", {"alpha": 0.1, "tol": 1e-12}),
        ("ElasticNet", {"alpha": 0.1, "tol": 1e-12}),
        ("LassoCV", {"alphas": 10, "tol": 1e-12}),
        ("ElasticNetCV", {"alphas": 10, "cv": 3, "tol": 1e-12}),
    ],
)
@pytest.mark.parametrize("convert", [sp.csr_array, make_lazy_csr])
def test_penalized_models_match(name, options, convert, problem, rng):
    (X, y), weights = problem, rng.integers(1, 4, 400)
    actual = getattr(dmlstats.linear_model, name)(**options).fit(convert(X), y, weights)
    expected = getattr(linear_model, name)(**options).fit(X, y, weights)
    assert_allclose(actual.coef_, expected.coef_, atol=1e-8)
    assert_allclose(compute_to_host(actual.predict(convert(X))), expected.predict(X), atol=1e-7)


def test_projections_match(sparse_input_format, problem):
    X = problem[0]
    for actual, expected in [
        (PCA(3, whiten=True), decomposition.PCA(3, whiten=True, svd_solver="full")),
        (TruncatedSVD(3), decomposition.TruncatedSVD(3, algorithm="arpack")),
    ]:
        scores = compute_to_host(actual.fit_transform(sparse_input_format(X)))
        assert_allclose(scores, expected.fit_transform(X), atol=1e-9)
        assert_allclose(actual.explained_variance_ratio_, expected.explained_variance_ratio_, 1e-9)


def test_pca_scores_sparse_rows(problem):
    X = problem[0]
    expected = decomposition.PCA(3, svd_solver="full").fit(X).score(X)
    assert PCA(3).fit(sp.csr_array(X)).score(sp.csr_array(X)) == pytest.approx(expected, 1e-9)


def test_multinomial_naive_bayes_matches(sparse_input_format, rng):
    X, y = np.abs(make_mostly_zeros(300, 40)).round(), rng.choice(["a", "b", "c"], 300)
    sparse, weights = sparse_input_format(X), rng.integers(0, 3, 300)
    actual = MultinomialNB().fit(sparse, y, weights)
    expected = naive_bayes.MultinomialNB().fit(X, y, weights)
    assert_array_equal(actual.feature_count_, expected.feature_count_)
    assert_allclose(compute_to_host(actual.predict_proba(sparse)), expected.predict_proba(X), 1e-10)
    assert actual.score(sparse, y) == expected.score(X, y)


def test_a_negative_count_is_named():
    with pytest.raises(ValueError, match="column 1 of X has -2"):
        MultinomialNB().fit(sp.csr_array([[1, 0], [0, -2]]), [0, 1])


@pytest.mark.parametrize(
    ("model", "method", "value"),
    [
        *((LinearRegression(), "predict", value) for value in (np.nan, np.inf)),
        *((MultinomialNB(), "predict", value) for value in (np.nan, np.inf)),
        (PCA(2), "transform", np.nan),
        (StandardScaler(with_mean=False), "transform", np.inf),
        (MaxAbsScaler(), "transform", -np.inf),
    ],
)
def test_a_bad_stored_value_is_named_by_its_column(model, method, value, problem):
    X, y = np.abs(problem[0]), np.arange(400) % 2
    model.fit(sp.csr_array(X), y)
    X[250, 5] = value
    message = "column 5 of X " + ("has missing values" if np.isnan(value) else "contains infinity")
    with pytest.raises(ValueError, match=message):
        model.fit(sp.csr_array(X), y)
    with pytest.raises(ValueError, match=message):
        getattr(model, method)(sp.csr_array(X))


@pytest.mark.parametrize("model", [LinearRegression(), PCA(2), MaxAbsScaler(), MultinomialNB()])
def test_a_fit_reads_each_partition_once(model, problem):
    reads = []

    def record_read(partition):
        reads.append(partition.shape)
        return partition

    X = make_lazy_csr(np.abs(problem[0]), (100,) * 4)
    model.fit(X.map_blocks(record_read, meta=X._meta), np.arange(400) % 2)
    assert reads == [(100, 7)] * 4
