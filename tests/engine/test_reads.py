"""How often lazy data is read."""

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from dask.dataframe.io.parquet.arrow import ArrowDatasetEngine
from numpy.testing import assert_allclose

from dmlstats import stats
from dmlstats.decomposition import PCA
from dmlstats.linear_model import LinearRegression, Ridge
from dmlstats.preprocessing import StandardScaler
from tests.input_formats import make_frame, write_parquet

FUNCTIONS = {
    "mean": lambda X, y: stats.mean(X, weights=abs(y)),
    "var": lambda X, y: stats.var(X),
    "cov": lambda X, y: stats.cov(X),
    "corr": lambda X, y: stats.corr(X),
    "scaler": StandardScaler().fit,
    "PCA": PCA().fit,
    "least squares": LinearRegression().fit,
    "ridge": Ridge().fit,
    "score": lambda X, y: Ridge().fit(np.eye(3), np.ones(3)).score(X, y),
}
READS = []


def read_partition(index):
    READS.append(index)
    return make_frame(np.random.default_rng(index).normal(size=(20, 4)))


@pytest.fixture(params=["array", "frame"])
def counted(request):
    READS.clear()
    if request.param == "frame":
        frame = dd.from_map(read_partition, range(20), meta=make_frame(np.empty((0, 4))))
        return frame[["c0", "c1", "c2"]], frame["c3"]
    array = da.map_blocks(
        lambda block_id: read_partition(block_id[0]).to_numpy(),
        chunks=((20,) * 20, (4,)),
        meta=np.empty((0, 0)),
    )
    return array[:, :3], array[:, 3]


@pytest.fixture
def files_read(monkeypatch):
    """Collect the columns of each read of a Parquet file."""
    reads, original = [], ArrowDatasetEngine._read_table.__func__

    def record_read(engine, path, fs, row_groups, columns, *arguments, **options):
        reads.append(columns)
        return original(engine, path, fs, row_groups, columns, *arguments, **options)

    monkeypatch.setattr(ArrowDatasetEngine, "_read_table", classmethod(record_read))
    return reads


@pytest.mark.parametrize("name", FUNCTIONS)
def test_each_partition_is_read_once(name, counted):
    FUNCTIONS[name](*counted)
    assert sorted(READS) == list(range(20))


def test_transform_and_predict_read_nothing_and_keep_the_partitions(counted):
    X, y = counted
    scaler, pca, ridge = (model.fit(X, y) for model in (StandardScaler(), PCA(2), Ridge()))
    with dask.config.set(scheduler=lambda *_, **__: pytest.fail("A lazy call computed.")):
        results = [scaler.transform(X), pca.inverse_transform(pca.transform(X)), ridge.predict(X)]
    assert len(READS) == 3 * 20
    for result in results:
        assert [len(partition.compute()) for partition in np.ravel(result.to_delayed())] == [
            20
        ] * 20


@pytest.mark.parametrize("is_named", [False, True])
def test_x_and_y_from_one_parquet_table_share_one_read(is_named, tmp_path, rng, files_read):
    table = make_frame(rng.normal(size=(640, 19))).assign(y=rng.normal(size=640))
    frame, features = write_parquet(table, tmp_path, 64), ["c0", "c1", "c2", "c3", "c4"]
    frame, table = frame[frame["c1"] > -1], table[table["c1"] > -1]
    files_read.clear()
    arguments = (frame[[*features, "y"]], "y") if is_named else (frame[features], frame["y"])
    model = LinearRegression().fit(*arguments)
    assert_allclose(model.coef_, LinearRegression().fit(table[features], table["y"]).coef_, 1e-11)
    assert [sorted(columns) for columns in files_read] == [[*features, "y"]] * 64


def test_scoring_reads_only_the_models_columns(tmp_path, rng, files_read):
    table = make_frame(rng.normal(size=(40, 5)))
    model, frame = Ridge().fit(table[["c3", "c1"]], table["c0"]), write_parquet(table, tmp_path, 4)
    assert model.score(frame, "c0") == pytest.approx(model.score(table, "c0"))
    assert [sorted(columns) for columns in files_read] == [["c0", "c1", "c3"]] * 4


def test_arrays_from_files_that_dask_merged_are_still_paired(tmp_path, rng):
    table = make_frame(rng.normal(size=(640, 20)))
    frame = write_parquet(table, tmp_path, 64)
    X, y = frame[["c0", "c1", "c2", "c3", "c4"]].to_dask_array(), frame["c9"].to_dask_array()
    expected = LinearRegression().fit(table.iloc[:, :5], table["c9"])
    assert_allclose(LinearRegression().fit(X, y).coef_, expected.coef_, 1e-11)


def test_predictions_can_be_assigned_to_their_frame(tmp_path, rng):
    table = make_frame(rng.normal(size=(640, 20)))
    model, frame = Ridge().fit(table[["c3"]], table["c0"]), write_parquet(table, tmp_path, 16)
    assigned = frame.assign(predicted=model.predict(frame))[["c0", "predicted"]].compute()
    expected = pd.DataFrame({"c0": table["c0"], "predicted": model.predict(table)})
    pd.testing.assert_frame_equal(assigned.reset_index(drop=True), expected)
