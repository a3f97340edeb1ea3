"""Models that earlier releases stored must open and give the same results.

`python -m tests.estimator.test_stored_models` stores each estimator that has no file yet in the
current format. Never change or delete a stored file.
"""

import copy
import pickle
from contextlib import suppress
from dataclasses import fields, is_dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.utils import get_tags

from dmlstats._estimator.base import Estimator
from dmlstats._estimator.serialization import STORED_FORMAT, collect_fields, list_fitted_attributes
from dmlstats.compose import make_column_transformer
from dmlstats.decomposition import PCA
from dmlstats.impute import SimpleImputer
from dmlstats.linear_model import LinearRegression, Ridge
from dmlstats.pipeline import make_pipeline
from dmlstats.preprocessing import (
    LabelBinarizer,
    LabelEncoder,
    OneHotEncoder,
    OrdinalEncoder,
    StandardScaler,
)
from tests.estimator.estimator_registry import (
    create_instance,
    get_class_count,
    list_public_estimators,
    make_documents,
    to_dense_array,
)
from tests.estimator.stored_variants import ROWS, TABLE, compute_variant_results, fit_variants

DIRECTORY = Path(__file__).parent / "stored"
VARIANTS_PATH = DIRECTORY / "variants" / f"format-{STORED_FORMAT}.pickle"
TEXT = TABLE.assign(a=TABLE["a"].where(ROWS % 4 > 0), b=np.array(["oak", "elm", None] * 10))
# Added after their class was first stored. Each has a test of a model without it.
OPTIONAL_ATTRIBUTES = {"refit_time_", "_statistics"}

for_each_stored_model = pytest.mark.parametrize(
    "path", sorted(DIRECTORY.glob("*.pickle")), ids=lambda path: path.stem
)
for_each_class = pytest.mark.parametrize(
    "cls", list_public_estimators(), ids=lambda cls: cls.__name__
)


class ExtendedRidge(Ridge):
    """A user's subclass, with a parameter and fitted attributes that it does not declare."""

    def __init__(self, alpha=1.0, *, note=None):
        super().__init__(alpha)
        self.note = note

    def fit(self, X, y):
        super().fit(X, y)
        self.coef_norm_, self._centre = np.linalg.norm(self.coef_), "user value"
        return self


def create_text_models():
    """Return the models that are stored after a fit on text and missing values, by class."""
    numbers = make_pipeline(SimpleImputer(strategy="median", add_indicator=True), StandardScaler())
    labels = make_pipeline(SimpleImputer(strategy="constant"), OneHotEncoder(drop="first"))
    columns = make_column_transformer((numbers, ["a"]), (labels, ["b"]), remainder="passthrough")
    encoders = OneHotEncoder(max_categories=4), OrdinalEncoder(max_categories=4)
    pipeline = make_pipeline(clone(columns), LinearRegression())
    models = *encoders, SimpleImputer(strategy="most_frequent"), columns, pipeline
    return {type(model): model for model in models}


def get_table(model):
    if type(model) in create_text_models():
        return TEXT
    y = TABLE["y"] % get_class_count(model)
    return TABLE.assign(y=y + 1 if get_tags(model).target_tags.positive_only else y)


def create_fitted_model(cls):
    return fit_model(create_text_models().get(cls, create_instance(cls)))


def fit_model(model):
    if documents := make_documents(model):
        return model.fit(documents)
    if type(model) is LabelBinarizer:
        return model.fit(TEXT["b"].dropna())
    return model.fit(TEXT["b"]) if type(model) is LabelEncoder else model.fit(get_table(model), "y")


def compute_results(model):
    """Return the model's outputs, before and after a `partial_fit` if it has one."""
    if documents := make_documents(model):
        return [to_dense_array(model.transform(documents))]
    if isinstance(model, LabelBinarizer):
        return [model.transform(TEXT["b"].dropna())]
    if isinstance(model, LabelEncoder):
        return [model.transform(TEXT["b"])]
    table = get_table(model)

    def compute_outputs():
        methods = "transform", "predict", "predict_proba", "kneighbors"
        return [
            to_dense_array(getattr(model, name)(table)) for name in methods if hasattr(model, name)
        ]

    results = compute_outputs()
    if hasattr(model, "core_sample_indices_"):
        results += [model.labels_, model.core_sample_indices_, model.components_]
    if hasattr(model, "summary"):
        with suppress(ValueError):  # A penalized model has none.
            results.append(model.summary().to_numpy())
    if hasattr(model, "partial_fit"):
        model.partial_fit(table[:10].assign(c=5.0), "y")
        results += compute_outputs()
    return results


def get_path(cls):
    return DIRECTORY / f"{cls.__name__}-{STORED_FORMAT}.pickle"


def assert_same_results(actual_results, expected_results):
    for actual, expected in zip(actual_results, expected_results, strict=True):
        if np.asarray(expected).dtype == object:
            assert_array_equal(actual, expected)
        else:
            assert_allclose(actual, expected, rtol=1e-8, atol=1e-10)


def list_estimators(value):
    """Return an estimator and all those nested in its parameters and fitted attributes."""
    if isinstance(value, Estimator):
        return [value, *list_estimators(list(vars(value).values()))]
    if isinstance(value, list | tuple):
        return [estimator for item in value for estimator in list_estimators(item)]
    return []


def describe_attributes(model):
    """Return each attribute's class name, for the model and the estimators in it."""
    descriptions = [
        {
            name: type(value).__name__
            for name, value in vars(estimator).items()
            if name not in {*OPTIONAL_ATTRIBUTES, *estimator._transient_attributes}
        }
        for estimator in list_estimators(model)
    ]
    return sorted(descriptions, key=sorted)


def assert_attributes_are_declared(model):
    for estimator in list_estimators(model):
        declared = list_fitted_attributes(type(estimator))
        undeclared = vars(estimator).keys() - vars(clone(estimator)).keys() - declared
        assert not undeclared, (
            f"List {undeclared} in `_stored_fields` or `_transient_attributes` of "
            f"{type(estimator).__name__}."
        )


def assert_fields_are_consistent(cls):
    attributes = [attribute for attribute, _ in collect_fields(cls).values()]
    assert len(set(attributes)) == len(attributes)
    if is_dataclass(cls):
        assert set(attributes) == {field.name for field in fields(cls)}
    for _, record_class in collect_fields(cls).values():
        if record_class is not None:
            assert_fields_are_consistent(record_class)


@for_each_stored_model
def test_a_stored_model_gives_its_stored_results(path):
    model, expected = pickle.loads(path.read_bytes())
    assert_same_results(compute_results(model), expected)


@for_each_stored_model
def test_a_stored_model_is_complete(path):
    model, _ = pickle.loads(path.read_bytes())
    assert type(model).__name__ in repr(model)
    assert type(model).__name__ in model._repr_html_()
    fresh = fit_model(clone(model))
    assert [*map(set, describe_attributes(model))] == [*map(set, describe_attributes(fresh))]
    if not path.stem.endswith("-1"):  # Its migration sets `_bias` to None.
        assert describe_attributes(model) == describe_attributes(fresh)
    refitted_results = compute_results(fit_model(model))
    for actual, expected in zip(refitted_results, compute_results(fresh), strict=True):
        assert_array_equal(actual, expected)


@pytest.mark.parametrize("path", sorted(VARIANTS_PATH.parent.iterdir()), ids=lambda path: path.stem)
def test_stored_variants_are_complete_and_give_their_stored_results(path):
    fresh_variants = fit_variants()
    for name, (model, expected) in pickle.loads(path.read_bytes()).items():
        fresh, X = fresh_variants[name]
        assert_attributes_are_declared(fresh)
        assert describe_attributes(model) == describe_attributes(fresh)
        assert_same_results(compute_variant_results(model, X), expected)


def test_every_estimator_has_a_stored_model():
    assert [cls for cls in list_public_estimators() if not get_path(cls).exists()] == []


@for_each_class
def test_every_fitted_attribute_is_stored_or_transient(cls):
    assert_fields_are_consistent(cls)
    model = create_fitted_model(cls)
    assert_attributes_are_declared(model)
    compute_results(model)
    assert_attributes_are_declared(model)


def test_an_undeclared_attribute_is_detected():
    with pytest.raises(AssertionError, match="coef_norm_"):
        assert_attributes_are_declared(ExtendedRidge().fit(TABLE, "y"))


def test_a_renamed_attribute_keeps_its_stored_name():
    class RenamedScaler(StandardScaler):
        _stored_fields = {"scale_": "_scale"}  # noqa: RUF012
        _transient_attributes = ("_cache",)

    original, renamed = StandardScaler().fit(TABLE), RenamedScaler()
    renamed.__setstate__(original.__getstate__())
    assert_array_equal(renamed._scale, original.scale_)
    renamed._cache = object()
    assert pickle.dumps(renamed.__getstate__()) == pickle.dumps(original.__getstate__())


@pytest.mark.parametrize(
    "copy_model", [copy.copy, copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))]
)
def test_subclasses_and_user_attributes_round_trip(copy_model):
    model = ExtendedRidge(2.0, note="first").fit(TABLE, "y")
    model.bias, model.trained_at = "same name as a stored field", pd.Timestamp("2020-01-01")
    actual = copy_model(model)
    assert type(actual) is ExtendedRidge
    assert vars(actual).keys() == vars(model).keys()
    for name in "alpha", "note", "coef_norm_", "_centre", "bias", "trained_at":
        assert getattr(actual, name) == getattr(model, name)
    assert_array_equal(actual.predict(TABLE), model.predict(TABLE))
    assert vars(clone(actual)) == vars(ExtendedRidge(2.0, note="first"))


@pytest.mark.parametrize("stored_format", [1, 2])
def test_migration_keeps_the_attributes_of_a_subclass(stored_format):
    attributes = {"alpha": 2.0, "note": "first", "coef_norm_": 3.0, "_centre": "user value"}
    model = object.__new__(ExtendedRidge)
    model.__setstate__({"format": stored_format, "attributes": attributes})
    assert vars(model) == vars(ExtendedRidge()) | attributes


def test_a_parameter_that_a_stored_model_lacks_gets_its_default():
    state = PCA(2).__getstate__()
    del state["attributes"]["whiten"]
    model = object.__new__(PCA)
    model.__setstate__(state)
    assert model.get_params() == PCA(2).get_params()


def write_missing_files():
    for cls in list_public_estimators():
        if not get_path(cls).exists():
            pair = create_fitted_model(cls), compute_results(create_fitted_model(cls))
            get_path(cls).write_bytes(pickle.dumps(pair, protocol=4))
    if not VARIANTS_PATH.exists():
        pairs = {
            name: (model, compute_variant_results(model, X))
            for name, (model, X) in fit_variants().items()
        }
        VARIANTS_PATH.write_bytes(pickle.dumps(pairs, protocol=4))


if __name__ == "__main__":
    write_missing_files()
