"""The inference methods of the generalized linear models."""

from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from scipy import special
from sklearn.utils.validation import check_is_fitted

from dmlstats._estimator.serialization import declare_fields
from dmlstats._solvers.direct.affine import Affine
from dmlstats._solvers.glm.driver import MAX_UNPENALIZED_COEFFICIENTS, GlmFit
from dmlstats._solvers.glm.families import TweedieFamily
from dmlstats._solvers.glm.inference import GlmStatistics
from dmlstats._solvers.glm.likelihood import sum_tweedie_series
from dmlstats._solvers.inference.intervals import IntervalWriter
from dmlstats._solvers.inference.likelihood import Likelihood
from dmlstats._solvers.inference.sandwich import check_fit_weight, get_small_sample_factor
from dmlstats._solvers.linear.ols_inference import MissingStatisticError
from dmlstats._summaries.moments.mean_variance import get_degrees_of_freedom
from dmlstats.linear_model._inference import Inference, build_summary_table, get_term_index
from dmlstats.linear_model._inference_mixin import InferenceMixin


def _define_criterion(name: str, docstring: str) -> property:
    return property(lambda model: getattr(model._get_likelihood(f"{name}_"), name), doc=docstring)


class GlmInferenceMixin(InferenceMixin):
    _stored_fields = declare_fields(
        standard_errors="_standard_errors", statistics=("_statistics", GlmStatistics)
    )
    # A row for each output. Models of earlier releases have these, but no `_statistics`.
    _standard_errors: np.ndarray | None
    _statistics: GlmStatistics | None = None
    # None for a classifier.
    _fitted_family: TweedieFamily | None = None
    _unpenalized_setting: str

    log_likelihood_ = _define_criterion("log_likelihood", "That of a fit without a penalty.")
    aic_ = _define_criterion("aic", "Akaike's information criterion.")
    bic_ = _define_criterion("bic", "The Bayesian information criterion.")

    def compute_inference(
        self,
        X: Any = None,
        y: Any = None,
        sample_weight: Any = None,
        *,
        cov_type: str = "nonrobust",
        groups: Any = None,
        offset: Any = None,
    ) -> Inference:
        """Return the coefficients of an unpenalized fit with their covariance.

        As in statsmodels, tests use the normal distribution, and weights are frequencies. With
        three classes or more, each but the first has terms, for its log-odds against the first.

        Parameters
        ----------
        X, y, sample_weight, offset
            The data of the fit. Only robust errors need it, and they make one pass over it.
        cov_type : {"nonrobust", "HC0", "HC1", "HC2", "HC3", "cluster"}, default="nonrobust"
            The Fisher information, or a sandwich for independent rows or for clusters. As in
            statsmodels' GLMs, HC1 to HC3 have no small-sample correction, and equal HC0.
        groups : array, Series, Dask collection or column name, or a list of two, optional
            Each row's cluster, as a label of any type. Two columns give two-way clustering.

        Examples
        --------
        >>> from dmlstats.linear_model import PoissonRegressor
        >>> X, y = [[0], [0], [1], [1]], [1, 3, 7, 9]
        >>> PoissonRegressor(alpha=0).fit(X, y).summary(X, y, cov_type="HC0").round(2)
                   coef  std_err  statistic  p_value  ci_low  ci_high
        intercept  0.69     0.35       1.96     0.05    0.00     1.39
        x0         1.39     0.36       3.80     0.00    0.67     2.10
        """
        statistics, family = self._get_statistics("summary"), self._fitted_family
        data, key_count = self._create_inference_dataset(
            X, y, sample_weight, cov_type, groups, offset
        )
        predict, bread = self._build_affine_map(), statistics.bread
        dof = float(get_degrees_of_freedom(statistics.weight, bread.rank))
        if family is None:
            outputs = self._get_output_classes()
            predict = Affine(
                predict.center, self._to_outputs(predict.matrix.T).T, self._to_outputs(predict.bias)
            )
            compute_meat = partial(statistics.compute_categorical_meat, self.classes_, outputs)
            invert_link: Any = _invert_logit
        else:
            compute_meat = partial(statistics.compute_tweedie_meat, family)
            invert_link = _invert_log if family.has_log_link else None
        if data is None:
            covariance = bread.scale(statistics.dispersion)
        else:
            meat = data.run(partial(compute_meat, predict, key_count))
            factor = get_small_sample_factor(
                "cluster" if key_count else "HC0", statistics.weight, dof
            )
            covariance, dof = bread.with_meat(meat.matrix).scale(factor), meat.get_dof(dof)
        intervals = (self, IntervalWriter(predict, covariance, invert_link))
        terms = covariance.to_terms(self._has_intercept_term)
        return Inference(
            self._get_estimates(), terms, dof, False, intervals if len(self._coef) == 1 else None
        )

    def predict_interval(self, X: Any, **options: Any) -> Any:
        """Do `Inference.predict_interval` with the covariance from the Fisher information."""
        return self.compute_inference().predict_interval(X, **options)

    def compute_likelihood(self, X: Any, y: Any, sample_weight: Any = None) -> Likelihood:
        """Return a named tuple of `log_likelihood`, `aic` and `bic`, given the data of the fit.

        Only a Tweedie power between 1 and 2 needs this: its density is a series that takes a slow
        pass. Other models return their attributes of these names.
        """
        statistics, series_sum = self._get_statistics("compute_likelihood"), 0.0
        if (power := self._get_series_power()) is not None:
            data = self._create_dataset_with_target(X, y, sample_weight)
            weight, series_sum = data.run(partial(sum_tweedie_series, power, statistics.dispersion))
            check_fit_weight(weight, statistics.weight)
        log_likelihood = statistics.log_likelihood + float(series_sum)
        return Likelihood.from_fit(log_likelihood, statistics.bread.rank, statistics.weight)

    def _get_series_power(self) -> float | None:
        family = self._fitted_family
        return family.power if family is not None and 1 < family.power < 2 else None

    def _get_likelihood(self, name: str) -> Likelihood:
        self._get_statistics(name)
        if (power := self._get_series_power()) is not None:
            raise MissingStatisticError(
                f"{name} needs a pass over the data with power={power:g}. Call "
                "compute_likelihood(X, y) with the data of the fit."
            )
        return self.compute_likelihood(None, None)

    def _set_inference_attributes(self, fit: GlmFit, estimate_dispersion: bool) -> float | None:
        """Set what inference needs, and return the dispersion of an unpenalized fit."""
        self._standard_errors = None
        statistics = GlmStatistics.from_fit(fit, self.fit_intercept, estimate_dispersion)
        if statistics is None:
            return None
        bread, output_count = statistics.bread, max(len(fit.solution.x) - 1, 1)
        if statistics.weight >= max(bread.rank / output_count, 1 + 1e-6):
            covariance = bread.scale(statistics.dispersion).to_terms(self.fit_intercept)
            self._standard_errors = covariance.compute_standard_errors().reshape(output_count, -1)
            self._statistics = statistics
        return statistics.dispersion

    def _build_summary(self, alpha: float, *data: Any, **options: Any) -> pd.DataFrame:
        errors = self._get_standard_errors("summary")
        if self._statistics is not None or options:
            return super()._build_summary(alpha, *data, **options)
        coef = self._get_estimates()
        return build_summary_table(coef.to_numpy(), errors.ravel(), None, alpha, coef.index)

    def _get_standard_errors(self, name: str) -> np.ndarray:
        check_is_fitted(self)
        if self._standard_errors is None:
            raise MissingStatisticError(
                f"{name} needs a fit without a penalty ({self._unpenalized_setting}), of at most "
                f"{MAX_UNPENALIZED_COEFFICIENTS:,} coefficients, or half as many features if they "
                "are sparse. It also needs sum(sample_weight) to be over 1 and at least the number "
                "of coefficients. Weights are frequencies: scale them to sum to the number of "
                "observations."
            )
        return self._standard_errors

    def _get_statistics(self, name: str) -> GlmStatistics:
        self._get_standard_errors(name)
        if self._statistics is None:
            raise MissingStatisticError(
                f"This {type(self).__name__} was stored by an earlier release, with only the "
                "table of summary(). Fit it again for other statistics."
            )
        return self._statistics

    @property
    def _has_intercept_term(self) -> bool:
        return self._get_standard_errors("summary").shape[1] > self.n_features_in_

    def _get_output_classes(self) -> np.ndarray:
        """Return the indices of the classes that have terms."""
        is_binary = len(self._coef) == 1
        return np.array([1]) if is_binary else np.flatnonzero(np.isfinite(self._intercept))[1:]

    def _to_outputs(self, values: np.ndarray) -> np.ndarray:
        """Return a multinomial's rows as differences from that of its reference class."""
        if len(values) == 1:
            return values
        return values[self._get_output_classes()] - values[np.isfinite(self._intercept).argmax()]

    def _get_estimates(self) -> pd.Series:
        has_intercept = self._has_intercept_term
        index = get_term_index(self._column_names, self.n_features_in_, has_intercept)
        if len(self._coef) > 1:
            index = pd.MultiIndex.from_product([self.classes_[self._get_output_classes()], index])
        estimates = self._to_outputs(np.column_stack([self._intercept, self._coef]))
        return pd.Series(estimates[:, not has_intercept :].ravel(), index, name="coef")

    def _get_inference_offset(self, offset: Any) -> Any:
        if not self._accepts_offset:
            return super()._get_inference_offset(offset)
        offset = self._resolve_offset(offset)
        self._check_offset(offset is not None)
        return offset


def _invert_logit(scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    probabilities = special.expit(scores)
    return probabilities, probabilities * special.expit(-scores)


def _invert_log(scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return (means := np.exp(scores)), means
