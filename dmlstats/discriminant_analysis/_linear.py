from functools import partial
from typing import Any

import numpy as np
from sklearn.base import ClassNamePrefixFeaturesOutMixin

from dmlstats._engine.dataset import Dataset
from dmlstats._estimator.base import restore_affine_map, restore_precision
from dmlstats._estimator.classifier import LinearClassifier
from dmlstats._estimator.serialization import declare_fields
from dmlstats._estimator.transformer import Transformer
from dmlstats._solvers.classification.class_covariances import (
    CovarianceAlgorithm,
    compute_ledoit_wolf_covariance,
    fit_covariance_estimator,
)
from dmlstats._solvers.classification.lda import LdaFit, LdaProblem
from dmlstats._solvers.direct.affine import Affine
from dmlstats._validation import (
    check_flags,
    check_nonnegative,
    check_options,
    check_positive_integers,
)
from dmlstats._warnings import warn


class LinearDiscriminantAnalysis(ClassNamePrefixFeaturesOutMixin, LinearClassifier, Transformer):
    """Classes with normal distributions that share one covariance, normally in one pass.

    `transform` projects onto the directions that separate the classes best.

    Parameters
    ----------
    solver : {"svd", "lsqr", "eigen"}, default="svd"
        It does not change the method. As in scikit-learn, the last two weight the classes'
        covariances by the priors and keep `covariance_`. `coef_` and `transform` are always
        relative to `xbar_`, as for "svd".
    shrinkage : float in [0, 1] or "auto", optional
        How far to shrink the covariance toward the multiple of the identity with the same trace.
        "auto" applies the Ledoit-Wolf estimate to each class's correlations, in one more pass.
    priors : array of shape (n_classes,), optional
        The classes' probabilities. The default is their fractions of the rows.
    n_components : int, optional
        The columns that `transform` gives: by default and at most min(n_classes − 1, n_features).
    store_covariance : bool, default=False
        Whether to keep `covariance_`. With given `priors`, this or `shrinkage` takes one more pass.
    tol : float, default=1e-4
        Directions whose singular value, on scaled columns, is below this are discarded.
    covariance_estimator : estimator, optional
        An estimator of `sklearn.covariance`, to fit to each class instead. This gathers the rows
        in one process, and takes no `sample_weight`.

    Attributes
    ----------
    classes_, priors_ : ndarray of shape (n_classes,)
    coef_ : ndarray of shape (n_classes, n_features), or (1, n_features) for two classes
    intercept_ : ndarray of shape (n_classes,), or (1,) for two classes
    means_ : ndarray of shape (n_classes, n_features)
    xbar_ : ndarray of shape (n_features,)
        The mean of `means_`, weighted by the priors.
    scalings_ : ndarray of shape (n_features, rank)
        The directions, each with its largest entry positive.
    explained_variance_ratio_ : ndarray of shape (n_components,)
    covariance_ : ndarray of shape (n_features, n_features)
        The mean of the classes' covariances, weighted by the priors, and then shrunk.
    n_features_in_ : int
    feature_names_in_ : ndarray of shape (n_features,)
        Defined only if all column names of X are strings.

    Examples
    --------
    >>> from dmlstats.discriminant_analysis import LinearDiscriminantAnalysis
    >>> model = LinearDiscriminantAnalysis().fit([[0], [2], [8], [10]], [7, 7, 3, 3])
    >>> model.predict([[4], [6]]), model.transform([[4]])
    (array([7, 3]), array([[-1.]]))
    """

    _stored_fields = declare_fields(
        "coef_",
        "intercept_",
        "xbar_",
        "scalings_",
        "priors_",
        "means_",
        "explained_variance_ratio_",
        "covariance_",
        coef="_coef",
        intercept="_intercept",
        center="_center",
        scalings="_scalings",
        bias="_bias",
        output_count="_n_features_out",
    )

    def __init__(
        self,
        solver: str = "svd",
        shrinkage: float | str | None = None,
        priors: Any = None,
        n_components: int | None = None,
        store_covariance: bool = False,
        tol: float = 1e-4,
        covariance_estimator: Any = None,
    ) -> None:
        self.solver = solver
        self.shrinkage = shrinkage
        self.priors = priors
        self.n_components = n_components
        self.store_covariance = store_covariance
        self.tol = tol
        self.covariance_estimator = covariance_estimator

    def _check_parameters(self) -> None:
        check_flags(self, "store_covariance")
        self._validate_priors("priors")
        check_nonnegative(self, "tol")
        check_options(self, solver=("svd", "lsqr", "eigen"))
        if isinstance(self.shrinkage, str):
            is_auto = self.shrinkage == "auto"
            self._require_parameter("shrinkage", is_auto, "None, 'auto' or a number in [0, 1]")
        elif self.shrinkage is not None:
            check_nonnegative(self, "shrinkage", max_value=1)
        if (estimator := self.covariance_estimator) is not None:
            self._require_parameter(
                "covariance_estimator", hasattr(estimator, "fit"), "None or have a fit method"
            )
            if self.shrinkage:
                raise ValueError(
                    "covariance_estimator and shrinkage parameters are not None. Set only one."
                )
        if self.n_components is not None:
            check_positive_integers(self, "n_components")

    def _build_classifier_algorithm(self, data: Dataset) -> LdaProblem:
        if (priors := self._validate_priors("priors")) is not None:
            if abs(priors.sum() - 1) > 1e-5:
                warn("The priors do not sum to 1, and are rescaled.")
            priors /= priors.sum()
        is_svd, shrinkage = self.solver == "svd", self.shrinkage
        estimate: CovarianceAlgorithm | None = None
        if self.covariance_estimator is not None:
            if data.reader.weights is not None:
                raise ValueError(
                    "covariance_estimator takes no sample_weight. Use shrinkage='auto'."
                )
            estimate = partial(fit_covariance_estimator, self.covariance_estimator)
        elif isinstance(shrinkage, str):
            estimate = compute_ledoit_wolf_covariance
        if isinstance(shrinkage, str) or (shrinkage is None and not is_svd and priors is not None):
            shrinkage = 0.0  # Any number selects the covariance that is weighted by the priors.
        store_covariance = self.store_covariance or not is_svd
        return LdaProblem(
            priors, self.n_components, self.tol, store_covariance, shrinkage, estimate
        )

    def _set_fitted_attributes(self, data: Dataset, fit: LdaFit) -> None:
        dtype, center = data.reader.dtype, fit.scores.center
        coef, bias = fit.scores.matrix.T, fit.scores.bias
        if len(fit.classes) == 2:
            coef, bias = np.diff(coef, axis=0), np.diff(bias)
        self._set_classes(data, fit.classes)
        arrays = coef, bias - coef @ center, center, fit.scalings
        self._coef, self._intercept, self._center, self._scalings = arrays
        self._bias = bias
        self.coef_, self.intercept_, self.xbar_, self.scalings_ = (
            array.astype(dtype, order="C") for array in arrays
        )
        self.priors_, self.means_ = fit.priors.astype(dtype), fit.means.astype(dtype)
        self.explained_variance_ratio_ = fit.variance_ratios.astype(dtype)
        self._n_features_out = min(len(fit.variance_ratios), fit.scalings.shape[1])
        if fit.covariance is not None:
            self.covariance_ = fit.covariance.astype(dtype)

    def _build_affine_map(self) -> Affine:
        return restore_affine_map(self, lambda: self._center)

    def _build_forward_map(self, dtype: np.dtype) -> Affine:
        center, scalings = map(
            restore_precision, (self.xbar_, self.scalings_), (self._center, self._scalings)
        )
        return Affine(center, scalings[:, : self._n_features_out], np.zeros(self._n_features_out))
