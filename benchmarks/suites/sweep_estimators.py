"""The estimators, each with its peers. Every method in `METHODS` that one has becomes a call."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from inspect import signature
from operator import attrgetter
from typing import Any

import numpy as np

from benchmarks.data import JobInput, Shape, draw
from benchmarks.implementations import import_object, make_intelex_peer
from benchmarks.jobs.dbscan import count_row_kinds
from benchmarks.jobs.formula import JOBS
from benchmarks.suites.sweep_call import Call, Function, Implementation, Staged
from benchmarks.suites.sweep_functions import count_gram_operations
from benchmarks.suites.sweep_inputs import SMALL_ROWS, Input

METHODS = "fit", "transform", "predict", "predict_proba", "score", "kneighbors"
N_COMPONENTS, N_CLUSTERS, ITERATIONS = 2, 8, 10
# Once fitted, these run the same code as an estimator that runs every case.
SHARED_IMPLEMENTATIONS = {
    "MaxAbsScaler", "MinMaxScaler", "RobustScaler", "TruncatedSVD", "Ridge", "RidgeCV", "Lasso",
    "LassoCV", "ElasticNet", "ElasticNetCV", "GammaRegressor", "TweedieRegressor", "GridSearchCV",
}  # fmt: skip
REDUCED_CASES = "base", "small", "persisted"


def make_calls(
    path: str,
    fitted: str,
    roles: tuple[str, ...] = ("X",),
    parameters: dict[str, Any] | Function | None = None,
    peer_parameters: dict[str, Any] | None = None,
    extra_peers: str = "",
    fit: dict[str, Any] | None = None,
    trained_on: Callable[[Input], Input] = attrgetter("training"),
    **fields: Any,
) -> Iterator[Call]:
    """Yield the calls of an estimator, whose fit is compared by the attribute `fitted`.

    `parameters` may be a function of the library and the column count. `peer_parameters` go only to
    peers, and `extra_peers` names those besides scikit-learn. `fit` has fields for that method
    only.
    """

    def construct(library: str, column_count: int = 1) -> Any:
        data = parameters(library, column_count) if callable(parameters) else parameters or {}
        overrides = (peer_parameters or {}) if library != "dmlstats" else {}
        return import_object(f"{library}.{path}")(**data, **overrides)

    def fit_model(library: str, X: Any, *y: Any, **weights: Any) -> Any:
        return construct(library, X.shape[-1]).fit(X, *y, **weights)

    def get_trained_model(library: str, data: Input) -> Any:
        training = trained_on(data)
        if (library, path) not in training.cache:
            training.cache[library, path] = fit_model(library, *(training[role] for role in roles))
        return training.cache[library, path]

    def make_implementation(library: str, method: str) -> Implementation:
        if method == "fit":
            return partial(fit_model, library)
        return Staged(partial(get_trained_model, library), partial(_call_method, method))

    def takes_weights(library: str, method: str) -> bool:
        function = getattr(construct(library), method, None)
        return function is not None and "sample_weight" in signature(function).parameters

    for method in (name for name in METHODS if hasattr(construct("dmlstats"), name)):
        peers = {"scikit-learn": make_implementation("sklearn", method)}
        if "intelex" in extra_peers:
            peers |= make_intelex_peer(make_implementation("sklearnex", method))
        on_dask = (
            {"dask-ml": make_implementation("dask_ml", method)} if "dask-ml" in extra_peers else {}
        )
        weighted = takes_weights("sklearn", method)
        overrides: dict[str, Any] = (
            {"extract_values": _remove_signs} if method == "transform" else {}
        )
        if method == "fit":
            overrides = {"extract_values": partial(_get_attribute, fitted), **(fit or {})}
        elif method == "kneighbors":
            overrides = {"extract_values": lambda result: result[0]}
        if method != "fit" and path.partition(".")[2] in SHARED_IMPLEMENTATIONS:
            overrides["cases"] = REDUCED_CASES
        if takes_weights("dmlstats", method) and (weighted or method == "fit"):
            overrides = {
                "weights": "sample_weight",
                "weighted_peers": peers if weighted else {},
            } | overrides
        yield Call(
            f"{path}.{method}",
            roles if method in {"fit", "score"} else roles[:1],
            make_implementation("dmlstats", method),
            peers,
            on_dask,
            on_dask,
            **fields | overrides,
        )


def _call_method(method: str, model: Any, *arguments: Any, **weights: Any) -> Any:
    return getattr(model, method)(*arguments, **weights)


def _get_attribute(name: str, model: Any) -> Any:
    return np.abs(model.components_) if name == "components_" else getattr(model, name)


def _remove_signs(result: Any) -> Any:
    """Return absolute values, since libraries differ in the signs of axes."""
    return abs(result)


def make_scaler_calls(name: str, fitted: str, extra_peers: str = "dask-ml") -> Iterator[Call]:
    return make_calls(f"preprocessing.{name}", fitted, extra_peers=extra_peers, skips_missing=True)


def make_linear_calls(name: str, target: str = "y", **fields: Any) -> Iterator[Call]:
    fields = {"fit": {"operations": count_gram_operations}} | fields
    return make_calls(f"linear_model.{name}", "coef_", ("X", target), **fields)


def make_elastic_net_calls(name: str, **parameters: Any) -> Iterator[Call]:
    converged = {"tol": 1e-6, "precompute": True, "max_iter": 10**4}
    return make_linear_calls(name, parameters=parameters, peer_parameters=converged, tolerance=1e-2)


def make_glm_calls(name: str, target: str, **parameters: Any) -> Iterator[Call]:
    """dask-ml's models take minutes, so the peer on Dask is scikit-learn too."""
    converged = {"solver": "newton-cholesky", "tol": 1e-6}
    fit = {"row_divisor": 2}
    return make_linear_calls(
        name, target, parameters=parameters, peer_parameters=converged, tolerance=1e-2, fit=fit
    )


def make_encoder_calls(name: str, **fields: Any) -> Iterator[Call]:
    fit = {"extract_values": lambda model: list(map(len, model.categories_))}
    fields = {"columns": 4, "row_divisor": 2, "fit": fit} | fields
    return make_calls(f"preprocessing.{name}", "categories_", ("categories",), **fields)


def make_boosting_calls(kind: str, target: str) -> Iterator[Call]:
    """The other methods use models of few rows, which have the same trees in both libraries."""
    return make_calls(
        f"ensemble.HistGradientBoosting{kind}",
        "n_iter_",
        ("X", target),
        {"max_iter": ITERATIONS, "early_stopping": False},
        trained_on=partial(_avoid_ties, "missing"),
        row_divisor=4,
        skips_missing=True,
    )


def make_neighbors_calls(name: str, *target: str) -> Iterator[Call]:
    """The rows are the queries, for a model of a few thousand."""
    fields = {
        "row_divisor": 16,
        "operations": lambda p: 2 * p * SMALL_ROWS,
        "fit": {"row_divisor": 1, "operations": lambda p: 0, "weights": None},
        "trained_on": partial(_avoid_ties, "integers"),
    }
    return make_calls(
        f"neighbors.{name}", "n_samples_fit_", ("X", *target), extra_peers="intelex", **fields
    )


def _avoid_ties(values: str, data: Input) -> Input:
    """Return training rows of floats instead of `values`, since libraries break ties differently.

    Rows of integers have equally near neighbors, and missing values give splits of equal gain.
    """
    training = data.training
    if training.case.values != values:
        return training
    return Input(replace(training.case, values="floats"), training.shape, training.directory)


def make_kmeans_parameters(library: str, column_count: int) -> dict[str, Any]:
    start = draw(Shape(N_CLUSTERS, column_count), "float64", part_index=1).X
    return {"n_clusters": N_CLUSTERS, "init": start, "max_iter": ITERATIONS, "tol": 0}


def make_pipeline_parameters(library: str, column_count: int) -> dict[str, Any]:
    paths = "preprocessing.StandardScaler", "linear_model.Ridge"
    return {"steps": [(path[:6], import_object(f"{library}.{path}")()) for path in paths]}


def make_transformer_parameters(library: str, column_count: int) -> dict[str, Any]:
    first, remainder = (
        import_object(f"{library}.preprocessing.{n}Scaler")() for n in ("Standard", "MinMax")
    )
    return {"transformers": [("first", first, slice(column_count // 2))], "remainder": remainder}


def make_union_parameters(library: str, column_count: int) -> dict[str, Any]:
    paths = {name: f"{library}.preprocessing.{name}Scaler" for name in ("Standard", "MinMax")}
    return {"transformer_list": [(name, import_object(path)()) for name, path in paths.items()]}


def make_formula_call(name: str) -> Call:
    job = JOBS[f"formula-{name}"]
    return Call(
        f"formula.{name}",
        ("X", "y"),
        lambda X, y: job.candidate(JobInput(X, y)),
        {"statsmodels": lambda X, y: job.peers["statsmodels"](JobInput(X, y))},
        extract_values=job.extract_values,
        cases=("pandas", "small pandas", "Parquet"),
    )


def make_search_parameters(library: str, column_count: int) -> dict[str, Any]:
    alphas = {"alpha": [1.0, 1e4, 1e6]}
    return {"estimator": import_object(f"{library}.linear_model.Ridge")(), "param_grid": alphas}


def make_sampled_search_parameters(library: str, column_count: int) -> dict[str, Any]:
    parameters = make_search_parameters(library, column_count)
    parameters["param_distributions"] = parameters.pop("param_grid")
    return parameters | {"n_iter": 2, "random_state": 0}


def make_classifier_parameters(library: str, column_count: int) -> dict[str, Any]:
    return {"estimator": import_object(f"{library}.naive_bayes.GaussianNB")()}


CLASSIFIED = "X", "label"
GRAM = {"operations": count_gram_operations}

CALLS = [
    *make_scaler_calls("StandardScaler", "scale_"),
    *make_scaler_calls("MinMaxScaler", "scale_"),
    *make_scaler_calls("MaxAbsScaler", "scale_", extra_peers=""),
    *make_scaler_calls(
        "RobustScaler", "scale_", extra_peers=""
    ),  # dask-ml's quantiles are approximate.
    *make_calls("impute.SimpleImputer", "statistics_", skips_missing=True),
    *make_encoder_calls("OneHotEncoder"),
    *make_encoder_calls("OrdinalEncoder"),
    *make_calls(
        "preprocessing.LabelEncoder",
        "classes_",
        ("group",),
        fit={"extract_values": lambda model: len(model.classes_)},
        trained_on=attrgetter("in_memory"),
        columns=1,
    ),
    *make_calls("preprocessing.PolynomialFeatures", "powers_", columns=6, row_divisor=4),
    *make_calls(
        "decomposition.PCA",
        "components_",
        parameters={"n_components": N_COMPONENTS},
        extra_peers="intelex",
        fit=GRAM,
    ),
    *make_calls(
        "decomposition.TruncatedSVD",
        "components_",
        parameters={"n_components": N_COMPONENTS},
        peer_parameters={"algorithm": "arpack"},
        fit=GRAM,
    ),
    *make_linear_calls("LinearRegression", extra_peers="intelex"),
    *make_linear_calls("Ridge", extra_peers="intelex"),
    *make_linear_calls(
        "RidgeCV", fit={"operations": lambda p: 3 * count_gram_operations(p)}, tolerance=1e-2
    ),
    *make_elastic_net_calls("Lasso", alpha=0.01),
    *make_elastic_net_calls("ElasticNet", alpha=0.01),
    *make_elastic_net_calls("LassoCV", alphas=20, eps=0.01),
    *make_elastic_net_calls("ElasticNetCV", alphas=20, eps=0.01),
    *make_glm_calls("LogisticRegression", "label"),
    *make_glm_calls("PoissonRegressor", "positive"),
    *make_glm_calls("GammaRegressor", "positive"),
    *make_glm_calls("TweedieRegressor", "positive", power=1.5),
    *make_calls("naive_bayes.GaussianNB", "var_", CLASSIFIED),
    *make_calls("naive_bayes.MultinomialNB", "feature_log_prob_", ("counts", "label")),
    *make_calls("discriminant_analysis.LinearDiscriminantAnalysis", "coef_", CLASSIFIED, fit=GRAM),
    *make_calls(
        "cluster.KMeans",
        "inertia_",
        parameters=make_kmeans_parameters,
        extra_peers="intelex",
        fit={"operations": lambda p: 2 * p * N_CLUSTERS * ITERATIONS},
    ),
    *make_calls(
        "cluster.DBSCAN",
        "labels_",
        parameters={"eps": 0.25, "n_jobs": -1},
        fit={"extract_values": count_row_kinds},
        columns=3,
        row_divisor=16,
        cases=("base", "small", "pandas", "weights", "persisted", "Parquet"),
    ),
    *make_boosting_calls("Regressor", "y"),
    *make_boosting_calls("Classifier", "label"),
    *make_neighbors_calls("NearestNeighbors"),
    *make_neighbors_calls("KNeighborsClassifier", "label"),
    *make_neighbors_calls("KNeighborsRegressor", "y"),
    *make_calls(
        "pipeline.Pipeline",
        "steps",
        ("X", "y"),
        make_pipeline_parameters,
        fit={"extract_values": lambda model: model[-1].coef_, "operations": count_gram_operations},
    ),
    *make_calls(
        "pipeline.FeatureUnion",
        "transformer_list",
        parameters=make_union_parameters,
        fit={"extract_values": lambda model: model["Standard"].scale_},
    ),
    *make_calls(
        "compose.TransformedTargetRegressor",
        "regressor_",
        ("X", "y"),
        {"func": np.arcsinh, "inverse_func": np.sinh},
        fit={"extract_values": lambda model: model.regressor_.coef_, **GRAM},
    ),
    *map(make_formula_call, ("ols", "glm")),
    *make_calls(
        "compose.ColumnTransformer",
        "transformers_",
        parameters=make_transformer_parameters,
        fit={"extract_values": lambda model: model.named_transformers_["first"].scale_},
    ),
    *make_calls(
        "model_selection.RandomizedSearchCV",
        "best_score_",
        ("X", "y"),
        make_sampled_search_parameters,
        fit={"operations": count_gram_operations, "weights": None},
        cases=REDUCED_CASES,
    ),
    *make_calls(
        "model_selection.TunedThresholdClassifierCV",
        "best_score_",
        ("X", "side"),
        make_classifier_parameters,
        cases=REDUCED_CASES,
    ),
    *make_calls(
        "calibration.CalibratedClassifierCV",
        "classes_",
        CLASSIFIED,
        make_classifier_parameters,
        cases=REDUCED_CASES,
    ),
    *make_calls(
        "model_selection.GridSearchCV",
        "best_score_",
        ("X", "y"),
        make_search_parameters,
        fit={"operations": count_gram_operations, "weights": None},
    ),
]
