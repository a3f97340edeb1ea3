"""Pairing of columns by label, and of rows by position."""

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose

from dmlstats import stats
from dmlstats.linear_model import LinearRegression
from dmlstats.metrics import r2_score
from dmlstats.neighbors import KNeighborsRegressor


@pytest.fixture
def merged(rng):
    table = pd.DataFrame(rng.normal(size=(600, 2)), columns=["a", "b"])
    table = table.assign(y=table["a"] + 2 * table["b"], k=rng.integers(0, 40, 600))
    other = dd.from_pandas(pd.DataFrame({"k": np.arange(40), "z": 0.0}), 3)
    return dd.from_pandas(table, 6).merge(other, on="k", broadcast=False)


def test_frames_stay_paired_after_a_shuffle(merged):
    X = merged[["a", "b"]]
    for features in (X, X.repartition(npartitions=2)):
        assert_allclose(LinearRegression().fit(features, merged["y"]).coef_, [1, 2])
    values = merged[["a", "b", "y"]].values
    assert_allclose(LinearRegression().fit(values[:, :2], values[:, 2]).coef_, [1, 2])


def test_arrays_that_are_shuffled_separately_are_rejected(merged):
    for y in (merged["y"], merged["y"].values):
        with pytest.raises(ValueError, match="Rows cannot be paired"):
            LinearRegression().fit(merged[["a", "b"]].values, y)


@pytest.mark.parametrize("labels", [[10, 20, 30], [("x", "a"), ("x", "b"), ("t", "y")]])
def test_any_label_names_a_column(labels, rng):
    X = rng.normal(size=(9, 2))
    frame = pd.DataFrame(np.column_stack([X, X @ [1, 2]]), columns=pd.Index(labels))
    assert_allclose(LinearRegression().fit(frame, labels[2]).coef_, [1, 2])
    assert_allclose(LinearRegression().fit(frame, labels[2:]).coef_, [[1, 2]])
    with pytest.raises(ValueError, match="y names column 't'"):
        LinearRegression().fit(frame, "t")


@pytest.mark.parametrize("is_encoded", [False, True])
def test_text_in_arrow_views_is_named_or_grouped_by(is_encoded):
    text = pa.array(["u", "v", "u"], pa.string_view())
    table = pa.table({"a": [1.0, 2, 5], "s": text.dictionary_encode() if is_encoded else text})
    with pytest.raises(ValueError, match="column 's' holds text, such as 'u'"):
        stats.mean(table)
    assert stats.mean(table, by="s")["a"].to_dict() == {"u": 3, "v": 2}


@pytest.mark.parametrize("method", ["shuffle", "merge", "set_index"])
@pytest.mark.parametrize("model", [LinearRegression(), KNeighborsRegressor(1)])
def test_predictions_for_shuffled_rows_are_paired_with_their_targets(model, method, rng):
    table = pd.DataFrame({"a": rng.normal(size=800), "key": rng.integers(0, 20, 800)})
    table["y"], keys = 2 * table["a"], pd.DataFrame({"key": range(20), "other": 1})
    frame = dd.from_map(lambda i: table[i::8], range(8), meta=table[:0])
    model.fit(frame[["a", "y"]], "y")
    if method == "merge":
        frame = frame.merge(dd.from_pandas(keys, 4), on="key", broadcast=False)
    else:
        frame = getattr(frame, method)("key")
    assert r2_score(frame["y"], model.predict(frame)) == pytest.approx(1)
    assert model.score(frame, "y") == pytest.approx(1)
    assigned = frame.assign(p=model.predict(frame))[["p", "y"]].compute()
    assert assigned["p"].to_numpy() == pytest.approx(assigned["y"].to_numpy())
