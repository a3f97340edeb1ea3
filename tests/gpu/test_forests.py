"""Forests of many rows on a real GPU, where tasks and threads run concurrently."""

import numpy as np
import pytest

from dmlstats.ensemble import RandomForestClassifier, RandomForestRegressor
from tests.ensemble.test_forests_on_cuda import assert_same_model_on_a_gpu
from tests.gpus import has_real_gpu

MODELS = {
    "numbers": RandomForestRegressor(),
    "counts": RandomForestRegressor(criterion="poisson", max_features=3, min_samples_leaf=5),
    "classes": RandomForestClassifier(criterion="entropy", categorical_features=[3]),
    "best first": RandomForestClassifier(max_leaf_nodes=100, class_weight="balanced_subsample"),
}


@pytest.mark.skipif(not has_real_gpu(), reason="tests/ensemble has small tables for the emulator.")
@pytest.mark.parametrize("memory_budget", [None, 2**24], ids=["gathered", "distributed"])
@pytest.mark.parametrize("name", MODELS)
def test_a_forest_of_many_rows_equals_the_cpus(cuda, rng, name, memory_budget):
    X = rng.normal(size=(200_003, 10))
    X[:, 3] = rng.integers(40, size=len(X))
    y = np.exp(X[:, 0] * X[:, 1] / 2 + X[:, 3] % 3 + rng.normal(size=len(X)))
    X[rng.random(X.shape) < 0.05] = np.nan
    model = MODELS[name].set_params(n_estimators=2 if memory_budget else 6, random_state=0)
    model._memory_budget = memory_budget
    is_classifier = isinstance(model, RandomForestClassifier)
    assert_same_model_on_a_gpu(model, X, np.digitize(y, [1, 3, 10]) if is_classifier else y)
