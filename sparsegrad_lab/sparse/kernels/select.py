"""The passes of a `Backend`, compiled. Each gives what the torch function of the same name gives.

Nothing is sorted. Without its sign, a float's bits order like an integer. So a row's K-th largest
magnitude, its *cut*, is found by bisection: count the entries that reach a value, and try again.

Each pass has three layers: a function for one thread's rows, the kernel that spreads it over the
threads, and the Python function that checks the tensors and allocates the result.
"""

from typing import Annotated

import numpy as np
import torch
from numba import types
from numpy import ndarray
from torch import Tensor

from sparsegrad_lab._internal.kernels import check_shapes, runtime
from sparsegrad_lab._internal.kernels.runtime import Floats, Floats2D, Ints, my_range, spread
from sparsegrad_lab.sparse import shares
from sparsegrad_lab.sparse.policies import Fixed, Policy, TinyProp
from sparsegrad_lab.sparse.selection import Backend, Draws

NO_SIGN = np.int32(0x7FFFFFFF)  # all bits of a float but its sign
Gradient = Annotated[ndarray, types.uint16[:, :, ::1]]  # (samples, N, an entry's 16-bit words)
Mask = Annotated[ndarray, types.boolean[:, ::1]]
Doubles = Annotated[ndarray, types.float64[::1]]
DrawArrays = tuple[Floats2D, Floats]  # the two tensors of `Draws`


def rows_of(g: Tensor) -> Gradient:
    """Returns the gradient in a form that is the same for float32 and for bfloat16."""
    values = runtime.array(g)
    return values.reshape(len(values), -1, 1).view(np.uint16)


@runtime.compiled
def row_at(g: Gradient, row: int) -> Floats:
    """Returns one sample's gradient as float32. So a bfloat16 gradient is never copied whole."""
    words = g[row].reshape(-1)
    if g.shape[2] == 2:
        return words.view(np.float32)
    wide = np.empty(len(words), np.uint32)
    for i in range(len(words)):
        wide[i] = np.uint32(words[i]) << np.uint32(16)
    return wide.view(np.float32)


@runtime.compiled
def _sum_rows(part: int, parts: int, g: Gradient, Y: Floats, sums: ndarray) -> None:
    for row in my_range(part, parts, len(g)):
        total, line = 0.0, row_at(g, row)
        for i in range(g.shape[1]):
            total += abs(line[i])
        Y[row] = total
        for i in range(sums.shape[1]):
            sums[part, i] += line[i]


@runtime.kernel
def _sums(threads: int, g: Gradient, Y: Floats, totals: Floats) -> None:
    sums = np.zeros((threads, len(totals)))
    spread(threads, _sum_rows, (g, Y, sums))
    for part in range(1, threads):
        for i in range(len(totals)):
            sums[0, i] += sums[part, i]
    for i in range(len(totals)):
        totals[i] = sums[0, i]


def errors_and_sum(g: Tensor, wants_sum: bool) -> tuple[ndarray, Tensor | None]:
    """Returns each sample's sum of magnitudes Y and, if asked, the sum of g over the samples."""
    rows = rows_of(g)
    Y, sums = np.empty(len(rows), np.float32), runtime.empty(rows.shape[1]) if wants_sum else None
    _sums(runtime.threads_for(rows.size), rows, Y, Y[:0] if sums is None else sums.numpy())
    return Y, sums


@runtime.kernel
def _shares(
    Y: Floats, N: int, line: tuple[float, float, float, float], ratio: Doubles, K: Ints
) -> bool:
    """Fills in `ratio` and K by TinyProp's formula. Returns whether every sample is finite."""
    S_min, S_max, damping, Y_max = line
    for i in range(len(Y)):
        if not Y[i] < np.inf:
            return False
        ratio[i] = (S_min + (S_max - S_min) * Y[i] / (Y_max or 1.0)) * damping
        K[i] = min(max(np.rint(N * ratio[i]), 1), N)
    return True


def plan_shares(Y: ndarray, N: int, policy: Policy, Y_max: float, depth: int) -> shares.Shares:
    """Returns how many entries each sample may keep. Only the two built-in policies are compiled.

    It is little arithmetic. But a layer's products push numpy's code out of the caches, and
    fetching it again for a few numbers takes a tenth of a small model's step.
    """
    line = None
    if type(policy) is TinyProp:
        line = policy.S_min, policy.S_max, policy.zeta**depth, Y_max
    elif type(policy) is Fixed:
        line = policy.ratio, policy.ratio, 1.0, Y_max
    ratio, K = np.empty(len(Y)), np.empty(len(Y), np.int64)
    if line and _shares(Y, N, line, ratio, K):
        return shares.Shares(Y, Y_max, ratio, K, N, True)
    return shares.plan_shares(Y, N, policy, Y_max, depth)


@runtime.inline
def reaches(bits: int, cut: int) -> np.bool_:
    """Returns whether a float's magnitude is at least the cut. Both are given by their bits."""
    return np.int32(bits & NO_SIGN) >= np.int32(cut)


@runtime.compiled
def count_reaching(bits: ndarray, cut: int) -> int:
    """Returns how many entries reach the cut. An int32 count lets it compare a register at once."""
    count = np.int32(0)
    for i in range(len(bits)):
        count = np.int32(count + reaches(bits[i], cut))
    return int(count)


@runtime.compiled
def bisect(bits: ndarray, K: int, most: int) -> tuple[int, int]:
    """Returns a cut that K to `most` entries reach, and how many do. Ties may make that more."""
    nonzero, largest, used = np.int32(0), np.int32(0), np.int32(2**30)
    for i in range(len(bits)):
        nonzero = np.int32(nonzero + reaches(bits[i], 1))
        largest = max(largest, np.int32(bits[i] & NO_SIGN))
        used = np.int32(used | bits[i])
    if nonzero < K:
        return 0, len(bits)
    unit = int(used) & -int(used)  # the lowest bit in use; a bfloat16 has sixteen zeros below it
    low, high, found, step = unit, int(largest) + unit, int(nonzero), 2**24
    while found > most and high - low > unit:
        middle = max((low + high) // 2, high - step) & -unit  # seldom far below the largest
        reaching = count_reaching(bits, middle)
        if reaching >= K:
            low, found = middle, reaching
        else:
            high, step = middle, min(2 * step, 2**31)
    return low, found


@runtime.compiled
def _mark_rows(part: int, parts: int, g: Gradient, K: Ints, mask: Mask) -> None:
    for row in my_range(part, parts, len(g)):
        bits, marks = row_at(g, row).view(np.int32), mask[row]
        cut, count = bisect(bits, K[row], K[row])
        for i in range(len(bits)):
            marks[i] = reaches(bits[i], cut)
        i = len(bits)
        while count > K[row] and i:  # too many tie with the cut, so the last ones lose
            i -= 1
            tied = (bits[i] & NO_SIGN) == cut
            marks[i] &= not tied
            count -= tied


@runtime.kernel
def _top_mask(threads: int, g: Gradient, K: Ints, mask: Mask) -> None:
    spread(threads, _mark_rows, (g, K, mask))


def top_mask(scores: Tensor, K: ndarray) -> Tensor:
    """Returns a mask of the K[i] largest magnitudes of each sample i."""
    bits = rows_of(scores)
    check_shapes(K=(K.shape, bits.shape[:1]))
    mask = scores.new_empty(scores.shape, dtype=torch.bool)
    _top_mask(runtime.threads_for(bits.size), bits, K, mask.numpy().reshape(len(K), -1))
    return mask


@runtime.compiled
def _split_rows(part: int, parts: int, g: Gradient, cut: float, sums: ndarray) -> None:
    for row in my_range(part, parts, len(g)):
        count, rest, line = np.int32(0), np.float64(0), row_at(g, row)
        for i in range(g.shape[1]):
            over = abs(line[i]) > cut
            count = np.int32(count + over)
            rest += np.float32(0) if over else abs(line[i])
        sums[0, row], sums[1, row] = count, rest


@runtime.kernel
def _split_at(threads: int, g: Gradient, cut: np.float32) -> tuple[int, float]:
    sums = np.empty((2, len(g)))
    spread(threads, _split_rows, (g, cut, sums))
    count, rest = 0.0, 0.0
    for row in range(len(g)):
        count, rest = count + sums[0, row], rest + sums[1, row]
    return int(count), rest


def split_at(g: Tensor, cut: float) -> tuple[int, float]:
    """Returns how many magnitudes lie above the cut, and the sum of the others."""
    rows = rows_of(g)
    return _split_at(runtime.threads_for(rows.size), rows, cut)


def arrays_of(draws: Draws, samples: int, N: int) -> DrawArrays:
    """Returns the random numbers as arrays, after checking that they fit the gradient."""
    places, of_samples = map(runtime.array, draws)
    rows = 1 if len(places) == 1 else samples
    check_shapes(places=(places.shape, (rows, N)), draws=(of_samples.shape, (samples,)))
    return places, of_samples


@runtime.inline
def is_drawn(value: float, cut: float, of_sample: float, of_place: float) -> np.bool_:
    """Returns True with the probability min(1, |value| / cut), given two uniform numbers."""
    uniform = of_place - of_sample
    return (uniform + np.float32(uniform < 0)) * cut < abs(value)


@runtime.compiled
def _count_rows(part: int, parts: int, g: Gradient, cut: float, draws: DrawArrays, K: Ints) -> None:
    for row in my_range(part, parts, len(g)):
        count, line = np.int32(0), row_at(g, row)
        of_place, of_sample = draws[0][row % len(draws[0])], draws[1][row]
        for i in range(g.shape[1]):
            count = np.int32(count + is_drawn(line[i], cut, of_sample, of_place[i]))
        K[row] = count


@runtime.kernel
def _count_drawn(threads: int, g: Gradient, cut: np.float32, draws: DrawArrays, K: Ints) -> None:
    spread(threads, _count_rows, (g, cut, draws, K))


def count_drawn(g: Tensor, cut: float, draws: Draws) -> ndarray:
    """Returns how many entries of each sample are drawn."""
    rows = rows_of(g)
    K = np.empty(len(rows), np.int64)
    _count_drawn(runtime.threads_for(rows.size), rows, cut, arrays_of(draws, *rows.shape[:2]), K)
    return K


COMPILED = Backend(errors_and_sum, plan_shares, top_mask, split_at, count_drawn)
