"""What the vectorizers share: the parameters that define a document's terms."""

from collections.abc import Callable
from contextlib import suppress
from io import BytesIO, StringIO
from typing import Any, ClassVar

from sklearn.feature_extraction import text

from dmlstats._estimator.serialization import list_fitted_attributes
from dmlstats._solvers.text.analyzers import (
    MIN_LENGTH_BY_PATTERN,
    Analyzer,
    PythonAnalyzer,
    WordAnalyzer,
)
from dmlstats._solvers.text.documents import is_table
from dmlstats._solvers.text.vocabulary import Vocabulary
from dmlstats._validation import check_flags, check_options, is_integer
from dmlstats._warnings import warn
from dmlstats.feature_extraction._base import DocumentTransformer

_DEFAULT_PATTERN = r"(?u)\b\w\w+\b"
_ANALYSIS_PARAMETERS = (
    "input", "encoding", "decode_error", "strip_accents", "lowercase", "preprocessor", "tokenizer",
    "stop_words", "token_pattern", "ngram_range", "analyzer",
)  # fmt: skip
# The methods through which a subclass changes the terms.
_ANALYSIS_METHODS = (
    "build_analyzer", "build_preprocessor", "build_tokenizer", "decode", "get_stop_words",
    "_word_ngrams", "_char_ngrams", "_char_wb_ngrams",
)  # fmt: skip


class _RepeatableAnalysis:
    """Adapts scikit-learn's analysis to a fit of several passes, on several threads."""

    input: str

    def decode(self, doc: Any) -> Any:
        """Return a document as a string. A file keeps its position, as each pass reads it again."""
        if self.input != "file":
            return super().decode(doc)  # type: ignore[misc]
        if hasattr(doc, "read") and not _is_seekable(doc):
            raise ValueError(
                f"With input='file', a file in a table must be seekable, got {doc!r:.80}. Read it, "
                "and pass input='content'."
            )
        position = doc.tell() if hasattr(doc, "read") else 0
        content = super().decode(doc)  # type: ignore[misc]
        doc.seek(position)
        return content

    def _check_stop_words_consistency(self, *_: Any) -> None:
        """Replace scikit-learn's check, which modifies the vectorizer and warns in every call."""


class _PlainDefinition(_RepeatableAnalysis, text.CountVectorizer):
    """Has only `_ANALYSIS_PARAMETERS`, so that candidates that differ in others share a pass."""


class TextVectorizer(_RepeatableAnalysis, DocumentTransformer):
    """A subclass also derives from scikit-learn's class of the same name.

    That provides the constructor and `build_analyzer`, which defines the terms. Kernels find the
    same terms for the usual parameters.
    """

    # Returns the bytes of a term that is not a string.
    _encode_term: ClassVar[Callable[[Any], bytes]]

    def _as_document_table(self, X: Any) -> Any:
        if self.input == "file" and not (isinstance(X, str) or is_table(X)):
            X = map(_copy_to_memory, X)  # A generator may close each file before the next.
        return super()._as_document_table(X)

    def _check_parameters(self) -> None:
        super()._check_parameters()
        check_flags(self, "lowercase", "binary")
        check_options(
            self,
            input=("content", "filename", "file"),
            decode_error=("strict", "ignore", "replace"),
        )
        self._require_parameter("encoding", isinstance(self.encoding, str), "a string")
        for name, options in [
            ("analyzer", ("word", "char", "char_wb")),
            ("strip_accents", (None, "ascii", "unicode")),
            ("preprocessor", (None,)),
            ("tokenizer", (None,)),
        ]:
            value = getattr(self, name)
            is_valid = callable(value) or (isinstance(value, str | None) and value in options)
            self._require_parameter(name, is_valid, f"a function, or one of {options}")
        stop_words, bounds = self.stop_words, self.ngram_range
        self._require_parameter(
            "stop_words",
            isinstance(stop_words, list | tuple | set | frozenset | None)
            or (isinstance(stop_words, str) and stop_words == "english"),
            "None, 'english', or a list or set of words",
        )
        self._require_parameter(
            "ngram_range",
            isinstance(bounds, tuple | list)
            and len(bounds) == 2
            and is_integer(bounds[0], 0)
            and is_integer(bounds[1], bounds[0]),
            "two integers (min_n, max_n) with min_n <= max_n",
        )
        needs_pattern = self.analyzer == "word" and self.tokenizer is None
        self._require_parameter(
            "token_pattern",
            isinstance(self.token_pattern, str)
            or (self.token_pattern is None and (self._has_custom_methods() or not needs_pattern)),
            "a regular expression, or None if a tokenizer or another analyzer replaces it",
        )

    def _has_custom_methods(self) -> bool:
        return any(
            name in vars(self)
            or not getattr(type(self), name).__module__.startswith(("dmlstats.", text.__name__))
            for name in _ANALYSIS_METHODS
        )

    def _create_analyzer(self) -> Analyzer:
        """Return a picklable analyzer. It is equal for vectorizers that find the same terms."""
        definition, is_custom = self._create_definition(), self._has_custom_methods()
        min_length = MIN_LENGTH_BY_PATTERN.get(self.token_pattern)
        min_n, max_n = map(int, self.ngram_range)
        has_custom_preprocessor = self.preprocessor is not None or callable(self.strip_accents)
        if is_custom or self.analyzer != "word" or self.tokenizer or not (min_length and min_n):
            takes_objects = is_custom or has_custom_preprocessor or callable(self.analyzer)
            takes_objects = takes_objects or self.input != "content" or not self.lowercase
            return PythonAnalyzer(
                definition.build_analyzer(), type(self)._encode_term, not takes_objects
            )
        preprocess = definition.build_preprocessor()
        stop_words = sorted(word for word in self.get_stop_words() or () if isinstance(word, str))
        return WordAnalyzer(
            decode=definition.decode,
            preprocessor=preprocess if has_custom_preprocessor else None,
            normalize=preprocess,
            lowercase=self.lowercase,
            strips_accents=self.strip_accents is not None,
            reads_files=self.input != "content",
            min_length=min_length,
            stop_words=Vocabulary.from_terms(stop_words) if stop_words else None,
            ngram_range=(min_n, max_n),
        )

    def _create_definition(self) -> Any:
        """Return an unfitted vectorizer that defines the same terms."""
        if not self._has_custom_methods():
            return _PlainDefinition(**{name: getattr(self, name) for name in _ANALYSIS_PARAMETERS})
        copy, fitted = object.__new__(type(self)), list_fitted_attributes(type(self))
        copy.__dict__.update(item for item in vars(self).items() if item[0] not in fitted)
        return copy

    def _warn_about_parameters(self) -> None:
        is_word, is_function = self.analyzer == "word", callable(self.analyzer)
        has_pattern, has_tokenizer = self.token_pattern is not None, self.tokenizer is not None
        by_tokenizer, by_function = "'tokenizer' is not None", "'analyzer' is callable"
        by_analyzer = "'analyzer' != 'word'"
        for name, is_unused, cause in [
            ("token_pattern", has_pattern and has_tokenizer, by_tokenizer),
            ("preprocessor", is_function and self.preprocessor is not None, by_function),
            ("ngram_range", is_function and tuple(self.ngram_range) != (1, 1), by_function),
            ("stop_words", not is_word and self.stop_words is not None, by_analyzer),
            ("tokenizer", not is_word and has_tokenizer, by_analyzer),
            (
                "token_pattern",
                not is_word and self.token_pattern not in (None, _DEFAULT_PATTERN),
                by_analyzer,
            ),
        ]:
            if is_unused:
                warn(f"The parameter {name!r} will not be used since {cause}.")
        if is_word and (tokens := self._find_unlisted_stop_tokens()):
            warn(
                f"The preprocessor and the tokenizer convert stop_words to {tokens!r:.200}, which "
                "are not in stop_words and so are not removed. Add them to stop_words."
            )

    def _find_unlisted_stop_tokens(self) -> list[Any]:
        if stop_words := self.get_stop_words():
            with suppress(Exception):  # A user's function may take documents that are not text.
                preprocess, tokenize = self.build_preprocessor(), self.build_tokenizer()
                tokens = {token for word in stop_words for token in tokenize(preprocess(word))}
                return sorted(tokens - set(stop_words))
        return []


def _is_seekable(file: Any) -> bool:
    return hasattr(file, "seekable") and file.seekable()


def _copy_to_memory(file: Any) -> BytesIO | StringIO:
    content = file.read()
    return BytesIO(content) if isinstance(content, bytes) else StringIO(content, newline="")
