"""Lists the kept entries of a gradient sample by sample, and regroups them by unit or channel.

The lists are a sparse matrix in compressed rows. In `Entries` = (start, stop, column, value), list
r has the columns column[start[r] : stop[r]], with the same slice of `value`. Kept entries that are
zero add nothing and are left out, so a list may stop before the next one starts. `Lists` =
(start, column, value) have no such gaps.
"""

import math
from typing import Annotated

import numpy as np
from numba import types, uintp
from numpy import ndarray

from sparsegrad_lab._internal.kernels import runtime, simd
from sparsegrad_lab._internal.kernels.runtime import Floats, Ints
from sparsegrad_lab.sparse.kernels import select
from sparsegrad_lab.sparse.kernels.select import NO_SIGN, DrawArrays, Gradient, bisect
from sparsegrad_lab.sparse.selection import Sampled, Selection, Top

Columns = Annotated[ndarray, types.int32[::1]]
Entries = tuple[Ints, Ints, Columns, Floats]
Lists = tuple[ndarray, Columns, Floats]
NO_DRAWS = np.empty((0, 0), np.float32), np.empty(0, np.float32)

# An index is cast to the unsigned `uintp` so that Numba does not test whether it is negative.


@runtime.compiled
def _collect(flags: ndarray, g: Floats, column: Columns, value: Floats) -> int:
    """Lists the flagged entries of a row, and returns their number. It reads 64 flags at a time."""
    j = 0
    for left in range(0, len(g), 64):
        bits = simd.flags_as_bits(flags, left)
        while bits:
            i = uintp(left + simd.lowest_bit(bits))
            column[uintp(j)], value[uintp(j)] = i, g[i]
            j, bits = j + 1, bits & (bits - 1)
    return j


@runtime.compiled
def _guess_cut(bits: ndarray, K: int, subset: ndarray) -> int:
    """Returns a cut that a few more than K entries are likely to reach.

    Of a long row it looks only at evenly spaced entries, which it copies to `subset`.
    """
    if len(bits) < 1024:
        return bisect(bits, K, K)[0]
    step = max(len(bits) // 1024, 8) | 1  # odd, so as not to fall in step with an image's rows
    size = len(bits) // step
    for i in range(size):
        subset[i] = bits[uintp(i * step)]
    wanted = int(K / step + 2.5 * math.sqrt(K / step) + 1.5)  # 2.5 standard deviations to spare
    return bisect(subset[:size], wanted, wanted + wanted // 4)[0]


@runtime.compiled
def _list_rows(
    part: int,
    parts: int,
    g: Gradient,
    cut: float,
    draws: DrawArrays,
    entries: Entries,
    work: ndarray,
) -> None:
    """Lists each row's K largest entries or, if there are `draws`, the entries that they draw.

    It flags candidates, collects them, and then keeps the K largest of those few.
    """
    (start, stop, column, value), (samples, N, _) = entries, g.shape
    found, values, flags = work[part, :N].view(np.int32), work[part, N : 2 * N], work[part, 2 * N :]
    found_bits, flags = values.view(np.int32), flags.view(np.uint8)
    for i in range(N, len(flags)):
        flags[i] = 0
    for row in runtime.my_range(part, parts, samples):
        line, K = select.row_at(g, row), start[row + 1] - start[row]
        bits, count = line.view(np.int32), 0
        if len(draws[0]):
            of_place, of_sample = draws[0][row % len(draws[0])], draws[1][row]
            for i in range(N):
                flags[i] = select.is_drawn(line[i], cut, of_sample, of_place[i])
            count = _collect(flags, line, found, values)
            for j in range(count):  # divide each by its probability
                values[j] = math.copysign(max(abs(values[j]), cut), values[j])
        else:
            floor = max(_guess_cut(bits, K, found), 1)
            while floor:
                for i in range(N):
                    flags[i] = select.reaches(bits[i], floor)
                count = _collect(flags, line, found, values)
                floor = 1 if count < K and floor > 1 else 0  # after too high a guess, take all

        least, reaching = bisect(found_bits[:count], K, K) if count > K else (0, count)
        ties = K - select.count_reaching(found_bits[:count], least + 1) if reaching > K else K
        place, end = start[row], start[row + 1]
        for j in range(count):  # writing every candidate is faster than a branch
            if place < end:
                size = found_bits[j] & NO_SIGN
                column[uintp(place)], value[uintp(place)] = found[j], values[j]
                ties -= size == least  # among equals, the first ones win
                place += (size > least) | ((size == least) & (ties >= 0))
        stop[row] = place


@runtime.kernel
def _list(
    threads: int,
    g: Gradient,
    K: Ints,
    cut: np.float32,
    draws: DrawArrays,
    out: Entries,
    work: Floats,
) -> None:
    """Fills in the entries `out`. The threads divide `work` between them as working memory."""
    if len(K) != len(g):
        raise ValueError("the selection must have a K for each sample")
    start, _, _, value = out
    for row in range(len(g)):
        start[row + 1] = start[row] + min(max(K[row], 0), g.shape[1])
    if start[-1] != len(value):
        raise ValueError("the selection's count is not the sum of its K")
    runtime.spread(threads, _list_rows, (g, cut, draws, out, work.reshape(threads, -1)))


def list_entries(kept: Selection, spare: int) -> tuple[Entries, Floats]:
    """Returns a list of kept entries for each sample, and `spare` floats of working memory.

    It is all one allocation, since each takes time.
    """
    # In a row that is masked already, the K largest are all that is left.
    g = select.rows_of(kept.g if isinstance(kept, (Top, Sampled)) else kept.masked())
    (samples, N, _), cut, draws = g.shape, 0.0, NO_DRAWS
    if isinstance(kept, Sampled):
        cut, draws = kept.cut, select.arrays_of(kept.draws, samples, N)
    if not 0 <= kept.count <= samples * N:
        raise ValueError(f"a selection must keep 0 to {samples * N} entries, got {kept.count}")
    threads = min(runtime.threads_for(samples * N), samples)
    per_thread = 2 * N + (N + 63) // 64 * 16  # a row's columns and values, and a byte for each flag
    middle, end = spare + kept.count, spare + 2 * kept.count
    memory = runtime.empty(end + threads * per_thread).numpy()
    start, stop = np.zeros(samples + 1, np.int64), np.empty(samples, np.int64)
    entries = start, stop, memory[spare:middle].view(np.int32), memory[middle:end]
    _list(threads, g, kept.K, cut, draws, entries, memory[end:])
    return entries, memory[:spare]


@runtime.compiled
def regroup(
    part: int, parts: int, entries: Entries, corners: Ints, sizes: tuple[int, ...], out: Lists
) -> None:
    """Sorts each chunk of samples' entries into a list for each tile and channel, by counting.

    An entry's old column stands for a channel and a position. Its new column is a pixel: the
    position's corner, plus `frame` for each earlier sample of the chunk. A tile is a run of
    2**shift pixels. Chunk c's list starts at out[0][c, tile * channels + channel].
    `conv` explains these words. For a linear layer, a channel is a unit and a pixel is a sample.
    """
    (start, stop, old_column, old_value), (chunk, frame, shift, channels) = entries, sizes
    starts, column, value = out
    positions, inverse = len(corners), 1 / len(corners)  # multiplying is faster than dividing
    for c in runtime.my_range(part, parts, len(starts)):
        cursors, samples = starts[c], range(c * chunk, min((c + 1) * chunk, len(stop)))
        cursors.fill(0)
        for counting in (True, False):
            for sample in samples:
                origin = (sample - samples.start) * frame
                for j in range(uintp(start[sample]), uintp(stop[sample])):
                    channel, pixel = old_column[j], origin
                    if positions > 1:
                        channel = int((old_column[j] + 0.5) * inverse)
                        pixel += corners[uintp(old_column[j] - channel * positions)]
                    own = uintp((pixel >> shift) * channels + channel + 1)
                    at = uintp(cursors[own])
                    if not counting:
                        column[at], value[at] = pixel, old_value[j]
                    cursors[own] += 1
            if counting:  # cursor i + 1 goes to the start of list i, and ends at that of list i + 1
                place = start[samples.start]
                for i in range(len(cursors)):
                    place, cursors[i] = place + cursors[i], place
