"""The compiled twins of `selection.errors` and `selection.top_mask`."""

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from sparsegrad_lab._kernels import check_shapes
from sparsegrad_lab._kernels.runtime import (
    Team,
    array,
    compiled,
    inline,
    kernel,
    my_range,
    spread,
    team,
)
from sparsegrad_lab._kernels.simd import NO_SIGN


@compiled
def sum_magnitudes(part: int, parts: int, g: ndarray, Y: ndarray) -> None:
    for row in my_range(part, parts, len(g)):
        total = 0.0
        for i in range(g.shape[1]):
            total += abs(g[row, i])
        Y[row] = total


@inline
def count_from(bits: ndarray, cut: int) -> int:
    count, least = np.int32(0), np.int32(cut)
    for i in range(len(bits)):  # compiles to eight comparisons an instruction
        count = np.int32(count + (np.int32(bits[i] & NO_SIGN) >= least))
    return int(count)


@compiled
def mark_top(part: int, parts: int, g: ndarray, K: ndarray, mask: ndarray) -> None:
    """No sorting: without its sign, a float's bits order like an integer, so bisect."""
    for row in my_range(part, parts, len(g)):
        bits, marks = g[row], mask[row]
        low, high, count = 0, 2**31, len(bits)  # `count` entries, at least K, reach `low`
        while count > K[row] and high - low > 1:
            middle = (low + high) // 2
            reaching = count_from(bits, middle)
            if reaching >= K[row]:
                low, count = middle, reaching
            else:
                high = middle
        for i in range(len(bits)):
            marks[i] = np.int32(bits[i] & NO_SIGN) >= np.int32(low)
        i = len(bits)
        while count > K[row] and i:  # too many tie with the cut: the last ones lose
            i -= 1
            tied = (bits[i] & NO_SIGN) == low
            marks[i] &= not tied
            count -= tied


@kernel("float32[:, ::1], float32[::1]")
def _errors(team: Team, g: ndarray, Y: ndarray) -> None:
    spread(team, sum_magnitudes, (g, Y))


@kernel("int32[:, ::1], int64[::1], boolean[:, ::1]")
def _top_mask(team: Team, g: ndarray, K: ndarray, mask: ndarray) -> None:
    spread(team, mark_top, (g, K, mask))


def errors(g: Tensor) -> ndarray:
    Y = np.empty(len(g), np.float32)
    _errors(team(g.numel()), array(g).reshape(len(Y), -1), Y)
    return Y


def top_mask(scores: Tensor, K: ndarray) -> Tensor:
    mask = torch.empty(scores.shape, dtype=torch.bool, device="cpu")
    check_shapes(K=(K.shape, scores.shape[:1]))
    bits = array(scores).view(np.int32).reshape(len(K), -1)
    _top_mask(team(bits.size), bits, K, mask.numpy().reshape(bits.shape))
    return mask
