"""Vector instructions for convolutions, which work on LANES channels of a pixel at a time.

A *canvas* is a flat array with one register's worth of channels for each pixel. A *patch* is a
few of its pixels, at fixed offsets from a corner, and is held as a tuple of registers.
As in `simd`, offsets count floats and are not checked.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from sparsegrad_lab._internal.kernels.simd import (
    LANES,
    Lanes,
    address,
    multiply_add,
    repeated,
    transposed,
)

REGISTER = Lanes(LANES)
VECTOR = REGISTER.llvm


def _pixels(context: Any, builder: Any, signature: Any, values: Any) -> list[Any]:
    """The addresses of a patch, whose array, corner and offsets are the first three arguments."""
    corner = address(context, builder, signature.args[0], values[0], values[1], VECTOR.element)
    offsets = cgutils.unpack_tuple(builder, values[2])
    return [builder.bitcast(builder.gep(corner, [each]), VECTOR.as_pointer()) for each in offsets]


@intrinsic(prefer_literal=True)
def take(typing: Any, table: Any, first: Any, count: Any) -> Any:
    """table[first : first + count], as a tuple."""

    def build(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        kind = context.get_value_type(signature.return_type)
        return builder.load(
            address(context, builder, signature.args[0], values[0], values[1], kind), align=8
        )

    return types.UniTuple(types.int64, count.literal_value)(table, types.intp, count), build


@intrinsic
def load_patch(typing: Any, array: Any, corner: Any, offsets: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        pixels = _pixels(context, builder, signature, values)
        return cgutils.pack_array(builder, [builder.load(pixel, align=4) for pixel in pixels])

    return types.UniTuple(REGISTER, len(offsets))(array, types.intp, offsets), build


@intrinsic
def store_patch(typing: Any, array: Any, corner: Any, offsets: Any, patch: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        for i, pixel in enumerate(_pixels(context, builder, signature, values)):
            builder.store(builder.extract_value(values[3], i), pixel, align=4)
        return context.get_dummy_value()

    return types.void(array, types.intp, offsets, patch), build


@intrinsic
def add_from(typing: Any, array: Any, corner: Any, offsets: Any, scale: Any, total: Any) -> Any:
    """total + scale * the patch at this corner"""

    def build(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        pixels = _pixels(context, builder, signature, values)
        sums = [
            multiply_add(builder, each, values[3], builder.load(pixel, align=4))
            for each, pixel in zip(cgutils.unpack_tuple(builder, values[4]), pixels, strict=True)
        ]
        return cgutils.pack_array(builder, sums)

    return total(array, types.intp, offsets, types.float32, total), build


@intrinsic
def add_into(typing: Any, array: Any, corner: Any, offsets: Any, scale: Any, patch: Any) -> Any:
    """The patch at this corner += scale * patch"""

    def build(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        for i, pixel in enumerate(_pixels(context, builder, signature, values)):
            old, added = builder.load(pixel, align=4), builder.extract_value(values[4], i)
            builder.store(multiply_add(builder, old, values[3], added), pixel, align=4)
        return context.get_dummy_value()

    return types.void(array, types.intp, offsets, types.float32, patch), build


def _masked(builder: Any, at: Any, count: Any, vector: Any = None) -> Any:
    """Loads the first `count` floats, and zeros after them. Given a vector, it stores those."""
    lanes = ir.Constant(ir.VectorType(cgutils.int32_t, LANES), list(range(LANES)))
    limit = repeated(builder, builder.trunc(count, cgutils.int32_t), LANES)
    given = [at, cgutils.int32_t(4), builder.icmp_signed("<", lanes, limit)]
    if vector is None:
        name, result, given = "load", VECTOR, [*given, ir.Constant(VECTOR, None)]
    else:
        name, result, given = "store", ir.VoidType(), [vector, *given]
    kind = ir.FunctionType(result, [each.type for each in given])
    name = f"llvm.masked.{name}.v{LANES}f32.p0"
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), given)


def _mover(to_canvas: bool) -> Any:
    @intrinsic
    def move(
        typing: Any, canvas: Any, origin: Any, places: Any, maps: Any, at: Any, shape: Any
    ) -> Any:
        def build(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            channels, count, pitch = cgutils.unpack_tuple(builder, values[5])
            number = pitch.type

            def read(at: Any, size: Any) -> Any:
                return builder.load(at, align=4) if size is None else _masked(builder, at, size)

            def emit(is_whole: bool) -> None:
                pixels, rows = _pixels(context, builder, signature, values), []
                for i in map(number, range(LANES)):
                    start = builder.add(values[4], builder.mul(pitch, i))
                    size = builder.select(builder.icmp_signed("<", i, channels), count, number(0))
                    row = address(context, builder, maps, values[3], start, VECTOR)
                    rows.append((row, None if is_whole else size))
                if to_canvas:  # backwards, so that of a repeated place the first one stays
                    columns = transposed(builder, [read(*row) for row in rows])
                    for pixel, column in [*zip(pixels, columns, strict=True)][::-1]:
                        builder.store(column, pixel, align=4)
                    return
                vectors = transposed(builder, [read(pixel, None) for pixel in pixels])
                for (row, size), vector in zip(rows, vectors, strict=True):
                    if size is None:
                        builder.store(vector, row, align=4)
                    else:
                        _masked(builder, row, size, vector)

            full = (builder.icmp_signed(">=", n, number(LANES)) for n in (channels, count))
            with builder.if_else(builder.and_(*full)) as branches:
                for branch, is_whole in zip(branches, (True, False), strict=True):
                    with branch:
                        emit(is_whole)
            return context.get_dummy_value()

        return types.void(canvas, types.intp, places, maps, types.intp, shape), build

    return move


# Both take (canvas, origin, places, maps, at, (channels, count, pitch)). They move up to LANES
# pixels of up to LANES feature maps, which lie `pitch` apart from maps[at], to or from the canvas.
to_canvas, from_canvas = _mover(True), _mover(False)
