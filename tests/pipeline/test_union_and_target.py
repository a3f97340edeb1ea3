"""`FeatureUnion` and `TransformedTargetRegressor`."""

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn import compose, linear_model, model_selection, pipeline, preprocessing

from dmlstats.compose import TransformedTargetRegressor
from dmlstats.linear_model import Ridge
from dmlstats.model_selection import cross_val_score
from dmlstats.pipeline import FeatureUnion, make_pipeline, make_union
from dmlstats.preprocessing import MaxAbsScaler, OneHotEncoder, StandardScaler
from tests.estimator.estimator_registry import to_dense_array
from tests.input_formats import to_gpu

RNG = np.random.default_rng(0)
X = pd.DataFrame({"a": RNG.integers(0, 3, 40) * 1.0, "b": RNG.integers(1, 4, 40) * 1.0})
Y = np.exp(X @ [0.5, 0.2] + RNG.normal(0, 0.1, 40)).rename("y")
W = RNG.integers(1, 4, 40)


@pytest.mark.parametrize("is_stateful", [False, True])
def test_union_matches_scikit_learn(is_stateful):
    def create_union(union_class, scaler, encoder):
        steps = [("scale", scaler), ("raw", "passthrough"), ("none", "drop"), ("encode", encoder)]
        return union_class(steps, transformer_weights={"scale": 3})

    scaler = preprocessing.StandardScaler() if is_stateful else StandardScaler()
    actual = create_union(FeatureUnion, scaler, OneHotEncoder())
    expected = create_union(
        pipeline.FeatureUnion, preprocessing.StandardScaler(), preprocessing.OneHotEncoder()
    ).fit(X)
    result = actual.fit_transform(X if is_stateful else dd.from_pandas(X, 3))
    assert sparse.issparse(actual.transform(X))
    assert actual["scale"] is scaler
    for output in result, actual.transform(dd.from_pandas(X[["b", "a"]], 3)):
        assert_allclose(to_dense_array(output), expected.transform(X).toarray(), atol=1e-12)
    assert_array_equal(actual.get_feature_names_out(), expected.get_feature_names_out())


def test_union_shares_one_pass_and_passes_names_on(recorded_passes):
    model = make_pipeline(make_union(StandardScaler(), MaxAbsScaler()), Ridge()).fit(X, Y, W)
    assert_allclose(model[0]["standardscaler"].mean_, np.average(X, axis=0, weights=W))
    assert len(recorded_passes[0]) == 2
    assert model[-1].feature_names_in_[-1] == "maxabsscaler__b"


def test_transformed_target_in_every_input_format(input_format):
    features = np.column_stack([X, X**2])
    options = {"func": np.log, "inverse_func": np.exp}
    expected = compose.TransformedTargetRegressor(linear_model.Ridge(), **options).fit(features, Y)
    tables = input_format(features, Y.to_numpy())
    actual = TransformedTargetRegressor(Ridge(), **options).fit(*tables)
    assert_allclose(to_dense_array(actual.predict(tables[0])), expected.predict(features))
    assert actual.score(*tables) == pytest.approx(expected.score(features, Y))


@pytest.mark.parametrize("y", ["y", ["y"], ["y", "z"]])
def test_target_scaler_matches_scikit_learn(y):
    table = X.assign(y=Y, z=Y**2, w=W)
    table = table.drop(columns="z") if "z" not in y else table
    expected = compose.TransformedTargetRegressor(transformer=preprocessing.StandardScaler())
    expected.fit(X, table[y], sample_weight=W)
    actual = TransformedTargetRegressor(transformer=StandardScaler())
    actual.fit(dd.from_pandas(table, 3), y, "w")
    assert_allclose(actual.regressor_.coef_, expected.regressor_.coef_)
    assert_allclose(actual.predict(table), expected.predict(X))


def test_target_is_transformed_inside_pipelines_and_folds():
    options = {"func": lambda y: y**0.5, "inverse_func": lambda y: y**2}
    model = make_pipeline(OneHotEncoder(), TransformedTargetRegressor(Ridge(), **options))
    reference = pipeline.make_pipeline(
        preprocessing.OneHotEncoder(sparse_output=False),
        compose.TransformedTargetRegressor(linear_model.Ridge(), **options),
    )
    expected = model_selection.cross_val_score(reference, X, Y, cv=2)
    for table in X.assign(y=Y), dd.from_pandas(X.assign(y=Y), 3):
        assert_allclose(cross_val_score(model, table, "y", cv=2), expected)


def test_stateful_target_transformer_is_fitted_in_memory_only():
    options = {"transformer": preprocessing.PowerTransformer()}
    expected = compose.TransformedTargetRegressor(**options).fit(X, Y).predict(X)
    model = TransformedTargetRegressor(**options).fit(X.assign(y=Y), "y")
    assert_allclose(model.predict(X), expected)
    assert_allclose(model.predict(dd.from_pandas(X, 3)).compute(), expected)
    with pytest.raises(TypeError, match="PowerTransformer from sklearn, learns from the rows"):
        model.fit(dd.from_pandas(X, 3), Y)


@pytest.mark.parametrize("inverse", [np.sqrt, lambda y: y])
def test_wrong_inverse_warns(inverse):
    with pytest.warns(UserWarning, match="not strictly inverse"):
        TransformedTargetRegressor(func=np.log1p, inverse_func=inverse).fit(X, Y)


def test_transformed_target_stays_on_the_gpu(cuda):
    model = TransformedTargetRegressor(func=np.log, inverse_func=np.exp)
    expected = model.fit(X.to_numpy(), Y).predict(X.to_numpy())
    actual = model.fit(to_gpu(X.to_numpy()), to_gpu(Y.to_numpy())).predict(to_gpu(X.to_numpy()))
    assert cuda.holds(actual)
    assert_allclose(to_dense_array(actual), expected)
