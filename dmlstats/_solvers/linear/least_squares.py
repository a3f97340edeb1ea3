"""Dispatch of a least-squares problem to the direct or an iterative solver."""

import numpy as np

from dmlstats._engine.core.algorithm import Algorithm, LazyRows
from dmlstats._solvers.direct.solver_selection import MAX_DENSE_FEATURES, has_few_rows, is_wide
from dmlstats._solvers.linear.conjugate_gradient import MAX_PASSES, solve_conjugate_gradient
from dmlstats._solvers.linear.direct_least_squares import LeastSquaresProblem, LinearFit
from dmlstats._solvers.linear.elastic_net import ElasticNetProblem, solve_wide_elastic_net
from dmlstats._solvers.linear.one_hot_factor import try_one_hot_factor
from dmlstats._solvers.matrix_free.design_operator import DesignOperator


def fit_least_squares(
    problem: LeastSquaresProblem, rows: LazyRows, max_dense_features: int = MAX_DENSE_FEATURES
) -> Algorithm[LinearFit]:
    allows_flat_factor = not problem.needs_square_factor
    is_direct = not is_wide(rows, max_dense_features)
    # Without a penalty, one-hot columns slow conjugate gradients down.
    is_ordinary = not (np.any(problem.alpha) or problem.positive)
    may_factor = is_direct or (is_ordinary and rows.n_features <= max_dense_features)
    if may_factor and (factor := (yield from try_one_hot_factor(rows))) is not None:
        return problem.solve(rows, factor)
    if is_direct or (allows_flat_factor and has_few_rows(rows)):
        return (yield from problem.fit_direct(rows))
    design = yield from DesignOperator.from_rows(rows.cache(), problem.fit_intercept)
    if allows_flat_factor and has_few_rows(design.rows):  # That pass has counted the rows.
        return (yield from problem.fit_direct(design.rows))
    if not problem.positive:
        return (yield from solve_conjugate_gradient(design, problem.alpha))
    ridge = ElasticNetProblem(0.0, problem.fit_intercept, True, 1e-10, MAX_PASSES)
    return (
        yield from solve_wide_elastic_net(ridge, problem.alpha / design.weight, design)
    ).linear_fit
