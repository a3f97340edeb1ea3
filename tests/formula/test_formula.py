"""Formula models against statsmodels, and against formulaic on the whole table."""

import math
import pickle
from pathlib import Path

import dask
import dask.dataframe as dd
import formulaic
import numpy as np
import pandas as pd
import polars as pl
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose, assert_array_equal

import dmlstats
from dmlstats.formula import FormulaRegression, glm, ols
from dmlstats.inspection import partial_dependence, permutation_importance
from dmlstats.model_selection import cross_val_score
from tests.estimator.estimator_registry import list_pickled_classes

STORED_PATH = Path(__file__).parent / "FormulaRegression-3.pickle"


def create_table():
    """Return rows sorted by `site` and `x`, so that no partition has all levels or the mean."""
    rng = np.random.default_rng(0)
    table = pd.DataFrame(
        {
            "x": rng.lognormal(size=150),
            "z": rng.normal(size=150),
            "site": rng.choice(["north", "south", "west"], 150),
            "firm": rng.integers(0, 12, 150),
            "w": rng.integers(1, 4, 150),
            "count": rng.poisson(3, 150),
        }
    )
    table["y"] = table["x"] + (table["site"] == "west") * table["z"] + rng.normal(size=150)
    return table.sort_values(["site", "x"], ignore_index=True)


COMPLETE = create_table()
TABLE = COMPLETE.assign(
    z=COMPLETE["z"].where(COMPLETE.index % 17 > 0),
    site=COMPLETE["site"].where(COMPLETE.index % 23 != 5),
    y=COMPLETE["y"].where(COMPLETE.index % 31 != 7),
)


def to_dask(table):
    return dd.from_pandas(table, 4)


@pytest.fixture(params=["memory", "dask"])
def convert(request):
    return to_dask if request.param == "dask" else lambda table: table


def assert_matches(summary, expected, rtol=1e-7):
    summary = summary.rename({"intercept": "Intercept"})
    assert sorted(summary.index) == sorted(expected.params.index)
    assert_allclose(summary.loc[expected.params.index, "coef"], expected.params, rtol, 1e-9)
    assert_allclose(summary.loc[expected.params.index, "std_err"], expected.bse, rtol)


@pytest.mark.parametrize(
    "formula",
    [
        "y ~ x * site + I(z ** 2)",
        "np.log(x) ~ 0 + site + z:site",
        "y ~ C(firm) + C(w) * site + x:z",
        "y ~ C(site, Sum) * z + C(w, Treatment(2))",
        "y ~ 1",
    ],
)
def test_ols_matches_statsmodels_with_missing_values(convert, formula):
    model, expected = ols(formula, convert(TABLE)), smf.ols(formula, TABLE).fit()
    assert_matches(model.summary(), expected)
    assert (model.n_rows_, model.n_dropped_) == (expected.nobs, len(TABLE) - expected.nobs)
    assert model.aic_ == pytest.approx(expected.aic)
    features = TABLE.drop(columns="y")
    assert_allclose(np.asarray(model.predict(convert(features))), expected.predict(features))


@pytest.mark.parametrize(
    "terms",
    [
        "center(x) * scale(np.log(x)) + standardize(center(z) ** 2)",
        "poly(x, 3):site",
        "bs(x, df=5) + cr(z, df=3, constraints='center')",
        "0 + cc(z, knots=[-0.5, 0.5]):C(w, levels=[3, 1, 2]) + C(site, Helmert):x",
    ],
)
def test_state_and_levels_come_from_all_partitions(terms):
    y, X = formulaic.model_matrix(f"y ~ {terms}", COMPLETE)
    model = pickle.loads(pickle.dumps(ols(f"y ~ {terms}", to_dask(COMPLETE))))
    expected = sm.OLS(y, X).fit()
    assert_matches(model.summary(), expected, rtol=1e-6)
    assert model.term_names_.tolist() == [name for name in X if name != "Intercept"]
    assert_allclose(model.predict(COMPLETE[-3:]), expected.fittedvalues[-3:])


@pytest.mark.parametrize(
    ("target", "family", "reference"),
    [
        ("count", "poisson", sm.families.Poisson()),
        ("I(1 * (count > 2))", "binomial", sm.families.Binomial()),
        ("x", sm.families.Gamma(sm.families.links.Log()), None),
        ("y", "gaussian", sm.families.Gaussian()),
    ],
)
def test_glm_matches_statsmodels(convert, target, family, reference):
    formula = f"{target} ~ z * site"
    model = glm(formula, convert(TABLE), family, sample_weight="w")
    expected = smf.glm(formula, TABLE, family=reference or family, freq_weights=TABLE["w"])
    expected = expected.fit(tol=1e-13)
    assert_matches(model.summary(), expected, rtol=1e-5)
    assert_allclose(np.asarray(model.predict(convert(TABLE))), expected.predict(TABLE), 1e-5)


def test_glm_with_only_an_intercept():
    expected = smf.glm("count ~ 1", TABLE, family=sm.families.Poisson()).fit(tol=1e-13)
    assert_matches(glm("count ~ 1", TABLE, "poisson").summary(), expected, rtol=1e-5)


def test_offset_column_is_used_in_predictions_and_robust_errors(convert):
    model = glm("count ~ x + site", convert(COMPLETE), "poisson", offset="z")
    expected = smf.glm(
        "count ~ x + site", COMPLETE, family=sm.families.Poisson(), offset=COMPLETE.z
    )
    expected = expected.fit(cov_type="HC0", tol=1e-13)
    assert_matches(model.summary(convert(COMPLETE), cov_type="HC0"), expected, rtol=1e-5)
    assert_allclose(np.asarray(model.predict(convert(COMPLETE))), expected.fittedvalues, 1e-5)


def test_inference_on_workers(on_cluster):
    formula, table = "y ~ center(x) * site + z + w", to_dask(TABLE).persist()
    model = ols(formula, table, sample_weight="w", weight_type="precision")
    reference = smf.wls(formula, TABLE, weights=TABLE["w"])
    clusters = {"groups": TABLE["firm"][reference.data.row_labels]}
    expected = reference.fit(cov_type="cluster", cov_kwds=clusters)
    inference = model.compute_inference(table, None, "w", cov_type="cluster", groups="firm")
    assert_matches(inference.summary(), expected)
    test = model.f_test(["z", "site[T.west]"])
    assert test.pvalue == pytest.approx(reference.fit().f_test("z = 0, site[T.west] = 0").pvalue)
    intervals = model.predict_interval(table.drop(columns="y")).compute()
    frame = reference.fit().get_prediction(TABLE.dropna(), weights=1).summary_frame()
    assert_allclose(intervals["pi_low"][TABLE.dropna().index], frame["obs_ci_lower"])
    assert_array_equal(intervals["mean"].isna(), TABLE[["z", "site"]].isna().any(axis=1))


@pytest.mark.parametrize(
    ("effects", "dummies"), [("firm + site", "C(firm) + site"), ("site:w", "site * C(w)")]
)
def test_fixed_effects_match_dummies(convert, effects, dummies):
    model = ols(f"y ~ x * z | {effects}", convert(TABLE))
    expected = smf.ols(f"y ~ x * z + {dummies}", TABLE).fit()
    assert_allclose(model.summary()["coef"], expected.params[model.term_names_])
    assert_allclose(model.summary()["std_err"], expected.bse[model.term_names_])
    assert_allclose(np.asarray(model.predict(convert(TABLE))), expected.predict(TABLE))
    robust = smf.ols(f"y ~ x * z + {dummies}", TABLE).fit(cov_type="HC1").bse[model.term_names_]
    assert_allclose(model.summary(convert(TABLE), cov_type="HC1")["std_err"], robust)


def test_categorical_order_sets_the_reference_level(convert):
    table = COMPLETE.astype({"site": pd.CategoricalDtype(["west", "unused", "north", "south"])})
    names = ols("y ~ site + C(site):z", convert(table)).term_names_
    assert names[:2].tolist() == ["site[T.north]", "site[T.south]"]
    model = ols("y ~ pd.cut(z, [-9, 0, 1, 9])", convert(table))
    assert model.term_names_[0].endswith("[T.(0, 1]]")


@pytest.mark.parametrize(
    "table",
    [
        TABLE.convert_dtypes(),
        TABLE.convert_dtypes(dtype_backend="pyarrow"),
        pl.from_pandas(TABLE),
        pl.from_pandas(TABLE).lazy(),
    ],
    ids=["nullable", "Arrow", "Polars", "LazyFrame"],
)
def test_table_types_give_the_same_model(table):
    formula = "y ~ np.log(x) * site + center(z) + C(firm)"
    pd.testing.assert_frame_equal(ols(formula, table).summary(), ols(formula, TABLE).summary())


def test_names_and_values_are_never_evaluated(convert):
    code = "1 / 0"
    table = COMPLETE[["y"]].assign(
        **{code: COMPLETE["site"] + " + " + code, "unit price": COMPLETE["x"], "C": COMPLETE["z"]}
    )
    expected = ols("y ~ site + x + z", COMPLETE).coef_
    assert_allclose(ols("y ~ .", convert(table)).coef_, expected)
    model = ols(f"y ~ C(`{code}`) + I(Q('unit price') * 1) + C", convert(table))
    assert_allclose(model.coef_, expected)
    assert model.term_names_[0] == f"C(`{code}`)[T.south + {code}]"


def test_the_callers_functions_and_modules_are_stored():
    threshold = 1.5  # noqa: F841  The formula uses it.
    model = ols("y ~ I(x > threshold) + I(z * math.pi)", COMPLETE)
    expected = smf.ols("y ~ I(1 * (x > 1.5)) + I(z * math.pi)", COMPLETE).fit()
    assert (model.context, model.imports) == ({"threshold": 1.5}, {"math": math.__name__})
    assert_allclose(pickle.loads(pickle.dumps(model)).predict(COMPLETE), expected.fittedvalues)


def test_function_of_a_whole_column_works_only_in_memory():
    formula = "y ~ I(x / x.max())"
    assert_matches(ols(formula, COMPLETE).summary(), smf.ols(formula, COMPLETE).fit())
    with pytest.raises(ValueError, match=r"I\(x / x.max\(\)\) returns .* depending on the other"):
        ols(formula, to_dask(COMPLETE))


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("y ~ hight", "names 'hight'"),
        ("y ~ np.log(hight)", "NameError.*hight"),
        ("y ~ x +", "is invalid"),
        ("x + z", "must have the form"),
        ("y + z ~ x", "one target"),
        ("site ~ x", "holds text"),
        ("y ~ center(site)", "holds text"),
        ("y ~ C(site, levels=['north', 'south'])", "has the value 'west'"),
        ("y ~ np.log(-x)", "Every row has a missing value"),
        ("y ~ site + np.log(-x)", "Every row has a missing value"),
    ],
)
def test_invalid_formula_raises(formula, message):
    with pytest.raises(ValueError, match=message):
        ols(formula, TABLE)


def test_invalid_family_and_unknown_level_raise():
    with pytest.raises(ValueError, match=r"link of family='gamma'.*got 'inversepower'"):
        glm("x ~ z", TABLE, sm.families.Gamma())
    with pytest.raises(ValueError, match="must be 0 or 1"):
        glm("count ~ z", TABLE, "binomial")
    with pytest.raises(ValueError, match="site has the value 'east'"):
        ols("y ~ site", TABLE).predict(pd.DataFrame({"site": ["east"]}))


def test_folds_and_shared_passes(convert):
    formula, table = "y ~ center(x) + z", TABLE.sample(frac=1, random_state=0, ignore_index=True)
    halves = table[:75], table[75:]
    expected = [ols(formula, train).score(test) for test, train in (halves, halves[::-1])]
    assert_allclose(cross_val_score(FormulaRegression(formula), convert(table), cv=2), expected)
    models = [FormulaRegression(text) for text in (formula, "y ~ site")]
    first, _ = dmlstats.fit_together(models, convert(table))
    assert first.r_squared_ == pytest.approx(smf.ols(formula, table).fit().rsquared)


def test_stored_model_gives_its_stored_results():
    model, predictions, summary = pickle.loads(STORED_PATH.read_bytes())
    assert_allclose(model.predict(TABLE), predictions)
    assert_allclose(model.summary(), summary)
    assert list_pickled_classes(model) == {
        "dmlstats.formula FormulaRegression",
        "dmlstats.linear_model LinearRegression",
    }


def test_formula_with_the_gpu_as_working_device(cuda):
    formula = "y ~ center(x) * site + z"
    expected = ols(formula, TABLE)
    with dask.config.set({"dmlstats.device": "cuda"}):
        actual = ols(formula, TABLE)
        assert_allclose(actual.predict(TABLE), expected.predict(TABLE))
    assert_allclose(actual.coef_, expected.coef_)


@pytest.mark.parametrize("term", ["site.map(len)", "z.map(describe_sign)"])
def test_a_term_has_the_dtype_of_its_values(convert, term):
    def describe_sign(value):
        return "positive" if value > 0 else "negative"

    table = COMPLETE.replace({"site": {"south": "southeast"}})
    model, expected = ols(f"y ~ {term}", convert(table)), smf.ols(f"y ~ {term}", table).fit()
    assert_matches(model.summary(), expected)


def test_a_comparison_makes_false_of_missing_text(convert):
    formula = "y ~ I(site == 'west')"
    assert_allclose(
        ols(formula, convert(TABLE)).summary()["coef"], smf.ols(formula, TABLE).fit().params
    )


def test_a_function_that_needs_many_rows_works_in_memory():
    expected = ols("y ~ quartile", COMPLETE.assign(quartile=pd.qcut(COMPLETE["z"], 4)))
    assert_allclose(ols("y ~ pd.qcut(z, 4)", COMPLETE).coef_, expected.coef_)


@pytest.mark.parametrize("formula", ["y ~ .", "y ~ `0` + `1`", "y ~ `0` + I(`1` + 0)"])
def test_a_column_named_1_is_not_the_intercept(formula):
    table = COMPLETE[["x", "z", "y"]].set_axis([0, 1, "y"], axis=1)
    assert_allclose(ols(formula, table).coef_, ols("y ~ x + z", COMPLETE).coef_)


def test_term_names_are_hypotheses_whatever_their_labels():
    model = ols("y ~ site", COMPLETE.replace({"site": {"south": "s`, =", "west": "w`:"}}))
    assert model.f_test(model.term_names_).statistic == pytest.approx(model.f_statistic_)


def test_inspection_varies_only_the_terms(convert):
    table = COMPLETE[["x", "site", "y"]]
    model = ols("y ~ x * site", table)
    curve = partial_dependence(model, convert(table), "site")
    means = [model.predict(table.assign(site=site)).mean() for site in curve.grid_values[0]]
    assert_allclose(curve.average, [means])
    importances = permutation_importance(model, table, None, random_state=0).importances_mean
    assert importances[0] > 0.5
    assert importances[2] == 0
