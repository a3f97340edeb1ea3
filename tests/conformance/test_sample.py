"""The short form of `make conformance`."""

import re
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
@pytest.mark.timeout(900)  # It may be the first to compile the kernels of every estimator.
def test_a_sample_of_scikit_learns_tests_agrees_with_the_lists():
    process = subprocess.run(
        [sys.executable, "-m", "tests.conformance", "--sample=8"],
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stdout[-20_000:] + process.stderr
    assert int(re.search(r"^all +(\d+) of", process.stdout, re.MULTILINE)[1]) >= 50
