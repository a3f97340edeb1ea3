"""Every public estimator, so that a new one runs the common tests without being listed."""

import pickle
import pickletools
from types import ModuleType

import dask
import numpy as np
from scipy import sparse
from sklearn.base import BaseEstimator, clone
from sklearn.utils import get_tags

import dmlstats
from dmlstats.feature_extraction._base import DocumentTransformer
from dmlstats.linear_model import LogisticRegression, Ridge
from dmlstats.naive_bayes import GaussianNB
from dmlstats.preprocessing import MaxAbsScaler, StandardScaler
from tests.input_formats import compute_to_host

METHODS = "predict", "transform", "kneighbors"
# For the estimators that need arguments, or whose defaults do not suit tiny tables.
_ARGUMENTS = {
    "CalibratedClassifierCV": {"estimator": GaussianNB(), "cv": 2},
    "ColumnTransformer": {
        "transformers": [("first", StandardScaler(), [0])],
        "remainder": MaxAbsScaler(),
    },
    "DBSCAN": {"eps": 0.02, "min_samples": 4, "metric": "cosine"},
    "FeatureHasher": {"n_features": 8},
    "FeatureUnion": {"transformer_list": [("standard", StandardScaler()), ("max", MaxAbsScaler())]},
    "FixedEffectsRegression": {"fixed_effects": [0], "handle_unknown": "ignore"},
    "GaussianMixture": {"n_components": 2},
    "GridSearchCV": {
        "estimator": Ridge(),
        "param_grid": {"alpha": [0.1, 1.0]},
        "cv": 2,
        "error_score": "raise",
    },
    "GroupedRegression": {"by": [0], "handle_unknown": "ignore"},
    "HashingVectorizer": {"n_features": 8},
    "IsolationForest": {"n_estimators": 5},
    "KMeans": {"n_clusters": 2},
    "OneHotEncoder": {"handle_unknown": "ignore"},
    "OrdinalEncoder": {"handle_unknown": "use_encoded_value", "unknown_value": -1},
    "Pipeline": {"steps": [("scaler", StandardScaler()), ("model", Ridge())]},
    "QuantileTransformer": {"n_quantiles": 11},
    "RandomForestClassifier": {"n_estimators": 5},
    "RandomForestRegressor": {"n_estimators": 5},
    "SelectKBest": {"k": 2},
    "SelectPercentile": {"percentile": 70},
    "TransformedTargetRegressor": {"regressor": Ridge(), "transformer": StandardScaler()},
    "RandomizedSearchCV": {
        "estimator": Ridge(),
        "param_distributions": {"alpha": [0.1, 1.0, 2.0]},
        "n_iter": 2,
        "cv": 2,
        "error_score": "raise",
    },
    "TunedThresholdClassifierCV": {"estimator": LogisticRegression(), "cv": 2, "thresholds": 4},
}
# scikit-learn's class of the same name fails each of these too.
_KNOWN_FAILURES = {
    "FeatureUnion": {"check_estimators_overwrite_params": "The steps are fitted in place."},
    "Pipeline": {"check_estimators_overwrite_params": "The steps are fitted in place."},
    "TunedThresholdClassifierCV": {"check_classifiers_train": "Its threshold is not 0.5."},
} | {
    name: {
        f"check_sample_weight_equivalence_on_{layout}_data": "Samples depend on the rows' order."
        for layout in ("dense", "sparse")
    }
    for name in ("IsolationForest", "RandomForestClassifier", "RandomForestRegressor")
}


def list_public_estimators():
    modules = [getattr(dmlstats, name) for name in dmlstats.__all__]
    modules.append(dmlstats.feature_extraction.text)
    members = [
        getattr(module, name)
        for module in modules
        if isinstance(module, ModuleType)
        for name in module.__all__
    ]
    classes = [cls for cls in members if isinstance(cls, type) and issubclass(cls, BaseEstimator)]
    # It takes neither arrays nor y. tests/formula has its contract and its stored model.
    return [cls for cls in classes if cls is not dmlstats.formula.FormulaRegression]


def create_instance(cls):
    """Return a new, seeded instance."""
    estimator = clone(cls(**_ARGUMENTS.get(cls.__name__, {})))
    is_random = "random_state" in estimator.get_params()
    return estimator.set_params(random_state=0) if is_random else estimator


def get_class_count(estimator):
    """Return how many distinct values the target of a common test may have."""
    tags = get_tags(estimator).classifier_tags
    return 2 if tags and not tags.multi_class else 3


def make_documents(estimator):
    """Return a column for an estimator that takes documents, and None for any other."""
    if get_tags(estimator).input_tags.dict:
        return [{"tree": "ash", "height": 20.0}, {"tree": "elm"}]
    is_vectorizer = isinstance(estimator, DocumentTransformer)
    return ["Ash and elm", "Oak, ash and oak", "Ölbaum"] if is_vectorizer else None


def get_known_failures(estimator):
    return _KNOWN_FAILURES.get(type(estimator).__name__, {})


def list_pickled_classes(model):
    """Return "module name" for all that a pickle needs besides NumPy and the standard library."""
    operations = pickletools.genops(pickle.dumps(model, protocol=2))
    names = {name for op, name, _ in operations if op.name == "GLOBAL"}
    allowed = "numpy", "_codecs", "__builtin__", "datetime"
    return {name for name in names if not name.startswith(allowed)}


def to_dense_array(result):
    """Return a result, or the first of several, as a dense array."""
    (result,) = dask.compute(result[0] if isinstance(result, tuple) else result, traverse=False)
    return result.toarray() if sparse.issparse(result) else np.asarray(compute_to_host(result))


def compute_main_output(model, X):
    """Return the result of the first of `METHODS` that the model has, or else its labels."""
    methods = [getattr(model, name) for name in METHODS if hasattr(model, name)]
    return to_dense_array(methods[0](X) if methods else model.labels_)


ALL_ESTIMATORS = [create_instance(cls) for cls in list_public_estimators()]
TABLE_ESTIMATORS = [
    estimator for estimator in ALL_ESTIMATORS if get_tags(estimator).input_tags.two_d_array
]
