"""The public functions, each with its peers."""

from functools import partial
from operator import attrgetter, methodcaller
from typing import Any

import dask
import numpy as np
import pandas as pd
from scipy.special import ndtr

from benchmarks import formulas as f
from benchmarks.data import JobInput
from benchmarks.implementations import import_object
from benchmarks.jobs import JOBS, quantiles
from benchmarks.jobs.evaluation import compute_curve_area
from benchmarks.suites.sweep_call import Call, Function, Implementation, Staged
from benchmarks.suites.sweep_inputs import Input

IN_MEMORY = "base", "small", "pandas", "small pandas"
get_statistic = attrgetter("statistic")


def count_gram_operations(p: int) -> float:
    return p * (p + 1)


def make_function(path: str, *trailing: Any, **options: Any) -> Function:
    return lambda *arguments, **keywords: import_object(path)(
        *arguments, *trailing, **options, **keywords
    )


def adapt_job_peer(implementation: Function) -> Function:
    """Adapt an implementation from the table of jobs."""
    return lambda X, y=None: implementation(JobInput(X, y))


def get_job_peers(job: str, *names: str, on_dask: bool = False) -> dict[str, Implementation]:
    peers = JOBS[job].dask_peers if on_dask else JOBS[job].peers
    return {
        name: adapt_job_peer(peer) for name, peer in peers.items() if name in names or not names
    }


def make_pandas_peer(method: str, *arguments: Any) -> dict[str, Implementation]:
    return {"pandas": lambda X: getattr(pd.DataFrame(X, copy=False), method)(*arguments)}


def make_dask_frame_peer(method: str) -> dict[str, Implementation]:
    return {"dask.dataframe": lambda X: getattr(X, method)().compute()}


def make_polars_peer(run: Function, *roles: str) -> dict[str, Implementation]:
    """Return Polars as a peer, on a Polars frame whose conversion is not timed."""

    def get_polars_frame(data: Input) -> Any:
        if ("polars", roles) not in data.cache:
            tables = [pd.DataFrame(data[role]).add_prefix(role) for role in roles or ["X"]]
            joined = import_object("polars.from_pandas")(pd.concat(tables, axis=1))
            data.cache["polars", roles] = joined.rechunk()
        return data.cache["polars", roles]

    return {"Polars": Staged(get_polars_frame, lambda table, *_: run(table))}


def make_polars_column_peer(
    method: str, *arguments: Any, **options: Any
) -> dict[str, Implementation]:
    expression = methodcaller(method, *arguments, **options)
    return make_polars_peer(
        lambda X: np.transpose(X.select(expression(import_object("polars.all")())).row(0))
    )


def make_statistic_call(
    name: str, peers: dict[str, Implementation], *trailing: Any, **fields: Any
) -> Call:
    defaults = {
        "roles": ("X",),
        "candidate": make_function(f"dmlstats.stats.{name}", *trailing),
        "weights": "weights",
        "skips_missing": True,
    }
    return Call(f"stats.{name}", peers=peers, **defaults | fields)


def make_column_call(name: str, job: str, peers: dict[str, Implementation], **fields: Any) -> Call:
    """Return a statistic that pandas and Dask's frames have by the same name."""
    on_dask = {
        "array_peers": get_job_peers(job, on_dask=True),
        "frame_peers": make_dask_frame_peer(name),
    }
    return make_statistic_call(name, make_pandas_peer(name) | peers, **on_dask | fields)


def call_by_keyword(name: str) -> Function:
    return lambda X, by, **weights: import_object(f"dmlstats.stats.{name}")(X, by=by, **weights)


def make_grouped_call(name: str, on_dask: bool = True) -> Call:
    def run_polars(X: Any) -> Any:
        groups = X.group_by(key := X.columns[-1]).agg(
            getattr(import_object("polars.all")(), name)()
        )
        return groups.sort(key).drop(key).to_numpy()

    def run_pandas(X: Any, by: Any) -> Any:
        return getattr(pd.DataFrame(X, copy=False).groupby(by), name)()

    return Call(
        f"stats.{name} by",
        ("X", "group"),
        call_by_keyword(name),
        {"pandas": run_pandas, **make_polars_peer(run_polars, "X", "group")},
        get_job_peers(f"{name}-by", on_dask=True) if on_dask else {},
        weights="weights",
        skips_missing=True,
    )


def make_test_call(name: str, role: str) -> Call:
    def run_scipy(X: Any, by: Any) -> Any:
        samples = (group.to_numpy(float) for _, group in pd.DataFrame(X, copy=False).groupby(by))
        return import_object(f"scipy.stats.{name}")(*samples)

    fields = {"roles": ("X", role), "extract_values": get_statistic, "skips_missing": False}
    return make_statistic_call(
        name, {"SciPy": run_scipy}, candidate=call_by_keyword(name), **fields
    )


def make_label_call(
    name: str, roles: tuple[str, ...], peers: dict[str, Implementation], **fields: Any
) -> Call:
    return make_statistic_call(name, peers, roles=roles, columns=1, skips_missing=False, **fields)


def make_metric_call(name: str, *roles: str, in_dask_ml: bool = False, **fields: Any) -> Call:
    peers = {"scikit-learn": make_function(f"sklearn.metrics.{name}")}
    on_dask = {"dask-ml": make_function(f"dask_ml.metrics.{name}")} if in_dask_ml else {}
    candidate = make_function(f"dmlstats.metrics.{name}")
    fields = {"weights": "sample_weight", "weighted_peers": peers, "columns": 1} | fields
    return Call(f"metrics.{name}", roles, candidate, peers, on_dask, **fields)


def make_sklearn_call(name: str, roles: tuple[str, ...], call: Function, **fields: Any) -> Call:
    """Return a call that scikit-learn has by the same name. `call` gets the library's first."""
    peers = {"scikit-learn": partial(call, "sklearn")}
    return Call(name, roles, partial(call, "dmlstats"), peers, weighted_peers=peers, **fields)


def get_lengths(tables: Any) -> list[int]:
    return [len(table) for table in tables]


def make_splitter_call(name: str, *roles: str) -> Call:
    def split(library: str, *arguments: Any) -> Any:
        return [*import_object(f"{library}.model_selection.{name}")().split(*arguments)]

    fields = {
        "columns": 1,
        "cases": IN_MEMORY,
        "extract_values": lambda folds: [*map(get_lengths, folds)],
    }
    return make_sklearn_call(f"model_selection.{name}.split", ("estimate", *roles), split, **fields)


def make_generator_call(name: str) -> Call:
    def make(library: str, X: Any) -> Any:
        return dask.compute(*import_object(f"{library}.datasets.{name}")(*X.shape, random_state=0))

    return make_sklearn_call(
        f"datasets.{name}", ("X",), make, extract_values=get_lengths, cases=("base",)
    )


def make_loader_call(name: str) -> Call:
    def load(library: str) -> Any:
        return import_object(f"{library}.datasets.{name}")(return_X_y=True)[0]

    return make_sklearn_call(f"datasets.{name}", (), load, cases=("small",))


def split(library: str, X: Any, y: Any) -> Any:
    return import_object(f"{library}.model_selection.train_test_split")(
        X, y, shuffle=True, random_state=0
    )


def make_validation_call(name: str, **fields: Any) -> Call:
    def validate(library: str, X: Any, y: Any) -> Any:
        model = import_object(f"{library}.linear_model.Ridge")()
        return dask.compute(import_object(f"{library}.model_selection.{name}")(model, X, y))[0]

    return make_sklearn_call(
        f"model_selection.{name}", ("X", "y"), validate, operations=count_gram_operations, **fields
    )


def compute_importances(library: str, X: Any, y: Any) -> Any:
    model = import_object(f"{library}.linear_model.Ridge")().fit(X, y)
    compute = import_object(f"{library}.inspection.permutation_importance")
    return compute(model, X, y, n_repeats=2, random_state=0).importances_mean


def compute_dependence(library: str, X: Any, y: Any) -> Any:
    model = import_object(f"{library}.linear_model.Ridge")().fit(X, y)
    compute = import_object(f"{library}.inspection.partial_dependence")
    return compute(model, X, 0, grid_resolution=10).average


def compute_path(name: str, library: str, X: Any, y: Any) -> Any:
    options = {"tol": 1e-7, "max_iter": 10**4} if library == "sklearn" else {}
    return import_object(f"{library}.linear_model.{name}")(X, y, eps=0.01, **options)[1]


def build_graph(name: str, size: float, library: str, X: Any) -> Any:
    return import_object(f"{library}.neighbors.{name}")(X, size, mode="distance")


def fit_both(library: str, X: Any, y: Any) -> Any:
    models = [
        import_object(f"{library}.{path}")() for path in ("decomposition.PCA", "linear_model.Ridge")
    ]
    if library == "dmlstats":
        return import_object("dmlstats.fit_together")(models, X, y)[1].coef_
    return [model.fit(X, y) for model in models][1].coef_


def compute_weighted_histograms(X: Any, sample_weight: Any) -> Any:
    options = {"bins": quantiles.N_BINS, "range": quantiles.RANGE, "weights": sample_weight}
    return np.transpose([np.histogram(column, **options)[0] for column in X.T]), None


def compute_weighted_mean(X: Any, sample_weight: Any) -> Any:
    return sample_weight @ X / sample_weight.sum()


def compute_weighted_var(X: Any, sample_weight: Any) -> Any:
    total, mean = sample_weight.sum(), compute_weighted_mean(X, sample_weight)
    return (np.einsum("i,ij,ij->j", sample_weight, X, X) - total * mean**2) / (total - 1)


def compute_weighted_cov(X: Any, sample_weight: Any) -> Any:
    return np.cov(X, rowvar=False, fweights=sample_weight.astype(int))


def with_edges(peers: dict[str, Implementation]) -> dict[str, Implementation]:
    return {name: lambda X, peer=peer: (peer(X), None) for name, peer in peers.items()}


def run_chi2_test(a: Any, b: Any) -> Any:
    counts = import_object("scipy.stats.contingency.crosstab")(a, b).count
    return import_object("scipy.stats.chi2_contingency")(counts)


def value_counts(column: Any) -> Any:
    return pd.Series(column, copy=False).value_counts()


LABEL_PAIR, ESTIMATES = ("label", "guess"), ("y", "estimate")

CALLS = [
    make_column_call(
        "mean",
        "mean",
        get_job_peers("mean", "NumPy", "intelex") | make_polars_column_peer("mean"),
        weighted_peers={"NumPy": compute_weighted_mean},
    ),
    make_column_call(
        "var",
        "var",
        get_job_peers("var", "NumPy", "intelex") | make_polars_column_peer("var"),
        weighted_peers={"NumPy": compute_weighted_var},
    ),
    make_column_call(
        "std",
        "var",
        {
            "NumPy": lambda X: np.sqrt(f.compute_uncentered_var(X)[1]),
            **make_polars_column_peer("std"),
        },
        array_peers={"dask.array": lambda X: X.std(axis=0, ddof=1).compute()},
        weighted_peers={
            "NumPy": lambda X, sample_weight: compute_weighted_var(X, sample_weight) ** 0.5
        },
    ),
    make_column_call(
        "cov",
        "cov",
        get_job_peers("cov", "NumPy", "intelex"),
        weighted_peers={"NumPy": compute_weighted_cov},
        operations=count_gram_operations,
    ),
    make_column_call(
        "corr",
        "corr",
        get_job_peers("corr", "NumPy", "intelex"),
        weighted_peers={
            "NumPy": lambda *X, **w: f.compute_correlation(compute_weighted_cov(*X, **w))
        },
        operations=count_gram_operations,
    ),
    make_column_call(
        "median",
        "median",
        get_job_peers("median", "NumPy") | make_polars_column_peer("median"),
        frame_peers={},
    ),
    make_statistic_call(
        "quantile",
        make_pandas_peer("quantile", quantiles.QUARTILES)
        | make_polars_column_peer("quantile", quantiles.QUARTILES, "linear"),
        quantiles.QUARTILES,
        array_peers=get_job_peers("quartiles", on_dask=True),
    ),
    # Dask's quantiles of a frame are approximate, so they are no peer.
    make_statistic_call(
        "describe",
        make_pandas_peer("describe")
        | make_polars_peer(methodcaller("describe", interpolation="linear")),
        extract_values=quantiles.extract_description,
    ),
    make_column_call("skew", "skew", make_polars_column_peer("skew", bias=False)),
    make_column_call("kurtosis", "kurtosis", make_polars_column_peer("kurtosis", bias=False)),
    make_statistic_call(
        "histogram",
        with_edges(get_job_peers("histogram")),
        quantiles.N_BINS,
        quantiles.RANGE,
        weighted_peers={"NumPy": compute_weighted_histograms},
        extract_values=lambda result: result[0],
    ),
    make_grouped_call("mean"),
    make_grouped_call("var"),
    make_grouped_call("median", on_dask=False),
    make_statistic_call(
        "ttest_1samp",
        {"SciPy": lambda X: import_object("scipy.stats.ttest_1samp")(np.asarray(X, float), 2)},
        2,
        extract_values=get_statistic,
        skips_missing=False,
    ),
    make_test_call("ttest_ind", "side"),
    make_test_call("f_oneway", "group"),
    make_test_call("mannwhitneyu", "side"),
    make_test_call("kruskal", "group"),
    make_test_call("ks_2samp", "side"),
    make_statistic_call(
        "ks_1samp",
        {"SciPy": lambda X: import_object("scipy.stats.ks_1samp")(np.asarray(X, float), ndtr)},
        ndtr,
        extract_values=get_statistic,
        skips_missing=False,
    ),
    make_label_call(
        "ttest_rel",
        ESTIMATES,
        {"SciPy": make_function("scipy.stats.ttest_rel")},
        extract_values=get_statistic,
    ),
    make_label_call(
        "value_counts",
        ("group",),
        {
            "pandas": value_counts,
            **make_polars_peer(lambda X: X.to_series().value_counts(sort=True)["count"], "group"),
        },
        array_peers={"dask": lambda by: by.to_dask_dataframe().value_counts(sort=True).compute()},
        frame_peers={"dask.dataframe": lambda by: by.value_counts(sort=True).compute()},
    ),
    make_label_call("crosstab", LABEL_PAIR, {"pandas": pd.crosstab}),
    make_label_call(
        "chi2_contingency", LABEL_PAIR, {"SciPy": run_chi2_test}, extract_values=get_statistic
    ),
    make_metric_call("accuracy_score", *LABEL_PAIR, in_dask_ml=True),
    make_metric_call("confusion_matrix", *LABEL_PAIR),
    make_metric_call(
        "precision_recall_fscore_support", *LABEL_PAIR, extract_values=lambda result: result[:3]
    ),
    make_metric_call("log_loss", "label", "odds", row_divisor=2),
    make_metric_call("roc_auc_score", "side", "estimate"),
    make_metric_call("mean_squared_error", *ESTIMATES, in_dask_ml=True),
    make_metric_call("root_mean_squared_error", *ESTIMATES),
    make_metric_call("mean_absolute_error", *ESTIMATES, in_dask_ml=True),
    make_metric_call("r2_score", *ESTIMATES),
    *(
        make_metric_call(name, *LABEL_PAIR)
        for name in ("balanced_accuracy_score", "matthews_corrcoef")
    ),
    *(
        make_metric_call(f"{name}_score", "side", "side guess")
        for name in ("precision", "recall", "f1", "jaccard")
    ),
    make_metric_call("brier_score_loss", "label", "odds", row_divisor=2),
    make_metric_call("average_precision_score", "side", "estimate"),
    *(
        make_metric_call(name, "side", "estimate", extract_values=compute_curve_area)
        for name in ("roc_curve", "precision_recall_curve")
    ),
    *(
        make_metric_call(name, *ESTIMATES)
        for name in (
            "explained_variance_score",
            "mean_absolute_percentage_error",
            "mean_pinball_loss",
            "mean_tweedie_deviance",
        )
    ),
    make_metric_call("max_error", *ESTIMATES, weights=None),
    *(
        make_metric_call(name, "positive", "positive estimate")
        for name in (
            "mean_poisson_deviance",
            "mean_gamma_deviance",
            "mean_squared_log_error",
            "root_mean_squared_log_error",
        )
    ),
    *(
        make_sklearn_call(
            f"linear_model.{name}",
            ("X", "y"),
            partial(compute_path, name),
            operations=count_gram_operations,
            tolerance=1e-2,
        )
        for name in ("lasso_path", "enet_path")
    ),
    *(
        make_sklearn_call(
            f"neighbors.{name}",
            ("X",),
            partial(build_graph, name, size),
            extract_values=lambda graph: graph.sum(),
            columns=3,
            row_divisor=32,
            cases=("base", "small"),
        )
        for name, size in (("kneighbors_graph", 5), ("radius_neighbors_graph", 0.1))
    ),
    make_sklearn_call("fit_together", ("X", "y"), fit_both, operations=count_gram_operations),
    make_validation_call("cross_val_score"),
    make_validation_call("cross_val_predict"),
    make_validation_call("cross_validate", extract_values=lambda results: results["test_score"]),
    make_sklearn_call(
        "inspection.permutation_importance",
        ("X", "y"),
        compute_importances,
        tolerance=0.1,  # The libraries draw different permutations.
        cases=("base", "persisted"),
    ),
    make_sklearn_call(
        "inspection.partial_dependence",
        ("X", "y"),
        compute_dependence,
        cases=("base", "small", "persisted"),
    ),
    make_sklearn_call(
        "model_selection.train_test_split",
        ("X", "y"),
        split,
        extract_values=lambda splits: sum(get_lengths(splits)),
        array_peers={"dask-ml": partial(split, "dask_ml")},
        frame_peers={"dask-ml": partial(split, "dask_ml")},
    ),
    make_splitter_call("KFold"),
    make_splitter_call("ShuffleSplit"),
    make_splitter_call("StratifiedShuffleSplit", "label"),
    make_splitter_call("TimeSeriesSplit"),
    make_splitter_call("StratifiedKFold", "label"),
    make_splitter_call("GroupKFold", "label", "group"),
    *map(make_generator_call, ["make_blobs", "make_classification", "make_regression"]),
    *map(make_loader_call, ["load_breast_cancer", "load_diabetes", "load_digits"]),
]
