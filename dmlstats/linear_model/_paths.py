"""The regularization paths of the elastic net and the lasso."""

from dataclasses import replace
from functools import partial
from typing import Any

from dmlstats._estimator.base import create_training_dataset
from dmlstats._estimator.resource_parameters import apply_resource_parameters
from dmlstats._solvers.linear.elastic_net import fit_elastic_net_path
from dmlstats._validation import check_flag, check_number, make_argument_error
from dmlstats._warnings import warn
from dmlstats.linear_model._elastic_net import ElasticNetBase
from dmlstats.linear_model._elastic_net_cv import ElasticNetCV, LassoCV


def enet_path(
    X: Any,
    y: Any,
    *,
    l1_ratio: float = 0.5,
    eps: float = 1e-3,
    n_alphas: int | str = "deprecated",
    alphas: Any = 100,
    precompute: Any = "auto",
    Xy: Any = None,
    copy_X: bool = True,
    coef_init: Any = None,
    verbose: int = False,
    return_n_iter: bool = False,
    positive: bool = False,
    check_input: bool = True,
    sample_weight: Any = None,
    **params: Any,
) -> tuple[Any, ...]:
    """Fit `ElasticNet` without an intercept for many penalties, from one read of the data.

    Parameters
    ----------
    X, y, sample_weight
        As for `ElasticNet.fit`, with one target.
    l1_ratio : float, default=0.5
    eps, alphas, positive, verbose
        As for `ElasticNetCV`.
    n_alphas : int, optional
        The number of alphas, unless `alphas` lists them.
    coef_init : array of shape (n_features,), optional
        The start of the sweeps for the first alpha.
    return_n_iter : bool, default=False
    precompute, Xy, copy_X, check_input
        They do not change the method.
    **params
        `max_iter`, `tol`, `selection` and `random_state`, as for `ElasticNet`.

    Returns
    -------
    alphas : ndarray of shape (n_alphas,)
        In decreasing order.
    coefs : ndarray of shape (n_features, n_alphas)
    dual_gaps : ndarray of shape (n_alphas,)
    n_iters : list of int
        Only with `return_n_iter`.

    Examples
    --------
    >>> from dmlstats.linear_model import enet_path
    >>> alphas, coefs, _ = enet_path([[-1], [1]], [-3, 3], alphas=[2, 6])
    >>> alphas, coefs.round(6)
    (array([6., 2.]), array([[0., 1.]]))
    """
    for name in "early_stopping", "do_screening":  # They tune scikit-learn's own descent.
        check_flag(params.pop(name, True), name)
    if unexpected := params.keys() - {"max_iter", "tol", "selection", "random_state"}:
        raise ValueError(f"Unexpected parameters in params: {sorted(unexpected)}.")
    if n_alphas != "deprecated":
        message = "In scikit-learn, 'n_alphas' was deprecated in 1.9 and will be removed in 1.11."
        warn(f"{message} Pass alphas={n_alphas}.", FutureWarning)
    elif alphas is None:
        message = "In scikit-learn, 'alphas=None' is deprecated and will be removed in 1.11."
        warn(f"{message} Pass alphas=100.", FutureWarning)
    if alphas is None or (n_alphas != "deprecated" and isinstance(alphas, int)):
        alphas = 100 if n_alphas == "deprecated" else n_alphas
    model = ElasticNetCV(
        l1_ratio=check_number(l1_ratio, "l1_ratio"), eps=eps, alphas=alphas, fit_intercept=False,
        precompute=precompute, copy_X=copy_X, positive=positive, **params,
    )  # fmt: skip
    model._check_parameters()
    data = create_training_dataset([model], X, y, sample_weight)
    problem, grid_parameters = model._build_elastic_net(l1_ratio), model._get_grid_parameters(data)
    if coef_init is not None:
        if (start := model._validate_start(coef_init, data)) is None:
            raise make_argument_error(coef_init, "coef_init", "one number for each feature")
        problem = replace(problem, start=start)
    with apply_resource_parameters(None, verbose, "enet_path"):
        path = data.run(partial(fit_elastic_net_path, problem, *grid_parameters))
    model._check_convergence(path.converged)
    result = path.alphas, path.coef.astype(data.reader.dtype), path.dual_gaps
    return (*result, path.n_iters.tolist()) if return_n_iter else result


def lasso_path(
    X: Any,
    y: Any,
    *,
    eps: float = 1e-3,
    n_alphas: int | str = "deprecated",
    alphas: Any = 100,
    precompute: Any = "auto",
    Xy: Any = None,
    copy_X: bool = True,
    coef_init: Any = None,
    verbose: int = False,
    return_n_iter: bool = False,
    positive: bool = False,
    sample_weight: Any = None,
    **params: Any,
) -> tuple[Any, ...]:
    """Fit `Lasso` without an intercept for many penalties, from one read of the data.

    Its parameters and results are those of `enet_path`, with `l1_ratio` fixed at 1.

    Examples
    --------
    >>> from dmlstats.linear_model import lasso_path
    >>> alphas, coefs, _ = lasso_path([[-1], [1]], [-3, 3], alphas=[1, 2, 4])
    >>> alphas, coefs.round(6)
    (array([4., 2., 1.]), array([[0., 1., 2.]]))
    """
    return enet_path(
        X, y, l1_ratio=1.0, eps=eps, n_alphas=n_alphas, alphas=alphas, precompute=precompute, Xy=Xy,
        copy_X=copy_X, coef_init=coef_init, verbose=verbose, return_n_iter=return_n_iter,
        positive=positive, sample_weight=sample_weight, **params,
    )  # fmt: skip


ElasticNetBase.path = staticmethod(enet_path)
LassoCV.path = staticmethod(lasso_path)
