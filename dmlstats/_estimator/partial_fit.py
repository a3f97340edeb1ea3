"""The bases of estimators that have `partial_fit`."""

from abc import abstractmethod
from functools import partial
from typing import Any, Self

from dmlstats._engine.core.algorithm import Algorithm, LazyRows
from dmlstats._engine.dataset import Dataset
from dmlstats._estimator.base import AlgorithmFactory, Estimator, roll_back_on_failure
from dmlstats._estimator.resource_parameters import with_resource_parameters
from dmlstats._solvers.direct.solver_selection import compute_qr_factor
from dmlstats._summaries.moments.qr_factor import QRFactor


class MissingFactorError(ValueError, AttributeError):
    """Like scikit-learn's `NotFittedError`, it suits both methods and attributes."""


class IncrementalEstimator(Estimator):
    """Stores a summary of its data, into which `partial_fit` merges more rows."""

    @with_resource_parameters
    def partial_fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Add rows to the fit, in one pass. The result is that of one fit on all the rows so far.

        The arguments are those of `fit`. If this fails, the model is unchanged.
        """
        if not hasattr(self, "n_features_in_"):
            return self.fit(X, y, sample_weight)
        self._check_parameters()
        data = self._create_dataset_with_target(X, y, sample_weight)
        with roll_back_on_failure([self]):
            self._set_fitted_attributes(data, data.run(self._build_partial_fit_algorithm(data)))
        return self

    @abstractmethod
    def _build_partial_fit_algorithm(self, data: Dataset) -> AlgorithmFactory[Any]:
        """Return the fit algorithm that starts from the stored summary."""


class QREstimator(IncrementalEstimator):
    """Stores a QR factor of its data, unless `fit` selected an iterative solver."""

    _qr_factor: QRFactor | None

    def partial_fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Add rows to the fit, in one pass. The result is that of one fit on all the rows so far.

        The arguments are those of `fit`. If this fails, the model is unchanged. Unlike `fit`, it
        stores a QR factor for any number of features, and raises if that exceeds the memory.
        """
        if hasattr(self, "n_features_in_"):
            return super().partial_fit(X, y, sample_weight)
        return self._run_fit(self._build_direct_algorithm, X, y, sample_weight)

    @abstractmethod
    def _build_problem(self, data: Dataset) -> Any:
        """Return a solver with the methods `fit_direct(rows)` and `solve(rows, factor)`."""

    def _build_direct_algorithm(self, data: Dataset) -> AlgorithmFactory[Any]:
        """Return the fit algorithm that computes a QR factor, for any number of features."""
        return self._build_problem(data).fit_direct

    def _build_partial_fit_algorithm(self, data: Dataset) -> AlgorithmFactory[Any]:
        previous = self._get_qr_factor("partial_fit")
        return partial(_solve_with_extended_factor, self._build_problem(data), previous)

    def _get_qr_factor(self, attribute_name: str) -> QRFactor:
        if self._qr_factor is None:
            raise MissingFactorError(
                f"{attribute_name} is unavailable: with n_features_in_={self.n_features_in_}, "
                f"{type(self).__name__}.fit() used an iterative solver, which stores no QR factor. "
                "Call partial_fit() on a new estimator to use the direct solver, which is slower "
                "and needs memory for the factor."
            )
        return self._qr_factor


def _solve_with_extended_factor(problem: Any, previous: QRFactor, rows: LazyRows) -> Algorithm[Any]:
    factor = yield from compute_qr_factor(rows, len(previous.r_factor))
    return problem.solve(rows, previous.merge_pair(factor))
