"""Statistics, estimators and opg on a GPU: a real one where there is one, or else the emulator."""

import pickle
import sys
import threading
from types import SimpleNamespace
from unittest import mock

import dask
import dask.array as da
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import decomposition

from dmlstats import devices, opg, stats
from dmlstats._engine.core import resources
from dmlstats._engine.dataset import Dataset
from dmlstats._engine.executors.block_scheduler import map_block_tasks
from dmlstats.decomposition import PCA
from dmlstats.devices import cpu_device, cuda_device, device_of
from dmlstats.linear_model import LinearRegression
from dmlstats.preprocessing import StandardScaler
from tests.devices.emulator import runtime
from tests.error_metrics import compute_relative_error, fit_reference_least_squares
from tests.gpus import DeviceTypes, get_working_device_types, to_host
from tests.input_formats import (
    ON_GPU,
    OnlyDLPack,
    compute_to_host,
    make_dask_array,
    make_frame,
    to_gpu,
    write_parquet,
)


@pytest.fixture
def table(rng):
    X = rng.normal(3, 2, (400, 6)) * np.arange(1, 7)
    return X, X @ np.arange(6.0) + rng.normal(size=400)


def select_device(device):
    return dask.config.set({"dmlstats.device": device})


@pytest.mark.parametrize("setting", ["auto", "cpu", "cuda"])
@pytest.mark.parametrize("storage_type", ["cpu", "cuda"])
def test_the_setting_selects_the_working_device_and_results_return_to_storage(
    cuda, table, storage_type, setting
):
    X, y = table
    weights, storage_device = (
        np.arange(len(X)) % 3,
        cuda if storage_type == "cuda" else cpu_device(),
    )
    device_input = [storage_device.to_device(array) for array in (X, y, weights)]
    with select_device(setting):
        assert get_working_device_types(device_input[0]) == {
            storage_type if setting == "auto" else setting
        }
        model = LinearRegression().fit(*device_input)
        predicted, scaled = (
            model.predict(device_input[0]),
            StandardScaler().fit_transform(device_input[0]),
        )
    coef, intercept = fit_reference_least_squares(X, y, weights)
    assert storage_device.holds(predicted)
    assert storage_device.holds(scaled)
    assert compute_relative_error(to_host(predicted), X @ coef + intercept) < 1e-9
    assert compute_relative_error(to_host(scaled), (X - X.mean(axis=0)) / X.std(axis=0)) < 1e-12


@pytest.mark.parametrize("name", ON_GPU)
def test_cupy_in_gives_cupy_out_and_a_model_for_the_host(cuda, table, name):
    X = table[0].astype(np.float32)
    device_input = ON_GPU[name](X, table[1], None)[0]
    model = PCA(2).fit(device_input)
    scores = model.transform(device_input)
    if dask.is_dask_collection(scores):
        assert cuda.holds(scores._meta)
        scores = scores.compute()
    assert cuda.holds(scores)
    assert scores.dtype == np.float32
    expected = decomposition.PCA(2, svd_solver="full").fit_transform(X.astype(float))
    assert compute_relative_error(to_host(scores), expected) < 1e-5
    assert type(model.components_) is type(stats.mean(device_input)) is np.ndarray
    assert b"cupy" not in pickle.dumps(model)
    assert b"emulator" not in pickle.dumps(model)


@pytest.mark.parametrize("dtype", ["int8", "uint16", "int64", "bool", "float16"])
def test_other_types_are_read_on_the_gpu(cuda, rng, dtype):
    X = rng.integers(0, 3, (50, 3)).astype(dtype)
    assert_allclose(stats.cov(to_gpu(X)), np.cov(X.astype(float).T), rtol=1e-12)


def test_missing_values_are_skipped_or_named_as_on_the_host(cuda, table):
    X, y = table
    X[::7, 2] = np.nan
    assert_allclose(stats.corr(to_gpu(X)), pd.DataFrame(X).corr(), atol=1e-12)
    with pytest.raises(ValueError, match="column 2 of X has missing values"):
        LinearRegression().fit(to_gpu(X), to_gpu(y))
    with pytest.raises(ValueError, match="Negative values in sample_weight"):
        StandardScaler().fit(to_gpu(X), sample_weight=to_gpu(-np.abs(y)))


def test_an_ill_conditioned_fit_takes_its_second_pass_on_the_gpu(cuda, recorded_passes):
    X = np.vander(np.linspace(0, 1, 200), 9)[:, :-1]
    y = np.sin(3 * X[:, -1])
    model = LinearRegression().fit(to_gpu(X), to_gpu(y), sample_weight=2.0)
    assert len(recorded_passes) == 2
    assert compute_relative_error(model.coef_, fit_reference_least_squares(X, y)[0]) < 1e-8


def test_data_on_two_devices_is_an_error_that_names_both(cuda, table):
    X, y = table
    message = r"X is on Device\(cuda:0\), but y is on Device\(cpu:0\)"
    for features in (to_gpu(X), ON_GPU["CuPy, Dask arrays"](X, y, None)[0]):
        with pytest.raises(ValueError, match=message):
            LinearRegression().fit(features, y)
    for function in (opg.mv_atb, opg.lstsq_eig):
        with pytest.raises(ValueError, match=r"A is on Device\(cuda:0\), .* on Device\(cpu:0\)"):
            opg.run(function, to_gpu(X), y)


@pytest.mark.parametrize("setting", ["auto", "cpu"])
def test_data_stays_on_a_gpu_that_is_not_the_current_one(emulated, table, setting):
    X, y = table
    second = cuda_device(1)
    device_input = second.to_device(X.astype(np.float16))
    X = X.astype(np.float16).astype(float)
    with select_device(setting):
        scaled = StandardScaler(with_std=False).fit_transform(device_input)
        centered = opg.run(lambda A: opg.mean_center(A, opg.mean(A)).parts[0], device_input)[0]
    for result in (scaled, centered):
        assert second.holds(result)
        assert_allclose(to_host(result), X - X.mean(axis=0), atol=1e-12)
    with pytest.raises(ValueError, match=r"Device\(cuda:1\), but y is on Device\(cuda:0\)"):
        LinearRegression().fit(device_input, to_gpu(y))


@pytest.mark.parametrize("setting", ["auto", "cpu"])
def test_each_threads_stream_waits_for_the_callers_stream(emulated, table, monkeypatch, setting):
    import cupy

    monkeypatch.setattr(runtime, "FREE_BYTES", 2**14)
    plan = emulated.plan_blocks(2)._replace(concurrency=3)
    for device in cpu_device(), emulated:
        monkeypatch.setattr(type(device), "plan_blocks", lambda *_, **__: plan)
    X, streams = table[0], {}

    def record_stream(block, _):
        streams[threading.get_ident()] = emulated.current_stream()
        return np.array(to_host(block.X.panels[0]))

    with cupy.cuda.Stream(non_blocking=True), select_device(setting):
        pending = cupy.asarray(X)  # Queued, and all NaN until something waits for this stream.
        block_tasks = Dataset.from_arguments(pending).reader.split_into_blocks([pending], None, 2)
        assert_array_equal(np.vstack(list(map_block_tasks(block_tasks, record_stream))), X)
    assert threading.get_ident() not in streams
    assert all(stream.is_non_blocking for stream in streams.values())
    assert len(set(streams.values())) == len(streams)


def test_dlpack_data_is_taken_in_stream_order_and_without_a_copy(cuda, table):
    import cupy

    with cupy.cuda.Stream(non_blocking=True):
        pending = cupy.asarray(table[0])
        assert Dataset.from_arguments(OnlyDLPack(pending)).tables[0].data.ptr == pending.data.ptr
        assert_allclose(stats.mean(OnlyDLPack(pending)), table[0].mean(axis=0), rtol=1e-13)


def test_pytorch_tensors_are_used_where_they_are(cuda, table):
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("PyTorch has no GPU.")
    with torch.cuda.stream(torch.cuda.Stream()):
        tensor = torch.as_tensor(table[0], device="cuda") * 2
        assert_allclose(stats.cov(tensor), np.cov(2 * table[0].T), rtol=1e-10)


def write_zarr(X, directory):
    zarr = pytest.importorskip("zarr")
    stored = zarr.create_array(
        directory / "X", shape=X.shape, chunks=(len(X) // 3, 4), dtype=X.dtype
    )
    stored[:] = X
    return da.from_zarr(stored)


HOST_TABLES = {
    "NumPy": lambda X, _: X,
    "Dask array": lambda X, _: make_dask_array([len(X) // 2] * 2, X),
    "Parquet": lambda X, directory: write_parquet(make_frame(X), directory, 3),
    "Zarr": write_zarr,
}


@pytest.mark.parametrize("kind", HOST_TABLES)
def test_host_tables_stream_through_less_gpu_memory_than_a_partition(
    emulated, rng, tmp_path, monkeypatch, kind
):
    X = rng.normal(3, 2, (24_000, 8))
    device_input, free_bytes = HOST_TABLES[kind](X, tmp_path), X.nbytes // 8
    monkeypatch.setattr(runtime, "FREE_BYTES", free_bytes)
    runtime.memory.peak = before = runtime.memory.used
    with select_device("cuda"), dask.config.set(scheduler="sync"):
        model = PCA(2).fit(device_input)
        scores = compute_to_host(model.transform(device_input))
    assert 0 < runtime.memory.peak - before < free_bytes
    assert (
        compute_relative_error(scores, decomposition.PCA(2, svd_solver="full").fit_transform(X))
        < 1e-9
    )


def test_a_resident_block_is_split_until_its_scratch_arrays_fit(emulated, rng, monkeypatch):
    X = rng.normal(size=(24_000, 8)).astype(np.float16)
    device_input, free_bytes = to_gpu(X), X.nbytes // 2
    monkeypatch.setattr(runtime, "FREE_BYTES", free_bytes)
    runtime.memory.peak = before = runtime.memory.used
    assert_allclose(stats.cov(device_input), np.cov(X.astype(float).T), atol=1e-12)
    assert 0 < runtime.memory.peak - before < free_bytes


def test_host_data_goes_through_the_gpu_only_on_a_dask_cuda_worker(cuda):
    def get_working_devices(*modules):
        plugins = {name: type("Plugin", (), {"__module__": name})() for name in modules}
        worker = SimpleNamespace(plugins=plugins)
        with mock.patch.object(resources, "get_current_worker", return_value=worker):
            return [
                resources.select_working_device(cpu_device(), table_values)
                for table_values in ("auto", "cpu")
            ]

    assert get_working_devices("distributed.shuffle", "dask_cuda.plugins") == [cuda, cpu_device()]
    assert get_working_devices("distributed.shuffle") == [cpu_device()] * 2


@pytest.mark.parametrize("kind", HOST_TABLES)
def test_the_callers_setting_sends_host_partitions_through_the_workers_gpus(
    on_gpu_cluster, table, tmp_path, kind
):
    X = table[0]
    lazy = HOST_TABLES[kind](X, tmp_path)
    assert get_working_device_types(lazy) == {"cpu"}
    with select_device("cuda"):
        for device_input in (lazy, lazy.persist()) if dask.is_dask_collection(lazy) else ():
            assert get_working_device_types(device_input) == {"cuda"}
            assert_allclose(stats.cov(device_input), np.cov(X.T), rtol=1e-10)
        device_types = opg.run(
            lambda A: opg._passes.compute_summary(A, DeviceTypes.from_block).types, lazy
        )
    assert device_types == [{"cuda"}] * 2


def call_all_opg_functions(A, b, Y):
    U, S, Vt = opg.svd_eig(A)
    centered, noise = opg.mean_center(A, opg.mean(A)), opg.allocate(A.descriptor, A.dtype)
    opg.randomize(noise, seed=0)
    opg.mean_add(noise, np.arange(6), out=noise)
    opg.mean_add(noise, np.arange(6), out=opg.Matrix(list(noise.parts), A.descriptor, A.dtype))
    matrices = [U, centered, noise, opg.gemm(A, Y), opg.multiply(A, b, axis=0)]
    matrices += [opg.divide_skip_zero(A, np.arange(6), return_zero=True)]
    device_types = {device_of(part).type for M in matrices for part in M.parts}
    replicated = [S, Vt, opg.var(A), opg.cov(A), opg.mm_ata(A), opg.mv_atb(A, b), opg.col_norm2(A)]
    replicated += [opg.lstsq_eig(A, b), opg.mean_squared_error(A, centered), opg.eig_dc(Y)[0]]
    replicated += [opg.all_gather(noise)]
    opg.deallocate(matrices.pop(2))
    return device_types, matrices, replicated


@pytest.mark.parametrize("where", ["cuda", "on_gpu_cluster"])
def test_opg_gives_on_a_gpu_what_it_gives_on_the_host(request, table, where):
    tables = [
        da.from_array(table_values, (len(table_values) // 2, -1)[: table_values.ndim])
        for table_values in (*table, np.cov(table[0].T))
    ]
    ((_, expected_matrices, expected),) = opg.run(call_all_opg_functions, *tables)
    request.getfixturevalue(where)
    device_input = [
        table_values.map_blocks(to_gpu, meta=to_gpu(table_values._meta)) for table_values in tables
    ]
    results = opg.run(call_all_opg_functions, *device_input)
    assert set().union(*(device_types for device_types, _, _ in results)) == {"cuda"}
    _, matrices, replicated = results[-1]
    assert all(cuda_device(0).holds(M._meta) for M in matrices)
    for actual, expected_value in zip(
        matrices + replicated, expected_matrices + expected, strict=True
    ):
        assert (
            compute_relative_error(compute_to_host(actual), compute_to_host(expected_value)) < 1e-9
        )


def test_a_single_rank_keeps_arrays_on_the_gpu_without_nccl(cuda):
    def exchange(A):
        comm, x = A.comm, A.parts[0]
        handles = comm.allreduce(x), comm.broadcast(OnlyDLPack(x)), comm.allgather(x)
        return [work.wait() for work in handles]

    X = np.arange(80_000.0).reshape(-1, 2)
    with mock.patch("cupy.cuda.nccl.available", False):
        (results,) = opg.run(exchange, to_gpu(np.asfortranarray(X)))
    for result, expected in zip(results, (X, X, X[None]), strict=True):
        assert cuda.holds(result)
        assert_array_equal(to_host(result), expected, strict=True)


def test_requesting_cuda_without_cupy_names_the_package_to_install(table, monkeypatch):
    X, y = table
    model = LinearRegression().fit(X, y)
    before = pickle.dumps(model)
    monkeypatch.setitem(sys.modules, "cupy", None)
    monkeypatch.delitem(devices._devices, ("cuda", 0), raising=False)
    calls = [
        lambda: model.fit(X, -y),
        lambda: model.predict(X),
        lambda: stats.mean(make_dask_array((100, 300), X)),
        lambda: opg.run(opg.mean, X),
    ]
    for call in calls:
        with (
            select_device("cuda"),
            pytest.raises(ImportError, match=r"needs CuPy.*dmlstats\[cuda13\]"),
        ):
            call()
    assert pickle.dumps(model) == before
