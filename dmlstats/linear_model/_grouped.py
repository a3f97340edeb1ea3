"""One least-squares fit for each group of rows."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from sklearn.utils.validation import check_is_fitted

from dmlstats._engine.dataset import Dataset
from dmlstats._estimator.base import AlgorithmFactory
from dmlstats._estimator.serialization import declare_fields
from dmlstats._solvers.linear.grouped_least_squares import (
    GroupedFit,
    fit_groups,
    read_shifted_columns,
)
from dmlstats._solvers.linear.label_columns import (
    LabelLookup,
    build_label_index,
    raise_unknown_label,
)
from dmlstats._solvers.linear.ols_inference import check_weight_sum
from dmlstats._summaries.core.block import Block
from dmlstats._summaries.core.group_codes import encode_groups
from dmlstats._summaries.moments.mean_variance import get_degrees_of_freedom, ignore_fp_errors
from dmlstats._validation import check_flags
from dmlstats.linear_model._inference import Inference, build_summary_table, get_term_index
from dmlstats.linear_model._labeled_regressor import LabeledRegressor
from dmlstats.stats._results import append_index_level


class GroupedRegression(LabeledRegressor):
    """A separate least-squares fit for each group of rows, all from one pass.

    Each group's results are those of `LinearRegression` on its rows. There may be up to 1,000,000
    groups.

    Parameters
    ----------
    by : column name or index, or a list of them
        The columns of X that hold the labels. Each combination that occurs is a group, and the
        other columns are the regressors.
    fit_intercept : bool, default=True
    weight_type : {"frequency", "precision"}, default="frequency"
        As for `LinearRegression`.
    handle_unknown : {"nan", "ignore", "error"}, default="nan"
        What `predict` does with a group that the fit did not have. "ignore" predicts the mean
        target of all rows. `score` raises for such a group unless this is "ignore".

    Attributes
    ----------
    groups_ : Index
        The sorted labels, in the order of the other attributes' rows.
    coef_ : ndarray of shape (n_groups, n_regressors)
    intercept_, n_observations_, df_resid_, r_squared_, residual_std_ : ndarray of shape (n_groups,)
        Without an intercept, R² is measured about zero.
    n_features_in_ : int
    feature_names_in_ : ndarray of shape (n_features_in_,)
        Defined only if all column names of X are strings. It includes `by`.

    Examples
    --------
    >>> import pandas as pd
    >>> from dmlstats.linear_model import GroupedRegression
    >>> df = pd.DataFrame({"shop": [*"aaabbb"], "x": [0, 1, 2] * 2, "y": [0, 3, 4, 9, 8, 5]})
    >>> GroupedRegression(by="shop").fit(df, y="y").summary()["coef"].round(2).to_dict()
    {('a', 'intercept'): 0.33, ('a', 'x'): 2.0, ('b', 'intercept'): 9.33, ('b', 'x'): -2.0}
    """

    _stored_fields = declare_fields("coef_", "intercept_", fit=("_fit", GroupedFit))
    _label_parameter = "by"

    def __init__(
        self,
        by: Any,
        *,
        fit_intercept: bool = True,
        weight_type: str = "frequency",
        handle_unknown: str = "nan",
    ) -> None:
        self.by = by
        self.fit_intercept = fit_intercept
        self.weight_type = weight_type
        self.handle_unknown = handle_unknown

    def summary(self, *, alpha: float = 0.05) -> pd.DataFrame:
        """Return the classical table of `LinearRegression.summary`, indexed by group and term.

        All but `coef` are NaN for a coefficient that its group's rows cannot identify.
        """
        fit, terms = self._get_fit(), self._get_terms()
        largest = fit.observation_counts.argmax()
        check_weight_sum(
            "summary", fit.observation_counts[largest], fit.ranks[largest] + fit.has_intercept,
            fit.row_counts[largest],
        )  # fmt: skip
        errors = fit.unit_errors[:, not fit.has_intercept :] * self.residual_std_[:, None]
        index = append_index_level(self.groups_, terms).set_names("term", level=-1)
        dof = self.df_resid_.repeat(len(terms))
        return build_summary_table(self._get_estimates().ravel(), errors.ravel(), dof, alpha, index)

    def compute_inference(self, group: Any) -> Inference:
        """Return the coefficients of the group with this label, with their classical covariance."""
        index = self.groups_.get_loc(group)
        if not isinstance(index, int | np.integer):
            raise KeyError(
                f"group={group!r} must be a tuple with a label for each of by={self.by!r}."
            )
        statistics = self._fit.build_inference(int(index))
        statistics.check_weight_sum("compute_inference")
        covariance = statistics.bread.scale(statistics.residual_std[0] ** 2)
        coef = pd.Series(self._get_estimates()[index], self._get_terms(), name="coef")
        return Inference(
            coef, covariance.to_terms(self._fit.has_intercept), statistics.residual_dof, True
        )

    @property
    def groups_(self) -> pd.Index:
        return build_label_index(self._get_fit().levels, self._split_column_names()[0])

    @property
    def n_observations_(self) -> np.ndarray:
        return 1.0 * self._get_fit().observation_counts

    @property
    def df_resid_(self) -> np.ndarray:
        return get_degrees_of_freedom(
            self.n_observations_, self._fit.ranks + self._fit.has_intercept
        )

    @property
    def residual_std_(self) -> np.ndarray:
        return np.sqrt(self._get_fit().compute_sums_of_squares()[1] / self.df_resid_)

    @property
    @ignore_fp_errors
    def r_squared_(self) -> np.ndarray:
        totals, residuals = self._get_fit().compute_sums_of_squares()
        return np.where(totals > 0, 1 - residuals / totals, np.nan)

    def _get_fit(self) -> GroupedFit:
        check_is_fitted(self)
        return self._fit

    def _get_terms(self) -> pd.Index:
        names = self._split_column_names()[1]
        return get_term_index(names, len(names), self._fit.has_intercept)

    def _get_estimates(self) -> np.ndarray:
        return np.column_stack([self.intercept_, self.coef_])[:, not self._fit.has_intercept :]

    def _check_parameters(self) -> None:
        super()._check_parameters()
        check_flags(self, "fit_intercept")

    def _build_labeled_algorithm(
        self, label_indices: tuple[int, ...]
    ) -> AlgorithmFactory[GroupedFit]:
        is_precision = self.weight_type == "precision"
        return partial(fit_groups, label_indices, bool(self.fit_intercept), is_precision)

    def _set_fitted_attributes(self, data: Dataset, fit: GroupedFit) -> None:
        self._fit, self.coef_ = fit, fit.coef.copy()
        self.intercept_ = fit.compute_mean_residuals(fit.origins + fit.offsets) * fit.has_intercept

    def _build_writer(self, handle_unknown: str) -> Callable[[Block, np.ndarray], None]:
        fit = self._fit
        origins = fit.origins[:, :-1] * fit.has_intercept
        biases = (fit.origins[:, -1] + fit.compute_mean_residuals(fit.offsets)) * fit.has_intercept
        mean = np.average((fit.origins + fit.offsets)[:, -1], weights=fit.weights)
        default = {"nan": np.nan, "ignore": mean, "error": None}[handle_unknown]
        return partial(
            _write_predictions, LabelLookup(fit.levels), origins, fit.coef, biases, default
        )


def _write_predictions(
    lookup: LabelLookup,
    origins: np.ndarray,
    coef: np.ndarray,
    biases: np.ndarray,
    default: float | None,
    block: Block,
    out: np.ndarray,
) -> None:
    codes, groups = encode_groups(block, block.keys[: len(lookup.levels)])
    indices = lookup.find_positions(groups)[codes]
    if default is None and (indices < 0).any():
        remedy = "Pass handle_unknown='ignore' to predict the mean target for it."
        raise_unknown_label("by", groups[codes[indices < 0]], block, remedy)
    predictions = biases[indices]
    if block.X.n_columns:
        values, shift = read_shifted_columns(replace(block, y=None))
        predictions += np.vecdot(values - (origins[indices] - shift), coef[indices])
    out[:, 0] = np.where(indices < 0, default or 0.0, predictions)
