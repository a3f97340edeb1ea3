"""Short documents: vectorizers beside scikit-learn's, and a classifier on workers of 1 GiB."""

from argparse import Namespace
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pyarrow
import pyarrow.compute

from benchmarks import report
from benchmarks.cluster import get_worker_processes, measure_peak_memory, start_two_workers
from benchmarks.data import Shape
from benchmarks.implementations import import_object
from benchmarks.timing import TOLERANCE, measure_best_time, time_call

SPEEDUP, WORD_COUNT, ROWS_PER_FILE = 3, 100_000, 62_500
LATIN, CYRILLIC = "abcdefghijklmnopqrstuvwxyz", "абвгдежзиклмнопрстуфхцчшыэ"
# The class, its parameters and the alphabet of each job, which times `fit_transform`.
JOBS: dict[str, tuple[str, dict[str, Any], str]] = {
    "counts": ("CountVectorizer", {}, LATIN),
    "tf-idf": ("TfidfVectorizer", {}, LATIN),
    "tf-idf, Cyrillic": ("TfidfVectorizer", {}, CYRILLIC),
    "tf-idf, bigrams": (
        "TfidfVectorizer",
        {"ngram_range": (1, 2), "min_df": 2, "stop_words": "english"},
        LATIN,
    ),
    "hashing": ("HashingVectorizer", {}, LATIN),
}
# Each classifier gets 2²⁰ hashed columns.
CLASSIFIERS = "naive_bayes.MultinomialNB", "linear_model.LogisticRegression"


def draw_reviews(shape: Shape, alphabet: str = LATIN, seed: int = 0) -> pd.DataFrame:
    """Draw documents of about `shape.p` words, by Zipf's law, and a label that they predict."""
    population, rng = np.random.default_rng(0), np.random.default_rng([1, seed])
    letters = np.array([*alphabet])[population.integers(len(alphabet), size=(WORD_COUNT, 10))]
    letters[np.arange(10) >= population.integers(2, 11, (WORD_COUNT, 1))] = ""
    words, effects = letters.view("U10")[:, 0], population.standard_normal(WORD_COUNT)
    words[::9], words[4::9] = np.strings.capitalize(words[::9]), np.strings.add(words[4::9], ",")
    starts = np.append(0, rng.integers(1, 2 * shape.p, shape.n).cumsum())
    ranks = (WORD_COUNT ** rng.random(starts[-1])).astype(np.int64) - 1
    lists = pyarrow.ListArray.from_arrays(starts, pyarrow.array(words.tolist()).take(ranks))
    scores = np.add.reduceat(effects[ranks], starts[:-1]) + rng.standard_normal(shape.n)
    reviews = pd.Series(pyarrow.compute.binary_join(lists, " "), dtype="str")
    return pd.DataFrame({"review": reviews, "label": 1 * (scores > np.median(scores))})


def bind_job(library: str, name: str, documents: Any) -> Callable[[], Any]:
    class_name, parameters, _ = JOBS[name]
    cls = import_object(f"{library}.feature_extraction.text.{class_name}")
    return lambda: cls(**parameters).fit_transform(documents)


def measure_vectorizers(shape: Shape, repeats: int, names: list[str]) -> Iterator[report.Row]:
    for name in names:
        series = draw_reviews(shape, JOBS[name][2])["review"]
        documents = series.tolist()
        expected, peer_seconds = time_call(bind_job("sklearn", name, documents))
        for container, X in {"list": documents, "pandas": series}.items():
            call = bind_job("dmlstats", name, X)
            if not (error := abs(call() - expected).max()) <= TOLERANCE["float64"]:
                raise SystemExit(f"{name} is off by {error:.1e}.")
            seconds = measure_best_time(call, repeats)
            yield {
                "job": f"{name}, {shape}",
                "input": container,
                "ours": report.format_duration(seconds),
                "scikit-learn, on a list": report.format_duration(peer_seconds),
                "peer ÷ ours": report.format_ratio(peer_seconds, seconds),
            } | report.format_target_columns(seconds, peer_seconds / SPEEDUP)


def write_reviews(directory: str, shape: Shape) -> None:
    for index, start in enumerate(range(0, shape.n, ROWS_PER_FILE)):
        part = Shape(min(ROWS_PER_FILE, shape.n - start), shape.p)
        draw_reviews(part, seed=index).to_parquet(Path(directory, f"{index:04}.parquet"))


def fit_classifier(path: str, directory: str, scores: list[float]) -> None:
    from dmlstats.compose import make_column_transformer
    from dmlstats.feature_extraction.text import HashingVectorizer, TfidfTransformer
    from dmlstats.pipeline import make_pipeline

    columns = make_column_transformer(
        (HashingVectorizer(alternate_sign=False, norm=None), "review")
    )
    model = make_pipeline(columns, TfidfTransformer(), import_object(f"dmlstats.{path}")())
    reviews = dd.read_parquet(directory)
    scores.append(model.fit(reviews, "label").score(reviews, "label"))


def measure_classifiers(directory: str, paths: tuple[str, ...]) -> Iterator[report.Row]:
    for path in paths:
        with start_two_workers(memory_limit="1 GiB") as client:
            call = partial(fit_classifier, path, directory, scores := list[float]())
            workers = get_worker_processes(client)
            peak, seconds = time_call(partial(measure_peak_memory, workers, call, 0.05))
        yield {
            "classifier": path,
            "fit and score": report.format_duration(seconds),
            "accuracy": f"{scores[0]:.3f}",
            "peak of a worker": f"{peak / 2**20:.0f} MiB",
            "result": report.format_verdict(peak, 2**30),
        }


def run(options: Namespace) -> None:
    for shape in options.shape or [Shape.parse("1Mx12")]:
        caption = f"`fit_transform` of documents × words. The target is {SPEEDUP}× scikit-learn."
        report.print_table("Text", caption, measure_vectorizers(shape, options.repeats, [*JOBS]))
        caption = "TF-IDF of 2²⁰ hashed columns, from Parquet, on two new workers of 1 GiB."
        with TemporaryDirectory() as directory:
            write_reviews(directory, shape)
            rows = measure_classifiers(directory, CLASSIFIERS)
            report.print_table("Text to a classifier", caption, rows)
