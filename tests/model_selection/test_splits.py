import gc
import pickle

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse, stats
from sklearn import linear_model, model_selection

from dmlstats._engine.operations import split_tables
from dmlstats._engine.operations.split_assignment import make_featureless_block
from dmlstats._summaries.counts.group_sums import PartitionCounts
from dmlstats.linear_model import Ridge
from dmlstats.model_selection import GroupKFold, KFold, StratifiedKFold, train_test_split
from tests.engine.test_reads import files_read  # noqa: F401
from tests.input_formats import (
    compute_to_host,
    make_dask_array,
    make_dask_frame,
    make_frame,
    make_ragged_lengths,
    write_parquet,
)

NO_COMPUTE_CONFIG = {"scheduler": lambda *_, **__: pytest.fail("A lazy call computed.")}


def test_every_input_format_gives_the_same_subsets(input_format, rng):
    X, y = rng.normal(size=(60, 4)), rng.integers(3, size=60)
    X_input, y_input = input_format(X, y)
    rows = train_test_split(np.arange(60), random_state=1, stratify=y)
    subsets = train_test_split(X_input, y_input, random_state=1, stratify=y_input)
    rows = [np.sort(subset) for subset in rows] if dask.is_dask_collection(subsets[0]) else rows
    for subset, expected in zip(subsets, (array[r] for array in (X, y) for r in rows), strict=True):
        assert_array_equal(np.asarray(compute_to_host(subset), float), expected)


@pytest.mark.parametrize("n_rows", [10, 11, 1000])
@pytest.mark.parametrize(
    ("train", "test"), [(None, None), (None, 0.3), (0.55, None), (3, 4), (0.5, 2), (None, 9)]
)
def test_sizes_and_unshuffled_rows_are_scikit_learns(n_rows, train, test):
    rows, sizes = np.arange(n_rows), {"train_size": train, "test_size": test}
    expected = model_selection.train_test_split(rows, shuffle=False, **sizes)
    for actual, reference in zip(
        train_test_split(rows, shuffle=False, **sizes), expected, strict=True
    ):
        assert_array_equal(actual, reference)
    shuffled = train_test_split(rows, random_state=0, **sizes)
    assert list(map(len, shuffled)) == list(map(len, expected))
    assert len(np.intersect1d(*shuffled)) == 0


def test_an_unshuffled_split_of_a_frame_takes_the_last_rows():
    frame = make_dask_frame((3, 3, 2), pd.DataFrame({"a": range(8)}))
    assert list(train_test_split(frame, test_size=0.25, shuffle=False)[1].compute()["a"]) == [6, 7]


def test_all_ordered_test_sets_are_equally_likely():
    drawn = [tuple(train_test_split(range(5), test_size=2, random_state=s)[1]) for s in range(600)]
    counts = pd.Series(drawn).value_counts()
    assert len(counts) == 20
    assert stats.chisquare(counts).pvalue > 0.01


def test_a_long_shuffle_shows_no_pattern():
    folds = np.zeros(90_000, int)
    for fold, (_, test) in enumerate(KFold(3, shuffle=True, random_state=0).split(folds)):
        folds[test] = fold
    assert list(np.bincount(folds)) == [30_000] * 3
    for lag in 1, 2, 300, 301, 302:  # The permutation's digits have base 301.
        pairs = np.bincount(3 * folds[lag:] + folds[:-lag]).reshape(3, 3)
        assert stats.chi2_contingency(pairs).pvalue > 0.001


def test_strata_are_exact_and_may_be_named(rng):
    table = pd.DataFrame({"kind": rng.permutation(list("a" * 70 + "b" * 20 + "c" * 10))})
    table["flag"] = table.groupby("kind").cumcount() % 2 == 0
    for frame in (
        table,
        make_dask_frame(make_ragged_lengths(100), table.astype({"kind": "category"})),
    ):
        _, test = dask.compute(*train_test_split(frame, test_size=0.2, stratify="kind"))
        assert test["kind"].value_counts().to_dict() == {"a": 14, "b": 4, "c": 2}
        _, test = dask.compute(*train_test_split(frame, test_size=0.2, stratify=["kind", "flag"]))
        assert sorted(test.value_counts()) == [1, 1, 2, 2, 7, 7]


def test_input_in_memory_keeps_its_type(rng):
    X = rng.normal(size=(12, 3))
    frame = make_frame(X, index=list("abcdefghijkl"))
    arrays = [X.tolist(), frame, frame["c0"], sparse.coo_array(X), X.reshape(12, 3, 1), range(12)]
    listed, framed, series, matrix, cube, rows = train_test_split(*arrays)[1::2]
    assert listed == X[rows].tolist()
    pd.testing.assert_frame_equal(framed, frame.iloc[rows])
    pd.testing.assert_series_equal(series, frame["c0"].iloc[rows])
    assert_array_equal(matrix.toarray(), X[rows])
    assert_array_equal(cube, X[rows, :, None])


@pytest.mark.parametrize("form", [np.asarray, np.asfortranarray, make_frame])
def test_threads_take_the_same_rows(form, two_threads, rng):
    X = rng.normal(size=(20_001, 37))
    subset, _, rows, _ = train_test_split(form(X), np.arange(len(X)))
    assert_array_equal(subset, X[rows])
    if form is make_frame:
        pd.testing.assert_frame_equal(subset, make_frame(X).iloc[rows])


@pytest.mark.parametrize("columns", [slice(None), slice(3, 4)], ids=["mixed", "one column"])
def test_threads_keep_the_dtypes_and_repeated_labels_of_a_frame(columns, two_threads, monkeypatch):
    monkeypatch.setattr(split_tables, "_MIN_ELEMENTS_PER_THREAD", 1)
    values = np.arange(50) % 7
    dtypes = "f4", "f8", "Int16", "category", "str", object, "M8[s]", "f8", "double[pyarrow]"
    frame = pd.concat([pd.Series(values).astype(dtype) for dtype in dtypes], axis=1)
    frame.index, frame.columns = pd.Index(values, name="key"), pd.Index([*"aabcdefga"], name="x")
    subset, _, rows, _ = train_test_split(frame.iloc[:, columns], np.arange(len(frame)))
    pd.testing.assert_frame_equal(subset, frame.iloc[rows, columns])


def test_arrays_are_split_without_a_read_and_know_their_chunks(rng):
    X = rng.normal(size=(40, 3))
    dense = make_dask_array(make_ragged_lengths(40), X)
    with dask.config.set(NO_COMPUTE_CONFIG):
        subsets = train_test_split(dense, dense.map_blocks(sparse.csr_array), random_state=0)
    assert [subset.shape for subset in subsets] == [(30, 3), (10, 3)] * 2
    assert subsets[1].chunks[0] == tuple(len(block.compute()) for block in subsets[1].blocks)
    assert_array_equal(subsets[3].compute().toarray(), subsets[1].compute())


def test_a_frame_keeps_its_divisions_and_types():
    table = pd.DataFrame({"a": range(12), "b": pd.Series([(1,)] * 12, dtype=object)})
    with dask.config.set({"dataframe.convert-string": False}):
        frame = dd.from_pandas(table, 3)
    train, _ = train_test_split(frame)
    assert train.divisions == frame.divisions
    assert train.compute()["b"].tolist() == [(1,)] * 9


PREPARATIONS = {
    "as read": lambda frame: frame,
    "filtered": lambda frame: frame[frame["c0"] > -1],
    "shuffled": lambda frame: frame.shuffle("key", npartitions=3),
    "shuffled on disk": lambda frame: frame.shuffle("key", npartitions=3, shuffle_method="disk"),
    "merged": lambda frame: frame.merge(dd.from_dict({"key": range(7), "z": range(7)}, 2)),
    "indexed": lambda frame: frame.set_index("key", drop=False, divisions=[0, 3, 6]),
    "repartitioned by size": lambda frame: frame.repartition(partition_size="15kB"),
    "repartitioned by quantiles": lambda frame: frame.set_index("c9"),
}


@pytest.mark.parametrize("prepare", PREPARATIONS.values(), ids=PREPARATIONS)
def test_each_row_is_in_one_subset_whichever_columns_are_selected(prepare, tmp_path, rng):
    table = make_frame(rng.normal(size=(210, 10))).assign(id=range(210), key=np.arange(210) % 7)
    frame = prepare(write_parquet(table, tmp_path, 3))
    train, test, train_id, _ = train_test_split(frame, frame["id"], stratify="key")
    ids = train["id"].compute(), test[["id", "c1", "c2", "c3"]].compute()["id"]
    every, paired = dask.compute(frame["id"], train_id)
    assert sorted([*ids[0], *ids[1]]) == sorted(every)
    assert list(paired) == list(ids[0])


def test_an_array_from_a_disk_shuffle_is_rejected():
    array = dd.from_dict({"a": range(9)}, 3).shuffle("a").to_dask_array()
    with pytest.raises(ValueError, match="another order in each read"):
        train_test_split(array)


def test_the_subsets_of_one_call_share_their_read_in_a_fit(tmp_path, rng, files_read):  # noqa: F811
    table = make_frame(rng.normal(size=(320, 19))).assign(y=rng.normal(size=320))
    frame, features = write_parquet(table, tmp_path, 16), ["c0", "c1"]
    X, _, y, _ = train_test_split(frame[features], frame["y"], random_state=0)
    assert [sorted(columns) for columns in files_read] == [["c0", "y"]] * 16
    files_read.clear()
    model = Ridge().fit(X, y)
    assert [sorted(columns) for columns in files_read] == [[*features, "y"]] * 16
    train, _ = train_test_split(table, random_state=0)
    assert_allclose(model.coef_, Ridge().fit(train[features], train["y"]).coef_, 1e-11)


def test_files_that_change_after_the_split_are_detected(tmp_path):
    train, _ = train_test_split(write_parquet(pd.DataFrame({"a": range(8)}), tmp_path, 2))
    pd.DataFrame({"a": range(5)}).to_parquet(tmp_path / "000.parquet")
    with pytest.raises(ValueError, match="changed between two reads"):
        train.compute()


def get_test_indices(splitter, *arguments):
    return [np.asarray(compute_to_host(test)).tolist() for _, test in splitter.split(*arguments)]


@pytest.mark.filterwarnings("ignore:The least populated class")
@pytest.mark.parametrize("n_splits", [2, 3, 7])
def test_unshuffled_folds_are_scikit_learns(n_splits, rng):
    X, y = np.zeros((101, 1)), rng.choice(list("dcab"), 101, p=[0.5, 0.3, 0.17, 0.03])
    groups = rng.integers(15, size=101)
    for splitter_class, arguments in (
        (KFold, ()),
        (StratifiedKFold, (y,)),
        (GroupKFold, (y, groups)),
    ):
        expected = getattr(model_selection, splitter_class.__name__)(n_splits).split(X, *arguments)
        for actual, reference in zip(
            splitter_class(n_splits).split(X, *arguments), expected, strict=True
        ):
            assert_array_equal(actual[0], reference[0])
            assert_array_equal(actual[1], reference[1])


@settings(max_examples=9)
@given(
    st.lists(st.integers(0, 48), max_size=4), st.lists(st.integers(0, 48), max_size=4), st.data()
)
def test_folds_do_not_depend_on_the_partitions(boundaries, label_boundaries, data):
    splitter_class = data.draw(st.sampled_from([KFold, StratifiedKFold, GroupKFold]))
    labels = np.random.default_rng(0).permutation(np.arange(48) // 7)
    splitter = splitter_class(3, shuffle=True, random_state=data.draw(st.integers(0, 9)))
    X, lazy = (
        make_dask_frame(np.diff([0, *sorted(edges), 48]), pd.DataFrame({"a": labels}))
        for edges in (boundaries, label_boundaries)
    )
    groups = [lazy["a"], labels] if splitter_class is GroupKFold else [None, None]
    expected = get_test_indices(splitter, labels, labels, groups[1])
    assert get_test_indices(splitter, X, lazy["a"], groups[0]) == expected
    assert sorted(np.concatenate(expected)) == list(range(48))
    counts = np.array([np.bincount(labels[test], minlength=7) for test in expected])
    if splitter_class is StratifiedKFold:
        assert np.ptp(counts, axis=0).max() == 1
    if splitter_class is GroupKFold:
        assert ((counts > 0).sum(axis=0) == 1).all()


def test_partition_counts_merge_in_any_grouping_and_ignore_empty_partitions():
    a, b, c = (
        PartitionCounts.from_block(make_featureless_block(i, n)) for i, n in enumerate([3, 0, 2])
    )
    for merged in a.merge_pair(b).merge_pair(c), a.merge_pair(b.merge_pair(c)), c.merge_pair(a):
        assert {i: counts.sum() for i, (_, counts) in merged.partitions.items()} == {0: 3, 2: 2}


def test_split_data_gives_each_folds_rows():
    table = pd.DataFrame({"a": range(9), "g": list("xyzxyzxxy")})
    folds = GroupKFold(3).split_data(make_dask_frame((4, 5), table), groups="g")
    assert [[len(train), *set(test.compute()["g"])] for train, test in folds] == [
        [5, "x"], [6, "y"], [7, "z"],
    ]  # fmt: skip


def test_splitters_work_in_scikit_learns_tools_and_pickle(rng):
    X, y, groups = rng.normal(size=(30, 2)), rng.normal(size=30), np.arange(30) % 6
    restored = pickle.loads(stored := pickle.dumps(GroupKFold(3)))
    assert b"._" not in stored
    scores = [
        model_selection.cross_val_score(linear_model.Ridge(), X, y, groups=groups, cv=cv)
        for cv in (restored, model_selection.GroupKFold(3))
    ]
    assert_array_equal(*scores)


ROWS = np.arange(6)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: train_test_split(), "At least one array"),
        (lambda: train_test_split([]), "no rows"),
        (lambda: train_test_split(ROWS, ROWS[1:]), r"inconsistent numbers of samples: \[6, 5\]"),
        (lambda: train_test_split(da.arange(6), dd.from_dict({"a": [1]}, 1)), r"\[6, 1\]"),
        (lambda: train_test_split(ROWS, test_size=1.0), "test_size must be"),
        (lambda: train_test_split(ROWS, test_size=6), "would be empty"),
        (lambda: train_test_split(ROWS, test_size=0.6, train_size=0.6), "more than 1"),
        (lambda: train_test_split(ROWS, random_state=-1), "random_state must be"),
        (lambda: train_test_split(ROWS, stratify=ROWS % 2, shuffle=False), "needs shuffle"),
        (lambda: train_test_split(ROWS, stratify=ROWS // 5), "1, has only 1 member"),
        (lambda: train_test_split(ROWS, stratify=ROWS % 3), "number of classes = 3"),
        (lambda: train_test_split(ROWS, stratify=ROWS / 4), "continuous"),
        (lambda: train_test_split(ROWS, stratify=[0, 0, 1, 1, 1, None]), "missing values"),
        (lambda: train_test_split(make_frame(ROWS[:, None]), stratify="b"), "names column 'b'"),
        (lambda: KFold(1), r"n_splits must be an integer in \[2, "),
        (lambda: KFold(random_state=0), "no effect"),
        (lambda: list(KFold(7).split(ROWS)), "n_samples=6"),
        (lambda: StratifiedKFold().split(ROWS, None), "needs y"),
        (lambda: list(StratifiedKFold(4).split(ROWS, ROWS % 2)), "members in each class"),
        (lambda: list(GroupKFold(3).split(ROWS, groups=ROWS % 2)), "n_groups=2"),
        (lambda: list(GroupKFold(2).split(ROWS, groups=[1, 2, np.nan] * 2)), "missing values"),
    ],
)
def test_bad_input_is_rejected(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_subsets_outlive_the_persisted_collections_that_they_came_from(on_cluster):
    table = pd.DataFrame({"a": range(8)})
    collections = make_dask_frame((3, 5), table), make_dask_array((3, 5), table["a"])
    subsets = train_test_split(*(collection.persist() for collection in collections), shuffle=False)
    gc.collect()
    assert on_cluster.submit(int).result() == 0  # The scheduler has now processed any release.
    assert list(subsets[1].compute()["a"]) == list(subsets[3].compute()) == [6, 7]
