"""The seconds of a first `fit` and of the next call: `python -m benchmarks.first_call NAME`."""

import sys
from typing import Any

import numpy as np
from sklearn.base import is_classifier

from benchmarks.implementations import import_object
from benchmarks.timing import time_call

SHAPE = 5000, 10
MODELS: dict[str, dict[str, Any]] = {
    "ensemble.HistGradientBoostingClassifier": {},
    "ensemble.HistGradientBoostingRegressor": {},
    "ensemble.RandomForestClassifier": {},
    "ensemble.RandomForestRegressor": {},
    "ensemble.IsolationForest": {},
    "cluster.DBSCAN": {"eps": 2},
    "cluster.KMeans": {},
    "mixture.GaussianMixture": {"n_components": 3},
    "linear_model.LogisticRegression": {},
    "linear_model.FixedEffectsRegression": {"fixed_effects": [0, 1]},
    "feature_extraction.text.TfidfVectorizer": {},
    "preprocessing.QuantileTransformer": {},
    "preprocessing.SplineTransformer": {},
    "preprocessing.TargetEncoder": {},
}


def time_first_calls(name: str) -> tuple[float, float]:
    model, rng = import_object(f"dmlstats.{name}")(**MODELS[name]), np.random.default_rng(0)
    X: Any = rng.standard_normal(SHAPE)
    X[:, :2] = rng.integers(20, size=(len(X), 2))
    y = X[:, 2:].sum(axis=1) + rng.standard_normal(len(X))
    y = y > 0 if is_classifier(model) else y
    if "text" in name:
        X = [f"word{first} word{second}" for first, second in X[:, :2].astype(int)]
    _, fit_seconds = time_call(lambda: model.fit(X, y))
    method = getattr(model, "predict", None) or getattr(model, "transform", lambda _: None)
    return fit_seconds, time_call(lambda: method(X))[1]


if __name__ == "__main__":
    print(*time_first_calls(sys.argv[1]))
