"""Logistic regression."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from numbers import Real
from typing import Any, Self

import numpy as np
from scipy import sparse
from sklearn import get_config
from sklearn.base import clone
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from dmlstats._engine.dataset import Dataset
from dmlstats._estimator.base import create_training_dataset
from dmlstats._estimator.callbacks import CallbackMixin, FitTask, has_callbacks
from dmlstats._estimator.classifier import LinearClassifier, add_label_checks
from dmlstats._estimator.cross_validation import draw_seed
from dmlstats._estimator.resource_parameters import with_resource_parameters
from dmlstats._estimator.serialization import list_fitted_attributes
from dmlstats._solvers.glm.driver import GlmFit, GlmProblem
from dmlstats._solvers.glm.families import CategoricalFamily
from dmlstats._validation import (
    InvalidParameterError,
    check_options,
    check_seed,
    is_in_range,
    is_integer,
)
from dmlstats._warnings import warn
from dmlstats.linear_model._glm import GLM_SOLVERS, GlmBase

# scikit-learn's default for the parameters that it is removing.
_UNSET = "deprecated"


class LogisticRegression(CallbackMixin, LinearClassifier, GlmBase):
    """Binary or multinomial logistic regression, by Newton's method, in a few passes.

    It minimizes the weighted sum of the log losses, plus
    `alpha × (l1_ratio × Σ|coef| + (1 − l1_ratio) × Σcoef² / 2)`. Features need no scaling.

    Parameters
    ----------
    alpha : float, default=1.0
        The strength of the penalty. With 0 there is none, and `summary` works.
    C : float, optional
        1 / `alpha`, which may be `numpy.inf`. Set only one of the two.
    l1_ratio : float in [0, 1], default=0.0
    tol : float, default=1e-4
        The relative distance of the standardized coefficients from the optimum.
    fit_intercept : bool, default=True
    class_weight : dict or "balanced", optional
        A factor on the weights of each class's rows. "balanced" makes the classes' totals equal.
    random_state : int or RandomState, optional
        Seeds the sample that gives the first iterate, and so changes the result by less than `tol`.
        Without it, every fit uses the same seed.
    max_iter : int, default=1000
    warm_start : bool, default=False
        Whether a fit starts from the current coefficients, unless the null model fits better.
    verbose : int, default=0
        Whether a long fit shows its progress bar, also outside a terminal.
    solver, dual, intercept_scaling
        They do not change the method. But "liblinear" defines another model, of two classes only:
        its intercept is the penalized coefficient of a feature whose value is `intercept_scaling`.

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
    coef_ : ndarray of shape (n_classes, n_features), or (1, n_features) for two classes
    intercept_ : ndarray of shape (n_classes,), or (1,) for two classes
        It is −∞ for a class whose rows all have a weight of 0.
    n_iter_ : ndarray of shape (1,)
    solver_ : str
    n_features_in_ : int
    feature_names_in_ : ndarray of shape (n_features,)
        Defined only if all column names of X are strings.

    Examples
    --------
    >>> from dmlstats.linear_model import LogisticRegression
    >>> model = LogisticRegression().fit([[-2], [-1], [1], [2]], ["no", "no", "yes", "yes"])
    >>> model.coef_.round(4), model.predict([[3]]).tolist(), model.predict_proba([[3]]).round(2)
    (array([[1.0066]]), ['yes'], array([[0.05, 0.95]]))
    """

    coef_: Any
    _unpenalized_setting = "alpha=0 or C=numpy.inf"
    _separation_message = (
        "The classes are separable, at least in part, so some coefficients have no finite "
        "optimum. Use a finite C, or a positive alpha."
    )

    def __init__(
        self,
        *,
        alpha: float = 1.0,
        C: float | str = "deprecated",
        l1_ratio: float = 0.0,
        dual: bool | str = "deprecated",
        tol: float = 1e-4,
        fit_intercept: bool = True,
        intercept_scaling: float | str = "deprecated",
        class_weight: Mapping[Any, float] | str | None = None,
        random_state: Any = None,
        solver: str = "auto",
        max_iter: int = 1000,
        verbose: int = 0,
        warm_start: bool = False,
    ) -> None:
        self.alpha = alpha
        self.C = C
        self.l1_ratio = l1_ratio
        self.dual = dual
        self.tol = tol
        self.fit_intercept = fit_intercept
        self.intercept_scaling = intercept_scaling
        self.class_weight = class_weight
        self.random_state = random_state
        self.solver = solver
        self.max_iter = max_iter
        self.verbose = verbose
        self.warm_start = warm_start

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None, **params: Any) -> Self:
        """Fit the model. If that fails, the model is unchanged.

        Parameters
        ----------
        X : array, sparse matrix, DataFrame or Dask collection of shape (n_samples, n_features)
        y : array, Series, Dask collection or column name
            The labels, paired with X by position. A column that it names is not a feature.
        sample_weight : array, Series, Dask collection, column name or number, optional
            How many times each row counts.
        **params
            Metadata that scikit-learn's routing passes to the callbacks.
        """
        if params and not (has_callbacks(self) and get_config()["enable_metadata_routing"]):
            raise InvalidParameterError(
                f"fit got the unexpected arguments {list(params)}. Metadata is only supported if "
                "enable_metadata_routing=True, and if a callback requests it."
            )
        if not has_callbacks(self):
            return super().fit(X, y, sample_weight)
        fit = partial(self._fit_with_callbacks, X, y, sample_weight)
        return self._run_fit_task(fit, X, y, {"sample_weight": sample_weight, **params}, None)

    def sparsify(self) -> Self:
        """Convert `coef_` to a CSR array, and return the model. Predictions stay the same."""
        check_is_fitted(self)
        self.coef_ = sparse.csr_array(self.coef_)
        return self

    def densify(self) -> Self:
        """Convert `coef_` back to a NumPy array, and return the model."""
        check_is_fitted(self)
        self.coef_ = sparse.csr_array(self.coef_).toarray()
        return self

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_class = self.solver != "liblinear"
        return tags

    @with_resource_parameters
    def _fit_with_callbacks(self, X: Any, y: Any, sample_weight: Any, task: FitTask) -> Self:
        """Fit, with a subtask for each iteration."""
        self._check_parameters()
        data = create_training_dataset([self], X, y, sample_weight)
        (iteration := task.create_subtask("iteration")).report_begin()
        is_stopped = False

        def compute_attributes(fit: GlmFit) -> dict[str, Any]:
            model = clone(self)
            model._commit_fit(data, fit)
            names = vars(model).keys() & list_fitted_attributes(type(self))
            return {name: vars(model)[name] for name in names}

        def report(fit: GlmFit) -> bool:
            nonlocal iteration, is_stopped
            get_attributes = partial(compute_attributes, fit)
            if not (is_stopped := is_stopped or iteration.report_end(get_attributes)):
                (iteration := task.create_subtask("iteration")).report_begin(get_attributes)
            return is_stopped

        problem = replace(self._build_classifier_algorithm(data), report=report)
        self._commit_fit(data, data.run(add_label_checks(data, problem), has_side_effects=True))
        if not is_stopped:
            iteration.report_end(dict)
        return self

    def _check_parameters(self) -> None:
        super()._check_parameters()
        check_options(self, solver=(*GLM_SOLVERS, "liblinear", "sag", "saga"))
        check_options(self, dual=(_UNSET, True, False))
        check_seed(self)
        self._require_parameter(
            "max_iter", is_integer(self.max_iter, 0), "an integer of at least 0"
        )
        for name in "C", "intercept_scaling":
            value = getattr(self, name)
            is_valid = (
                value == _UNSET
                if isinstance(value, str)
                else isinstance(value, Real) and float(value) > 0
            )
            self._require_parameter(name, is_valid, "a positive number")
        if self.C != _UNSET and self.alpha != 1:
            raise ValueError(
                f"Set either alpha={self.alpha} or C={self.C}, but not both: C is 1 / alpha."
            )
        weights = self.class_weight
        is_mapping = isinstance(weights, Mapping) and is_in_range([0, *weights.values()])
        self._require_parameter(
            "class_weight",
            is_mapping or weights is None or (isinstance(weights, str) and weights == "balanced"),
            "None, 'balanced' or a dict of nonnegative weights",
        )

    def _build_classifier_algorithm(self, data: Dataset) -> GlmProblem:
        alpha = float(self.alpha) if self.C == _UNSET else 1 / float(self.C)
        scaling = 1.0 if self.intercept_scaling == _UNSET else float(self.intercept_scaling)
        has_constant_feature = self.solver == "liblinear" and self.fit_intercept and alpha > 0
        return GlmProblem(
            CategoricalFamily(self.class_weight), self.fit_intercept, alpha, self.l1_ratio,
            True, self.tol, self.max_iter, draw_seed(True, self.random_state or 0) or 0,
            scaling if has_constant_feature else None, self._get_start(),
        )  # fmt: skip

    def _set_fitted_attributes(self, data: Dataset, fit: GlmFit) -> None:
        if self.solver == "liblinear" and len(fit.solution.x) > 1:
            raise ValueError(
                "The 'liblinear' solver does not support multiclass classification. Use "
                "solver='auto' for a multinomial model."
            )
        self._warn_if_deprecated()
        self._set_coefficients(fit)
        self._set_classes(data, fit.null_model.classes)
        dtype = data.reader.dtype
        self.coef_, self.intercept_ = self._coef.astype(dtype), self._intercept.astype(dtype)
        self.n_iter_ = np.array([fit.solution.n_iter], np.int32)

    def _warn_if_deprecated(self) -> None:
        is_used = {
            "solver 'liblinear'": self.solver == "liblinear",
            "parameter 'dual'": self.dual != _UNSET,
            "parameter 'intercept_scaling'": self.intercept_scaling != _UNSET,
        }
        for name in filter(is_used.get, is_used):
            message = f"The {name} was deprecated by scikit-learn 1.10. Leave it at its default."
            warn(message, FutureWarning)
