"""A linear layer's gradients, as two products of a sparse matrix and a dense one.

Each row of such a product is a weighted sum of a few rows of the dense matrix. A sample's input
gradient sums the weight rows of its kept units, and a unit's weight gradient sums the inputs of
the samples that kept it. `sum_block` is that one inner loop.

With so little arithmetic left, the time goes into fetching rows. So a product works on one block
of the dense matrix at a time, and copies it into a buffer first. In their own place, rows that lie
a power of two apart would evict each other from the cache.
"""

import numpy as np
from numba import uintp
from numpy import ndarray
from torch import Tensor

from sparsegrad_lab._internal.kernels import check_shapes, runtime, simd
from sparsegrad_lab._internal.kernels.runtime import Floats, Floats2D, Ints, ceil_div
from sparsegrad_lab.meters.flops import add_flops
from sparsegrad_lab.sparse.kernels.entries import Entries, Lists, list_entries, regroup
from sparsegrad_lab.sparse.selection import Selection

WIDE = 8 * simd.LANES  # floats that are summed at a time, in half of AVX2's registers
TALL = 512  # rows in a block, at most
BUFFER_FLOATS = TALL * WIDE  # a part of the L2 cache that a block can count on
STREAMED_FLOATS = 2**20  # a gradient this large would not stay in the caches anyway
WRITE, ADD, STREAM = range(3)  # what becomes of a sum
UNWANTED, ALL_UNITS = np.empty((0, 0), np.float32), np.empty(0, np.int64)

Row = tuple[ndarray, int]  # an array, and where the row starts in it
Rows = tuple[ndarray, int, int]  # the same for row 0, and the distance from row to row
Terms = tuple[ndarray, ndarray, int, int]  # index[j] and value[j], for first <= j < last


@runtime.inline
def sum_block(out: Row, dense: Rows, terms: Terms, how: int, left: int, lanes: int) -> None:
    """Sums value[j] times row index[j] into `out`, for `lanes` columns from column `left` on."""
    (target, at), (rows, origin, pitch), (index, value, first, last) = out, dense, terms
    total = simd.load(target, at + left, lanes) if how == ADD else simd.zeros(lanes)
    for j in range(uintp(first), uintp(last)):  # the total stays in registers
        row = simd.load(rows, origin + left + index[j] * pitch, lanes)
        total = simd.add_scaled(total, value[j], row)
    if how == STREAM and lanes >= 16:
        simd.stream(target, at + left, total)
    else:
        simd.store(target, at + left, total)


@runtime.inner_loop
def _sum_rows(out: Row, dense: Rows, terms: Terms, how: int, width: int) -> None:
    """Does `sum_block` for `width` columns, with the longest vectors that fit."""
    done = 0
    while width - done >= WIDE:
        sum_block(out, dense, terms, how, done, WIDE)
        done += WIDE
    while width - done >= 32:
        sum_block(out, dense, terms, how, done, 32)
        done += 32
    while width - done >= 8:
        sum_block(out, dense, terms, how, done, 8)
        done += 8
    for column in range(done, width):
        sum_block(out, dense, terms, how, column, 1)


@runtime.compiled
def _multiply_strips(
    part: int, parts: int, lists: Lists, dense: Floats2D, out: Floats2D, buffer: Floats, how: int
) -> None:
    """Computes this thread's strips of the columns of `out`, a block of `dense` at a time.

    The entries of row r that fall in block b run from bounds[b, r] to bounds[b + 1, r].
    """
    (bounds, column, value), (height, width) = lists, dense.shape
    blocks, strip = len(bounds) - 1, ceil_div(width, parts * WIDE) * WIDE
    tall = ceil_div(height, blocks)
    is_copied = len(buffer) > 0 and bounds[-1, -1] - bounds[0, 0] > 2 * height
    if is_copied:
        strip = min(strip, TALL // tall * WIDE)
    for left in range(part * strip, width, parts * strip):
        size = min(strip, width - left)
        for block in range(blocks):
            source, origin, pitch, top = dense.reshape(-1), left, width, block * tall
            if is_copied and size >= 16:
                source, pitch = buffer, ceil_div(size, 16) * 16  # so that every row is aligned
                origin = part * BUFFER_FLOATS - top * pitch
                for row in range(top, min(top + tall, height)):
                    for step in range(0, size, 16):
                        i = min(step, size - 16)  # the last step may overlap the one before
                        at = row * width + left + i
                        simd.prefetch(dense, at + 8 * width)  # the hardware cannot foresee this
                        simd.store(buffer, origin + row * pitch + i, simd.load(dense, at, 16))
            for row in range(len(out)):
                for i in range(0, min(size, 256) * (how != STREAM), 16):
                    simd.prefetch(out, (row + 2) * width + left + i)
                terms = column, value, bounds[block, row], bounds[block + 1, row]
                to = out, row * width + left
                _sum_rows(to, (source, origin, pitch), terms, ADD if block else how, size)
    simd.end_streams()


@runtime.compiled
def _product(threads: int, lists: Entries, dense: Floats2D, out: Floats2D, buffer: Floats) -> None:
    """Computes out = lists @ dense. It first finds where each list passes into the next block."""
    (start, stop, column, value), blocks = lists, ceil_div(len(dense), TALL)
    bounds, tall = np.empty((blocks + 1, len(out)), np.int64), ceil_div(len(dense), blocks)
    for row in range(len(out)):
        j = bounds[0, row] = start[row]
        for block in range(1, blocks):
            while j < stop[row] and column[j] < block * tall:
                j += 1
            bounds[block, row] = j
        bounds[blocks, row] = stop[row]
    is_aligned = out.ctypes.data % 64 == 0 and out.shape[1] % 16 == 0
    how = STREAM if is_aligned and blocks == 1 and out.size >= STREAMED_FLOATS else WRITE
    runtime.spread(threads, _multiply_strips, ((bounds, column, value), dense, out, buffer, how))


@runtime.kernel
def _gradients(
    threads: int,
    entries: Entries,
    units: int,
    rows: Ints,  # the units that `grad_weight` has a row for; empty if it has one for each
    x: Floats2D,
    weight: Floats2D,
    grad_x: Floats2D,  # each gradient is empty if it is not wanted
    grad_weight: Floats2D,
    work: Floats,  # the threads' buffers, and then room for the regrouped entries
) -> int:
    """Fills in the gradients, and returns the number of multiply-adds."""
    start, stop, _, value = entries
    buffer, rest = work[: len(work) - 2 * len(value)], work[len(work) - 2 * len(value) :]
    if grad_x.size:
        _product(threads, entries, weight, grad_x, buffer)
    if grad_weight.size:
        first, one_position = np.empty(units + 1, np.int64), np.zeros(1, np.int64)
        samples, values = rest[: len(value)].view(np.int32), rest[len(value) :]
        one_tile = 1, 62, units
        regroup(entries, range(len(x)), one_position, one_tile, (first, samples, values))
        for i in range(len(rows)):  # the other units' lists are empty
            first[i + 1] = first[rows[i] + 1]
        _product(threads, (first, first[1:], samples, values), x, grad_weight, buffer)
    count = 0
    for sample in range(len(stop)):
        count += stop[sample] - start[sample]
    return count * (x.shape[1] + weight.shape[1])


def linear_gradients(
    kept: Selection, x: Tensor | None, weight: Tensor | None, rows: ndarray | None = None
) -> tuple[Tensor | None, Tensor | None]:
    """Returns masked @ weight and masked.T @ x, each if its factor is given.

    `rows` are the units that any sample kept, in order. The second result then has those alone.
    """
    samples, units = kept.g.shape
    inputs = UNWANTED if x is None else runtime.array(x)
    weights = UNWANTED if weight is None else runtime.array(weight)
    width, grad_x, grad_weight = max(inputs.shape[-1], weights.shape[-1]), None, None
    reused_rows = 0  # a copy pays only if it is large, and its rows are used more than twice
    if x is not None:
        check_shapes(input=(inputs.shape, (samples, width)))
        grad_weight = x.new_empty(units if rows is None else len(rows), width)
        reused_rows = samples * (kept.count > 2 * samples)
    if weight is not None:
        check_shapes(weight=(weights.shape, (units, width)))
        grad_x = weight.new_empty(samples, width)
        reused_rows = max(reused_rows, units * (kept.count > 2 * units))
    threads = runtime.threads_for((kept.count + units) * width // 8)
    buffers = threads * BUFFER_FLOATS if reused_rows * width > BUFFER_FLOATS else 0
    entries, work = list_entries(kept, spare=buffers + 2 * kept.count)
    rows = ALL_UNITS if rows is None else rows
    out_x = UNWANTED if grad_x is None else grad_x.numpy()
    out_weight = UNWANTED if grad_weight is None else grad_weight.numpy()
    count = _gradients(threads, entries, units, rows, inputs, weights, out_x, out_weight, work)
    add_flops(2 * count)
    return grad_x, grad_weight
