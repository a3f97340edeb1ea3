"""Calibration and permutation importance."""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from benchmarks.data import JobInput, Moments
from benchmarks.implementations import import_object, with_float64_input
from benchmarks.job import Implementation, Job
from benchmarks.jobs.selection import with_binary_labels

N_REPEATS = 5
SHAPES = ("1Mx20", "2000x20")
# The error of a mean over random permutations, relative to the largest importance.
SAMPLING_TOLERANCE = 0.05


def make_importance(library: str, model: str, is_fitted_to_head: bool = False) -> Implementation:
    def call(data: JobInput) -> NDArray:
        fitted = import_object(f"{library}.{model}")().fit(
            *(data.head() if is_fitted_to_head else data)
        )
        return import_object(f"{library}.inspection.permutation_importance")(
            fitted, *data, n_repeats=N_REPEATS, random_state=0
        ).importances_mean

    return call


def compute_expected_importances(moments: Moments) -> NDArray:
    """Return the shares of least squares: permuting a feature adds twice its term's variance."""
    return normalize(np.linalg.solve(moments.xx, moments.xy) ** 2 * moments.xx.diagonal())


def normalize(importances: NDArray) -> NDArray:
    return importances / importances.sum()


def make_calibration(library: str, method: str, is_frozen: bool) -> Implementation:
    def call(data: JobInput) -> Any:
        model = import_object(f"{library}.discriminant_analysis.LinearDiscriminantAnalysis")()
        if is_frozen:
            model = import_object("sklearn.frozen.FrozenEstimator")(model.fit(*data.head()))
        calibrated = import_object(f"{library}.calibration.CalibratedClassifierCV")(
            model, method=method
        )
        return calibrated.fit(*data).predict_proba(data.head().X)

    return call


def make_calibration_job(method: str, is_frozen: bool) -> Job:
    peer = make_calibration("sklearn", method, is_frozen)
    return Job(
        candidate=make_calibration("dmlstats", method, is_frozen),
        peers={"scikit-learn": peer},
        exact=with_float64_input(peer),
        prepare=with_binary_labels,
        operations=lambda shape: 2 * shape.n * shape.p,
        speedup=10,
        tolerance=1e-4,
        shapes=SHAPES,
    )


def make_importance_job(model: str, is_fitted_to_head: bool, **fields: Any) -> Job:
    return Job(
        candidate=make_importance("dmlstats", model, is_fitted_to_head),
        peers={"scikit-learn": make_importance("sklearn", model, is_fitted_to_head)},
        extract_values=normalize,
        operations=lambda shape: 2 * N_REPEATS * shape.n * shape.p,
        speedup=10,
        tolerance=SAMPLING_TOLERANCE,
        shapes=SHAPES[:1],
        **fields,
    )


NAIVE_BAYES = make_importance_job("naive_bayes.GaussianNB", True, prepare=with_binary_labels)

JOBS: dict[str, Job] = {
    "permutation-importance": make_importance_job(
        "linear_model.LinearRegression", False, reference=compute_expected_importances
    ),
    "permutation-importance-bayes": replace(
        NAIVE_BAYES, exact=NAIVE_BAYES.peers["scikit-learn"], shapes=("200kx20",)
    ),
    **{
        f"calibration-{method}{'-frozen' * is_frozen}": make_calibration_job(method, is_frozen)
        for method in ("sigmoid", "isotonic", "temperature")
        for is_frozen in (False, True)
    },
}
