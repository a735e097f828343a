"""Compiles kernels with Numba, and runs them on torch's own threads.

A *kernel* is a compiled function that Python calls. It cuts its work into *parts*, one for each
thread, and `spread` runs them.

Numba's `parallel=True` does not suit torch's process: its OpenMP layer resets torch's thread count
and aborts after a fork, and its portable layer aborts when two Python threads use it. A pool of
our own would compete with torch's, whose threads spin for a while after each op. So `spread` hands
the parts to the OpenMP pool that torch already runs. Without one, kernels run on one thread.
"""

import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, get_args, get_origin

import numba
import numpy as np
import torch
from filelock import FileLock
from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.dispatcher import Dispatcher
from numba.extending import intrinsic, register_jitable
from torch import Tensor

from sparsegrad_lab._internal.kernels import OPENMP, max_threads
from sparsegrad_lab._internal.kernels.simd import call_by_name

SMALL = 20_000  # below this many steps, waking a thread costs more than it saves
PATIENCE = 300  # seconds to wait for another process to compile a kernel

# Contiguous arrays. A kernel is compiled for the types that its parameters are annotated with.
Floats = Annotated[np.ndarray, types.float32[::1]]
Floats2D = Annotated[np.ndarray, types.float32[:, ::1]]
Floats3D = Annotated[np.ndarray, types.float32[:, :, ::1]]
Ints = Annotated[np.ndarray, types.int64[::1]]
# NumPy has no bfloat16. That is the upper half of a float32, so an array holds it as a uint16.
Values2D = Annotated[np.ndarray, types.float32[:, ::1], types.uint16[:, ::1]]  # one or the other

# Decorators for the functions that a kernel calls.
compiled = numba.njit(fastmath={"reassoc"})  # sums may be reordered, so that they vectorise
inline = numba.njit(inline="always")
# These two keep no reference counts, which take time in a short loop. So they cannot allocate.
uncounted = numba.njit(_nrt=False)
inner_loop = numba.njit(_nrt=False, forceinline=True)

# Cached code finds OpenMP by this name, since the address differs from process to process.
# The name must have an address even if there is no OpenMP, but then it is never called.
_RUN_ON_THREADS = "sparsegrad_lab_GOMP_parallel"
binding.add_symbol(_RUN_ON_THREADS, OPENMP or 1)


def kernel(function: Callable[..., object]) -> Dispatcher:
    """Compiles the function now for the types in its annotations, or loads it from the disk cache.

    Numba caches beside the source, or in the user's cache folder if that is read-only. When a
    classroom's processes start together, one compiles and the others wait for its result.

    A kernel fills in its arguments, and returns numbers at most. To return an array, Numba runs
    some Python, and it turns a Ctrl+C that arrives there into a SystemError.
    """
    parameters = inspect.signature(function).parameters.values()
    signatures = [*{tuple(_numba_type(p.annotation, i) for p in parameters): i for i in (0, -1)}]
    try:
        cached = numba.njit(nogil=True, cache=True)(function)
        with FileLock(Path(cached.stats.cache_path, "kernels.lock"), timeout=PATIENCE):
            for signature in signatures:
                try:
                    cached.compile(signature)
                except Exception:  # a damaged file
                    cached.recompile()  # empties the cache
                    cached.compile(signature)
        cached.disable_compile()
        return cached
    except Exception:  # nowhere to cache, or no way to lock; a real error comes again
        return numba.njit(signatures, nogil=True)(function)


def _numba_type(annotation: Any, choice: int) -> types.Type:
    """Returns Numba's type for one of the arrays above, a class of numbers, or a tuple of those."""
    if get_origin(annotation) is tuple:
        return types.Tuple([_numba_type(item, choice) for item in get_args(annotation)])
    if get_origin(annotation) is Annotated:
        return get_args(annotation)[1:][choice]
    return numba.typeof(annotation(0))


def array(tensor: Tensor) -> np.ndarray:
    """Returns the tensor's values as a contiguous array, which shares its memory if it can."""
    values = tensor.contiguous()
    return (values.view(torch.uint16) if values.dtype is torch.bfloat16 else values).numpy(
        force=True
    )


def empty(*shape: int) -> Tensor:
    """Returns memory for a kernel to fill. Torch allocates it, so that `measure` sees it."""
    return torch.empty(shape, dtype=torch.float32, device="cpu")


def threads_for(steps: int) -> int:
    """Returns the number of threads that this much work is worth."""
    return max_threads() if steps >= SMALL else 1


@register_jitable
def ceil_div(a: int, b: int) -> int:
    """Returns a / b, rounded up. Both Python and kernels can call it."""
    return -(-a // b)


@inline
def my_range(part: int, parts: int, count: int) -> range:
    """Returns this part's share of range(count)."""
    return range(count * part // parts, count * (part + 1) // parts)


def _borrowed(builder: ir.IRBuilder, kind: types.Type, value: ir.Value) -> ir.Value:
    """Returns the value with no reference count in its arrays, as threads would compete for it."""
    if isinstance(kind, types.Array):  # its first field points to the count
        return builder.insert_value(value, value.type.elements[0](None), 0)
    for i, item in enumerate(kind if isinstance(kind, types.BaseTuple) else ()):
        part = _borrowed(builder, item, builder.extract_value(value, i))
        value = builder.insert_value(value, part, i)
    return value


@intrinsic
def spread(typing: object, parts: types.Type, function: types.Type, arguments: types.Type) -> tuple:
    """In a kernel, `spread(parts, function, arguments)` runs the parts on that many threads.

    Each part is a call of `function(part, parts, *arguments)`. An error in a part is lost, so the
    kernel must check its input beforehand.
    """
    call = function.get_call_type(typing, (types.intp, types.intp, *arguments), {})
    callee = function.dispatcher.overloads[call.args]

    def build(context: BaseContext, builder: ir.IRBuilder, _: object, values: list) -> ir.Value:
        # The threads share a job: the number of the next part, the parts, and the arguments.
        threads, given = values[0], _borrowed(builder, arguments, values[2])
        packed = cgutils.make_anonymous_struct(builder, [threads.type(0), threads, given])
        job = cgutils.alloca_once_value(builder, packed)

        # Each thread runs this worker, which takes the next part until none is left.
        kind = ir.FunctionType(ir.VoidType(), [job.type])
        worker = ir.Function(builder.module, kind, builder.module.get_unique_name("worker"))
        worker.linkage = "internal"
        entry, take, work, stop = (worker.append_basic_block() for _ in range(4))
        inner = ir.IRBuilder(entry)
        counter, *fields = (cgutils.gep_inbounds(inner, worker.args[0], 0, i) for i in range(3))
        count, given = map(inner.load, fields)
        inner.branch(take)
        with inner.goto_block(take):
            part = inner.atomic_rmw("add", counter, threads.type(1), "monotonic")
            inner.cbranch(inner.icmp_signed("<", part, count), work, stop)
        with inner.goto_block(work):
            unpacked = [part, count, *cgutils.unpack_tuple(inner, given, len(arguments))]
            context.call_internal_no_propagate(inner, callee.fndesc, call, unpacked)
            inner.branch(take)
        with inner.goto_block(stop):
            inner.ret_void()
        context.add_linking_libs([callee.library])

        int32 = cgutils.int32_t
        with builder.if_else(builder.icmp_signed(">", threads, threads.type(1))) as (many, one):
            with many:
                pointers = (builder.bitcast(each, cgutils.voidptr_t) for each in (worker, job))
                operands = [*pointers, builder.trunc(threads, int32), int32(0)]
                call_by_name(builder, _RUN_ON_THREADS, operands)
            with one:
                builder.call(worker, [job])
        return context.get_dummy_value()

    return types.void(types.intp, function, arguments), build
