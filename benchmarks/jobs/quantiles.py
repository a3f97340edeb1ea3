"""Quantiles, higher moments, histograms, and the scalers and metrics that use them."""

from collections.abc import Callable
from importlib import import_module
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from benchmarks.data import JobInput
from benchmarks.implementations import import_object, make_fit, make_statistic, with_float64_input
from benchmarks.job import Implementation, Job

QUARTILES = [0.25, 0.5, 0.75]
DESCRIPTION_ROWS = ["mean", "std", "min", "25%", "50%", "75%", "max"]
SHAPES = ("4Mx16", "2000x20")
N_BINS, N_GROUPS = 10, 100
RANGE = (-20.0, 44.0)

_converted: dict[str, Any] = {}


def make_polars_peer(run: Callable[[Any, Any], Any]) -> Implementation:
    """Time Polars on a Polars frame, which the first call converts and caches."""

    def run_job(data: JobInput) -> Any:
        pl = import_module("polars")
        if _converted.get("source") is not data.X:
            _converted.update(source=data.X, frame=pl.from_numpy(np.asarray(data.X), orient="row"))
        return run(pl, _converted["frame"])

    return run_job


def to_pandas(data: JobInput) -> pd.DataFrame:
    return pd.DataFrame(data.X, copy=False)


def to_dask_frame(data: JobInput) -> Any:
    return import_object("dask.dataframe.from_dask_array")(data.X)


def make_job(
    candidate: Implementation,
    reference: Implementation,
    peers: dict[str, Implementation],
    **fields: Any,
) -> Job:
    fields = {"shapes": SHAPES, "operations": lambda shape: 2 * shape.n * shape.p, **fields}
    return Job(candidate=candidate, peers=peers, exact=with_float64_input(reference), **fields)


def compute_numpy_quartiles(data: JobInput) -> NDArray:
    return np.quantile(data.X, QUARTILES, axis=0)


def compute_numpy_median(data: JobInput) -> NDArray:
    return np.median(data.X, axis=0)


def describe_with_pandas(data: JobInput) -> pd.DataFrame:
    return to_pandas(data).describe()


def extract_description(table: Any) -> NDArray:
    if not isinstance(table, pd.DataFrame):
        table = table.to_pandas().set_index("statistic")
    # The count would dominate the errors of the others.
    return table.loc[DESCRIPTION_ROWS].to_numpy()


def compute_pandas_group_medians(data: JobInput) -> pd.DataFrame:
    return to_pandas(data).groupby(np.asarray(data.y)).median()


def compute_numpy_histograms(data: JobInput) -> NDArray:
    columns = np.asarray(data.X).T
    return np.transpose([np.histogram(column, N_BINS, RANGE)[0] for column in columns])


def compute_dask_histograms(data: JobInput) -> NDArray:
    counts = [
        import_object("dask.array.histogram")(column, N_BINS, RANGE)[0] for column in data.X.T
    ]
    return np.transpose(import_object("dask.compute")(*counts))


def make_moment_job(name: str, pandas_name: str) -> Job:
    def run_scipy(data: JobInput) -> NDArray:
        return import_object(f"scipy.stats.{name}")(np.asarray(data.X), bias=False)

    peers = {
        "SciPy": run_scipy,
        "pandas": lambda data: getattr(to_pandas(data), pandas_name)(),
        "Polars": make_polars_peer(
            lambda pl, X: X.select(getattr(pl.all(), name)(bias=False)).row(0)
        ),
    }
    dask_peers = {"dask.dataframe": lambda data: getattr(to_dask_frame(data), name)().compute()}
    return make_job(
        make_statistic(name),
        run_scipy,
        peers,
        dask_peers=dask_peers,
        operations=lambda shape: 8 * shape.n * shape.p,
    )


def make_scaler_job(name: str, attributes: tuple[str, ...], on_dask: bool = True) -> Job:
    peer = make_fit(f"sklearn.preprocessing.{name}")
    return make_job(
        make_fit(f"dmlstats.preprocessing.{name}"),
        peer,
        {"scikit-learn": peer},
        dask_peers={"dask-ml": make_fit(f"dask_ml.preprocessing.{name}")} if on_dask else {},
        extract_values=lambda model: np.array(
            [getattr(model, attribute) for attribute in attributes]
        ),
    )


def make_auc(module: str) -> Implementation:
    return lambda data: import_object(f"{module}.metrics.roc_auc_score")(data.y, data.X)


JOBS: dict[str, Job] = {
    "median": make_job(
        make_statistic("median"),
        compute_numpy_median,
        {
            "NumPy": compute_numpy_median,
            "pandas": lambda data: to_pandas(data).median(),
            "Polars": make_polars_peer(lambda pl, X: X.median().row(0)),
        },
        dask_peers={"dask.array": lambda data: np.median(data.X, axis=0).compute()},
    ),
    "quartiles": make_job(
        lambda data: import_object("dmlstats.stats.quantile")(data.X, QUARTILES),
        compute_numpy_quartiles,
        {
            "NumPy": compute_numpy_quartiles,
            "pandas": lambda data: to_pandas(data).quantile(QUARTILES),
            "Polars": make_polars_peer(
                lambda pl, X: np.transpose(X.select(pl.all().quantile(QUARTILES, "linear")).row(0))
            ),
        },
        dask_peers={"dask.array": lambda data: np.quantile(data.X, QUARTILES, axis=0).compute()},
    ),
    "describe": make_job(
        make_statistic("describe"),
        describe_with_pandas,
        {
            "pandas": describe_with_pandas,
            "Polars": make_polars_peer(lambda pl, X: X.describe(interpolation="linear")),
        },
        dask_peers={"dask.dataframe": lambda data: to_dask_frame(data).describe().compute()},
        extract_values=extract_description,
        operations=lambda shape: 16 * shape.n * shape.p,
    ),
    "median-by": make_job(
        lambda data: import_object("dmlstats.stats.median")(data.X, by=data.y),
        compute_pandas_group_medians,
        {"pandas": compute_pandas_group_medians},
        prepare=lambda data: JobInput(data.X, (data.y * 1000).astype(np.int64) % N_GROUPS),
    ),
    "skew": make_moment_job("skew", "skew"),
    "kurtosis": make_moment_job("kurtosis", "kurt"),
    "histogram": make_job(
        lambda data: import_object("dmlstats.stats.histogram")(data.X, N_BINS, RANGE)[0],
        compute_numpy_histograms,
        {"NumPy": compute_numpy_histograms},
        dask_peers={"dask.array": compute_dask_histograms},
    ),
    "minmax-fit": make_scaler_job("MinMaxScaler", ("data_min_", "data_max_")),
    "maxabs-fit": make_scaler_job("MaxAbsScaler", ("max_abs_",), on_dask=False),
    "robust-fit": make_scaler_job("RobustScaler", ("center_", "scale_")),
    "roc-auc": make_job(
        make_auc("dmlstats"),
        make_auc("sklearn"),
        {"scikit-learn": make_auc("sklearn")},
        prepare=lambda data: JobInput(data.X, data.y > data.y.mean()),
        shapes=("2Mx1", "2000x1"),
    ),
}
