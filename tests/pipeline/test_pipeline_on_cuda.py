"""Encoders, imputers and pipelines keep their blocks on a GPU, and give the CPU's results."""

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import impute, preprocessing
from sklearn.base import clone

from dmlstats._estimator.transformer import Step
from dmlstats.cluster import KMeans
from dmlstats.compose import ColumnTransformer, make_column_transformer
from dmlstats.decomposition import PCA, TruncatedSVD
from dmlstats.discriminant_analysis import LinearDiscriminantAnalysis
from dmlstats.impute import SimpleImputer
from dmlstats.linear_model import (
    LassoCV,
    LinearRegression,
    LogisticRegression,
    PoissonRegressor,
    Ridge,
)
from dmlstats.model_selection import GridSearchCV, KFold
from dmlstats.naive_bayes import GaussianNB, MultinomialNB
from dmlstats.neighbors import KNeighborsRegressor
from dmlstats.pipeline import make_pipeline
from dmlstats.preprocessing import (
    LabelEncoder,
    MaxAbsScaler,
    MinMaxScaler,
    OneHotEncoder,
    OrdinalEncoder,
    PolynomialFeatures,
    RobustScaler,
    StandardScaler,
)
from tests.input_formats import compute_to_host, to_gpu

pytestmark = pytest.mark.usefixtures("cuda")
NUMBERS, LABELS = ["delay", "seats"], ["carrier", "origin", "hour"]


def make_table(row_count=150):
    rng = np.random.default_rng(0)
    columns = {
        "note": [[index] for index in range(row_count)],
        "delay": np.where(rng.random(row_count) < 0.1, np.nan, rng.normal(size=row_count)),
        "seats": pd.array(rng.choice([None, 2, 5, 9], row_count), "Int64"),
        "carrier": rng.choice([None, *"abcdefghijk"], row_count),
        "origin": pd.Categorical(rng.choice(["EWR", "JFK", "LGA"], row_count)),
        "hour": rng.integers(5, 12, row_count),
    }
    return pd.DataFrame(columns), rng.integers(0, 2, row_count)


X, Y = make_table()


def make_columns(*label_steps, **options):
    return make_column_transformer(
        (make_pipeline(SimpleImputer(), MinMaxScaler()), NUMBERS),
        (make_pipeline(*label_steps, OneHotEncoder(handle_unknown="ignore", **options)), LABELS),
    )


def run_on_both_devices(function):
    """Return the results on the GPU and on the CPU."""
    with dask.config.set({"dmlstats.device": "cuda", "scheduler": "sync"}):
        actual = function()
    return actual, function()


@pytest.fixture
def step_results(monkeypatch):
    """Record the device type and indicator count of each step's output for a GPU block."""
    results, call_step = set(), Step.__call__

    def record_result(step, block):
        result = call_step(step, block)
        if block.device.type == "cuda":
            results.add((result.device.type, result.X.indicator_count))
        return result

    monkeypatch.setattr(Step, "__call__", record_result)
    return results


@pytest.mark.parametrize("is_lazy", [False, True])
def test_a_search_on_text_stays_on_the_gpu(step_results, is_lazy):
    table = X.assign(y=Y)
    table = dd.from_pandas(table.drop(columns="note"), 2) if is_lazy else table
    folds = KFold(3, shuffle=True, random_state=0)

    def run_search():
        model = make_pipeline(make_columns(), Ridge())
        search = GridSearchCV(model, {"ridge__alpha": [1, 99]}, cv=folds, error_score="raise")
        search.fit(table, "y")
        scores = [*search.cv_results_["mean_test_score"], search.score(table, "y")]
        return np.append(scores, compute_to_host(search.predict(table)))

    assert_allclose(*run_on_both_devices(run_search), rtol=1e-9)
    assert ("cuda", 22) in step_results
    assert {device_type for device_type, _ in step_results} == {"cuda"}


@pytest.mark.parametrize(
    ("model", "method"),
    [
        (LinearRegression(), "predict"),
        (LassoCV(alphas=[0.01, 0.02], cv=KFold(2, shuffle=True, random_state=0)), "predict"),
        (LogisticRegression(tol=1e-10), "predict_proba"),
        (PoissonRegressor(tol=1e-10), "predict"),
        (MultinomialNB(), "predict_proba"),
        (GaussianNB(), "predict_proba"),
        (LinearDiscriminantAnalysis(), "predict_proba"),
        (KNeighborsRegressor(len(X), weights="distance"), "predict"),
        (KMeans(2, init=np.eye(2, 21), n_init=1), "transform"),
        (PCA(2), "transform"),
        (TruncatedSVD(2), "transform"),
    ],
    ids=lambda value: value if isinstance(value, str) else type(value).__name__,
)
def test_models_read_indicator_panels(step_results, model, method):
    def fit_and_apply():
        pipeline = make_pipeline(make_columns(drop="first"), clone(model))
        return getattr(pipeline.fit(X, Y), method)(X)

    assert_allclose(*run_on_both_devices(fit_and_apply), atol=1e-6)
    assert ("cuda", 19) in step_results


@pytest.mark.parametrize(
    "model",
    [RobustScaler(), StandardScaler(), GaussianNB(), KNeighborsRegressor(len(X)), PCA(1)],
    ids=lambda model: type(model).__name__,
)
def test_one_indicator_panel_can_be_the_whole_table(model):
    def fit_and_apply():
        pipeline = make_pipeline(OneHotEncoder(sparse_output=False), clone(model))
        method = "predict" if hasattr(model, "predict") else "transform"
        return getattr(pipeline.fit(X[["origin"]], Y), method)(X[["origin"]])

    assert_allclose(*run_on_both_devices(fit_and_apply), atol=1e-9)


def test_collinear_one_hot_columns_give_the_minimum_norm_solution(rng):
    labels, y = rng.integers(0, 17, (400, 2)), rng.normal(size=400)
    model = make_pipeline(OneHotEncoder(), LinearRegression()).fit(to_gpu(labels), to_gpu(y))
    design = np.eye(17)[labels].reshape(400, 34)
    expected = np.linalg.lstsq(design - design.mean(axis=0), y - y.mean())[0]
    assert_allclose(model[-1].coef_, expected, atol=1e-10)


@pytest.mark.parametrize(
    "step",
    [
        StandardScaler(),
        RobustScaler(),
        SimpleImputer(missing_values=1, strategy="most_frequent", add_indicator=True),
        SimpleImputer(add_indicator=True),
        OrdinalEncoder(),
        PolynomialFeatures(),
        preprocessing.Normalizer(),
        make_column_transformer(("passthrough", [9, 3, 4])),
    ],
    ids=lambda step: type(step).__name__,
)
def test_later_steps_read_indicator_panels(step):
    def fit_transform():
        pipeline = make_pipeline(make_columns(sparse_output=False), clone(step), MaxAbsScaler())
        return pipeline.fit_transform(X)

    assert_allclose(*run_on_both_devices(fit_transform), atol=1e-12)


def test_imputed_text_and_external_steps_return_to_the_gpu(step_results):
    def fit_and_score():
        upper = preprocessing.FunctionTransformer(lambda X: X.assign(origin=X["origin"].cat.codes))
        columns = make_columns(upper, SimpleImputer(strategy="constant", fill_value="z"))
        search = GridSearchCV(make_pipeline(columns, Ridge()), {}, cv=3, error_score="raise")
        return search.fit(X, Y).best_score_

    assert_allclose(*run_on_both_devices(fit_and_score), rtol=1e-9)
    assert {device_type for device_type, _ in step_results} == {"cuda"}


def test_wide_one_hot_columns_use_the_sparse_cpu_kernels(step_results, monkeypatch):
    monkeypatch.setattr("dmlstats._estimator.transformer.MAX_INDICATOR_COLUMNS", 10)

    def fit_and_score():
        model = make_pipeline(make_columns(), Ridge())
        search = GridSearchCV(model, {}, cv=2, error_score="raise")
        search.fit(X, Y, sample_weight=np.arange(len(X)))
        return np.append(search.best_score_, search.predict(X))

    assert_allclose(*run_on_both_devices(fit_and_score), rtol=1e-9)
    assert ("cpu", 0) in step_results


@pytest.mark.parametrize("is_large", [False, True])
@pytest.mark.parametrize("step", [StandardScaler(with_mean=False), PolynomialFeatures(), None])
def test_scaled_one_hot_columns_stay_on_the_gpu_unless_large(
    step_results, monkeypatch, step, is_large
):
    if is_large:
        monkeypatch.setattr("dmlstats.devices.indicator_panel._MAX_EXPANDED_ELEMENTS", 100)

    def fit_and_predict():
        transformers = [("labels", OneHotEncoder(), LABELS), ("numbers", SimpleImputer(), NUMBERS)]
        columns = ColumnTransformer(
            transformers, transformer_weights=None if step else {"labels": 0.5}
        )
        return make_pipeline(columns, clone(step) if step else None, Ridge()).fit(X, Y).predict(X)

    assert_allclose(*run_on_both_devices(fit_and_predict), atol=1e-9)
    assert (("cpu", 0) in step_results) == is_large


@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("OneHotEncoder", {"handle_unknown": "ignore", "sparse_output": False}),
        ("OneHotEncoder", {"handle_unknown": "ignore", "sparse_output": False, "dtype": np.int8}),
        (
            "OneHotEncoder",
            {"handle_unknown": "infrequent_if_exist", "sparse_output": False, "max_categories": 3},
        ),
        ("OrdinalEncoder", {"handle_unknown": "use_encoded_value", "unknown_value": -5}),
        ("SimpleImputer", {"add_indicator": True}),
    ],
)
def test_transforms_of_gpu_arrays_equal_scikit_learn(cuda, order, name, options):
    rng = np.random.default_rng(0)
    values = (rng.choice([np.nan, 0, 1, 2, 4, 7], (90, 3)) * [1, 0.1, 1e9]).astype("f4", order)
    values[-1] = 3
    reference = getattr(impute if name == "SimpleImputer" else preprocessing, name)(**options)
    expected = reference.fit(values[:-1]).transform(values)
    actual = globals()[name](**options).fit(to_gpu(values[:-1])).transform(to_gpu(values))
    assert cuda.holds(actual)
    assert actual.dtype == expected.dtype
    assert_allclose(cuda.to_host(actual), expected, rtol=1e-6)


@pytest.mark.parametrize(
    "options", [{"degree": 3}, {"degree": (2, 3), "interaction_only": True}, {"degree": 0}]
)
def test_polynomial_features_of_a_gpu_array_equal_scikit_learn(cuda, rng, options):
    values = rng.normal(size=(41, 4))
    actual = cuda.to_host(PolynomialFeatures(**options).fit_transform(to_gpu(values)))
    assert_allclose(
        actual, preprocessing.PolynomialFeatures(**options).fit_transform(values), 1e-15
    )


def test_a_marker_is_filled_in_gpu_integers(cuda):
    actual = SimpleImputer(missing_values=-1).fit_transform(to_gpu([[1], [-1], [4]]))
    assert_array_equal(cuda.to_host(actual), [[1], [2.5], [4]])


@pytest.mark.parametrize(("fit_dtype", "dtype"), [("f8", "f4"), ("f4", "f8")])
@pytest.mark.parametrize("labels", [[0.1, 1, 3], [1, 1 + 1e-9, 3]])
def test_labels_match_across_precisions_as_on_the_cpu(cuda, labels, fit_dtype, dtype):
    encoder = OrdinalEncoder(handle_unknown="use_encoded_value", unknown_value=-1)
    encoder.fit(np.array(labels, fit_dtype)[:, None])
    values = np.array([[0.1], [1], [2], [3]], dtype)
    assert_array_equal(cuda.to_host(encoder.transform(to_gpu(values))), encoder.transform(values))


def test_large_integers_get_distinct_codes(cuda):
    actual = OrdinalEncoder().fit_transform(to_gpu([[2**60 + 1], [2**60]]))
    assert_array_equal(cuda.to_host(actual), [[1], [0]])


@pytest.mark.parametrize(
    ("transformer", "value", "message"),
    [
        (OneHotEncoder(sparse_output=False), 3, r"unknown categories \[3.0\] in column 1"),
        (OrdinalEncoder(), np.nan, r"unknown categories \[nan\] in column 1"),
        (OrdinalEncoder(), np.inf, "column 1 of X contains infinity"),
        (SimpleImputer(), np.inf, "column 1 of X contains infinity"),
        (PolynomialFeatures(), np.nan, "column 1 of X has missing values"),
    ],
)
def test_an_invalid_gpu_value_is_named(transformer, value, message):
    fitted = clone(transformer).fit(to_gpu(np.eye(2)))
    with pytest.raises(ValueError, match=message):
        fitted.transform(to_gpu([[0.0, value]]))


def test_an_unknown_gpu_category_gives_a_warning(cuda):
    encoder = OneHotEncoder(sparse_output=False, handle_unknown="warn").fit(to_gpu([[0], [1]]))
    with pytest.warns(UserWarning, match="encoded as all zeros"):
        assert_array_equal(cuda.to_host(encoder.transform(to_gpu([[1], [2]]))), [[0, 1], [0, 0]])


def test_an_unseen_gpu_label_is_named():
    encoder = LabelEncoder().fit(to_gpu([7, 3]))
    for method in encoder.transform, encoder.inverse_transform:
        with pytest.raises(ValueError, match="unseen labels, such as 5"):
            method(to_gpu([5]))
