import numpy as np
import pytest
import sklearn.decomposition

from dmlstats.decomposition import PCA
from tests.input_formats import make_dask_array


@pytest.mark.parametrize("seed", range(12))
def test_mle_selects_scikit_learns_rank_at_any_scale(seed):
    # The variances decay gradually, so that every term of the evidence matters.
    X = np.random.default_rng(seed).normal(size=(40, 12)) * (1 + 2 * 0.7 ** np.arange(12))
    expected = sklearn.decomposition.PCA("mle").fit(X).n_components_
    assert PCA("mle").fit(make_dask_array((15, 25), X * 1e-12)).n_components_ == expected


def test_mle_selects_the_rank_of_dependent_columns(rng):
    X = rng.normal(size=(30, 3)) @ rng.normal(size=(3, 8))
    assert PCA("mle").fit(X).n_components_ == 3
    with pytest.raises(ValueError, match="n_samples >= n_features"):
        PCA("mle").fit(X[:5])
