"""Fixed effects, regressions by group, the bootstrap, and robust errors out of core."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from benchmarks.data import JobInput, Moments
from benchmarks.implementations import import_object
from benchmarks.job import Implementation, Job
from benchmarks.jobs.core import count_gram_operations

N_RESAMPLES = 1000
N_YEARS, WORKERS_PER_FIRM = 10, 23
PANEL_SHAPES = ("10Mx2", "2000x2")
ROWS_PER_GROUP = 1000
OUT_OF_CORE_LEVELS = 20_011, 503


def draw_easy_factors(row_count: int) -> list[NDArray]:
    """Return workers, and a firm at random for each row: the "simple" design of fixest."""
    firm_count = row_count // N_YEARS // WORKERS_PER_FIRM
    return [
        np.arange(row_count) // N_YEARS,
        np.random.default_rng(0).integers(0, firm_count, row_count),
    ]


def draw_hard_factors(row_count: int) -> list[NDArray]:
    """Return workers, firms that form a long ring, and years: the "difficult" design of fixest."""
    rows = np.arange(row_count)
    return [rows // N_YEARS, rows % (row_count // N_YEARS // WORKERS_PER_FIRM), rows % N_YEARS]


def with_factors(draw: Callable[[int], list[NDArray]]) -> Callable[[JobInput], JobInput]:
    """Append factors as the last columns, and add their effects to y and the first feature."""

    def prepare(data: JobInput) -> JobInput:
        factors, rng = draw(len(data.y)), np.random.default_rng(1)
        effects = sum(rng.standard_normal(codes.max() + 1)[codes] for codes in factors)
        columns = [data.X[:, 0] + effects.astype(data.X.dtype), *data.X[:, 1:].T, *factors]
        frame = pd.DataFrame({f"x{j}": column for j, column in enumerate(columns)})
        return JobInput(frame, data.y + effects.astype(data.y.dtype))

    return prepare


def make_fixed_effects_job(draw: Callable[[int], list[NDArray]], factor_count: int) -> Job:
    def candidate(data: JobInput) -> Any:
        factors = list(data.X.columns[-factor_count:])
        model = import_object("dmlstats.linear_model.FixedEffectsRegression")(factors)
        return model.fit(*data).summary()["coef"]

    def peer(data: JobInput) -> Any:
        names = list(data.X.columns)
        formula = f"y ~ {' + '.join(names[:-factor_count])} | {' + '.join(names[-factor_count:])}"
        options = {"vcov": "iid", "copy_data": False, "store_data": False, "lean": True}
        return import_object("pyfixest.feols")(formula, data.X.assign(y=data.y), **options).coef()

    return Job(
        candidate=candidate,
        peers={"pyfixest": peer},
        exact=peer,
        prepare=with_factors(draw),
        operations=count_gram_operations,
        values_per_row=lambda p: p + 1 + factor_count,
        speedup=3,
        tolerance=1e-5,
        shapes=PANEL_SHAPES,
    )


def fit_groups(data: JobInput) -> Any:
    return (
        import_object("dmlstats.linear_model.GroupedRegression")(data.X.columns[-1])
        .fit(*data)
        .coef_
    )


def fit_groups_in_pandas(data: JobInput) -> Any:
    def solve(group: pd.DataFrame) -> NDArray:
        values = group.to_numpy(np.float64)
        values = values - values.mean(axis=0)
        return np.linalg.lstsq(values[:, :-1], values[:, -1])[0]

    return np.stack(data.X.assign(y=data.y).groupby(data.X.columns[-1]).apply(solve).to_list())


def draw_groups(row_count: int) -> list[NDArray]:
    return [np.random.default_rng(0).integers(0, row_count // ROWS_PER_GROUP, row_count)]


def make_bootstrap(is_regression: bool) -> Implementation:
    def run(data: JobInput) -> Any:
        arguments = data if is_regression else [data.y]
        options = {"n_resamples": N_RESAMPLES, "random_state": 0}
        return import_object("dmlstats.stats.bootstrap")(*arguments, **options).standard_error

    return run


def add_constant(X: NDArray) -> NDArray:
    return np.column_stack([np.ones(len(X)), X])


def bootstrap_mean_in_scipy(data: JobInput) -> Any:
    options = {
        "n_resamples": N_RESAMPLES,
        "batch": 1 + 2**20 // len(data.y),
        "method": "percentile",
    }
    return import_object("scipy.stats.bootstrap")(
        (data.y,), np.mean, rng=0, **options
    ).standard_error


def bootstrap_regression_in_numpy(data: JobInput) -> Any:
    """Resample the rows and solve the normal equations, which is faster than any estimator."""
    rows, rng = add_constant(np.column_stack(data)), np.random.default_rng(0)

    def solve_replicate() -> NDArray:
        sample = rows.take(rng.integers(0, len(rows), len(rows)), axis=0)
        gram = sample.T @ sample
        return np.linalg.solve(gram[:-1, :-1], gram[:-1, -1])

    return np.std([solve_replicate() for _ in range(N_RESAMPLES)], axis=0, ddof=1)


def compute_robust_errors(data: JobInput) -> Any:
    model = import_object("statsmodels.regression.linear_model.OLS")(data.y, add_constant(data.X))
    return model.fit(cov_type="HC0").bse


def make_bootstrap_job(is_regression: bool, **fields: Any) -> Job:
    # The standard errors from 1,000 replicates have a relative standard deviation of 0.022.
    return Job(candidate=make_bootstrap(is_regression), speedup=10, tolerance=0.1, **fields)


def fit_robust_errors(data: JobInput) -> Any:
    model = import_object("dmlstats.linear_model.LinearRegression")().fit(*data)
    return model.summary(*data, cov_type="HC3")["std_err"][1:]


def fit_derived_factors(data: JobInput) -> Any:
    """Absorb two factors that hash the first features, with large effects on x0 and y."""

    def add_factors(X: pd.DataFrame) -> pd.DataFrame:
        first, second = (
            (X[name].to_numpy(np.float64) * 1e7).astype(np.int64) % count
            for name, count in zip(["x0", "x1"], OUT_OF_CORE_LEVELS, strict=True)
        )
        effects = 3 * np.sin(first) + 3 * np.cos(second)
        return X.assign(first=first, second=second, x0=X["x0"] + effects, y=X["y"] + effects)

    model = import_object("dmlstats.linear_model.FixedEffectsRegression")(["first", "second"])
    return model.fit(data.X.assign(y=data.y).map_partitions(add_factors), "y").coef_


def solve_moments(moments: Moments) -> NDArray:
    return np.linalg.solve(moments.xx, moments.xy)


JOBS: dict[str, Job] = {
    "fixed-effects-easy": make_fixed_effects_job(draw_easy_factors, 2),
    "fixed-effects-hard": make_fixed_effects_job(draw_hard_factors, 3),
    "grouped-regression": Job(
        candidate=fit_groups,
        peers={"pandas and NumPy": fit_groups_in_pandas},
        exact=fit_groups_in_pandas,
        prepare=with_factors(draw_groups),
        operations=lambda shape: 2 * count_gram_operations(shape),
        values_per_row=lambda p: p + 2,
        shapes=("4Mx4", "2000x20"),
    ),
    "bootstrap-mean": make_bootstrap_job(
        False,
        peers={"SciPy": bootstrap_mean_in_scipy},
        exact=lambda data: data.y.std(dtype=np.float64) / np.sqrt(len(data.y)),
        operations=lambda shape: 4 * N_RESAMPLES * shape.n,
        shapes=("1Mx1", "2000x1"),
    ),
    "bootstrap-regression": make_bootstrap_job(
        True,
        peers={"NumPy": bootstrap_regression_in_numpy},
        exact=compute_robust_errors,
        operations=lambda shape: N_RESAMPLES * shape.n * (shape.p + 2) * (shape.p + 3),
        shapes=("250kx4", "2000x4"),
    ),
}
# The references are equal only up to sampling error, since the table's moments lack the residuals.
OUT_OF_CORE_JOBS: dict[str, Job] = {
    "leverage-errors": Job(
        candidate=fit_robust_errors,
        peers={},
        reference=lambda moments: np.sqrt(np.linalg.inv(moments.xx).diagonal()),
        operations=count_gram_operations,
        tolerance=1e-2,
    ),
    "fixed-effects": Job(
        candidate=fit_derived_factors,
        peers={},
        reference=solve_moments,
        operations=count_gram_operations,
        tolerance=1e-2,
    ),
}
