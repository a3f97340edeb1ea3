"""The inference methods that all models with a coefficient covariance share."""

from abc import abstractmethod
from numbers import Real
from typing import Any

import pandas as pd

from dmlstats._engine.dataset import Dataset
from dmlstats._engine.inputs.column_roles import parse_column_names
from dmlstats._engine.inputs.table_types import get_column_labels
from dmlstats._estimator.base import Estimator, as_2d_table, create_training_dataset
from dmlstats._solvers.inference.sandwich import COVARIANCE_TYPES
from dmlstats._validation import check_option
from dmlstats.linear_model._inference import Inference, WaldTestResult, check_significance_level


class InferenceMixin(Estimator):
    """Provides shortcuts to the methods of the `Inference` that `compute_inference` returns."""

    @abstractmethod
    def compute_inference(
        self, X: Any = None, y: Any = None, sample_weight: Any = None
    ) -> Inference:
        """Return the coefficients with their covariance. Subclasses add keyword parameters."""

    def summary(
        self,
        X: Any = None,
        y: Any = None,
        sample_weight: Any = None,
        *,
        alpha: float = 0.05,
        **options: Any,
    ) -> pd.DataFrame:
        """Return each coefficient with its standard error, test and confidence interval.

        Parameters
        ----------
        X, y, sample_weight, **options
            As for `compute_inference`, which has `cov_type` and `groups`.
        alpha : float, default=0.05
            The intervals have confidence 1 − alpha.

        Returns
        -------
        DataFrame
            With the columns `coef`, `std_err`, `statistic`, `p_value`, `ci_low` and `ci_high`, and
            a row for any `intercept` and for each feature, under each target or class if there are
            several. All but `coef` are NaN for a coefficient that the data cannot identify.

        Examples
        --------
        >>> from dmlstats.linear_model import LinearRegression
        >>> model = LinearRegression().fit([[0], [1], [2], [3]], [1, 2, 5, 6])
        >>> model.summary().round(2)
                   coef  std_err  statistic  p_value  ci_low  ci_high
        intercept   0.8     0.53       1.51     0.27   -1.48     3.08
        x0          1.8     0.28       6.36     0.02    0.58     3.02
        """
        check_significance_level(alpha)
        return self._build_summary(alpha, X, y, sample_weight, **options)

    def conf_int(self, *data: Any, alpha: float = 0.05, **options: Any) -> pd.DataFrame:
        """Return the columns `ci_low` and `ci_high` of `summary`."""
        return self.summary(*data, alpha=alpha, **options)[["ci_low", "ci_high"]]

    def cov_params(self, *data: Any, **options: Any) -> pd.DataFrame:
        """Return the terms' covariance matrix. The arguments are those of `compute_inference`."""
        return self.compute_inference(*data, **options).cov_params()

    def t_test(
        self, hypothesis: Any, *data: Any, alpha: float = 0.05, **options: Any
    ) -> pd.DataFrame:
        """Do `Inference.t_test`. The other arguments are those of `compute_inference`."""
        return self.compute_inference(*data, **options).t_test(hypothesis, alpha)

    def wald_test(
        self, hypothesis: Any, *data: Any, use_f: bool | None = None, **options: Any
    ) -> WaldTestResult:
        """Do `Inference.wald_test`. The other arguments are those of `compute_inference`."""
        return self.compute_inference(*data, **options).wald_test(hypothesis, use_f)

    def f_test(self, hypothesis: Any, *data: Any, **options: Any) -> WaldTestResult:
        """Do `Inference.f_test`. The other arguments are those of `compute_inference`."""
        return self.compute_inference(*data, **options).f_test(hypothesis)

    def _build_summary(self, alpha: float, *data: Any, **options: Any) -> pd.DataFrame:
        return self.compute_inference(*data, **options).summary(alpha)

    def _get_inference_offset(self, offset: Any) -> Any:
        """Return the offset of the rows that inference reads, given the caller's."""
        if offset is not None:
            raise TypeError(f"{type(self).__name__} takes no offset.")

    def _create_inference_dataset(
        self, X: Any, y: Any, sample_weight: Any, cov_type: str, groups: Any, offset: Any = None
    ) -> tuple[Dataset | None, int]:
        """Return the data if `cov_type` needs it, and how many of its last keys are clusters."""
        check_option(cov_type, "cov_type", COVARIANCE_TYPES)
        if (cov_type == "cluster") != (groups is not None):
            raise ValueError(
                "cov_type='cluster' and groups require each other: pass both, or neither."
            )
        if isinstance(X, Real):
            raise TypeError(f"X={X!r} is not a table. Pass a significance level as alpha={X!r}.")
        if cov_type == "nonrobust":
            return None, 0
        if isinstance(X, Dataset):
            data = X
        elif X is None or y is None:
            raise ValueError(
                f"cov_type={cov_type!r} needs the training data, but "
                f"{'X' if X is None else 'y'}=None. Pass the X and y of the fit."
            )
        else:
            X = as_2d_table(X)
            data = create_training_dataset(
                [self], X, y, sample_weight, self._get_feature_schema(),
                self._parse_groups(X, groups), self._get_inference_offset(offset),
            )  # fmt: skip
        key_count = sum(key.n_columns for key in data.reader.keys[self._target_type == "labels" :])
        if key_count > 2:
            raise ValueError(f"groups must be one or two columns of labels, got {key_count}.")
        return data, key_count

    def _parse_groups(self, X: Any, groups: Any) -> dict[str, Any]:
        """Return the keys in `groups`, by the names that error messages use."""
        if groups is None:
            return {}
        is_list = isinstance(groups, list | tuple) and len(groups) == 2
        is_list = is_list and any(
            isinstance(item, list) or getattr(item, "ndim", 0) for item in groups
        )
        parts = groups if is_list else parse_column_names(X, groups) or [groups]
        labels, features = get_column_labels(X), self._column_names or ()

        def resolve_feature(part: Any) -> Any:
            # A column that an argument names would no longer count as a feature.
            is_feature = isinstance(part, str | int) and str(part) in features
            return X[part] if is_feature and labels is not None and part in labels else part

        names = ["groups"] if len(parts) == 1 else [f"groups[{i}]" for i in range(len(parts))]
        return dict(zip(names, map(resolve_feature, parts), strict=True))
