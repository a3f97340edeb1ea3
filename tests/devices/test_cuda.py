"""CUDA-specific behavior: discovery, streams, staging and tiles."""

import mmap
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from dmlstats.devices import common_device, cuda_device
from dmlstats.devices.columns import Columns
from tests.devices import test_kernel_contracts as contracts
from tests.devices.emulator import runtime
from tests.devices.test_device import VALUES, Foreign
from tests.devices.test_kernel_contracts import F32, F64, Case, assert_gram_close, draw_values


def test_missing_cupy_is_reported_with_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    with pytest.raises(ImportError, match=r"CuPy, which is not installed.*dmlstats\[cuda13\]"):
        cuda_device(99)


@pytest.mark.parametrize(
    ("status", "message"), [(35, "needs NVIDIA's driver"), (100, "needs a GPU"), (999, "999")]
)
def test_a_missing_driver_or_gpu_is_named(emulated, monkeypatch, status, message):
    def fail():
        raise runtime.CUDARuntimeError(status)

    monkeypatch.setattr("cupy.cuda.runtime.getDeviceCount", fail)
    with pytest.raises(RuntimeError, match=message):
        cuda_device(99)


@pytest.mark.parametrize("index", [-1, 99])
def test_an_invalid_index_reports_the_gpu_count(cuda, index):
    with pytest.raises(ValueError, match=rf"no GPU {index}: this process sees \d"):
        cuda_device(index)


def test_each_thread_has_its_own_stream_while_active(cuda):
    def get_thread_stream():
        before = cuda.current_stream()
        with cuda.activate():
            stream = cuda.current_stream()
            with cuda.activate():
                assert cuda.current_stream() is stream
        assert cuda.current_stream() is before
        return stream

    with ThreadPoolExecutor(1) as pool:
        other = pool.submit(get_thread_stream).result()
    assert get_thread_stream() is get_thread_stream()
    assert get_thread_stream().ptr != other.ptr
    assert other.is_non_blocking


def test_activating_follows_the_threads_earlier_work(cuda):
    array = cuda.to_device(VALUES)
    with cuda.activate():
        np.testing.assert_array_equal(cuda.to_host(array), VALUES)


@pytest.mark.parametrize("ordering", ["none", "order_streams", "adopt", "timer"])
def test_another_streams_work_is_seen_only_once_ordered(emulated, ordering):
    producer, foreign = runtime.Stream(non_blocking=True), Foreign(emulated.allocate(1, F64))
    with producer:
        array = emulated.allocate(4, F64)
        emulated.zero(array)
    if ordering == "order_streams":
        emulated.order_streams(producer, emulated.current_stream())
    elif ordering == "adopt":

        def export(**keywords):
            with producer:
                return array.__dlpack__(**keywords)

        foreign.__dlpack__ = export
        array = emulated.adopt(foreign)
    elif ordering == "timer":
        with emulated.timer(), producer:
            emulated.zero(array)
        assert producer.finished == producer.queued
    assert (emulated.to_host(array) == 0).all() == (ordering != "none")


def test_freed_memory_waits_for_the_streams_work(emulated):
    emulated.synchronize()
    before = emulated.allocated_bytes
    emulated.current_stream().queue(lambda: None)
    emulated.free(emulated.allocate(10, F64))
    assert emulated.allocated_bytes == before + 80
    emulated.synchronize()
    assert emulated.allocated_bytes == before


def test_a_second_gpu_works_without_being_current(emulated):
    second = cuda_device(1)
    case = Case(second, VALUES, weighted=True)
    assert_gram_close(
        second.compute_shifted_gram(*case.arguments, F64)[0], case.compute_gram(), 1e-14
    )
    contracts.test_adam_follows_its_formula(second, F64)
    with pytest.raises(ValueError, match=r"X is on Device\(cuda:0\), but y is on Device\(cuda:1\)"):
        common_device({"X": emulated.to_device(VALUES), "y": case.weights})


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("shape", [(1000,), (300, 7), (3, 400), (5, 9, 30), (0, 3), ()])
def test_large_copies_alternate_between_the_pinned_buffers(cuda, monkeypatch, shape, order):
    monkeypatch.setattr("dmlstats.devices.cuda.staging._BUFFER_BYTES", 1000)
    values = np.array(draw_values(shape), order=order)
    source, downloaded = values.copy(order), np.empty(shape)

    def copy_round_trip():
        with cuda.activate():
            array = cuda.to_device(source)
            source[...] = 0
            cuda.copy(array, downloaded)

    with ThreadPoolExecutor(1) as pool:  # A new thread has new buffers.
        pool.submit(copy_round_trip).result()
    np.testing.assert_array_equal(downloaded, values)


@pytest.mark.parametrize("row_count", [0, 40, 300])
def test_a_frames_columns_share_transfers(cuda, monkeypatch, row_count):
    monkeypatch.setattr("dmlstats.devices.cuda.staging._BUFFER_BYTES", 1000)
    values = draw_values((row_count, 12))
    panels = [*np.hsplit(values[:, :7], 7), values[:, 7:8].astype(F32), values[:, 8:]]

    def stage_and_download():
        with cuda.activate():
            return list(map(cuda.to_host, cuda.stage(Columns(tuple(panels))).panels))

    with ThreadPoolExecutor(1) as pool:  # A new thread has new buffers.
        for actual, expected in zip(pool.submit(stage_and_download).result(), panels, strict=True):
            np.testing.assert_array_equal(actual, expected, strict=True)


def test_staging_does_not_wait_for_the_last_transfers(emulated):
    with emulated.activate():
        emulated.stage(Columns((VALUES,) * 5))
        stream = emulated.current_stream()
        assert stream.queued - stream.finished == 2


def test_an_ending_thread_keeps_its_pinned_buffers_until_they_are_sent(emulated):
    with ThreadPoolExecutor(1) as pool:
        array = pool.submit(emulated.to_device, VALUES).result()
    np.testing.assert_array_equal(array.values, VALUES)  # Read without waiting for the stream.


@pytest.mark.parametrize("dtype", ["int16", "float32"])
def test_nccl_temporaries_do_not_reuse_a_dropped_result_with_pending_reads(
    emulated, tmp_path, monkeypatch, dtype
):
    from dmlstats.devices.cuda.nccl import Nccl, create_unique_id

    monkeypatch.setattr("cupy.cuda.nccl.DIRECTORY", tmp_path)
    values, nccl_stream = np.arange(4, dtype=dtype), runtime.Stream(non_blocking=True)
    buffer, out = emulated.to_device(values), emulated.allocate((1, 4), dtype)
    emulated.synchronize()
    with nccl_stream:
        nccl = Nccl(emulated, create_unique_id(), 0, 1, lambda: None)
        gathered = nccl.allgather(buffer)
    out[...] = gathered
    del gathered
    with nccl_stream:
        nccl.allreduce([buffer], "max")
    np.testing.assert_array_equal(emulated.to_host(out), [values])


@pytest.mark.parametrize("staged", [False, True])
def test_blocks_shrink_to_fit_the_free_memory(emulated, monkeypatch, staged):
    large_plan = emulated.plan_blocks(16, staged)
    monkeypatch.setattr(runtime, "FREE_BYTES", runtime.FREE_BYTES - 10**9)
    assert emulated.plan_blocks(16, staged) == large_plan
    monkeypatch.setattr(runtime, "FREE_BYTES", 10**8)
    small_plan = emulated.plan_blocks(16, staged)
    assert 10**7 < small_plan.concurrency * small_plan.max_elements * 16 <= 10**8
    assert small_plan.min_elements < small_plan.max_elements


def test_library_tiles_add_up(cuda, monkeypatch):
    monkeypatch.setattr("dmlstats.devices.cuda.tiles._TILE_BYTES", 40 * 8 * 131)
    case = Case(cuda, draw_values((150, 130)), weighted=True)
    triangle = cuda.compute_shifted_qr(*case.arguments)
    assert_gram_close(triangle.T @ triangle, np.roll(case.compute_gram(), 1, (0, 1)), 1e-13)
    matrix = draw_values((130, 40))
    result, _ = contracts.apply_padded_affine(cuda, case, matrix, "F")
    np.testing.assert_allclose(result, case.shifted @ matrix, atol=1e-11)


def test_offsets_beyond_32_bits(emulated):
    # Untouched pages of an anonymous mapping take no memory.
    memory = mmap.mmap(-1, 2**35, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | 0x4000)  # No reserve.
    strided = np.ndarray((8, 8), F32, memory, strides=(2**32, 4))
    strided[:, :4] = values = draw_values((8, 4), F32)
    gpu_array = sys.modules["cupy"].ndarray(strided)
    case = Case(emulated, values, lambda *_: [gpu_array[:, :4]])
    assert_gram_close(
        emulated.compute_shifted_gram(*case.arguments, F64)[0], case.compute_gram(), 1e-14
    )
    for matrix in np.ones(4, F32), np.eye(4, dtype=F32):
        strided[:, 4:] = 0
        emulated.apply_affine(case.columns, np.zeros(4), matrix, np.zeros(4), gpu_array[:, 4:])
        np.testing.assert_array_equal(strided[:, 4:], values)


def test_the_emulator_rejects_invalid_launches_and_conversions(emulated):
    from dmlstats.devices.cuda.launch import launch

    array = emulated.allocate(4, F32)
    scalars = (0.5,) * 6
    for arguments in (np.int32(4), *[array] * 4), (4, *[np.zeros(4, F32)] * 4):
        with pytest.raises(TypeError, match="adam_update<float> takes"):
            launch("adam_update<float>", (1,), *arguments, *scalars)
    with pytest.raises(ValueError, match="grid"):
        launch("adam_update<float>", (1, 2**16), 4, *[array] * 4, *scalars)
    with pytest.raises(TypeError, match="Implicit conversion"):
        np.asarray(array)
    with pytest.raises(TypeError, match="Unsupported type"):
        array + np.ones(4)
