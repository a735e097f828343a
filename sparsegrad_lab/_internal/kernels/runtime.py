"""Compiling kernels, and running them on torch's own threads.

Numba's `parallel=True` does not suit a guest in torch's process: its OpenMP layer resets torch's
thread count and aborts after a fork, and its portable layer aborts when two Python threads use it.
A pool of our own would fight torch's, whose threads spin for a while after each op. So `spread`
hands work to the OpenMP pool that torch already runs. Without one, kernels run on one thread.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
import numpy as np
import torch
from filelock import FileLock
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from torch import Tensor

from sparsegrad_lab._internal.kernels import OPENMP, threads

Team = tuple[int, int]  # the address of OpenMP's GOMP_parallel, and how many threads to use
ALONE: Team = 0, 1
SMALL = 20_000  # below this many steps, waking a thread costs more than it saves
PATIENCE = 300  # seconds to wait for another process to compile a kernel

inline = numba.njit(inline="always")
compiled = numba.njit(fastmath={"reassoc"})  # sums may be reordered, so that they vectorise


def team(steps: int, most: int = 2**31) -> Team:
    return (OPENMP, min(threads(), most)) if steps >= SMALL else ALONE


def kernel(arguments: str) -> Callable[[Any], Any]:
    """Compile `function(team, ...)` for these argument types, through the disk cache.

    Numba caches beside the source, or in the user's cache folder if that is read-only. When a
    classroom's processes start together, one compiles and the others wait for its result.

    A kernel fills in its arguments, and returns numbers at most. To return an array, Numba runs
    some Python, and it turns a Ctrl+C that arrives there into a SystemError.
    """
    signature = f"(UniTuple(intp, 2), {arguments})"

    def compile_(function: Any) -> Any:
        try:
            cached = numba.njit(nogil=True, cache=True)(function)
            with FileLock(Path(cached.stats.cache_path, "kernels.lock"), timeout=PATIENCE):
                try:
                    cached.compile(signature)
                except Exception:  # a damaged file
                    cached.recompile()  # empties the cache
                    cached.compile(signature)
            cached.disable_compile()
            return cached
        except Exception:  # nowhere to cache, or no way to lock; a real error comes again
            return numba.njit(signature, nogil=True)(function)

    return compile_


@inline
def my_range(part: int, parts: int, count: int) -> range:
    return range(count * part // parts, count * (part + 1) // parts)


@intrinsic
def spread(typing: Any, team: Any, function: Any, arguments: Any) -> Any:
    """Call `function(part, parts, *arguments)` for each part, one part to a thread."""
    call = function.get_call_type(typing, (types.intp, types.intp, *arguments), {})
    callee = function.dispatcher.overloads[call.args]

    def build(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        address, parts = cgutils.unpack_tuple(builder, values[0])
        packed = cgutils.make_anonymous_struct(builder, [parts.type(0), parts, values[2]])
        job = cgutils.alloca_once_value(builder, packed)  # the next part, parts, the arguments

        # What each thread runs: take the next part until none is left.
        kind = ir.FunctionType(ir.VoidType(), [job.type])
        worker = ir.Function(builder.module, kind, builder.module.get_unique_name("worker"))
        worker.linkage = "internal"
        entry, take, work, stop = (worker.append_basic_block() for _ in range(4))
        inner = ir.IRBuilder(entry)
        counter, *fields = (cgutils.gep_inbounds(inner, worker.args[0], 0, i) for i in range(3))
        count, given = map(inner.load, fields)
        inner.branch(take)
        inner.position_at_end(take)
        part = inner.atomic_rmw("add", counter, parts.type(1), "monotonic")
        inner.cbranch(inner.icmp_signed("<", part, count), work, stop)
        inner.position_at_end(work)
        unpacked = [part, count, *cgutils.unpack_tuple(inner, given, len(arguments))]
        context.call_internal_no_propagate(inner, callee.fndesc, call, unpacked)
        inner.branch(take)
        inner.position_at_end(stop)
        inner.ret_void()
        context.add_linking_libs([callee.library])

        int32 = cgutils.int32_t
        parallel = ir.FunctionType(ir.VoidType(), [worker.type, job.type, int32, int32])
        with builder.if_else(builder.icmp_signed(">", parts, parts.type(1))) as (many, one):
            with many:
                start = builder.inttoptr(address, parallel.as_pointer())
                builder.call(start, [worker, job, builder.trunc(parts, int32), int32(0)])
            with one:
                builder.call(worker, [job])
        return context.get_dummy_value()

    return types.void(team, function, arguments), build


def array(tensor: Tensor) -> np.ndarray:
    return tensor.contiguous().numpy(force=True)


def empty(*shape: int) -> np.ndarray:
    """Working memory comes from torch's allocator, so that `measure` sees it."""
    return torch.empty(shape, dtype=torch.float32, device="cpu").numpy()
