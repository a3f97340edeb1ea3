"""The base of logistic regression and the other generalized linear models."""

import numpy as np
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils.validation import check_is_fitted

from dmlstats._estimator.base import restore_affine_map
from dmlstats._estimator.serialization import declare_fields
from dmlstats._solvers.direct.affine import Affine
from dmlstats._solvers.glm.driver import GlmFit
from dmlstats._solvers.optimize.line_search import Solution
from dmlstats._validation import (
    check_flags,
    check_nonnegative,
)
from dmlstats._warnings import warn
from dmlstats.linear_model._glm_inference import GlmInferenceMixin

GLM_SOLVERS = "auto", "lbfgs", "newton-cd", "newton-cd-gram", "newton-cg", "newton-cholesky"


class GlmBase(GlmInferenceMixin):
    """Holds a row of coefficients and an intercept for each score, and their standard errors."""

    _stored_fields = declare_fields(
        "coef_",
        "intercept_",
        "n_iter_",
        coef="_coef",
        intercept="_intercept",
        bias="_bias",
        center="_center",
    )
    alpha: float
    l1_ratio: float
    solver: str
    warm_start: bool
    fit_intercept: bool
    max_iter: int
    tol: float
    # The scores at the center. If that is large, `intercept_` suffers cancellation.
    _bias: np.ndarray | None
    _unpenalized_setting: str
    _separation_message: str
    _accepts_sparse = True

    @property
    def solver_(self) -> str:
        """`solver`, with "auto" replaced by the name of Newton's method for this penalty."""
        check_is_fitted(self)
        if self.solver != "auto":
            return self.solver
        return "newton-cd-gram" if self.l1_ratio else "newton-cholesky"

    def _check_parameters(self) -> None:
        check_flags(self, "fit_intercept", "warm_start")
        check_nonnegative(self, "alpha", "tol")
        check_nonnegative(self, "l1_ratio", max_value=1)
        if self.l1_ratio and self.solver in ("lbfgs", "newton-cg", "newton-cholesky", "sag"):
            raise ValueError(
                f"The solver {self.solver!r} does not support l1_ratio > 0; got "
                f"l1_ratio={self.l1_ratio}. Use solver='auto'."
            )

    def _get_start(self) -> np.ndarray | None:
        """Return the `start` of a `GlmProblem`."""
        if not (self.warm_start and hasattr(self, "coef_")):
            return None
        affine = self._build_affine_map()
        return np.column_stack([affine.matrix.T, affine.bias - affine.center @ affine.matrix])

    def _set_coefficients(self, fit: GlmFit, estimate_dispersion: bool = False) -> float | None:
        """Set the float64 coefficients and errors. Return the dispersion of an unpenalized fit."""
        solution, is_modeled = fit.solution, fit.null_model.is_modeled
        if not solution.converged:
            warn(
                f"{type(self).__name__} did not converge in {solution.n_iter} iterations. "
                + self._explain_nonconvergence(solution),
                ConvergenceWarning,
            )
        x = solution.x
        if is_modeled is not None and not is_modeled.all():
            x = np.zeros((len(is_modeled), x.shape[1]))
            x[:, -1], x[is_modeled] = -np.inf, solution.x
        self._center, self._coef, self._bias = fit.center, x[:, :-1].copy(), x[:, -1].copy()
        self._intercept = x[:, -1] - np.einsum("kj,j", self._coef, fit.center)
        return self._set_inference_attributes(fit, estimate_dispersion)

    def _explain_nonconvergence(self, solution: Solution) -> str:
        if solution.is_unbounded:
            return self._separation_message
        if solution.is_collinear:
            return (
                "Some features are collinear to within a relative 1e-6, and the solver cannot "
                "resolve their difference. Subtract or center them first, or increase the penalty."
            )
        if solution.n_iter == self.max_iter:
            return f"Increase max_iter={self.max_iter}, or the penalty."
        return "Rounding errors prevent further progress. Increase the penalty."

    def _build_affine_map(self) -> Affine:
        return restore_affine_map(self, lambda: self._center)
