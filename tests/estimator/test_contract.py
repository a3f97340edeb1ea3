import pickle
import subprocess
import sys
from types import FunctionType

import joblib
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import BaseEstimator, clone
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import parametrize_with_checks

from dmlstats.decomposition import PCA
from dmlstats.ensemble._base import TreeModel
from dmlstats.linear_model import Ridge
from dmlstats.preprocessing import LabelEncoder, StandardScaler
from tests.estimator.estimator_registry import (
    ALL_ESTIMATORS,
    METHODS,
    TABLE_ESTIMATORS,
    compute_main_output,
    get_class_count,
    get_known_failures,
    list_pickled_classes,
    to_dense_array,
)
from tests.input_formats import make_dask_array, make_dask_frame, make_frame

for_each_model_of_new_rows = pytest.mark.parametrize(
    "estimator",
    [model for model in TABLE_ESTIMATORS if any(hasattr(model, name) for name in METHODS)],
    ids=lambda estimator: type(estimator).__name__,
    indirect=True,
)


@pytest.fixture(params=TABLE_ESTIMATORS, ids=lambda estimator: type(estimator).__name__)
def estimator(request):
    return clone(request.param)


@pytest.fixture
def frame(estimator, rng):
    y = np.arange(40) % get_class_count(estimator) + 1
    return make_frame(rng.random((40, 3))).assign(y=y, w=rng.integers(1, 4, 40))


@parametrize_with_checks(ALL_ESTIMATORS, expected_failed_checks=get_known_failures)
def test_scikit_learns_checks(estimator, check):
    check(estimator)


def test_named_columns_are_never_features(estimator, frame):
    X = frame[["c0", "c1", "c2"]].to_numpy()
    expected = compute_main_output(
        clone(estimator).fit(X, frame["y"].to_numpy(), frame["w"].to_numpy()), X
    )
    for table in (frame, make_dask_frame((15, 25), frame)):
        estimator.fit(table, y="y", sample_weight="w")
        assert list(estimator.feature_names_in_) == ["c0", "c1", "c2"]
        assert_allclose(compute_main_output(estimator, frame), expected, rtol=1e-10)


@pytest.mark.parametrize("labels", [["a", "b", "c"], [2019, 2020, 2021], [0, 1, 2]])
@for_each_model_of_new_rows
def test_columns_are_matched_by_name(estimator, labels, rng):
    X = pd.DataFrame(rng.random((20, 3)), columns=labels)
    y = np.arange(20) % get_class_count(estimator) + 1
    expected = compute_main_output(estimator.fit(X, y), X)
    shuffled = X[labels[::-1]].assign(extra="text")
    assert_array_equal(compute_main_output(estimator, shuffled), expected)
    assert_allclose(
        compute_main_output(estimator, make_dask_frame((5, 15), shuffled)), expected, rtol=1e-12
    )


@for_each_model_of_new_rows
def test_a_missing_column_is_named(estimator, frame):
    with pytest.raises(ValueError, match="X lacks 'c1'"):
        compute_main_output(estimator.fit(frame, "y"), frame.drop(columns="c1"))


@for_each_model_of_new_rows
def test_an_array_after_a_frame_is_matched_by_position_with_a_warning(estimator, frame):
    estimator.fit(frame, "y", "w")
    with pytest.warns(UserWarning, match="does not have valid feature names"):
        assert_array_equal(
            compute_main_output(estimator, frame.to_numpy()[:, :3]),
            compute_main_output(estimator, frame),
        )


def test_a_refit_on_an_array_removes_the_feature_names(estimator, frame):
    estimator.fit(frame, "y").fit(frame.to_numpy(), frame["y"].to_numpy())
    assert not hasattr(estimator, "feature_names_in_")


def test_a_failed_fit_leaves_the_model_unchanged(estimator, frame):
    before = pickle.dumps(estimator.fit(frame, "y"))
    # Trees take infinite features.
    options = {"sample_weight": [1, 1, np.inf] * 4} if isinstance(estimator, TreeModel) else {}
    with pytest.raises(ValueError, match="infinity"):
        estimator.fit([[1, np.inf], [2, 3], [4, 1]] * 4, frame["y"][:12].tolist(), **options)
    assert pickle.dumps(estimator) == before


def test_a_pickle_names_only_public_classes_and_numpy(estimator, frame):
    pickled = list_pickled_classes(estimator.fit(frame, "y"))
    nested = [estimator, *estimator.get_params().values()]
    classes = {type(value) for value in nested if isinstance(value, BaseEstimator)}
    classes |= {value for value in nested if isinstance(value, FunctionType)}
    assert pickled == {f"{cls.__module__} {cls.__name__}" for cls in classes}
    assert not any("._" in name for name in pickled)


def test_column_names_show_as_plain_text_in_html(estimator, frame):
    name = "<img src=x>&amp;"
    page = estimator.fit(frame.rename(columns={"c0": name}), "y", "w")._repr_html_()
    assert "<img src=x>" not in page


def test_models_from_a_cluster_open_in_a_process_without_one(on_cluster, rng, tmp_path):
    X, y = rng.random((30, 3)), np.arange(30) % 2 + 1
    tables = make_dask_array((10, 20), X).persist(), make_dask_array((10, 20), y).persist()
    models = [clone(estimator).fit(*tables) for estimator in TABLE_ESTIMATORS]
    labels = LabelEncoder().fit(tables[1])
    joblib.dump((models, labels), tmp_path / "models.joblib")
    (tmp_path / "models.pickle").write_bytes(pickle.dumps((models, labels)))
    script = f"""
import pickle, sys, joblib
X, results = pickle.load(sys.stdin.buffer), []
for models, labels in joblib.load("models.joblib"), pickle.load(open("models.pickle", "rb")):
    assert labels.transform([2, 1]).tolist() == [1, 0]
    for model in models:
        methods = [getattr(model, m) for m in {METHODS} if hasattr(model, m)]
        results.append(methods[0](X) if methods else model.labels_)
assert "distributed" not in sys.modules
pickle.dump(results, sys.stdout.buffer)
"""
    process = subprocess.run(
        [sys.executable, "-c", script],
        input=pickle.dumps(X),
        stdout=subprocess.PIPE,
        cwd=tmp_path,
        check=True,
    )
    for model, result in zip(models * 2, pickle.loads(process.stdout), strict=True):
        assert_array_equal(to_dense_array(result), compute_main_output(model, X))


def test_a_model_from_a_later_release_is_rejected(estimator):
    with pytest.raises(ValueError, match="Upgrade dmlstats"):
        estimator.__setstate__({"format": 99, "attributes": {}})


def test_estimators_work_in_scikit_learns_pipeline_and_search(rng):
    X = rng.normal(size=(100, 4))
    pipeline = make_pipeline(StandardScaler(), PCA(), Ridge())
    search = GridSearchCV(pipeline, {"ridge__alpha": [1e-3, 1e3]}).fit(X, X @ [1, 2, 3, 4])
    assert search.best_params_ == {"ridge__alpha": 1e-3}
    assert search.best_score_ > 0.999
