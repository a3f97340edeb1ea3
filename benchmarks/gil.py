"""The share of a call's time that holds the GIL, which bounds its speedup on many cores.

A timer interrupts the main thread, and a native signal handler counts whether that thread holds
the GIL. A Python handler would run only once it does.
"""

import ctypes
import signal
from collections.abc import Callable
from typing import Any

import numba
import numpy as np

from dmlstats.devices.cpu.codegen.simd import cast_pointer

INTERVAL_SECONDS, MIN_SAMPLES = 2e-4, 4000


def measure_gil_share(call: Callable[[], Any]) -> float:
    """Return the share for `call`, which must do all its work on the main thread."""
    counts = np.zeros(2, np.int64)  # Of samples without the GIL, and with it.
    address = counts.ctypes.data
    holds_gil = ctypes.CFUNCTYPE(ctypes.c_int)(("PyGILState_Check", ctypes.pythonapi))

    @numba.cfunc("void(int32)")
    def count_sample(_: int) -> None:
        cast_pointer(address, np.int64)[holds_gil()] += 1

    call()  # Loads the kernels.
    previous_handler = signal.getsignal(signal.SIGALRM)
    ctypes.CDLL(None).signal(signal.SIGALRM, ctypes.c_void_p(count_sample.address))
    signal.setitimer(signal.ITIMER_REAL, INTERVAL_SECONDS, INTERVAL_SECONDS)
    try:
        while counts.sum() < MIN_SAMPLES:
            call()
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous_handler)
    return counts[1] / counts.sum()
