"""A run of floats held in vector registers, as a value that Numba code can pass around.

Numba vectorises loops over arrays, but keeps a running sum in memory: two loads and a store for
each multiply-add. With the sum in registers it is one load. LLVM maps a vector of any length
onto the registers that the processor has, so nothing here is specific to x86 or Arm.

Offsets count floats from the start of a contiguous array, and are not checked. So each kernel
checks, on its way in, every size and index that it is going to make an offset of.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.extending import intrinsic, models, register_model

NO_SIGN = np.int32(0x7FFFFFFF)  # all other bits of a float
# Floats in the widest register. Numba's cache is kept apart by these same features.
LANES = 16 if "+avx512f" in cpu_target.target_context.codegen().magic_tuple()[2] else 8


class Lanes(types.Type):
    def __init__(self, count: int) -> None:
        self.llvm = ir.VectorType(ir.FloatType(), count)
        super().__init__(f"float32x{count}")


@register_model(Lanes)
class _InRegisters(models.PrimitiveModel):
    def __init__(self, manager: Any, lanes: Lanes) -> None:
        super().__init__(manager, lanes, lanes.llvm)


def address(context: Any, builder: Any, kind: Any, array: Any, offset: Any, of: Any) -> Any:
    """Of `array[offset]`, as a pointer to the LLVM type `of`."""
    data = context.make_array(kind)(context, builder, array).data
    return builder.bitcast(builder.gep(data, [offset]), of.as_pointer())


def _address(context: Any, builder: Any, signature: Any, values: Any, vector: Any) -> Any:
    """Where the array and the offset are the call's first two arguments."""
    return address(context, builder, signature.args[0], values[0], values[1], vector)


def repeated(builder: Any, value: Any, count: int) -> Any:
    """A vector with the value in every lane."""
    empty = ir.Constant(ir.VectorType(value.type, count), None)
    first = builder.insert_element(empty, value, cgutils.int32_t(0))
    all_first = ir.Constant(ir.VectorType(cgutils.int32_t, count), None)
    return builder.shuffle_vector(first, first, all_first)


def multiply_add(builder: Any, total: Any, scale: Any, vector: Any) -> Any:
    fused = ["contract"]  # allows one instruction for both, where there is one
    scales = repeated(builder, scale, vector.type.count)
    return builder.fadd(total, builder.fmul(scales, vector, flags=fused), flags=fused)


def transposed(builder: Any, rows: list[Any]) -> list[Any]:
    """Of a square of vectors. It swaps the off-diagonal quarters of each 2×2, each 4×4, ..."""
    size = len(rows)
    for bit in (2**power for power in range(size.bit_length() - 1)):
        picks = [size + j - bit if j & bit else j for j in range(size)]
        orders = [
            ir.Constant(ir.VectorType(cgutils.int32_t, size), [p + shift for p in picks])
            for shift in (0, bit)
        ]
        rows = [
            builder.shuffle_vector(rows[i & ~bit], rows[i | bit], orders[i & bit > 0])
            for i in range(size)
        ]
    return rows


@intrinsic(prefer_literal=True)
def zeros(typing: Any, count: Any) -> Any:
    lanes = Lanes(count.literal_value)
    return lanes(count), lambda *_: ir.Constant(lanes.llvm, None)


@intrinsic(prefer_literal=True)
def load(typing: Any, array: Any, offset: Any, count: Any) -> Any:
    """array[offset : offset + count]"""
    lanes = Lanes(count.literal_value)

    def build(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.load(_address(context, builder, signature, values, lanes.llvm), align=4)

    return lanes(array, types.intp, count), build


@intrinsic
def add_scaled(typing: Any, total: Any, scale: Any, lanes: Any) -> Any:
    """total + scale * lanes"""

    def build(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return multiply_add(builder, *values)

    return total(total, types.float32, total), build


@intrinsic
def store(typing: Any, array: Any, offset: Any, total: Any) -> Any:
    """array[offset : offset + lanes] = total"""

    def build(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        builder.store(values[2], _address(context, builder, signature, values, total.llvm), align=4)
        return context.get_dummy_value()

    return types.void(array, types.intp, total), build


@intrinsic
def transpose_8x8(
    typing: Any, source: Any, at: Any, pitch: Any, out: Any, to: Any, step: Any
) -> Any:
    """Eight rows, `pitch` apart from source[at], become the columns of those from out[to]."""
    vector = Lanes(8).llvm

    def build(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        def rows(array: Any, first: Any, apart: Any) -> list[Any]:
            offsets = (builder.add(first, builder.mul(apart, apart.type(i))) for i in range(8))
            return [_address(context, builder, signature, (array, o), vector) for o in offsets]

        lanes = transposed(builder, [builder.load(at, align=4) for at in rows(*values[:3])])
        for row, to in zip(lanes, rows(*values[3:]), strict=True):
            builder.store(row, to, align=4)
        return context.get_dummy_value()

    return types.void(source, types.intp, types.intp, out, types.intp, types.intp), build


@intrinsic
def stream(typing: Any, array: Any, offset: Any, total: Any) -> Any:
    """`store`, straight to memory, which spares reading the old values into the cache first.

    The address must be a multiple of 64, and `end_streams` must follow.
    """

    def build(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        to = _address(context, builder, signature, values, total.llvm)
        hint = builder.module.add_metadata([cgutils.int32_t(1)])
        builder.store(values[2], to, align=64).set_metadata("nontemporal", hint)
        return context.get_dummy_value()

    return types.void(array, types.intp, total), build


@intrinsic
def end_streams(typing: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        builder.fence("seq_cst")
        return context.get_dummy_value()

    return types.void(), build


@intrinsic
def set_bits(typing: Any, flags: Any, offset: Any) -> Any:
    """Bit i says whether flags[offset + i] is True, for 64 of them."""

    def build(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        vector = ir.VectorType(cgutils.int8_t, 64)
        loaded = builder.load(_address(context, builder, signature, values, vector), align=1)
        differs = builder.icmp_unsigned("!=", loaded, ir.Constant(vector, None))
        return builder.bitcast(differs, ir.IntType(64))

    return types.int64(flags, types.intp), build


@intrinsic
def lowest_bit(typing: Any, bits: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.cttz(values[0], cgutils.false_bit)

    return types.int64(types.int64), build


@intrinsic
def prefetch(typing: Any, array: Any, offset: Any) -> Any:
    """Start fetching array[offset] from memory. Harmless past the array's end."""

    def build(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        address = _address(context, builder, signature, values, cgutils.int8_t)
        kind = ir.FunctionType(ir.VoidType(), [address.type, *[cgutils.int32_t] * 3])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(function, [address, *map(cgutils.int32_t, (0, 2, 1))])  # read, to L2, data
        return context.get_dummy_value()

    return types.void(array, types.intp), build
