"""Tests and intervals for the coefficients of a fitted model."""

__lazy_modules__ = ["formulaic.errors", "formulaic.utils.constraints"]

from dataclasses import dataclass, field, replace
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from formulaic.errors import FormulaicError
from formulaic.utils.constraints import LinearConstraints
from scipy import special

from dmlstats._engine.dataset import Dataset
from dmlstats._engine.inputs.column_ops import move_to_host
from dmlstats._engine.operations.row_outputs import Output, compute_output
from dmlstats._estimator.base import as_2d_table
from dmlstats._solvers.inference.covariance import Covariance
from dmlstats._solvers.inference.intervals import IntervalWriter
from dmlstats._solvers.optimize.pivoted_cholesky import scale_to_unit_diagonal
from dmlstats._summaries.moments.mean_variance import ignore_fp_errors
from dmlstats._validation import make_argument_error

_COLUMNS = pd.Index(["coef", "std_err", "statistic", "p_value", "ci_low", "ci_high"])
# A singular value or eigenvalue below this fraction of the largest is rounding error.
_RANK_TOL = 1e-13


class WaldTestResult(NamedTuple):
    """`df` counts the independent constraints. `df_denom` is None for a chi-squared test."""

    statistic: float
    pvalue: float
    df: int
    df_denom: float | None


def check_significance_level(alpha: Any) -> None:
    if not (isinstance(alpha, Real) and 0 < float(alpha) < 1):
        raise make_argument_error(alpha, "alpha", "between 0 and 1")


def _compute_quantile(dof: Any, alpha: float) -> Any:
    check_significance_level(alpha)
    return -special.ndtri(alpha / 2) if dof is None else -special.stdtrit(dof, alpha / 2)


@ignore_fp_errors
def build_summary_table(
    coef: np.ndarray, std_err: np.ndarray, dof: Any, alpha: float, index: pd.Index, null: Any = 0
) -> pd.DataFrame:
    """Return the intervals and the tests of `coef = null`, by Student's t or the normal."""
    margin, statistic = _compute_quantile(dof, alpha) * std_err, (coef - null) / std_err
    tail = special.ndtr(-abs(statistic)) if dof is None else special.stdtr(dof, -abs(statistic))
    values = np.column_stack([coef, std_err, statistic, 2 * tail, coef - margin, coef + margin])
    return pd.DataFrame(values, index, _COLUMNS.copy())


def get_term_index(feature_names: list[str] | None, count: int, has_intercept: bool) -> pd.Index:
    names = [f"x{j}" for j in range(count)] if feature_names is None else feature_names
    return pd.Index(["intercept"] * has_intercept + names)


@dataclass(frozen=True, eq=False)
class Inference:
    """The coefficients of a model with one estimate of their covariance.

    A model's `compute_inference` returns this. Its methods make no pass over the training data.

    A `hypothesis` is a set of linear constraints on the terms: text such as `"a = b, c = 1"`, a
    list of terms or of such texts, a matrix R for `R @ coef = 0`, or a tuple (R, q) for
    `R @ coef = q`. In text, a name that is not an identifier goes in backticks, and a multinomial's
    terms are `` `class:term` ``. Results that the data cannot identify are NaN.

    Attributes
    ----------
    coef : Series
        The estimates, by term.
    df_resid : float
        The denominator degrees of freedom: the residuals', or the cluster count minus 1.
    use_t : bool
        Whether tests and intervals use Student's t with `df_resid`, or else the normal.

    Examples
    --------
    >>> import pandas as pd
    >>> from dmlstats.linear_model import LinearRegression
    >>> df = pd.DataFrame({"a": [0, 1, 0, 1, 2], "b": [0, 0, 1, 1, 1], "y": [5, 7, 6, 7, 10]})
    >>> inference = LinearRegression().fit(df, "y").compute_inference(df, "y", cov_type="HC1")
    >>> round(inference.wald_test("a = b").pvalue, 3)
    0.032
    """

    coef: pd.Series
    _covariance: Covariance = field(repr=False)
    df_resid: float
    use_t: bool
    _intervals: tuple[Any, IntervalWriter] | None = field(default=None, repr=False)

    @property
    def _dof(self) -> float | None:
        return self.df_resid if self.use_t else None

    def summary(self, alpha: float = 0.05) -> pd.DataFrame:
        """Return each term's `coef`, `std_err`, `statistic`, `p_value`, `ci_low` and `ci_high`.

        The intervals have confidence 1 − alpha.
        """
        errors = self._covariance.compute_standard_errors()
        return build_summary_table(self.coef.to_numpy(), errors, self._dof, alpha, self.coef.index)

    def cov_params(self) -> pd.DataFrame:
        """Return the covariance matrix of the terms."""
        return pd.DataFrame(self._covariance.compute_matrix(), self.coef.index, self.coef.index)

    def conf_int(self, alpha: float = 0.05) -> pd.DataFrame:
        """Return each term's `ci_low` and `ci_high`, with confidence 1 − alpha."""
        return self.summary(alpha)[["ci_low", "ci_high"]]

    def t_test(self, hypothesis: Any, alpha: float = 0.05) -> pd.DataFrame:
        """Test each constraint separately, and return a row as in `summary` for its left side."""
        matrix, values = self._parse_hypothesis(hypothesis)
        errors = self._covariance.combine(matrix).compute_standard_errors()
        estimates, index = matrix @ self.coef.to_numpy(), pd.RangeIndex(len(matrix))
        return build_summary_table(estimates, errors, self._dof, alpha, index, values)

    def wald_test(self, hypothesis: Any, use_f: bool | None = None) -> WaldTestResult:
        """Test all constraints jointly: by F if `use_f`, which defaults to `use_t`, or else χ².

        Returns a named tuple of `statistic`, `pvalue`, `df` and `df_denom`.
        """
        matrix, values = self._parse_hypothesis(hypothesis)
        differences = matrix @ self.coef.to_numpy() - values
        statistic, rank = _compute_wald_statistic(differences, self._covariance.combine(matrix))
        if not (self.use_t if use_f is None else use_f):
            return WaldTestResult(statistic, float(special.chdtrc(rank, statistic)), rank, None)
        pvalue = float(special.fdtrc(rank, self.df_resid, statistic / rank))
        return WaldTestResult(statistic / rank, pvalue, rank, self.df_resid)

    def f_test(self, hypothesis: Any) -> WaldTestResult:
        """Do `wald_test` with the F distribution."""
        return self.wald_test(hypothesis, use_f=True)

    def predict_interval(
        self, X: Any, *, alpha: float = 0.05, offset: Any = None, sample_weight: Any = None
    ) -> Any:
        """Return each row's prediction with its standard error and intervals, lazily on Dask.

        Parameters
        ----------
        X, offset
            As for the model's `predict`.
        alpha : float, default=0.05
            The intervals have confidence 1 − alpha.
        sample_weight : array, Series, Dask collection, column name or number, optional
            The precision of each new observation, relative to a weight of 1 in the fit.

        Returns
        -------
        DataFrame, or an array for a Dask array or GPU data
            With the columns `mean`, `std_err`, and `ci_low` and `ci_high` for the mean. For least
            squares, `pi_low` and `pi_high` bound a new observation. The mean of a logistic
            regression is the probability of the second class.
        """
        if self._intervals is None:
            raise TypeError(
                "predict_interval is unavailable for fixed effects, for groups, and for more than "
                "two classes."
            )
        writer = replace(self._intervals[1], quantile=_compute_quantile(self._dof, alpha))
        output = Output(writer, len(writer.names), np.dtype(np.float64))
        data, output = self._prepare_interval_rows(X, output, offset, sample_weight)
        result = compute_output(
            data, output.prepend_transforms((move_to_host,)), lambda: writer.names
        )
        if not isinstance(result, np.ndarray):
            return result
        index = data.tables[0].index if isinstance(data.tables[0], pd.DataFrame) else None
        return pd.DataFrame(result, index, writer.names, copy=False)

    def _prepare_interval_rows(
        self, X: Any, output: Output, offset: Any, sample_weight: Any
    ) -> tuple[Dataset, Output]:
        """Return the dataset for `predict_interval`, and `output` as it applies to that."""
        if isinstance(X, Dataset):
            return X, output
        assert self._intervals is not None
        model = self._intervals[0]
        data = Dataset.from_arguments(
            as_2d_table(X), weights=sample_weight, expected=model._get_feature_schema(),
            offset=model._get_inference_offset(offset),
        )  # fmt: skip
        return data, output

    def _parse_hypothesis(self, hypothesis: Any) -> tuple[np.ndarray, np.ndarray]:
        """Return R and q of `R @ coef = q`."""
        terms = [
            ":".join(map(str, term)) if isinstance(term, tuple) else term
            for term in self.coef.index
        ]
        items = [hypothesis] if isinstance(hypothesis, str) else hypothesis
        is_text = isinstance(items, list | pd.Index | np.ndarray) and all(
            isinstance(item, str) for item in items
        )
        try:
            parts = [
                _parse_constraints(item, terms) for item in (items if is_text else [hypothesis])
            ]
            matrix, values = map(np.concatenate, zip(*parts, strict=True))
        except (FormulaicError, KeyError, RuntimeError, TypeError, ValueError) as error:
            raise ValueError(
                f"hypothesis={hypothesis!r:.200} is not a set of linear constraints on the "
                f"{len(terms)} terms {terms!r:.200}: {error!r}"
            ) from None
        is_finite = np.isfinite(matrix).all() and np.isfinite(values).all()
        if not (len(matrix) and is_finite and matrix.any(axis=1).all()):
            raise ValueError(
                f"hypothesis={hypothesis!r:.200} needs at least one constraint, and each needs "
                "finite numbers and a term whose factor is not 0."
            )
        return matrix, values


def _parse_constraints(item: Any, terms: list[str]) -> tuple[np.ndarray, np.ndarray]:
    """Return R and q. A term's name is not parsed, since its label may have any character."""
    if isinstance(item, str) and item in terms:
        indices = [index for index, term in enumerate(terms) if term == item]
        return 1.0 * np.equal.outer(indices, range(len(terms))), np.zeros(len(indices))
    constraints = LinearConstraints.from_spec(item, terms)
    return (
        np.asarray(constraints.constraint_matrix, np.float64),
        np.asarray(constraints.constraint_values, np.float64),
    )


def _compute_wald_statistic(differences: np.ndarray, covariance: Covariance) -> tuple[float, int]:
    """Return the χ² statistic, and the number of constraints that are not redundant."""
    matrix = covariance.compute_matrix()
    if not (np.isfinite(matrix).all() and (matrix.diagonal() > 0).all()):
        return np.nan, len(differences)
    # Orthonormal combinations of the whitened constraints keep the digits of correlated terms.
    scale = np.linalg.norm(covariance.root, axis=1)
    left, singular_values, right = np.linalg.svd(covariance.root / scale[:, None], False)
    rank = int((singular_values > _RANK_TOL * singular_values[0]).sum())
    coordinates = (differences / scale) @ left[:, :rank] / singular_values[:rank]
    matrix, scale = scale_to_unit_diagonal((right[:rank] * covariance.eigenvalues) @ right[:rank].T)
    values, vectors = np.linalg.eigh(matrix)
    if values[0] < _RANK_TOL * values[-1]:  # Too few clusters, or an indefinite two-way covariance.
        return np.nan, rank
    return float((((coordinates / scale) @ vectors) ** 2 / values).sum()), rank
