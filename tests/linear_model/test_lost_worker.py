"""A fit gives the same result if a worker dies between its iterations."""

import os
from functools import partial

import numpy as np
from numpy.testing import assert_allclose

from dmlstats._solvers.glm import warm_start
from dmlstats.cluster import KMeans
from dmlstats.linear_model import LogisticRegression
from tests.dask_clusters import start_local_client, use_client
from tests.input_formats import make_dask_frame, make_frame
from tests.linear_model.glm_problems import draw_classes, make_features


def exit_worker_once(algorithm, marker_path, test_pid, rows, **options):
    """Run an algorithm, but end the first process that gets past its third pass."""
    warm_start._MAX_UNSAMPLED_ELEMENTS = 0  # Only this test uses the worker.
    generator, summaries = algorithm(rows, **options), None
    for n_passes in range(1000):
        if n_passes == 3 and not marker_path.exists():
            marker_path.touch()
            assert os.getpid() != test_pid
            os._exit(1)
        try:
            requests = generator.send(summaries)
        except StopIteration as stop:
            return stop.value
        summaries = yield requests
    raise AssertionError("The algorithm does not end.")


def test_logistic_regression_and_kmeans_survive_a_lost_worker(rng, tmp_path, monkeypatch):
    X = make_features(rng, 2000, 3)
    frame = make_frame(X).assign(y=draw_classes(rng, X))
    lazy, columns = make_dask_frame([500] * 4, frame), ["c0", "c1", "c2"]
    cases = [(LogisticRegression(), "coef_"), (KMeans(3, init=X[:3]), "cluster_centers_")]
    with start_local_client(3) as client, use_client(client):
        for model, attribute in cases:
            expected = np.copy(getattr(model.fit(X, frame["y"]), attribute))
            marker_path, build_original = tmp_path / attribute, type(model)._build_fit_algorithm

            def build_exiting_algorithm(
                self, data, build_original=build_original, marker_path=marker_path
            ):
                algorithm = build_original(self, data)
                wrapper = partial(exit_worker_once, algorithm, marker_path, os.getpid())
                wrapper.n_init = getattr(algorithm, "n_init", None)  # KMeans.fit reads it.
                return wrapper

            monkeypatch.setattr(type(model), "_build_fit_algorithm", build_exiting_algorithm)
            assert_allclose(getattr(model.fit(lazy[columns], lazy["y"]), attribute), expected, 1e-4)
            assert marker_path.exists()
