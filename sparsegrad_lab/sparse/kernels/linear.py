"""A linear layer's gradients: two products of a sparse matrix and a dense one.

With so little arithmetic left, the time goes into fetching rows. So both loops work on a strip of
columns at a time, copied into a buffer: in place, rows a power of two apart evict each other.
"""

import numpy as np
from numba import uintp
from numpy import ndarray
from torch import Tensor

from sparsegrad_lab._kernels import check_shapes
from sparsegrad_lab._kernels.runtime import (
    Team,
    array,
    compiled,
    empty,
    inline,
    kernel,
    my_range,
    spread,
    team,
)
from sparsegrad_lab._kernels.simd import add_scaled, load, prefetch, store
from sparsegrad_lab.meters.flops import add_flops
from sparsegrad_lab.sparse.kernels.entries import Entries, list_entries, transposed
from sparsegrad_lab.sparse.kernels.rows import Place, sum_rows
from sparsegrad_lab.sparse.selection import Selection

CACHE_FLOATS = 32 * 1024  # a part of the L2 cache that a strip can count on
CHUNK = 320  # samples at a time, so that a strip fits however large the batch
UNWANTED = np.empty((0, 0), np.float32)


@inline
def copy_rows(
    source: Place, pitch: int, target: Place, new_pitch: int, rows: int, size: int
) -> None:
    for row in range(rows):
        for i in range(0, size, 16):
            at = source[1] + row * pitch + i
            prefetch(source[0], at + 8 * pitch)  # the hardware cannot foresee a jump this long
            store(target[0], target[1] + row * new_pitch + i, load(source[0], at, 16))


@compiled
def gather(
    part: int, parts: int, entries: Entries, dense: ndarray, out: ndarray, cache: ndarray, add: bool
) -> None:
    """out = entries @ dense, a row of `out` at a time, with a strip of `dense` in the cache."""
    (start, column, value), (height, width) = entries, dense.shape
    reused = start[-1] > 2 * height and 64 * height <= CACHE_FLOATS  # else, not worth a copy
    strip = (-(-width // parts) + 63) // 64 * 64
    if reused:
        strip = min(strip, CACHE_FLOATS // height // 64 * 64)
    for left in range(part * strip, width, parts * strip):
        size = min(strip, width - left)
        rows, pitch = (dense, left), width
        if reused and size % 16 == 0:
            rows, pitch = (cache, part * cache.shape[1]), size
            copy_rows((dense, left), width, rows, pitch, height, size)
        for row in range(len(out)):
            for i in range(0, min(size, 256), 16):
                prefetch(out, (row + 2) * width + left + i)
            terms = column, value, start[row], start[row + 1]
            sum_rows((out, row * width + left), rows, pitch, terms, add, size)


@compiled
def scatter(
    part: int, parts: int, entries: Entries, dense: ndarray, out: ndarray, cache: ndarray
) -> None:
    """out = entries.T @ dense, a row of `dense` at a time, with a strip of `out` in the cache."""
    (start, column, value), (height, width) = entries, dense.shape
    mine = part * cache.shape[1]
    for strip in my_range(part, parts, -(-width // 64)):
        left = min(64 * strip, width - 64)  # the last strip may repeat part of its neighbour
        cache[part, : 64 * len(out)] = 0
        for row in range(height):
            for i in range(0, 64, 16):
                prefetch(dense, (row + 8) * width + left + i)
            lanes = load(dense, row * width + left, 64)
            for j in range(uintp(start[row]), uintp(start[row + 1])):
                at = mine + 64 * column[j]
                store(cache, at, add_scaled(load(cache, at, 64), value[j], lanes))
        copy_rows((cache, mine), 64, (out, left), width, len(out), 64)


@kernel("boolean[:, ::1], float32[:, :, ::1], " + 6 * "float32[:, ::1], ")
def _gradients(
    team: Team,
    mask: ndarray,
    room: ndarray,
    g: ndarray,
    x: ndarray,
    weight: ndarray,
    grad_x: ndarray,
    grad_weight: ndarray,
    cache: ndarray,
) -> int:
    samples, units = g.shape
    count, chunks = 0, -(-samples // CHUNK)
    for chunk in range(chunks):
        rows = slice(samples * chunk // chunks, samples * (chunk + 1) // chunks)
        by_sample = list_entries(team, g[rows], mask[rows], room[0])
        size, listed = len(g[rows]), by_sample[0][-1]
        by_unit = transposed(team, by_sample, size, units, room[1])
        # The shorter matrix stays in the cache, and the taller one streams past it.
        if size < units < listed and weight.shape[1] >= 64:
            spread(team, scatter, (by_unit, weight, grad_x[rows], cache))
        elif grad_x.size:
            spread(team, gather, (by_sample, weight, grad_x[rows], cache, np.bool_(False)))
        if x.size:
            spread(team, gather, (by_unit, x[rows], grad_weight, cache, chunk > 0))
        count += listed
    return count * (x.shape[1] + weight.shape[1])


def linear_gradients(
    kept: Selection, x: Tensor | None, weight: Tensor | None
) -> tuple[Tensor | None, Tensor | None]:
    """masked @ weight and masked.T @ x, each if its factor is given."""
    samples, units = kept.mask.shape
    check_shapes(
        gradient=(kept.values.shape, (samples, units)),
        input=((), ()) if x is None else (x.shape, (samples, x.shape[-1])),
        weight=((), ()) if weight is None else (weight.shape, (units, weight.shape[-1])),
    )
    grad_x = None if weight is None else weight.new_empty(samples, weight.shape[1])
    grad_weight = None if x is None else x.new_empty(units, x.shape[1])
    dense = [UNWANTED if t is None else array(t) for t in (x, weight, grad_x, grad_weight)]
    width = max(dense[0].shape[1], dense[1].shape[1])
    crew = team(kept.count * width // 8)
    cache = empty(crew[1], CACHE_FLOATS)
    room = empty(2, 2, min(kept.count, CHUNK * int(kept.K.max())))
    add_flops(2 * _gradients(crew, array(kept.mask), room, array(kept.values), *dense, cache))
    return grad_x, grad_weight
