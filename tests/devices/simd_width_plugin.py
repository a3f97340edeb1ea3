"""A pytest plugin for `make vectors`: size the CPU kernels for another processor's registers.

LLVM lowers vectors of any size for this processor, so results can be checked, though not speed.
"""

import os

from dmlstats.devices.cpu.codegen import jit

REGISTERS = {"AVX-512": (64, 32), "AVX2": (32, 16), "NEON": (16, 32)}

if kind := os.environ.get("DMLSTATS_VECTORS"):  # The search for doctests imports this too.
    jit.VECTOR_BYTES, jit.VECTOR_REGISTERS = REGISTERS[kind]


def pytest_collection_modifyitems(items):
    """Keep the tests that run on this process's CPU: workers would compile for their own size."""
    excluded_fixtures = {"cuda", "emulated", "two_workers", "client"}
    items[:] = [item for item in items if excluded_fixtures.isdisjoint(item.fixturenames)]
