"""The sweep's calls of feature extraction. The text suite has realistic documents."""

from collections.abc import Iterator
from typing import Any

from benchmarks.suites.sweep_call import Call
from benchmarks.suites.sweep_estimators import make_calls

HASHED = {"n_features": 1024}  # Results are compared as dense arrays.


def make_text_calls(name: str, fitted: str, **fields: Any) -> Iterator[Call]:
    fields |= {"cases": ("base", "small", "pandas", "Parquet"), "columns": 6, "row_divisor": 8}
    return make_calls(f"feature_extraction.text.{name}", fitted, ("documents",), **fields)


def drop_fit(calls: Iterator[Call]) -> Iterator[Call]:
    """A hasher's fit does no work on data."""
    return (call for call in calls if not call.name.endswith(".fit"))


CALLS = [
    *make_text_calls(
        "CountVectorizer",
        "vocabulary_",
        fit={"extract_values": lambda model: model.get_feature_names_out()},
    ),
    *make_text_calls("TfidfVectorizer", "idf_"),
    *drop_fit(make_text_calls("HashingVectorizer", "n_features", parameters=HASHED)),
    *make_calls(
        "feature_extraction.text.TfidfTransformer",
        "idf_",
        ("counts",),
        cases=("base", "small", "pandas", "persisted"),
    ),
    *drop_fit(
        make_calls(
            "feature_extraction.FeatureHasher",
            "n_features",
            ("samples",),
            HASHED,
            columns=6,
            row_divisor=8,
            cases=("base", "small"),
        )
    ),
]
