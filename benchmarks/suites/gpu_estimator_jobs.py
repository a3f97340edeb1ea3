"""Builds the GPU benchmark's jobs for an estimator's methods."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

from sklearn.base import clone

from benchmarks.suites.gpu_functions import compute_accuracy, compute_r2
from benchmarks.suites.gpu_job import BANDWIDTH_BOUND, PER_ROW, GpuJob
from benchmarks.suites.gpu_libraries import Library

TRAINING_ROWS = 20_000
# Scores of about 100 carry float32 rounding errors of 1e-5 into the probabilities.
PROBABILITY_TOLERANCE = 1e-4
# The fraction of rows that may be ties between two labels, within rounding.
LABEL_TOLERANCE = 1e-3

type Formula = Callable[..., Any]


@dataclass(frozen=True)
class EstimatorJobs:
    """An unfitted estimator, and the roles of the arguments of its `fit`."""

    estimator: Any
    roles: tuple[str, ...] = ("X",)
    # The rows on which a model is fitted before its other methods are timed. None is all.
    training_rows: int | None = TRAINING_ROWS

    def _format_name(self, method: str) -> str:
        estimator_type = type(self.estimator)
        return f"{estimator_type.__module__.split('.')[1]}.{estimator_type.__name__}.{method}"

    def _fit_copy(self, *arrays: Any) -> Any:
        return clone(self.estimator).fit(*arrays)

    def _train_model(self, get_arrays: Callable[..., list[Any]]) -> Any:
        return self._fit_copy(*(array[: self.training_rows] for array in get_arrays(self.roles)))

    def create_fit_job(
        self, attribute: str, formula: Formula, suffix: str = "", **fields: Any
    ) -> GpuJob:
        """Return the job of `fit`, whose `formula` gives the fitted `attribute`."""
        fields = {"call": self._fit_copy, "get_answer": attrgetter(attribute)} | fields
        return GpuJob(self._format_name("fit") + suffix, self.roles, formula=formula, **fields)

    def create_method_job(self, method: str, formula: Formula, **fields: Any) -> GpuJob:
        is_score = method == "score"
        argument_count = len(self.roles) if is_score else 1

        def call_method(model: Any, *arrays: Any) -> Any:
            return getattr(model, method)(*arrays[:argument_count])

        defaults = {"roles": self.roles[:argument_count], "train": self._train_model}
        defaults |= BANDWIDTH_BOUND if is_score else PER_ROW
        name = self._format_name(method)
        return GpuJob(name, call=call_method, formula=formula, **defaults | fields)

    def create_regressor_jobs(self, predict: Formula) -> Iterator[GpuJob]:
        yield self.create_method_job("predict", predict)
        yield self.create_method_job(
            "score", lambda xp, model, X, y: compute_r2(xp, y, predict(xp, model, X))
        )

    def create_classifier_jobs(self, compute_scores: Formula) -> Iterator[GpuJob]:
        """Return the jobs of a model whose unnormalized log probabilities are `compute_scores`.

        For two classes, `compute_scores` may return the log odds alone.
        """

        def predict(xp: Library, model: Any, X: Any) -> Any:
            scores = compute_scores(xp, model, X)
            return xp.cast(scores > 0, "int32") if scores.ndim == 1 else scores.argmax(1)

        def predict_proba(xp: Library, model: Any, X: Any) -> Any:
            scores = compute_scores(xp, model, X)
            if scores.ndim == 2:
                return xp.apply_softmax(scores)
            negative = 1 / (1 + xp.exp(scores))
            return xp.stack([negative, 1 - negative], 1)

        yield self.create_method_job("predict", predict, tolerance=LABEL_TOLERANCE)
        yield self.create_method_job(
            "predict_proba", predict_proba, tolerance=PROBABILITY_TOLERANCE
        )
        yield self.create_method_job(
            "score", lambda xp, model, X, y: compute_accuracy(xp, y, predict(xp, model, X))
        )


def apply_affine(xp: Library, X: Any, matrix: Any, offset: Any) -> Any:
    """Return `X @ matrix + offset`, for a NumPy `matrix` and `offset`."""
    return xp.apply_affine(X, xp.upload(matrix, X), xp.upload(offset, X))


def predict_linear(xp: Library, model: Any, X: Any) -> Any:
    coef = model.coef_
    return apply_affine(xp, X, coef[0] if len(coef) == 1 else coef.T, model.intercept_)
