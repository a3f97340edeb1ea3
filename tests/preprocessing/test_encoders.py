import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from scipy import sparse
from sklearn import preprocessing as reference

from dmlstats._engine.inputs.column_conversion import as_keys
from dmlstats._summaries.core.block import Block
from dmlstats._summaries.counts.value_counts import ValueCounts
from dmlstats.devices.columns import Columns
from dmlstats.preprocessing import LabelEncoder, OneHotEncoder, OrdinalEncoder
from tests.estimator.estimator_registry import to_dense_array
from tests.input_formats import make_dask_frame, to_gpu
from tests.pipeline.tables import FRAME_FORMATS, LABELS, make_tree_table, to_dask_frame

TABLE = make_tree_table()[LABELS]
UNSEEN_TABLE = pd.DataFrame(
    {"tree": ["fir", "oak", "yew"], "soil": ["sand", np.nan, "silt"], "plot": [5, 0, 10]}
)
DECLARED_CATEGORIES = [["yew", "oak", "elm", "fir"], ["sand", "clay", np.nan], [0, 10, 20]]
ONE_HOT_OPTIONS = [
    {},
    {"drop": "first", "dtype": np.int8, "sparse_output": False},
    {"drop": ["elm", np.nan, 30], "handle_unknown": "ignore"},
    {"drop": "if_binary", "max_categories": 2, "handle_unknown": "infrequent_if_exist"},
    {"min_frequency": 0.1, "handle_unknown": "warn"},
    {"min_frequency": 18, "max_categories": 4, "drop": "first", "handle_unknown": "ignore"},
    {"categories": DECLARED_CATEGORIES, "handle_unknown": "ignore", "dtype": np.float32},
    {
        "categories": DECLARED_CATEGORIES,
        "handle_unknown": "infrequent_if_exist",
        "min_frequency": 10,
    },
    {"max_categories": 1, "feature_name_combiner": "{}={}".format},
]
ORDINAL_OPTIONS = [
    {},
    {
        "handle_unknown": "use_encoded_value",
        "unknown_value": -1,
        "encoded_missing_value": -2,
        "dtype": np.int16,
    },
    {"handle_unknown": "use_encoded_value", "unknown_value": 99, "max_categories": 3},
    {
        "handle_unknown": "use_encoded_value",
        "unknown_value": np.nan,
        "categories": DECLARED_CATEGORIES,
    },
]


def assert_same_labels(actual, expected):
    assert pd.DataFrame(actual).equals(pd.DataFrame(expected))
    assert actual.dtype == expected.dtype


@pytest.mark.filterwarnings("ignore:Found unknown")
@pytest.mark.parametrize(
    ("cls", "options"),
    [(OneHotEncoder, options) for options in ONE_HOT_OPTIONS]
    + [(OrdinalEncoder, options) for options in ORDINAL_OPTIONS],
)
def test_encoders_agree_with_scikit_learn(cls, options):
    model, reference_model = (
        cls(**options).fit(TABLE),
        getattr(reference, cls.__name__)(**options).fit(TABLE),
    )
    for actual, expected in zip(model.categories_, reference_model.categories_, strict=True):
        assert_same_labels(actual, expected)
    assert_array_equal(model.get_feature_names_out(), reference_model.get_feature_names_out())
    assert_array_equal(
        getattr(model, "drop_idx_", None), getattr(reference_model, "drop_idx_", None)
    )
    infrequent = (
        repr(getattr(encoder, "infrequent_categories_", None))
        for encoder in (model, reference_model)
    )
    assert len(set(infrequent)) == 1
    for table in [TABLE, UNSEEN_TABLE][: 1 + ("handle_unknown" in options)]:
        actual, expected = model.transform(table), reference_model.transform(table)
        assert (type(actual), actual.dtype) == (type(expected), expected.dtype)
        assert_array_equal(to_dense_array(actual), to_dense_array(expected))
        if not hasattr(model, "infrequent_categories_"):
            assert_same_labels(
                model.inverse_transform(actual), reference_model.inverse_transform(expected)
            )


@pytest.mark.parametrize("encoder", [OneHotEncoder(drop="first"), OrdinalEncoder()], ids=repr)
def test_infrequent_categories_invert_to_one_label(encoder):
    column = pd.DataFrame({"x": ["a", "b", "b", "c", "d", "d", None, None]})
    inverted = encoder.inverse_transform(encoder.set_params(min_frequency=2).fit_transform(column))
    expected = column.replace(["a", "c"], "infrequent_sklearn").to_numpy(object)
    assert_same_labels(inverted, expected)


def test_every_input_format_gives_the_same_codes(input_format, rng):
    X = rng.integers(-2, 3, (50, 4)) / 2
    data = input_format(X)
    assert_array_equal(
        to_dense_array(OneHotEncoder().fit_transform(data)),
        reference.OneHotEncoder().fit_transform(X).toarray(),
    )
    assert_array_equal(
        to_dense_array(OrdinalEncoder().fit_transform(data)),
        reference.OrdinalEncoder().fit_transform(X),
    )


@pytest.mark.parametrize("convert", FRAME_FORMATS.values(), ids=FRAME_FORMATS)
def test_the_frame_format_does_not_change_the_encoding(convert):
    table = TABLE.assign(count=(TABLE["plot"] % 30).where(TABLE["plot"] > 10))
    actual, expected = OneHotEncoder().fit(convert(table)), reference.OneHotEncoder().fit(table)
    assert_array_equal(actual.get_feature_names_out(), expected.get_feature_names_out())
    assert_array_equal(
        to_dense_array(actual.transform(convert(table))), expected.transform(table).toarray()
    )


@given(
    st.lists(st.lists(st.sampled_from(["a", "b", "é", None]), max_size=4), min_size=1, max_size=4)
)
def test_any_partitioning_finds_the_same_categories(partitions):
    column = pd.DataFrame(
        {"x": pd.Series(["c", *(x for partition in partitions for x in partition)], dtype="str")}
    )
    actual = (
        OrdinalEncoder().fit(make_dask_frame([1, *map(len, partitions)], column)).categories_[0]
    )
    assert_same_labels(actual, reference.OrdinalEncoder().fit(column).categories_[0])


def test_categories_obey_the_merge_laws():
    def summarize(*values):
        column = np.array(values, object)
        return ValueCounts.from_block(
            as_keys(column, "x"), Block(Columns((np.empty((len(column), 0)),)))
        )

    def describe(summary):
        summary = summary.sort_by_label()
        return summary.labels.tolist(), summary.weights.tolist(), summary.missing, summary.n_rows

    a, b, c = summarize("y", None, "x"), summarize("z", "y"), summarize(None)
    assert describe(a.merge_pair(b).merge_pair(c)) == (["x", "y", "z"], [1, 2, 1], 2, 6)
    assert (
        describe(a.merge_pair(b.merge_pair(c)))
        == describe(c.merge_pair(b).merge_pair(a))
        == describe(a.merge_pair(b).merge_pair(c))
    )
    assert describe(summarize().merge_pair(a)) == describe(a)


def test_a_long_array_keeps_its_missing_values(rng):
    X = np.where(rng.random((5001, 5)) < 0.1, np.nan, rng.integers(0, 9, (5001, 5)))
    assert_array_equal(OrdinalEncoder().fit_transform(X + 5), X)


def test_a_fit_is_one_pass(recorded_passes):
    OneHotEncoder(max_categories=3).fit(TABLE)
    assert len(recorded_passes) == 1


def test_dask_results_are_lazy_and_keep_their_partitions():
    table = to_dask_frame(TABLE)
    one_hot = OneHotEncoder().fit_transform(table)
    assert isinstance(one_hot, da.Array)
    assert one_hot.numblocks == (table.npartitions, 1)
    assert sparse.issparse(one_hot.blocks[2].compute())
    encoder = OrdinalEncoder().fit(table)
    codes = encoder.transform(table)
    assert isinstance(codes, dd.DataFrame)
    assert list(codes.columns) == LABELS
    inverted = encoder.inverse_transform(codes).compute()
    pd.testing.assert_frame_equal(inverted, TABLE, check_dtype=False)


def test_an_unseen_category_is_named_or_ignored():
    seen, new = (
        pd.DataFrame({"tree": ["oak", "elm", "oak", "ash"]}),
        pd.DataFrame({"tree": ["elm", "yew"]}),
    )
    ignored = OneHotEncoder(handle_unknown="ignore").fit(seen).transform(new)
    assert_array_equal(ignored.toarray(), [[0, 1, 0], [0, 0, 0]])
    with pytest.warns(UserWarning, match="'yew'.*'tree'"):
        OneHotEncoder(handle_unknown="warn").fit(seen).transform(new)
    result = OrdinalEncoder().fit(seen).transform(make_dask_frame((1, 1), new))
    with pytest.raises(ValueError, match=r"\['yew'\] in column 'tree'.*partition 1"):
        result.compute()
    with pytest.raises(ValueError, match=r"\['oak'\] in column 'tree' during fit"):
        OneHotEncoder(categories=[["ash", "elm"]]).fit(seen)


def make_drifting_frame(*columns):
    partitions = [pd.DataFrame({"x": column}) for column in columns]
    return dd.from_map(
        lambda i: partitions[i],
        range(len(partitions)),
        meta=partitions[0][:0],
        enforce_metadata=False,
    )


def test_numbers_match_across_types_and_keep_their_digits():
    large = 2**60
    table = make_drifting_frame(
        [large, large + 1, 7], [7.0, np.nan], [None, None], pd.array([large + 1, None], "Int64")
    )
    encoder = OrdinalEncoder().fit(table)
    assert encoder.categories_[0][:3].tolist() == [7, large, large + 1]
    assert_array_equal(
        to_dense_array(encoder.transform(table)).ravel(), [1, 2, 0, 0, *[np.nan] * 3, 2, np.nan]
    )


def test_a_column_that_turns_into_text_is_rejected_with_a_value():
    with pytest.raises(ValueError, match=r"column 'x' holds values of different kinds.*'n/a'"):
        OneHotEncoder().fit(make_drifting_frame([1, 2], ["n/a"]))
    encoder = OneHotEncoder(handle_unknown="ignore").fit(pd.DataFrame({"x": [1, 2]}))
    with pytest.raises(ValueError, match=r"column 'x' holds values of different kinds.*'2'"):
        encoder.transform(pd.DataFrame({"x": ["2"]}))


def test_dates_and_booleans_are_categories():
    table = pd.DataFrame(
        {"day": pd.to_datetime(["2020-01-02", None, "2020-01-01"]), "on": [True, False, True]}
    )
    assert_array_equal(OrdinalEncoder().fit_transform(table), [[1, 1], [np.nan, 0], [0, 1]])


def test_weights_are_frequencies():
    encoder = OneHotEncoder(min_frequency=3).fit([["a"], ["b"], ["c"], ["d"]], None, [3, 1, 0, 2])
    assert encoder.categories_[0].tolist() == ["a", "b", "d"]
    assert encoder.infrequent_categories_[0].tolist() == ["b", "d"]


def test_an_id_is_rejected_unless_its_columns_are_limited():
    ids = pd.DataFrame({"id": np.arange(12_000)})
    with pytest.raises(ValueError, match="column 'id' looks like an id"):
        OneHotEncoder().fit(ids)
    assert OneHotEncoder(max_categories=5).fit_transform(ids).shape == (12_000, 5)
    for table in (
        (ids := pd.DataFrame({"id": np.arange(1_000_001)})),
        make_dask_frame((300_000, 300_000, 400_001), ids),
    ):
        with pytest.raises(ValueError, match="column 'id' has over 1,000,000 distinct values"):
            OrdinalEncoder().fit(table)


def test_a_dense_result_that_cannot_fit_is_rejected(monkeypatch):
    monkeypatch.setattr("dmlstats._engine.operations.row_outputs.get_memory_limit", lambda: 2**30)
    encoder, X = OneHotEncoder(sparse_output=False), np.arange(40_000)[:, None] % 5000
    with pytest.raises(ValueError, match="40,000 rows of 5,000 columns"):
        encoder.fit_transform(X)
    monkeypatch.setattr("dmlstats._engine.operations.row_outputs.get_current_worker", object)
    with pytest.raises(ValueError, match="20,000 rows of 5,000 columns"):
        encoder.transform(X[:20_000])


def test_fractions_match_in_either_precision():
    double = np.array([[0.1], [0.2], [2.0**24]])
    single = double.astype(np.float32)
    for seen, new in (double, single), (single, double):
        assert OrdinalEncoder().fit(seen).transform(new).ravel().tolist() == [0, 1, 2]
    encoder = OneHotEncoder(categories=[[0.1, 0.2, 2**24 + 1]], handle_unknown="ignore")
    assert_array_equal(encoder.fit_transform(single).toarray(), np.diag([1, 1, 0]))


@pytest.mark.parametrize("dtype", ["M8[ns]", "M8[s]", "date32[pyarrow]"])
def test_dates_stay_dates_in_any_unit(dtype):
    days = pd.DataFrame({"day": pd.to_datetime(["2020-01-02", "2020-01-01"])})
    encoder = OneHotEncoder(handle_unknown="ignore").fit(days.astype(dtype))
    assert encoder.get_feature_names_out().tolist() == ["day_2020-01-01", "day_2020-01-02"]
    inverted = encoder.inverse_transform(encoder.transform(days))
    assert pd.to_datetime(inverted.ravel()).tolist() == days["day"].tolist()


@pytest.mark.filterwarnings("error")
def test_numbers_that_were_read_as_text_give_a_warning():
    codes = [f"{number:03}" for number in range(30)]
    OneHotEncoder().fit(pd.DataFrame({"x": codes}))
    for label in "2,5", "n/a":
        with pytest.warns(UserWarning, match=f"column 'x'.*read as text, such as '{label}'"):
            OneHotEncoder().fit(pd.DataFrame({"x": [*codes, label]}))


@pytest.mark.parametrize(
    ("encoder", "message"),
    [
        (OneHotEncoder(drop=["oak"]), "length equal to the number of features"),
        (OneHotEncoder(drop=["fir", "clay", 0]), "'fir' was supposed to be dropped"),
        (OneHotEncoder(drop=["yew", "clay", 0], min_frequency=10), "because it is infrequent"),
        (OneHotEncoder(categories=[["oak"]]), "Shape mismatch"),
        (OneHotEncoder(categories=[["a", "a"], ["b"], [0]]), "duplicate"),
        (OneHotEncoder(min_frequency=1.5), "'min_frequency' parameter"),
        (OrdinalEncoder(dtype=int), "cannot hold encoded_missing_value"),
        (OrdinalEncoder(handle_unknown="use_encoded_value", unknown_value=1), "already used"),
    ],
)
def test_invalid_parameters_raise_descriptive_errors(encoder, message):
    with pytest.raises(ValueError, match=message):
        encoder.fit(TABLE)


@pytest.mark.parametrize(
    "y", [["b", "a", "b"], [7, 3, 7], np.array([0.5, np.nan, 0.5]), np.array(["b", "a"])]
)
def test_labels_agree_with_scikit_learn(y):
    actual, expected = LabelEncoder().fit(y), reference.LabelEncoder().fit(y)
    assert_same_labels(actual.classes_, expected.classes_)
    assert_same_labels(actual.transform(y), expected.transform(y))
    assert_same_labels(actual.inverse_transform([1, 0]), expected.inverse_transform([1, 0]))
    assert actual.transform([]).shape == (0,)


def test_labels_stay_lazy_and_unseen_ones_are_named():
    encoder = LabelEncoder()
    codes = encoder.fit_transform(to_dask_frame(TABLE)["tree"])
    assert_array_equal(codes.compute(), reference.LabelEncoder().fit_transform(TABLE["tree"]))
    pd.testing.assert_series_equal(encoder.inverse_transform(codes).compute(), TABLE["tree"])
    with pytest.raises(ValueError, match="previously unseen labels, such as 'fir'"):
        encoder.transform(["oak", "fir"])
    with pytest.raises(ValueError, match="previously unseen labels, such as -1"):
        encoder.inverse_transform([-1])


def test_labels_may_be_a_dask_array():
    encoder = LabelEncoder()
    codes = encoder.fit_transform(da.from_array(np.array([7, 3, 7]), chunks=2))
    assert codes.compute().tolist() == [1, 0, 1]
    assert encoder.inverse_transform(codes).compute().tolist() == [7, 3, 7]


def test_labels_stay_on_their_gpu(cuda):
    encoder = LabelEncoder()
    codes = encoder.fit_transform(to_gpu([7, 3, 7]))
    assert cuda.holds(codes)
    assert to_dense_array(codes).tolist() == [1, 0, 1]
    assert to_dense_array(encoder.inverse_transform(codes)).tolist() == [7, 3, 7]
