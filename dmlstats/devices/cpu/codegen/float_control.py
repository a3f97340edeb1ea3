"""The bits of a thread's floating-point control register that flush denormal numbers to zero."""

from typing import Any

from llvmlite import binding, ir
from numba import types
from numba.core import cgutils

from dmlstats.devices.cpu.codegen.jit import Int64, define_intrinsic, kernel
from dmlstats.devices.cpu.codegen.llvm_ir import INT32, INT64

_ARCHITECTURE = binding.get_triple_parts(binding.get_process_triple()).Arch
# FTZ and DAZ of MXCSR, or FZ of FPCR. Both settings apply to operands and to results.
FLUSH_BITS = {"x86_64": 1 << 15 | 1 << 6, "aarch64": 1 << 24}


def emit_flush_exchange(builder: Any, architecture: str, bits: ir.Value) -> ir.Value:
    """Emit the replacement of the `FLUSH_BITS` by those in `bits`, and return the previous ones."""
    if architecture not in FLUSH_BITS:
        return INT64(0)

    def call_intrinsic(name: str, result_type: ir.Type, *arguments: ir.Value) -> ir.Value:
        function_type = ir.FunctionType(result_type, [argument.type for argument in arguments])
        function = cgutils.get_or_insert_function(builder.module, function_type, name)
        return builder.call(function, arguments)

    def replace_bits(register: ir.Value) -> ir.Value:
        return builder.xor(register, builder.and_(builder.xor(register, bits), mask))

    mask = INT64(FLUSH_BITS[architecture])
    if architecture == "aarch64":
        previous = call_intrinsic("llvm.aarch64.get.fpcr", INT64)
        call_intrinsic("llvm.aarch64.set.fpcr", ir.VoidType(), replace_bits(previous))
    else:
        slot = cgutils.alloca_once(builder, INT32)
        call_intrinsic("llvm.x86.sse.stmxcsr", ir.VoidType(), slot)
        previous = builder.zext(builder.load(slot), INT64)
        builder.store(builder.trunc(replace_bits(previous), INT32), slot)
        call_intrinsic("llvm.x86.sse.ldmxcsr", ir.VoidType(), slot)
    return builder.and_(previous, mask)


@define_intrinsic(types.int64)
def _exchange_bits(builder: Any, bits: Int64) -> Any:
    return emit_flush_exchange(builder, _ARCHITECTURE, bits)


@kernel
def exchange_flush_bits(bits: int) -> int:
    """Set the calling thread's `FLUSH_BITS` to those in `bits`, and return the previous ones."""
    return _exchange_bits(bits)
