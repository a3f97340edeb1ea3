"""The lazy predictions of `cross_val_predict` use the folds of its fits."""

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from dmlstats.linear_model import FixedEffectsRegression, LinearRegression
from dmlstats.metrics import r2_score
from dmlstats.model_selection import KFold, cross_val_predict

TABLE = pd.DataFrame(np.random.default_rng(0).normal(size=(80, 6)), columns=[*"abcdxy"])
TABLE = TABLE.assign(row=TABLE.index, key=TABLE.index % 7)
FOLDS = KFold(3, shuffle=True, random_state=0)


@pytest.fixture(autouse=True)
def use_synchronous_scheduler():
    with dask.config.set(scheduler="sync"):
        yield


def test_selected_columns_of_small_files_keep_their_partitions(tmp_path):
    dd.from_pandas(TABLE, 8).to_parquet(tmp_path)
    frame = dd.read_parquet(tmp_path)[["x", "y"]]
    assert (frame + 1).optimize().npartitions < 8
    expected = cross_val_predict(LinearRegression(), TABLE[["x", "y"]], "y", cv=FOLDS)
    actual = cross_val_predict(LinearRegression(), frame, "y", cv=FOLDS)
    assert_allclose(actual.compute(), expected)
    assert_allclose(frame.assign(p=actual).compute()["p"].sort_index(), expected)
    assert r2_score(frame["y"], actual) == pytest.approx(r2_score(TABLE["y"], expected))


def test_predictions_for_shuffled_files_pair_with_their_target(tmp_path):
    dd.from_pandas(TABLE.assign(y=2 * TABLE["x"]), 8).to_parquet(tmp_path)
    lookup = dd.from_pandas(pd.DataFrame({"key": range(7)}), 2)
    frame = dd.read_parquet(tmp_path).merge(lookup, broadcast=False, shuffle_method="tasks")
    predictions = cross_val_predict(LinearRegression(), frame[["x", "y"]], "y", cv=FOLDS)
    assert_allclose(np.sort(predictions.compute()), np.sort(2 * TABLE["x"]))
    assert r2_score(frame["y"], predictions) == pytest.approx(1)


def test_no_row_of_a_shuffled_frame_is_predicted_by_a_model_fitted_to_it():
    frame, model = dd.from_pandas(TABLE, 3), FixedEffectsRegression("row")
    shuffled = frame.shuffle("key", shuffle_method="tasks")[["row", "y"]]
    # A level that the fit did not have gives NaN.
    assert cross_val_predict(model, shuffled, "y", cv=FOLDS).compute().isna().all()
    with pytest.raises(ValueError, match="shuffle through disk"):
        cross_val_predict(model, frame.shuffle("key")[["row", "y"]], "y", cv=FOLDS)
