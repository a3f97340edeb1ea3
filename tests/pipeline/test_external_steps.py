"""Steps from scikit-learn and from users: fitted in memory, and stateless or frozen on Dask."""

import pickle

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import sklearn
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import compose, linear_model, model_selection, neighbors, pipeline, preprocessing
from sklearn.base import BaseEstimator, TransformerMixin, clone
from sklearn.feature_extraction.text import HashingVectorizer, TfidfVectorizer
from sklearn.feature_selection import SelectKBest, f_regression
from sklearn.frozen import FrozenEstimator
from sklearn.model_selection import KFold
from sklearn.preprocessing import FunctionTransformer
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor
from sklearn.utils.validation import validate_data

import dmlstats
from dmlstats.compose import make_column_transformer
from dmlstats.linear_model import LinearRegression, PoissonRegressor, Ridge
from dmlstats.model_selection import GridSearchCV, cross_val_score
from dmlstats.pipeline import make_pipeline
from dmlstats.preprocessing import OneHotEncoder, StandardScaler
from tests.estimator.estimator_registry import to_dense_array

RNG = np.random.default_rng(0)
TABLE = pd.DataFrame(
    {
        "width": RNG.random(60),
        "depth": RNG.random(60),
        "site": RNG.choice(["north", "south", "west"], 60),
        "note": RNG.choice(["pump leak", "valve stuck", "pump ok"], 60),
        "y": RNG.normal(size=60),
        "w": RNG.integers(1, 5, 60),
    },
    index=np.arange(60) * 3,
)
NUMBERS, Y, W = TABLE[["width", "depth"]], TABLE["y"], TABLE["w"]


def to_dask(table):
    return dd.from_pandas(table, 3)


@pytest.fixture(params=["memory", "dask"])
def convert(request):
    return to_dask if request.param == "dask" else lambda table: table


class CustomStep(TransformerMixin, BaseEstimator):
    """Its fit calls `learn(self, X, y)`."""

    def __init__(self, learn=None):
        self.learn = learn

    def fit(self, X, y=None):
        if self.learn:
            self.learn(self, X, y)
        return self

    def transform(self, X):
        return (X["width"] * X["depth"]).to_frame("area")


class LazyCenterer(CustomStep):
    def transform(self, X):
        return X - vars(self).setdefault("mean", X.mean())


def test_stateful_steps_give_scikit_learns_model_and_then_predict_lazily():
    def create_model(make_pipeline, make_columns, scaler, last):
        columns = make_columns(
            (preprocessing.TargetEncoder(cv=KFold(3)), ["site"]),
            (TfidfVectorizer(), "note"),
            (scaler, ["width", "depth"]),
        )
        return make_pipeline(columns, SelectKBest(f_regression, k=4), last)

    actual = create_model(make_pipeline, make_column_transformer, StandardScaler(), Ridge())
    expected = create_model(
        pipeline.make_pipeline, compose.make_column_transformer, preprocessing.StandardScaler(),
        linear_model.Ridge(),
    )  # fmt: skip
    X = TABLE.drop(columns="y")
    actual = pickle.loads(pickle.dumps(actual.fit(TABLE, "y")))
    assert_allclose(actual[-1].coef_, expected.fit(X, Y)[-1].coef_)
    assert_allclose(actual.predict(TABLE.iloc[:, ::-1]), expected.predict(X))
    assert_allclose(actual.predict(to_dask(TABLE)).compute(), expected.predict(X))
    for table in TABLE, to_dask(TABLE):
        assert actual.score(table, "y") == pytest.approx(expected.score(X, Y))
    assert_allclose(
        cross_val_score(actual, TABLE, "y", cv=2),
        model_selection.cross_val_score(expected, X, Y, cv=2),
    )


def test_names_and_weights_pass_through_an_external_step():
    selector = SelectKBest(f_regression, k=1)
    model = make_pipeline(StandardScaler(), selector, LinearRegression())
    model.fit(TABLE[["width", "depth", "y", "w"]], "y", "w")
    assert_allclose(model[0].mean_, np.average(NUMBERS, axis=0, weights=W))
    assert model.summary().index[1:].tolist() == NUMBERS.columns[selector.get_support()].tolist()
    expected = linear_model.LinearRegression().fit(model[:-1].transform(NUMBERS), Y, W)
    assert_allclose(model[-1].coef_, expected.coef_)


def test_columns_are_selected_by_name_after_a_step_that_returns_an_array():
    columns = make_column_transformer((FunctionTransformer(lambda X: 2 * X), ["depth"]))
    model = make_pipeline(StandardScaler(), columns, LinearRegression()).fit(NUMBERS, Y)
    assert model.summary().index[1:].tolist() == ["functiontransformer__depth"]
    assert_allclose(model[:-1].transform(NUMBERS), 2 * preprocessing.scale(NUMBERS[["depth"]]))


def test_model_without_weights_rejects_them():
    model = make_pipeline(StandardScaler(), neighbors.KNeighborsRegressor())
    with pytest.raises(TypeError, match="sample_weight"):
        model.fit(NUMBERS, Y, W)
    assert not hasattr(model[0], "mean_")


def test_function_in_memory_gets_the_index():
    step = FunctionTransformer(lambda X: X.assign(row=X.index))
    for model in make_pipeline(step, "passthrough"), make_column_transformer((step, ["width"])):
        assert_array_equal(np.asarray(model.fit_transform(NUMBERS))[:, -1], TABLE.index)


@pytest.mark.parametrize(
    "learn",
    [
        None,
        lambda step, X, y: vars(step).update(columns_=list(X.columns), count_=X.shape[1]),
        lambda step, X, y: vars(step).update(is_fitted_=validate_data(step, X) is not None),
    ],
)
def test_untagged_stateless_step(convert, learn):
    y = 7 * TABLE["width"] * TABLE["depth"]
    model = make_pipeline(CustomStep(learn), LinearRegression()).fit(convert(NUMBERS), convert(y))
    assert model.summary().loc["area", "coef"] == pytest.approx(7)
    assert_allclose(to_dense_array(model.predict(convert(NUMBERS))), y)


@pytest.mark.parametrize(
    "step",
    [
        CustomStep(lambda step, X, y: setattr(step, "mean_", X.mean())),
        CustomStep(lambda step, X, y: setattr(step, "rows_", X)),
        CustomStep(lambda step, X, y: y is None or setattr(step, "mean_", y.mean())),
        CustomStep(lambda step, X, y: setattr(step, "ids_", [c for c in X if X[c].nunique() > 50])),
        CustomStep(lambda step, X, y: len(X) > 1 and setattr(step, "mean_", X.mean())),
        LazyCenterer(),
        preprocessing.QuantileTransformer(),
        DecisionTreeRegressor(),
    ],
)
def test_stateful_step_on_dask_raises(step):
    with pytest.raises(TypeError, match=r"learns from the rows.*FrozenEstimator"):
        make_pipeline(StandardScaler().set_output(transform="pandas"), step).fit(
            to_dask(NUMBERS), to_dask(Y)
        )


def test_scalar_specifier_passes_one_column(convert):
    vectorizer, length = HashingVectorizer(n_features=8), FunctionTransformer(lambda s: s.str.len())
    lowercase = make_pipeline(FunctionTransformer(lambda s: s.str.lower()), clone(vectorizer))
    columns = make_column_transformer(
        (vectorizer, "note"), (length, "site"), (lowercase, 3), (StandardScaler(), "width")
    )
    hashed = vectorizer.transform(TABLE["note"]).toarray()
    expected = [hashed, TABLE["site"].str.len(), hashed, preprocessing.scale(TABLE["width"])]
    actual = to_dense_array(columns.fit_transform(convert(TABLE)))
    assert_allclose(actual, np.column_stack(expected))


def test_series_of_texts(convert):
    vectorizer = HashingVectorizer(n_features=8)
    model = make_pipeline(vectorizer, Ridge()).fit(convert(TABLE["note"]), convert(Y))
    hashed = vectorizer.transform(TABLE["note"]).toarray()
    expected = linear_model.Ridge().fit(hashed, Y).predict(hashed)
    assert_allclose(to_dense_array(model.predict(convert(TABLE["note"]))), expected)
    assert_allclose(model.predict(TABLE["note"].tolist()), expected)


def test_column_count_comes_from_all_partitions(convert):
    routes = pd.DataFrame({"route": ["AMS-OSL"] * 4 + ["OSL-RIX", "RIX-AMS-OSL"]})
    splitter = FunctionTransformer(lambda X: X["route"].str.split("-", expand=True))
    expected = preprocessing.OneHotEncoder().fit_transform(splitter.transform(routes)).toarray()
    model = make_pipeline(splitter, OneHotEncoder())
    assert_array_equal(to_dense_array(model.fit_transform(convert(routes))), expected)
    assert_array_equal(to_dense_array(model.transform(to_dask(routes))), expected)


def test_columns_that_differ_between_partitions_raise():
    sites = to_dask(pd.DataFrame({"site": list("aabbcc")}))
    with pytest.raises(ValueError, match="same columns for any rows"):
        make_pipeline(FunctionTransformer(pd.get_dummies), StandardScaler()).fit(sites)


def test_frozen_classifier_scores_a_table_on_workers(on_cluster):
    X, labels = TABLE[["site", "width"]], TABLE["note"]
    encoder = compose.make_column_transformer(
        (preprocessing.OneHotEncoder(), ["site"]), remainder="passthrough"
    )
    fitted = pipeline.make_pipeline(encoder, DecisionTreeClassifier(max_depth=3)).fit(X, labels)
    model, table = make_pipeline(FrozenEstimator(fitted)), to_dask(TABLE)
    predictions = model.predict(table).compute()
    assert predictions.index.equals(TABLE.index)
    assert_array_equal(predictions, fitted.predict(X))
    probabilities = model.fit(to_dask(X)).predict_proba(table).compute()
    assert_array_equal(probabilities.columns, fitted.classes_)
    assert_allclose(probabilities, fitted.predict_proba(X))
    assert model.score(table.persist(), "note", "w") == pytest.approx(fitted.score(X, labels, W))


def test_frozen_regressor_follows_fitted_steps():
    scaled, targets = preprocessing.scale(NUMBERS), TABLE[["y", "w"]]
    tree = DecisionTreeRegressor(max_depth=3).fit(scaled, targets)
    model = make_pipeline(StandardScaler(), FrozenEstimator(tree)).fit(to_dask(NUMBERS))
    assert_allclose(model.predict(to_dask(NUMBERS)).compute(), tree.predict(scaled))
    assert model.score(to_dask(TABLE), ["y", "w"]) == pytest.approx(tree.score(scaled, targets))
    frozen = FrozenEstimator(linear_model.PoissonRegressor().fit(NUMBERS, W))
    with pytest.raises(TypeError, match=r"PoissonRegressor\.score needs all the rows"):
        make_pipeline(frozen).score(to_dask(TABLE), "w")


def test_step_arguments_reach_only_their_step(convert):
    table = TABLE[["width", "depth", "w"]].assign(count=W % 3, log_years=Y / 4)
    model = make_pipeline(StandardScaler(), PoissonRegressor(tol=1e-10)).fit(
        convert(table), "count",
        poissonregressor__sample_weight="w", poissonregressor__offset="log_years",
    )  # fmt: skip
    assert_allclose(model[0].mean_, NUMBERS.mean())
    scaled = preprocessing.scale(NUMBERS)
    expected = clone(model[-1]).fit(scaled, table["count"], W, offset=table["log_years"])
    assert_allclose(
        to_dense_array(model.predict(convert(table))), expected.predict(scaled, table["log_years"])
    )
    with pytest.raises(ValueError, match="does not accept the ridge__sample_weight parameter"):
        model.fit(convert(table), "count", ridge__sample_weight="w")


def test_weight_alias_is_routed(convert):
    with sklearn.config_context(enable_metadata_routing=True):
        model = make_pipeline(
            StandardScaler().set_fit_request(sample_weight="exposure"),
            Ridge().set_fit_request(sample_weight=False),
        ).fit(convert(NUMBERS), convert(Y), exposure=convert(W))
    assert_allclose(model[0].mean_, np.average(NUMBERS, axis=0, weights=W))
    assert_allclose(model[1].coef_, linear_model.Ridge().fit(model[0].transform(NUMBERS), Y).coef_)


def test_search_as_last_step(convert):
    search = GridSearchCV(Ridge(), {"alpha": [1e-9, 1e3]}, cv=2)
    y = NUMBERS @ [1, 2]
    model = make_pipeline(StandardScaler(), search).fit(convert(NUMBERS), convert(y))
    assert_allclose(to_dense_array(model.predict(convert(NUMBERS))), y, atol=1e-8)


def test_overridden_transform_is_called(convert):
    class DoubledScaler(StandardScaler):
        def transform(self, X):
            return 2 * super().transform(X)

    result = make_pipeline(DoubledScaler(), "passthrough").fit_transform(convert(NUMBERS))
    assert_allclose(to_dense_array(result), 2 * preprocessing.scale(NUMBERS))


def test_memory_caches_a_transformers_fit(tmp_path):
    model = make_pipeline(preprocessing.QuantileTransformer(n_quantiles=5), Ridge())
    expected = clone(model).fit(NUMBERS, Y, W).predict(NUMBERS)
    model.set_params(memory=str(tmp_path))
    assert_allclose(model.fit(NUMBERS, Y, W).predict(NUMBERS), expected)
    assert len(list(tmp_path.rglob("output.pkl"))) == 1


def test_fit_together_accepts_a_stateful_step():
    model = make_pipeline(preprocessing.QuantileTransformer(n_quantiles=5), Ridge())
    fitted, scaler = dmlstats.fit_together([clone(model), StandardScaler()], NUMBERS, Y)
    assert_allclose(fitted.predict(NUMBERS), model.fit(NUMBERS, Y).predict(NUMBERS))
    assert_allclose(scaler.mean_, NUMBERS.mean())
