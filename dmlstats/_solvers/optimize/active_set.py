"""The elastic net on an R factor, for columns that a Gram matrix cannot resolve."""

import numpy as np
from scipy.linalg import solve_triangular

from dmlstats._solvers.optimize.line_search import step_to_first_zero

# A column of norm 1 that is this close to the span of others is dependent on them.
_MIN_DISTANCE = 1e-13


def refine_active_set(
    design: np.ndarray,
    target: np.ndarray,
    l1: np.ndarray,
    l2: np.ndarray,
    start: np.ndarray,
    positive: bool,
    tol: float,
) -> np.ndarray:
    """Minimize ½ |design @ b − target|² + Σ l1 |b| + ½ Σ l2 b², from a nearby `start`.

    The columns have norm 1 or 0. Each step solves for fixed signs with a QR factorization. It then
    removes the first coefficient that crosses zero, or else adds the one with the largest gain.
    """
    p, coef, signs = len(start), start.copy(), np.sign(start)
    augmented = np.block([[design, target[:, None]], [np.diag(np.sqrt(l2)), np.zeros((p, 1))]])
    for _ in range(20 + 4 * p):
        active, inactive = np.flatnonzero(signs), np.flatnonzero(signs == 0)
        k, r_factor = len(active), np.linalg.qr(augmented[:, [*active, *inactive, p]], "r")
        r11, r12, r22 = r_factor[:k, :k], r_factor[:k, k:], r_factor[k:, k:]
        if len(dependent := active[abs(r11.diagonal()) < _MIN_DISTANCE]):
            coef[dependent[0]] = signs[dependent[0]] = 0
            continue
        # The residual's coordinates in the span of the active columns, which the penalty causes.
        bias, step = solve_triangular(r11, (l1 * signs)[active], trans="T"), np.zeros(p)
        step[active] = solve_triangular(r11, r12[:, -1] - bias) - coef[active]
        if (blocking := step_to_first_zero(coef, step, signs * (positive | (l1 > 0)))) is not None:
            signs[blocking] = 0
            continue
        correlations = r22[:, -1] @ r22[:, :-1] + bias @ r12[:, :-1]
        distances = np.linalg.norm(r22[:, :-1], axis=0)
        violations = (correlations if positive else abs(correlations)) - l1[inactive]
        gains = violations / np.where(distances < _MIN_DISTANCE, np.inf, distances)
        min_gain = tol * np.linalg.norm(r22[:, -1]) + _MIN_DISTANCE * np.linalg.norm(target)
        if gains.max(initial=0) <= min_gain:
            break
        signs[inactive[gains.argmax()]] = np.sign(correlations[gains.argmax()])

    def compute_objective(b: np.ndarray) -> float:
        return float(((design @ b - target) ** 2).sum() / 2 + l1 @ abs(b) + l2 @ b**2 / 2)

    return min(start, coef, key=compute_objective)
