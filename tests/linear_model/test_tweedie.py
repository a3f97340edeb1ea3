import pickle
from functools import partial

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.exceptions import ConvergenceWarning
from statsmodels.genmod import families

from dmlstats._solvers.glm import warm_start
from dmlstats.linear_model import GammaRegressor, PoissonRegressor, TweedieRegressor
from dmlstats.pipeline import make_pipeline
from tests.input_formats import (
    compute_to_host,
    make_dask_array,
    make_dask_frame,
    make_frame,
    to_gpu,
)
from tests.linear_model.glm_problems import (
    compute_standardized_error,
    draw_scores,
    draw_tweedie_targets,
    fit_reference,
    fit_statsmodels_glm,
    make_features,
)

pytestmark = pytest.mark.filterwarnings("error::sklearn.exceptions.ConvergenceWarning")
LOG, IDENTITY = families.links.Log(), families.links.Identity()


@pytest.fixture(autouse=True)
def forced_sampling(monkeypatch):
    """Use the sampled warm start and several passes for small tables too."""
    monkeypatch.setattr(warm_start, "_MAX_UNSAMPLED_ELEMENTS", 0)


@pytest.mark.parametrize(
    "model",
    [
        PoissonRegressor(),
        PoissonRegressor(alpha=0.01, fit_intercept=False),
        GammaRegressor(alpha=0.01),
        TweedieRegressor(),
        TweedieRegressor(power=1.5, alpha=0),
        TweedieRegressor(power=3, alpha=0.01),
    ],
    ids=repr,
)
def test_fits_reach_scikit_learns_optimum_in_few_passes(model, rng, recorded_passes):
    X, weights = make_features(rng, 20_000).astype(np.float32), rng.integers(0, 3, 20_000)
    y = draw_tweedie_targets(rng, X, model._build_family().power)
    reference = fit_reference(model.fit(X, y, weights), X, y, weights)
    assert len(recorded_passes) <= 8
    assert compute_standardized_error(model, reference, X) < 1e-4
    assert_allclose(model.predict(X), reference.predict(X.astype(float)), rtol=1e-4, atol=1e-4)
    assert model.score(X, y, weights) == pytest.approx(reference.score(X.astype(float), y, weights))


@pytest.mark.parametrize(
    ("model", "family"),
    [
        (PoissonRegressor(alpha=0), families.Poisson()),
        (GammaRegressor(alpha=0), families.Gamma(LOG)),
        (TweedieRegressor(alpha=0), families.Gaussian()),
        (TweedieRegressor(alpha=0, link="log"), families.Gaussian(LOG)),
        (TweedieRegressor(alpha=0, power=1.5), families.Tweedie(LOG, 1.5)),
        (TweedieRegressor(alpha=0, power=3), families.InverseGaussian(LOG)),
        (TweedieRegressor(alpha=0, power=2, link="identity"), families.Gamma(IDENTITY)),
    ],
    ids=lambda value: type(value).__name__,
)
def test_summary_and_score_match_statsmodels_with_weights_and_offsets(model, family, rng):
    X, weights, offset = make_features(rng, 2000, 3), rng.integers(1, 4, 2000), rng.random(2000)
    tweedie = model._build_family()
    y = draw_tweedie_targets(rng, X, tweedie.power, offset) + (0 if tweedie.has_log_link else 9)
    reference = fit_statsmodels_glm(family, X, y, freq_weights=weights, offset=offset)
    table = model.fit(X, y, weights, offset).summary()
    expected = [reference.params, reference.bse, reference.tvalues, *reference.conf_int().T]
    assert_allclose(table.drop(columns="p_value").T, expected, rtol=1e-4, atol=1e-6)
    assert model.dispersion_ == pytest.approx(reference.scale, rel=1e-5)
    assert_allclose(model.predict(X, offset), reference.fittedvalues, rtol=1e-4)
    null_offset = offset if tweedie.has_log_link or tweedie.power == 0 else None
    null = fit_statsmodels_glm(
        family, X[:, :1] ** 0, y, False, freq_weights=weights, offset=null_offset
    )
    assert model.score(X, y, weights, offset) == pytest.approx(
        1 - reference.deviance / null.deviance
    )


def test_an_offset_is_a_column_or_data_of_any_kind(rng, cuda):
    X, offset = make_features(rng, 300, 3), rng.normal(size=300)
    y = draw_tweedie_targets(rng, X, 1, offset)
    expected = fit_statsmodels_glm(families.Poisson(), X, y, offset=offset).fittedvalues
    frame = make_frame(X, index=np.arange(300)[::-1]).assign(y=y, exposure=offset)
    lazy = make_dask_frame((100, 0, 200), frame)
    for arguments in [
        (frame, "y", "exposure"),
        (lazy, "y", "exposure"),
        (lazy[["c0", "c1", "c2"]], lazy["y"], lazy["exposure"]),
        (lazy[["c0", "c1", "c2"]], y, make_dask_array((10, 290), offset)),
        (make_dask_array((100, 200), X), y, offset),
        (sparse.csr_array(X), y, pd.Series(offset)),
        tuple(map(to_gpu, (X, y, offset))),
    ]:
        table, target, offset_argument = arguments
        model = PoissonRegressor(alpha=0).fit(table, target, offset=offset_argument)
        predicted = compute_to_host(
            model.predict(table, None if isinstance(offset_argument, str) else offset_argument)
        )
        assert_allclose(predicted, expected, rtol=1e-5)
        if isinstance(predicted, pd.Series):
            assert_array_equal(predicted.index, frame.index)


@pytest.mark.parametrize("case", ["huge counts", "an outlying row", "rare categories"])
def test_hard_counts_converge_by_default(case, rng):
    X = make_features(rng, 20_000)
    scores = draw_scores(rng, X)[:, 0]
    if case == "rare categories":
        codes = np.minimum(rng.geometric(0.6, 20_000), 9) - 1
        X, scores = np.eye(9)[codes][:, 1:], 2 + 3 * np.cos(2 * codes)
    y = rng.poisson(np.exp(15 + 3 * scores if case == "huge counts" else scores))
    if case == "an outlying row":
        X[777] = X.mean(axis=0) + 200 * (X[scores.argmax()] - X.mean(axis=0))
    model = PoissonRegressor(alpha=1e-6).fit(X, y)
    assert compute_standardized_error(model, fit_reference(model, X, y), X) < 1e-4


def test_wide_sparse_counts_reach_the_optimum(rng):
    X = sparse.random_array((2000, 5000), density=0.002, format="csr", rng=rng)
    y = rng.poisson(np.exp(X @ rng.normal(0, 0.4, 5000)))
    model = PoissonRegressor(alpha=1e-3).fit(X, y)
    gradient = X.T @ (model.predict(X) - y) / 2000 + 1e-3 * model.coef_
    assert np.linalg.norm(gradient) / 1e-3 < 1e-4 * np.linalg.norm(model.coef_)


def test_a_category_without_counts_is_stationary_under_a_weak_penalty(rng):
    X = np.column_stack([rng.normal(size=300), 1e4 * (np.arange(300) < 50)])
    y = rng.poisson(np.exp(X[:, 0])) * (X[:, 1] == 0)
    model = PoissonRegressor(alpha=1e-8).fit(X, y)
    loss_gradient = X[:50, 1] @ model.predict(X[:50]) / 300
    assert loss_gradient == pytest.approx(-1e-8 * model.coef_[1], rel=1e-3)


def test_a_category_without_counts_is_named_in_a_warning():
    with pytest.warns(ConvergenceWarning, match="targets are all 0"):
        PoissonRegressor(alpha=0).fit([[0], [0], [1], [1]], [2, 3, 0, 0])


@pytest.mark.parametrize(
    ("model", "y", "offset", "message"),
    [
        (PoissonRegressor(), [1, -1, 2], None, "holds -1, but must be at least 0"),
        (GammaRegressor(), [1, 0, 2], None, "holds 0, but must be positive"),
        (PoissonRegressor(), [0, 0, 0], None, "mean of the target y is 0"),
        (PoissonRegressor(), [1, np.nan, 2], [0, 0, 0], "target y has missing values"),
        (PoissonRegressor(), [1, 1, 2], [0, -np.inf, 0], "offset"),
        (PoissonRegressor(), [1, 1, 2], [900, 20, 10], "logarithm of the exposure"),
        (PoissonRegressor(), [[1, 1]] * 3, None, "has 2 columns"),
        (PoissonRegressor(alpha=-1), [1, 1, 2], None, "'alpha' parameter"),
        (TweedieRegressor(link="logit"), [1, 1, 2], None, "'link' parameter"),
        (TweedieRegressor(power=1, link="identity"), [1, 1, 2], [0, -9, 0], "not finite at coef=0"),
    ],
)
def test_bad_input_is_named(model, y, offset, message):
    with pytest.raises(ValueError, match=message):
        model.fit([[0], [1], [2]], y, offset=offset)


@pytest.mark.parametrize("wrap", [lambda model: model, make_pipeline], ids=["alone", "pipeline"])
def test_an_offset_passed_to_fit_as_data_is_required_later(rng, wrap):
    X, offset = make_features(rng, 300, 3), rng.normal(size=300)
    y = draw_tweedie_targets(rng, X, 1, offset)
    model = pickle.loads(pickle.dumps(wrap(PoissonRegressor(alpha=0)).fit(X, y, offset=offset)))
    for call in partial(model.predict, X), partial(model.score, X, y):
        with pytest.raises(ValueError, match="fitted with an offset, but offset=None"):
            call()
    rates = model.predict(X, offset=np.zeros(300))
    assert_allclose(rates * np.exp(offset), model.predict(X, offset=offset))
    assert model.fit(X, y).predict(X).shape == (300,)


@pytest.mark.parametrize("model", [PoissonRegressor(alpha=0), GammaRegressor(alpha=0)], ids=str)
def test_summary_raises_for_normalized_weights(rng, model):
    X, y = rng.normal(size=(100, 2)), 1 + rng.poisson(3, 100)
    with pytest.raises(ValueError, match=r"sum\(sample_weight\)"):
        model.fit(X, y, np.full(100, 0.01)).summary()
    assert model.fit(X, y, np.full(100, 0.5)).summary().notna().all(axis=None)
