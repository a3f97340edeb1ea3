from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from numbers import Integral
from typing import Any, Self

import numpy as np
from scipy.sparse import csr_array
from sklearn.exceptions import NotFittedError
from sklearn.feature_extraction import text
from sklearn.utils.validation import check_is_fitted

from dmlstats._engine.core.algorithm import Algorithm, LazyRows
from dmlstats._engine.dataset import Dataset
from dmlstats._engine.inputs.table_types import is_dask, is_dask_array
from dmlstats._engine.operations.row_outputs import SparseOutput
from dmlstats._estimator.base import AlgorithmFactory, as_2d_table, create_training_dataset
from dmlstats._estimator.serialization import declare_fields
from dmlstats._estimator.transformer import MAX_NAMED_COLUMNS, Step, get_sparse_container
from dmlstats._solvers.text.tfidf import Weighting
from dmlstats._solvers.text.vectorize import Vectorizer, VocabularyCounter, vectorize_occurrences
from dmlstats._solvers.text.vocabulary import Vocabulary, encode_literal
from dmlstats._solvers.text.vocabulary_fit import VocabularyFit, VocabularyProblem
from dmlstats._validation import is_in_range, is_integer
from dmlstats._warnings import warn
from dmlstats.feature_extraction.text._base import TextVectorizer


class CountVectorizer(TextVectorizer, text.CountVectorizer):
    r"""Count each document's terms, with one column for each term of a vocabulary.

    The fit takes one pass. `min_df`, `max_df` and `max_features` apply to all the documents,
    however they are partitioned. Kernels find the words and their n-grams. Another `analyzer`,
    `tokenizer` or `token_pattern` runs in Python, at scikit-learn's speed in each process.

    Parameters
    ----------
    input : {"content", "filename", "file"}, default="content"
        Whether a document is the text itself, the path of a file, or an open file.
    encoding : str, default="utf-8"
        That of bytes and files.
    decode_error : {"strict", "ignore", "replace"}, default="strict"
        What to do with bytes that `encoding` cannot decode.
    strip_accents : {"ascii", "unicode"} or callable, optional
        "unicode" removes combining marks after a decomposition, and "ascii" all that is not ASCII.
    lowercase : bool, default=True
        Whether to convert the text to lower case first.
    preprocessor : callable, optional
        A function of the text that replaces `lowercase` and `strip_accents`.
    tokenizer : callable, optional
        A function from the text to its words, which replaces `token_pattern`.
    stop_words : "english" or list, optional
        The words to remove before n-grams are formed.
    token_pattern : str or None, default=r"(?u)\b\w\w+\b"
        The regular expression of a word. If it has a group, the word is what that captures.
    ngram_range : (int, int), default=(1, 1)
        The smallest and the largest number of consecutive words or characters in a term.
    analyzer : {"word", "char", "char_wb"} or callable, default="word"
        Whether terms consist of words, of characters, or of characters within a word and its
        surrounding spaces; or a function from a document to its terms.
    max_df, min_df : int or float, default=1.0 and 1
        The most and the fewest documents that a term may be in: a count, or a fraction of all.
    max_features : int, optional
        Keep only this many terms, those that occur most often.
    vocabulary : mapping or iterable, optional
        The terms, or a mapping from them to their columns. The fit then reads no documents.
    binary : bool, default=False
        Whether every nonzero count becomes 1.
    dtype : dtype, default=int64
        That of the result.

    Attributes
    ----------
    vocabulary_ : dict
        The column of each term.
    fixed_vocabulary_ : bool
        Whether `vocabulary` was given.

    Examples
    --------
    >>> from dmlstats.feature_extraction.text import CountVectorizer
    >>> vectorizer = CountVectorizer(stop_words=["and"])
    >>> vectorizer.fit_transform(["Ash and elm", "Oak, ash and oak"]).toarray()
    array([[1, 1, 0],
           [1, 0, 2]])
    >>> vectorizer.vocabulary_
    {'ash': 0, 'elm': 1, 'oak': 2}
    """

    _stored_fields = declare_fields(
        "fixed_vocabulary_",
        vocabulary=("_vocabulary", Vocabulary),
        nonzeros_per_row="_nonzeros_per_row",
    )
    # The dict that `vocabulary_` returned, and a copy that shows whether a user has edited it.
    _transient_attributes = ("_term_columns",)
    _encode_term = encode_literal
    _vocabulary: Vocabulary
    _term_columns: tuple[dict[Any, int], dict[Any, int]]
    _nonzeros_per_row = 0.0
    fixed_vocabulary_ = False

    @property
    def vocabulary_(self) -> dict[Any, int]:
        if "_term_columns" not in vars(self):
            if "_vocabulary" not in vars(self):
                raise NotFittedError(f"{type(self).__name__} has no vocabulary_ before a fit.")
            terms = self._vocabulary.list_terms()
            columns = dict(zip(terms, range(len(terms)), strict=True))
            self._term_columns = columns, columns.copy()
        return self._term_columns[0]

    @vocabulary_.setter
    def vocabulary_(self, columns: dict[Any, int]) -> None:
        self._vocabulary = _convert_vocabulary(columns)
        self._term_columns = columns, dict(columns)

    def fit(self, raw_documents: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Learn the vocabulary. If that fails, the vectorizer is unchanged.

        Parameters
        ----------
        raw_documents : iterable, column, Dask collection or DataFrame
            The documents. A frame must have one column besides those that the other arguments name.
        y : any, optional
            It is ignored, except that a column that it names is not the documents.
        sample_weight : array, Series, Dask collection, column name or number, optional
            Frequency weights: how many times each document counts.
        """
        return self._run_fit(self._build_fit_algorithm, raw_documents, y, sample_weight)

    def fit_transform(self, raw_documents: Any, y: Any = None, sample_weight: Any = None) -> Any:
        """Fit, then transform. In memory, each document is analyzed only once."""
        X = self._as_document_table(raw_documents)
        if is_dask(X) or self.vocabulary is not None:
            CountVectorizer.fit(self, X, y, sample_weight)
            return CountVectorizer.transform(self, X)
        self._check_parameters()
        data = create_training_dataset([self], X, y, sample_weight)
        fit = data.run(replace(self._build_problem(data), keeps_occurrences=True))
        self._commit_fit(data, fit)
        counter, weighting = VocabularyCounter(fit.vocabulary), self._build_weighting()
        return vectorize_occurrences(fit.occurrences, counter, weighting, get_sparse_container())

    def transform(self, raw_documents: Any) -> Any:  # type: ignore[override]
        """Return a CSR matrix, or for Dask input a lazy array of CSR blocks."""
        return super().transform(raw_documents)

    def inverse_transform(self, X: Any) -> Any:
        """Return an array of each row's terms: in a list, or for Dask input in a lazy array."""
        terms, table = self.get_feature_names_out(), as_2d_table(X)
        if table.shape[1] != len(terms):
            raise ValueError(
                f"X has {table.shape[1]} features, but the vocabulary has {len(terms)} terms."
            )
        if not is_dask(table):
            return list(_list_row_terms(terms, table))
        array = table if is_dask_array(table) else table.to_dask_array()
        convert = partial(_list_row_terms, terms)
        return array.rechunk({1: -1}).map_blocks(convert, drop_axis=1, meta=np.empty(0, object))

    def get_feature_names_out(self, input_features: Any = None) -> np.ndarray:
        """Return the term of each column. `input_features` is ignored."""
        return np.fromiter(self._get_vocabulary().list_terms(), object)

    def __getstate__(self) -> dict[str, Any]:
        self._apply_vocabulary_edits()
        return super().__getstate__()

    def __sklearn_is_fitted__(self) -> bool:
        return "_vocabulary" in vars(self) or self.vocabulary is not None

    def _apply_vocabulary_edits(self) -> None:
        columns, original = vars(self).get("_term_columns", (None, None))
        if columns != original:
            self.vocabulary_ = columns

    def _get_vocabulary(self) -> Vocabulary:
        self._apply_vocabulary_edits()
        if "_vocabulary" not in vars(self):
            if self.vocabulary is None:
                raise NotFittedError(
                    f"{type(self).__name__} has no vocabulary. Call fit, or pass vocabulary=."
                )
            self._vocabulary, self.fixed_vocabulary_ = _convert_vocabulary(self.vocabulary), True
        return self._vocabulary

    def _check_parameters(self) -> None:
        super()._check_parameters()
        for name in "min_df", "max_df":
            value = getattr(self, name)
            is_fraction = is_in_range(value, max_value=1, max_ndim=0)
            self._require_parameter(
                name,
                is_integer(value) if isinstance(value, Integral) else is_fraction,
                "an integer of at least 1, or a float in [0, 1]",
            )
        self._require_parameter(
            "max_features",
            self.max_features is None or is_integer(self.max_features),
            "None or an integer of at least 1",
        )
        self._require_parameter(
            "vocabulary",
            self.vocabulary is None
            or (hasattr(self.vocabulary, "__iter__") and not isinstance(self.vocabulary, str)),
            "None, a mapping or an iterable of terms",
        )

    def _build_problem(self, data: Dataset) -> VocabularyProblem:
        self._check_documents(data)
        dtype = np.dtype(self.dtype)
        return VocabularyProblem(
            self._create_analyzer(), self.min_df, self.max_df, self.max_features, self.binary,
            dtype if dtype.kind == "f" else np.dtype(np.int64),
        )  # fmt: skip

    def _build_fit_algorithm(self, data: Dataset) -> AlgorithmFactory[VocabularyFit]:
        if self.vocabulary is None:
            return self._build_problem(data)
        self._check_documents(data)
        return self._build_fixed_algorithm(_convert_vocabulary(self.vocabulary))

    def _build_fixed_algorithm(self, vocabulary: Vocabulary) -> AlgorithmFactory[VocabularyFit]:
        """Return the fit for a given vocabulary."""
        return partial(_return_vocabulary, vocabulary)

    def _set_fitted_attributes(self, data: Dataset, fit: VocabularyFit) -> None:
        self._warn_about_parameters()
        self._vocabulary, self.fixed_vocabulary_ = fit.vocabulary, self.vocabulary is not None
        if fit.document_counts is not None:
            self._nonzeros_per_row = float(fit.document_counts.sum() / fit.weight_sum)
        is_lowercased = self.lowercase and self.preprocessor is None and not callable(self.analyzer)
        for term in fit.vocabulary.list_terms() if self.fixed_vocabulary_ and is_lowercased else ():
            if isinstance(term, str) and term != term.lower():
                warn(
                    f"vocabulary has the term {term!r:.80}, which is not in lower case. With "
                    "lowercase=True, it matches no document."
                )
                break

    def _build_weighting(self) -> Weighting:
        return Weighting(np.dtype(self.dtype), self.binary)

    def _get_feature_schema(self) -> Any:
        self._get_vocabulary()  # Its error names the remedies.
        return super()._get_feature_schema()

    def _build_transform_output(self, data: Dataset) -> SparseOutput:
        check_is_fitted(self)
        self._check_documents(data)
        counter, weighting = VocabularyCounter(self._get_vocabulary()), self._build_weighting()
        vectorizer = Vectorizer(self._create_analyzer(), counter, weighting)
        return SparseOutput(vectorizer, counter.n_columns, weighting.dtype, get_sparse_container())

    def _build_step(self, data: Dataset) -> Step:
        return replace(super()._build_step(data), nonzeros_per_row=self._nonzeros_per_row)

    def _get_step_names(self) -> tuple[str, ...] | None:
        if len(vocabulary := self._get_vocabulary()) > MAX_NAMED_COLUMNS:
            return None
        return tuple(map(str, vocabulary.list_terms()))


def _convert_vocabulary(terms: Any) -> Vocabulary:
    """Return `vocabulary`, or an assigned `vocabulary_`, in the order of its columns."""
    if isinstance(terms, Mapping):
        term_by_column = {column: term for term, column in terms.items()}
        if len(term_by_column) < len(terms):
            raise ValueError("Vocabulary contains repeated indices. Give each term its own column.")
        if missing := set(range(len(terms))).difference(term_by_column):
            raise ValueError(
                f"The vocabulary has {len(terms)} terms, but doesn't contain index {min(missing)}. "
                "Number its columns from 0, without gaps."
            )
        terms = [term_by_column[column] for column in range(len(terms))]
    terms = sorted(terms) if isinstance(terms, set | frozenset) else list(terms)
    if not terms:
        raise ValueError("vocabulary is an empty vocabulary. Pass at least one term, or None.")
    vocabulary = Vocabulary.from_terms(terms)
    if len(repeats := np.flatnonzero(vocabulary.find(vocabulary.strings) != range(len(terms)))):
        raise ValueError(f"vocabulary has the term {terms[repeats[0]]!r:.80} more than once.")
    return vocabulary


def _return_vocabulary(vocabulary: Vocabulary, rows: LazyRows) -> Algorithm[VocabularyFit]:
    yield from ()
    return VocabularyFit(vocabulary)


def _list_row_terms(terms: np.ndarray, table: Any) -> np.ndarray:
    matrix = csr_array(table, copy=True)
    matrix.sum_duplicates()
    matrix.eliminate_zeros()
    rows = np.split(terms[matrix.indices], matrix.indptr[1:-1])
    return np.fromiter(rows, object, matrix.shape[0])
