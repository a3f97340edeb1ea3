import dask.array as da
import numpy as np
import pytest
from scipy import sparse
from sklearn import decomposition as reference
from sklearn.exceptions import ConvergenceWarning

from dmlstats.decomposition import PCA, TruncatedSVD
from dmlstats.linear_model import Lasso, LinearRegression
from tests.error_metrics import compute_relative_error
from tests.wide.tables import TABLES, make_dense_table, make_sparse_table, to_dense


def assert_same_axes(model, expected, names=()):
    assert compute_relative_error(model.components_, expected.components_) < 1e-4
    for name in "singular_values_", "explained_variance_", "explained_variance_ratio_", *names:
        assert getattr(model, name) == pytest.approx(getattr(expected, name), rel=1e-4, abs=1e-12)


@pytest.mark.parametrize("name", TABLES)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("n_components", [1, 9])
def test_components_match_an_svd(low_width_threshold, rng, name, dtype, n_components):
    X, _ = TABLES[name](dtype)
    weights = rng.integers(0, 3, X.shape[0])
    repeated = to_dense(X).repeat(weights, axis=0)
    model = PCA(n_components, whiten=True).fit(X, sample_weight=weights)
    expected = reference.PCA(n_components, whiten=True, svd_solver="full").fit(repeated)
    assert model._qr_factor is None
    assert model.components_.dtype == dtype
    assert_same_axes(model, expected, ["mean_", "noise_variance_", "n_samples_"])
    assert compute_relative_error(model.transform(X), expected.transform(to_dense(X))) < 1e-4
    model = TruncatedSVD(n_components).fit(X, sample_weight=weights)
    assert_same_axes(model, reference.TruncatedSVD(n_components, algorithm="arpack").fit(repeated))


def test_many_components_of_noise_take_restarts(low_width_threshold, rng):
    X = rng.standard_normal((300, 400))
    assert_same_axes(PCA(30).fit(X), reference.PCA(30, svd_solver="full").fit(X))


@pytest.mark.parametrize(("dtype", "offset"), [(np.float32, 1e4), (np.float64, 1e6)])
def test_data_with_a_large_mean_is_accurate(low_width_threshold, dtype, offset):
    X = (make_dense_table(90, 300)[0] + offset).astype(dtype)
    assert_same_axes(PCA(4).fit(X), reference.PCA(4, svd_solver="full").fit(to_dense(X)))
    axes = np.linalg.svd(to_dense(X), full_matrices=False)[2][:4]
    model = TruncatedSVD(4).fit(X)
    assert compute_relative_error(np.abs(model.components_), np.abs(axes)) < 1e-4
    assert model.explained_variance_ == pytest.approx((X @ axes.T).var(axis=0), rel=1e-4)


@pytest.mark.parametrize(("dtype", "scale"), [(np.float32, 1e4), (np.float64, 1e9)])
def test_a_column_of_a_huge_scale_does_not_hide_the_others(low_width_threshold, dtype, scale):
    X = make_dense_table(90, 300, dtype)[0]
    X[:, 7] *= scale
    assert_same_axes(PCA(4).fit(X), reference.PCA(4, svd_solver="full").fit(to_dense(X)))


@pytest.mark.parametrize(("dtype", "scale"), [(np.float32, 1e24), (np.float64, 1e100)])
@pytest.mark.parametrize("power", [-1, 1])
def test_the_scale_of_the_table_does_not_matter(low_width_threshold, dtype, scale, power):
    X = make_dense_table(90, 300)[0]
    scale = min(scale**power, np.sqrt(np.finfo(dtype).max) / 100)  # The variances must be finite.
    model, expected = (
        PCA(3).fit((X * scale).astype(dtype)),
        reference.PCA(3, svd_solver="full").fit(X),
    )
    assert compute_relative_error(model.components_, expected.components_) < 1e-4
    assert model.singular_values_ / scale == pytest.approx(expected.singular_values_, rel=1e-4)


@pytest.mark.parametrize("multiplicity", [3, 40])
def test_a_repeated_eigenvalue_is_returned_with_its_multiplicity(low_width_threshold, multiplicity):
    X = sparse.diags_array(np.append(np.full(multiplicity, 3.0), np.linspace(2, 1, 400))).tocsr()
    assert TruncatedSVD(multiplicity + 1).fit(X).singular_values_ == pytest.approx(
        [3] * multiplicity + [2]
    )


def test_an_axis_in_many_small_columns_is_recovered(low_width_threshold):
    large = sparse.diags_array(np.linspace(30, 1, 50))
    X = sparse.block_diag([large, np.full((100, 400), 30.1 / 200)], "csr")
    assert TruncatedSVD(2).fit(X).singular_values_ == pytest.approx([30.1, 30])


@pytest.mark.parametrize("rank", [0, 2])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_components_beyond_the_rank_have_no_variance(low_width_threshold, rng, rank, dtype):
    X = (rng.integers(-5, 5, (100, rank)) @ rng.integers(-5, 5, (rank, 200)) + 1).astype(dtype)
    model = PCA(5, whiten=True).fit(X)
    assert np.array_equal(model.explained_variance_ > 0, np.arange(5) < rank)
    assert np.allclose(model.components_ @ model.components_.T, np.eye(5), atol=1e-6)
    assert not model.transform(X)[:, rank:].any()


def test_the_same_seed_gives_identical_components(table):
    first, repeated, other = (PCA(2, random_state=s).fit(table[0]).components_ for s in (1, 1, 2))
    assert np.array_equal(first, repeated)
    assert 0 < compute_relative_error(other, first) < 1e-4
    with pytest.raises(ValueError, match="'random_state' parameter of PCA"):
        PCA(random_state="1").fit(table[0])


def test_reaching_the_pass_limit_warns(table, monkeypatch):
    monkeypatch.setattr("dmlstats._solvers.matrix_free.block_lanczos.MAX_PASSES", 2)
    with pytest.warns(ConvergenceWarning, match="more than 1e-4"):
        TruncatedSVD(3).fit(table[0])


@pytest.mark.parametrize("n_components", [None, 3])
def test_few_rows_with_many_columns_give_every_component(n_components):
    X = make_dense_table(20, 60_000)[0]
    model, expected = (
        PCA(n_components).fit(X),
        reference.PCA(n_components, svd_solver="full").fit(X),
    )
    assert model.n_components_ == expected.n_components_
    assert compute_relative_error(model.components_[:19], expected.components_[:19]) < 1e-9
    incremental = PCA(n_components).fit(X[:9]).partial_fit(X[9:])
    assert (
        compute_relative_error(incremental.explained_variance_, expected.explained_variance_) < 1e-9
    )


def test_a_matrix_beyond_the_memory_limit_raises():
    X = sparse.eye_array(10**6, format="csr")
    for model in PCA(), PCA(0.5), PCA(50_000):
        with pytest.raises(ValueError, match="Too many columns"):
            model.fit(X)
    with pytest.raises(ValueError, match="the model's covariance would need"):
        PCA(1).fit(np.eye(3, 200_000)).get_covariance()


def test_ranks_find_the_components_of_sparse_rows(on_cluster):
    X = make_sparse_table(600, 5000)[0]
    persisted = da.from_array(X, (250, -1), asarray=False).persist()
    assert_same_axes(PCA(3).fit(persisted), reference.PCA(3, svd_solver="arpack").fit(X))


@pytest.mark.usefixtures("low_width_threshold")
def test_a_column_of_a_huge_scale_gives_accurate_axes_or_an_error(rng):
    X = rng.normal(size=(300, 80))
    residuals = X[:, 1:] - LinearRegression().fit(X[:, :1], X[:, 1:]).predict(X[:, :1])
    expected = np.linalg.svd(residuals, compute_uv=False)[:2]
    X[:, 0] *= 5e10
    np.testing.assert_allclose(PCA(3).fit(X).singular_values_[1:], expected, rtol=1e-4)
    X[:, 0] *= 1e6
    with pytest.raises(ValueError, match=r"index 0 has .* times the scale of the others"):
        PCA(3).fit(X)


@pytest.mark.usefixtures("low_width_threshold")
@pytest.mark.parametrize("model", [PCA(3), LinearRegression(), Lasso()], ids=str)
def test_a_row_too_extreme_for_float64_is_an_error(rng, model):
    X = rng.normal(size=(300, 80))
    X[5, [7, 30]] = 1e20
    with pytest.raises(ValueError, match=r"features at indices \[7, 30\] share rows"):
        model.fit(X, X[:, 0])
