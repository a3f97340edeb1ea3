"""Partial dependence does not interpolate between the levels of an encoded integer column."""

import numpy as np
import pandas as pd
import pytest
import sklearn.compose
import sklearn.pipeline
import sklearn.preprocessing
from numpy.testing import assert_allclose, assert_array_equal

from dmlstats.compose import make_column_transformer
from dmlstats.impute import SimpleImputer
from dmlstats.inspection import partial_dependence
from dmlstats.linear_model import LinearRegression
from dmlstats.model_selection import GridSearchCV
from dmlstats.pipeline import make_pipeline
from dmlstats.preprocessing import OneHotEncoder, StandardScaler
from tests.input_formats import make_dask_frame

STORES = np.arange(12) ** 2


def create_model(encoder, columns, *earlier_steps):
    encode = make_column_transformer((encoder, columns), remainder="passthrough")
    return make_pipeline(*earlier_steps, encode, LinearRegression())


ENCODER = OneHotEncoder(handle_unknown="ignore")
REORDER = make_column_transformer(("passthrough", ["store"]), (StandardScaler(), ["x"]))
MODELS = {
    "direct": create_model(ENCODER, ["store"]),
    "after an imputer": create_model(make_pipeline(SimpleImputer(), ENCODER), ["store"]),
    "after reordering": create_model(ENCODER, [0], REORDER),
    "in a search": GridSearchCV(create_model(ENCODER, ["store"]), {}, cv=2),
    "scikit-learn's": sklearn.pipeline.make_pipeline(
        sklearn.compose.make_column_transformer(
            (sklearn.preprocessing.OneHotEncoder(), ["store"]), remainder="passthrough"
        ),
        LinearRegression(),
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_an_encoded_column_has_its_levels_as_the_grid(name, rng):
    X = pd.DataFrame({"x": rng.normal(size=120), "store": np.tile(STORES, 10)})
    model = MODELS[name].fit(X, X.x + np.sin(X.store))
    by_x, by_store = partial_dependence(
        model, make_dask_frame((50, 70), X), ["x", "store"], grid_resolution=5, joint=False
    )
    assert len(by_x.grid_values[0]) == 5
    assert_array_equal(by_store.grid_values[0], STORES)
    assert_allclose(by_store.average[0], X.x.mean() + np.sin(STORES), atol=1e-6)
