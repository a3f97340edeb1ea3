"""Forests, and predictions of trees. Results are compared by scores or by quantiles."""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from benchmarks.data import JobInput, Shape, draw
from benchmarks.implementations import make_fit, make_intelex_peer, make_supervised_fit
from benchmarks.job import Implementation, Job

TREE_COUNT, HELD_OUT_ROWS = 20, 20_000
SHAPES = ("300kx28", "10kx28")
# Two forests of so few trees differ by sampling noise.
TOLERANCE = 0.02


@cache
def draw_held_out_rows(column_count: int) -> JobInput:
    return draw(Shape(HELD_OUT_ROWS, column_count), "float32", part_index=1)


def convert_to_classes(data: JobInput) -> JobInput:
    median = np.median(draw_held_out_rows(data.X.shape[1]).y)
    return JobInput(data.X, (data.y > median).astype(np.int32))


def make_forest_job(name: str, prepare: Callable[[JobInput], JobInput], depth: int | None) -> Job:
    def make_implementation(library: str) -> Implementation:
        parameters = {"n_estimators": TREE_COUNT, "max_depth": depth, "n_jobs": -1}
        return make_supervised_fit(f"{library}.ensemble.{name}", random_state=0, **parameters)

    def compute_score(model: Any) -> NDArray:
        return np.array(model.score(*prepare(draw_held_out_rows(model.n_features_in_))))

    return Job(
        make_implementation("dmlstats"),
        {
            "scikit-learn": make_implementation("sklearn"),
            **make_intelex_peer(make_implementation("sklearnex")),
        },
        operations=lambda shape: 0,
        exact=make_implementation("sklearn"),
        prepare=prepare,
        tolerance=TOLERANCE,
        shapes=SHAPES,
        extract_values=compute_score,
    )


def make_isolation_fit(library: str) -> Implementation:
    return make_fit(f"{library}.ensemble.IsolationForest", contamination=0.05, random_state=0)


JOBS = {
    f"forest-{kind}{suffix}": make_forest_job(name, prepare, depth)
    for kind, name, prepare in [
        ("classifier", "RandomForestClassifier", convert_to_classes),
        ("regressor", "RandomForestRegressor", lambda data: data),
    ]
    for suffix, depth in [("-12", 12), ("", None)]
} | {
    "isolation-forest": Job(
        make_isolation_fit("dmlstats"),
        {"scikit-learn": make_isolation_fit("sklearn")},
        operations=lambda shape: 0,
        exact=make_isolation_fit("sklearn"),
        tolerance=TOLERANCE,
        shapes=SHAPES,
        extract_values=lambda model: np.array(model.offset_),
    )
}


def make_prediction_job(job: Job) -> Job:
    """Time only `predict`, and compare the deciles of the predictions with scikit-learn's."""
    return job.for_method(
        "predict",
        exact=lambda data: job.bind(job.peers["scikit-learn"], data.head())().predict(data.X),
        extract_values=lambda predictions: np.quantile(predictions, np.arange(1, 10) / 10),
        shapes=("1Mx28",),
    )


JOBS["forest-predict"] = make_prediction_job(JOBS["forest-regressor-12"])
JOBS["boosting-predict"] = make_prediction_job(
    Job(
        make_supervised_fit(
            "dmlstats.ensemble.HistGradientBoostingRegressor", early_stopping=False
        ),
        {
            "scikit-learn": make_supervised_fit(
                "sklearn.ensemble.HistGradientBoostingRegressor", early_stopping=False
            ),
            "XGBoost": make_supervised_fit(
                "xgboost.XGBRegressor", max_leaves=31, max_depth=0, grow_policy="lossguide"
            ),
            "LightGBM": make_supervised_fit("lightgbm.LGBMRegressor", verbose=-1),
        },
        operations=lambda shape: 0,
        tolerance=TOLERANCE,
    )
)
