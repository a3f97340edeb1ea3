"""The kernels find scikit-learn's terms and hashes, for any script."""

import unicodedata
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pytest
from numpy.testing import assert_array_equal
from sklearn.feature_extraction import text as reference
from sklearn.utils import murmurhash3_32

from dmlstats._solvers.text.analyzers import MIN_LENGTH_BY_PATTERN, PythonAnalyzer, WordAnalyzer
from dmlstats.feature_extraction.text import CountVectorizer, HashingVectorizer
from tests.feature_extraction.corpus import DOCUMENTS, assert_same_matrix

# Letters whose case or decomposition is special, marks, digits, separators, and other planes.
SPECIAL = "ΣσςΑİIıẞßǅÅéﬁ½²٣々中ー\u0301\u0307\u0345\u200d\u00a0\u2028'.:_ \t\n\0aA1😀𐐀"


def list_terms(vectorizer, documents):
    analyzer = vectorizer._create_analyzer()
    assert isinstance(analyzer, WordAnalyzer)
    terms, row_starts = analyzer(documents, "X")
    data, bounds = (
        terms.data.tobytes(),
        zip(terms.begins.tolist(), terms.ends.tolist(), strict=True),
    )
    strings = [data[begin:end].decode() for begin, end in bounds]
    return [strings[begin:end] for begin, end in pairwise(row_starts)]


@pytest.mark.parametrize("lowercase", [True, False])
def test_every_code_point_gives_scikit_learns_words(lowercase):
    characters = [chr(code) for code in range(0x110000)]
    documents = ["a".join(characters[start : start + 999]) for start in range(0, 0x110000, 999)]
    # One irregular letter sends its whole document to Python, so each cased one is also alone.
    documents += [f"a{letter} {letter}a" for letter in characters if letter.lower() != letter]
    expected = map(reference.CountVectorizer(lowercase=lowercase).build_analyzer(), documents)
    actual = list_terms(CountVectorizer(lowercase=lowercase), np.array(documents, object))
    assert actual == list(expected)


@pytest.mark.parametrize("seed", range(16))
def test_random_text_gives_scikit_learns_terms(seed):
    rng = np.random.default_rng(seed)
    drawn = (chr(code) for code in rng.integers(0x20000, size=30))
    alphabet = [*SPECIAL, *"  ", *(c for c in drawn if unicodedata.category(c) != "Cs")]
    documents = [
        "".join(alphabet[i] for i in rng.integers(len(alphabet), size=rng.integers(40)))
        for _ in range(150)
    ] + ["ASCII only, aA a1", ""]
    parameters = {
        "lowercase": seed % 4 > 0,
        "strip_accents": [None, "unicode", "ascii"][seed % 3],
        "token_pattern": [*MIN_LENGTH_BY_PATTERN][seed % 8],
        "ngram_range": [(1, 1), (1, 2), (2, 4), (3, 3), (1, 50)][seed % 5],
        "stop_words": ["aa", "a1", "only", "a", "ii"] if seed % 7 < 3 else None,
    }
    expected = list(map(reference.CountVectorizer(**parameters).build_analyzer(), documents))
    for column in np.array(documents, object), pa.array(["", *documents], pa.large_string())[1:]:
        assert list_terms(CountVectorizer(**parameters), column) == expected


def test_lone_surrogates_separate_words_and_sort_as_characters():
    documents = ["ab\ud800cd \udfff\ue000", "\ud83d\ude00 😀 ab\0cd"]
    for analyzer in "word", "char":
        actual, expected = CountVectorizer(analyzer=analyzer), reference.CountVectorizer()
        expected.set_params(analyzer=analyzer)
        assert_same_matrix(actual.fit_transform(documents), expected.fit_transform(documents))
        assert actual.vocabulary_ == expected.vocabulary_


def test_hashes_are_murmurhash3_for_every_length(rng):
    terms = [rng.bytes(length) for length in range(40) for _ in range(5)]
    column_count = 2**31 - 2
    vectorizer = HashingVectorizer(analyzer=list, n_features=column_count, norm=None)
    actual = vectorizer.transform([[term] for term in terms])
    hashes = np.array([murmurhash3_32(term) for term in terms])
    assert_array_equal(actual.indices, abs(hashes) % column_count)
    assert_array_equal(actual.data, np.where(hashes < 0, -1, 1))


def test_long_documents_and_terms_are_counted(rng):
    words = np.array([f"w{number}" for number in range(3000)])
    lengths = [*range(90, 104), 0, 5000, 1]
    documents = [" ".join(rng.choice(words[: 5 * n + 1], n)) for n in lengths] + ["z" * 10_000]
    for cls in CountVectorizer, HashingVectorizer:
        expected = getattr(reference, cls.__name__)().fit_transform(documents)
        assert_same_matrix(cls().fit_transform(documents), expected)


@pytest.mark.parametrize("method", ["build_analyzer", "build_tokenizer", "build_preprocessor"])
def test_a_subclass_overrides_the_analyzer(method):
    def create_subclass(base):
        def build_function(self):
            function = getattr(base, method)(self)
            return lambda document: function(document[::-1])

        return type("Reversed", (base,), {method: build_function})()

    actual, expected = create_subclass(CountVectorizer), create_subclass(reference.CountVectorizer)
    assert isinstance(actual._create_analyzer(), PythonAnalyzer)
    assert_same_matrix(actual.fit_transform(DOCUMENTS), expected.fit_transform(DOCUMENTS))
    assert actual.vocabulary_ == expected.vocabulary_
