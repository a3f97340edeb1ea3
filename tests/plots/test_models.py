"""The plots of fitted models, against statsmodels and scikit-learn."""

import numpy as np
import pandas as pd
import pytest
import sklearn.decomposition
import sklearn.model_selection
import sklearn.pipeline
import statsmodels.api as sm
from numpy.testing import assert_allclose

from dmlstats import linear_model, pipeline, plots
from dmlstats.decomposition import PCA
from dmlstats.linear_model import LinearRegression, Ridge
from dmlstats.model_selection import GridSearchCV
from dmlstats.preprocessing import StandardScaler
from tests.input_formats import make_frame


def get_drawn_intervals(ax):
    """Return the first target's intervals, by the names beside them."""
    names = [tick.get_text() for tick in ax.get_yticklabels()]
    bounds = [path.vertices[:, 0] for path in ax.collections[0].get_paths()]
    return pd.DataFrame(bounds, names)


@pytest.fixture
def problem(rng):
    X = make_frame(rng.normal(size=(200, 3)) * [1, 5, 2])
    return X, X @ [2, -0.3, 0.1] + rng.normal(size=200)


def test_scree_shows_each_ratio_and_the_cumulative_sum(problem):
    shares = sklearn.decomposition.PCA().fit(problem[0]).explained_variance_ratio_
    ax = plots.scree(PCA().fit(problem[0]))
    assert_allclose([bar.get_height() for bar in ax.patches], shares)
    assert_allclose(ax.lines[0].get_ydata(), shares.cumsum())


@pytest.mark.parametrize("library", [pipeline, sklearn.pipeline])
def test_a_pipeline_gives_names_and_intervals(problem, library):
    X, y = problem
    model = library.make_pipeline(StandardScaler(), LinearRegression()).fit(X, y)
    expected = sm.OLS(y, sm.add_constant(X / X.std(ddof=0))).fit().conf_int(0.1)
    ax = plots.coefficients(model, alpha=0.1)
    pd.testing.assert_frame_equal(get_drawn_intervals(ax), expected.loc[["c1", "c2", "c0"]])
    assert "90%" in ax.get_xlabel()


def test_a_glm_has_intervals_unless_it_is_penalized(problem):
    X, labels = problem[0], problem[1] > 0
    expected = sm.Logit(labels, sm.add_constant(X)).fit(disp=False).conf_int()
    actual = get_drawn_intervals(
        plots.coefficients(linear_model.LogisticRegression(C=np.inf).fit(X, labels))
    )
    assert_allclose(actual, expected.loc[actual.index], atol=1e-3)
    ax = plots.coefficients(penalized := linear_model.LogisticRegression().fit(X, labels))
    assert ax.get_xlabel() == "coefficient"
    assert_allclose(ax.lines[0].get_xdata(), np.sort(penalized.coef_[0]))


def test_a_table_gives_its_own_intervals(problem):
    table = LinearRegression().fit(*problem).summary(*problem, cov_type="HC1")
    actual = get_drawn_intervals(plots.coefficients(table))
    assert_allclose(actual.sort_index(), table[["ci_low", "ci_high"]][1:])


@pytest.mark.parametrize("estimator_type", [LinearRegression, Ridge])
def test_each_target_is_a_separate_scatter_series(problem, estimator_type):
    X, y = problem
    model = estimator_type(fit_intercept=False).fit(
        X.rename(columns={"c0": "intercept"}), pd.DataFrame({"up": y, "twice": 2 * y})
    )
    ax = plots.coefficients(model)
    assert [text.get_text() for text in ax.get_legend().get_texts()] == ["up", "twice"]
    assert_allclose([line.get_xdata() for line in ax.lines[:4:2]], np.sort(model.coef_))


def test_of_130_categories_the_most_significant_are_drawn(rng):
    codes = np.concatenate([np.arange(131), rng.integers(0, 6, 3000)])
    X, y = pd.get_dummies(codes, prefix="dest"), 1.0 * (codes == 3) + rng.normal(size=len(codes))
    ax = plots.coefficients(LinearRegression().fit(X.iloc[:, 1:], y), top=1)
    assert list(get_drawn_intervals(ax).index) == ["dest_3"]
    ax = plots.coefficients(ridge := Ridge().fit(X, y))
    assert ax.get_title("right") == "the 30 largest of 131 terms"
    assert_allclose(np.sort(abs(ax.lines[0].get_xdata())), np.sort(abs(ridge.coef_))[-30:])


def test_unidentified_coefficients_are_hollow(problem):
    X, y = problem
    ax = plots.coefficients(LinearRegression().fit(X.assign(twin=X["c0"]), y))
    assert (ax.lines[1].get_fillstyle(), len(ax.lines[1].get_xdata())) == ("none", 2)
    assert ax.get_title("right") == "hollow: not identified"


def test_the_wrong_model_is_named(problem):
    with pytest.raises(TypeError, match=r"fitted linear model.*got PCA"):
        plots.coefficients(PCA().fit(problem[0]))
    with pytest.raises(TypeError, match=r"fitted PCA.*got DataFrame"):
        plots.scree(problem[0])
    with pytest.raises(ValueError, match="not fitted"):
        plots.coefficients(Ridge())
    with pytest.raises(ValueError, match="no column 'coef'"):
        plots.coefficients(problem[0])
    with pytest.raises(ValueError, match="alpha must be"):
        plots.coefficients(Ridge().fit(*problem), alpha=95)


def test_a_search_plots_its_best_model(problem):
    steps = pipeline.make_pipeline(StandardScaler(), LinearRegression())
    search = GridSearchCV(steps, {"linearregression__positive": [True, False]}, cv=2).fit(*problem)
    actual = get_drawn_intervals(plots.coefficients(search))
    assert_allclose(
        actual, search.best_estimator_.summary().loc[actual.index, ["ci_low", "ci_high"]]
    )


@pytest.mark.parametrize("estimator_type", [GridSearchCV, sklearn.model_selection.GridSearchCV])
def test_a_search_plots_its_best_projection(problem, estimator_type):
    X, steps = problem[0], pipeline.make_pipeline(StandardScaler(), PCA())
    options = {"scoring": lambda model, *_: model[-1].n_components_, "cv": 2}
    search = estimator_type(steps, {"pca__n_components": [2, 3]}, **options).fit(X)
    reference = sklearn.decomposition.PCA().fit(
        scaled := ((X - X.mean()) / X.std(ddof=0)).to_numpy()
    )
    heights = [bar.get_height() for bar in plots.scree(search).patches]
    assert_allclose(heights, reference.explained_variance_ratio_)
    ax = plots.density(X, 0, 2, projection=search, bins=4, range=[(-2, 2)] * 2)
    expected = np.histogram2d(*reference.transform(scaled).T[::2], 4, [(-2, 2)] * 2)[0]
    assert_allclose(ax.collections[0].get_array().filled(0).T, expected)


def test_only_a_fit_that_has_no_summary_has_no_intervals(problem, monkeypatch):
    model = LinearRegression(positive=True).fit(*problem)
    assert plots.coefficients(model).get_xlabel() == "coefficient"
    monkeypatch.setattr(LinearRegression, "summary", lambda *_, **__: int("broken"))
    with pytest.raises(ValueError, match="broken"):
        plots.coefficients(model)
