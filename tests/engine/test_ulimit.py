"""Memory checks follow the process's resource limits."""

import subprocess
import sys

import pytest

SCRIPT = """
import resource
import numpy as np, psutil
from dmlstats._engine.core.resources import get_spare_memory
from dmlstats.devices import cpu_device
from dmlstats.preprocessing import PolynomialFeatures

X = np.ones((200_000, 40))
model = PolynomialFeatures().fit(X)
model.transform(X[:10])
limit = psutil.Process().memory_info().{usage} + 2**29
resource.setrlimit(resource.{kind}, (limit, resource.getrlimit(resource.{kind})[1]))
np.ones(get_spare_memory(cpu_device()), np.uint8)
try:
    model.transform(X)
except ValueError as error:
    print(error)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux enforces these limits.")
@pytest.mark.parametrize(("kind", "usage"), [("RLIMIT_AS", "vms"), ("RLIMIT_DATA", "data")])
def test_a_result_beyond_the_ulimit_is_rejected_before_it_is_allocated(kind, usage):
    script = SCRIPT.format(kind=kind, usage=usage)
    output = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert "needs about 1.28 GiB of memory, but the limit of one process is" in output
