"""`partial_fit` and `fit_together`."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning

import dmlstats
from dmlstats.decomposition import PCA
from dmlstats.linear_model import ElasticNet, Lasso, LassoCV, LinearRegression, Ridge, RidgeCV
from dmlstats.naive_bayes import GaussianNB
from tests.input_formats import make_frame
from tests.linear_model.problems import make_counting_input, make_regression

MODELS = [
    LinearRegression(),
    LinearRegression(fit_intercept=False, weight_type="precision"),
    Ridge(3.0),
    Lasso(0.1),
    ElasticNet(0.1, positive=True),
]


@pytest.fixture(params=MODELS, ids=repr)
def model(request):
    return clone(request.param)


@pytest.mark.parametrize("targets", [None, 2])
def test_batches_added_to_a_stored_model_give_one_fit(model, targets, rng):
    data = *make_regression(rng, k=targets), rng.random(200)
    expected = clone(model).fit(*data)
    for rows in np.split(np.arange(200), [1, 4, 90, 91]):
        model = pickle.loads(pickle.dumps(model.partial_fit(*(array[rows] for array in data))))
    assert_allclose(model.coef_, expected.coef_, rtol=1e-9)
    assert_allclose(model.intercept_, expected.intercept_, rtol=1e-9)
    if isinstance(model, LinearRegression):
        assert_allclose(model.summary(), expected.summary(), rtol=1e-8, atol=1e-14)
        assert_allclose(model.aic_, expected.aic_, rtol=1e-9)


def test_partial_fit_accepts_every_input_format(input_format, rng):
    X, y = make_regression(rng)
    model = (
        LinearRegression()
        .fit(*input_format(X[:80], y[:80]))
        .partial_fit(*input_format(X[80:], y[80:]))
    )
    assert_allclose(model.coef_, LinearRegression().fit(X, y).coef_, rtol=1e-9)


def test_tiny_residuals_are_accurate_after_partial_fit(rng):
    X = rng.normal(size=(400, 4))
    y = X @ [1, 2, 3, 4] + rng.normal(0, 1e-8, 400)
    model = LinearRegression().fit(X[:300], y[:300]).partial_fit(X[300:], y[300:])
    residual_sum_of_squares = np.linalg.lstsq(np.column_stack([X, np.ones(400)]), y)[1][0]
    assert model.residual_std_ == pytest.approx(
        np.sqrt(residual_sum_of_squares / 395), rel=1e-7, abs=0
    )


def test_a_batch_is_read_once(model):
    X, y, count_reads = make_counting_input("frame")
    model.partial_fit(X, y).partial_fit(X, y)
    assert count_reads() == 2


def test_a_batch_with_other_columns_changes_nothing(model, rng):
    X, y = make_regression(rng, p=2, k=2)
    frame = make_frame(X).assign(u=y[:, 0], v=y[:, 1])
    before = pickle.dumps(model.fit(frame, ["u", "v"]))
    for batch, target, message in [
        (frame.drop(columns="c1"), ["u", "v"], "X lacks 'c1'"),
        (frame, "u", "y has 1 columns"),
        (frame, ["v", "u"], "in the fit's order"),
        (frame.assign(v=np.nan), ["u", "v"], "'v'.* has missing values"),
    ]:
        with pytest.raises(ValueError, match=message):
            model.partial_fit(batch, target)
        assert pickle.dumps(model) == before


@pytest.mark.parametrize(
    ("container", "extra", "n_reads"),
    [("array", [], 1), ("array", [RidgeCV()], 2), ("frame", [], 2)],
)
def test_fit_together_shares_passes_and_matches_separate_fits(container, extra, n_reads):
    X, y, count_reads = make_counting_input(container)
    members = clone([PCA(5), *MODELS, LassoCV(), RidgeCV(cv=3), *extra])
    dmlstats.fit_together(members, X, y)
    assert count_reads() == n_reads
    for member in members:
        name = "components_" if isinstance(member, PCA) else "coef_"
        assert_allclose(getattr(member, name), getattr(clone(member).fit(X, y), name), rtol=1e-12)


@pytest.mark.filterwarnings("error")
def test_a_warning_raised_as_an_error_in_partial_fit_leaves_the_model_unchanged(rng):
    X, y = rng.normal(size=(50, 8)).astype(np.float32), np.arange(50) % 2
    lasso = Lasso(1e-3).partial_fit(X, y).set_params(max_iter=1)
    for model, rows, warning in (
        (lasso, X + 30 * X[:, :1], ConvergenceWarning),
        (GaussianNB().partial_fit(X, y), X * 1e30, RuntimeWarning),  # Variances overflow float32.
    ):
        before = pickle.dumps(model)
        with pytest.raises(warning):
            model.partial_fit(rows, y[::-1])
        assert pickle.dumps(model) == before
