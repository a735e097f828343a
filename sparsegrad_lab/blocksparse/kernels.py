"""The three products on a CPU, in float32. Importing this compiles or loads them.

All three are sums of small dense products, and `tile` is the one inner loop. It is why blocks are
fast where scattered weights are not: every number that it loads is used several times over.

The forward product and the input gradient put *samples* side by side in a vector register, so any
block size fills the registers. For that, they first transpose some samples into a buffer, called a
*panel*. The two differ only in whether a block is read by rows or by columns.
"""

from typing import NamedTuple

import numpy as np
from numba import uintp
from torch import Tensor

from sparsegrad_lab._internal.kernels import check_shapes, runtime, simd
from sparsegrad_lab._internal.kernels.runtime import Floats, Floats2D, Ints, ceil_div, my_range
from sparsegrad_lab.blocksparse.products import Table

WIDE = 2 * simd.LANES  # columns in a tile
PANEL = 64  # samples at a time: a block's input, output and weights then fit the L1 cache
DEPTH = 128  # the same, for the weight gradient
ABSENT = np.empty(0, np.float32)  # stands for a gate or a bias that is None


class Matrix(NamedTuple):
    """A matrix inside a flat array. Entry (i, j) is values[start + i * down + j * across]."""

    values: Floats
    start: int
    down: int
    across: int


@runtime.inner_loop
def _at(M: Matrix, i: int, j: int) -> int:
    return M.start + i * M.down + j * M.across


@runtime.inner_loop
def _entry(M: Matrix, i: int, j: int) -> np.float32:
    return M.values[uintp(_at(M, i, j))]  # unsigned, or Numba would test for a negative index


@runtime.inner_loop
def _from(M: Matrix, i: int, j: int) -> Matrix:
    """Returns M[i:, j:]."""
    return Matrix(M.values, _at(M, i, j), M.down, M.across)


@runtime.inner_loop
def _add_to_row(out: Matrix, i: int, scale: float, total: simd.Vector, lanes: int) -> None:
    at = _at(out, i, 0)
    simd.store(out.values, at, simd.add_scaled(simd.load(out.values, at, lanes), scale, total))


@runtime.inner_loop
def tile(out: Matrix, scale: float, A: Matrix, B: Matrix, depth: int, lanes: int) -> None:
    """Adds scale * A @ B to `out`, for four rows of A and `lanes` adjacent columns of B."""
    sum0 = sum1 = sum2 = sum3 = simd.zeros(lanes)  # in registers until the end
    for k in range(depth):
        row = simd.load(B.values, _at(B, k, 0), lanes)  # loaded once, and used four times
        sum0 = simd.add_scaled(sum0, _entry(A, 0, k), row)
        sum1 = simd.add_scaled(sum1, _entry(A, 1, k), row)
        sum2 = simd.add_scaled(sum2, _entry(A, 2, k), row)
        sum3 = simd.add_scaled(sum3, _entry(A, 3, k), row)
    _add_to_row(out, 0, scale, sum0, lanes)
    _add_to_row(out, 1, scale, sum1, lanes)
    _add_to_row(out, 2, scale, sum2, lanes)
    _add_to_row(out, 3, scale, sum3, lanes)


@runtime.inner_loop
def _strip(out: Matrix, scale: float, A: Matrix, B: Matrix, sizes: tuple, lanes: int) -> None:
    """Does `tile` for all rows of A, and takes them one by one when fewer than four are left."""
    rows, depth, _ = sizes
    for top in range(0, rows - 3, 4):
        tile(_from(out, top, 0), scale, _from(A, top, 0), B, depth, lanes)
    for i in range(rows - rows % 4, rows):
        total = simd.zeros(lanes)
        for k in range(depth):
            row = simd.load(B.values, _at(B, k, 0), lanes)
            total = simd.add_scaled(total, _entry(A, i, k), row)
        _add_to_row(out, i, scale, total, lanes)


@runtime.inner_loop
def _add_product(out: Matrix, scale: float, A: Matrix, B: Matrix, sizes: tuple) -> None:
    """Adds scale * A @ B to `out`. `sizes` are the rows of A, the rows of B, and its columns."""
    width = sizes[2]
    for left in range(0, width - WIDE + 1, WIDE):
        _strip(_from(out, 0, left), scale, A, _from(B, 0, left), sizes, WIDE)
    for left in range(width - width % WIDE, width - 7, 8):
        _strip(_from(out, 0, left), scale, A, _from(B, 0, left), sizes, 8)
    for left in range(width - width % 8, width):
        _strip(_from(out, 0, left), scale, A, _from(B, 0, left), sizes, 1)


@runtime.inner_loop
def _fill(values: Floats, at: int, count: int, value: np.float32) -> None:
    for i in range(uintp(at), uintp(at + count)):
        values[i] = value


@runtime.uncounted
def _transpose(source: Matrix, out: Matrix, rows: int, columns: int) -> None:
    """Writes source.T to `out`, in squares of 8×8. In both, a row's entries must be adjacent."""
    (values, at, pitch, _), (target, to, step, _) = source, out
    height = 8 if pitch > step else 64  # rows that are far apart evict each other, so finish a few
    whole_rows, whole_columns = rows - rows % 8, columns - columns % 8
    for top in range(0, whole_rows, height):
        for j in range(0, whole_columns, 8):
            for i in range(top, min(top + height, whole_rows), 8):
                square = simd.load_rows(values, at + i * pitch + j, simd.spaced(pitch, 8), 8)
                square = simd.transposed(square)
                simd.store_rows(target, to + j * step + i, simd.spaced(step, 8), square)
    for i in range(rows):
        for j in range(whole_columns if i < whole_rows else 0, columns):
            target[uintp(to + j * step + i)] = values[uintp(at + i * pitch + j)]


@runtime.compiled
def _check_range(indices: Ints, count: int) -> None:
    """Checks a table's indices, since it may come from a pickle and its blocks from elsewhere."""
    for index in indices:
        if not 0 <= index < count:
            raise ValueError("the layout does not match the weight; load both from one state dict")


@runtime.uncounted
def _to_panel(part: int, parts: int, x: Floats, samples: int, panel: Floats) -> None:
    """Writes x.T to the panel, whose rows are padded with zeros to a multiple of 8."""
    features, lanes = len(x) // samples, ceil_div(samples, 8) * 8
    for piece in my_range(part, parts, ceil_div(features, 256)):
        first, count = 256 * piece, min(256, features - 256 * piece)
        if samples < lanes:
            _fill(panel, first * lanes, count * lanes, np.float32(0))
        out = Matrix(panel, first * lanes, lanes, 1)
        _transpose(Matrix(x, first, features, 1), out, samples, count)


@runtime.uncounted
def _block_rows(part: int, parts: int, job: tuple, y: Floats, samples: int) -> None:
    """For each row of blocks, sums gate * block @ its part of the panel, and transposes it to y."""
    (start, block, source), (weight, gate, bias), b, (down, across), (panel, sums) = job
    lanes, total, rows = ceil_div(samples, 8) * 8, sums[part], len(start) - 1
    together = max(32 // b, 1)  # small blocks are transposed several rows at a time
    for first in range(part * together, rows, parts * together):
        count = min(together, rows - first)
        for sample in range(samples):
            for i in range(0, count * b, 16):
                simd.prefetch(y, (sample * rows + first) * b + i)
        for i in range(count * b):
            _fill(total, i * lanes, lanes, bias[first * b + i] if len(bias) else np.float32(0))
        for row in range(first, first + count):
            out = Matrix(total, (row - first) * b * lanes, lanes, 1)
            for j in range(start[row], start[row + 1]):
                scale = gate[block[j]] if len(gate) else np.float32(1)
                if scale != 0:
                    for i in range(0, b * b, 16):
                        simd.prefetch(weight, block[min(j + 1, len(block) - 1)] * b * b + i)
                    A = Matrix(weight, block[j] * b * b, down, across)
                    B = Matrix(panel, source[j] * b * lanes, lanes, 1)
                    _add_product(out, scale, A, B, (b, b, lanes))
        columns_of_y = Matrix(y, first * b, rows * b, 1)
        _transpose(Matrix(total, 0, lanes, 1), columns_of_y, count * b, samples)


@runtime.kernel
def _multiply(
    table: tuple[Ints, Ints, Ints],
    parameters: tuple[Floats, Floats, Floats],  # weight, gate and bias
    b: int,
    flipped: bool,
    x: Floats2D,
    y: Floats2D,
    panel: Floats,
    sums: Floats2D,  # a row for each thread
) -> None:
    (start, block, source), threads = table, len(sums)
    _check_range(start, min(len(block), len(source)) + 1)
    _check_range(block, len(parameters[0]) // b**2)
    _check_range(source, x.shape[1] // b)
    job = table, parameters, b, (1, b) if flipped else (b, 1), (panel, sums)
    for first in range(0, len(x), PANEL):
        samples = min(PANEL, len(x) - first)
        rows = slice(first, first + samples)
        runtime.spread(threads, _to_panel, (x[rows].ravel(), samples, panel))
        runtime.spread(threads, _block_rows, (job, y[rows].ravel(), samples))


def multiply(
    table: Table, x: Tensor, weight: Tensor, gate: Tensor | None, bias: Tensor | None, flipped: bool
) -> Tensor:
    """Returns the forward product or, with each block `flipped`, the input's gradient."""
    _check_blocks(table, weight, gate)
    b, lanes = weight.shape[1], min(PANEL, ceil_div(len(x), 8) * 8)
    y = x.new_empty(len(x), (len(table.start) - 1) * b)
    check_shapes(bias=(y.shape[1:] if bias is None else bias.shape, y.shape[1:]))
    threads = runtime.threads_for(lanes * weight.numel() // 32)
    # Working memory comes from torch, so that `measure` sees it. The gap between two threads' sums
    # keeps one core from prefetching those of the next.
    sums = x.new_empty(threads, max(b, 32) * lanes + 2048).numpy()
    panel = x.new_empty(x.shape[1] * lanes).numpy()
    parameters = _flat(weight), _flat(gate), _flat(bias)
    _multiply(table[:3], parameters, b, flipped, runtime.array(x), y.numpy(), panel, sums)
    return y


@runtime.uncounted
def _pack(part: int, parts: int, x: Floats2D, b: int, panel: Floats) -> None:
    """Copies (samples, slices × b) to (slices, samples, b), so that a slice's rows are adjacent."""
    for sample in my_range(part, parts, len(x)):
        for k in range(x.shape[1] // b):
            at, to = sample * x.shape[1] + k * b, (k * len(x) + sample) * b
            for i in range(0, b - 7, 8):
                simd.store(panel, to + i, simd.load(x, at + i, 8))
            for i in range(b - b % 8, b):
                simd.store(panel, to + i, simd.load(x, at + i, 1))


@runtime.uncounted
def _block_gradients(part: int, parts: int, job: tuple, samples: int) -> None:
    (row, column), b, gate, U, (g, x) = job
    for j in my_range(part, parts, len(row)):
        if not len(gate) or gate[j] != 0:
            A, B = Matrix(g, row[j] * samples * b, 1, b), Matrix(x, column[j] * samples * b, b, 1)
            _add_product(Matrix(U, j * b * b, b, 1), np.float32(1), A, B, (b, samples, b))


@runtime.kernel
def _add_weight_gradient(
    threads: int,
    places: tuple[Ints, Ints],  # each block's row and column
    b: int,
    g: Floats2D,
    x: Floats2D,
    gate: Floats,
    U: Floats,
    panels: tuple[Floats, Floats],  # for g and for x
) -> None:
    _check_range(places[0], g.shape[1] // b)
    _check_range(places[1], x.shape[1] // b)
    for first in range(0, len(x), DEPTH):
        rows = slice(first, first + DEPTH)
        runtime.spread(threads, _pack, (g[rows], b, panels[0]))
        runtime.spread(threads, _pack, (x[rows], b, panels[1]))
        runtime.spread(threads, _block_gradients, ((places, b, gate, U, panels), len(x[rows])))


def add_weight_gradient(table: Table, U: Tensor, g: Tensor, x: Tensor, gate: Tensor | None) -> None:
    """Adds gᵀx to U in place, in the blocks whose gate is not 0."""
    _check_blocks(table, U, gate)
    check_shapes(input=(x.shape, (len(g), x.shape[-1])))
    panels = tuple(t.new_empty(min(len(x), DEPTH) * t.shape[1]).numpy() for t in (g, x))
    threads, places = runtime.threads_for(len(x) * U.numel() // 32), (table.target, table.source)
    arrays = runtime.array(g), runtime.array(x), _flat(gate), _flat(U)
    _add_weight_gradient(threads, places, U.shape[1], *arrays, panels)


def _flat(tensor: Tensor | None) -> Floats:
    return ABSENT if tensor is None else runtime.array(tensor).ravel()


def _check_blocks(table: Table, weight: Tensor, gate: Tensor | None) -> None:
    count, b = len(table.source), weight.shape[-1]
    check_shapes(
        weight=(weight.shape, (count, b, b)),
        gate=((count,) if gate is None else gate.shape, (count,)),
        table=(table.target.shape, (count,)),
    )
