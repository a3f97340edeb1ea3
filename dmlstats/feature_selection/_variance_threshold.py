"""The selector that drops features with little variance."""

import numpy as np
from sklearn.utils.validation import check_is_fitted

from dmlstats._engine.dataset import Dataset
from dmlstats._estimator.base import AlgorithmFactory
from dmlstats._estimator.serialization import declare_fields
from dmlstats._solvers.preprocessing.feature_selection import compute_variances
from dmlstats._validation import check_nonnegative
from dmlstats.feature_selection._base import Selector


class VarianceThreshold(Selector):
    """Keep the features whose variance exceeds a threshold. The fit makes one pass.

    NaN is ignored, and X may be sparse.

    Parameters
    ----------
    threshold : float, default=0.0
        The default drops the constant features, whose variance is exactly 0.

    Attributes
    ----------
    variances_ : ndarray of shape (n_features,)
    n_features_in_ : int
    feature_names_in_ : ndarray of shape (n_features,)
        Only after a fit on columns whose names are all strings.

    Examples
    --------
    >>> from dmlstats.feature_selection import VarianceThreshold
    >>> VarianceThreshold().fit_transform([[7, 1, 0], [7, 2, 5]])
    array([[1, 0],
           [2, 5]])
    """

    _stored_fields = declare_fields("variances_")
    _accepts_nan = True

    def __init__(self, threshold: float = 0.0) -> None:
        self.threshold = threshold

    def _check_parameters(self) -> None:
        check_nonnegative(self, "threshold")

    def _build_fit_algorithm(self, data: Dataset) -> AlgorithmFactory[np.ndarray]:
        return compute_variances

    def _set_fitted_attributes(self, data: Dataset, variances: np.ndarray) -> None:
        if not (variances > self.threshold).any():
            suffix = " X contains only one sample." if data.rows.n_rows == 1 else ""
            raise ValueError(
                f"No feature in X meets the variance threshold {self.threshold:g}: the largest "
                f"variance is {np.fmax.reduce(variances):g}.{suffix}"
            )
        self.variances_ = variances

    def _get_support_mask(self) -> np.ndarray:
        check_is_fitted(self)
        return self.variances_ > self.threshold
