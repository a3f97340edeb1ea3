"""What every device does with memory, streams and foreign data."""

import pickle
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from dmlstats.devices import common_device, cpu_device, device_of
from dmlstats.devices.columns import Columns

VALUES = np.arange(60.0).reshape(12, 5)


class Foreign:
    """An array of another library, which supports only DLPack."""

    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


def test_there_is_one_object_for_each_device(device):
    assert repr(device) == f"Device({device.type}:0)"
    assert device_of(device.allocate(3, np.float32)) is device
    assert pickle.loads(pickle.dumps(device)) is device


def test_allocate_gives_the_shape_type_and_order(device):
    array = device.allocate((4, 3), np.int16, "F")
    assert (array.shape, array.dtype, array.strides) == ((4, 3), np.int16, (2, 8))
    assert device.holds(array)


def test_freed_memory_counts_until_its_last_view_is_dropped(device):
    device.synchronize()
    before = device.allocated_bytes
    array = device.allocate(VALUES.shape, VALUES.dtype)
    device.copy(VALUES, array)
    view = array[2:][1:]
    device.free(array)
    del array
    device.synchronize()
    device.zero(device.allocate(VALUES.shape, VALUES.dtype))
    np.testing.assert_array_equal(device.to_host(view), VALUES[3:])
    assert device.allocated_bytes == before + VALUES.nbytes
    del view
    assert device.allocated_bytes == before


def test_copy_zero_and_add_work_on_views(device):
    source, out = device.to_device(VALUES), device.allocate((12, 10), np.float64)
    device.zero(out)
    device.copy(source, out[:, ::2])
    device.add(source, out[:, ::2])
    device.copy(-VALUES[:3], out[:3, 1::2])
    downloaded = np.empty((5, 12)).T
    device.copy(out[:, ::2], downloaded)
    np.testing.assert_array_equal(downloaded, 2 * VALUES)
    np.testing.assert_array_equal(device.to_host(out)[:, 1::2], -VALUES * (VALUES < 15))


@pytest.mark.parametrize("method", ["copy", "add"])
def test_arrays_of_different_dtypes_raise(device, method):
    with pytest.raises(ValueError, match=r"out is float32 of shape \(3,\), but source is float64"):
        getattr(device, method)(device.allocate(3, np.float64), device.allocate(3, np.float32))


def test_a_seed_fixes_the_random_numbers(device):
    first, repeated, other = (device.generator(seed).standard_normal(50) for seed in (1, 1, 2))
    assert device.holds(first)
    np.testing.assert_array_equal(device.to_host(first), device.to_host(repeated))
    assert not np.array_equal(device.to_host(first), device.to_host(other))


def test_timer_covers_its_block(device):
    with device.timer() as timer:
        time.sleep(0.01)
    assert timer.seconds >= 0.01


def test_dlpack_data_is_adopted_without_a_copy(device):
    array = device.to_device(VALUES.copy())
    assert device_of(Foreign(array)) is device
    adopted = device.adopt(Foreign(array))
    assert device.holds(adopted)
    device.zero(array)
    assert not device.to_host(adopted).any()
    with pytest.raises(TypeError, match=r"array is a Foreign.* must adopt first"):
        device.zero(Foreign(array))


def test_threads_see_the_callers_data_and_the_caller_sees_their_results(device):
    with device.activate():
        source, out = device.to_device(VALUES), device.allocate(VALUES.shape, np.float64)
        stream = device.current_stream()

        def copy_row(row):
            with device.activate(after=stream):
                device.copy(source[row], out[row])

        with ThreadPoolExecutor(3) as pool:
            list(pool.map(copy_row, range(len(VALUES))))
        np.testing.assert_array_equal(device.to_host(out), VALUES)


def test_staging_keeps_values_types_and_order(device):
    panels = VALUES, np.asfortranarray(VALUES, np.float32)[2::-1], VALUES[::2, ::-2] > 20
    for panel, staged in zip(panels, device.stage(Columns(panels)).panels, strict=True):
        assert device.holds(staged)
        assert np.argmin(np.abs(staged.strides)) == np.argmin(np.abs(panel.strides))
        np.testing.assert_array_equal(device.to_host(staged), panel, strict=True)
    device_array = device.to_device(VALUES)
    assert device.stage(Columns((device_array,))).panels[0] is device_array


@pytest.mark.parametrize("order", "CF")
def test_staged_output_reaches_the_host(device, order):
    out = np.zeros((20, 5), order=order)
    with device.staged_output(out[4:16]) as on_device:
        device.copy(device.to_device(VALUES), on_device)
    np.testing.assert_array_equal(out, np.pad(VALUES, ((4, 4), (0, 0))))


@pytest.mark.parametrize("staged", [False, True])
def test_the_thread_count_bounds_the_block_concurrency(device, staged):
    plan = device.plan_blocks(2, staged)
    assert 1 <= plan.min_elements < plan.max_elements
    assert plan.concurrency == 2 or (device.type == "cuda" and not staged)


def test_cpu_blocks_do_not_depend_on_the_threads():
    assert cpu_device().plan_blocks(1)._replace(concurrency=9) == cpu_device().plan_blocks(9)


def test_data_on_two_devices_is_an_error_that_names_both(cuda):
    on_gpu = cuda.to_device(VALUES)
    assert common_device({"X": on_gpu, "y": None, "w": Foreign(on_gpu)}) is cuda
    with pytest.raises(ValueError, match=r"X is on Device\(cuda:0\), but y is on Device\(cpu:0\)"):
        common_device({"X": on_gpu, "y": VALUES})
    for call in (
        lambda: cuda.add(VALUES, on_gpu),
        lambda: cuda.adopt(VALUES),
        lambda: cuda.adam_step(on_gpu, VALUES, on_gpu, on_gpu, 1),
        lambda: cpu_device().copy(on_gpu, VALUES),
    ):
        with pytest.raises(ValueError, match=r"(?=.*cpu:0).*cuda:0"):
            call()


def test_a_pickle_of_columns_has_the_addresses_of_its_own_panels():
    columns = Columns((np.ones((4, 2)),))
    address = columns.build_layout()[0, 0]
    restored = pickle.loads(pickle.dumps(columns))
    assert restored.build_layout()[0, 0] == restored.panels[0].ctypes.data != address


def test_other_accelerators_raise():
    class OnMetal:
        def __dlpack_device__(self):
            return 8, 0

    with pytest.raises(TypeError, match="DLPack type 8"):
        device_of(OnMetal())


def test_importing_and_computing_on_the_host_never_touch_cuda():
    code = (
        "import sys, numpy, dmlstats.devices as d; d.device_of(numpy.ones(1));"
        "print([name for name in sys.modules if 'cupy' in name or 'devices.cuda' in name])"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"
