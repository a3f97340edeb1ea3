"""`QuantileTransformer`, `KBinsDiscretizer` and `SplineTransformer`."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn import linear_model as reference_models
from sklearn import pipeline as reference_pipeline
from sklearn import preprocessing as reference
from sklearn.base import clone

from dmlstats import preprocessing
from dmlstats._solvers.preprocessing import piecewise
from dmlstats._solvers.statistics import quantiles
from dmlstats._solvers.statistics.quantile_methods import QUANTILE_METHODS
from dmlstats.linear_model import Ridge
from dmlstats.pipeline import make_pipeline, make_union
from dmlstats.preprocessing import KBinsDiscretizer, QuantileTransformer, SplineTransformer
from tests.estimator.estimator_registry import to_dense_array
from tests.input_formats import make_dask_array, make_frame, make_ragged_lengths

pytestmark = pytest.mark.filterwarnings("ignore:.*(bins|constant)")


@pytest.fixture(autouse=True)
def short_chunks(monkeypatch):
    monkeypatch.setattr(piecewise, "_CHUNK_ELEMENTS", 1)


@pytest.fixture
def X(rng):
    """A smooth, a skewed, a tied and a constant column, in more than one chunk."""
    columns = rng.normal(size=150), rng.lognormal(size=150), rng.integers(0, 4, 150), np.ones(150)
    return np.column_stack(columns)


def fit_pair(name, X, sample_weight=None, **options):
    models = (getattr(library, name)(**options) for library in (preprocessing, reference))
    return [model.fit(X, sample_weight=sample_weight) for model in models]


def add_outside_rows(X):
    return np.vstack([X, 2.5 * X[:20] - 1])


@pytest.mark.parametrize("distribution", ["uniform", "normal"])
@pytest.mark.parametrize("n_quantiles", [2, 11, 1000])
def test_quantile_scores_agree_with_scikit_learn(X, distribution, n_quantiles):
    X[::7, 0] = np.nan
    options = {"n_quantiles": n_quantiles, "output_distribution": distribution}
    model, expected = fit_pair("QuantileTransformer", X, **options)
    assert_allclose(model.quantiles_, expected.quantiles_, rtol=1e-14)
    scores = expected.transform(rows := add_outside_rows(X))
    assert_allclose(model.transform(rows), scores, atol=1e-10)
    assert_allclose(model.inverse_transform(scores), expected.inverse_transform(scores), atol=1e-10)


@pytest.mark.parametrize("ignores_zeros", [False, True])
def test_sparse_quantile_scores_agree_with_scikit_learn(X, ignores_zeros, rng):
    X = sparse.csr_array(np.abs(X) * (rng.random(X.shape) < [0.5, 1, 0.2, 0]))
    options = {"n_quantiles": 21, "ignore_implicit_zeros": ignores_zeros}
    model, expected = fit_pair("QuantileTransformer", X, **options)
    assert_allclose(model.quantiles_, expected.quantiles_)
    scores = model.transform(X)
    assert_allclose(scores.toarray(), expected.transform(X).toarray(), atol=1e-14)
    restored = model.inverse_transform(scores).toarray()
    assert_allclose(restored, expected.inverse_transform(scores).toarray(), atol=1e-14)
    weights = rng.integers(0, 3, 150)
    expected.fit(X[np.arange(150).repeat(weights)])
    assert_allclose(model.fit(X, sample_weight=weights).quantiles_, expected.quantiles_)


def test_quantiles_are_exact_when_a_pass_cannot_hold_a_column(monkeypatch, rng):
    monkeypatch.setattr(quantiles, "CAPACITY", 4096)
    monkeypatch.setattr(quantiles, "SKETCH_CAPACITY", 4096)
    X = rng.normal(size=(9000, 2))
    expected = reference.QuantileTransformer(n_quantiles=21, subsample=None).fit(X).quantiles_
    for table in X, make_dask_array(make_ragged_lengths(len(X)), X):
        assert_allclose(QuantileTransformer(n_quantiles=21).fit(table).quantiles_, expected, 1e-14)


def test_batches_of_sorted_columns_give_exact_quantiles(monkeypatch, rng):
    monkeypatch.setattr(quantiles, "CAPACITY", 2000)
    monkeypatch.setattr(quantiles, "SKETCH_CAPACITY", 2000)
    X, weights = rng.normal(size=(900, 5)).round(2), rng.integers(0, 3, 900)
    X[::7, 2] = np.nan
    for sample_weight, rows in (None, X), (weights, X.repeat(weights, axis=0)):
        expected = reference.QuantileTransformer(n_quantiles=65, subsample=None).fit(rows)
        model = QuantileTransformer(n_quantiles=65).fit(X, None, sample_weight)
        assert_allclose(model.quantiles_, expected.quantiles_, atol=1e-15)


@pytest.mark.parametrize("method", QUANTILE_METHODS)
def test_bin_edges_are_numpys_quantiles_of_the_repeated_rows(X, method, rng):
    weights = rng.integers(0, 4, len(X))
    model = KBinsDiscretizer([10, 7], quantile_method=method)
    for sample_weight, rows in (None, X), (weights, X.repeat(weights, axis=0)):
        for column, edges in enumerate(model.fit(X[:, :2], None, sample_weight).bin_edges_):
            levels = np.linspace(0, 100, model.n_bins[column] + 1)
            assert_allclose(edges, np.percentile(rows[:, column], levels, method=method))


def test_equal_fractional_weights_give_the_unweighted_edges(X):
    expected = KBinsDiscretizer().fit(X).bin_edges_[0]
    assert_array_equal(KBinsDiscretizer().fit(X, sample_weight=0.1).bin_edges_[0], expected)


@pytest.mark.parametrize(
    ("strategy", "encode"),
    [("quantile", "onehot"), ("uniform", "ordinal"), ("kmeans", "onehot-dense")],
)
def test_bins_agree_with_scikit_learn(X, strategy, encode, rng):
    options = {"n_bins": [5, 3, 4, 2], "strategy": strategy, "encode": encode}
    options["dtype"] = np.float32 if strategy == "uniform" else None
    for weights in None, rng.integers(0, 3, len(X)):
        model, expected = fit_pair("KBinsDiscretizer", X, weights, **options)
        assert_allclose(np.hstack(model.bin_edges_), np.hstack(expected.bin_edges_))
    assert_array_equal(model.n_bins_, expected.n_bins_)
    assert_array_equal(model.get_feature_names_out(), expected.get_feature_names_out())
    bins = model.transform(rows := add_outside_rows(X))
    assert sparse.issparse(bins) == (encode == "onehot")
    assert_array_equal(to_dense_array(bins), to_dense_array(expected.transform(rows)), strict=True)
    with np.errstate(invalid="ignore"):
        assert_allclose(model.inverse_transform(bins), expected.inverse_transform(bins), 1e-6)


def test_merged_bins_are_reported_by_name(X):
    with pytest.warns(UserWarning, match="Feature 'c") as records:
        KBinsDiscretizer(8).fit(make_frame(X))
    assert [str(record.message)[:24] for record in records] == [
        "Feature 'c2' gets only 4",
        "Feature 'c3' is constant",
    ]


@pytest.mark.parametrize("extrapolation", ["constant", "linear", "continue", "periodic"])
@pytest.mark.parametrize(("degree", "knots"), [(2, "uniform"), (3, "quantile"), (4, "uniform")])
def test_splines_agree_with_scikit_learn(X, extrapolation, degree, knots):
    X = X[:, [3, 0, 1]]
    X[::9, 1] = np.nan
    options = {"degree": degree, "knots": knots, "extrapolation": extrapolation}
    options |= {"include_bias": degree != 3, "handle_missing": "zeros"}
    model, reference_model = fit_pair("SplineTransformer", X, **options)
    rows = add_outside_rows(X)
    expected = reference_model.transform(rows)
    for table in rows, np.asfortranarray(rows):
        assert_allclose(model.transform(table), expected, atol=1e-11)
    result = model.set_params(sparse_output=True).transform(rows)
    assert result.has_canonical_format
    assert_allclose(result.toarray(), expected, atol=1e-11)
    assert_allclose(model.bsplines_[2].t, reference_model.bsplines_[2].t)
    assert_array_equal(model.get_feature_names_out(), reference_model.get_feature_names_out())


@pytest.mark.parametrize("options", [{"knots": "quantile"}, {"knots": [[-3, 0], [0, 1], [4, 9]]}])
def test_weighted_and_explicit_knots_agree_with_scikit_learn(X, options, rng):
    model, expected = fit_pair("SplineTransformer", X[:, :2], rng.integers(0, 3, 150), **options)
    assert_allclose(model.transform(X[:, :2]), expected.transform(X[:, :2]), atol=1e-13)


def test_splines_of_low_degree_extrapolate_in_every_feature():
    """scikit-learn's are wrong here, so the values are computed by hand."""
    model = SplineTransformer(2, degree=1, extrapolation="linear").fit([[0, 0], [2, 2]])
    assert model.transform([[-1, 3]]).tolist() == [[1.5, -0.5, -0.5, 1.5]]
    model = SplineTransformer(3, degree=0).fit([[0], [2]])
    assert model.transform([[-1], [1], [2], [3]]).tolist() == [[1, 0], [0, 1], [0, 1], [0, 1]]


MODELS = [
    QuantileTransformer(n_quantiles=9, output_distribution="normal"),
    KBinsDiscretizer(3, encode="ordinal"),
    SplineTransformer(3, knots="quantile"),
]
for_each_model = pytest.mark.parametrize("model", MODELS, ids=lambda model: type(model).__name__)


def create_reference(model):
    return getattr(reference, type(model).__name__)(**model.get_params())


def test_every_input_format_gives_the_same_results(input_format, rng):
    X = rng.normal(size=(40, 4))
    expected = np.hstack([create_reference(model).fit_transform(X) for model in MODELS])
    actual = make_union(*map(clone, MODELS)).fit_transform(input_format(X))
    assert_allclose(to_dense_array(actual), expected, atol=1e-10)


@for_each_model
def test_results_do_not_depend_on_the_unit(model, X):
    actual = clone(model).fit_transform(X[:, :2] * 2.0**-400)
    assert_allclose(actual, clone(model).fit_transform(X[:, :2]), atol=1e-13)


@for_each_model
def test_frames_keep_their_names_and_float32(model, X):
    frame = make_frame(X[:, :2].astype(np.float32), index=np.arange(150)[::-1])
    actual = clone(model).set_output(transform="pandas").fit_transform(frame)
    expected = create_reference(model).set_output(transform="pandas").fit_transform(frame)
    assert actual.dtypes.equals(expected.dtypes)
    assert actual.index.equals(frame.index)
    assert_allclose(actual, expected, atol=1e-4)


@pytest.mark.parametrize(
    "model", [KBinsDiscretizer(), SplineTransformer(sparse_output=True)], ids=["bins", "splines"]
)
def test_sparse_results_train_a_model_on_a_cluster(model, X, on_cluster):
    X, y = X[:, :2], np.sin(X[:, 0])
    steps = create_reference(model), reference_models.Ridge(tol=1e-12)
    expected = reference_pipeline.make_pipeline(*steps).fit(X, y).predict(X)
    table = make_dask_array((50, 100), X).persist()
    actual = make_pipeline(clone(model), Ridge()).fit(table, y).predict(table)
    assert_allclose(actual.compute(), expected, atol=1e-8)


@pytest.mark.parametrize(
    ("model", "value", "message"),
    [
        (QuantileTransformer(), np.inf, "column 'c1' contains infinity"),
        (KBinsDiscretizer(), np.nan, "column 'c1' has missing values"),
        (SplineTransformer(), np.nan, "column 'c1' has missing values"),
        (SplineTransformer(knots=[[-9, 0], [9, 99]], extrapolation="error"), -1, "'c1' has -1"),
    ],
)
def test_a_bad_value_names_its_column(model, value, message, X):
    frame = make_frame(X[:, :2])
    fitted, frame.loc[100, "c1"] = clone(model).fit(frame), value
    for method in fitted.transform, *[model.fit] * (value != -1):
        with pytest.raises(ValueError, match=message):
            method(frame)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (QuantileTransformer(n_quantiles=10**12), "Reduce n_quantiles"),
        (KBinsDiscretizer([2, 3]), "shape is .2,."),
        (KBinsDiscretizer(10**6), "from 2 to 100,000"),
        (SplineTransformer(10**6), "from 2 to 1,000"),
        (SplineTransformer(knots=[[1], [0]]), "sorted without duplicates"),
        (SplineTransformer(3, extrapolation="periodic"), "degree < n_knots"),
    ],
)
def test_a_bad_parameter_is_named(model, message, X):
    with pytest.raises(ValueError, match=message):
        model.fit(X)


def test_negative_sparse_values_are_rejected(X):
    with pytest.raises(ValueError, match="non-negative sparse matrices, but column 0"):
        QuantileTransformer().fit(sparse.csr_array(X))
