import numpy as np
import pytest
from scipy import sparse

from dmlstats.devices import cpu_device
from dmlstats.devices.columns import Columns
from dmlstats.devices.csr_view import SparsePanel
from tests.devices.conftest import device  # noqa: F401  A fixture.
from tests.error_metrics import compute_relative_error


def to_sparse_panel(values):
    # A view that starts inside its arrays, as blocks are.
    return SparsePanel.from_scipy(sparse.csr_array(np.vstack([values[:1], values])))[
        len(values[:1]) :
    ]


DENSE = {
    "rows": lambda v: (v,),
    "columns": lambda v: (np.asfortranarray(v),),
    "panels": lambda v: (v[:, :1].astype(np.int16), v[:, 1:3].copy(), np.asfortranarray(v[:, 3:])),
}
SPARSE = {
    "sparse": lambda v: (to_sparse_panel(v),),
    "mixed": lambda v: (to_sparse_panel(v[:, :2]), v[:, 2:4], to_sparse_panel(v[:, 4:])),
}


def check_products(device, layout, shape, vector_count, dtype):  # noqa: F811
    rng = np.random.default_rng(0)
    values = (rng.integers(-9, 9, shape) * (rng.random(shape) < 0.4)).astype(dtype)
    panels = layout(values)
    columns = Columns(panels) if device.type == "cpu" else device.stage(Columns(panels))
    factors, weights = rng.standard_normal((shape[0], vector_count)), rng.random(shape[0])
    matrix, bias = rng.standard_normal((shape[1], vector_count)), rng.standard_normal(vector_count)
    for shift, weighted in (np.zeros(shape[1]), False), (rng.integers(-4, 4, shape[1]) / 4, True):
        table = values - shift
        device_factors = device.to_device(np.asarray(factors, order="F" if weighted else "C"))
        assert (
            compute_relative_error(
                device.multiply_transposed(columns, shift, device_factors), table.T @ factors
            )
            < 1e-13
        )
        expected = table.T @ ((table @ matrix + bias) * (weights[:, None] if weighted else 1))
        device_weights = device.to_device(weights) if weighted else None
        actual = device.compute_normal_product(
            columns, shift, device_weights, matrix.astype(dtype), bias
        )
        assert compute_relative_error(actual, expected) < 100 * np.finfo(dtype).eps
    indices = np.arange(0, shape[1], 3)
    selected = device.take_columns(columns, indices)
    assert np.array_equal(device.sample_rows(selected, shape[0]).T, values[:, indices])


@pytest.mark.parametrize("layout", DENSE)
@pytest.mark.parametrize(("shape", "vector_count"), [((3, 5), 1), ((37, 135), 3), ((21, 41), 18)])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_dense_products_match_numpy(device, layout, shape, vector_count, dtype):  # noqa: F811
    check_products(device, DENSE[layout], shape, vector_count, dtype)


@pytest.mark.parametrize("layout", DENSE | SPARSE)
@pytest.mark.parametrize("vector_count", [1, 2, 15])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_products_over_many_tiles_match_numpy(layout, vector_count, dtype):
    check_products(cpu_device(), (DENSE | SPARSE)[layout], (141, 1100), vector_count, dtype)


@pytest.mark.parametrize("layout", DENSE | SPARSE)
def test_no_rows_give_zeros(layout):
    columns, cpu = Columns((DENSE | SPARSE)[layout](np.zeros((0, 40)))), cpu_device()
    product = cpu.compute_normal_product(columns, np.ones(40), None, np.ones((40, 2)), np.ones(2))
    assert np.array_equal(product, np.zeros((40, 2)))
    assert np.array_equal(cpu.multiply_transposed(columns, np.ones(40), np.ones((0, 2))), product)


def test_a_matrix_beyond_the_caches_gives_the_same_products():
    check_products(cpu_device(), SPARSE["sparse"], (9, 30_000), 13, np.float32)
