"""Each call of the GPU benchmark on CuPy input, against its float64 formula."""

import pytest

from benchmarks.suites.gpu_catalog import JOBS_BY_NAME
from benchmarks.suites.gpu_libraries import CuPy
from benchmarks.suites.gpu_measurement import Trial

# A job that times one pass makes the same call as another job.
NAMES = [name for name, job in JOBS_BY_NAME.items() if not job.pass_statistic]


@pytest.mark.parametrize("name", NAMES)
def test_a_public_call_matches_its_formula(cuda, name):
    job = JOBS_BY_NAME[name]
    # On the fewest rows, where a tie within rounding is unlikely.
    trial = Trial(job, table_bytes=0)
    answer = job.get_answer(trial.call_dmlstats())
    assert cuda.holds(answer) or not job.is_per_row
    error = trial.compute_error(trial.sample_answer(answer), trial.compute_reference(CuPy()))
    assert error <= job.get_tolerance()
