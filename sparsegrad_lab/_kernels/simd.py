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
from numba.extending import intrinsic, models, register_model

NO_SIGN = np.int32(0x7FFFFFFF)  # all other bits of a float


class Lanes(types.Type):
    def __init__(self, count: int) -> None:
        self.llvm = ir.VectorType(ir.FloatType(), count)
        super().__init__(f"float32x{count}")


@register_model(Lanes)
class _InRegisters(models.PrimitiveModel):
    def __init__(self, manager: Any, lanes: Lanes) -> None:
        super().__init__(manager, lanes, lanes.llvm)


def _address(context: Any, builder: Any, signature: Any, values: Any, vector: Any) -> Any:
    """Of `array[offset]`, which are the call's first two arguments."""
    data = context.make_array(signature.args[0])(context, builder, values[0]).data
    return builder.bitcast(builder.gep(data, [values[1]]), vector.as_pointer())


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
        vector = total.llvm
        first = builder.insert_element(ir.Constant(vector, None), values[1], cgutils.int32_t(0))
        all_first = ir.Constant(ir.VectorType(cgutils.int32_t, vector.count), None)
        scales = builder.shuffle_vector(first, first, all_first)
        fused = ["contract"]  # allows one instruction for both, where there is one
        return builder.fadd(values[0], builder.fmul(scales, values[2], flags=fused), flags=fused)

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

        lanes = [builder.load(address, align=4) for address in rows(*values[:3])]
        for bit in (1, 2, 4):  # swap the off-diagonal quarters of each 2×2, 4×4 and 8×8 square
            picks = [8 + j - bit if j & bit else j for j in range(8)]
            orders = [
                ir.Constant(ir.VectorType(cgutils.int32_t, 8), [p + shift for p in picks])
                for shift in (0, bit)
            ]
            lanes = [
                builder.shuffle_vector(lanes[i & ~bit], lanes[i | bit], orders[i & bit > 0])
                for i in range(8)
            ]
        for row, address in zip(lanes, rows(*values[3:]), strict=True):
            builder.store(row, address, align=4)
        return context.get_dummy_value()

    return types.void(source, types.intp, types.intp, out, types.intp, types.intp), build


@intrinsic
def nonzero_bits(typing: Any, array: Any, offset: Any) -> Any:
    """Bit i says whether array[offset + i] is non-zero, for 64 floats or booleans."""

    def build(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        is_float = array.dtype == types.float32
        vector = ir.VectorType(ir.IntType(32 if is_float else 8), 64)
        loaded = builder.load(_address(context, builder, signature, values, vector), align=1)
        if is_float:  # as integers, which no floating-point mode has a say in
            loaded = builder.and_(loaded, ir.Constant(vector, [int(NO_SIGN)] * 64))
        differs = builder.icmp_unsigned("!=", loaded, ir.Constant(vector, None))
        return builder.bitcast(differs, ir.IntType(64))

    return types.int64(array, types.intp), build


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
