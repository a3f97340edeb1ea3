"""The covariance estimates of linear discriminant analysis, against scikit-learn's."""

import numpy as np
import pytest
import sklearn.discriminant_analysis
from numpy.testing import assert_allclose
from sklearn.covariance import OAS

from dmlstats.discriminant_analysis import LinearDiscriminantAnalysis
from tests.input_formats import make_dask_array, to_gpu

RNG = np.random.default_rng(0)
Y = RNG.integers(0, 3, 60)
X = (RNG.normal(size=(60, 5)) @ RNG.normal(size=(5, 5)) + Y[:, None]) * [1, 10, 100, 1, 0.1]


def assert_same_model(model, points, labels, **options):
    expected = sklearn.discriminant_analysis.LinearDiscriminantAnalysis(**options)
    assert_allclose(model.covariance_, expected.fit(points, labels).covariance_, rtol=1e-9)
    assert_allclose(model.predict_proba(X), expected.predict_proba(X), atol=1e-9)


@pytest.mark.parametrize(
    "options", [{}, {"shrinkage": "auto"}, {"covariance_estimator": OAS()}], ids=str
)
def test_a_covariance_is_the_mean_of_the_classes_by_their_priors(options):
    options = {"solver": "lsqr", "priors": [0.6, 0.3, 0.1], **options}
    model = LinearDiscriminantAnalysis(**options).fit(make_dask_array((2, 0, 58), X), Y)
    assert_same_model(model, X, Y, **options)


def test_automatic_shrinkage_counts_weights_as_rows_on_a_gpu(cuda):
    weights, options = np.arange(60) % 4, {"solver": "eigen", "shrinkage": "auto"}
    model = LinearDiscriminantAnalysis(**options).fit(*map(to_gpu, (X, Y, weights)))
    assert_same_model(model, X.repeat(weights, axis=0), Y.repeat(weights), **options)


def test_a_covariance_estimator_rejects_weights():
    with pytest.raises(ValueError, match="takes no sample_weight"):
        LinearDiscriminantAnalysis(covariance_estimator=OAS()).fit(X, Y, np.ones(60))
