import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn import impute as reference

from dmlstats.impute import SimpleImputer
from dmlstats.pipeline import make_pipeline
from dmlstats.preprocessing import OneHotEncoder, OrdinalEncoder
from tests.estimator.estimator_registry import to_dense_array
from tests.pipeline.tables import FRAME_FORMATS, LABELS, make_tree_table, to_dask_frame
from tests.preprocessing.test_encoders import make_drifting_frame

STRATEGIES = ["mean", "median", "most_frequent", "constant"]


@pytest.fixture
def X(rng):
    X = np.where(rng.random((60, 5)) < 0.2, np.nan, rng.integers(0, 6, (60, 5)))
    X[:, 1] = rng.integers(0, 4, 60)
    return X


@pytest.mark.filterwarnings("ignore:Skipping")
@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"add_indicator": True, "fill_value": 9},
        {"keep_empty_features": True},
        {"missing_values": -1},
    ],
)
def test_numbers_agree_with_scikit_learn(X, strategy, options):
    X[:, 3] = np.nan
    X = np.nan_to_num(X, nan=options.get("missing_values", np.nan))
    for convert in np.asarray, np.float32, sparse.csr_matrix:
        model, reference_model = (
            cls(strategy=strategy, **options) for cls in (SimpleImputer, reference.SimpleImputer)
        )
        actual, expected = (
            model.fit_transform(convert(X)),
            reference_model.fit_transform(convert(X)),
        )
        assert (sparse.issparse(actual), actual.dtype) == (
            sparse.issparse(expected),
            expected.dtype,
        )
        assert_allclose(
            to_dense_array(actual),
            to_dense_array(expected),
            rtol=1e-6 if convert is np.float32 else 1e-14,
        )
        assert_allclose(
            model.statistics_.astype(float), reference_model.statistics_.astype(float), rtol=1e-6
        )
        assert_array_equal(model.get_feature_names_out(), reference_model.get_feature_names_out())


def test_every_input_format_gives_the_same_fill_values(input_format, X):
    data = input_format(X)
    for strategy in "median", "most_frequent":
        expected = reference.SimpleImputer(strategy=strategy, add_indicator=True).fit_transform(X)
        actual = SimpleImputer(strategy=strategy, add_indicator=True).fit_transform(data)
        assert_array_equal(to_dense_array(actual).astype(float), expected)


@pytest.mark.parametrize("convert", FRAME_FORMATS.values(), ids=FRAME_FORMATS)
@pytest.mark.parametrize(
    "options",
    [
        {"strategy": "most_frequent", "add_indicator": True},
        {"strategy": "constant", "fill_value": "none"},
    ],
)
def test_text_is_filled_and_feeds_an_encoder(convert, options):
    table = make_tree_table()[LABELS]
    expected = reference.SimpleImputer(**options).fit_transform(table)
    assert_array_equal(
        to_dense_array(SimpleImputer(**options).fit_transform(convert(table))), expected
    )
    steps = make_pipeline(SimpleImputer(**options), OneHotEncoder())
    assert_array_equal(
        to_dense_array(steps.fit_transform(convert(table))),
        OneHotEncoder().fit_transform(expected).toarray(),
    )


def test_a_marker_in_text_counts_as_missing():
    imputer = SimpleImputer(missing_values="?", strategy="most_frequent")
    assert imputer.fit_transform([["?"], ["?"], ["b"], ["a"]]).ravel().tolist() == [
        "a",
        "a",
        "b",
        "a",
    ]


def test_an_all_missing_partition_does_not_affect_the_dtype():
    table = make_drifting_frame(["b", "a", "b"], [np.nan, np.nan], [None])
    steps = make_pipeline(SimpleImputer(strategy="most_frequent"), OrdinalEncoder())
    assert to_dense_array(steps.fit_transform(table)).ravel().tolist() == [1, 0, 1, 1, 1, 1]
    assert SimpleImputer().fit(make_drifting_frame([1, 2], [None], [6.0])).statistics_ == [3]


def test_dates_in_nanoseconds_stay_dates():
    days = pd.Series(["2020-01-02", None, "2020-01-01", "2020-01-02"], dtype="M8[ns]")
    filled = SimpleImputer(strategy="most_frequent").fit_transform(days.to_frame("day"))
    assert filled.ravel().tolist() == days.fillna(days[0]).tolist()


def test_large_integers_keep_their_digits():
    big = 2**60
    table = pd.DataFrame({"id": pd.array([big + 1, None, big + 1, big], "Int64")})
    steps = make_pipeline(SimpleImputer(strategy="most_frequent"), OrdinalEncoder())
    assert steps.fit_transform(table).ravel().tolist() == [1, 1, 1, 0]


@pytest.mark.parametrize("dtype", [object, "boolean", "bool[pyarrow]"])
def test_booleans_with_missing_values_stay_boolean(dtype):
    table = pd.DataFrame({"on": pd.Series([True, None, False, True], dtype=dtype)})
    steps = make_pipeline(SimpleImputer(strategy="most_frequent"), OneHotEncoder(drop="first"))
    assert steps.fit_transform(table).toarray().ravel().tolist() == [1, 1, 0, 1]
    assert steps.get_feature_names_out().tolist() == ["on_True"]


def test_a_dask_frame_keeps_its_index_and_types():
    table = make_tree_table()[["height", "soil", "age"]]
    result = SimpleImputer(strategy="most_frequent").fit_transform(to_dask_frame(table))
    pd.testing.assert_frame_equal(result.compute(), table.fillna(table.mode().iloc[0]))
    assert result.dtypes.equals(table.dtypes)


@pytest.mark.parametrize("strategy", STRATEGIES[:3])
def test_weights_are_frequencies(X, strategy, rng):
    weights = rng.integers(0, 4, len(X))
    expected = reference.SimpleImputer(strategy=strategy).fit(X.repeat(weights, axis=0)).statistics_
    assert_allclose(SimpleImputer(strategy=strategy).fit(X, None, weights).statistics_, expected)


@pytest.mark.parametrize("strategy", ["mean", "most_frequent", "constant"])
def test_a_fit_is_one_pass(X, strategy, recorded_passes):
    SimpleImputer(strategy=strategy).fit(X)
    assert len(recorded_passes) == 1


def test_invalid_columns_are_named():
    with pytest.raises(ValueError, match=r"column 'x' \(partition 1\) holds text, such as '2,5'"):
        SimpleImputer().fit(make_drifting_frame([1.5], ["3", "2,5"]))
    with pytest.warns(UserWarning, match=r"without any observed values: \['b'\]"):
        imputer = SimpleImputer().fit(pd.DataFrame({"a": [1.0], "b": [np.nan]}))
    with pytest.raises(ValueError, match="column 'a' contains infinity"):
        imputer.transform(pd.DataFrame({"a": [np.inf], "b": [1]}))
    with pytest.raises(ValueError, match="cannot be cast"):
        SimpleImputer(strategy="constant", fill_value="none").fit([[1.0]])


@pytest.mark.parametrize("marker", [np.nan, -1])
def test_inverse_transform_restores_the_missing_values(marker):
    frame = pd.DataFrame({"a": [1, marker, 3, 4], "b": [5.0, 6, 7, 8], "c": [marker, 2, 2, marker]})
    imputer = SimpleImputer(missing_values=marker, add_indicator=True).fit(frame)
    assert_array_equal(imputer.indicator_.transform(frame), imputer.transform(frame)[:, 3:])
    restored = imputer.inverse_transform(imputer.transform(dd.from_pandas(frame, 2))).compute()
    pd.testing.assert_frame_equal(restored, frame.astype(float))


def test_a_function_as_strategy_gets_whole_columns():
    frame = pd.DataFrame({"a": [1, None, 3, 9], "b": pd.array([5, 6, None, 8], "Int64")})
    for table in frame, dd.from_pandas(frame, 2):
        assert_array_equal(SimpleImputer(strategy=np.ptp).fit(table).statistics_, [8, 3])
