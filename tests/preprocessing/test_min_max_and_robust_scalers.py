import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import preprocessing as reference
from sklearn.base import clone

import dmlstats
from dmlstats.preprocessing import MaxAbsScaler, MinMaxScaler, RobustScaler
from tests.input_formats import compute_to_host, make_frame

SCALERS = [
    MinMaxScaler(),
    MinMaxScaler((-2, 5), clip=True),
    MaxAbsScaler(),
    MaxAbsScaler(clip=True),
    RobustScaler(),
    RobustScaler(with_centering=False, quantile_range=(10, 80), unit_variance=True),
    RobustScaler(with_scaling=False),
]


def create_reference(scaler):
    return getattr(reference, type(scaler).__name__)(**scaler.get_params())


def assert_same_attributes(model, expected, rtol=1e-13):
    for name, value in vars(expected).items():
        if name.endswith("_") and value is not None:
            assert_allclose(getattr(model, name), value, rtol=rtol, strict=True, err_msg=name)


def test_every_input_format_gives_scikit_learns_scaling(input_format, rng):
    X = rng.normal(1, 3, (100, 4))
    table, scalers = input_format(X), [MinMaxScaler(), MaxAbsScaler(), RobustScaler()]
    dmlstats.fit_together(scalers, table)
    for scaler in scalers:
        assert_same_attributes(scaler, create_reference(scaler).fit(X))
    assert_allclose(
        compute_to_host(scalers[0].transform(table)), reference.minmax_scale(X), atol=1e-14
    )


@pytest.mark.parametrize("scaler", SCALERS, ids=repr)
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float64, 1e-13), (np.float32, 1e-5)])
def test_options_missing_values_and_constant_columns(scaler, dtype, tolerance, rng):
    X = (rng.normal(1, 3, (9000, 4)) * [1, 1, 0, 0] + [0, 0, 0, 7]).astype(dtype)
    X[::5, 1] = np.nan
    model, expected = clone(scaler).fit(X), create_reference(scaler).fit(X)
    assert_same_attributes(model, expected, tolerance)
    assert_allclose(model.transform(2 * X), expected.transform(2 * X), atol=tolerance, strict=True)
    assert_allclose(model.inverse_transform(model.transform(X)), X, atol=tolerance)


@pytest.mark.parametrize("scaler", SCALERS[::2], ids=repr)
def test_weights_repeat_rows(scaler, rng):
    X, weights = rng.normal(size=(30, 3)), rng.integers(0, 3, 30)
    expected = create_reference(scaler).fit(X.repeat(weights, axis=0)).transform(X)
    assert_allclose(clone(scaler).fit(X, sample_weight=weights).transform(X), expected, atol=1e-14)


def test_data_far_from_zero_keeps_its_digits():
    X = 1e15 + np.array([[0.0], [1], [3]])
    assert_allclose(MinMaxScaler().fit_transform(X).ravel(), [0, 1 / 3, 1], rtol=1e-15)


@pytest.mark.parametrize("cls", [MinMaxScaler, MaxAbsScaler])
def test_partial_fit_continues_a_stored_model(cls, rng):
    frame = make_frame(rng.normal(size=(30, 2)))
    frame.iloc[:10, 0] = np.nan
    model = pickle.loads(pickle.dumps(cls().partial_fit(frame[:10]))).partial_fit(frame[10:])
    assert_array_equal(model.transform(frame), cls().fit_transform(frame))
    assert model.n_samples_seen_ == 30
    before = pickle.dumps(model)
    for invalid, message in (
        (frame.rename(columns={"c1": "z"}), "lacks 'c1'"),
        (frame / 0, "infinity"),
    ):
        with pytest.raises(ValueError, match=message):
            model.partial_fit(invalid)
    assert pickle.dumps(model) == before


@pytest.mark.parametrize(
    "scaler",
    [
        MinMaxScaler((1, 1)),
        MinMaxScaler((0, np.inf)),
        MinMaxScaler(3),
        MaxAbsScaler(clip="yes"),
        RobustScaler(quantile_range=(75, 25)),
        RobustScaler(quantile_range=(0, 101)),
        RobustScaler(quantile_range=(0, 100), unit_variance=True),
    ],
    ids=repr,
)
def test_an_invalid_parameter_is_named(scaler):
    with pytest.raises(ValueError, match=f"parameter of {type(scaler).__name__} must be"):
        scaler.fit([[1], [2]])
