"""Quantiles, descriptions and histograms, against NumPy, pandas and SciPy."""

import tracemalloc
from functools import partial

import dask
import dask.array as da
import numpy as np
import pandas as pd
import pytest
import scipy.stats
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from pandas.testing import assert_frame_equal, assert_series_equal

from dmlstats import stats
from dmlstats._solvers.statistics import quantiles as solver
from dmlstats._summaries.quantiles import bucket_counts
from tests.input_formats import make_dask_array, make_dask_frame, make_frame, make_ragged_lengths

Q = [0, 0.001, 0.25, 1 / 3, 0.5, 0.75, 1]
N = 120_000
COLUMNS = {
    "normal": lambda rng: rng.normal(size=N),
    "float32": lambda rng: rng.normal(1e6, 1, N).astype(np.float32),
    "sorted": lambda rng: np.arange(N),
    "reversed": lambda rng: -np.sort(rng.lognormal(0, 20, N)),
    "periodic": lambda rng: np.arange(N) % 64 + rng.random(N),
    "constant": lambda rng: np.full(N, 0.1),
    "two values": lambda rng: np.arange(N) >= N // 2,
    "mostly zero": lambda rng: rng.normal(size=N) * (rng.random(N) < 0.3),
    "mostly missing": lambda rng: np.where(rng.random(N) < 1e-4, rng.random(N), np.nan),
    "infinite tails": lambda rng: rng.choice([-np.inf, 1, np.inf], N, p=[0.1, 0.8, 0.1]),
}


def compute_expected_quantiles(X, q):
    """Return NumPy's quantiles, with large values for infinities, between which it gives NaN."""
    finite = np.clip(np.asarray(X, float), -1e300, 1e300)
    actual = np.nanquantile(finite, q, axis=0)
    return np.where(abs(actual) == 1e300, np.copysign(np.inf, actual), actual)


def describe_with_pandas(frame):
    table = frame.describe()
    extra_rows = {"missing": frame.isna().sum(), "skew": frame.skew(), "kurtosis": frame.kurt()}
    order = ["count", "missing", *table.index[1:], "skew", "kurtosis"]
    return pd.concat([table, pd.DataFrame(extra_rows).T]).loc[order]


def make_counting_array(values, partition_count):
    """Return a lazy array, and the list that its reads are added to."""
    reads = []

    def record_read(partition):
        reads.append(len(partition))
        return partition

    lazy = da.from_array(values, (len(values) // partition_count, *values.shape[1:]))
    return lazy.map_blocks(record_read, meta=values[:0]), reads


@pytest.fixture
def small_capacities(monkeypatch):
    """Make small tables take the paths of huge ones: samples, sketches and full brackets."""
    monkeypatch.setattr(bucket_counts, "_MIN_SAMPLED_ROWS", 32)
    monkeypatch.setattr(solver, "CAPACITY", 16)
    monkeypatch.setattr(solver, "SKETCH_CAPACITY", 16)
    monkeypatch.setattr(solver, "_MIN_POINTS_PER_QUANTILE", 8)


def test_describe_is_the_same_for_every_input_format(input_format, rng):
    X, labels = rng.lognormal(size=(300, 4)), rng.integers(0, 3, 300)
    table, by = input_format(X, labels)
    if isinstance(table, pd.DataFrame) and isinstance(by, pd.Series):
        by = by.set_axis(table.index)
    assert_allclose(stats.describe(table), describe_with_pandas(pd.DataFrame(X)), rtol=1e-11)
    expected = pd.DataFrame(X).groupby(labels).quantile([0.1, 0.5])
    assert_allclose(stats.quantile(table, [0.1, 0.5], by=by), expected, rtol=1e-15)
    counts = np.asarray(stats.histogram(table, 5, (0, 4))[0])
    assert_array_equal(counts[:, 3], np.histogram(X[:, 3], 5, (0, 4))[0])


@pytest.mark.parametrize("persisted", [False, True])
def test_workers_agree_on_a_table_that_needs_brackets(on_cluster, persisted, rng):
    frame = make_frame(rng.normal(size=(N, 2))).assign(g=np.sort(rng.choice(list("abc"), N)))
    lazy = make_dask_frame(make_ragged_lengths(N), frame)
    lazy = lazy.persist() if persisted else lazy
    assert_array_equal(
        stats.quantile(lazy[["c0", "c1"]], Q), compute_expected_quantiles(frame[["c0", "c1"]], Q)
    )
    assert_allclose(
        stats.describe(lazy, by="g").loc["b"]["c1"],
        describe_with_pandas(frame[frame.g == "b"][["c1"]])["c1"],
    )


@pytest.mark.parametrize("name", COLUMNS)
def test_adversarial_columns_take_a_sample_and_one_pass(name, rng, recorded_passes):
    x = COLUMNS[name](rng)
    assert_array_equal(stats.quantile(x, Q), compute_expected_quantiles(x, Q))
    assert len(recorded_passes) == 2
    lazy, reads = make_counting_array(x, 5)
    assert_array_equal(stats.quantile(lazy, Q), compute_expected_quantiles(x, Q))
    assert len(reads) == 2 * 5


def test_persisted_partitions_too_short_to_be_sampled(rng):
    X = rng.normal(size=(N, 2))
    assert_array_equal(
        stats.quantile(make_dask_array(make_ragged_lengths(N), X).persist(), Q),
        compute_expected_quantiles(X, Q),
    )


def test_read_counts(rng):
    cases = [(stats.describe, N, 2), (stats.describe, 500, 1), (stats.skew, N, 1)]
    cases += [(stats.histogram, N, 2), (lambda X: stats.histogram(X, 4, (0, 1)), N, 1)]
    for compute, n_rows, expected in cases:
        lazy, reads = make_counting_array(rng.random((n_rows, 2)), 5)
        compute(lazy)
        assert len(reads) == expected * 5


def test_a_missed_bracket_adds_a_pass_but_stays_exact(monkeypatch, rng, recorded_passes):
    monkeypatch.setattr(solver, "_IN_MEMORY_MISS_PROBABILITY", 3 * len(Q))  # No margin.
    X = rng.normal(size=(N, 3))
    assert_array_equal(stats.quantile(X, Q), compute_expected_quantiles(X, Q))
    assert len(recorded_passes) == 3


@pytest.mark.parametrize("name", COLUMNS)
def test_brackets_over_capacity_add_passes_but_stay_exact(name, small_capacities, rng):
    x = COLUMNS[name](rng)
    assert_array_equal(stats.quantile(x, Q), compute_expected_quantiles(x, Q))


def test_any_partitioning_of_weighted_groups_gives_the_quantiles_of_repeated_rows(small_capacities):
    @given(
        sizes=st.lists(st.integers(0, 300), min_size=1, max_size=4).filter(any),
        distinct=st.sampled_from([3, 10**6]),
        q=st.lists(st.floats(0, 1), min_size=1, max_size=2),
        seed=st.integers(0, 99),
    )
    def check_partitioning(sizes, distinct, q, seed):
        rng, n = np.random.default_rng(seed), sum(sizes)
        frame = make_frame(rng.integers(0, distinct, (n, 2)) / 7).mask(rng.random((n, 2)) < 0.1)
        frame = frame.assign(g=rng.choice(["a", "b"], n, p=[0.9, 0.1]), w=rng.integers(1, 4, n))
        repeated = frame.loc[frame.index.repeat(frame["w"])].drop(columns="w")
        actual = stats.quantile(make_dask_frame(sizes, frame), q, by="g", weights="w")
        assert_allclose(actual, repeated.groupby("g").quantile(q), rtol=1e-12, atol=1e-9)

    with dask.config.set(scheduler="sync"):
        check_partitioning()


def test_memory_does_not_grow_with_the_rows(monkeypatch):
    monkeypatch.setattr(solver, "SKETCH_CAPACITY", 2**14)

    def measure_peak_memory(partition_count):
        x = da.random.default_rng(0).random(100_000 * partition_count, chunks=100_000)
        tracemalloc.start()
        with dask.config.set(scheduler="sync"):
            stats.median(x)
        peak_bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak_bytes

    measure_peak_memory(2)
    assert measure_peak_memory(80) < measure_peak_memory(20) + 0.05 * 60 * 800_000


def test_known_cases():
    tied = make_dask_array((4, 4), [1, 2, 3, 3, 3, 40, 40, 90])
    assert_array_equal(stats.quantile(tied, [0.25, 0.5, 0.75]), [2.75, 3, 40])
    for dtype in "Int64", "int64[pyarrow]":
        column = make_dask_frame((2, 2, 1), pd.Series([2, None, 4, None, 9], dtype=dtype))
        assert stats.median(column) == 4
        assert stats.describe(column)[["count", "mean"]].tolist() == [3, 5]
    assert_array_equal(stats.quantile([1, 2, np.inf], [0.5, 0.75, 1]), [2, np.inf, np.inf])
    assert stats.median([-1.5e308, 1.5e308]) == 0


def test_median_is_bitwise_equal_to_numpy(rng):
    X = rng.normal(size=(10, 500))
    assert_array_equal(stats.median(X), np.median(X, axis=0))


def test_weights_under_one_are_relative(rng):
    x, counts = rng.normal(size=50), np.arange(50) % 3
    for unit in 0.1, 1 / counts.sum(), 1e-30:
        actual = stats.quantile(x, Q, weights=counts * unit)
        assert_allclose(actual, np.quantile(x.repeat(counts), Q), rtol=1e-12)
    assert_array_equal(stats.quantile(x, [0, 1], weights=rng.random(50)), [x.min(), x.max()])


def test_result_layout_matches_pandas(rng):
    frame = make_frame(rng.normal(size=(60, 2))).assign(empty=np.nan)
    frame.iloc[::7, 0] = np.nan
    assert_series_equal(stats.median(frame), frame.median())
    assert_frame_equal(stats.quantile(frame, [0.9, 0.1]), frame.quantile([0.9, 0.1]))
    assert_series_equal(stats.quantile(frame["c0"], [0.5]), frame["c0"].quantile([0.5]))
    assert_series_equal(stats.skew(frame), frame.skew())
    assert_series_equal(stats.kurtosis(frame), frame.kurt())
    mixed = frame.assign(text="a", flag=True, kind=pd.Categorical(["x"] * 60))
    assert_frame_equal(stats.describe(mixed), describe_with_pandas(frame))
    assert_series_equal(stats.describe(frame["c0"]), describe_with_pandas(frame)["c0"])

    keyed = frame.assign(a=rng.choice(["x", "y", None], 60), b=rng.integers(0, 2, 60))
    for by in "a", ["a", "b"]:
        groups = keyed.groupby(by)
        assert_frame_equal(stats.median(keyed, by=by), groups.median())
        assert_frame_equal(stats.quantile(keyed, [0.2, 1], by=by), groups.quantile([0.2, 1]))
        expected = groups.describe()
        assert_frame_equal(stats.describe(keyed, by=by)[expected.columns], expected)
    actual = stats.describe(keyed["c0"], by=keyed["b"])
    assert_allclose(actual["skew"], keyed.groupby("b")["c0"].skew())


def test_rows_without_a_label_give_no_groups():
    assert stats.describe(np.ones((3, 2)), by=[None] * 3).shape == (0, 22)
    assert stats.quantile(np.ones((3, 2)), [0.1, 0.2], by=[None] * 3).shape == (0, 2)


@pytest.mark.parametrize("convert", [np.asarray, lambda X: pd.DataFrame(X).astype({2: "f4"})])
def test_groups_of_every_size_in_several_blocks_match_pandas(rng, recorded_passes, convert):
    sizes = [*range(1, 70), 127, 256, 257, 105_000]
    by = rng.permutation(np.arange(len(sizes), dtype=float).repeat(sizes))
    X = rng.integers(-500, 500, (len(by), 11)) / 4
    X[rng.random(X.shape) < 0.1], X[by == 20, 3], by[:9] = np.nan, np.nan, np.nan
    by[np.flatnonzero(by == 5)[:1]] = -1  # A label that only one block has.
    q = [0.5, 1, 0, 1 / 3, 0.34]
    actual = stats.quantile(convert(X), q, by=by)
    assert len(recorded_passes) == 1
    expected = pd.DataFrame(X).groupby(by).quantile(q)
    assert_allclose(np.reshape(actual, expected.shape), expected, rtol=1e-14, atol=1e-13)


@pytest.mark.parametrize("order", ["C", "F"])
def test_missing_values_of_large_groups_do_not_count_as_infinity(rng, order):
    X, by = np.asarray(rng.normal(size=(6000, 3)), order=order), np.arange(6000) % 3
    X[rng.random(X.shape) < 0.3], X[:3000, 1], X[by == 2, 2] = np.nan, np.inf, np.nan
    expected = pd.DataFrame(X).groupby(by).agg(lambda column: np.median(column.dropna()))
    assert np.isinf(expected[1]).all()
    assert_array_equal(stats.median(X, by=by), expected)


def test_many_small_groups(rng):
    frame = make_frame(rng.normal(size=(30_000, 2))).assign(g=rng.zipf(1.3, 30_000))
    assert_frame_equal(stats.median(frame, by="g"), frame.groupby("g").median())


def test_without_skipping_a_missing_value_gives_nan():
    X = np.array([[1, 1], [2, np.nan], [4, 2], [9, 3], [3, 5]])
    for statistic in stats.median, stats.skew, stats.kurtosis:
        assert_array_equal(statistic(X, skipna=False), [statistic(X)[0], np.nan])
    assert stats.describe(X, skipna=False)[1].dropna().to_dict() == {"count": 4, "missing": 1}
    assert_array_equal(stats.histogram(X, 1, skipna=False)[0], [[5, np.nan]])


@pytest.mark.parametrize("by", [False, True])
def test_higher_moments_are_accurate_far_from_zero(by, rng):
    x, weights = 1e12 + rng.gamma(2, size=N), rng.integers(0, 3, N)
    centered = (x - 1e12).repeat(weights)
    actual = stats.describe(
        make_dask_array(make_ragged_lengths(N), x), weights=weights, by=np.ones(N) if by else None
    )
    actual = actual.iloc[0] if by else actual
    expected = (
        centered.std(ddof=1),
        scipy.stats.skew(centered, bias=False),
        scipy.stats.kurtosis(centered, bias=False),
    )
    assert_allclose(actual[["std", "skew", "kurtosis"]], expected, rtol=1e-11)


@pytest.mark.parametrize("values", [[0.1] * 9, [1.0], [1.0, 2], [1.0, 2, 4], [1, 2, 3, np.inf]])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_degenerate_columns_are_as_in_pandas(values):
    column, names = pd.Series(values), ["mean", "std", "min", "max", "skew", "kurt"]
    actual = stats.describe(make_dask_array((1, len(values) - 1), values))
    assert_allclose(actual[[*names[:-1], "kurtosis"]], column.agg(names), rtol=1e-14, atol=1e-16)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"bins": 100, "density": True},
        {"bins": 4, "range": (-1, 3)},
        {"bins": [-np.inf, -1, 0, 0, 0, 2, 3, 3]},
    ],
)
@pytest.mark.parametrize("weighted", [False, True])
def test_histograms_match_numpy(options, weighted, rng):
    X = np.column_stack([rng.normal(size=999), rng.integers(-3, 5, 999), np.ones(999)])
    weights = 0.5 + rng.random(999) if weighted else None
    counts, edges = stats.histogram(
        make_dask_array(make_ragged_lengths(999), X), weights=weights, **options
    )
    for j, column in enumerate(X.T):
        expected = np.histogram(column, weights=weights, **options)
        assert_allclose(counts[:, j], expected[0], rtol=1e-12, atol=1e-12, strict=True)
        assert_array_equal(edges[:, j], expected[1])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        *((partial(stats.quantile, q=q), "q must be") for q in (50, -0.1, np.nan, "a", [], [[0]])),
        (lambda X: stats.describe(X, percentiles=[25]), "percentiles must be"),
        (lambda X: stats.median(X, skipna="no"), "skipna must be"),
        (lambda X: stats.median(X, by="g"), "by names column 'g'"),
        (lambda X: stats.median(X, by=[1, 2]), "X has 3 rows, but by has 2"),
        (lambda X: stats.median(X, weights=[1, -1, 1]), "Negative values in weights"),
        (lambda X: stats.median(X.assign(t="text")), "column 't' holds text"),
        (lambda X: stats.mean(X.assign(c0="text"), numeric_only=True), "no numeric.*'c0': 'str'"),
        (lambda X: stats.mean(X.assign(t="a"), by="c0", numeric_only=True), r"are {'t': 'str'}"),
        (lambda X: stats.histogram(X, 10**12), "bins=1,000,000,000,000 needs about"),
        (lambda X: stats.histogram(X, 10**12, (0, 1)), "Use fewer bins"),
        (lambda X: stats.describe(X[:0]), "no rows"),
        (lambda X: stats.histogram(X, 0), "bins must be"),
        (lambda X: stats.histogram(X, [2, 1]), "bins must be"),
        (lambda X: stats.histogram(X, 3, (2, 1)), "max must be larger than min"),
        (lambda X: stats.histogram(X * np.inf), "column 'c0' contains infinity"),
    ],
)  # fmt: skip
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call(make_frame(np.ones((3, 1))))
