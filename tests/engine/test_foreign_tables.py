"""Polars and Arrow tables in memory, xarray arrays, dicts, `StringDType` and unsupported types."""

from pathlib import Path

import dask
import dask.array as da
import dask.bag
import narwhals
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.dataset as ds
import pytest
import xarray as xr
from numpy.dtypes import StringDType
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.preprocessing import FunctionTransformer

from dmlstats import metrics, stats
from dmlstats.compose import make_column_transformer
from dmlstats.impute import SimpleImputer
from dmlstats.linear_model import LinearRegression, Ridge
from dmlstats.model_selection import GridSearchCV, GroupKFold, cross_val_score, train_test_split
from dmlstats.naive_bayes import GaussianNB
from dmlstats.pipeline import make_pipeline
from dmlstats.preprocessing import LabelEncoder, OneHotEncoder

FRAME = pd.DataFrame(
    {"x": np.arange(12.0) ** 2, "city": ["oslo", "riga", "bern"] * 4, "y": np.arange(12.0)}
)


def create_pipeline():
    encoder = make_column_transformer((OneHotEncoder(), ["city"]), (SimpleImputer(), ["x"]))
    return make_pipeline(encoder, Ridge())


@pytest.mark.parametrize(
    "convert", [pl.from_pandas, pa.table, lambda frame: pa.table(pl.from_pandas(frame))]
)
def test_splits_keep_the_type_and_columns_can_be_named(convert):
    table = convert(FRAME)
    expected = train_test_split(FRAME, random_state=0, stratify="city")[0]
    X, _, city, _ = train_test_split(table, table["city"], random_state=0, stratify="city")
    assert (type(X), type(city), X.schema) == (type(table), type(table["city"]), table.schema)
    assert np.asarray(X["y"]).tolist() == expected["y"].tolist()
    assert np.asarray(city).tolist() == expected["city"].tolist()
    options = {"y": "y", "groups": "city", "cv": GroupKFold(3)}
    expected_scores = cross_val_score(Ridge(), FRAME, **options)
    for scoring in None, lambda model, X, y: model.score(X, y):
        assert_allclose(
            cross_val_score(Ridge(), table, scoring=scoring, **options), expected_scores
        )


@pytest.mark.parametrize(
    ("convert", "table_type"),
    [
        (pl.from_pandas, pl.DataFrame),
        (lambda frame: pl.from_pandas(frame).lazy(), pl.DataFrame),
        (pa.table, pa.Table),
    ],
)
def test_a_function_gets_and_returns_the_callers_type(convert, table_type):
    def add_root(table):
        assert type(table) is table_type
        frame = narwhals.from_native(table)
        return frame.select("x", root=narwhals.col("x").sqrt()).to_native()

    table = convert(FRAME)
    model = make_pipeline(FunctionTransformer(add_root), LinearRegression()).fit(table, "y")
    assert_allclose(model[-1].coef_, [0, 1], atol=1e-12)
    assert type(model[:-1].transform(table)) is type(table)
    assert_allclose(model.predict({"x": 9.0, "city": "oslo"}), [3])
    search = GridSearchCV(model, {}, cv=2, scoring=lambda model, X, y: model.score(X, y))
    assert search.fit(table, "y").best_score_ == pytest.approx(1)


def test_narwhals_frames_are_unwrapped():
    assert stats.mean(narwhals.from_native(pl.LazyFrame({"x": [1, 2]})))["x"] == 1.5


def test_an_xarray_array_stays_lazy():
    values = np.random.default_rng(0).normal(size=(40, 2))
    X = xr.DataArray(da.from_array(values, (10, 2)), dims=["sample", "feature"])
    model = LinearRegression().fit(X, 3 * X[:, 0])
    assert_allclose(model.coef_, [3, 0], atol=1e-12)
    with dask.config.set(scheduler=lambda *_, **__: pytest.fail("computed")):
        predictions, (train, _) = model.predict(X), train_test_split(X, shuffle=False)
    assert_allclose(predictions.compute(), 3 * values[:, 0])
    assert_array_equal(train.compute(), values[:30])


def test_a_dict_is_one_row_or_columns():
    model = create_pipeline().fit(FRAME, "y")
    expected = model.predict(FRAME.assign(x=FRAME["x"].where(FRAME.index != 2)))
    assert_allclose(model.predict({"city": "riga", "x": 1, "note": "unused"}), expected[1:2])
    assert_allclose(model.predict({"city": "bern", "x": None}), expected[2:3])
    assert_allclose(model.predict({"city": ["oslo", "riga"], "x": [0, 1]}), expected[:2])
    with pytest.raises(ValueError, match="lacks 'x'"):
        model.predict({"city": "riga"})
    with pytest.raises(ValueError, match="columns of equal length"):
        model.predict({"city": ["riga"], "x": [1, 2]})


@pytest.mark.parametrize("convert", [np.asarray, lambda array: da.from_array(array, 5)])
def test_variable_width_strings_are_labels(convert):
    labels = convert(np.array(FRAME["city"].tolist(), StringDType()))
    X = convert((FRAME.index.to_numpy() % 3 + FRAME["y"].to_numpy() / 100)[:, None])
    predictions = GaussianNB().fit(X, labels).predict(X)
    assert metrics.accuracy_score(labels, predictions) == 1
    assert np.asarray(LabelEncoder().fit_transform(labels)).tolist() == [1, 2, 0] * 4
    encoded = OneHotEncoder(sparse_output=False).fit_transform(labels[:, None])
    assert_array_equal(encoded, pd.get_dummies(FRAME["city"]))
    test = np.asarray(train_test_split(labels, test_size=3, stratify=labels)[1])
    assert (sorted(test), test.dtype) == (["bern", "oslo", "riga"], StringDType())
    for missing in None, np.nan:
        gaps = convert(np.array(["a", missing, "a"], StringDType(na_object=missing)))
        assert stats.value_counts(gaps).to_dict() == {"a": 2}


@pytest.mark.parametrize(
    ("X", "message"),
    [
        ((row for row in [[1]]), r"generator\. Convert it with list"),
        ({1, 2}, r"set\. Convert it with list"),
        (Path("rows.csv"), r"Path\. Open it with dask"),
        (object(), r"object\. Convert it with numpy"),
        (dask.bag.range(3, 1), r"dask\.Bag\. .*to_dataframe"),
        (dask.delayed(np.ones)(3), r"dask\.Delayed\. .*from_delayed"),
        (xr.Dataset({"x": ("row", [1])}), r"xarray\.Dataset\. .*to_dask_dataframe"),
        (pa.table(FRAME).to_reader(), r"pyarrow\.RecordBatchReader\. .*read_all"),
        (ds.dataset(pa.table(FRAME)).scanner(), r"pyarrow\.Scanner\. Pass the dataset"),
        (FRAME.groupby("city"), r"pandas\.DataFrameGroupBy\. .*by="),
        (pl.col("x"), r"polars\.Expr\. Pass a column's name"),
    ],
)
def test_an_unsupported_type_is_named_with_its_conversion(X, message):
    for call in stats.mean, lambda X: Ridge().fit(X, [1]), train_test_split:
        with pytest.raises(TypeError, match=f"X has the unsupported type .*{message}"):
            call(X)
