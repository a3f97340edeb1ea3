import platform
import re
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from llvmlite import binding, ir

from dmlstats.devices import flush_denormals
from dmlstats.devices.cpu import threads
from dmlstats.devices.cpu.codegen.float_control import emit_flush_exchange

pytestmark = pytest.mark.skipif(
    platform.machine().lower() not in {"x86_64", "amd64", "aarch64", "arm64"},
    reason="The mode is set only on x86-64 and AArch64.",
)


def is_flushing(*_):
    return not (np.full(1, 2.0**-1022) / 2).view(np.int64)[0]


def test_the_mode_is_restored_after_nesting_and_errors():
    with flush_denormals():
        with flush_denormals():
            assert is_flushing()
        assert is_flushing()
    assert not is_flushing()
    with pytest.raises(KeyError), flush_denormals():
        raise KeyError
    assert not is_flushing()


def test_pool_threads_flush_only_for_the_callers_jobs(monkeypatch):
    barrier = threading.Barrier(2, timeout=60)

    def read_mode_on_each_thread():
        barrier.wait()
        return is_flushing()

    # Its threads start inside the context, where they would inherit the mode.
    with ThreadPoolExecutor(2) as pool:
        monkeypatch.setattr(threads, "_get_thread_pool", lambda: pool)
        with flush_denormals():
            assert all(threads.run_in_order([read_mode_on_each_thread] * 2, 2))
            assert all(threads.run_on_threads(is_flushing, 3))
        assert not any(threads.run_in_order([read_mode_on_each_thread] * 2, 2))


def test_the_aarch64_code_sets_the_fz_bit_of_fpcr():
    function_type = ir.FunctionType(ir.IntType(64), [ir.IntType(64)])
    function = ir.Function(ir.Module(), function_type, "exchange")
    builder = ir.IRBuilder(function.append_basic_block())
    builder.ret(emit_flush_exchange(builder, "aarch64", *function.args))
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    machine = binding.Target.from_triple("aarch64-unknown-linux-gnu").create_target_machine()
    assembly = machine.emit_assembly(binding.parse_assembly(str(function.module)))
    assert re.search(r"mrs\s+x\d+, FPCR.*#0x1000000.*msr\s+FPCR", assembly, re.DOTALL)
