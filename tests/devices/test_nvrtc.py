"""Every kernel instance compiles for real GPUs, which needs no GPU or driver."""

import re
from functools import cache

import pytest

from dmlstats.devices.cuda.sources import INSTANCES, OPTIONS, get_source

nvrtc = pytest.importorskip("cuda.bindings.nvrtc")
pytestmark = pytest.mark.slow

# A few indices may be spilled outside the inner loops.
MAX_STACK_BYTES = 64


def check_status(result):
    status, *values = result
    assert status == nvrtc.nvrtcResult.NVRTC_SUCCESS
    return values[0] if values else None


def get_section(text, heading, entry):
    (matching_section,) = [part for part in text.split(heading) if part.startswith(entry)]
    return matching_section.decode()


@cache
def compile_file(file, architecture):
    return compile_instances([name for name in INSTANCES if INSTANCES[name] == file], architecture)


def compile_instances(names, architecture, *extra_options):
    """Return the compiler's report and the PTX of each of some instances of one file."""
    program = check_status(
        nvrtc.nvrtcCreateProgram(get_source(names[0]).encode(), b"kernel.cu", 0, [], [])
    )
    try:
        for name in names:
            check_status(nvrtc.nvrtcAddNameExpression(program, name.encode()))
        # CuPy adds -ftz and the execution space itself. A cached compilation would have no report.
        options = [
            *OPTIONS,
            f"-arch={architecture}",
            "-ftz=true",
            "--device-as-default-execution-space",
            "--ptxas-options=-v",
            "-no-cache",
            *extra_options,
        ]
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [o.encode() for o in options])
        log = b" " * check_status(nvrtc.nvrtcGetProgramLogSize(program))
        check_status(nvrtc.nvrtcGetProgramLog(program, log))
        assert status == nvrtc.nvrtcResult.NVRTC_SUCCESS, log.decode()
        assert b"warning" not in log, log.decode()
        ptx = b" " * check_status(nvrtc.nvrtcGetPTXSize(program))
        check_status(nvrtc.nvrtcGetPTX(program, ptx))
        entries = {
            name: check_status(nvrtc.nvrtcGetLoweredName(program, name.encode())) for name in names
        }
        return {
            name: (
                get_section(log, b"Compiling entry function '", entry),
                get_section(ptx, b".entry ", entry),
            )
            for name, entry in entries.items()
        }
    finally:
        nvrtc.nvrtcDestroyProgram(program)


@pytest.mark.parametrize("instance", INSTANCES)
def test_instance_compiles_without_spills_or_float_atomics(instance):
    log, ptx = compile_file(INSTANCES[instance], "sm_90")[instance]
    assert int(re.search(r"(\d+) bytes stack frame", log)[1]) <= MAX_STACK_BYTES
    assert not re.search(r"\b(atom|red)\.\S*f(16|32|64)", ptx), "float atomics make results vary"


@pytest.mark.parametrize("architecture", ["sm_75", "sm_80"])
@pytest.mark.parametrize("file", sorted(set(INSTANCES.values())))
def test_file_compiles_for_older_architectures(file, architecture):
    first_instance = next(instance for instance in INSTANCES if INSTANCES[instance] == file)
    # Without optimization, which takes most of the time.
    assert compile_instances((first_instance,), architecture, "-Ofc=max")[first_instance][1]
