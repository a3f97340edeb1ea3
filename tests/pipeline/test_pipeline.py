import pickle
import tracemalloc
from types import SimpleNamespace
from unittest.mock import patch

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn import compose, impute, linear_model, model_selection, pipeline, preprocessing
from sklearn.base import clone, is_clusterer
from sklearn.frozen import FrozenEstimator
from sklearn.preprocessing import FunctionTransformer, Normalizer

import dmlstats
from dmlstats.compose import ColumnTransformer, make_column_selector, make_column_transformer
from dmlstats.discriminant_analysis import LinearDiscriminantAnalysis
from dmlstats.linear_model import LinearRegression, LogisticRegression, PoissonRegressor, Ridge
from dmlstats.pipeline import Pipeline, make_pipeline
from dmlstats.preprocessing import (
    MaxAbsScaler,
    OneHotEncoder,
    OrdinalEncoder,
    PolynomialFeatures,
    StandardScaler,
)
from tests.estimator.estimator_registry import (
    TABLE_ESTIMATORS,
    compute_main_output,
    get_class_count,
    list_pickled_classes,
    to_dense_array,
)
from tests.input_formats import to_gpu, write_parquet
from tests.pipeline.tables import FRAME_FORMATS, LABELS, NUMBERS, make_tree_table, to_dask_frame
from tests.preprocessing.test_encoders import make_drifting_frame

TABLE = make_tree_table()
X, Y = TABLE.drop(columns="y"), TABLE["y"]


def create_namespace(*modules):
    return SimpleNamespace(
        **{name: getattr(module, name) for module in modules for name in module.__all__}
    )


DMLSTATS = create_namespace(
    dmlstats.compose, dmlstats.impute, dmlstats.pipeline, dmlstats.preprocessing
)
SKLEARN = create_namespace(compose, impute, pipeline, preprocessing)


def create_preprocessor(namespace=DMLSTATS, numbers=NUMBERS, labels=LABELS, **options):
    scaled = namespace.make_pipeline(namespace.SimpleImputer(), namespace.StandardScaler())
    encoded = namespace.OneHotEncoder(**{"handle_unknown": "ignore", **options})
    return namespace.ColumnTransformer([("numbers", scaled, numbers), ("labels", encoded, labels)])


def create_reference_pipeline(**columns):
    exact = linear_model.Ridge(solver="svd")
    return pipeline.make_pipeline(
        create_preprocessor(SKLEARN, **columns, sparse_output=False), exact
    )


@pytest.mark.parametrize("convert", FRAME_FORMATS.values(), ids=FRAME_FORMATS)
def test_a_raw_table_gives_scikit_learns_model(convert):
    actual, expected = (
        make_pipeline(create_preprocessor(), Ridge()).fit(convert(TABLE), y="y"),
        create_reference_pipeline().fit(X, Y),
    )
    assert_allclose(actual[-1].coef_, expected[-1].coef_, atol=1e-9)
    assert_array_equal(actual[:-1].get_feature_names_out(), expected[:-1].get_feature_names_out())
    assert_allclose(compute_main_output(actual, convert(TABLE)), expected.predict(X), rtol=1e-9)
    assert actual.score(convert(TABLE), "y") == pytest.approx(expected.score(X, Y))


def test_every_input_format_gives_the_same_model(input_format, rng):
    X = np.column_stack([rng.normal(size=(60, 2)), rng.integers(0, 9, (60, 2))])
    X[::7, 0], y, columns = np.nan, rng.normal(size=60), {"numbers": [1, 0], "labels": [2, 3]}
    data, expected = input_format(X, y), create_reference_pipeline(**columns).fit(X, y)
    actual = make_pipeline(create_preprocessor(**columns), Ridge()).fit(*data)
    assert_allclose(compute_main_output(actual, data[0]), expected.predict(X), atol=1e-9)


def test_dense_steps_stay_on_the_gpu(cuda, rng):
    X = np.column_stack([rng.normal(size=30), rng.integers(0, 2, 30)])
    X[3, 0] = np.nan
    actual, expected = (
        namespace.make_pipeline(
            create_preprocessor(namespace, [0], [1]), Normalizer(), namespace.PolynomialFeatures()
        )
        for namespace in (DMLSTATS, SKLEARN)
    )
    transformed = actual.fit_transform(to_gpu(X))
    assert cuda.holds(transformed)
    assert_allclose(to_dense_array(transformed), expected.fit_transform(X), atol=1e-15)


def test_text_is_fitted_on_ranks(on_cluster):
    actual = make_pipeline(create_preprocessor(), Ridge()).fit(to_dask_frame(TABLE).persist(), "y")
    assert_allclose(actual[-1].coef_, create_reference_pipeline().fit(X, Y)[-1].coef_, atol=1e-9)


def test_three_passes_read_only_the_used_columns(tmp_path):
    write_parquet(TABLE, tmp_path, 2)
    reads = []

    def read(path, columns=None):
        reads.append(columns)
        return pd.read_parquet(path, columns=columns)

    table = dd.from_map(read, sorted(tmp_path.iterdir()), meta=TABLE[:0], enforce_metadata=False)
    with dask.config.set(scheduler="sync"):
        model = make_pipeline(create_preprocessor(), Ridge()).fit(table, "y")
        model.predict(table)
    assert len(reads) == 3 * 2
    assert all(set(columns) == {*NUMBERS, *LABELS, "y"} for columns in reads)
    assert list(model.feature_names_in_) == list(X.columns)
    assert_array_equal(model.predict(X.drop(columns="note")), model.predict(X))


@pytest.mark.parametrize("sparse_output", [True, False])
def test_one_hot_columns_reach_the_kernel_in_sparse_form(sparse_output, monkeypatch):
    sparse_flags, device = [], dmlstats.devices.cpu_device()
    kernel = device.compute_shifted_gram

    def record_kernel_call(columns, *arguments):
        sparse_flags.append(columns.is_sparse)
        return kernel(columns, *arguments)

    monkeypatch.setattr(type(device), "compute_shifted_gram", staticmethod(record_kernel_call))
    make_pipeline(create_preprocessor(sparse_output=sparse_output), Ridge()).fit(X, Y)
    assert sparse_flags
    assert all(sparse_flags)


def test_wide_steps_get_short_blocks(monkeypatch, rng):
    plan = dmlstats.devices.device.BlockPlan(1, 2**16, 2**16, 1)
    monkeypatch.setattr(type(dmlstats.devices.cpu_device()), "plan_blocks", lambda *_, **__: plan)
    X, model = rng.random((6000, 10)), make_pipeline(PolynomialFeatures(3), StandardScaler())
    model.fit(X[:300])
    tracemalloc.start()
    model.fit(X)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 6000 * 286 * 8 / 4


@pytest.mark.parametrize("last", TABLE_ESTIMATORS, ids=lambda estimator: type(estimator).__name__)
def test_every_estimator_can_be_a_step(last):
    table = TABLE.assign(y=((Y > 4) + (Y > 7)) % get_class_count(last) + 1)
    columns = make_column_transformer(
        (MaxAbsScaler(), ["age"]), (OneHotEncoder(drop="first"), ["tree", "plot"])
    )
    if type(last).__name__ == "CalibratedClassifierCV":
        columns.set_params(sparse_threshold=0)  # Its GaussianNB gets the table as it is.
    model = make_pipeline(columns, clone(last))
    model.fit(table, "y")
    transformed = to_dense_array(model[0].transform(table))
    standalone = clone(last).fit(transformed, table["y"])
    assert_allclose(
        compute_main_output(model[-1], transformed),
        compute_main_output(standalone, transformed),
        rtol=1e-3,
        atol=1e-3,
    )
    if is_clusterer(last) and not hasattr(last, "predict"):
        assert_array_equal(model.fit_predict(table, "y"), standalone.labels_)
        return
    if not hasattr(last, "kneighbors"):  # Their ties depend on rounding.
        assert_allclose(
            compute_main_output(model, to_dask_frame(table)),
            compute_main_output(model[-1], transformed),
            atol=1e-9,
        )
    if is_clusterer(last):
        assert_array_equal(model[-1].labels_, model.predict(table))


def test_a_classifier_keeps_its_methods():
    labels = np.where(Y > 5, "tall", "short")
    model = make_pipeline(
        create_preprocessor(), LinearDiscriminantAnalysis(), LogisticRegression()
    ).fit(X, labels)
    transformed = model[:-1].transform(X)
    for method in "predict_proba", "predict_log_proba", "decision_function":
        assert_allclose(
            to_dense_array(getattr(model, method)(to_dask_frame(X))),
            getattr(model[-1], method)(transformed),
        )
    assert model.score(X, labels) == np.mean(model.predict(X) == labels) > 0.8
    assert model.classes_.tolist() == ["short", "tall"]
    assert not hasattr(model, "transform")
    assert not hasattr(model[:-2], "predict")


def test_weights_reach_every_step(rng):
    weights = rng.integers(0, 3, len(TABLE)) * (TABLE["tree"] != "yew")
    model = make_pipeline(create_preprocessor(handle_unknown="error"), Ridge()).fit(
        TABLE.assign(w=weights), "y", "w"
    )
    repeated = TABLE.loc[TABLE.index.repeat(weights)]
    assert_allclose(
        model[-1].coef_,
        create_reference_pipeline().fit(repeated, repeated["y"])[-1].coef_,
        atol=1e-9,
    )


def test_an_offset_reaches_the_last_step(rng):
    table = TABLE.assign(y=rng.poisson(3, len(TABLE)), log_years=rng.normal(size=len(TABLE)))
    model = make_pipeline(create_preprocessor(), PoissonRegressor()).fit(
        to_dask_frame(table), "y", offset="log_years"
    )
    transformed = model[0].transform(table)
    standalone = PoissonRegressor().fit(transformed, table["y"], offset=table["log_years"])
    assert_allclose(
        model.predict(table), standalone.predict(transformed, table["log_years"]), rtol=1e-4
    )
    assert model.score(table, "y") == pytest.approx(
        standalone.score(transformed, table["y"], None, table["log_years"]), abs=1e-4
    )
    offset = table["log_years"]
    for arguments in (
        (to_dask_frame(X), to_dask_frame(offset)),
        (to_dask_frame(X), offset.to_numpy()),
        (X, to_dask_frame(offset)),
    ):
        assert_allclose(to_dense_array(model.predict(*arguments)), model.predict(table))
    assert_allclose(
        to_dense_array(standalone.predict(model[0].transform(to_dask_frame(X)), offset)),
        standalone.predict(transformed, offset),
    )
    with pytest.raises(TypeError, match="takes no offset"):
        make_pipeline(create_preprocessor(), Ridge()).fit(table, "y", offset="log_years")


@pytest.mark.parametrize("cov_type", ["nonrobust", "HC1"])
def test_names_reach_the_summary(cov_type):
    model = make_pipeline(create_preprocessor(drop="first"), LinearRegression()).fit(
        to_dask_frame(TABLE), "y"
    )
    table = model.summary(to_dask_frame(TABLE), "y", cov_type=cov_type)
    expected = sm.OLS(Y, sm.add_constant(to_dense_array(model[0].transform(X)))).fit(
        cov_type=cov_type
    )
    assert table.index[:4].tolist() == [
        "intercept",
        "numbers__height",
        "numbers__age",
        "labels__tree_elm",
    ]
    assert_allclose(table["std_err"], expected.bse, rtol=1e-8)


def test_steps_can_be_indexed_sliced_and_set():
    model = make_pipeline(
        create_preprocessor(), "passthrough", StandardScaler(), StandardScaler(), Ridge()
    )
    assert list(model.named_steps)[1:] == [
        "passthrough",
        "standardscaler-1",
        "standardscaler-2",
        "ridge",
    ]
    model.set_params(ridge__alpha=5, columntransformer__numbers__simpleimputer__strategy="median")
    model.set_params(**{"standardscaler-2": None}).fit(TABLE, "y")
    assert model.get_params()["ridge__alpha"] == model["ridge"].alpha == 5
    assert model[0]["numbers"][0].statistics_[1] == TABLE["age"].median()
    assert_allclose(model[1:].predict(model[:1].transform(X).toarray()), model.predict(X))
    assert_allclose(pickle.loads(pickle.dumps(model)).predict(X), model.predict(X))
    with pytest.raises(ValueError, match="Invalid parameter 'lasso'"):
        model.set_params(lasso__alpha=1)


def test_inverse_transform_and_pandas_output():
    table = X[NUMBERS].dropna()
    model = make_pipeline(StandardScaler(), MaxAbsScaler()).set_output(transform="pandas")
    transformed = model.fit_transform(table)
    assert transformed.index.equals(table.index)
    assert list(transformed) == NUMBERS
    assert_allclose(model.inverse_transform(transformed), table)


@pytest.mark.parametrize(
    "step",
    [
        FunctionTransformer(np.log1p),
        FunctionTransformer(lambda table: table.assign(ratio=table["age"] / (1 + table["plot"]))),
        FunctionTransformer(np.sqrt, feature_names_out="one-to-one"),
        Normalizer(),
        FrozenEstimator(
            preprocessing.KBinsDiscretizer(3, strategy="uniform").fit(X[["age", "plot"]])
        ),
        FrozenEstimator(StandardScaler().fit(X[["plot", "age"]][:50])),
    ],
)
def test_a_step_that_needs_no_fit_may_come_from_scikit_learn(step):
    table = X[["age", "plot"]]
    actual = make_pipeline(clone(step), Ridge()).fit(to_dask_frame(table.assign(y=Y)), "y")
    transformed = to_dense_array(clone(step).fit(table, Y).transform(table))
    assert_allclose(
        actual.predict(TABLE), linear_model.Ridge().fit(transformed, Y).predict(transformed)
    )
    assert_allclose(to_dense_array(actual[:1].transform(table)), transformed)


def test_missing_values_in_a_column_declared_as_integers_are_not_cast_away():
    transformed = make_column_transformer(("passthrough", ["x"])).fit_transform(
        make_drifting_frame([1], [np.nan])
    )
    with pytest.raises(ValueError, match=r"x' should be of type int64, but holds nan"):
        transformed.compute()


@pytest.mark.parametrize("table", [TABLE, to_dask_frame(TABLE)], ids=["pandas", "Dask"])
def test_a_target_among_the_features_gives_a_warning(table, recwarn):
    make_pipeline(create_preprocessor(), Ridge()).fit(table, table["y"])
    model = make_pipeline(make_column_transformer(("passthrough", ["age", "y"])), Ridge())
    model.fit(table, table["y"] + 1)
    assert not recwarn
    with pytest.warns(UserWarning, match="The target 'y' is also a feature"):
        model.fit(table, table["y"])


def test_a_step_warns_once_and_at_the_callers_line():
    inner = make_pipeline(DMLSTATS.SimpleImputer(), StandardScaler())
    model = make_pipeline(make_column_transformer((inner, NUMBERS)), Ridge())
    with pytest.warns(UserWarning, match="Skipping features") as caught:
        model.fit(TABLE.assign(height=np.nan), "y")
    assert [warning.filename for warning in caught] == [__file__]


def test_a_step_shared_by_two_fits_is_rejected():
    scaler, encoder = StandardScaler(), OneHotEncoder()
    with pytest.raises(ValueError, match="One StandardScaler object is two steps"):
        make_pipeline(make_pipeline(scaler, PolynomialFeatures()), scaler).fit(X[["age"]])
    model = make_pipeline(encoder, Ridge()).fit(X[["tree"]], Y)
    encoder.fit(X[["tree"]].replace("ash", "zelkova"))
    with pytest.raises(ValueError, match="Ridge was fitted with the columns"):
        model.predict(X)
    frozen = FrozenEstimator(scaler.fit(X[["plot"]]))
    with pytest.raises(ValueError, match=r"\['plot'\], but is given \['age'\]"):
        make_column_transformer((frozen, ["age"])).fit(X)


def test_a_fit_that_fails_in_its_last_step_changes_none():
    first = StandardScaler()
    model = make_pipeline(first, DMLSTATS.SimpleImputer()).fit(X[NUMBERS])
    before, set_attributes = pickle.dumps(model), DMLSTATS.SimpleImputer._set_fitted_attributes

    def set_attributes_and_interrupt(imputer, *arguments):
        set_attributes(imputer, *arguments)
        if imputer is model[-1]:
            raise KeyboardInterrupt

    with (
        patch.object(
            DMLSTATS.SimpleImputer, "_set_fitted_attributes", set_attributes_and_interrupt
        ),
        pytest.raises(KeyboardInterrupt),
    ):
        model.fit(X[["plot"]])
    assert pickle.dumps(model) == before


def test_a_pickle_holds_no_pandas_objects():
    day = pd.to_datetime(X["plot"], unit="D", utc=True).dt.tz_convert("Europe/Oslo")
    month = day.dt.tz_localize(None).dt.to_period("M")
    table = X.assign(day=day, month=month, band=pd.cut(X["age"], 3))
    columns = make_column_transformer(
        (OneHotEncoder(), table.columns[-3:]),
        (OrdinalEncoder(categories=[X["tree"].astype("string").unique()]), ["tree"]),
        (DMLSTATS.SimpleImputer(missing_values=pd.NA), ["height"]),
    ).fit(table)
    assert all(name.startswith("dmlstats.") for name in list_pickled_classes(columns))
    loaded = pickle.loads(pickle.dumps(columns))
    assert_array_equal(loaded.get_feature_names_out(), columns.get_feature_names_out())
    for model in loaded, clone(loaded).fit(table):
        assert_array_equal(compute_main_output(model, table), compute_main_output(columns, table))


def test_a_function_may_make_text_for_an_encoder():
    initials = FunctionTransformer(lambda table: table["tree"].str[0].to_frame("initial"))
    model = make_pipeline(initials, OneHotEncoder(), LinearRegression()).fit(
        to_dask_frame(TABLE), "y"
    )
    assert model.summary().index[1:].tolist() == [f"initial_{letter}" for letter in "aeoy"]


@pytest.mark.parametrize(
    ("steps", "error", "message"),
    [
        ([("s", preprocessing.StandardScaler())], TypeError, "'s', StandardScaler from sklearn"),
        ([("a", Ridge()), ("b", Ridge())], TypeError, "'a' is a Ridge"),
        ([("a", StandardScaler), ("b", Ridge())], TypeError, "Expected an estimator instance"),
        ([("a", StandardScaler()), ("a", Ridge())], ValueError, "not unique"),
        ([], ValueError, "empty"),
        ([("a", Ridge())], ValueError, "column 'tree' .*holds text"),
        ([("a", create_preprocessor(numbers=["hight"]))], ValueError, "'hight' is not a column"),
        ([("a", create_preprocessor(numbers=["y"]))], ValueError, "or it is the target"),
        (
            [("a", FunctionTransformer(lambda t: t[["age"]][:1])), ("b", Ridge())],
            ValueError,
            "one row for each row",
        ),
        (
            [("a", make_column_transformer(("passthrough", NUMBERS))), ("b", Ridge())],
            ValueError,
            "'passthrough__height' has missing",
        ),
    ],
)
def test_invalid_steps_raise_descriptive_errors(steps, error, message):
    with pytest.raises(error, match=message):
        Pipeline(steps).fit(to_dask_frame(TABLE), "y")


COLUMN_TRANSFORMER_FACTORIES = [
    lambda namespace: create_preprocessor(namespace),
    lambda namespace: create_preprocessor(namespace, labels=["tree"]),
    lambda namespace: namespace.make_column_transformer(
        (namespace.OrdinalEncoder(), slice("tree", "tree")),
        ("drop", ["note"]),
        remainder="passthrough",
    ),
    lambda namespace: namespace.make_column_transformer(
        (namespace.StandardScaler(), namespace.make_column_selector(dtype_include="number")),
        (
            namespace.OneHotEncoder(sparse_output=False),
            namespace.make_column_selector("^s", dtype_exclude="number"),
        ),
        (namespace.MaxAbsScaler(), []),
        verbose_feature_names_out=False,
    ),
    lambda namespace: namespace.ColumnTransformer(
        [
            ("a", FunctionTransformer(np.log, feature_names_out="one-to-one"), [2]),
            ("b", "passthrough", [-2]),
            ("c", "drop", [1, 3, 5]),
        ],
        remainder=namespace.SimpleImputer(add_indicator=True),
        transformer_weights={"a": 10},
        verbose_feature_names_out="{feature_name}:{transformer_name}",
    ),
]


@pytest.mark.parametrize("create_model", COLUMN_TRANSFORMER_FACTORIES)
def test_columns_agree_with_scikit_learn(create_model):
    model, reference_model = create_model(DMLSTATS), create_model(SKLEARN)
    actual, expected = model.fit_transform(X), reference_model.fit_transform(X)
    assert (type(actual), actual.dtype) == (type(expected), expected.dtype)
    for result in actual, model.transform(to_dask_frame(X)):
        pd.testing.assert_frame_equal(
            pd.DataFrame(to_dense_array(result)), pd.DataFrame(to_dense_array(expected))
        )
    assert model.output_indices_ == reference_model.output_indices_
    assert [entry[::2] for entry in model.transformers_] == [
        entry[::2] for entry in reference_model.transformers_
    ]
    assert_array_equal(model.get_feature_names_out(), reference_model.get_feature_names_out())
    if create_model not in COLUMN_TRANSFORMER_FACTORIES[:2]:
        actual, expected = (
            estimator.set_output(transform="pandas").fit_transform(X)
            for estimator in (model, reference_model)
        )
        pd.testing.assert_frame_equal(actual, expected)


@pytest.mark.parametrize("convert", FRAME_FORMATS.values(), ids=FRAME_FORMATS)
@pytest.mark.parametrize("selector", [make_column_selector, compose.make_column_selector])
def test_a_selector_finds_text_however_it_is_stored(convert, selector):
    text = selector("tree|soil", dtype_include=[object, "category"])
    columns = make_column_transformer((OrdinalEncoder(), text)).fit(convert(X))
    assert columns.transformers_[0][2] == ["tree", "soil"]


def test_sparse_input_stays_sparse(rng):
    X = sparse.random(50, 6, 0.2, "csr", random_state=0)
    transformers = [("a", MaxAbsScaler(), [4, 1]), ("b", "passthrough", slice(2, 4))]
    actual = ColumnTransformer(transformers).fit_transform(X)
    assert sparse.issparse(actual)
    assert_allclose(
        actual.toarray(), compose.ColumnTransformer(transformers).fit_transform(X).toarray()
    )


def test_steps_work_inside_scikit_learn_composites():
    mixed = SimpleNamespace(**vars(DMLSTATS) | {"ColumnTransformer": compose.ColumnTransformer})
    scores = [
        model_selection.GridSearchCV(model, {"ridge__alpha": [1, 100]}, cv=2).fit(X, Y).cv_results_
        for model in (
            create_reference_pipeline(),
            pipeline.make_pipeline(create_preprocessor(mixed), Ridge()),
            make_pipeline(create_preprocessor(), Ridge()),
        )
    ]
    for results in scores[1:]:
        assert_allclose(results["mean_test_score"], scores[0]["mean_test_score"], rtol=1e-9)


@pytest.mark.parametrize("name", ColumnTransformer([]).get_params(deep=False))
def test_a_transformer_name_must_not_be_a_parameter_name(name):
    with pytest.raises(ValueError, match=f"conflict with constructor arguments: .*{name}"):
        ColumnTransformer([(name, StandardScaler(), [0])]).fit(np.eye(2))
