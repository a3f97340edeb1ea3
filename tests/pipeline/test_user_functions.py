"""Functions of whole columns as steps, and functions that select columns."""

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import compose, linear_model, model_selection, pipeline, preprocessing
from sklearn.frozen import FrozenEstimator
from sklearn.preprocessing import FunctionTransformer

from dmlstats.compose import make_column_selector, make_column_transformer
from dmlstats.devices import cpu_device
from dmlstats.devices.device import BlockPlan
from dmlstats.linear_model import LogisticRegression, Ridge
from dmlstats.model_selection import cross_val_score
from dmlstats.pipeline import make_pipeline
from dmlstats.preprocessing import MaxAbsScaler, StandardScaler

COLUMN_FUNCTIONS = {
    "max": lambda X: X / X.max(),
    "center": lambda X: X - X.mean(),
    "fill": lambda X: X.fillna(X.mean()),
    "forward fill": lambda X: X.ffill(),
    "winsorize": lambda X: X.clip(upper=X.quantile(0.99), axis=1),
    "rank": lambda X: X.rank(),
    "cumsum": lambda X: X.cumsum(),
    "shift": lambda X: X.shift(),
    "sort": lambda X: X.sort_values("a"),
    "length": lambda X: X / len(X),
}


@pytest.fixture
def small_blocks(monkeypatch):
    plan = BlockPlan(target_count=3, min_elements=1, max_elements=400, concurrency=2)
    monkeypatch.setattr(type(cpu_device()), "plan_blocks", lambda *_, **__: plan)


def create_frame(rng, unit=1.0):
    frame = pd.DataFrame({"a": np.sort(rng.lognormal(size=600)), "b": rng.normal(size=600)}) * unit
    frame.loc[rng.integers(1, 600, 5), "b"] = np.nan
    return frame


@pytest.mark.parametrize("name", COLUMN_FUNCTIONS)
def test_function_gets_the_whole_table_in_memory(rng, small_blocks, name):
    frame, step = create_frame(rng), FunctionTransformer(COLUMN_FUNCTIONS[name])
    frozen = FrozenEstimator(pipeline.make_pipeline(step).fit(frame))
    nested = make_column_transformer((make_pipeline(step, "passthrough"), ["a", "b"]))
    followed = make_pipeline(step, FunctionTransformer(np.positive))
    for model in make_pipeline(step), make_pipeline(frozen), nested, followed:
        assert_allclose(model.fit_transform(frame), COLUMN_FUNCTIONS[name](frame))


@pytest.mark.parametrize("is_classifier", [False, True])
def test_fits_and_folds_after_a_column_function_match_scikit_learn(
    rng, small_blocks, is_classifier
):
    X = create_frame(rng).fillna(0).to_numpy()
    y = X @ [1, 2] + rng.normal(size=600)
    y = y > 1 if is_classifier else y
    step = FunctionTransformer(lambda X: X / X.max(axis=0))
    last, reference_last = Ridge(), linear_model.Ridge()
    if is_classifier:
        last, reference_last = (
            LogisticRegression(tol=1e-10),
            linear_model.LogisticRegression(tol=1e-10),
        )
    model = make_pipeline(StandardScaler(), step, last)
    reference = pipeline.make_pipeline(preprocessing.StandardScaler(), step, reference_last)
    assert_allclose(model.fit(X, y).predict(X[:300]), reference.fit(X, y).predict(X[:300]), 1e-8)
    assert_allclose(model[-1].coef_, reference[-1].coef_, rtol=1e-5)
    expected = model_selection.cross_val_score(reference, X, y, cv=4)
    assert_allclose(cross_val_score(model, X, y, cv=4), expected, rtol=1e-8)


def test_steps_after_a_column_function_run_on_small_blocks(rng, small_blocks, monkeypatch):
    X, row_counts, transform = rng.random((600, 2)), [], preprocessing.Normalizer.transform

    def record_rows(self, table):
        row_counts.append(len(table))
        return transform(self, table)

    monkeypatch.setattr(preprocessing.Normalizer, "transform", record_rows)
    steps = FunctionTransformer(lambda X: X - X.mean()), preprocessing.Normalizer(), MaxAbsScaler()
    actual = make_pipeline(*steps).fit_transform(X)
    assert 1 < max(row_counts) < 300
    assert_allclose(actual, preprocessing.maxabs_scale(transform(steps[1], X - X.mean())))


def test_column_function_gets_the_whole_gpu_table(cuda, rng):
    X = rng.random((600, 2))
    model = make_pipeline(FunctionTransformer(lambda X: X.cumsum(axis=0)), StandardScaler())
    actual = cuda.to_host(model.fit_transform(cuda.to_device(X)))
    assert_allclose(actual, preprocessing.scale(X.cumsum(axis=0)))


@pytest.mark.parametrize("unit", [1e-9, 1, 1e9])
@pytest.mark.parametrize("name", COLUMN_FUNCTIONS)
def test_column_function_on_dask_raises(rng, name, unit):
    frame = dd.from_pandas(create_frame(rng, unit), 3)
    with pytest.raises(ValueError, match="depending on the other rows"):
        make_pipeline(FunctionTransformer(COLUMN_FUNCTIONS[name])).fit_transform(frame).compute()


@pytest.mark.parametrize("rows_per_partition", [1, 50])
@pytest.mark.parametrize(
    "function",
    [
        lambda X: X[["year"]] / X[["year"]].max(),
        lambda X: X[["year"]] - X[["year"]].mean(),
        lambda X: X["site"].astype("category").cat.codes.to_frame("code"),
    ],
)
def test_columns_that_are_constant_within_partitions_are_detected(function, rows_per_partition):
    frame = pd.DataFrame({"year": [2020.0, 2021], "site": ["x", "y"]})
    frame = frame.loc[frame.index.repeat(rows_per_partition)].reset_index(drop=True)
    with pytest.raises(ValueError, match="depending on the other rows"):
        make_pipeline(FunctionTransformer(function)).fit_transform(
            dd.from_pandas(frame, 2)
        ).compute()


@pytest.mark.parametrize(
    "function",
    [
        lambda X: X[["a", "b"]].astype(np.float32) @ np.array([[1, -1], [3, 1e-4]], np.float32),
        lambda X: X[["b"]].fillna(-1) + X[["count"]].to_numpy(float, na_value=0),
        lambda X: pd.to_datetime(X["day"], errors="coerce").dt.day.astype(float),
        lambda X: X.assign(day=X["day"].str[:4], a=np.log(X["a"]), b=X["b"] > 0),
    ],
)
def test_row_functions_pass_the_check(rng, function):
    frame = create_frame(rng).assign(day=rng.choice(["2020-01-03", "2021-05-07"], 600))
    frame["count"] = pd.array(rng.choice([None, 2, 5], 600), "Int64")
    model = make_pipeline(FunctionTransformer(function))
    actual = model.fit_transform(dd.from_pandas(frame, 3)).compute()
    expected = pd.DataFrame(function(frame))
    pd.testing.assert_frame_equal(
        actual, expected.set_axis(actual.columns, axis=1), check_dtype=False
    )


def test_wide_sparse_check_makes_few_calls_and_finds_column_functions():
    X = scipy.sparse.random(2000, 200_000, 1e-5, "csr", rng=0)
    partitions, calls = da.from_array(X, (1000, -1), asarray=False), []
    step = FunctionTransformer(lambda X: calls.append(1) or X * 2, accept_sparse=True)
    scaler = make_pipeline(step, MaxAbsScaler()).fit(partitions)[-1]
    assert_allclose(scaler.max_abs_, 2 * X.max(axis=0).toarray().ravel())
    assert len(calls) < 30
    with pytest.raises(ValueError, match="depending on the other rows"):
        make_pipeline(step.set_params(func=lambda X: X / X.max()), MaxAbsScaler()).fit(partitions)


VALUE_SELECTORS = [
    lambda X: X.columns[X.isna().any()],
    lambda X: [name for name in X if X[name].nunique() > 5],
    lambda X: (X.std() > 1).to_numpy(),
    lambda X: ["a"] if len(X) > 100 else ["b"],
    lambda X: ["a"] if X.shape[0] == 0 else ["c"],
    lambda X: [int(np.nanmax(np.asarray(X), axis=0).argmax())],
    lambda X: ["c"] if X["a"].is_monotonic_increasing else ["b"],
]


@pytest.mark.parametrize("selector", VALUE_SELECTORS)
def test_selector_that_reads_values_gets_the_real_table(rng, small_blocks, selector):
    frame = create_frame(rng).assign(c=np.arange(600.0) % 2)
    expected = compose.make_column_transformer(("passthrough", selector)).fit_transform(frame)
    for table in frame, dd.from_pandas(frame, 3):
        model = make_column_transformer(("passthrough", selector))
        assert_array_equal(np.asarray(model.fit_transform(table)), expected)


def test_nested_selector_gets_the_transformed_training_rows(rng):
    X, shapes = rng.normal(0, [1, 100], (90, 2)), []

    def select_columns(table):
        is_scaled = table.std(axis=0) < 2
        shapes.append(table.shape)
        return is_scaled

    columns = make_column_transformer(("passthrough", select_columns))
    scores = cross_val_score(
        make_pipeline(StandardScaler(), columns, Ridge(1e-9)), X, X[:, 1], cv=3
    )
    assert shapes == [(60, 2)] * 3
    assert_allclose(scores, 1)


@pytest.mark.parametrize(
    "selector",
    [
        lambda X: X.select_dtypes("number").columns[:1],
        lambda X: [name for name in X if X[name].dtype.kind == "f" and name < "b"],
        lambda X: list(range(X.shape[1] - 1)) if isinstance(X, pd.DataFrame) else [],
    ],
)
def test_selector_of_names_and_dtypes_reads_no_rows(rng, selector, recorded_passes):
    model = make_column_transformer((StandardScaler(), selector)).fit(create_frame(rng))
    assert model.get_feature_names_out().tolist() == ["standardscaler__a"]
    assert len(recorded_passes) == 1


@pytest.mark.parametrize("labels", [[2, 0, 1], [1, 2, 3], [10, 20, 30], [1, "text", 0]])
@pytest.mark.parametrize(
    ("selector", "position"),
    [
        (make_column_selector(dtype_include="float"), 0),
        (compose.make_column_selector(dtype_include="float"), 0),
        (lambda X: X.select_dtypes("float").columns, 0),
        (lambda X: X.select_dtypes("float").columns.tolist(), 0),
        (lambda X: [label for label in X if X[label].max() > 5], 2),
        (lambda X: np.flatnonzero(X.dtypes == "float"), 0),
        (lambda X: [2], 2),
    ],
)
def test_integer_labels_are_not_treated_as_positions(labels, selector, position):
    frame = pd.DataFrame({0: [0.5, 1.5], 1: [2, 3], 2: [8, 9]}).set_axis(labels, axis=1)
    actual = make_column_transformer(("passthrough", selector)).fit_transform(frame)
    assert_array_equal(actual, frame.iloc[:, [position]])


def test_ambiguous_integers_raise():
    frame = pd.DataFrame([[1.0, 2, 3]], columns=[2, 0, 1])
    model = make_column_transformer(("passthrough", lambda X: [c for c in X if c < 1]))
    with pytest.raises(ValueError, match="could be labels or positions"):
        model.fit(frame)


@pytest.mark.parametrize("dtype", ["str", "object", "category", "Int64", "int64[pyarrow]", "M8[s]"])
def test_column_function_is_detected_for_any_dtype(dtype):
    values = [None if i % 7 == 3 else i % 5 for i in range(60)]
    column = pd.Series(values, dtype="Int64").astype(object).where(pd.notna(values), None)
    with dask.config.set({"dataframe.convert-string": False}):
        frame = dd.from_pandas(column.astype(dtype).to_frame("x"), 2)
    make_pipeline(FunctionTransformer(lambda X: X.copy())).fit_transform(frame).compute()
    with pytest.raises(ValueError, match="depending on the other rows"):
        make_pipeline(FunctionTransformer(lambda X: X.ffill())).fit_transform(frame).compute()
