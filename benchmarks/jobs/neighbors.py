"""Exact nearest neighbors. Each job indexes the rows and then answers queries."""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from benchmarks.data import JobInput, Shape, draw
from benchmarks.implementations import import_object, make_intelex_peer, with_float64_input
from benchmarks.job import Implementation, Job

K = 5
N_QUERIES = 5000
SHAPES = ("200kx64", "2000x20")


def count_queries(n_rows: int) -> int:
    return min(N_QUERIES, n_rows // 10)


def get_queries(X: Any) -> NDArray:
    """Return other rows of the same population. The warm-up draws them."""
    return _draw_queries(Shape(count_queries(len(X)), X.shape[1]), np.asarray(X[:1]).dtype.name)


@cache
def _draw_queries(shape: Shape, dtype: str) -> NDArray:
    # From float32, so that the float64 reference gets the same values.
    return draw(shape, "float32", part_index=1).X.astype(dtype)


def make_search(library: str, **parameters: Any) -> Implementation:
    def search(data: JobInput) -> NDArray:
        model = import_object(f"{library}.neighbors.NearestNeighbors")(n_neighbors=K, **parameters)
        return model.fit(data.X).kneighbors(get_queries(data.X))[0]

    return search


def make_faiss_search(cosine: bool) -> Implementation:
    def search(data: JobInput) -> NDArray:
        convert = np.array if cosine else np.asarray  # Rows are normalized in place.
        points, queries = (convert(X, np.float32, order="C") for X in (data.X, get_queries(data.X)))
        if not cosine:
            return np.sqrt(import_object("faiss.knn")(queries, points, K)[0])
        for X in (points, queries):
            import_object("faiss.normalize_L2")(X)
        return (
            1
            - import_object("faiss.knn")(
                queries, points, K, import_object("faiss.METRIC_INNER_PRODUCT")
            )[0]
        )

    return search


def make_radius_search(library: str) -> Implementation:
    def search(data: JobInput) -> NDArray:
        model = import_object(f"{library}.neighbors.NearestNeighbors")().fit(data.X)
        queries = get_queries(data.X)
        # A typical query has about 20 neighbors. The factor keeps rows off the boundary.
        radius = 1.001 * np.median(model.kneighbors(queries[:9], 20)[0][:, -1])
        return np.array([len(row) for row in model.radius_neighbors(queries, radius)[1]])

    return search


def make_prediction(library: str, name: str, method: str) -> Implementation:
    def predict(data: JobInput) -> NDArray:
        model = import_object(f"{library}.neighbors.{name}")(K).fit(*data)
        return getattr(model, method)(get_queries(data.X))

    return predict


def make_neighbors_job(
    make_implementation: Callable[[str], Implementation],
    peers: dict[str, Implementation],
    **fields: Any,
) -> Job:
    defaults = {"operations": lambda shape: 2 * shape.n * shape.p * count_queries(shape.n)}
    return Job(
        candidate=make_implementation("dmlstats"),
        peers={
            "scikit-learn": make_implementation("sklearn"),
            **make_intelex_peer(make_implementation("sklearnex")),
            **peers,
        },
        exact=with_float64_input(make_implementation("sklearn")),
        **(defaults | {"shapes": SHAPES} | fields),
    )


JOBS: dict[str, Job] = {
    "neighbors": make_neighbors_job(make_search, {"FAISS": make_faiss_search(cosine=False)}),
    "neighbors-cosine": make_neighbors_job(
        lambda library: make_search(library, metric="cosine"),
        {"FAISS": make_faiss_search(cosine=True)},
        shapes=("50kx64", "2000x20"),
    ),
    # A tree visits few of the pairs, so their arithmetic is no lower bound.
    "neighbors-few-columns": make_neighbors_job(
        make_search, {}, operations=lambda shape: 0, shapes=("200kx3", "200kx8", "2000x3")
    ),
    "neighbors-manhattan": make_neighbors_job(
        lambda library: make_search(library, p=1),
        {},
        operations=lambda shape: 0,
        shapes=("20kx64", "200kx3", "2000x20"),
    ),
    "neighbors-radius": make_neighbors_job(
        make_radius_search, {}, operations=lambda shape: 0, shapes=("50kx64", "200kx3", "2000x20")
    ),
    "neighbors-classify": make_neighbors_job(
        lambda library: make_prediction(library, "KNeighborsClassifier", "predict_proba"),
        {},
        prepare=lambda data: JobInput(data.X, np.digitize(data.y, np.quantile(data.y, [0.3, 0.6]))),
    ),
    "neighbors-regress": make_neighbors_job(
        lambda library: make_prediction(library, "KNeighborsRegressor", "predict"), {}
    ),
}
