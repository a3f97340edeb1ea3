"""The CPU's fast paths: in-place reads of long contiguous spans, and vectors of every size."""

import os
import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose

from dmlstats.devices import cpu_device
from dmlstats.devices.columns import Columns
from dmlstats.devices.cpu.codegen import jit
from tests.error_metrics import compute_relative_error

LAYOUTS = {
    "rows": lambda X: (X,),
    "columns": lambda X: (np.asfortranarray(X),),
    "separate": lambda X: tuple(
        X[:, [j]].astype("f8" if j % 2 else "f4") for j in range(X.shape[1])
    ),
    "rows and a column": lambda X: (X[:, :-1].copy(), X[:, -1:].copy()),
    "strided": lambda X: (np.hstack([X, X])[:, : X.shape[1]],),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("shape", [(4099, 2), (8193, 7), (20_003, 19), (4101, 301)])
def test_long_tables_match_numpy(layout, dtype, shape, rng):
    device, p = cpu_device(), shape[1]
    X = rng.normal(size=shape).astype("f4").astype(dtype)
    shift, factors, bias = rng.normal(size=(3, p)).astype("f4").astype(float)
    for non_finite in (None, np.inf, np.nan):
        X[-2, -1] = non_finite or 0
        columns, shifted = Columns(LAYOUTS[layout](X)), X - shift
        missing = np.isnan(shifted).sum(axis=0)
        sums = [len(X) - missing, np.nansum(shifted, 0), np.nansum(shifted**2, 0), missing]
        assert_allclose(device.compute_shifted_sums(columns, shift, None), sums, rtol=1e-11)
        for order in "CF":
            out = np.empty((len(X) + 2, p), order=order)[1:-1]
            assert device.apply_affine(columns, shift, factors, bias, out) == (non_finite == np.inf)
            assert_allclose(out, shifted * factors + bias, atol=1e-13)
        out = np.empty((len(X), 1))
        assert device.apply_affine(columns, shift, factors[:, None], bias[:1], out) == bool(
            non_finite
        )
        assert_allclose(out[:, 0], shifted @ factors + bias[0], atol=1e-12)


@pytest.mark.parametrize(("dtype", "tolerance"), [("f4", 2e-6), ("f8", 1e-13)])
@pytest.mark.parametrize("column_count", [382, 383, 500])
def test_wide_products_match_numpy(dtype, tolerance, column_count, rng):
    X, weights = rng.normal(size=(1300, column_count)).astype(dtype), rng.random(1300)
    design = np.column_stack([X - np.float64(0.5), np.ones(1300)])
    gram, squared_increments = cpu_device().compute_shifted_gram(
        Columns((X,)), np.full(column_count, 0.5), weights, X.dtype
    )
    assert compute_relative_error(gram, design.T * weights @ design) < tolerance
    assert (squared_increments >= gram.diagonal()[:-1] ** 2 / 11).all()


CHECK_VECTORS = """
import sys
import numpy as np
from dmlstats.devices.cpu.codegen import jit
jit.VECTOR_BYTES, jit.VECTOR_REGISTERS = map(int, sys.argv[1:])
from dmlstats.decomposition import PCA
X = (np.random.default_rng(0).normal(size=(5003, 103)) * 0.9 ** np.arange(103)).astype("f4")
values, vectors = np.linalg.eigh(np.cov(X.T))
model = PCA(7).fit(X)
np.testing.assert_allclose(model.explained_variance_, values[:-8:-1], rtol=1e-6)
expected = (X - X.mean(axis=0, dtype=float)) @ vectors[:, :-8:-1]
np.testing.assert_allclose(abs(model.transform(X)), abs(expected), atol=1e-5)
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    "registers", [("64", "32"), ("32", "16"), ("16", "32")], ids=["AVX-512", "AVX2", "NEON"]
)
def test_kernels_are_correct_for_every_vector_size(registers, tmp_path):
    if registers == (str(jit.VECTOR_BYTES), str(jit.VECTOR_REGISTERS)):
        pytest.skip("Every other test runs at this machine's vector size.")
    environment = {**os.environ, "NUMBA_CACHE_DIR": str(tmp_path)}
    subprocess.run([sys.executable, "-c", CHECK_VECTORS, *registers], env=environment, check=True)
