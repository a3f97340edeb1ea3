from typing import Any, Self

import numpy as np
from sklearn.feature_extraction import text

from dmlstats._engine.dataset import Dataset
from dmlstats._engine.inputs.table_types import get_float_dtype
from dmlstats._engine.operations.row_outputs import SparseOutput
from dmlstats._estimator.transformer import get_sparse_container
from dmlstats._solvers.text.tfidf import Weighting
from dmlstats._solvers.text.vectorize import HashCounter, Vectorizer, encode_hashed_term
from dmlstats._validation import check_options
from dmlstats.feature_extraction._base import HashingTransformer
from dmlstats.feature_extraction.text._base import TextVectorizer


class HashingVectorizer(HashingTransformer, TextVectorizer, text.HashingVectorizer):
    """Count each document's terms in the columns that their hashes select.

    It stores no vocabulary, so it needs no fit, and its memory does not grow with the number of
    distinct terms. The hashes are scikit-learn's.

    Parameters
    ----------
    input, encoding, decode_error, strip_accents, lowercase, preprocessor, tokenizer : optional
        As for `CountVectorizer`.
    stop_words, token_pattern, ngram_range, analyzer : optional
        As for `CountVectorizer`.
    n_features : int, default=2**20
        The number of columns.
    binary : bool, default=False
        Whether every stored count becomes 1.
    norm : {"l1", "l2"} or None, default="l2"
        The norm that each nonzero row is scaled to.
    alternate_sign : bool, default=True
        Whether the hash also chooses a count's sign, so that collisions cancel on average.
        `MultinomialNB` needs False.
    dtype : dtype, default=float64
        That of the result. With a `norm`, integers become float64.

    Examples
    --------
    >>> from dmlstats.feature_extraction.text import HashingVectorizer
    >>> vectorizer = HashingVectorizer(n_features=4, norm=None, alternate_sign=False)
    >>> vectorizer.transform(["Ash, elm and ash"]).toarray()
    array([[0., 1., 0., 3.]])
    """

    _encode_term = encode_hashed_term

    def partial_fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Do the same as `fit`, which reads no rows."""
        return self.fit(X, y, sample_weight)

    def _check_parameters(self) -> None:
        super()._check_parameters()
        check_options(self, norm=("l1", "l2", None))

    def _set_fitted_attributes(self, data: Dataset, result: None) -> None:
        self._warn_about_parameters()

    def _build_transform_output(self, data: Dataset) -> SparseOutput:
        self._check_parameters()
        self._check_documents(data)
        dtype = np.dtype(self.dtype)
        dtype = dtype if self.norm is None else get_float_dtype([dtype])
        vectorizer = Vectorizer(
            self._create_analyzer(),
            HashCounter(int(self.n_features), self.alternate_sign),
            Weighting(dtype, self.binary, norm=self.norm),
        )
        return SparseOutput(vectorizer, int(self.n_features), dtype, get_sparse_container())
