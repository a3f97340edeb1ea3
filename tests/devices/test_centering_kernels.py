"""Centering on the GPU, against NumPy's covariance."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal


def check_centering(cuda, width):
    from dmlstats.devices.cuda.centering import center_products, center_sums

    X = np.random.default_rng(width).normal(0.5, 1, (30, width))
    X[:, 0] = 0.1  # Its centered sums are rounding errors.
    design = np.column_stack([X, np.ones(len(X))])
    gram, weight = cuda.to_device(design.T @ design), cuda.to_device(np.full(width, 30.0))
    offset, squares = center_sums(weight, gram[-1, :-1], gram.diagonal()[:-1], 1e-12)
    assert_allclose(cuda.to_host(offset), X.mean(axis=0), rtol=1e-13)
    for view in gram[:-1, :-1], gram.T[:-1, :-1]:
        products = cuda.to_host(center_products(view, weight, offset, squares))
        assert_allclose(products, 29 * np.atleast_2d(np.cov(X.T)), atol=1e-12)
        assert_array_equal(products[0], 0)
        assert_array_equal(products, products.T)
        assert_array_equal(products.diagonal(), cuda.to_host(squares))


@pytest.mark.parametrize("width", [1, 17, 300])
def test_sums_and_products_move_to_the_mean(cuda, width):
    check_centering(cuda, width)


def test_zero_weight_gives_zeros_and_nan_propagates(cuda):
    from dmlstats.devices.cuda.centering import center_sums

    sums = np.array([[0, 2, 2], [0, np.nan, np.inf], [0, np.nan, np.inf]])
    actual = cuda.to_host(center_sums(*cuda.to_device(sums), 1e-12))
    assert_array_equal(actual, [[0, np.nan, np.inf], [0, np.nan, np.nan]])


def check_ragged_shapes(cuda):
    for width in 1, 17:
        check_centering(cuda, width)
