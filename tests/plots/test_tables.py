"""The plots that read data, against NumPy and pandas."""

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import sklearn.pipeline
from hypothesis import given, settings
from hypothesis import strategies as st
from matplotlib import pyplot
from matplotlib.figure import Figure
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

from dmlstats import pipeline, plots
from dmlstats._solvers.statistics.histogram_bins import summarize_grid
from dmlstats._summaries.core.block import Block
from dmlstats.decomposition import PCA, TruncatedSVD
from dmlstats.devices.columns import Columns
from dmlstats.preprocessing import StandardScaler
from tests.input_formats import make_dask_array, make_frame


def get_bars(ax):
    counts, edges, _ = ax.patches[0].get_data()
    return counts, edges


def assert_bars_match(ax, x, weights=None):
    counts, edges = get_bars(ax)
    assert counts.any()
    assert_allclose(counts, np.histogram(x, edges, weights=weights)[0], atol=1e-9)


def assert_cells_match(ax, x, y, weights=None):
    mesh = ax.collections[0]
    corners = mesh.get_coordinates()
    expected = np.histogram2d(x, y, [corners[0, :, 0], corners[:, 0, 1]], weights=weights)[0]
    assert_allclose(mesh.get_array().filled(0), expected.T, atol=1e-9)


def test_plots_are_the_same_for_every_input_format(input_format, rng):
    X, weights = rng.lognormal(size=(200, 4)), rng.integers(0, 4, 200)
    X[::9, 0] = np.nan
    table, passed = input_format(X, weights)
    first, second, third, fourth = Figure().subplots(4)
    plots.histograms(table, weights=passed, max_columns=2, ax=[first, second])
    assert_bars_match(first, X[:, 0], weights)
    assert_bars_match(second, X[:, 1], weights)
    pair = ("c3", "c0") if hasattr(table, "columns") else (3, 0)
    assert_cells_match(
        plots.density(table, *pair, bins=4, weights=passed, ax=third), *X.T[[3, 0]], weights
    )
    actual = plots.correlation(table, weights=passed, ax=fourth).images[0].get_array()
    assert_allclose(actual, pd.DataFrame(X.repeat(weights, axis=0)).corr(), atol=1e-12)


@settings(max_examples=8)
@given(sizes=st.lists(st.integers(0, 30), max_size=4))
def test_partitions_do_not_change_a_density(sizes):
    X = np.random.default_rng(0).normal(size=(sum(sizes) + 5, 2))
    assert_cells_match(plots.density(make_dask_array([*sizes, 5], X), ax=Figure().subplots()), *X.T)


@given(sizes=st.tuples(*[st.integers(0, 25)] * 3))
def test_grids_merge_in_any_order(sizes):
    X = np.random.default_rng(0).choice([-9, 0, 0.5, 1.5, 2, np.inf, np.nan], (sum(sizes), 2))
    edges = np.linspace(0, 2, 3), np.linspace(0, 2, 5)
    a, b, c = (
        summarize_grid(Block(Columns((partition[:, :1], partition[:, 1:]))), edges)
        for partition in np.split(X, np.cumsum(sizes[:2]))
    )
    bin_counts, missing = np.histogram2d(*X.T, edges)[0].ravel(), np.isnan(X).any(axis=1).sum()
    for merged in a.merge_pair(b).merge_pair(c), a.merge_pair(b.merge_pair(c)), a.merge([c, a, b]):
        assert_array_equal(
            merged.values, [*bin_counts, len(X) - bin_counts.sum() - missing, missing]
        )


FITTED = PCA(2).fit(make_frame(np.random.default_rng(0).normal(size=(9, 3))))
SCALED = sklearn.pipeline.make_pipeline(StandardScaler(), PCA(2)).fit(make_frame(np.eye(3)))
READS = []


def read_partition(index):
    READS.append(index)
    return make_frame(np.random.default_rng(index).normal(size=(9000, 3))).assign(w=2.0)


@pytest.mark.parametrize(
    ("plot", "options", "reads"),
    [
        (plots.histograms, {}, 2),
        (plots.histograms, {"range": (0, 1)}, 1),
        (plots.correlation, {}, 1),
        (plots.density, {"x": "c0", "y": "c2"}, 2),
        (plots.density, {"x": "c0", "y": "c2", "range": [(0, 1), (0, 1)]}, 1),
        (plots.density, {"projection": FITTED}, 2),
        (plots.density, {"projection": SCALED}, 2),
    ],
)
def test_each_plot_reads_partitions_the_documented_number_of_times(plot, options, reads):
    READS.clear()
    plot(dd.from_map(read_partition, range(3), meta=read_partition(0)[:0]), weights="w", **options)
    assert sorted(READS[1:]) == sorted([0, 1, 2] * reads)


def test_outliers_and_codes_are_omitted_from_the_range_and_reported(rng):
    x = rng.uniform(-3, 3, 20_000)
    x[:600], x[600:800], x[800:1000], x[1000:3000] = -9999, 1e12, np.inf, np.nan
    ax = plots.histograms(x)
    assert_bars_match(ax, x)
    assert 5 < np.ptp(get_bars(ax)[1]) < 10
    assert (ax.get_xlabel(), ax.get_yscale()) == ("10% missing, 5% out of range", "linear")
    ax = plots.density(np.column_stack([x, rng.random(len(x))]))
    assert ax.get_title("right") == "10% missing, 5% out of range"


def test_skewed_and_mostly_zero_columns_show_their_tails(rng):
    skewed = rng.lognormal(0, 1.5, 20_000)
    X = np.column_stack([skewed, skewed * (rng.random(len(skewed)) < 0.1)])
    for ax in plots.histograms(X):
        assert ax.get_yscale() == "log"
        assert get_bars(ax)[0].sum() > 0.99 * len(X)
    assert plots.histograms(skewed, log=False).get_yscale() == "linear"


def test_integers_fall_evenly_into_bins():
    counts, edges = get_bars(plots.histograms(np.arange(100).repeat(3), bins=30))
    assert_array_equal(counts, [12] * 25)
    assert edges[0] == -0.5


@pytest.mark.parametrize(
    "values", [[3.7], [1e17, 1e17], [1, 1 + 2**-52], [-1e308, 0, 1, 1e308], [2**62, 2**62 + 2**12]]
)
def test_narrow_and_extreme_columns_are_drawn(values):
    x = np.array(values, float)
    counts, edges = get_bars(plots.histograms(x))
    assert (np.diff(edges) > 0).all()
    assert counts.sum() == (abs(x) < 1e300).sum()
    assert plots.density(np.column_stack([x, x])).collections[0].get_array().sum() == counts.sum()


def test_a_frame_with_text_boolean_constant_and_empty_columns():
    frame = pd.DataFrame(
        {"a": [1, 2, 4], "t": "text", "b": [True, False, True], "c": 5, "e": np.nan}
    )
    axes = plots.histograms(frame)
    assert [ax.get_title() for ax in axes] == ["a", "b", "c", "e"]
    assert_array_equal(get_bars(axes[1])[0], [1, 2])
    assert [tick.get_text() for tick in axes[2].get_xticklabels()] == ["5"]
    assert (axes[3].texts[0].get_text(), axes[3].get_xlabel()) == ("no values", "100% missing")
    actual = plots.correlation(frame).images[0].get_array()
    assert_array_equal(actual.mask.all(axis=0), [False, False, True, True])
    assert plots.density(frame, "a", "e").texts[0].get_text() == "no rows with both values"
    assert_cells_match(plots.density(frame, "a", "a", weights="a"), *[frame["a"]] * 3)


@pytest.mark.parametrize("convert", [np.asarray, make_frame])
def test_many_columns_are_truncated_or_partly_labeled(rng, convert):
    X = rng.normal(size=(50, 130))
    axes = plots.histograms(convert(X), max_columns=3)
    assert axes[0].figure.get_suptitle() == "The first 3 of 130 columns"
    assert_bars_match(axes[-1], X[:, 2])
    ax = plots.correlation(convert(X))
    assert (len(ax.get_xticks()), len(ax.texts)) == (44, 0)


@pytest.mark.parametrize("library", [pipeline, sklearn.pipeline])
def test_components_skip_rows_with_missing_values(rng, library):
    X, weights = rng.normal(size=(300, 3)) @ rng.normal(size=(3, 3)) + 1e4, rng.random(300)
    model = library.make_pipeline(StandardScaler(), PCA(whiten=True)).fit(make_frame(X))
    scores = np.array(model.transform(make_frame(X)))
    X[:30, 1] = scores[:30] = np.nan
    frame = make_frame(X).assign(w=weights)[["w", "c2", "c1", "c0"]]
    ax = plots.density(frame, 2, 0, projection=model, weights="w", range=[(-2, 2)] * 2, bins=9)
    assert_cells_match(ax, scores[:, 2], scores[:, 0], weights)
    assert ax.get_ylabel() == f"pca0 ({model[-1].explained_variance_ratio_[0]:.0%} of the variance)"


def test_components_of_gpu_data(cuda, rng):
    X = rng.normal(size=(101, 3))
    ax = plots.density(
        cuda.to_device(X), projection=(pca := PCA().fit(X)), range=[(-2, 2)] * 2, bins=4
    )
    assert_cells_match(ax, *pca.transform(X).T[:2])


def test_sparse_input(rng):
    X = rng.normal(size=(300, 5)) * (rng.random((300, 5)) < 0.4)
    table, svd = sparse.csr_array(X), TruncatedSVD().fit(X)
    assert_bars_match(plots.histograms(table, max_columns=2)[1], X[:, 1])
    assert_cells_match(plots.density(table, 4, 1), X[:, 4], X[:, 1])
    assert_cells_match(
        plots.density(table, projection=svd, range=[(-2.1, 2)] * 2), *svd.transform(X).T
    )


@pytest.mark.parametrize(
    ("plot", "options", "message"),
    [
        (plots.histograms, {"bins": 0}, "bins must be"),
        (plots.histograms, {"range": (1, 1)}, "range must be"),
        (plots.histograms, {"log": "yes"}, "log must be"),
        (plots.histograms, {"ax": []}, "ax has 0 Axes, but there are 3 columns"),
        (plots.density, {}, "X has 3 columns. Choose two"),
        (plots.density, {"x": "c0"}, "x and y must both be given"),
        (plots.density, {"x": "c0", "y": "z"}, "X has no column 'z'"),
        (plots.density, {"x": "c0", "y": "c1", "weights": "z"}, "weights names column 'z'"),
        (plots.density, {"bins": 10**5}, r"in \[1, 1000\]"),
        (plots.density, {"range": (0, 1)}, "range must be"),
        (plots.density, {"x": 0, "y": 2, "projection": FITTED}, "among the 2 components"),
        (plots.density, {"projection": PCA()}, "not fitted"),
    ],
)
def test_bad_arguments_are_named_and_leave_no_figure(plot, options, message):
    with pytest.raises(ValueError, match=message):
        plot(make_frame(np.eye(3)), **options)
    assert not pyplot.get_fignums()
