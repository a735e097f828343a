"""Vector instructions for kernels. A *vector* is a run of floats that is held in registers.

Numba vectorises loops over arrays, but keeps a running sum in memory: two loads and a store for
each multiply-add. With the sum in registers it is one load. LLVM maps a vector of any length
onto the registers that the processor has, so nothing here is specific to x86 or Arm.

Each `@instruction` below writes a few lines of LLVM code into the kernel that calls it. The kernel
leaves out the first argument, as in `simd.load(array, offset, 8)`.

Offsets count items from the start of a contiguous array, and are not checked. So each kernel
checks, on its way in, every size and index that it is going to make an offset of.
"""

from collections.abc import Callable, Sequence
from functools import wraps

from llvmlite import ir
from llvmlite.ir import Constant, IRBuilder, Value, VectorType
from numba import types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.cgutils import int8_t, int32_t
from numba.core.registry import cpu_target
from numba.extending import intrinsic, models, register_model

# What the processor can do. Numba keeps a separate cache for each set of these features.
FEATURES = {*cpu_target.target_context.codegen().magic_tuple()[2].split(",")}
LANES = 16 if "+avx512f" in FEATURES else 8  # the floats in the widest register
BFLOAT16 = ir.IntType(16)
Values = list[Value]  # what a kernel holds as a tuple


class Vector(types.Type):
    """Numba's type for a vector of `lanes` floats."""

    def __init__(self, lanes: int) -> None:
        self.lanes = lanes
        super().__init__(f"float32x{lanes}")


@register_model(Vector)
class _InRegisters(models.PrimitiveModel):
    def __init__(self, manager: object, vector: Vector) -> None:
        super().__init__(manager, vector, _floats(vector.lanes))


def instruction(returns: Callable[..., types.Type] = lambda *_: types.void) -> Callable:
    """Makes a function that writes LLVM code into one that a kernel can call.

    `returns` gets Numba's types of the arguments, and gives the type of the result. The function
    gets an array as a pointer, a tuple as a list, an integer as int64 and a float as float32. An
    integer that is known at compile time, as a vector's length must be, comes as a `Constant`.
    """

    def decorate(write: Callable[..., Value]) -> Callable:
        def build(context: BaseContext, builder: IRBuilder, call: Value, values: Values) -> Value:
            pairs = zip(call.args, values, strict=True)
            result = write(builder, *(_operand(context, builder, *pair) for pair in pairs))
            if isinstance(result, list):
                return cgutils.pack_array(builder, result)
            return context.get_dummy_value() if result is None else result

        @wraps(write)  # so that Numba sees its parameters
        def declare(_: object, *given: types.Type) -> tuple:
            return returns(*given)(*map(_parameter_type, given)), build

        return intrinsic(prefer_literal=True)(declare)

    return decorate


def _parameter_type(given: types.Type) -> types.Type:
    if isinstance(given, types.Integer) and not isinstance(given, types.Literal):
        return types.int64
    return types.float32 if isinstance(given, types.Float) else given


def _operand(context: BaseContext, builder: IRBuilder, kind: types.Type, value: Value) -> Value:
    if isinstance(kind, types.Array):
        return context.make_array(kind)(context, builder, value).data
    if isinstance(kind, types.IntegerLiteral):
        return Constant(value.type, kind.literal_value)
    return cgutils.unpack_tuple(builder, value) if isinstance(kind, types.BaseTuple) else value


# Pieces of LLVM code that several instructions share.


def _floats(lanes: int) -> VectorType:
    return VectorType(ir.FloatType(), lanes)


def _address(builder: IRBuilder, array: Value, offset: Value, kind: ir.Type) -> Value:
    """Returns the address of array[offset], as a pointer to a value of this kind."""
    return builder.bitcast(builder.gep(array, [offset]), kind.as_pointer())


def _rows(builder: IRBuilder, array: Value, at: Value, offsets: Values, lanes: int) -> Values:
    """Returns the address of the vector at array[at + offset], for each offset."""
    origin = builder.gep(array, [at])
    return [_address(builder, origin, offset, _floats(lanes)) for offset in offsets]


def _repeated(builder: IRBuilder, value: Value, lanes: int) -> Value:
    """Returns a vector with the value in every lane."""
    empty = Constant(VectorType(value.type, lanes), None)
    first = builder.insert_element(empty, value, int32_t(0))
    return builder.shuffle_vector(first, first, Constant(VectorType(int32_t, lanes), None))


def _shuffled(builder: IRBuilder, first: Value, second: Value, picks: Sequence[int]) -> Value:
    """Returns the picked lanes of two vectors, counting on from the first into the second."""
    return builder.shuffle_vector(
        first, second, Constant(VectorType(int32_t, len(picks)), [*picks])
    )


def _multiply_add(builder: IRBuilder, total: Value, scale: Value, vector: Value) -> Value:
    fused = ["contract"]  # allows one instruction for both, where there is one
    scales = _repeated(builder, scale, vector.type.count)
    return builder.fadd(total, builder.fmul(scales, vector, flags=fused), flags=fused)


def call_by_name(builder: IRBuilder, name: str, operands: Values, result: ir.Type = None) -> Value:
    """Calls an outside function, such as one of LLVM's own. `result` is its type, if it has one."""
    kind = ir.FunctionType(result or ir.VoidType(), [operand.type for operand in operands])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), operands)


# Instructions on one vector.


@instruction(lambda lanes: Vector(lanes.literal_value))
def zeros(builder: IRBuilder, lanes: Constant) -> Value:
    """Returns a vector of zeros."""
    return Constant(_floats(lanes.constant), None)


@instruction(lambda array, offset, lanes: Vector(lanes.literal_value))
def load(builder: IRBuilder, array: Value, offset: Value, lanes: Constant) -> Value:
    """Returns array[offset : offset + lanes]. Of bfloat16 items, the even ones come first.

    A bfloat16 is the upper half of a float. So a pair of them becomes two floats by a shift and a
    mask, which is faster than keeping them in order. `in_order` sorts the lanes of a sum of those.
    """
    n = lanes.constant
    if array.type.pointee != BFLOAT16:
        return builder.load(_address(builder, array, offset, _floats(n)), align=4)
    words = VectorType(int32_t, max(n // 2, 1))
    kind = words if n > 1 else VectorType(BFLOAT16, 1)
    pairs = builder.zext(builder.load(_address(builder, array, offset, kind), align=2), words)
    even, odd = (
        builder.shl(pairs, Constant(words, 16)),
        builder.and_(pairs, Constant(words, -65536)),
    )
    return builder.bitcast(_shuffled(builder, even, odd, range(n)), _floats(n))


@instruction(lambda vector, array: vector)
def in_order(builder: IRBuilder, vector: Value, array: Value) -> Value:
    """Returns the vector with its lanes in order, given the array that it was loaded from."""
    n, is_split = vector.type.count, array.type.pointee == BFLOAT16
    order = [i // 2 + i % 2 * n // 2 if is_split else i for i in range(n)]
    return _shuffled(builder, vector, vector, order)


@instruction(lambda total, scale, vector: total)
def add_scaled(builder: IRBuilder, total: Value, scale: Value, vector: Value) -> Value:
    """Returns total + scale * vector."""
    return _multiply_add(builder, total, scale, vector)


@instruction()
def store(builder: IRBuilder, array: Value, offset: Value, vector: Value) -> None:
    """Writes the vector to the array, from array[offset] on."""
    builder.store(vector, _address(builder, array, offset, vector.type), align=4)


@instruction()
def copy(builder: IRBuilder, target: Value, to: Value, source: Value, at: Value) -> None:
    """Copies 16 items from source[at] on to target[to]."""
    kind = VectorType(source.type.pointee, 16)
    items = builder.load(_address(builder, source, at, kind), align=2)
    builder.store(items, _address(builder, target, to, kind), align=2)


@instruction()
def stream(builder: IRBuilder, array: Value, offset: Value, vector: Value) -> None:
    """Stores straight to memory, which spares reading the old values into the cache first.

    The address must be a multiple of 64, and `end_streams` must follow.
    """
    written = builder.store(vector, _address(builder, array, offset, vector.type), align=64)
    written.set_metadata("nontemporal", builder.module.add_metadata([int32_t(1)]))


@instruction()
def end_streams(builder: IRBuilder) -> None:
    """Waits until other threads can see what `stream` wrote."""
    builder.fence("seq_cst")


@instruction()
def prefetch(builder: IRBuilder, array: Value, offset: Value) -> None:
    """Starts to fetch array[offset] from memory. It is harmless past the array's end."""
    options = map(int32_t, (0, 2, 1))  # for reading, into the L2 cache, as data
    call_by_name(builder, "llvm.prefetch.p0", [_address(builder, array, offset, int8_t), *options])


@instruction(lambda flags, offset: types.int64)
def flags_as_bits(builder: IRBuilder, flags: Value, offset: Value) -> Value:
    """Returns 64 bits, of which bit i says whether the byte flags[offset + i] is set."""
    loaded = builder.load(_address(builder, flags, offset, VectorType(int8_t, 64)), align=1)
    is_set = builder.icmp_unsigned("!=", loaded, Constant(loaded.type, None))
    return builder.bitcast(is_set, ir.IntType(64))


@instruction(lambda bits: types.int64)
def lowest_bit(builder: IRBuilder, bits: Value) -> Value:
    """Returns the position of the lowest bit that is set."""
    return builder.cttz(bits, cgutils.false_bit)


# Instructions on a tuple of vectors, called *rows*. In an array, row i lies at `at + offsets[i]`.


@instruction(lambda table, first, count: types.UniTuple(types.int64, count.literal_value))
def take(builder: IRBuilder, table: Value, first: Value, count: Constant) -> Value:
    """Returns the offsets table[first : first + count]."""
    kind = ir.ArrayType(first.type, count.constant)
    return builder.load(_address(builder, table, first, kind), align=8)


@instruction(lambda step, count: types.UniTuple(types.int64, count.literal_value))
def spaced(builder: IRBuilder, step: Value, count: Constant) -> Values:
    """Returns `count` offsets: 0, step, 2 * step, and so on."""
    return [builder.mul(step, step.type(i)) for i in range(count.constant)]


@instruction(lambda array, at, offsets, n: types.UniTuple(Vector(n.literal_value), len(offsets)))
def load_rows(builder: IRBuilder, array: Value, at: Value, offsets: Values, n: Constant) -> Values:
    """Returns the rows of an array, each of n floats."""
    return [builder.load(row, align=4) for row in _rows(builder, array, at, offsets, n.constant)]


@instruction()
def store_rows(builder: IRBuilder, array: Value, at: Value, offsets: Values, rows: Values) -> None:
    """Writes the rows, the last one first. So where an offset is repeated, the first row stays."""
    addresses = _rows(builder, array, at, offsets, rows[0].type.count)
    for row, address in zip(rows[::-1], addresses[::-1], strict=True):
        builder.store(row, address, align=4)


@instruction(lambda totals, scale, rows: totals)
def add_scaled_rows(builder: IRBuilder, totals: Values, scale: Value, rows: Values) -> Values:
    """Returns totals + scale * rows."""
    pairs = zip(totals, rows, strict=True)
    return [_multiply_add(builder, total, scale, row) for total, row in pairs]


@instruction()
def add_to_rows(
    builder: IRBuilder, array: Value, at: Value, offsets: Values, scale: Value, rows: Values
) -> None:
    """Adds scale * rows to those of the array. It takes one at a time, to spare registers."""
    addresses = _rows(builder, array, at, offsets, rows[0].type.count)
    for row, address in zip(rows, addresses, strict=True):
        total = _multiply_add(builder, builder.load(address, align=4), scale, row)
        builder.store(total, address, align=4)


@instruction(lambda rows: rows)
def transposed(builder: IRBuilder, rows: Values) -> Values:
    """Returns the columns of a square. It swaps the off-diagonal quarters of each 2×2, 4×4, ..."""
    size = len(rows)
    for bit in (2**power for power in range(size.bit_length() - 1)):
        upper = [size + j - bit if j & bit else j for j in range(size)]
        lower = [pick + bit for pick in upper]
        rows = [
            _shuffled(builder, rows[i & ~bit], rows[i | bit], lower if i & bit else upper)
            for i in range(size)
        ]
    return rows


# At the edge of an array, only the first (height, width) = `shape` of a square of LANES rows exist.


def _masked_rows(
    builder: IRBuilder, array: Value, at: Value, offsets: Values, shape: Values
) -> list:
    """Returns each row's address, alignment and mask, as LLVM's masked instructions take them."""
    (height, width), lanes = shape, Constant(VectorType(int32_t, LANES), list(range(LANES)))
    operands = []
    for i, address in enumerate(_rows(builder, array, at, offsets, LANES)):
        exists = builder.icmp_signed("<", height.type(i), height)
        length = builder.trunc(builder.select(exists, width, width.type(0)), int32_t)
        mask = builder.icmp_signed("<", lanes, _repeated(builder, length, LANES))
        operands.append([address, int32_t(4), mask])
    return operands


@instruction(lambda array, at, offsets, shape: types.UniTuple(Vector(LANES), LANES))
def load_edge(
    builder: IRBuilder, array: Value, at: Value, offsets: Values, shape: Values
) -> Values:
    """Returns a square of rows, with zeros outside `shape`."""
    name, zero = f"llvm.masked.load.v{LANES}f32.p0", Constant(_floats(LANES), None)
    rows = _masked_rows(builder, array, at, offsets, shape)
    return [call_by_name(builder, name, [*row, zero], zero.type) for row in rows]


@instruction()
def store_edge(
    builder: IRBuilder, array: Value, at: Value, offsets: Values, shape: Values, rows: Values
) -> None:
    """Writes the part of a square of rows that lies inside `shape`."""
    for row, where in zip(rows, _masked_rows(builder, array, at, offsets, shape), strict=True):
        call_by_name(builder, f"llvm.masked.store.v{LANES}f32.p0", [row, *where])
