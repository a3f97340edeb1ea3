"""The kernel cache: its keys, directories and locks."""

import importlib
import os
import pkgutil
import signal
import subprocess
import sys
import threading
from collections import namedtuple
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from numba import types

import dmlstats.devices.cpu
from dmlstats.devices.cpu import kernel_cache
from dmlstats.devices.cpu.codegen import cached_kernel, fingerprint, lazy_binding

SOURCES = {
    "__init__": "",
    "constants": "FACTOR = 2",
    "emitters": "def emit(builder, x):\n    return builder.add(x, x.type(10))",
    "helpers": """
from numba import types
from dmlstats.devices.cpu.codegen.jit import Int64, define_intrinsic, lazy_subroutine, subroutine
from . import emitters
from .constants import FACTOR

@define_intrinsic(types.int64)
def add_offset(builder, x: Int64):
    return emitters.emit(builder, x)

@lazy_subroutine
def scale(x) -> int:
    if x == 13:
        raise ValueError('x is 13.')
    return 2 * x

@lazy_subroutine
def negate(x) -> int:
    return -x

@subroutine
def transform(x):
    return negate(x) if x < 0 else add_offset(scale(x)) + 50 * FACTOR
""",
    "kernels": """
from dmlstats.devices.cpu.codegen.jit import kernel
from .helpers import transform

@kernel
def compute(x):
    return transform(x)

@kernel
def increment(x):
    return x + 1
""",
}
HOLD_LOCK = """
import sys
from dmlstats.devices.cpu.kernel_cache import try_lock
with try_lock(sys.argv[1]) as is_locked:
    print(is_locked, flush=True)
    input()
"""
SIGNATURE = (types.int64,)


@pytest.fixture
def import_kernels(tmp_path, monkeypatch):
    """Return a function that imports a new copy of `SOURCES`, after one text replacement."""
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.syspath_prepend(tmp_path)
    package = tmp_path / tmp_path.name
    package.mkdir()

    def import_copy(old="", new=""):
        for name, source in SOURCES.items():
            (package / f"{name}.py").write_text(source.replace(old, new))
            sys.modules.pop(f"{package.name}.{name}".removesuffix(".__init__"), None)
        importlib.invalidate_caches()
        return importlib.import_module(f"{package.name}.kernels")

    return import_copy


def count_compilations(kernel):
    assert kernel(1) == 2
    return kernel.stats.cache_misses.total()


@pytest.mark.parametrize(
    ("old", "new"),
    [("FACTOR = 2", "FACTOR = 3"), ("type(10)", "type(11)"), ("+ 50", "- 50")],
    ids=["constant", "emitter", "subroutine"],
)
def test_an_edit_in_another_file_invalidates_only_the_kernels_that_use_it(import_kernels, old, new):
    def compute_fingerprints(module):
        return list(map(fingerprint.compute_fingerprint, (module.compute, module.increment)))

    before, after = (compute_fingerprints(import_kernels(*edit)) for edit in [(), (old, new)])
    assert before[0] != after[0]
    assert before[1] == after[1]


def test_an_edited_kernel_is_compiled_again_and_a_moved_one_is_not(import_kernels):
    assert count_compilations(import_kernels().increment) == 1
    assert count_compilations(import_kernels("@kernel", "\n\n@kernel").increment) == 0
    assert import_kernels("x + 1", "x + 2").increment(1) == 3


def list_cached_names(tmp_path):
    return sorted(path.name.partition("-")[0] for path in tmp_path.glob("cache/*/*.nbc"))


def test_a_lazy_subroutine_is_compiled_when_its_branch_first_runs(import_kernels, tmp_path):
    compute = import_kernels().compute
    assert (compute(4), list_cached_names(tmp_path)) == (118, ["compute", "scale"])
    assert (compute(-4), list_cached_names(tmp_path)) == (4, ["compute", "negate", "scale"])


@pytest.mark.parametrize("is_cached", [False, True])
def test_branches_that_did_not_run_can_be_precompiled(import_kernels, tmp_path, is_cached):
    if is_cached:
        import_kernels().compute(4)
    lazy_binding._get_references().clear()  # Other tests' packages are no longer importable.
    import_kernels().compute(4)
    lazy_binding.compile_referenced_subroutines()
    assert list_cached_names(tmp_path) == ["compute", "negate", "scale"]


def test_errors_of_a_lazy_subroutine_reach_the_caller(import_kernels):
    compute = import_kernels("return -x", "return x / 2").compute
    with pytest.raises(ValueError, match="x is 13"):
        compute(13)
    with pytest.raises(TypeError, match="negate does not return int64"):
        compute(-4)
    assert compute(4) == 118


def test_an_interrupted_binding_is_repeated(import_kernels, monkeypatch):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    compute = import_kernels().compute
    with monkeypatch.context() as patch:
        patch.setattr(lazy_binding.LazySubroutine, "compile", interrupt)
        with pytest.raises(KeyboardInterrupt):
            compute(4)
    assert compute(4) == 118


def test_threads_bind_a_subroutine_at_once(import_kernels):
    compute = import_kernels().compute
    compute.compile(SIGNATURE)
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(compute, [4, -4] * 8)) == [118, 4] * 8


def test_the_package_version_is_in_the_key(import_kernels, monkeypatch):
    assert count_compilations(import_kernels().increment) == 1
    settings = [item for item in fingerprint._BUILD_SETTINGS if item != dmlstats.__version__]
    monkeypatch.setattr(fingerprint, "_BUILD_SETTINGS", tuple(settings))
    assert count_compilations(import_kernels().increment) == 1


def test_the_field_order_of_an_argument_is_in_the_key(import_kernels):
    results = [
        import_kernels("x + 1", "x.low").increment(namedtuple("Bounds", fields)(low=1, high=2))
        for fields in ("low high", "high low")
    ]
    assert results == [1, 1]


def test_a_truncated_file_is_replaced(import_kernels, tmp_path):
    count_compilations(import_kernels().increment)
    (path,) = tmp_path.glob("cache/*/*.nbc")
    path.write_bytes(path.read_bytes()[:100])
    assert [count_compilations(import_kernels().increment) for _ in range(2)] == [1, 0]


def list_fingerprints():
    modules = pkgutil.walk_packages(dmlstats.devices.cpu.__path__, "dmlstats.devices.cpu.")
    return [
        f"{name} {fingerprint.compute_fingerprint(value)}"
        for module in modules
        for name, member in vars(importlib.import_module(module.name)).items()
        if isinstance(value := getattr(member, "dispatcher", member), cached_kernel.CachedKernel)
        and value.__module__ == module.name
    ]


def test_another_process_has_the_same_keys_and_runs_an_edited_subroutine(import_kernels, tmp_path):
    kernels = import_kernels()
    assert kernels.compute(4) == 118
    import_kernels("2 * x", "3 * x")  # Its caller stays cached.
    script = f"""
import tests.devices.simd_width_plugin
from {kernels.__name__} import compute
from tests.devices.test_kernel_cache import list_fingerprints
print(compute(4), compute.stats.cache_misses.total(), *list_fingerprints(), sep="\\n")
"""
    environment = os.environ | {"PYTHONPATH": f"{tmp_path}{os.pathsep}{Path(__file__).parents[2]}"}
    output = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    assert output.splitlines() == ["122", "0", *list_fingerprints()]


def test_a_read_only_cache_is_read_and_new_kernels_go_to_the_next(
    import_kernels, tmp_path, monkeypatch
):
    count_compilations(import_kernels().increment)
    directories = [*kernel_cache.list_directories(), tmp_path / "user"]
    monkeypatch.setattr(kernel_cache, "list_directories", lambda: directories)
    # File modes would not restrict root.
    monkeypatch.setattr(
        os, "access", lambda path, mode: path.exists() and (path, mode) != (directories[0], os.W_OK)
    )
    kernel = import_kernels().increment
    assert count_compilations(kernel) == 0
    assert kernel(0.5) == 1.5
    assert [len(list(directory.glob("*.nbc"))) for directory in directories] == [1, 1]


def test_no_directory_is_relative_without_a_home_directory(monkeypatch):
    for name in ("NUMBA_CACHE_DIR", "XDG_CACHE_HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(os.path, "expanduser", lambda path: path)
    assert [directory.name for directory in kernel_cache.list_directories()] == ["kernels"]


def test_kernels_run_without_a_writable_directory(import_kernels, tmp_path):
    (tmp_path / "cache").touch()
    assert [count_compilations(import_kernels().increment) for _ in range(2)] == [1, 1]


@pytest.fixture
def lock_holder(import_kernels):
    """A process that holds the lock of `increment`."""
    name = import_kernels().increment._cache.get_file_name(SIGNATURE)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", HOLD_LOCK, name], **pipes) as process:
        assert process.stdout.readline().strip() == b"True"
        yield process
        process.kill()


def test_a_waiting_thread_lets_others_compile_until_the_holder_is_killed(
    import_kernels, lock_holder, monkeypatch
):
    monkeypatch.setattr(cached_kernel, "_LOCK_TIMEOUT_SECONDS", 600)
    kernel = import_kernels().increment
    thread = threading.Thread(target=kernel.compile, args=[SIGNATURE], daemon=True)
    thread.start()
    assert kernel.compile((types.float64,))(0.5) == 1.5
    thread.join(0.1)
    assert kernel_cache.is_compiling()
    assert SIGNATURE not in kernel.overloads
    lock_holder.kill()
    thread.join()
    assert SIGNATURE in kernel.overloads
    assert not kernel_cache.is_compiling()


def test_a_waiting_process_loads_what_the_holder_compiled(import_kernels):
    first, second = import_kernels().increment, import_kernels().increment
    with kernel_cache.try_lock(first._cache.get_file_name(SIGNATURE)):
        thread = threading.Thread(target=second, args=[1], daemon=True)
        thread.start()
        cached_kernel.CPUDispatcher.compile(first, SIGNATURE)  # This ignores the lock.
    thread.join()
    assert [count_compilations(first), count_compilations(second)] == [1, 0]


def test_the_wait_for_a_stopped_holder_ends(import_kernels, lock_holder, monkeypatch):
    monkeypatch.setattr(cached_kernel, "_LOCK_TIMEOUT_SECONDS", 0.1)
    lock_holder.send_signal(signal.SIGSTOP)
    assert count_compilations(import_kernels().increment) == 1
