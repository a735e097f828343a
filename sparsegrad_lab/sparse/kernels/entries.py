"""Listing the kept entries sample by sample, and regrouping such lists by unit or channel.

Entries are (start, stop, column, value): list r has the columns column[start[r] : stop[r]], with
the same part of `value`. Kept entries that are zero add nothing, and are left out.
"""

import math

import numpy as np
from numba import uintp
from numpy import ndarray

from sparsegrad_lab._internal.kernels.runtime import (
    Team,
    compiled,
    kernel,
    my_range,
    spread,
    team,
)
from sparsegrad_lab._internal.kernels.simd import NO_SIGN, lowest_bit, set_bits
from sparsegrad_lab.sparse.kernels.select import (
    LOTS,
    Arrays,
    arrays_of,
    bisect,
    count_from,
    is_drawn,
    reaches,
    rows_of,
)
from sparsegrad_lab.sparse.picks import Sampled, Selection, Top

Entries = tuple[ndarray, ndarray, ndarray, ndarray]
ENTRIES = "Tuple((int64[::1], int64[::1], int32[::1], float32[::1]))"  # in a kernel's signature
NO_LOTS = np.empty((0, 0), np.float32), np.empty(0, np.float32)


def _working_floats(N: int) -> int:
    """For a row's columns and values, and its flags up to a multiple of 64."""
    return 2 * N + (N + 63) // 64 * 16


@compiled
def _collect(flags: ndarray, g: ndarray, column: ndarray, value: ndarray) -> int:
    """Lists the flagged entries of a row. Few are, so it looks at 64 flags at a time."""
    j = 0
    for left in range(0, len(g), 64):
        bits = set_bits(flags, left)
        while bits:
            i = uintp(left + lowest_bit(bits))
            column[uintp(j)], value[uintp(j)] = i, g[i]
            j, bits = j + 1, bits & (bits - 1)
    return j


@compiled
def _guess(bits: ndarray, K: int, sample: ndarray) -> int:
    """A cut that a few more than K entries are likely to reach, from a sample of a long row."""
    if len(bits) < 1024:
        return bisect(bits, K, K)[0]
    step = max(len(bits) // 1024, 8) | 1  # odd, so as not to fall in step with an image's rows
    size = len(bits) // step
    for i in range(size):
        sample[i] = bits[uintp(i * step)]
    wanted = int(K / step + 2.5 * math.sqrt(K / step) + 1.5)
    return bisect(sample[:size], wanted, wanted + wanted // 4)[0]


@compiled
def _list_rows(
    part: int, parts: int, g: ndarray, cut: float, lots: Arrays, entries: Entries, room: ndarray
) -> None:
    """Each row's largest entries, as many as its list has room for; or those that `lots` draw."""
    (start, stop, column, value), (samples, N) = entries, g.shape
    found, values, flags = room[part, :N].view(np.int32), room[part, N : 2 * N], room[part, 2 * N :]
    found_bits, flags = values.view(np.int32), flags.view(np.uint8)
    for i in range(N, len(flags)):
        flags[i] = 0
    for row in my_range(part, parts, samples):
        line, bits, K = g[row], g[row].view(np.int32), start[row + 1] - start[row]
        count = 0
        if len(lots[0]):
            of_place, of_sample = lots[0][row % len(lots[0])], lots[1][row]
            for i in range(N):
                flags[i] = is_drawn(line[i], cut, of_sample, of_place[i])
            count = _collect(flags, line, found, values)
            for j in range(count):
                values[j] = math.copysign(max(abs(values[j]), cut), values[j])  # g / p
        else:
            floor = max(_guess(bits, K, found), 1)
            while floor:
                for i in range(N):
                    flags[i] = reaches(bits[i], floor)
                count = _collect(flags, line, found, values)
                floor = 1 if count < K and floor > 1 else 0  # after too high a guess, take all

        least, reaching = bisect(found_bits[:count], K, K) if count > K else (0, count)
        ties = K - count_from(found_bits[:count], least + 1) if reaching > K else K
        place, end = start[row], start[row + 1]
        for j in range(count):
            if place < end:
                size = found_bits[j] & NO_SIGN
                column[uintp(place)], value[uintp(place)] = found[j], values[j]
                ties -= size == least  # among equals, the first ones win
                place += (size > least) | ((size == least) & (ties >= 0))
        stop[row] = place


@kernel(f"float32[:, ::1], int64[::1], float32, {LOTS}, {ENTRIES}, float32[::1]")
def _list(
    team: Team, g: ndarray, K: ndarray, cut: float, lots: Arrays, entries: Entries, room: ndarray
) -> None:
    """Fill in `entries`. `room` is the working memory of all the threads."""
    if len(K) != len(g):
        raise ValueError("the selection must have a K for each sample")
    start, _, _, value = entries
    for row in range(len(g)):
        start[row + 1] = start[row] + min(max(K[row], 0), g.shape[1])
    if start[-1] != len(value):
        raise ValueError("the selection's count is not the sum of its K")
    spread(team, _list_rows, (g, cut, lots, entries, room.reshape(team[1], -1)))


def listed(kept: Selection, spare: int) -> tuple[Entries, ndarray]:
    """A list for each sample, and that many spare floats, since each allocation takes time."""
    # In a row that is masked already, the K largest are all that is left.
    g = rows_of(kept.g if isinstance(kept, (Top, Sampled)) else kept.masked())
    cut, lots = 0.0, NO_LOTS
    if isinstance(kept, Sampled):
        cut, lots = kept.cut, arrays_of(kept.lots, *g.shape)
    crew = team(g.size, most=len(g))
    if not 0 <= kept.count <= g.size:
        raise ValueError(f"a selection must keep 0 to {g.size} entries, got {kept.count}")
    middle, end = spare + kept.count, spare + 2 * kept.count
    size = end + crew[1] * _working_floats(g.shape[1])
    room = kept.g.new_empty(size).numpy()  # from torch's allocator, so that `measure` sees it
    start, stop = np.zeros(len(g) + 1, np.int64), np.empty(len(g), np.int64)
    entries = start, stop, room[spare:middle].view(np.int32), room[middle:end]
    _list(crew, g, kept.K, cut, lots, entries, room[end:])
    return entries, room[:spare]


@compiled
def regroup(
    entries: Entries,
    samples: range,
    corners: ndarray,
    frame: int,
    tiles: tuple[int, int],
    lists: ndarray,
    column: ndarray,
    value: ndarray,
) -> None:
    """Sorts these samples' entries into a list for each tile and channel, by counting.

    An entry's new column is its pixel: its position's corner, plus a `frame` for each earlier
    sample. `tiles` is (log2 of the pixels in a tile, channels). List i runs from lists[i] to
    lists[i + 1]. A linear layer's units are channels with one position, and its pixels samples.
    """
    (start, stop, old_column, old_value), (shift, channels) = entries, tiles
    positions, inverse = len(corners), 1 / len(corners)  # multiplying is faster than dividing
    for i in range(len(lists)):
        lists[i] = 0
    for counting in (True, False):
        for sample in samples:
            origin = (sample - samples.start) * frame
            for j in range(uintp(start[sample]), uintp(stop[sample])):
                channel = int((old_column[j] + 0.5) * inverse)
                pixel = origin + corners[uintp(old_column[j] - channel * positions)]
                cursor = uintp((pixel >> shift) * channels + channel + 1)
                if not counting:
                    column[uintp(lists[cursor])], value[uintp(lists[cursor])] = pixel, old_value[j]
                lists[cursor] += 1
        place = 0
        for i in range(1, len(lists) * counting):  # each cursor ends where the next list starts
            place, lists[i] = place + lists[i], place
