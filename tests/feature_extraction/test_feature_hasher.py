import dask.bag as db
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from sklearn import feature_extraction as reference

from dmlstats.compose import make_column_transformer
from dmlstats.feature_extraction import FeatureHasher
from tests.feature_extraction.corpus import DOCUMENTS, TABLE, assert_same_matrix
from tests.input_formats import make_dask_frame

WORDS = [document.split() for document in DOCUMENTS]
PAIRS = [[(word, len(word) / 2) for word in words] for words in WORDS]
SAMPLES = {"string": WORDS, "pair": PAIRS, "dict": [dict(pairs, kind="tea") for pairs in PAIRS]}


@pytest.mark.parametrize("input_type", SAMPLES)
def test_samples_get_scikit_learns_hashes(input_type):
    options = {"input_type": input_type, "n_features": 16, "dtype": np.float32}
    samples = SAMPLES[input_type]
    expected = reference.FeatureHasher(**options).transform(samples)
    bag = db.from_sequence([[], samples[:20], samples[20:]], npartitions=3).flatten()
    for X in samples, iter(samples), pd.Series(samples), bag:
        assert_same_matrix(FeatureHasher(**options).fit_transform(X), expected)


def test_arrow_lists_maps_and_structs_are_samples():
    dicts = list(map(dict, PAIRS))
    for input_type, samples, arrow_type in [
        ("string", WORDS, pa.list_(pa.string())),
        ("dict", dicts, pa.map_(pa.string(), pa.float64())),
        ("dict", dicts, None),
    ]:
        assert_same_matrix(
            FeatureHasher(input_type=input_type).transform(pa.array(samples, arrow_type)),
            reference.FeatureHasher(input_type=input_type).transform(samples),
        )


@pytest.mark.parametrize("columns", [["review", "length"], ["review"]])
def test_the_rows_of_a_frame_are_dicts(columns):
    expected = reference.FeatureHasher().transform(TABLE[columns].to_dict("records"))
    for X in TABLE, make_dask_frame((20, 40), TABLE):
        assert_same_matrix(
            FeatureHasher().fit(X[[*columns, "label"]], "label").transform(X), expected
        )
        transformer = make_column_transformer((FeatureHasher(), columns))
        assert_same_matrix(transformer.fit_transform(X), expected)


@pytest.mark.parametrize("column_count", [1, 2])
def test_the_rows_of_an_array_are_lists_of_names(column_count):
    X = np.array([["ash", "elm"], ["oak", "oak"]])[:, :column_count]
    expected = reference.FeatureHasher(input_type="string").transform(X)
    assert_same_matrix(FeatureHasher(input_type="string").transform(X), expected)


@pytest.mark.parametrize(
    ("input_type", "X", "error", "message"),
    [
        ("string", [["ash"], "elm"], ValueError, "single string"),
        ("dict", [{"ash": 1}, 3], TypeError, "must be a dict"),
        ("dict", pd.DataFrame({"a": [1], "b": [np.nan]}), ValueError, "column 'b' has a missing"),
        ("list", [["ash"]], ValueError, "'input_type'"),
    ],
)
def test_invalid_samples_are_rejected(input_type, X, error, message):
    with pytest.raises(error, match=message):
        FeatureHasher(input_type=input_type).transform(X)


@pytest.mark.parametrize("input_type", SAMPLES)
def test_samples_that_dask_converted_to_strings_are_rejected(input_type):
    X = dd.from_pandas(pd.Series(SAMPLES[input_type], name="sample"), npartitions=2)
    with pytest.raises((TypeError, ValueError), match=r"'sample'.*convert-string"):
        FeatureHasher(input_type=input_type).transform(X).compute(scheduler="sync")
