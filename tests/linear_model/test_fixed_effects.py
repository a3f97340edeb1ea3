"""Fixed effects, against dummies in statsmodels and against pyfixest."""

import dask
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn.exceptions import ConvergenceWarning
from statsmodels.regression.linear_model import WLS

import dmlstats
from dmlstats._solvers.fixed_effects import driver, normal_equations
from dmlstats._summaries.counts import label_sums
from dmlstats.compose import make_column_transformer
from dmlstats.linear_model import FixedEffectsRegression
from dmlstats.model_selection import GridSearchCV
from dmlstats.pipeline import make_pipeline
from dmlstats.preprocessing import StandardScaler
from tests.input_formats import compute_to_host, make_dask_frame, make_ragged_lengths, to_gpu

pytestmark = pytest.mark.filterwarnings("ignore:The design matrix is rank-deficient")

REGRESSORS = ["u", "v"]


def add_outcomes(rng, **factors):
    """Return a panel whose regressors correlate with the factors' effects."""
    frame = pd.DataFrame(factors)
    effects = sum(rng.normal(size=codes.max() + 1)[codes] for codes in factors.values())
    u, v, noise = rng.normal(size=(3, len(frame)))
    return frame.assign(u=u + effects, v=v, y=u - 2 * v + 3 * effects + noise * (1 + abs(v)))


def make_unbalanced_panel(rng, row_count=400):
    """Return skewed factors, of which "a" has singletons."""
    a, b, c = (rng.geometric(rate, row_count) for rate in (0.03, 0.15, 0.5))
    return add_outcomes(rng, a=a, b=b, c=np.minimum(c, 4))


def make_chain_panel(rng, length=120):
    """Return factors in which each level shares rows only with its neighbors."""
    rows = np.arange(6 * length)
    return add_outcomes(rng, a=rows // 6, b=(rows + 1) // 12, c=(rows + 9) // 16)


def make_disconnected_panel(rng):
    """Return three components, with the factor "c" equal to the difference of the others."""
    part, a, b = rng.integers(0, [[3], [6], [5]], (3, 400))
    return add_outcomes(rng, a=6 * part + a, b=5 * part + b, c=a - b + 4)


def build_dummy_model(frame, factors, weights=1.0):
    dummies = pd.get_dummies(frame[factors], columns=factors, dtype=float).to_numpy()
    left, values, _ = np.linalg.svd(dummies, full_matrices=False)
    design = np.column_stack([frame[REGRESSORS], left[:, values > 1e-9]])
    return WLS(frame["y"].to_numpy(), design, weights)


def fit_model(frame, factors, weights=None, **parameters):
    model = FixedEffectsRegression(factors, **parameters)
    return model.fit(frame[[*factors, *REGRESSORS, "y"]], "y", weights)


def assert_same_fit(model, frame, expected):
    assert_allclose(model.coef_, expected.params[:2], 1e-9)
    assert model.df_resid_ == expected.df_resid
    assert_allclose(model.summary()["std_err"], expected.bse[:2], 1e-8)
    assert_allclose(compute_to_host(model.predict(frame)), expected.fittedvalues, atol=1e-7)


@pytest.fixture
def panel(rng):
    return make_unbalanced_panel(rng)


@pytest.mark.parametrize("factors", ["a", "ba", "abc"])
@pytest.mark.parametrize(
    "make_panel", [make_unbalanced_panel, make_chain_panel, make_disconnected_panel]
)
def test_the_fit_equals_that_of_dummies(make_panel, factors, rng):
    frame, factors = make_panel(rng), list(factors)
    weights, groups = rng.uniform(0.5, 2, len(frame)), rng.integers(0, 12, len(frame))
    model = fit_model(frame, factors, weights, weight_type="precision", drop_singletons=False)
    reference = build_dummy_model(frame, factors, weights)
    assert_same_fit(model, frame, expected := reference.fit())
    assert_allclose(
        [
            model.r_squared_,
            model.adjusted_r_squared_,
            model.log_likelihood_,
            model.aic_,
            model.bic_,
        ],
        [expected.rsquared, expected.rsquared_adj, expected.llf, expected.aic, expected.bic],
    )
    expected = reference.fit(cov_type="cluster", cov_kwds={"groups": groups}, use_t=True)
    table = model.summary(frame, "y", weights, cov_type="cluster", groups=groups)
    assert_allclose(table[["ci_low", "ci_high"]], expected.conf_int()[:2], 1e-7)
    effects = sum(model.fixed_effects_[name][frame[name]].to_numpy() for name in factors)
    linear_part = model.intercept_ + frame[REGRESSORS] @ model.coef_
    assert_allclose(linear_part + effects, expected.fittedvalues, atol=1e-7)
    for name, values in model.fixed_effects_.items():
        assert weights @ values[frame[name]] == pytest.approx(0, abs=1e-7)


@pytest.mark.filterwarnings("ignore:.*singleton")
@pytest.mark.parametrize("drop_singletons", [True, False])
def test_corrections_and_singletons_follow_pyfixest(drop_singletons, panel, rng):
    pyfixest = pytest.importorskip("pyfixest")
    # Each of these rows becomes a singleton when the one before it is removed.
    tail = add_outcomes(rng, a=np.array([900, 901, 901, 902, 902]), b=np.array([90, 90, 91, 91, 1]))
    frame = pd.concat([panel, tail.assign(c=1)], ignore_index=True)
    frame = frame.assign(region=frame["a"] % 9, other=rng.integers(0, 11, len(frame)))
    model = fit_model(frame, ["a", "b"], drop_singletons=drop_singletons)
    removal = "singleton" if drop_singletons else "none"
    expected = pyfixest.feols("y ~ u + v | a + b", frame, fixef_rm=removal)
    assert model.n_observations_ == len(expected.resid())
    assert (model.n_observations_ <= len(panel)) == drop_singletons
    for vcov, options in [
        ("iid", {}),
        ("HC1", {"cov_type": "HC1"}),
        *(
            ({"CRV1": "+".join(groups)}, {"cov_type": "cluster", "groups": groups})
            for groups in (["a"], ["region"], ["other"], ["a", "b"], ["region", "other"])
        ),
    ]:
        assert_allclose(
            model.summary(frame, "y", **options), expected.vcov(vcov).tidy(), 1e-5, 1e-12
        )


def test_frequency_weights_are_repeated_rows(panel, rng):
    weights = rng.integers(0, 3, len(panel))
    repeated = panel.loc[panel.index.repeat(weights)]
    model, expected = fit_model(panel, ["a", "b"], weights), fit_model(repeated, ["a", "b"])
    for options in {}, {"cov_type": "HC1"}, {"cov_type": "cluster", "groups": "a"}:
        assert_allclose(
            model.summary(panel, "y", weights, **options),
            expected.summary(repeated, "y", **options),
            1e-6,
        )
    pd.testing.assert_series_equal(
        model.fixed_effects_["a"], expected.fixed_effects_["a"], atol=1e-6
    )
    assert model.within_r_squared_ == pytest.approx(expected.within_r_squared_)
    with pytest.raises(ValueError, match="weight_type='precision'"):
        fit_model(panel, ["a"], 1 / len(panel)).summary()


@pytest.mark.parametrize("cov_type", ["HC0", "HC2", "HC3"])
def test_the_leverage_of_one_factor_is_exact(cov_type, panel):
    expected = build_dummy_model(panel, ["c"]).fit(cov_type=cov_type).bse[:2]
    assert_allclose(
        fit_model(panel, ["c"]).summary(panel, "y", cov_type=cov_type)["std_err"], expected
    )


@pytest.mark.parametrize("persist", [False, True])
def test_a_cluster_gives_the_same_fit_with_labels_of_any_type(persist, panel, on_cluster):
    expected = fit_model(panel, ["a", "b", "c"])
    frame = panel.assign(a=panel["a"].astype(str), b=pd.to_datetime(panel["b"], unit="D", utc=True))
    frame = make_dask_frame(make_ragged_lengths(len(panel)), frame.astype({"c": "category"}))
    frame = frame.persist() if persist else frame
    model, options = (
        fit_model(frame, ["a", "b", "c"]),
        {"cov_type": "cluster", "groups": ["a", "b"]},
    )
    assert_allclose(
        model.summary(frame, "y", **options), expected.summary(panel, "y", **options), 1e-6
    )
    assert_allclose(model.predict(frame).compute(), expected.predict(panel), atol=1e-7)


@pytest.mark.parametrize("layout", ["memory", "lazy", "GPU"])
def test_passes_replace_pair_tables_that_exceed_the_memory(layout, panel, monkeypatch, request):
    monkeypatch.setattr(driver, "get_min_memory_limit", lambda: 5000)
    monkeypatch.setattr(normal_equations.TableEquations, "from_tables", None)
    weights = 1 + np.arange(len(panel)) % 3
    X, y = panel[["a", "c", *REGRESSORS]], panel["y"].to_numpy()
    if layout == "GPU":
        request.getfixturevalue("cuda")
        X, y = to_gpu(X), to_gpu(y)
    X = make_dask_frame((150, 0, 250), X) if layout == "lazy" else X
    with dask.config.set({"dmlstats.cache": False}):
        model = FixedEffectsRegression([0, 1], weight_type="precision").fit(
            X, y, y * 0 + 1 if layout == "GPU" else weights
        )
    assert_same_fit(
        model, X, build_dummy_model(panel, ["a", "c"], 1 if layout == "GPU" else weights).fit()
    )


def test_poorly_connected_factors_take_few_iterations(rng):
    frame = make_chain_panel(rng, 3000)
    model = fit_model(frame, ["a", "b"])
    assert model.n_iter_ < 10
    residuals = frame["y"] - model.predict(frame)
    assert max(abs(residuals.groupby(frame[name]).sum()).max() for name in "ab") < 1e-7
    with pytest.warns(ConvergenceWarning, match="max_iter=1 "):
        fit_model(frame, ["a", "b", "c"], max_iter=1)


def test_units_and_offsets_do_not_affect_the_fit(panel):
    frame = panel.assign(u=panel["u"].round(3) * 1e-9, v=(panel["v"] * 1e3).round().astype(int))
    shifted = frame.assign(v=frame["v"] + 2**60, u=frame["u"] + 1e-5 * frame["a"])
    assert_allclose(
        fit_model(shifted, ["a", "b"]).summary(), fit_model(frame, ["a", "b"]).summary(), 1e-7
    )


def test_unidentified_regressors_are_named_and_have_nan_errors(panel):
    frame = panel.assign(
        level=np.sin(panel["a"]) + np.cos(panel["b"]), w=panel["v"] + np.sqrt(panel["b"])
    )
    with pytest.warns(UserWarning, match=r"regressors \['v', 'level', 'w'\] are collinear"):
        model = FixedEffectsRegression(["a", "b", "c"]).fit(frame, "y")
    table, expected = model.summary(), fit_model(panel, ["a", "b", "c"]).summary()
    assert table["std_err"].isna().tolist() == [False, True, True, True]
    assert_allclose(table.loc["u"], expected.loc["u"], 1e-7)
    assert_allclose(model.t_test("v + w").iloc[0], expected.loc["v"], 1e-7)


def test_factors_alone_and_a_constant_target(panel):
    model = FixedEffectsRegression("a").fit(panel[["a", "y"]], "y")
    assert_allclose(model.predict(panel), panel.groupby("a")["y"].transform("mean"))
    assert model.summary(panel, "y", cov_type="HC1").empty
    constant = fit_model(panel.assign(y=3.0), ["a", "b"])
    assert np.isnan([constant.r_squared_, *constant.summary()["p_value"]]).all()


def test_an_unknown_level_is_nan_the_mean_effect_or_an_error(panel):
    model, rows = fit_model(panel, ["a", "b"]), panel[:2].assign(b=[panel["b"][0], -7])
    assert np.isnan(model.predict(rows)).tolist() == [False, True]
    with pytest.raises(ValueError, match="column 'b' has the label -7"):
        model.score(rows, "y")
    expected = model.predict(panel[:2]) - [0, model.fixed_effects_["b"][panel["b"][1]]]
    assert_allclose(model.set_params(handle_unknown="ignore").predict(rows), expected)


def test_pipelines_searches_and_shared_passes(panel):
    frame = make_dask_frame((150, 250), panel.astype({"c": str}).drop(columns=["a", "b"]))
    model, expected = FixedEffectsRegression("c"), fit_model(panel, ["c"])
    scaler = make_column_transformer(
        (StandardScaler(), REGRESSORS), remainder="passthrough", verbose_feature_names_out=False
    )
    pipeline, _ = dmlstats.fit_together(
        [make_pipeline(scaler, FixedEffectsRegression("c")), model], frame, "y"
    )
    assert_allclose(model.coef_, expected.coef_)
    assert_allclose(pipeline.summary()["statistic"], expected.summary()["statistic"])
    search = GridSearchCV(model, {"tol": [1e-8]}, cv=2).fit(frame, "y")
    scores = [
        fit_model(panel[train], ["c"]).score(panel[~train], "y")
        for train in (panel.index < 200, panel.index >= 200)
    ]
    assert search.best_score_ == pytest.approx(np.mean(scores))


@pytest.mark.parametrize(
    ("changes", "factors", "options", "message"),
    [
        ({}, [], {}, "nonempty list"),
        ({}, ["a", "a"], {}, "distinct columns"),
        ({}, ["z"], {}, "fixed_effects names column 'z'"),
        ({"a": np.nan}, ["a"], {}, "column 'a' has missing values"),
        ({"u": np.nan}, ["a"], {}, "column 'u' has missing values"),
        ({"u": "text"}, ["a"], {}, "column 'u' holds text"),
        ({}, ["a", "b"], {"cov_type": "HC3"}, "known for one factor only"),
        ({}, ["a"], {"cov_type": "cluster", "groups": np.ones(400)}, "2 clusters or more"),
    ],
)
def test_invalid_input_is_named(changes, factors, options, message, panel):
    with pytest.raises(ValueError, match=message):
        FixedEffectsRegression(factors).fit(panel.assign(**changes), "y").summary(
            panel, "y", **options
        )


def test_too_many_levels_are_refused(panel, monkeypatch):
    monkeypatch.setattr(label_sums, "MAX_LABELS", 50)
    with pytest.raises(ValueError, match="column 'a' has over 50 distinct values"):
        fit_model(panel, ["a"])
