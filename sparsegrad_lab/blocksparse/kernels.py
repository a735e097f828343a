"""The three products on a CPU, in float32. Importing this compiles or loads them.

All three are sums of small dense products, and `tile` is the one inner loop. It is why blocks are
fast where scattered weights are not: every number it loads is used several times over.

Forward and the input gradient put *samples* side by side in a vector register. So any block size
fills the registers, and the one is the other with the block's two strides swapped.
"""

from typing import Any

import numba
import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from sparsegrad_lab._internal.kernels import check_shapes
from sparsegrad_lab._internal.kernels.runtime import (
    Team,
    array,
    empty,
    kernel,
    my_range,
    spread,
    team,
)
from sparsegrad_lab._internal.kernels.simd import (
    add_scaled,
    load,
    prefetch,
    store,
    transpose_8x8,
    zeros,
)

WIDE = 32 if torch.backends.cpu.get_cpu_capability() == "AVX512" else 16  # two registers
PANEL = 64  # samples at a time: a block's input, output and weights then fit the L1 cache
DEPTH = 128  # the same, for the weight gradient

Matrix = tuple[ndarray, int, int]  # an array, where the matrix starts in it, and its row stride
Strided = tuple[ndarray, int, int, int]  # with a column stride too
# No reference counts: threads would fight over them.
_part, _hot = numba.njit(_nrt=False), numba.njit(_nrt=False, forceinline=True)


@_hot
def add_to(out: Matrix, row: int, scale: float, total: Any, lanes: int) -> None:
    at = out[1] + row * out[2]
    store(out[0], at, add_scaled(load(out[0], at, lanes), scale, total))


@_hot
def tile(out: Matrix, scale: float, A: Strided, B: Matrix, depth: int, lanes: int) -> None:
    """out += scale * A @ B, for four rows of A and `lanes` columns of B."""
    (a, a_at, down, across), (b, b_at, pitch) = A, B
    sum0 = sum1 = sum2 = sum3 = zeros(lanes)  # in registers until the end
    for k in range(depth):
        row, at = load(b, b_at + k * pitch, lanes), a_at + k * across  # loaded once, used 4 times
        sum0 = add_scaled(sum0, scalar(a, at), row)
        sum1 = add_scaled(sum1, scalar(a, at + down), row)
        sum2 = add_scaled(sum2, scalar(a, at + 2 * down), row)
        sum3 = add_scaled(sum3, scalar(a, at + 3 * down), row)
    add_to(out, 0, scale, sum0, lanes)
    add_to(out, 1, scale, sum1, lanes)
    add_to(out, 2, scale, sum2, lanes)
    add_to(out, 3, scale, sum3, lanes)


@_hot
def scalar(flat: ndarray, at: int) -> Any:
    return flat[numba.uintp(at)]  # unsigned, or Numba tests for a negative index


@_hot
def strip(
    out: Matrix, scale: float, A: Strided, B: Matrix, size: Any, left: int, lanes: int
) -> None:
    """The columns from `left` of all rows: in tiles, and one by one where fewer are left."""
    (rows, depth), B = size, (B[0], B[1] + left, B[2])
    for top in range(0, rows - 3, 4):
        corner = out[0], out[1] + top * out[2] + left, out[2]
        tile(corner, scale, (A[0], A[1] + top * A[2], A[2], A[3]), B, depth, lanes)
    for row in range(rows - rows % 4, rows):
        total = zeros(lanes)
        for k in range(depth):
            factor = scalar(A[0], A[1] + row * A[2] + k * A[3])
            total = add_scaled(total, factor, load(B[0], B[1] + k * B[2], lanes))
        add_to((out[0], out[1] + left, out[2]), row, scale, total, lanes)


@_hot
def add_product(out: Matrix, scale: float, A: Strided, B: Matrix, size: Any, width: int) -> None:
    """out += scale * A @ B, where A is (rows, depth) = `size` and B is (depth, width)."""
    for left in range(0, width - WIDE + 1, WIDE):
        strip(out, scale, A, B, size, left, WIDE)
    for left in range(width - width % WIDE, width - 7, 8):
        strip(out, scale, A, B, size, left, 8)
    for left in range(width - width % 8, width):
        strip(out, scale, A, B, size, left, 1)


@_hot
def fill(flat: ndarray, at: int, count: int, value: Any) -> None:
    for i in range(numba.uintp(at), numba.uintp(at + count)):
        flat[i] = value


@_part
def transpose(source: Matrix, out: Matrix, rows: int, columns: int) -> None:
    (values, at, pitch), (target, to, step) = source, out
    height = 8 if pitch > step else 64
    whole_rows, whole_columns = rows - rows % 8, columns - columns % 8
    for top in range(0, whole_rows, height):  # rows far apart evict each other, so finish a few
        for j in range(0, whole_columns, 8):
            for i in range(top, min(top + height, whole_rows), 8):
                transpose_8x8(values, at + i * pitch + j, pitch, target, to + j * step + i, step)
    for i in range(rows):
        for j in range(whole_columns if i < whole_rows else 0, columns):
            target[numba.uintp(to + j * step + i)] = scalar(values, at + i * pitch + j)


@numba.njit
def check_range(indices: ndarray, count: int) -> None:
    """The tables may come from a pickle, and their blocks from elsewhere."""
    for index in indices:
        if not 0 <= index < count:
            raise ValueError("the layout does not fit the weight; load a whole state dict")


@_part
def turn(part: int, parts: int, x: ndarray, samples: int, panel: ndarray, lanes: int) -> None:
    """panel = x.T, with zeros for the lanes that have no sample."""
    features = len(x) // samples
    for piece in my_range(part, parts, -(-features // 256)):
        first, count = 256 * piece, min(256, features - 256 * piece)
        if samples < lanes:
            fill(panel, first * lanes, count * lanes, np.float32(0))
        transpose((x, first, features), (panel, first * lanes, lanes), samples, count)


@_part
def block_rows(part: int, parts: int, job: Any, panel: ndarray, y: ndarray, samples: int) -> None:
    """Each row of blocks: add up gate * block @ its part of the panel, and turn the sum back."""
    start, block, source, weight, gate, bias, b, strides, room = job
    lanes, total, rows = -(-samples // 8) * 8, room[part], len(start) - 1
    group = max(32 // b, 1)  # small blocks are turned back several rows at a time
    for first in range(part * group, rows, parts * group):
        count = min(group, rows - first)
        for sample in range(samples):
            for i in range(0, count * b, 16):
                prefetch(y, (sample * rows + first) * b + i)
        for i in range(count * b):
            fill(total, i * lanes, lanes, bias[first * b + i] if len(bias) else np.float32(0))
        for row in range(first, first + count):
            for j in range(start[row], start[row + 1]):
                scale = gate[block[j]] if len(gate) else np.float32(1)
                if scale != 0:
                    for i in range(0, b * b, 16):
                        prefetch(weight, block[min(j + 1, len(block) - 1)] * b * b + i)
                    A = weight, block[j] * b * b, strides[0], strides[1]
                    out, B = (
                        (total, (row - first) * b * lanes, lanes),
                        (panel, source[j] * b * lanes, lanes),
                    )
                    add_product(out, scale, A, B, (b, b), lanes)
        transpose((total, 0, lanes), (y, first * b, rows * b), count * b, samples)


@kernel(
    3 * "intp[::1], "
    + 3 * "float32[::1], "
    + "intp, boolean, "
    + 3 * "float32[:, ::1], "
    + "float32[::1]"
)
def _multiply(
    team: Team,
    start: ndarray,
    block: ndarray,
    source: ndarray,
    weight: ndarray,
    gate: ndarray,
    bias: ndarray,
    b: int,
    flipped: bool,
    room: ndarray,
    x: ndarray,
    y: ndarray,
    panel: ndarray,
) -> None:
    check_range(start, min(len(block), len(source)) + 1)
    check_range(block, len(weight) // b**2)
    check_range(source, x.shape[1] // b)
    job = start, block, source, weight, gate, bias, b, (1, b) if flipped else (b, 1), room
    for first in range(0, len(x), PANEL):
        samples = min(PANEL, len(x) - first)
        rows = slice(first, first + samples)
        spread(team, turn, (x[rows].ravel(), samples, panel, -(-samples // 8) * 8))
        spread(team, block_rows, (job, panel, y[rows].ravel(), samples))


@_part
def pack(part: int, parts: int, x: ndarray, b: int, panel: ndarray) -> None:
    """From (samples, blocks × b) to (blocks, samples, b), so that a block's rows are adjacent."""
    for sample in my_range(part, parts, len(x)):
        for block in range(x.shape[1] // b):
            at, to = sample * x.shape[1] + block * b, (block * len(x) + sample) * b
            for i in range(0, b - 7, 8):
                store(panel, to + i, load(x, at + i, 8))
            for i in range(b - b % 8, b):
                store(panel, to + i, load(x, at + i, 1))


@_part
def outers(part: int, parts: int, job: Any, samples: int) -> None:
    row, column, wanted, b, g, x, total = job
    for j in my_range(part, parts, len(row)):
        if not len(wanted) or wanted[j] != 0:
            A, B = (g, row[j] * samples * b, 1, b), (x, column[j] * samples * b, b)
            add_product((total, j * b * b, b), np.float32(1), A, B, (b, samples), b)


@kernel(2 * "intp[::1], " + "intp, " + 2 * "float32[:, ::1], " + 4 * "float32[::1], ")
def _add_outers(
    team: Team,
    row: ndarray,
    column: ndarray,
    b: int,
    g: ndarray,
    x: ndarray,
    wanted: ndarray,
    total: ndarray,
    g_panel: ndarray,
    x_panel: ndarray,
) -> None:
    check_range(row, g.shape[1] // b)
    check_range(column, x.shape[1] // b)
    for first in range(0, len(x), DEPTH):
        rows = slice(first, first + DEPTH)
        spread(team, pack, (g[rows], b, g_panel))
        spread(team, pack, (x[rows], b, x_panel))
        spread(team, outers, ((row, column, wanted, b, g_panel, x_panel, total), len(x[rows])))


_NONE = np.empty(0, np.float32)


def _flat(tensor: Tensor | None) -> ndarray:
    return _NONE if tensor is None else array(tensor).ravel()


def _check(table: Any, weight: Tensor, gate: Tensor | None) -> None:
    count, b = len(table.source), weight.shape[-1]
    check_shapes(
        weight=(weight.shape, (count, b, b)),
        gate=((count,) if gate is None else gate.shape, (count,)),
        table=(table.target.shape, (count,)),
    )


def multiply(table: Any, x: Tensor, weight: Tensor, gate: Any, bias: Any, flipped: bool) -> Tensor:
    _check(table, weight, gate)
    b, lanes = weight.shape[1], min(PANEL, -(-len(x) // 8) * 8)
    y, crew = x.new_empty(len(x), (len(table.start) - 1) * b), team(lanes * weight.numel() // 32)
    check_shapes(bias=(y.shape[1:] if bias is None else bias.shape, y.shape[1:]))
    # The gap keeps one core's prefetcher from stealing the next core's sums.
    room, panel = empty(crew[1], max(b, 32) * lanes + 2048), empty(x.shape[1] * lanes)
    values = map(_flat, (weight, gate, bias))
    _multiply(
        crew,
        table.start,
        table.block,
        table.source,
        *values,
        b,
        flipped,
        room,
        array(x),
        y.numpy(),
        panel,
    )
    return y


def add_outers(table: Any, total: Tensor, g: Tensor, x: Tensor, wanted: Tensor | None) -> None:
    _check(table, total, wanted)
    check_shapes(input=(x.shape, (len(g), x.shape[-1])))
    panels = (empty(min(len(x), DEPTH) * t.shape[1]) for t in (g, x))
    crew, b = team(len(x) * total.numel() // 32), total.shape[1]
    _add_outers(
        crew,
        table.target,
        table.source,
        b,
        array(g),
        array(x),
        _flat(wanted),
        _flat(total),
        *panels,
    )
