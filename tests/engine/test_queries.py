"""Polars, Arrow and DuckDB queries: batches, snapshots, row order and the type of results."""

import gc
import pickle

import dask
import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq
import pytest
import sklearn.linear_model
from numpy.testing import assert_allclose, assert_array_equal

from dmlstats import metrics, stats
from dmlstats._engine.graph.row_order import has_shuffle_mark
from dmlstats._engine.inputs import table_sources
from dmlstats._engine.inputs.table_types import as_table
from dmlstats.cluster import KMeans
from dmlstats.compose import make_column_transformer
from dmlstats.linear_model import LinearRegression, LogisticRegression, Ridge
from dmlstats.model_selection import KFold, cross_val_score, train_test_split
from dmlstats.neighbors import NearestNeighbors
from dmlstats.pipeline import make_pipeline
from dmlstats.preprocessing import OneHotEncoder, StandardScaler

ROW_COUNT = 300
FEATURES = ["a", "b"]


def create_frame():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(ROW_COUNT, 2)), columns=FEATURES)
    y = frame @ [2, -1] + rng.normal(size=ROW_COUNT)
    # The last city is missing from the first batches.
    city = np.where(frame.index < 200, rng.choice(["oslo", "riga"], ROW_COUNT), "bern")
    return frame.assign(y=y, id=np.arange(ROW_COUNT), city=city)


FRAME = create_frame()
REFERENCE = sklearn.linear_model.LinearRegression().fit(FRAME[FEATURES], FRAME["y"])
MODEL = LinearRegression().fit(FRAME[FEATURES], FRAME["y"])


@pytest.fixture(autouse=True)
def use_small_batches(monkeypatch):
    for name, size in (
        ("_MIN_BATCH_SIZE", 100),
        ("_MIN_PARTITION_SIZE", 200),
        ("_MAX_BATCH_SIZE", 350),
    ):
        monkeypatch.setattr(table_sources, name, size)


@pytest.fixture(params=["Polars", "Arrow", "DuckDB"])
def open_query(request, tmp_path):
    """Return a function that opens some columns of `FRAME` from a Parquet file."""
    connection = duckdb.connect()

    def open_columns(*columns):
        path = str(tmp_path / f"{'-'.join(columns)}.parquet")
        FRAME[[*(columns or FRAME)]].to_parquet(path, row_group_size=40 + 7 * len(columns))
        readers = {
            "Polars": pl.scan_parquet,
            "Arrow": ds.dataset,
            "DuckDB": connection.read_parquet,
        }
        return readers[request.param](path)

    open_columns.result_type = pl.LazyFrame if request.param == "Polars" else ds.Dataset
    return open_columns


@pytest.fixture
def forbid_snapshots(monkeypatch):
    monkeypatch.setattr(
        table_sources.TableSource, "get_snapshot", lambda _: pytest.fail("snapshot")
    )


def collect(result):
    return (result.collect() if isinstance(result, pl.LazyFrame) else result.to_table()).to_pandas()


@pytest.mark.usefixtures("forbid_snapshots")
def test_statistics_fits_and_predictions_read_only_batches(open_query):
    expected = FRAME[["a", "city"]].groupby("city").median()
    assert_allclose(stats.median(open_query("a", "city"), by="city"), expected)
    for X, y in (open_query("a", "b", "y"), "y"), (open_query("a", "b"), FRAME["y"]):
        assert_allclose(LinearRegression().fit(X, y).coef_, REFERENCE.coef_)
    predictions = MODEL.predict(open_query())
    assert isinstance(predictions, open_query.result_type)
    assert_allclose(collect(predictions)["y"], REFERENCE.predict(FRAME[FEATURES]))
    score = metrics.r2_score(open_query("y"), predictions)
    assert score == pytest.approx(REFERENCE.score(FRAME[FEATURES], FRAME["y"]))


def test_separate_queries_with_other_batches_are_paired(open_query):
    model = LinearRegression().fit(open_query("a", "b"), open_query("y"))
    assert model.coef_.shape == (2,)
    assert_allclose(model.coef_, REFERENCE.coef_)


@pytest.mark.parametrize("length", [ROW_COUNT - 1, ROW_COUNT + 1])
def test_unequal_row_counts_are_rejected(open_query, length):
    for y in np.ones(length), pl.LazyFrame({"y": np.ones(length)}):
        with pytest.raises(ValueError, match=f"X has {ROW_COUNT} rows, but y has {length}"):
            LinearRegression().fit(open_query("a", "b"), y)


@pytest.mark.parametrize("uses_cluster", [False, True])
def test_iterative_fits_folds_and_splits_match_memory(open_query, uses_cluster, request):
    if uses_cluster:
        request.getfixturevalue("on_cluster")
    model = KMeans(2, init=np.eye(2), n_init=1)
    expected = model.fit_predict(FRAME[FEATURES])
    assert_array_equal(collect(model.fit_predict(open_query(*FEATURES)))["cluster"], expected)
    assert not hasattr(pickle.loads(pickle.dumps(model)), "labels_")
    scores = cross_val_score(Ridge(), open_query("a", "b", "y"), "y", cv=3)
    assert_allclose(scores, cross_val_score(Ridge(), FRAME[FEATURES], FRAME["y"], cv=3))
    subsets = train_test_split(open_query(), random_state=0, stratify="city")
    gc.collect()
    for subset, rows in zip(
        subsets, train_test_split(FRAME, random_state=0, stratify="city"), strict=True
    ):
        assert isinstance(subset, open_query.result_type)
        assert has_shuffle_mark(as_table(subset, "X"))
        pd.testing.assert_frame_equal(collect(subset), rows.sort_index(ignore_index=True))


def test_a_pipeline_encodes_categories_that_differ_between_batches():
    encoder = make_column_transformer((OneHotEncoder(), ["city"]), (StandardScaler(), FEATURES))
    model = make_pipeline(encoder, LogisticRegression())
    frame = FRAME.assign(y=(FRAME["y"] > 0).astype(int))
    expected = model.fit(frame, "y").predict_proba(frame)
    query = pl.from_pandas(frame).lazy().cast({"city": pl.Categorical})
    result = model.fit(query, "y").predict_proba(query).collect()
    assert result.columns == ["0", "1"]
    assert_allclose(result.to_numpy(), expected, atol=1e-6)


def test_splits_keep_the_column_types():
    query = pl.from_pandas(FRAME).lazy().select(
        pl.col("id").cast(pl.Date),
        pl.col("a").cast(pl.Float32),
        level=pl.col("city").cast(pl.Enum(["riga", "oslo", "bern"])),
        city=pl.col("city").cast(pl.Categorical),
        gaps=pl.when(pl.col("a") > 0).then(2**60 + pl.col("id")),
    )  # fmt: skip
    subsets = train_test_split(query, shuffle=False)
    assert pl.concat(subsets).collect().equals(query.collect())
    assert subsets[0].collect_schema() == query.collect_schema()
    dataset = ds.dataset(query.collect().to_arrow())
    tables = [subset.to_table() for subset in train_test_split(dataset, shuffle=False)]
    assert pa.concat_tables(tables).to_pylist() == dataset.to_table().to_pylist()


def test_polars_can_push_operations_into_a_result():
    predictions = MODEL.predict(pl.from_pandas(FRAME).lazy())
    expected = REFERENCE.predict(FRAME[FEATURES])
    assert predictions.select(pl.len()).collect().item() == ROW_COUNT
    positive = predictions.head(200).filter(pl.col("y") > 0).collect()["y"]
    assert_allclose(positive, expected[:200][expected[:200] > 0])


def test_neighbors_of_a_query_are_queries(open_query):
    model = NearestNeighbors(n_neighbors=1).fit(open_query(*FEATURES))
    distances, indices = model.kneighbors(open_query(*FEATURES))
    assert_array_equal(collect(indices)["0"], FRAME["id"])
    assert_allclose(collect(distances), 0, atol=1e-7)


def create_unstable_queries():
    rows, connection = pl.from_pandas(FRAME).lazy(), duckdb.connect()
    connection.from_arrow(pa.table(FRAME)).create("rows")
    unordered_connection = duckdb.connect(config={"preserve_insertion_order": False})
    queries = {
        "join": rows.join(rows.select("id"), on="id"),
        "left order": rows.join(rows.select("id"), on="id", maintain_order="left"),
        "group_by": rows.group_by("id").first(),
        "unique": rows.unique(),
        "sort": rows.sort("city"),
        "shuffle": rows.filter(pl.col("id").shuffle() >= 0),
        "unpivot": rows.unpivot("id", index=["a", "b", "y"]),
        "replaced key": rows.with_columns(id=0).sort("id").with_columns(id="a"),
        "numbered": rows.unique().with_columns(id=pl.int_range(pl.len())).sort("id"),
        "SQL ties": connection.sql("from rows order by city"),
        "SQL replaced key": connection.table("rows").order("city").select("a, b, y, id as city"),
        "SQL numbered": connection.sql(
            "select *, row_number() over () i from (select distinct * from rows) order by i"
        ),
        "SQL join": connection.sql("from rows join (select id from rows) using (id)"),
        "SQL distinct": connection.sql("select distinct * from rows"),
        "SQL random": connection.sql("from rows where random() < 2"),
        "SQL setting": unordered_connection.from_arrow(pa.table(FRAME)),
    }
    return [pytest.param(query, id=name) for name, query in queries.items()]


@pytest.mark.parametrize("query", create_unstable_queries())
def test_a_query_without_a_stable_order_is_never_paired_by_position(query):
    for y in query.select("y"), FRAME["y"].to_numpy():
        with pytest.raises(ValueError, match="Pass one table and name its columns"):
            LinearRegression().fit(query.select("a", "b"), y)
    for call in MODEL.predict, lambda X: next(KFold().split(X)), KMeans(2).fit_predict:
        with pytest.raises(ValueError, match="could not be paired with the rows of X"):
            call(query)
    assert_allclose(LinearRegression().fit(query.select("a", "b", "y"), "y").coef_, REFERENCE.coef_)


def test_a_join_that_keeps_its_order_is_paired():
    rows = pl.from_pandas(FRAME).lazy().sort("city", maintain_order=True)
    query = rows.drop("y").join(rows.select("id", "y"), on="id", maintain_order="left_right")
    model = LinearRegression().fit(query.select(FEATURES), query.select("y"))
    assert_allclose(model.coef_, REFERENCE.coef_)


def test_a_query_that_is_sorted_by_a_unique_key_is_paired():
    rows, relation = pl.from_pandas(FRAME).lazy(), duckdb.connect().from_arrow(pa.table(FRAME))
    joined = rows.join(rows.select("id"), on="id")
    expected = MODEL.predict(FRAME.sort_values(["city", "id"], ascending=False))
    for query in (
        joined.sort("city", "id", descending=True).with_columns(c=pl.col("a") * 2).drop("y"),
        relation.order('"city" desc nulls last, ID desc'),
        relation.query("t", "from t join (select id from t) using (id) order by 5 desc, id desc"),
    ):
        assert_allclose(collect(MODEL.predict(query))["y"], expected)


def test_passes_and_splits_of_an_unstable_query_share_one_evaluation():
    evaluations = []

    def permute_rows(frame):
        evaluations.append(None)
        return frame.sample(fraction=1, shuffle=True, seed=len(evaluations))

    query = pl.from_pandas(FRAME).lazy().unique().map_batches(permute_rows)
    train, test = train_test_split(query, random_state=0)
    assert sorted(pl.concat([train, test]).collect()["id"]) == list(range(ROW_COUNT))
    model = KMeans(2, init=np.eye(2), n_init=1)
    centers = model.fit(FRAME[FEATURES]).cluster_centers_
    assert_allclose(model.fit(query.select(FEATURES)).cluster_centers_, centers)
    assert not hasattr(model, "labels_")
    assert len(evaluations) == 2


def test_an_error_ends_the_read_of_a_relation():
    connection = duckdb.connect()
    relation = connection.sql("select range as x, 'text' as note from range(100000)")
    with pytest.raises(ValueError, match=r"'note'.* holds text") as error:
        stats.mean(relation)
    assert connection.sql("select 1").fetchall() == [(1,)], error


def test_temporary_files_are_deleted(tmp_path):
    pq.write_table(pa.table(FRAME[FEATURES]), path := tmp_path / "rows.parquet")
    directory = tmp_path / "spool"
    with dask.config.set({"temporary-directory": directory}):
        train, _ = train_test_split(ds.dataset(path), test_size=100)
    gc.collect()
    assert not list(directory.iterdir())
    assert train.to_table().num_rows == ROW_COUNT - 100


def test_a_partitioned_or_filtered_dataset_is_read(tmp_path):
    FRAME[["a", "city"]].to_parquet(tmp_path, partition_cols=["city"], row_group_size=30)
    dataset = ds.dataset(tmp_path, partitioning="hive")
    for query, rows in (dataset, FRAME), (dataset.filter(ds.field("a") > 0), FRAME.query("a > 0")):
        assert_allclose(stats.mean(query, by="city")["a"], rows.groupby("city")["a"].mean())


def test_an_empty_query_is_rejected():
    query = pl.from_pandas(FRAME[FEATURES]).lazy().filter(pl.col("a") > 100)
    for call in stats.mean, KMeans(2).fit, train_test_split:
        with pytest.raises(ValueError, match="no rows"):
            call(query)
    assert MODEL.predict(query).collect().shape == (0, 1)
