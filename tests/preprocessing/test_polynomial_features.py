import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn import preprocessing as reference

from dmlstats.preprocessing import PolynomialFeatures
from tests.estimator.estimator_registry import to_dense_array
from tests.input_formats import make_dask_array


@pytest.mark.parametrize("degree", [0, 1, 3, (2, 2), (2, 6)])
@pytest.mark.parametrize("interaction_only", [False, True])
@pytest.mark.parametrize("include_bias", [False, True])
def test_products_agree_with_scikit_learn(degree, interaction_only, include_bias, rng):
    X = rng.normal(size=(30, 4)) * (rng.random((30, 4)) < 0.6)
    options = {"interaction_only": interaction_only, "include_bias": include_bias}
    model, reference_model = (
        PolynomialFeatures(degree, **options),
        reference.PolynomialFeatures(degree, **options),
    )
    if degree == 0 and not include_bias:
        with pytest.raises(ValueError, match="empty output"):
            model.fit(X)
        return
    expected = reference_model.fit_transform(X)
    for convert in np.asarray, np.asfortranarray, sparse.csr_matrix:
        actual = model.fit_transform(convert(X))
        assert sparse.issparse(actual) == (convert is sparse.csr_matrix)
        assert_allclose(to_dense_array(actual), expected, rtol=1e-14)
    assert_array_equal(model.powers_, reference_model.powers_)
    assert_array_equal(model.get_feature_names_out(), reference_model.get_feature_names_out())


def test_every_input_format_gives_the_same_products(input_format, rng):
    X = rng.normal(size=(50, 4))
    expected = reference.PolynomialFeatures().fit_transform(X)
    assert_allclose(
        to_dense_array(PolynomialFeatures().fit_transform(input_format(X))), expected, rtol=1e-14
    )


def test_integers_do_not_overflow_in_any_row_chunk():
    X = np.full((5000, 12), 100, np.int8)
    assert_array_equal(PolynomialFeatures().fit_transform(X)[:, -1], 10_000)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_long_tables_agree_with_scikit_learn(dtype, rng):
    X, options = rng.normal(size=(3001, 9)).astype(dtype), {"degree": (2, 3)}
    expected = reference.PolynomialFeatures(**options).fit_transform(X)
    assert_array_equal(PolynomialFeatures(**options).fit_transform(X), expected, strict=True)


def test_lazy_input_is_checked_when_it_is_transformed():
    result = PolynomialFeatures().fit_transform(make_dask_array((1, 1), [[1.0, 2], [3, np.nan]]))
    with pytest.raises(ValueError, match="column 1 of X has missing values"):
        result.compute()


def test_too_many_columns_are_rejected():
    with pytest.raises(ValueError, match="over 1,000,000"):
        PolynomialFeatures(5).fit(np.ones((2, 100)))
