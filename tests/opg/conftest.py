from contextlib import ExitStack
from functools import partial

import dask
import pytest

from dmlstats import opg
from tests.dask_clusters import get_running_workers, pause_worker, start_local_client
from tests.opg.matrices import check_formats


@pytest.fixture(scope="module")
def eight_workers():
    with start_local_client(8) as client:
        yield client


@pytest.fixture(scope="module", params=["no cluster", 1, 2, 3, 5, 8])
def run_on_ranks(request):
    """Return a function that runs `check(matrix_format)` on every rank, for each format."""
    size, scheduler = 1, None
    with ExitStack() as stack:
        if request.param != "no cluster":
            size, scheduler = request.param, request.getfixturevalue("eight_workers")
            for address in get_running_workers(scheduler)[size:]:
                stack.enter_context(pause_worker(scheduler, address))

        def run(check):
            with dask.config.set(scheduler=scheduler):
                assert len(opg.run(partial(check_formats, check))) == size

        yield run
