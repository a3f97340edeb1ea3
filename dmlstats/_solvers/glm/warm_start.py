"""A fit on a sample of the rows, which gives Newton's method a start and an approximate Hessian."""

from collections.abc import Callable
from dataclasses import replace
from typing import Concatenate

import numpy as np

from dmlstats._engine.core.algorithm import Algorithm, LazyRows, run_algorithm
from dmlstats._solvers.glm.newton import HessianApproximation, WarmStart, minimize_newton
from dmlstats._solvers.glm.objective import MAX_FLOAT32_CONDITION_NUMBER, Objective
from dmlstats._solvers.optimize.pivoted_cholesky import are_spectrally_close
from dmlstats._summaries.core.block import Block
from dmlstats._summaries.core.row_subsets import take_rows
from dmlstats.devices.cpu.threads import limit_blas_to_one_thread
from dmlstats.devices.csr_view import SparsePanel

# A step with the Hessian of m rows leaves about √(coefficients / m) of the distance to the optimum.
_ROWS_PER_COLUMN = 1000
_MIN_ROWS_PER_COEFFICIENT = 15
# The limit is lower for streamed input, since each of its partitions may hold a whole sample.
_MAX_SAMPLE_ELEMENTS, _MAX_STREAMED_SAMPLE_ELEMENTS = 2**25, 2**21
_ASSUMED_NONZEROS_PER_ROW = 64
# A table of up to this size is one block anyway.
_MAX_UNSAMPLED_ELEMENTS = 2**19
_SUBSAMPLE_STRIDE = 7
_SAMPLE_TOL, _SAMPLE_MAX_ITER = 0.03, 12
_QUARTILE_ROW_COUNT = 32


def choose_sample_size(rows: LazyRows) -> int:
    column_count = rows.n_features + 1
    if rows.n_rows is not None and rows.n_rows * column_count <= _MAX_UNSAMPLED_ELEMENTS:
        return rows.n_rows
    max_elements = _MAX_SAMPLE_ELEMENTS if rows.is_in_memory else _MAX_STREAMED_SAMPLE_ELEMENTS
    row_size = min(column_count, _ASSUMED_NONZEROS_PER_ROW) if rows.sparse else column_count
    row_count = min(max_elements // row_size, _ROWS_PER_COLUMN * max(column_count, 32))
    return row_count if rows.n_rows is None else max(1, min(row_count, rows.n_rows // 6))


def estimate_center(sample: Block) -> np.ndarray:
    """Return each column's mean, clipped to its interquartile range.

    About a mean that outliers or a rare category have moved, the other rows are nearly constant.
    The column would be collinear with the intercept once those few rows lose their curvature.
    """
    X, device = sample.X, sample.device
    weight, total, *_ = device.compute_shifted_sums(X, np.zeros(X.n_columns), sample.weights)
    values = np.sort(device.sample_rows(X, _QUARTILE_ROW_COUNT), axis=1)
    quartile = values.shape[1] // 4
    return np.clip(total / weight, values[:, quartile], values[:, -1 - quartile])


def run_on_block[T, **P](
    block: Block,
    objective: Objective,
    algorithm: Callable[Concatenate[Objective, P], Algorithm[T]],
    *args: P.args,
    **kwargs: P.kwargs,
) -> T:
    """Run `algorithm` in this thread, with `block` as the only rows of `objective`."""
    objective = replace(objective, rows=replace(objective.rows, transforms=()))
    with limit_blas_to_one_thread():
        return run_algorithm(
            algorithm(objective, *args, **kwargs),
            lambda requests: [request.summarize(block) for request in requests],
        )


def compute_warm_start(sample: Block, objective: Objective) -> WarmStart:
    """Fit `sample` roughly, starting recursively from a subsample, and validate its Hessian."""
    row_count, null_x = sample.X.n_rows, objective.null_x
    null_model = replace(objective.null_model, weight=sample.sum_weights())
    objective = replace(objective, null_model=null_model)
    deviations = _compute_max_deviations(sample, objective.center)
    # Float32 products need all of these far from underflow and overflow.
    sizes = np.append(
        deviations, [objective.value_scale, null_model.score_scale, null_model.weight / row_count]
    )
    fits_float32 = objective.rows.dtype == np.float32 and bool(
        1e-8 < sizes.min() <= sizes.max() < 1e8
    )
    if row_count < _MIN_ROWS_PER_COEFFICIENT * null_x.shape[1]:
        return WarmStart(null_x, use_float32=fits_float32 and objective.has_expensive_hessian)
    # This prior lets a score vary by about 1 over a column's range, and has the weight of one row.
    # It hardly moves a fit, but keeps it finite for a category whose sampled rows have one outcome.
    prior = np.append(null_model.curvatures.min() * deviations**2 / row_count, 0)
    start = compute_warm_start(take_rows(sample, slice(None, None, _SUBSAMPLE_STRIDE)), objective)
    ridge = replace(objective, l2=np.maximum(objective.l2, prior))
    null_value = run_on_block(sample, ridge, Objective.evaluate, null_x, False).value
    x = run_on_block(sample, ridge, minimize_newton, start, _SAMPLE_TOL, _SAMPLE_MAX_ITER, True).x
    halves = (take_rows(sample, slice(parity, None, 2)) for parity in (0, 1))
    even, odd = np.array(
        [
            run_on_block(half, objective, Objective.evaluate, x, True, start.use_float32).hessian
            for half in halves
        ]
    )
    if not np.isfinite(hessian := even + odd).all():
        return WarmStart(null_x)
    with limit_blas_to_one_thread():
        factor = objective.factorize_unpenalized(hessian)
        is_well_conditioned = factor.estimate_condition_number() < MAX_FLOAT32_CONDITION_NUMBER
        approximation = None
        if _do_halves_agree(objective, 2 * even, 2 * odd, row_count):
            approximation = HessianApproximation(hessian, factor.compute_null_space())
    max_value = null_value + objective.value_scale
    return WarmStart(x, approximation, fits_float32 and is_well_conditioned, max_value)


def _do_halves_agree(objective: Objective, a: np.ndarray, b: np.ndarray, row_count: int) -> bool:
    """Return whether the Hessians of two half samples differ only by sampling error.

    They differ by more if a few rows dominate the curvature. The sample could then overestimate it,
    and short steps would be mistaken for convergence.
    """
    if row_count < _MIN_ROWS_PER_COEFFICIENT * len(a):
        return False
    deviation = np.sqrt(3 * len(a) / row_count)
    max_ratio = 1.5 * ((1 + deviation) / (1 - deviation)) ** 2  # From the Marchenko-Pastur law.
    a, b = objective.regularize_hessian(a), objective.regularize_hessian(b)
    return are_spectrally_close(a, b, max_ratio, 1e-9)


def _compute_max_deviations(sample: Block, center: np.ndarray) -> np.ndarray:
    """Return each column's largest distance from `center`, or an estimate if it is sparse."""
    (X,) = sample.X.panels
    if isinstance(X, SparsePanel):
        maximum = abs(X.to_scipy()).max(axis=0).toarray().ravel()
        return np.maximum(maximum - abs(center), abs(center))
    minimum, maximum = sample.device.compute_min_max(sample.X, None)
    return np.maximum(maximum - center, center - minimum)
