"""Our classes and functions have scikit-learn's parameters, methods and fitted attributes."""

import inspect
import warnings
from collections import defaultdict

import numpy as np
import pandas as pd
import pytest
from sklearn.base import BaseEstimator
from sklearn.utils import get_tags

from tests.conformance.suite import load_suites, pair_public_objects
from tests.estimator.estimator_registry import create_instance, make_documents

PAIRS, LISTED_DIFFERENCES = {}, defaultdict(set)
for suite in load_suites().values():
    PAIRS |= pair_public_objects(suite.package)
    for difference in suite.signatures:
        LISTED_DIFFERENCES[difference.partition(".")[0]].add(difference)


def compare_parameters(name, reference, function):
    """Yield the name and a description of each parameter that a caller cannot pass alike."""
    parameters = inspect.signature(function).parameters
    positional = [key for key, value in parameters.items() if value.kind < value.VAR_POSITIONAL]
    for index, (key, expected) in enumerate(inspect.signature(reference).parameters.items()):
        if expected.kind in (expected.VAR_POSITIONAL, expected.VAR_KEYWORD):
            continue
        if key not in parameters:
            yield f"{name}.{key}", "missing parameter"
        elif expected.kind < expected.VAR_POSITIONAL and positional[index : index + 1] != [key]:
            yield f"{name}.{key}", f"not at position {index}"
        elif expected.default is not expected.empty:
            default = parameters[key].default
            if default != expected.default and repr(default) != repr(expected.default):
                yield f"{name}.{key}", f"default {default!r}, expected {expected.default!r}"


def list_public_attributes(value):
    with warnings.catch_warnings(action="ignore"):  # Some of scikit-learn's are deprecated.
        return [key for key in dir(value) if not key.startswith("_") and hasattr(value, key)]


def compare_members(name, reference, actual):
    for key in list_public_attributes(reference):
        if not hasattr(actual, key):
            yield f"{name}.{key}", "missing attribute"
        elif inspect.isroutine(method := getattr(reference, key)) and "_request" not in key:
            yield from compare_parameters(f"{name}.{key}", method, getattr(actual, key))


def fit_pair(reference_class, cls):
    model = create_instance(cls)
    parameters = model.get_params(deep=False)
    defaults = inspect.signature(cls).parameters
    reference = reference_class(
        **{key: value for key, value in parameters.items() if value is not defaults[key].default}
    )
    X = pd.DataFrame(np.random.default_rng(0).random((30, 3)), columns=["a", "b", "c"])
    y = np.arange(30) % 2 + 1
    tables = (X, y) if get_tags(model).input_tags.two_d_array else (make_documents(model) or y,)
    with warnings.catch_warnings(action="ignore"):
        return reference.fit(*tables), model.fit(*tables)


@pytest.mark.parametrize("name", PAIRS)
def test_the_interface_is_scikit_learns(name):
    reference, actual = PAIRS[name]
    differences = dict(compare_parameters(name, reference, actual))
    if isinstance(actual, type):
        is_estimator = issubclass(actual, BaseEstimator)
        pair = fit_pair(reference, actual) if is_estimator else (reference, actual)
        differences |= compare_members(name, *pair)
    listed = LISTED_DIFFERENCES[name]
    unlisted = [f"{key}: {value}" for key, value in differences.items() if key not in listed]
    assert not unlisted, "\n".join(unlisted)
    assert not listed - differences.keys(), "These are listed, but do not differ."
