import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import metrics as reference
from sklearn.exceptions import UndefinedMetricWarning

from dmlstats import metrics
from dmlstats.linear_model import Ridge
from tests.linear_model.problems import make_counting_input

NAMES = ["mean_squared_error", "root_mean_squared_error", "mean_absolute_error", "r2_score"]


def test_metrics_match_scikit_learn_for_every_input_format(input_format, rng):
    y_true, predicted = rng.normal(size=(2, 60, 4))
    (passed, weights), other = input_format(y_true, abs(y_true[:, 0])), input_format(predicted)
    for name in ("mean_absolute_error", "r2_score"):
        expected = getattr(reference, name)(y_true, predicted, sample_weight=abs(y_true[:, 0]))
        actual = getattr(metrics, name)(passed, other, sample_weight=weights)
        assert actual == pytest.approx(expected, rel=1e-12)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("multioutput", ["uniform_average", "raw_values", [1, 0, 3]])
@pytest.mark.parametrize("dtype", ["f4", "u1", "?"])
def test_outputs_combine_as_in_scikit_learn_and_no_type_overflows(name, multioutput, dtype, rng):
    y_true, predicted = (rng.integers(0, 4, (2, 70_000, 3)) * 80).astype(dtype)
    expected = getattr(reference, name)(
        y_true.astype(float), predicted.astype(float), multioutput=multioutput
    )
    actual = getattr(metrics, name)(y_true, predicted, multioutput=multioutput)
    assert type(actual) is type(expected)
    assert_allclose(actual, expected, rtol=1e-11)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("force_finite", [True, False])
@pytest.mark.parametrize("multioutput", ["raw_values", "variance_weighted"])
@pytest.mark.parametrize("column_count", [2, 4])
def test_r2_of_constant_targets(force_finite, multioutput, column_count):
    y_true = np.array([[1, 1, 1, 0], [1, 1, 2, 9]])[:, :column_count]
    predicted = np.array([[1, 1, 1, 2], [1, 2, 3, 9]])[:, :column_count]
    options = {"force_finite": force_finite, "multioutput": multioutput}
    expected = reference.r2_score(y_true, predicted, **options)
    assert_allclose(metrics.r2_score(y_true, predicted, **options), expected)


def test_r2_keeps_its_digits_far_from_zero(rng):
    y_true, predicted = rng.normal(1e6, 1, (2, 300_000)).astype(np.float32)
    expected = reference.r2_score(y_true.astype(float), predicted.astype(float))
    assert metrics.r2_score(y_true, predicted) == pytest.approx(expected, rel=1e-10)


def test_r2_of_one_row_is_undefined():
    with pytest.warns(UndefinedMetricWarning):
        assert_array_equal(metrics.r2_score([1], [2]), np.nan)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("container", ["array", "frame"])
def test_lazy_predictions_and_their_targets_are_read_once(name, container):
    X, y, reads = make_counting_input(container)
    getattr(metrics, name)(y, Ridge().fit(np.eye(6), np.arange(6)).predict(X))
    assert reads() == 1


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(
    ("y_true", "predicted", "options", "message"),
    [
        ([1, np.nan], [1, 2], {}, "y_true has missing values"),
        ([1, 2], [1, np.inf], {}, "y_pred contains infinity"),
        ([1, 2], ["a", "b"], {}, "y_pred .*'a'"),
        ([1, 2], [1, 2, 3], {}, "y_pred has 3 rows, but y_true has 2"),
        ([[1, 2]], [1], {}, "different number of output"),
        ([], [], {}, "no rows"),
        ([1, 2], [1, 2], {"sample_weight": [1, -1]}, "Negative values"),
        ([1, 2], [1, 2], {"multioutput": "sum"}, "multioutput must be"),
        ([1, 2], [1, 2], {"multioutput": [1, 2]}, "each of the 1 outputs"),
    ],
)
def test_bad_input_is_named(name, y_true, predicted, options, message):
    with pytest.raises(ValueError, match=message):
        getattr(metrics, name)(y_true, predicted, **options)


@pytest.mark.parametrize("name", ["mean_squared_error", "mean_absolute_error", "r2_score"])
def test_long_float_columns_are_summed_in_float64(name, rng):
    y_true = rng.normal(1e4, 1, (300_001, 2)).astype("f4")
    y_pred = y_true + rng.normal(size=y_true.shape)
    for a, b in ((y_true, y_pred), (y_true[:, 0].copy(), y_pred[:, 0].astype("f4"))):
        expected = getattr(reference, name)(a.astype(float), b.astype(float))
        assert getattr(metrics, name)(a, b) == pytest.approx(expected, rel=1e-11)
    y_pred[-1] = np.nan
    with pytest.raises(ValueError, match="missing values"):
        getattr(metrics, name)(y_true, y_pred)
