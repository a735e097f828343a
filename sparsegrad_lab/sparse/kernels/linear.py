"""A linear layer's gradients: two products of a sparse matrix and a dense one.

With so little arithmetic left, the time goes into fetching rows. So a product works on one block
of the dense matrix at a time, copied into a buffer: in place, rows a power of two apart evict
each other from the cache.
"""

import numpy as np
from numpy import ndarray
from torch import Tensor

from sparsegrad_lab._internal.kernels import check_shapes
from sparsegrad_lab._internal.kernels.runtime import Team, array, compiled, kernel, spread, team
from sparsegrad_lab._internal.kernels.simd import end_streams, load, prefetch, store
from sparsegrad_lab.meters.flops import add_flops
from sparsegrad_lab.sparse.kernels.entries import ENTRIES, Entries, listed, regroup
from sparsegrad_lab.sparse.kernels.rows import ADD, BLOCK, STREAM, WRITE, sum_rows
from sparsegrad_lab.sparse.picks import Selection

TALL = 512  # rows in a block, at most
CACHE_FLOATS = TALL * BLOCK  # a part of the L2 cache that a block can count on
STREAMED_FLOATS = 2**20  # a gradient this large would not stay in the caches anyway
UNWANTED, ALL_UNITS = np.empty((0, 0), np.float32), np.empty(0, np.int64)


@compiled
def _multiply(
    part: int,
    parts: int,
    lists: tuple[ndarray, ndarray, ndarray],
    dense: ndarray,
    out: ndarray,
    cache: ndarray,
    how: int,
) -> None:
    """Row r's entries for block b run from bounds[b, r] to bounds[b + 1, r]."""
    (bounds, column, value), (height, width) = lists, dense.shape
    tall, mine = -(-height // (len(bounds) - 1)), part * CACHE_FLOATS
    strip = -(-width // (parts * BLOCK)) * BLOCK
    copied = len(cache) > 0 and bounds[-1, -1] - bounds[0, 0] > 2 * height
    if copied:
        strip = min(strip, TALL // tall * BLOCK)
    for left in range(part * strip, width, parts * strip):
        size = min(strip, width - left)
        for block in range(len(bounds) - 1):
            source, origin, pitch, top = dense.reshape(-1), left, width, block * tall
            if copied and size >= 16:
                source, pitch = cache, -(-size // 16) * 16  # so that every row is aligned
                origin = mine - top * pitch
                for row in range(top, min(top + tall, height)):
                    for step in range(0, size, 16):
                        i = min(step, size - 16)
                        at = row * width + left + i
                        prefetch(dense, at + 8 * width)  # the hardware cannot foresee this jump
                        store(cache, origin + row * pitch + i, load(dense, at, 16))
            for row in range(len(out)):
                for i in range(0, min(size, 256) * (how != STREAM), 16):
                    prefetch(out, (row + 2) * width + left + i)
                terms = column, value, bounds[block, row], bounds[block + 1, row]
                to = out, row * width + left
                sum_rows(to, (source, origin), pitch, terms, ADD if block else how, size)
    end_streams()


@compiled
def _product(team: Team, entries: Entries, dense: ndarray, out: ndarray, cache: ndarray) -> None:
    """out = entries @ dense"""
    (start, stop, column, value), blocks = entries, -(-len(dense) // TALL)
    bounds, tall = np.empty((blocks + 1, len(out)), np.int64), -(-len(dense) // blocks)
    for row in range(len(out)):
        j = bounds[0, row] = start[row]
        for block in range(1, blocks):
            while j < stop[row] and column[j] < block * tall:
                j += 1
            bounds[block, row] = j
        bounds[blocks, row] = stop[row]
    aligned = out.ctypes.data % 64 == 0 and out.shape[1] % 16 == 0
    how = STREAM if aligned and blocks == 1 and out.size >= STREAMED_FLOATS else WRITE
    spread(team, _multiply, ((bounds, column, value), dense, out, cache, how))


@kernel(f"{ENTRIES}, int64, int64[::1], {4 * 'float32[:, ::1], '} float32[::1]")
def _gradients(
    team: Team,
    entries: Entries,
    units: int,
    rows: ndarray,  # the units that `grad_weight` has a row for, unless it has one for each
    x: ndarray,
    weight: ndarray,
    grad_x: ndarray,
    grad_weight: ndarray,
    room: ndarray,
) -> int:
    start, stop, _, value = entries
    count, most = 0, len(value)
    for sample in range(len(stop)):
        count += stop[sample] - start[sample]
    if grad_x.size:
        _product(team, entries, weight, grad_x, room[: len(room) - 2 * most])
    if grad_weight.size:
        lists, one_position = np.empty(units + 1, np.int64), np.zeros(1, np.int64)
        cache, rest = room[: len(room) - 2 * most], room[len(room) - 2 * most :]
        samples, values = rest[:most].view(np.int32), rest[most:]
        regroup(entries, range(len(x)), one_position, 1, (62, units), lists, samples, values)
        for i in range(len(rows)):  # the other units' lists are empty
            lists[i + 1] = lists[rows[i] + 1]
        _product(team, (lists, lists[1:], samples, values), x, grad_weight, cache)
    return count * (x.shape[1] + weight.shape[1])


def linear_gradients(
    kept: Selection, x: Tensor | None, weight: Tensor | None, rows: ndarray | None = None
) -> tuple[Tensor | None, Tensor | None]:
    """masked @ weight and masked.T @ x, each if its factor is given.

    `rows` are the units that any sample kept, in order. The second result then has those alone.
    """
    samples, units = kept.g.shape
    inputs = UNWANTED if x is None else array(x)
    weights = UNWANTED if weight is None else array(weight)
    width, grad_x, grad_weight, reused = max(inputs.shape[-1], weights.shape[-1]), None, None, 0
    if x is not None:
        check_shapes(input=(inputs.shape, (samples, width)))
        grad_weight = x.new_empty(units if rows is None else len(rows), width)
        reused = samples * (kept.count > 2 * samples)
    if weight is not None:
        check_shapes(weight=(weights.shape, (units, width)))
        grad_x = weight.new_empty(samples, width)
        reused = max(reused, units * (kept.count > 2 * units))
    crew = team((kept.count + units) * width // 8)
    cache = crew[1] * CACHE_FLOATS * (reused * width > CACHE_FLOATS)  # or else not worth a copy
    entries, room = listed(kept, spare=cache + 2 * kept.count)
    count = _gradients(
        crew,
        entries,
        units,
        ALL_UNITS if rows is None else rows,
        inputs,
        weights,
        UNWANTED if grad_x is None else grad_x.numpy(),
        UNWANTED if grad_weight is None else grad_weight.numpy(),
        room,
    )
    add_flops(2 * count)
    return grad_x, grad_weight
