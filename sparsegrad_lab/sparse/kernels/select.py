"""The compiled twins of the passes in `ranking`.

Nothing is sorted. Without its sign, a float's bits order like an integer, so a row's K-th largest
magnitude is found by bisecting on how many entries reach a value.
"""

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from sparsegrad_lab._internal.kernels import check_shapes
from sparsegrad_lab._internal.kernels.runtime import (
    Team,
    array,
    compiled,
    inline,
    kernel,
    my_range,
    spread,
    team,
)
from sparsegrad_lab._internal.kernels.simd import NO_SIGN
from sparsegrad_lab.sparse.ranking import Lots

Arrays = tuple[ndarray, ndarray]  # of `Lots`
LOTS = "Tuple((float32[:, ::1], float32[::1]))"  # the same, in a kernel's signature


@inline
def reaches(bits: int, cut: int) -> bool:
    return np.int32(bits & NO_SIGN) >= np.int32(cut)  # type: ignore[return-value]


@compiled
def count_from(bits: ndarray, cut: int) -> int:
    count = np.int32(0)
    for i in range(len(bits)):  # compiles to a register's worth of comparisons an instruction
        count = np.int32(count + reaches(bits[i], cut))
    return int(count)


@compiled
def bisect(bits: ndarray, K: int, most: int) -> tuple[int, int]:
    """A cut that K to `most` entries reach, and how many do. Ties with it may make that more."""
    count, largest = np.int32(0), np.int32(0)
    for i in range(len(bits)):
        count = np.int32(count + reaches(bits[i], 1))
        largest = max(largest, np.int32(bits[i] & NO_SIGN))
    if count < K:
        return 0, len(bits)
    low, high, found, step = 1, int(largest) + 1, int(count), 2**24
    while found > most and high - low > 1:
        middle = max((low + high) // 2, high - step)  # the cut is seldom far below the largest
        reaching = count_from(bits, middle)
        if reaching >= K:
            low, found = middle, reaching
        else:
            high, step = middle, min(2 * step, 2**31)
    return low, found


@inline
def is_drawn(value: float, cut: float, of_sample: float, of_place: float) -> bool:
    uniform = of_place - of_sample
    return (uniform + np.float32(uniform < 0)) * cut < abs(value)  # type: ignore[return-value]


@compiled
def survey_rows(part: int, parts: int, g: ndarray, Y: ndarray, sums: ndarray) -> None:
    for row in my_range(part, parts, len(g)):
        total = 0.0
        for i in range(g.shape[1]):
            total += abs(g[row, i])
        Y[row] = total
        for i in range(sums.shape[1]):
            sums[part, i] += g[row, i]


@compiled
def mark_top(part: int, parts: int, g: ndarray, K: ndarray, mask: ndarray) -> None:
    for row in my_range(part, parts, len(g)):
        bits, marks = g[row], mask[row]
        cut, count = bisect(bits, K[row], K[row])
        for i in range(len(bits)):
            marks[i] = reaches(bits[i], cut)
        i = len(bits)
        while count > K[row] and i:  # too many tie with the cut: the last ones lose
            i -= 1
            tied = (bits[i] & NO_SIGN) == cut
            marks[i] &= not tied
            count -= tied


@compiled
def split_rows(part: int, parts: int, g: ndarray, cut: float, sums: ndarray) -> None:
    for row in my_range(part, parts, len(g)):
        count, rest = np.int32(0), np.float64(0)
        for i in range(g.shape[1]):
            over = abs(g[row, i]) > cut
            count = np.int32(count + over)
            rest += np.float32(0) if over else abs(g[row, i])
        sums[0, row], sums[1, row] = count, rest


@compiled
def count_rows(part: int, parts: int, g: ndarray, cut: float, lots: Arrays, K: ndarray) -> None:
    for row in my_range(part, parts, len(g)):
        count, of_place, of_sample = np.int32(0), lots[0][row % len(lots[0])], lots[1][row]
        for i in range(g.shape[1]):
            count = np.int32(count + is_drawn(g[row, i], cut, of_sample, of_place[i]))
        K[row] = count


@kernel("float32[:, ::1], float32[::1], float32[::1]")
def _survey(team: Team, g: ndarray, Y: ndarray, totals: ndarray) -> None:
    sums = np.zeros((team[1], len(totals)))
    spread(team, survey_rows, (g, Y, sums))
    for part in range(1, len(sums)):
        for i in range(len(totals)):
            sums[0, i] += sums[part, i]
    for i in range(len(totals)):
        totals[i] = sums[0, i]


@kernel("int32[:, ::1], int64[::1], boolean[:, ::1]")
def _top_mask(team: Team, g: ndarray, K: ndarray, mask: ndarray) -> None:
    spread(team, mark_top, (g, K, mask))


@kernel("float32[:, ::1], float32")
def _split_at(team: Team, g: ndarray, cut: float) -> tuple[int, float]:
    sums = np.empty((2, len(g)))
    spread(team, split_rows, (g, cut, sums))
    count, rest = 0.0, 0.0
    for row in range(len(g)):
        count, rest = count + sums[0, row], rest + sums[1, row]
    return int(count), rest


@kernel(f"float32[:, ::1], float32, {LOTS}, int64[::1]")
def _count_drawn(team: Team, g: ndarray, cut: float, lots: Arrays, K: ndarray) -> None:
    spread(team, count_rows, (g, cut, lots, K))


def rows_of(g: Tensor) -> ndarray:
    values = array(g)
    return values if values.ndim == 2 else values.reshape(len(values), -1)


def survey(g: Tensor, summed: bool) -> tuple[ndarray, Tensor | None]:
    rows = rows_of(g)
    Y, sums = np.empty(len(rows), np.float32), g.new_empty(rows.shape[1]) if summed else None
    _survey(team(rows.size), rows, Y, Y[:0] if sums is None else sums.numpy())
    return Y, sums


def top_mask(scores: Tensor, K: ndarray) -> Tensor:
    bits = rows_of(scores).view(np.int32)
    check_shapes(K=(K.shape, bits.shape[:1]))
    mask = scores.new_empty(scores.shape, dtype=torch.bool)
    _top_mask(team(bits.size), bits, K, mask.numpy().reshape(bits.shape))
    return mask


def split_at(g: Tensor, cut: float) -> tuple[int, float]:
    rows = rows_of(g)
    return _split_at(team(rows.size), rows, cut)


def arrays_of(lots: Lots, samples: int, N: int) -> Arrays:
    places, of_samples = map(array, lots)
    rows = 1 if len(places) == 1 else samples
    check_shapes(places=(places.shape, (rows, N)), lots=(of_samples.shape, (samples,)))
    return places, of_samples


def count_drawn(g: Tensor, cut: float, lots: Lots) -> ndarray:
    rows = rows_of(g)
    K = np.empty(len(rows), np.int64)
    _count_drawn(team(rows.size), rows, cut, arrays_of(lots, *rows.shape), K)
    return K
