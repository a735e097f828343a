"""A linear layer's gradients, as two products of a sparse matrix and a dense one.

Each row of such a product is a weighted sum of a few rows of the dense matrix. A sample's input
gradient sums the weight rows of its kept units, and a unit's weight gradient sums the inputs of
the samples that kept it. `sum_block` is that one inner loop.

With so little arithmetic left, the time goes into fetching rows. So a product works on one block
of the dense matrix at a time, and copies it into a buffer first. In their own place, rows that lie
a power of two apart would evict each other from the cache.
"""

import numpy as np
import torch
from numba import uintp
from numpy import ndarray
from torch import Tensor

from sparsegrad_lab._internal.kernels import check_shapes, runtime, simd
from sparsegrad_lab._internal.kernels.runtime import Floats, Floats2D, Ints, Values2D, ceil_div
from sparsegrad_lab.meters.flops import add_flops
from sparsegrad_lab.sparse.kernels.entries import Entries, Lists, list_entries, regroup
from sparsegrad_lab.sparse.selection import Selection

WIDE = 8 * simd.LANES  # floats that are summed at a time, in half of AVX2's registers
HALF = WIDE // 2
TALL = 512  # rows in a block, at most
BUFFER_ITEMS = TALL * (WIDE + HALF)  # a part of the L2 cache that a block can count on
STREAMED_FLOATS = 2**20  # a gradient this large would not stay in the caches anyway
WRITE, ADD, STREAM = range(3)  # what becomes of a sum
UNWANTED, ALL_UNITS = np.empty((0, 0), np.float32), np.empty(0, np.int64)

Row = tuple[ndarray, int, float]  # an array, where the row starts in it, and a factor for ADD
Rows = tuple[ndarray, int, int]  # an array, where row 0 starts, and the distance from row to row
Terms = tuple[ndarray, ndarray, int, int]  # index[j] and value[j], for first <= j < last


@runtime.inline
def sum_block(out: Row, dense: Rows, terms: Terms, how: int, left: int, lanes: int) -> None:
    """Sums value[j] times row index[j] into `out`, for `lanes` columns from column `left` on."""
    (target, at, factor), (rows, origin, pitch), (index, value, first, last) = out, dense, terms
    total = simd.zeros(lanes)
    for j in range(uintp(first), uintp(last)):  # the total stays in registers
        row = simd.load(rows, origin + left + index[j] * pitch, lanes)
        total = simd.add_scaled(total, value[j], row)
    total = simd.in_order(total, rows)
    if how == ADD:
        total = simd.add_scaled(simd.load(target, at + left, lanes), factor, total)
    if how == STREAM and lanes >= 16:
        simd.stream(target, at + left, total)
    else:
        simd.store(target, at + left, total)


@runtime.uncounted
def _sum_rows(out: Row, dense: Rows, lists: Lists, how: int, width: int) -> None:
    """Does `sum_block` for `width` columns of each list, with the longest vectors that fit."""
    (target, left, factor), (bounds, column, value) = out, lists
    for row in range(len(bounds)):
        to = target, row * target.shape[1] + left, factor
        terms, done = (column, value, bounds[row, 0], bounds[row, 1]), 0
        if how == ADD and terms[2] == terms[3]:
            continue
        for i in range(0, min(width, 256) * (how != STREAM and factor == 1), 16):
            simd.prefetch(target, to[1] + 2 * target.shape[1] + i)
        while width - done >= WIDE:
            sum_block(to, dense, terms, how, done, WIDE)
            done += WIDE
        if width - done >= HALF:
            sum_block(to, dense, terms, how, done, HALF)
            done += HALF
        while width - done >= 8:
            sum_block(to, dense, terms, how, done, 8)
            done += 8
        for rest in range(done, width):
            sum_block(to, dense, terms, how, rest, 1)


@runtime.compiled
def _multiply_strips(
    part: int, parts: int, lists: Lists, dense: Values2D, out: Floats2D, work: Floats, rate: float
) -> None:
    """Computes this thread's strips of lists @ dense, a block of `dense` at a time.

    It writes them to `out`. With a `rate`, it subtracts that multiple of them instead. The entries
    of row r in block b run from bounds[b, r, 0] to bounds[b, r, 1]. They count from its top.
    """
    (bounds, column, value), (height, width) = lists, dense.shape
    tall, strip = ceil_div(height, len(bounds)), ceil_div(width, parts * HALF) * HALF
    is_aligned = out.ctypes.data % 64 == 0 and width % 16 == 0
    is_streamed = is_aligned and len(bounds) == 1 and out.size >= STREAMED_FLOATS
    is_copied = len(work) > 0 and len(value) > 2 * height
    if is_copied and strip * tall > BUFFER_ITEMS:
        strip = BUFFER_ITEMS // tall // WIDE * WIDE
    for left in range(part * strip, width, parts * strip):
        size = min(strip, width - left)
        for block in range(len(bounds)):
            source, origin, pitch = dense.reshape(-1), block * tall * width + left, width
            if is_copied and size >= 16:
                source, pitch = work.view(dense.dtype), ceil_div(size, 16) * 16  # aligned rows
                for row in range(min(tall, height - block * tall)):
                    for step in range(0, size, 16):
                        i = min(step, size - 16)  # the last step may overlap the one before
                        at = origin + row * width + i
                        simd.prefetch(dense, at + 8 * width)  # the hardware cannot foresee this
                        simd.copy(source, part * BUFFER_ITEMS + row * pitch + i, dense, at)
                origin = part * BUFFER_ITEMS
            how = ADD if block or rate else STREAM if is_streamed else WRITE
            to, of_block = (out, left, -rate or 1.0), (bounds[block], column, value)
            _sum_rows(to, (source, origin, pitch), of_block, how, size)
    simd.end_streams()


@runtime.compiled
def _cut_lists(part: int, parts: int, entries: Entries, units: int, bounds: ndarray) -> None:
    """Cuts each sample's list into blocks of units, and counts each unit from its block's top."""
    (start, stop, column, _), tall = entries, ceil_div(units, len(bounds))
    for row in runtime.my_range(part, parts, len(stop)):
        j = start[row] if len(bounds) > 1 else stop[row]
        for block in range(len(bounds)):
            bounds[block, row, 0] = j if block else start[row]
            while j < stop[row] and column[j] < (block + 1) * tall:
                column[j] -= block * tall
                j += 1
            bounds[block, row, 1] = j


@runtime.kernel
def _gradients(
    threads: int,
    entries: Entries,
    units: int,
    rows: Ints,  # the units that `grad_weight` has a row for; empty if it has one for each
    factors: tuple[Values2D, Values2D],  # x and the weight
    gradients: tuple[Floats2D, Floats2D],  # of those two; each is empty if it is not wanted
    work: Floats,  # the threads' buffers, and then room for the regrouped entries
    rate: np.float32,
) -> int:
    """Fills in the gradients, and returns the number of multiply-adds."""
    (start, stop, column, value), (x, weight), (grad_x, grad_weight) = entries, factors, gradients
    buffers, rest = work[: len(work) - 2 * len(value)], work[len(work) - 2 * len(value) :]
    first = np.empty((ceil_div(len(x), TALL), units + 1), np.int64)
    by_unit = first, rest[: len(value)].view(np.int32), rest[len(value) :]
    if grad_weight.size:
        sizes = ceil_div(len(x), len(first)), 1, 62, units  # a chunk is a block, and has one tile
        busy = min(threads, len(first))
        runtime.spread(busy, regroup, (entries, np.zeros(1, np.int64), sizes, by_unit))
    if grad_x.size:
        bounds = np.empty((ceil_div(units, TALL), len(stop), 2), np.int64)
        runtime.spread(threads if len(bounds) > 1 else 1, _cut_lists, (entries, units, bounds))
        product = (bounds, column, value), weight, grad_x, buffers, np.float32(0)
        runtime.spread(threads, _multiply_strips, product)
    if grad_weight.size:
        bounds = np.empty((len(first), len(grad_weight), 2), np.int64)
        for block, row in np.ndindex(bounds.shape[:2]):
            unit = rows[row] if len(rows) else row
            bounds[block, row, 0], bounds[block, row, 1] = (
                first[block, unit],
                first[block, unit + 1],
            )
        product = (bounds, by_unit[1], by_unit[2]), x, grad_weight, buffers, rate
        runtime.spread(threads, _multiply_strips, product)
    count = 0
    for sample in range(len(stop)):
        count += stop[sample] - start[sample]
    return count * (x.shape[1] + weight.shape[1])


def linear_gradients(
    kept: Selection,
    x: Tensor | None,
    weight: Tensor | None,
    rows: ndarray | None = None,
    update: tuple[Tensor, float] | None = None,
) -> tuple[Tensor | None, Tensor | None]:
    """Returns masked @ weight and masked.T @ x in float32, each if its factor is given.

    `rows` are the units that any sample kept, in order. The second result then has those alone.
    With `update` = (parameter, rate), it is the parameter, less that multiple of the product.
    """
    (samples, units), (grad_weight, rate) = kept.g.shape, update or (None, 0.0)
    unwanted = UNWANTED if kept.g.dtype is torch.float32 else UNWANTED.view(np.uint16)
    inputs = unwanted if x is None else runtime.array(x)
    weights = unwanted if weight is None else runtime.array(weight)
    width, grad_x = max(inputs.shape[-1], weights.shape[-1]), None
    reused_rows = 0  # a copy pays only if it is large, and its rows are used more than twice
    if x is not None:
        shape = units if rows is None else len(rows), width
        grad_weight = runtime.empty(*shape) if grad_weight is None else grad_weight
        check_shapes(input=(inputs.shape, (samples, width)), weight=(grad_weight.shape, shape))
        reused_rows = samples * (kept.count > 2 * samples)
    if weight is not None:
        check_shapes(weight=(weights.shape, (units, width)))
        grad_x = runtime.empty(samples, width)
        reused_rows = max(reused_rows, units * (kept.count > 2 * units))
    threads = runtime.threads_for((kept.count + units) * width // 8)
    buffers = threads * BUFFER_ITEMS * inputs.itemsize // 4 * (reused_rows * width > TALL * WIDE)
    entries, work = list_entries(kept, spare=buffers + 2 * kept.count)
    rows = ALL_UNITS if rows is None else rows
    out = tuple(UNWANTED if t is None else t.numpy(force=True) for t in (grad_x, grad_weight))
    inputs = inputs.copy() if rate and np.may_share_memory(inputs, out[1]) else inputs
    add_flops(2 * _gradients(threads, entries, units, rows, (inputs, weights), out, work, rate))
    return grad_x, grad_weight
