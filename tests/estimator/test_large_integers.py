"""Adding a constant to a column of integers changes no result that depends only on differences.

The constants are so large that float64 would round the columns to a few distinct values.
"""

import pickle

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose
from sklearn.base import clone
from sklearn.metrics import roc_auc_score

from dmlstats import metrics, stats
from dmlstats._summaries.core.block import Block
from dmlstats._summaries.core.row_subsets import take_rows
from dmlstats.cluster import KMeans
from dmlstats.decomposition import PCA
from dmlstats.devices import device_of
from dmlstats.devices.columns import Columns
from dmlstats.devices.large_integers import convert_nullable_integers, subtract_exactly
from dmlstats.discriminant_analysis import LinearDiscriminantAnalysis
from dmlstats.linear_model import (
    LassoCV,
    LinearRegression,
    LogisticRegression,
    PoissonRegressor,
    RidgeCV,
)
from dmlstats.mixture import GaussianMixture
from dmlstats.naive_bayes import GaussianNB
from dmlstats.neighbors import KNeighborsRegressor
from dmlstats.pipeline import make_pipeline
from dmlstats.preprocessing import MinMaxScaler, RobustScaler, StandardScaler

ROW_COUNT = 300
GROUPS = np.arange(ROW_COUNT) % 3


def draw_table(rng, dtype=np.int64):
    """Return small integers, and an offset for each column. The second column's is 0."""
    limits = np.iinfo(dtype)
    last = rng.integers(2**63, limits.max - 999, dtype=dtype) if limits.min == 0 else -(2**62) + 77
    offsets = np.array([rng.integers(2**54, 2**62), 0, last], dtype)
    return rng.integers(0, 100, (ROW_COUNT, 3)).astype(dtype), offsets


def to_numpy(result):
    result = result.compute() if hasattr(result, "compute") else result
    return np.asarray(device_of(result).to_host(result), np.float64)


def assert_close(actual, expected):
    actual, expected = to_numpy(actual), to_numpy(expected)
    assert_allclose(actual, expected, rtol=0, atol=1e-8 * np.abs(expected).max())


@pytest.fixture(params=["NumPy", "Dask", "CuPy"])
def convert(request):
    if request.param == "CuPy":
        return request.getfixturevalue("cuda").to_device
    return np.asarray if request.param == "NumPy" else lambda array: da.from_array(array, 130)


@pytest.mark.parametrize("dtype", [np.int64, np.uint64])
def test_subtraction_is_exact_near_the_shift_and_does_not_wrap(rng, dtype):
    limits = np.iinfo(dtype)
    values = np.append(
        rng.integers(limits.min, limits.max, 200, dtype), np.array([limits.min, limits.max], dtype)
    )
    for shifts, tolerance in (values.astype(float), 0), (-values.astype(float), 2**-51):
        expected = [
            float(int(value) - int(shift)) for value, shift in zip(values, shifts, strict=True)
        ]
        assert_allclose(subtract_exactly(values, shifts), expected, rtol=tolerance)


@pytest.mark.parametrize("dtype", [np.int64, np.uint64])
def test_statistics_preserve_differences(rng, convert, dtype):
    small, offsets = draw_table(rng, dtype)
    X, groups = convert(small + offsets), convert(GROUPS)
    assert_close(stats.std(X), small.std(axis=0, ddof=1))
    assert_close(stats.cov(X), np.cov(small.T))
    assert_close(stats.kurtosis(X), stats.kurtosis(small))
    assert_close(stats.f_oneway(X, by=groups).statistic, stats.f_oneway(small, by=GROUPS).statistic)
    assert_close(
        stats.ttest_1samp(X, offsets + 40).statistic, stats.ttest_1samp(small, 40).statistic
    )
    predicted = small[::-1]
    for metric in metrics.r2_score, metrics.mean_absolute_error:
        assert metric(X, convert(predicted + offsets)) == pytest.approx(metric(small, predicted))


def test_groups_preserve_differences_at_any_distance(rng, convert):
    small = rng.integers(0, 100, (ROW_COUNT, 1))
    X = small + np.array([-(2**62) - 12345, 0, 2**62 + 6789])[GROUPS, None]
    expected = pd.DataFrame(small).groupby(GROUPS).var()
    assert_close(stats.var(convert(X), by=convert(GROUPS)), expected)


@pytest.mark.parametrize("dtype", ["Int64", "UInt64", "int64[pyarrow]"])
@pytest.mark.parametrize("partition_count", [None, 7])
def test_columns_with_missing_values_preserve_differences(rng, dtype, partition_count):
    small, offsets = draw_table(rng, np.dtype(dtype.lower().removesuffix("[pyarrow]")).type)
    is_missing = rng.random(small.shape) < 0.1
    frame = pd.DataFrame(small + offsets).astype(dtype).mask(is_missing)
    expected = pd.DataFrame(np.where(is_missing, np.nan, small))
    X = frame if partition_count is None else dd.from_pandas(frame, partition_count).persist()
    assert_close(stats.var(X), expected.var())
    assert_close(stats.corr(X), expected.corr())
    assert_close(stats.skew(X), stats.skew(expected))
    scaled = to_numpy(StandardScaler().fit_transform(X))
    assert_allclose(scaled, (expected - expected.mean()) / expected.std(ddof=0), atol=1e-9)


@pytest.mark.parametrize("rows", [np.arange(ROW_COUNT)[::-2], np.arange(0)], ids=["some", "none"])
def test_gathered_rows_with_missing_values_keep_their_digits(rng, rows):
    small, is_missing = rng.integers(0, 100, ROW_COUNT), GROUPS == 0
    panel = convert_nullable_integers(small + 2**60, is_missing)[:, None]
    (gathered,) = take_rows(Block(Columns((panel,))), rows).X.panels
    expected = np.where(is_missing, np.nan, small)[rows, None]
    assert_allclose(subtract_exactly(gathered, np.array([2.0**60])), expected, rtol=0)


MODELS = [
    (StandardScaler(), "transform"),
    (MinMaxScaler(), "transform"),
    (RobustScaler(), "transform"),
    (PCA(2), "transform"),
    (PCA(2), "score_samples"),
    (KMeans(3, random_state=0), "transform"),
    (GaussianMixture(2, random_state=0), "score_samples"),
    (LinearRegression(), "predict"),
    (RidgeCV([1, 1e3, 1e6]), "predict"),
    (RidgeCV([1, 1e3, 1e6], cv=3), "predict"),
    (LassoCV(cv=3), "predict"),
    (PoissonRegressor(), "predict"),
    (LogisticRegression(), "predict_proba"),
    (GaussianNB(), "predict_proba"),
    (LinearDiscriminantAnalysis(), "predict_proba"),
]


@pytest.mark.parametrize(("model", "method"), MODELS, ids=str)
def test_models_preserve_differences(rng, convert, model, method):
    small, offsets = draw_table(rng)
    y = np.abs(small @ [1.0, 2, -1] + rng.normal(0, 30, ROW_COUNT))
    y = convert((y > 100) * 1 if method == "predict_proba" else y)
    expected = getattr(clone(model).fit(X := convert(small), y), method)(X)
    fitted = clone(model).fit(X := convert(small + offsets), y)
    assert_close(getattr(pickle.loads(pickle.dumps(fitted)), method)(X), expected)


@pytest.mark.parametrize("scaler", [StandardScaler(), MinMaxScaler()], ids=str)
def test_partial_fit_preserves_differences(rng, scaler):
    small, offsets = draw_table(rng)
    model = clone(scaler)
    for batch in np.split(small + offsets, 30):
        model.partial_fit(batch)
    assert_close(model.transform(small + offsets), clone(scaler).fit_transform(small))


def test_robust_errors_preserve_differences(rng):
    small, offsets = draw_table(rng)
    y = small @ [1.0, 2, -1] + rng.normal(size=ROW_COUNT)
    actual, expected = (
        LinearRegression().fit(X, y).summary(X, y, cov_type="HC1").iloc[1:, :2]
        for X in (small + offsets, small)
    )
    assert_close(actual, expected)


@pytest.mark.parametrize("model", [KMeans(3, random_state=0), RobustScaler(with_centering=False)])
def test_a_sparse_matrix_may_have_a_column_of_large_values(rng, model):
    X = np.column_stack([rng.random(50), 2.0**60 + 256 * rng.integers(0, 99, 50), rng.random(50)])
    model = clone(model).set_params(**({"init": X[:3]} if isinstance(model, KMeans) else {}))
    actual = clone(model).fit_transform(sp.csr_array(X))
    assert_close(actual.toarray() if sp.issparse(actual) else actual, model.fit_transform(X))


def test_residuals_of_a_large_target_preserve_differences(rng, convert):
    small, offsets = draw_table(rng)
    X, y = convert(small), small @ [1, 2, -1] + rng.integers(0, 30, ROW_COUNT)
    targets = convert(y + offsets[0]), convert(y)
    for options in {"cov_type": "HC1"}, {"cov_type": "cluster", "groups": convert(GROUPS)}:
        assert_close(
            *(LinearRegression().fit(X, y).summary(X, y, **options)["std_err"] for y in targets)
        )
    assert_close(*(np.array([RidgeCV().fit(X, y).best_score_]) for y in targets))


@pytest.mark.parametrize("max_gathered", [ROW_COUNT, 10], ids=["gathered", "sorted"])
def test_large_scores_are_not_tied(rng, convert, monkeypatch, max_gathered):
    monkeypatch.setattr("dmlstats._solvers.statistics.ranking.MAX_GATHERED_VALUES", max_gathered)
    small, offsets = draw_table(rng)
    y = small[:, 0] + small[:, 1] > 100
    actual = metrics.roc_auc_score(convert(y), convert(small[:, 0] + offsets[0]))
    assert actual == pytest.approx(roc_auc_score(y, small[:, 0]))


def test_discriminants_preserve_differences_in_a_second_pass(rng, convert):
    small, offsets = draw_table(rng)
    small = np.column_stack([small, small[:, 0] + small[:, 1]])
    y, large = convert(1 * (small[:, 0] > small[:, 2])), small + np.append(offsets, 0)
    assert_close(*(LinearDiscriminantAnalysis().fit(convert(X), y).coef_ for X in (large, small)))


def test_neighbors_raise_where_rounding_merges_the_rows(rng, convert):
    small, offsets = draw_table(rng)
    X, y, model = convert(small + offsets), convert(rng.random(ROW_COUNT)), KNeighborsRegressor(1)
    with pytest.raises(ValueError, match=r"integers above 2\*\*53"):
        model.fit(X, y)
    assert_close(make_pipeline(StandardScaler(with_std=False), model).fit(X, y).predict(X), y)
    timestamps = convert(offsets[0] + rng.integers(0, 10**12, (ROW_COUNT, 1)))
    assert_close(model.fit(timestamps, y).predict(timestamps), y)
