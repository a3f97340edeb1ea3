"""Helpers that emit LLVM IR while a kernel is compiled. Addresses are 64-bit integers."""

from collections.abc import Sequence
from typing import Any

from llvmlite import ir
from numba.core import cgutils

INT32, INT64, DOUBLE = ir.IntType(32), ir.IntType(64), ir.DoubleType()


def get_byte_size(element: ir.Type) -> int:
    return 8 if element == DOUBLE else 4


def add_offsets(builder: Any, address: ir.Value, *steps: tuple[Any, Any]) -> ir.Value:
    """Return `address` plus the sum of index × stride; each is a value or a Python integer."""
    for step in steps:
        index, stride = (INT64(term) if isinstance(term, int) else term for term in step)
        address = builder.add(address, builder.mul(index, stride))
    return address


def load(builder: Any, address: ir.Value, value_type: ir.Type) -> ir.Value:
    return builder.load(builder.inttoptr(address, value_type.as_pointer()), align=1)


def store(builder: Any, address: ir.Value, value: ir.Value) -> None:
    builder.store(value, builder.inttoptr(address, value.type.as_pointer()), align=1)


def prefetch(builder: Any, address: ir.Value, non_temporal: bool = False) -> None:
    """Prefetch into the L2 cache, or with `non_temporal` bypass the outer caches."""
    value_type = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, INT32, INT32, INT32])
    function = cgutils.get_or_insert_function(builder.module, value_type, "llvm.prefetch.p0")
    for_reading, locality, data = INT32(0), INT32(0 if non_temporal else 2), INT32(1)
    pointer = builder.inttoptr(address, cgutils.voidptr_t)
    builder.call(function, [pointer, for_reading, locality, data])


def shuffle(builder: Any, left: ir.Value, right: ir.Value, indices: Sequence[int]) -> ir.Value:
    return builder.shuffle_vector(left, right, ir.VectorType(INT32, len(indices))(list(indices)))


def concatenate(builder: Any, vectors: list[ir.Value]) -> ir.Value:
    while len(vectors) > 1:
        indices = range(2 * vectors[0].type.count)
        vectors = [
            shuffle(builder, vectors[i], vectors[i + 1], indices) for i in range(0, len(vectors), 2)
        ]
    return vectors[0]


def splat(builder: Any, scalar: ir.Value, lane_count: int) -> ir.Value:
    single = builder.insert_element(ir.VectorType(scalar.type, 1)(None), scalar, INT32(0))
    return shuffle(builder, single, single, [0] * lane_count)


def convert(builder: Any, vector: ir.Value, element: ir.Type) -> ir.Value:
    cast = builder.fpext if element == DOUBLE else builder.fptrunc
    return cast(vector, ir.VectorType(element, vector.type.count))


def add_product(builder: Any, total: ir.Value, left: ir.Value, right: ir.Value) -> None:
    product = builder.fmul(left, right, flags=["contract"])
    builder.store(builder.fadd(builder.load(total), product, flags=["contract"]), total)


def allocate_accumulators(
    builder: Any, vector: ir.Type, row_count: int, column_count: int
) -> list[list[Any]]:
    return [
        [cgutils.alloca_once_value(builder, vector(None)) for _ in range(column_count)]
        for _ in range(row_count)
    ]
