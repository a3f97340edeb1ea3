"""exp and log of float64 arrays, in loops that LLVM vectorizes instead of calling libm."""

import math
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from dmlstats.devices.cpu.codegen.jit import Float64, define_intrinsic, intrinsic, ordered_kernel

# Products of two results neither overflow nor underflow.
MAX_EXPONENT = 300.0
_LN2 = math.log(2)
# Adding an integer to this leaves its biased exponent in the lowest bits.
_BIASED = 2.0**52 + 1023
_BITS_OF_2_TO_52, _BITS_OF_ONE, _BITS_OF_ROOT_HALF = np.array([2**52, 1, 0.5**0.5]).view(np.int64)
# Taylor series, highest term first: of exp, and of 2 atanh(s) / s in s².
_EXP_SERIES = tuple(1 / math.factorial(k) for k in range(12, -1, -1))
_LOG_SERIES = tuple(2 / k for k in range(19, 0, -2))


@intrinsic
def _bitcast(_: Any, value: Any) -> Any:
    """Return the bits of a float64 as an int64, or vice versa."""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> ir.Value:
        return builder.bitcast(arguments[0], context.get_value_type(signature.return_type))

    return (types.int64 if value == types.float64 else types.float64)(value), build


@define_intrinsic(types.float64)
def _evaluate_polynomial(builder: Any, coefficients: Any, x: Float64) -> Any:
    """Apply Horner's rule to the even and odd terms separately, which halves the dependency
    chain."""
    terms = cgutils.unpack_tuple(builder, coefficients)

    def apply_horner(terms: list[ir.Value], x: ir.Value) -> ir.Value:
        total = terms[0]
        for term in terms[1:]:
            product = builder.fmul(total, x, flags=["contract"])
            total = builder.fadd(product, term, flags=["contract"])
        return total

    square = builder.fmul(x, x)
    halves = [apply_horner(terms[(len(terms) + odd) % 2 :: 2], square) for odd in (0, 1)]
    return apply_horner(halves, x)


@ordered_kernel
def exponentiate(values: np.ndarray) -> None:
    """Replace values by their exponentials, after clipping to ±`MAX_EXPONENT`. NaN stays."""
    for r in range(len(values)):
        x = values[r]
        x = MAX_EXPONENT if x > MAX_EXPONENT else x
        x = -MAX_EXPONENT if x < -MAX_EXPONENT else x
        biased = x * (1 / _LN2) + _BIASED
        remainder = x - (biased - _BIASED) * _LN2
        values[r] = _evaluate_polynomial(_EXP_SERIES, remainder) * _bitcast(_bitcast(biased) << 52)


@ordered_kernel
def take_logarithms(values: np.ndarray) -> None:
    """Replace positive, normal, finite values by their logarithms."""
    for r in range(len(values)):
        bits = _bitcast(values[r])
        biased = ((bits + (_BITS_OF_ONE - _BITS_OF_ROOT_HALF)) >> 52) & 2047
        fraction = _bitcast(bits - ((biased - 1023) << 52))  # From √½ to √2.
        s = (fraction - 1) / (fraction + 1)
        exponent = _bitcast(biased | _BITS_OF_2_TO_52) - _BIASED
        values[r] = exponent * _LN2 + s * _evaluate_polynomial(_LOG_SERIES, s * s)
