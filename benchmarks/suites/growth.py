"""How time and memory grow with the rows and with the partitions, in workers of 1 GiB."""

import re
from argparse import Namespace
from collections.abc import Callable, Iterator
from functools import partial
from itertools import cycle, islice
from time import perf_counter, process_time
from typing import Any, NamedTuple

import dask.array as da
import numpy as np
import psutil

from benchmarks import report
from benchmarks.cluster import get_worker_processes, measure_peak_memory, start_two_workers
from dmlstats.cluster import DBSCAN, KMeans
from dmlstats.ensemble import HistGradientBoostingRegressor, IsolationForest, RandomForestRegressor
from dmlstats.feature_extraction.text import TfidfVectorizer
from dmlstats.linear_model import LinearRegression, LogisticRegression
from dmlstats.mixture import GaussianMixture

N_FEATURES = 63
ROW_BYTES = 8 * (N_FEATURES + 1)
PARTITION_ROWS = 50_000
COEF = np.linspace(-1, 1, N_FEATURES)
WORDS = np.array([f"word{index} " for index in range(1000)], object)
REPORTED_FIT_COUNTS = 20, 250, 500, 750, 1000, 1500, 2000
CAPTION = (
    f"Lazily generated float64 rows of {N_FEATURES} features, on two one-thread workers of 1 GiB. "
    "Peak memory is the larger worker's. The client's process also runs the scheduler; its CPU "
    "time is given as a share of the workers'. Each fit's coefficients are checked."
)


class Usage(NamedTuple):
    seconds: float
    peak: int
    client_cpu: float
    worker_cpu: float


def _generate(n_rows: int, block_id: tuple[int, int]) -> np.ndarray:
    rng = np.random.Generator(np.random.SFC64(block_id[0]))
    table = rng.random((n_rows, N_FEATURES + 1))
    table[:, -1] += table[:, :-1] @ COEF  # Uniform noise.
    return table


def _create_table(n_partitions: int, n_rows: int) -> tuple[Any, Any]:
    chunks = ((n_rows,) * n_partitions, (N_FEATURES + 1,))
    generate = lambda block_id: _generate(n_rows, block_id)  # noqa: E731
    table = da.map_blocks(generate, chunks=chunks, meta=np.empty((0, 0)))
    return table[:, :-1], table[:, -1]


def _check_result(name: str, is_correct: Any) -> None:
    if not is_correct:
        raise RuntimeError(f"{name} gave a wrong result.")


def _fit_least_squares(X: Any, y: Any) -> None:
    # The noise has the features' variance, so a coefficient's standard error is 1/√n.
    error = np.abs(LinearRegression().fit(X, y).coef_ - COEF).max()
    _check_result("Least squares", error < 6 / np.sqrt(len(X)))


def _fit_logistic(X: Any, y: Any) -> None:
    coef = LogisticRegression().fit(X, y > 0.5).coef_[0]
    _check_result("Logistic regression", np.corrcoef(coef, COEF)[0, 1] > 0.999)


def _fit_kmeans(X: Any, _: Any) -> None:
    start = 0.5 + np.outer([-0.1, 0.1], np.eye(N_FEATURES)[0])
    centers = KMeans(2, init=start, max_iter=3).fit(X).cluster_centers_
    _check_result("KMeans", np.abs(centers[:, 0] - [0.25, 0.75]).max() < 0.01)


def _fit_boosting(X: Any, y: Any) -> None:
    # The first trees split the features with the largest coefficients.
    importances = HistGradientBoostingRegressor(max_iter=3).fit(X, y).feature_importances_
    _check_result("Gradient boosting", importances @ np.abs(COEF) > 0.85)


def _fit_dbscan(X: Any, _: Any) -> None:
    """Cluster the first two columns, in which a row has 20 neighbors on average."""
    labels = DBSCAN(np.sqrt(20 / np.pi / len(X))).fit_predict(X[:, :2])
    _check_result("DBSCAN", (labels == 0).mean().compute() > 0.9999)


def _fit_mixture(X: Any, _: Any) -> None:
    means, precisions = 0.5 + np.outer([-0.25, 0.25], np.eye(N_FEATURES)[0]), np.full(2, 12.0)
    start = {"weights_init": [0.5, 0.5], "means_init": means, "precisions_init": precisions}
    model = GaussianMixture(2, covariance_type="spherical", tol=1, **start).fit(X)
    # The first column is split symmetrically, and the others keep the variance 1/12.
    is_symmetric = abs(model.means_[:, 0].sum() - 1) < 0.01 < np.ptp(model.means_[:, 0])
    _check_result("Mixture", is_symmetric and np.allclose(model.precisions_, 12, rtol=0.02))


def _fit_random_forest(X: Any, y: Any) -> None:
    # Each level explains about 3 % of the variance.
    model = RandomForestRegressor(2, max_depth=4, max_features=8, random_state=0).fit(X, y)
    held_out = _generate(10_000, (2**31, 0))
    _check_result("The random forest", model.score(held_out[:, :-1], held_out[:, -1]) > 0.08)


def _fit_isolation_forest(X: Any, _: Any) -> None:
    center_and_corner = np.outer([0.5, 1], np.ones(N_FEATURES))
    labels = IsolationForest(random_state=0).fit(X).predict(center_and_corner)
    _check_result("The isolation forest", labels.tolist() == [1, -1])


def _convert_to_documents(block: np.ndarray) -> np.ndarray:
    return WORDS[(len(WORDS) * block).astype(np.int64)].sum(axis=1)


def _fit_tfidf(X: Any, _: Any) -> None:
    """Each of the first three columns selects one word of the row's document."""
    documents = X[:, :3].map_blocks(_convert_to_documents, drop_axis=1, meta=WORDS[:0])
    idf = TfidfVectorizer().fit(documents).idf_
    expected = 1 - np.log(1 - (1 - 1 / len(WORDS)) ** 3)
    _check_result("TF-IDF", len(idf) == len(WORDS) and np.abs(idf - expected).max() < 0.2)


def _measure(client: Any, function: Callable[[], None]) -> Usage:
    workers = get_worker_processes(client)

    def read_clocks() -> np.ndarray:
        return np.array(
            [perf_counter(), process_time(), sum(sum(w.cpu_times()[:2]) for w in workers)]
        )

    before = read_clocks()
    peak = measure_peak_memory(workers, function, interval=0.02)
    seconds, client_cpu, worker_cpu = read_clocks() - before
    return Usage(seconds, peak, client_cpu, worker_cpu)


def run(options: Namespace) -> None:
    report.print_table("Growth", CAPTION, _measure_rows(options.growth_gigabytes, options.call))
    caption = "Resident memory of each process, as small fits of four models repeat."
    if re.search(options.call, "repeated fits"):
        report.print_table("Repeated fits", caption, _measure_repeated_fits())


def _measure_repeated_fits() -> Iterator[report.Row]:
    models = [
        LinearRegression(),
        LogisticRegression(),
        KMeans(2, max_iter=2),
        HistGradientBoostingRegressor(max_iter=1, max_depth=2),
    ]
    with start_two_workers() as client:
        X, y = _create_table(4, 250)
        X, y = client.persist([X, y > 0.5])
        processes = [psutil.Process(), *get_worker_processes(client)]
        for fit_count, model in enumerate(islice(cycle(models), REPORTED_FIT_COUNTS[-1]), 1):
            model.fit(X, y)
            if fit_count in REPORTED_FIT_COUNTS:
                sizes = (f"{process.memory_info().rss / 2**20:.0f} MiB" for process in processes)
                names = "client and scheduler", "first worker", "second worker"
                yield {"fits": f"{fit_count:,}", **dict(zip(names, sizes, strict=True))}


def _measure_rows(gigabytes: float, pattern: str) -> Iterator[report.Row]:
    max_partition_count = round(gigabytes * 1e9 / ROW_BYTES / PARTITION_ROWS / 10) * 10
    four_times_memory = round(8 * 2**30 / ROW_BYTES / PARTITION_ROWS)
    tenth_and_whole = [four_times_memory // 10, four_times_memory]
    runs = [
        (
            "least squares",
            _fit_least_squares,
            [max_partition_count // 10, max_partition_count],
            PARTITION_ROWS,
        ),
        ("least squares", _fit_least_squares, [2_000, 20_000], 2_000),
        ("boosting, 3 trees", _fit_boosting, tenth_and_whole, PARTITION_ROWS),
        ("logistic", _fit_logistic, [four_times_memory], PARTITION_ROWS),
        ("mixture, 2 steps", _fit_mixture, tenth_and_whole, PARTITION_ROWS),
        ("random forest, 2 trees", _fit_random_forest, tenth_and_whole, PARTITION_ROWS),
        ("isolation forest", _fit_isolation_forest, tenth_and_whole, PARTITION_ROWS),
        ("k-means, 3 steps", _fit_kmeans, [four_times_memory], PARTITION_ROWS),
        ("TF-IDF of 3 words", _fit_tfidf, tenth_and_whole, PARTITION_ROWS),
        ("DBSCAN on 2 columns", _fit_dbscan, [40, 400], PARTITION_ROWS),
    ]
    for name, fit, partition_counts, n_rows in runs:
        if not re.search(pattern, name):
            continue
        with start_two_workers(memory_limit="1 GiB") as client:
            for _ in range(2):  # Compiles and loads the kernels on both workers.
                fit(*_create_table(8, PARTITION_ROWS))
            previous_usage = None
            for partition_count in partition_counts:
                usage = _measure(client, partial(fit, *_create_table(partition_count, n_rows)))
                yield {
                    "fit": name,
                    "input": f"{partition_count * n_rows * ROW_BYTES / 1e9:.1f} GB "
                    f"in {partition_count:,} partitions",
                    "time": report.format_duration(usage.seconds),
                    "÷ the tenth": report.format_ratio(usage.seconds, previous_usage.seconds)
                    if previous_usage
                    else "",
                    "peak": f"{usage.peak / 2**20:.0f} MiB",
                    "client and scheduler": f"{usage.client_cpu / usage.worker_cpu:.0%}",
                }
                previous_usage = usage
