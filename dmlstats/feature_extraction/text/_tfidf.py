from functools import partial
from typing import Any

import numpy as np
from sklearn.base import OneToOneFeatureMixin
from sklearn.exceptions import NotFittedError
from sklearn.feature_extraction import text

from dmlstats._engine.core.algorithm import Algorithm, LazyRows
from dmlstats._engine.dataset import Dataset
from dmlstats._engine.inputs.column_roles import FeatureSchema
from dmlstats._engine.inputs.table_types import get_float_dtype
from dmlstats._engine.operations.row_outputs import SparseOutput
from dmlstats._estimator.base import AlgorithmFactory
from dmlstats._estimator.serialization import declare_fields
from dmlstats._estimator.transformer import get_sparse_container
from dmlstats._solvers.text.tfidf import (
    Weighting,
    compute_idf,
    count_documents,
    read_counts,
    weight_counts,
)
from dmlstats._solvers.text.vectorize import Vectorizer, VocabularyCounter
from dmlstats._solvers.text.vocabulary import Vocabulary
from dmlstats._solvers.text.vocabulary_fit import VocabularyFit
from dmlstats._validation import check_flags, check_options
from dmlstats._warnings import warn
from dmlstats.feature_extraction._base import SparseTransformer
from dmlstats.feature_extraction.text._count import CountVectorizer


class TfidfTransformer(OneToOneFeatureMixin, SparseTransformer):
    """Weight term counts by their inverse document frequencies, and normalize each row.

    The fit takes one pass. X may be dense or sparse, and the result is sparse.

    Parameters
    ----------
    norm : {"l1", "l2"} or None, default="l2"
        The norm that each nonzero row is scaled to.
    use_idf : bool, default=True
        Whether to multiply each column by `idf_`.
    smooth_idf : bool, default=True
        Whether to count one more document, which has every term.
    sublinear_tf : bool, default=False
        Whether to replace each count by 1 + log(count).

    Attributes
    ----------
    idf_ : ndarray of shape (n_features,)
        1 + log(documents / documents with the term). Only with `use_idf`.
    n_features_in_ : int
    feature_names_in_ : ndarray of shape (n_features,)
        Only after a fit on columns whose names are all strings.

    Examples
    --------
    >>> from dmlstats.feature_extraction.text import TfidfTransformer
    >>> TfidfTransformer().fit_transform([[3, 0], [1, 1]]).toarray().round(2)
    array([[1.  , 0.  ],
           [0.58, 0.81]])
    """

    _stored_fields = declare_fields("idf_")
    _accepts_sparse = True

    def __init__(
        self,
        *,
        norm: str | None = "l2",
        use_idf: bool = True,
        smooth_idf: bool = True,
        sublinear_tf: bool = False,
    ) -> None:
        self.norm = norm
        self.use_idf = use_idf
        self.smooth_idf = smooth_idf
        self.sublinear_tf = sublinear_tf

    def transform(self, X: Any, copy: bool = True) -> Any:  # type: ignore[override]
        """Return a CSR matrix, or a lazy array of CSR blocks. X is not modified, for any `copy`."""
        return super().transform(X)

    def _check_parameters(self) -> None:
        _check_weighting(self)

    def _build_fit_algorithm(self, data: Dataset) -> AlgorithmFactory[tuple[np.ndarray, float]]:
        return partial(count_documents, read_counts, data.rows.n_features)

    def _set_fitted_attributes(self, data: Dataset, counts: tuple[np.ndarray, float]) -> None:
        if self.use_idf:
            self.idf_ = compute_idf(*counts, self.smooth_idf, data.reader.dtype)

    def _get_feature_schema(self) -> FeatureSchema:
        if hasattr(self, "idf_") and not hasattr(self, "n_features_in_"):  # Assigned by a user.
            return FeatureSchema(type(self).__name__, len(self.idf_), None)
        return super()._get_feature_schema()

    def _build_transform_output(self, data: Dataset) -> SparseOutput:
        dtype, column_count = data.reader.dtype, data.rows.n_features
        idf = _check_idf(self.idf_, column_count) if hasattr(self, "idf_") else None
        weighting = Weighting(dtype, False, self.sublinear_tf, idf, self.norm)
        make = partial(weight_counts, weighting)
        return SparseOutput(make, column_count, dtype, get_sparse_container())


class TfidfVectorizer(CountVectorizer, text.TfidfVectorizer):
    """Apply `CountVectorizer` and then `TfidfTransformer`, with one pass for both fits.

    Parameters
    ----------
    input, encoding, decode_error, strip_accents : optional
        As for `CountVectorizer`.
    lowercase, preprocessor, tokenizer, analyzer : optional
        As for `CountVectorizer`.
    stop_words, token_pattern, ngram_range, max_df : optional
        As for `CountVectorizer`.
    min_df, max_features, vocabulary, binary : optional
        As for `CountVectorizer`.
    dtype : {float64, float32}, default=float64
        That of the result.
    norm, use_idf, smooth_idf, sublinear_tf : optional
        As for `TfidfTransformer`.

    Attributes
    ----------
    vocabulary_ : dict
        The column of each term.
    fixed_vocabulary_ : bool
        Whether `vocabulary` was given.
    idf_ : ndarray of shape (n_terms,)
        As for `TfidfTransformer`.

    Examples
    --------
    >>> import pandas as pd
    >>> from dmlstats.feature_extraction.text import TfidfVectorizer
    >>> from dmlstats.naive_bayes import MultinomialNB
    >>> from dmlstats.pipeline import make_pipeline
    >>> df = pd.DataFrame({"review": ["good tea", "bad tea", "very good"], "stars": [5, 1, 5]})
    >>> model = make_pipeline(TfidfVectorizer(), MultinomialNB()).fit(df, y="stars")
    >>> model.predict(["Good!"])
    array([5])
    """

    _stored_fields = declare_fields(idf_="_idf")

    @property
    def idf_(self) -> np.ndarray:
        if "_idf" not in vars(self):
            raise NotFittedError(f"{type(self).__name__} has idf_ only after a fit with use_idf.")
        return self._idf

    @idf_.setter
    def idf_(self, values: Any) -> None:
        if not self.use_idf:
            raise ValueError("idf_ cannot be set with use_idf=False, which would ignore it.")
        if super().__sklearn_is_fitted__():
            _check_idf(values, len(self._get_vocabulary()))
        self._idf = values

    def __sklearn_is_fitted__(self) -> bool:
        return super().__sklearn_is_fitted__() and ("_idf" in vars(self) or not self.use_idf)

    def _check_parameters(self) -> None:
        super()._check_parameters()
        _check_weighting(self)

    def _build_fixed_algorithm(self, vocabulary: Vocabulary) -> AlgorithmFactory[VocabularyFit]:
        counter, weighting = VocabularyCounter(vocabulary), Weighting(np.dtype(np.float64))
        vectorizer = Vectorizer(self._create_analyzer(), counter, weighting)
        return partial(_count_known_terms, vectorizer, vocabulary)

    def _set_fitted_attributes(self, data: Dataset, fit: VocabularyFit) -> None:
        super()._set_fitted_attributes(data, fit)
        if np.dtype(self.dtype).kind != "f":
            warn(f"A floating-point 'dtype' should be used. {self.dtype} is replaced by float64.")
        if self.use_idf:
            assert fit.document_counts is not None
            dtype = get_float_dtype([np.dtype(self.dtype)])
            self._idf = compute_idf(fit.document_counts, fit.weight_sum, self.smooth_idf, dtype)

    def _build_weighting(self) -> Weighting:
        idf = _check_idf(self._idf, len(self._get_vocabulary())) if self.use_idf else None
        dtype = get_float_dtype([np.dtype(self.dtype)])
        return Weighting(dtype, self.binary, self.sublinear_tf, idf, self.norm)


def _check_weighting(estimator: Any) -> None:
    check_flags(estimator, "use_idf", "smooth_idf", "sublinear_tf")
    check_options(estimator, norm=("l1", "l2", None))


def _check_idf(values: Any, term_count: int) -> np.ndarray:
    """Return `idf_`, which a user may have assigned, as the array that the kernel reads."""
    if (idf := np.asarray(values, np.float64)).shape != (term_count,):
        raise ValueError(f"idf_ has the shape {idf.shape}, but there are {term_count} terms.")
    return idf


def _count_known_terms(
    vectorizer: Vectorizer, vocabulary: Vocabulary, rows: LazyRows
) -> Algorithm[VocabularyFit]:
    counts = yield from count_documents(vectorizer, len(vocabulary), rows)
    return VocabularyFit(vocabulary, *counts)
