import io
import pickle
from itertools import pairwise

import cloudpickle
import dask
import dask.array as da
import dask.bag as db
import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn import config_context
from sklearn.exceptions import NotFittedError
from sklearn.feature_extraction import text as reference

from dmlstats._solvers.text import vocabulary_fit
from dmlstats._summaries.counts import term_counts
from dmlstats.feature_extraction import text
from dmlstats.feature_extraction.text import (
    CountVectorizer,
    HashingVectorizer,
    TfidfTransformer,
    TfidfVectorizer,
)
from tests.feature_extraction.corpus import (
    DOCUMENTS,
    TABLE,
    UNSEEN,
    assert_same_matrix,
    make_documents,
)
from tests.input_formats import make_dask_frame, make_ragged_lengths


def to_dask_series(documents, lengths=None):
    series = pd.Series(documents, name="review")
    return make_dask_frame(lengths or make_ragged_lengths(len(series)), series)


CONVERTERS = {
    "tuple": tuple,
    "generator": iter,
    "dict values": lambda documents: dict(enumerate(documents)).values(),
    "bytes": lambda documents: [document.encode() for document in documents],
    "NumPy str": np.array,
    "NumPy StringDType": lambda documents: np.array(documents, np.dtypes.StringDType()),
    "NumPy column": lambda documents: np.array(documents, object)[:, None],
    "pandas": pd.Series,
    "pandas objects": lambda documents: pd.Series(documents, dtype=object),
    "pandas Python strings": lambda documents: pd.Series(documents, dtype="string[python]"),
    "pandas categories": lambda documents: pd.Series(documents, dtype="category"),
    "pandas Index": pd.Index,
    "pandas frame": lambda documents: pd.DataFrame({"review": documents}),
    "Polars": lambda documents: pl.Series("review", documents),
    "Polars frame": lambda documents: pl.DataFrame({"review": documents}),
    "Polars query": lambda documents: pl.LazyFrame({"review": documents}),
    "Arrow": pa.array,
    "Arrow chunks": lambda documents: pa.chunked_array([documents[:3], [], documents[3:]]),
    "Arrow binary": lambda documents: pa.array(documents, pa.binary()),
    "Arrow dictionary": lambda documents: pa.array(documents).dictionary_encode(),
    "Dask Series": to_dask_series,
    "Dask array": lambda documents: da.from_array(np.array(documents, object), 7),
    "Dask bag": lambda documents: db.from_sequence(documents, npartitions=3),
}


@pytest.mark.parametrize("convert", CONVERTERS.values(), ids=CONVERTERS)
def test_every_container_gives_scikit_learns_result(convert):
    for name in "TfidfVectorizer", "HashingVectorizer":
        actual, expected = getattr(text, name)(), getattr(reference, name)()
        result = actual.fit_transform(convert(DOCUMENTS))
        assert_same_matrix(result, expected.fit_transform(DOCUMENTS))
        assert_same_matrix(actual.transform(convert(UNSEEN)), expected.transform(UNSEEN))
        assert_same_matrix(actual.transform(UNSEEN), expected.transform(UNSEEN))


@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        ("CountVectorizer", {"min_df": 3, "max_df": 0.3}),
        ("CountVectorizer", {"min_df": 0.05, "max_df": 9, "dtype": np.int16}),
        ("CountVectorizer", {"max_features": 30, "ngram_range": (1, 2), "stop_words": "english"}),
        ("CountVectorizer", {"max_features": 25, "binary": True}),
        ("CountVectorizer", {"vocabulary": ["tea", "absent", "café"], "dtype": bool}),
        ("CountVectorizer", {"analyzer": "char_wb", "ngram_range": (2, 3)}),
        ("CountVectorizer", {"analyzer": lambda document: pairwise(document.split())}),
        ("CountVectorizer", {"analyzer": lambda document: map(len, document.split())}),
        ("CountVectorizer", {"token_pattern": r"W(\d)", "preprocessor": str.swapcase}),
        ("CountVectorizer", {"preprocessor": str.upper, "stop_words": ["THE"]}),
        ("TfidfVectorizer", {"tokenizer": str.split, "token_pattern": None, "norm": "l1"}),
        ("TfidfVectorizer", {"sublinear_tf": True, "smooth_idf": False, "max_features": 30}),
        ("TfidfVectorizer", {"use_idf": False, "binary": True, "norm": None}),
        ("TfidfVectorizer", {"vocabulary": {"tea": 1, "absent": 0}, "dtype": np.float32}),
        ("HashingVectorizer", {"n_features": 5, "binary": True, "norm": "l1"}),
        ("HashingVectorizer", {"n_features": 7, "norm": None, "dtype": np.int32}),
        ("HashingVectorizer", {"alternate_sign": False, "analyzer": "char", "dtype": np.float32}),
    ],
)
def test_parameters_have_scikit_learns_effect(name, parameters):
    expected = getattr(reference, name)(**parameters)
    matrix = expected.fit_transform(DOCUMENTS)
    for documents in DOCUMENTS, to_dask_series(DOCUMENTS):
        actual = getattr(text, name)(**parameters)
        assert_same_matrix(actual.fit_transform(documents), matrix)
        assert getattr(actual, "vocabulary_", None) == getattr(expected, "vocabulary_", None)
        assert_same_matrix(
            pickle.loads(cloudpickle.dumps(actual)).transform(UNSEEN),
            expected.transform(UNSEEN),
        )


def test_threads_and_chunks_give_scikit_learns_result(two_threads):
    documents = make_documents(500) * 80
    actual, expected = TfidfVectorizer(min_df=200), reference.TfidfVectorizer(min_df=200)
    matrix = expected.fit_transform(documents)
    assert_same_matrix(actual.fit_transform(documents), matrix)
    assert_same_matrix(actual.transform(pd.Series(documents)), matrix)


@pytest.mark.parametrize("is_persisted", [False, True])
def test_workers_agree_on_one_vocabulary(on_cluster, is_persisted):
    parameters = {"min_df": 2, "max_features": 40, "ngram_range": (1, 2)}
    frame = make_dask_frame(make_ragged_lengths(len(TABLE)), TABLE[["review", "label"]])
    frame = frame.persist() if is_persisted else frame
    actual = TfidfVectorizer(**parameters).fit(frame, y="label")
    expected = reference.TfidfVectorizer(**parameters).fit(DOCUMENTS)
    assert actual.vocabulary_ == expected.vocabulary_
    assert_allclose(actual.idf_, expected.idf_)
    result = actual.transform(frame)
    assert isinstance(result, da.Array)
    assert_same_matrix(result, expected.transform(DOCUMENTS))


@pytest.mark.parametrize("parameters", [{"min_df": 4, "max_features": 30}, {"vocabulary": ["tea"]}])
def test_weights_count_documents_repeatedly(parameters, rng):
    frame = TABLE[["review"]].assign(w=rng.integers(4, size=len(TABLE)))
    expected = reference.TfidfVectorizer(**parameters).fit(frame["review"].repeat(frame["w"]))
    for table in frame, make_dask_frame((25, 35), frame):
        actual = TfidfVectorizer(**parameters)
        result = actual.fit_transform(table, sample_weight="w")
        assert_same_matrix(result, expected.transform(DOCUMENTS))
        assert actual.vocabulary_ == expected.vocabulary_


@pytest.mark.parametrize("weight", [None, 0.1])
def test_ties_do_not_depend_on_the_partitions_or_the_order(weight):
    documents = [f"all w{i % 7} v{i % 5} u{i * i % 21}" for i in range(105)]
    expected = reference.CountVectorizer(max_features=9).fit(documents).vocabulary_
    for lengths, step in [((105,), 1), ((1, 50, 54), 1), ((13,) * 8 + (1,), -1)]:
        series = to_dask_series(documents[::step], lengths)
        assert CountVectorizer(max_features=9).fit(series, None, weight).vocabulary_ == expected


def test_the_default_min_df_keeps_documents_of_small_weight():
    vectorizer = CountVectorizer().fit(["rare all", "all", "absent"], None, [0.01, 0.02, 0])
    assert vectorizer.vocabulary_ == {"all": 0, "rare": 1}


def test_files_and_encodings_are_read(tmp_path):
    documents, paths = ["Café\r\nthé", "thé noir"], [tmp_path / "0", tmp_path / "1"]
    for path, document in zip(paths, documents, strict=True):
        path.write_bytes(document.encode("latin-1"))
    options = {"vocabulary": ["thé", "café"], "encoding": "latin-1"}
    expected = reference.TfidfVectorizer(**options).fit_transform(documents)

    def open_files():
        for path in paths:
            with path.open("rb") as file:
                yield file

    for input_type, X in [
        ("filename", paths),
        ("filename", to_dask_series(list(map(str, paths)), (1, 1))),
        ("file", open_files()),
        ("file", pd.Series(list(map(io.StringIO, documents)))),
    ]:
        assert_same_matrix(TfidfVectorizer(input=input_type, **options).fit_transform(X), expected)


def test_inverse_transform_lists_each_rows_terms():
    vectorizer, expected = CountVectorizer(), reference.CountVectorizer()
    matrix = vectorizer.fit_transform(DOCUMENTS)
    rows = expected.inverse_transform(expected.fit_transform(DOCUMENTS).sorted_indices())
    for X in matrix, matrix.toarray(), vectorizer.transform(to_dask_series(DOCUMENTS)):
        (actual,) = dask.compute(vectorizer.inverse_transform(X), traverse=False)
        assert list(map(list, actual)) == list(map(list, rows))


def test_assigned_and_edited_attributes_take_effect():
    fitted, vectorizer = reference.TfidfVectorizer().fit(DOCUMENTS), TfidfVectorizer()
    vectorizer.vocabulary_, vectorizer.idf_ = dict(fitted.vocabulary_), fitted.idf_
    assert_same_matrix(vectorizer.transform(UNSEEN), fitted.transform(UNSEEN))
    for model in fitted, vectorizer:
        model.vocabulary_["never"] = model.vocabulary_.pop("tea")
    for model in pickle.loads(pickle.dumps(vectorizer)), vectorizer:
        assert_same_matrix(model.transform(UNSEEN), fitted.transform(UNSEEN))


def test_the_result_is_sparse_under_any_output_setting():
    with config_context(transform_output="pandas", sparse_interface="sparray"):
        assert (
            type(counts := CountVectorizer().fit(DOCUMENTS).transform(UNSEEN)) is sparse.csr_array
        )
        assert type(TfidfTransformer().fit_transform(counts)) is sparse.csr_array


def test_tfidf_transformer_takes_every_input(input_format, rng):
    X, weights = rng.poisson(0.7, (40, 5)).astype(float), rng.integers(4, size=40)
    actual = TfidfTransformer().fit(table := input_format(X), None, input_format(X, weights)[1])
    expected = reference.TfidfTransformer().fit(X.repeat(weights, axis=0))
    assert_allclose(actual.idf_, expected.idf_)
    assert_same_matrix(actual.transform(table), expected.transform(X))


@pytest.mark.parametrize("dtype", [np.int64, np.float32])
def test_tfidf_transformer_leaves_sparse_input_unchanged(dtype):
    counts = reference.CountVectorizer(dtype=dtype).fit_transform(DOCUMENTS)
    original, options = counts.copy(), {"sublinear_tf": True, "norm": "l1", "smooth_idf": False}
    expected = reference.TfidfTransformer(**options).fit_transform(original)
    for X in counts, da.from_array(counts, (25, -1), asarray=False):
        assert_same_matrix(TfidfTransformer(**options).fit(X).transform(X, copy=False), expected)
    assert_array_equal(counts.data, original.data)


@pytest.mark.parametrize("missing", [None, np.nan, pd.NA])
def test_a_missing_document_is_an_error_that_names_the_column(missing):
    series = pd.Series(["good tea", "bad tea", missing], name="review", dtype=object)
    with pytest.raises(ValueError, match="column 'review' has a missing document"):
        CountVectorizer().fit(series)
    result = HashingVectorizer().transform(dd.from_pandas(series, chunksize=2))
    with pytest.raises(ValueError, match=r"column 'review' \(partition 1\) has a missing"):
        result.compute()
    with pytest.raises(ValueError, match="column 'review' has a missing document"):
        HashingVectorizer().transform(pl.Series("review", ["tea", None]))


@pytest.mark.parametrize(
    ("parameters", "X", "error", "message"),
    [
        ({"stop_words": "english"}, ["the a", ""], ValueError, "empty vocabulary.*stop_words"),
        ({"min_df": 2}, ["ash", "elm"], ValueError, "No term satisfies min_df=2"),
        ({"min_df": 3}, ["ash", "elm"], ValueError, "min_df=3 and max_df=1.0, of 2"),
        ({"vocabulary": ["ash", "ash"]}, ["ash"], ValueError, "'ash' more than once"),
        ({"vocabulary": {"ash": 1}}, ["ash"], ValueError, "index 0"),
        ({"ngram_range": (2, 1)}, ["ash"], ValueError, "'ngram_range'"),
        ({"max_df": 1.5}, ["ash"], ValueError, "'max_df'"),
        ({"dtype": str}, ["ash"], ValueError, "'dtype'"),
        ({}, "ash", ValueError, r"Pass \[X\]"),
        ({}, [], ValueError, "no rows"),
        ({}, TABLE, ValueError, "one column of documents.*ColumnTransformer"),
        ({}, TABLE["length"], TypeError, "column 'length' holds the float"),
        ({"analyzer": "char"}, TABLE["label"], TypeError, "column 'label' holds the int"),
        ({"preprocessor": str.split}, ["ash"], TypeError, "preprocessor returns the list"),
        ({"analyzer": lambda _: [None]}, ["ash"], TypeError, "A term must be"),
    ],
)
def test_invalid_input_is_rejected_and_leaves_the_vectorizer_unfitted(
    parameters, X, error, message
):
    vectorizer = CountVectorizer(**parameters)
    with pytest.raises(error, match=message):
        vectorizer.fit_transform(X)
    with pytest.raises(NotFittedError):
        _ = vectorizer.vocabulary_


def test_a_vocabulary_past_the_limits_is_refused(monkeypatch):
    documents = [f"w{number}" for number in range(100)]
    monkeypatch.setattr(term_counts, "MAX_TERM_COUNT", 60)
    for X in documents, to_dask_series(documents, (50, 50)):  # In a block, and in the merge.
        with pytest.raises(ValueError, match=r"the limit is 60\. Use HashingVectorizer"):
            CountVectorizer(max_features=5).fit(X)
    monkeypatch.setattr(vocabulary_fit, "get_min_memory_limit", lambda: 2**14)
    assert len(CountVectorizer().fit(documents[:30]).vocabulary_) == 30
    with pytest.raises(ValueError, match=r"16\.00 kiB of one process\. Use HashingVectorizer"):
        CountVectorizer().fit(documents[:50])


def test_parameters_without_effect_give_a_warning():
    with pytest.warns(UserWarning, match="'stop_words' will not be used"):
        HashingVectorizer(analyzer="char", stop_words="english").fit(DOCUMENTS)
    with pytest.warns(UserWarning, match=r"convert stop_words to \['ll', 'we'\]"):
        CountVectorizer(stop_words=["we'll"]).fit(DOCUMENTS)
    with pytest.warns(UserWarning, match="'Tea', which is not in lower case"):
        CountVectorizer(vocabulary=["Tea"]).fit(DOCUMENTS)


def test_sublinear_tf_keeps_stored_zeros_and_rejects_negative_counts():
    counts = sparse.csr_array(([2.0, 0, 5], [0, 1, 2], [0, 3]))
    model = TfidfTransformer(sublinear_tf=True, use_idf=False, norm=None).fit(counts)
    assert_allclose(model.transform(counts).toarray(), [[1 + np.log(2), 0, 1 + np.log(5)]])
    with pytest.raises(ValueError, match=r"sublinear_tf=True.*-5.*alternate_sign=False"):
        model.transform(-counts)
