import gc
import json
import os
from pathlib import Path

import dask
import numpy as np
import pytest
from hypothesis import settings

import dmlstats
from dmlstats import datasets
from dmlstats._engine.executors import local_pass
from dmlstats._solvers.statistics import ranking
from tests.dask_clusters import start_local_client
from tests.devices.conftest import cuda, emulated  # noqa: F401  Fixtures for all test directories.
from tests.gpus import share_gpu
from tests.input_formats import (
    DEFAULT_INPUT_FORMATS,
    INPUT_FORMATS,
    ON_CLUSTER,
    ON_GPU,
    ON_GPU_CLUSTER,
    InputFormat,
)

# For this process, and for those that it starts.
dask.config.set({"dmlstats.background-compilation": False})
os.environ["DASK_DMLSTATS__BACKGROUND_COMPILATION"] = "False"

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")

NIST = Path(__file__).parents[2] / "shared" / "data" / "nist"


def pytest_collection_finish():
    gc.freeze()  # Each full garbage collection would visit all modules and collected tests again.


@pytest.fixture(scope="session")
def two_workers():
    with start_local_client(2) as client:
        yield client


@pytest.fixture
def on_cluster(two_workers):
    """Make Dask compute and persist on two worker processes."""
    with dask.config.set(scheduler=two_workers), two_workers.as_current():
        yield two_workers


@pytest.fixture
def on_gpu_cluster(cuda, on_cluster, tmp_path_factory):  # noqa: F811
    """As `on_cluster`, with a real or emulated GPU here and on the workers."""
    share_gpu(on_cluster, tmp_path_factory)
    return on_cluster


@pytest.fixture(params=DEFAULT_INPUT_FORMATS)
def input_format(request, tmp_path):
    """Run a test once for each input format. `input_format(X)` or `input_format(X, y)` converts."""
    formats_by_fixture = {
        "on_cluster": ON_CLUSTER,
        "cuda": ON_GPU,
        "on_gpu_cluster": ON_GPU_CLUSTER,
    }
    for fixture, formats in formats_by_fixture.items():
        if request.param in formats:
            request.getfixturevalue(fixture)
    return InputFormat(INPUT_FORMATS[request.param], tmp_path)


@pytest.fixture(scope="session", params=["boston", "breast_cancer", "diabetes", "digits"])
def dataset(request):
    X, y = getattr(datasets, f"load_{request.param}")(return_X_y=True)
    return np.ascontiguousarray(X, float), np.ascontiguousarray(y, float)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def recorded_passes(monkeypatch):
    """Collect the requests of each pass over in-memory data."""
    passes_requests = []

    run_pass = local_pass.PassRunner.run_pass

    def record_pass(runner, reader, get_partitions, requests, *arguments):
        if reader.is_in_memory:
            passes_requests.append(requests)
        return run_pass(runner, reader, get_partitions, requests, *arguments)

    monkeypatch.setattr(local_pass.PassRunner, "run_pass", record_pass)
    return passes_requests


@pytest.fixture(scope="session")
def nist():
    """Return a function that loads a NIST problem's table and its certified values."""
    if not NIST.is_dir():
        pytest.skip("NIST's reference data is not in ../shared/data")

    def load_problem(kind, name):
        certified = json.loads((NIST / kind / "certified.json").read_text())[name]
        return np.loadtxt(
            NIST / kind / f"{name}.csv", delimiter=",", skiprows=1, ndmin=2
        ), certified

    return load_problem


@pytest.fixture
def short_ranges(monkeypatch):
    """Make the ranking treat small collections as large ones, in several ranges and chunks."""
    monkeypatch.setattr(ranking, "MAX_GATHERED_VALUES", 0)
    monkeypatch.setattr(ranking, "SHUFFLED_RANGE_VALUES", 70)
    monkeypatch.setattr(ranking, "_CHUNK_VALUES", 16)
    monkeypatch.setattr(ranking, "_MIN_CHUNK_VALUES_PER_GROUP", 1)


@pytest.fixture
def two_threads():
    previous_count = dmlstats.get_num_threads()
    dmlstats.set_num_threads(2)
    yield
    dmlstats.set_num_threads(previous_count)
