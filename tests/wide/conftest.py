import numpy as np
import pytest

from dmlstats.devices.cpu.threads import limit_blas_to_one_thread
from tests.wide.tables import TABLES


@pytest.fixture(autouse=True)
def one_blas_thread():
    """Small references are quicker without threads, above all on a busy machine."""
    with limit_blas_to_one_thread():
        yield


@pytest.fixture
def low_width_threshold(monkeypatch):
    """Make tables of over 40 columns wide, in this process, so that exact references are cheap."""
    for module in (
        "decomposition.pca",
        "linear.least_squares",
        "linear.elastic_net",
        "linear.elastic_net_cv",
        "linear.ridge_cv",
        "linear.direct_least_squares",
    ):
        monkeypatch.setattr(
            f"dmlstats._solvers.{module}.is_wide", lambda rows, *_: rows.n_features > 40
        )
    monkeypatch.setattr("dmlstats._solvers.linear.elastic_net._INITIAL_WORKING_SET_SIZE", 8)


@pytest.fixture(params=TABLES)
def table(request, low_width_threshold):
    return TABLES[request.param](np.float64)
