"""Listing the kept entries row by row (the CSR format), and transposing such lists.

Entries are (start, column, value): row r has the columns column[start[r] : start[r + 1]], with
the same part of `value`. `room` is a (2, kept) array that the last two are written into.
"""

import numpy as np
from numpy import ndarray

from sparsegrad_lab._kernels.runtime import Team, compiled, inline, my_range, spread
from sparsegrad_lab._kernels.simd import NO_SIGN, lowest_bit, nonzero_bits

Entries = tuple[ndarray, ndarray, ndarray]


@inline
def _is_listed(kept: bool, value: float) -> bool:
    """By its bits: `value != 0` depends on whether the thread flushes tiny numbers to zero."""
    return kept & (np.float32(value).view(np.int32) & NO_SIGN != 0)


@compiled
def _count(part: int, parts: int, g: ndarray, mask: ndarray, start: ndarray) -> None:
    for row in my_range(part, parts, len(g)):
        count = np.int32(0)
        for i in range(g.shape[1]):
            count = np.int32(count + _is_listed(mask[row, i], g[row, i]))
        start[row + 1] = count


@compiled
def _list(part: int, parts: int, g: ndarray, mask: ndarray, entries: Entries) -> None:
    (start, column, value), width = entries, g.shape[1]
    whole = width - width % 64
    for row in my_range(part, parts, len(g)):
        j, end = start[row], start[row + 1]  # whatever has become of g since it was counted
        for left in range(0, whole, 64):  # most entries are dropped, so look at 64 at a time
            bits = nonzero_bits(mask, row * width + left) & nonzero_bits(g, row * width + left)
            while bits and j < end:
                i = left + lowest_bit(bits)
                column[j], value[j] = i, g[row, i]
                j, bits = j + 1, bits & (bits - 1)
        for i in range(whole, width):
            if _is_listed(mask[row, i], g[row, i]) and j < end:
                column[j], value[j] = i, g[row, i]
                j += 1
        for rest in range(j, end):
            column[rest], value[rest] = 0, 0


@compiled
def list_entries(team: Team, g: ndarray, mask: ndarray, room: ndarray) -> Entries:
    """The kept entries of a matrix. Those that are zero add nothing, and are left out."""
    start = np.zeros(len(g) + 1, np.int64)
    spread(team, _count, (g, mask, start))
    for row in range(len(g)):
        start[row + 1] += start[row]
    if start[-1] > room.shape[1]:
        raise ValueError("the mask keeps more entries than its K says")
    entries = start, room[0].view(np.int32), room[1]
    spread(team, _list, (g, mask, entries))
    return entries


@compiled
def _transpose(part: int, parts: int, rows: int, columns: int, old: Entries, new: Entries) -> None:
    """A counting sort by column, within each matrix."""
    (start, column, value), (new_start, new_column, new_value) = old, new
    for matrix in my_range(part, parts, (len(start) - 1) // rows):
        top, cursor = matrix * rows, new_start[1 + matrix * columns : 1 + (matrix + 1) * columns]
        for j in range(start[top], start[top + rows]):
            cursor[column[j]] += 1
        place = start[top]
        for i in range(columns):
            place, cursor[i] = place + cursor[i], place
        for row in range(rows):  # each cursor ends where the next list starts
            for j in range(start[top + row], start[top + row + 1]):
                place = cursor[column[j]]
                new_column[place], new_value[place] = row, value[j]
                cursor[column[j]] = place + 1


@compiled
def transposed(team: Team, entries: Entries, rows: int, columns: int, room: ndarray) -> Entries:
    """The entries of a stack of (rows, columns) matrices, with each matrix transposed."""
    matrices = (len(entries[0]) - 1) // rows
    new = np.zeros(matrices * columns + 1, np.int64), room[0].view(np.int32), room[1]
    spread(team, _transpose, (rows, columns, entries, new))
    return new
