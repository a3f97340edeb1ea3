import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn import decomposition as reference

from dmlstats.decomposition import TruncatedSVD
from tests.error_metrics import compute_relative_error
from tests.input_formats import compute_to_host


def test_fits_match_scikit_learn_for_every_input_format(input_format, rng):
    X = rng.normal(1, 1, (200, 8)) * np.arange(1, 9)
    input_X, expected = (
        input_format(X),
        reference.TruncatedSVD(3, algorithm="arpack", random_state=0).fit(X),
    )
    model = TruncatedSVD(3).fit(input_X)
    for name in (
        "components_",
        "singular_values_",
        "explained_variance_",
        "explained_variance_ratio_",
    ):
        assert compute_relative_error(getattr(model, name), getattr(expected, name)) < 1e-9
    scores = expected.transform(X)
    assert compute_relative_error(compute_to_host(model.transform(input_X)), scores) < 1e-9
    assert (
        compute_relative_error(model.inverse_transform(scores), expected.inverse_transform(scores))
        < 1e-9
    )


@pytest.mark.parametrize(("dtype", "tolerance"), [("f4", 1e-5), ("f8", 1e-9)])
def test_small_singular_values_are_accurate_in_one_pass_with_a_large_mean(
    dtype, tolerance, rng, recorded_passes
):
    X = (rng.normal(size=(200_000, 8)) * np.arange(1, 9) + 1e4).astype(dtype)
    model = TruncatedSVD(8).fit(X)
    _, values, axes = np.linalg.svd(X.astype(float), full_matrices=False)
    assert_allclose(model.singular_values_, values, rtol=tolerance)
    assert compute_relative_error(abs(model.components_), abs(axes)) < tolerance
    assert len(recorded_passes) == 1


@pytest.mark.parametrize("n_components", [0, 1.5, None, 4])
def test_an_invalid_n_components_is_named(n_components):
    with pytest.raises(ValueError, match="n_components"):
        TruncatedSVD(n_components).fit(np.eye(3))
