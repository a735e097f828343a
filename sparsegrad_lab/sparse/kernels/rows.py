"""The one inner loop: a weighted sum of a few rows of a dense matrix.

Both gradients have this form. A sample's input gradient sums the weight rows of its kept units,
and a unit's weight gradient sums the inputs of the samples that kept it.
"""

from typing import Any

import numba
from numpy import ndarray

from sparsegrad_lab._internal.kernels.runtime import inline
from sparsegrad_lab._internal.kernels.simd import LANES, add_scaled, load, store, stream, zeros

Place = tuple[ndarray, int]  # an array, and an offset into it
BLOCK = 8 * LANES  # floats that are summed at a time, in half of AVX2's registers
WRITE, ADD, STREAM = range(3)  # what becomes of a sum


@inline
def sum_block(
    out: Place,
    dense: Place,
    stride: int,
    terms: Any,
    how: int,
    lanes: int,
) -> None:
    index, value, first, last = terms
    total = (
        load(out[0], out[1], lanes) if how == ADD else zeros(lanes)
    )  # in registers until the end
    for j in range(numba.uintp(first), numba.uintp(last)):
        row = load(dense[0], dense[1] + index[j] * stride, lanes)
        total = add_scaled(total, value[j], row)
    if how == STREAM and lanes >= 16:
        stream(out[0], out[1], total)
    else:
        store(out[0], out[1], total)


@numba.njit(forceinline=True, _nrt=False)  # no reference counts in the inner loop
def sum_rows(out: Place, dense: Place, stride: int, terms: Any, how: int, width: int) -> None:
    """Write (or add) to `out` the sum of value[j] * row index[j], over first <= j < last.

    Rows of `dense` are `stride` apart and `width` long.
    """
    (to, at), (rows, origin) = out, dense
    done = 0
    while width - done >= BLOCK:
        sum_block((to, at + done), (rows, origin + done), stride, terms, how, BLOCK)
        done += BLOCK
    while width - done >= 32:
        sum_block((to, at + done), (rows, origin + done), stride, terms, how, 32)
        done += 32
    while width - done >= 8:
        sum_block((to, at + done), (rows, origin + done), stride, terms, how, 8)
        done += 8
    for column in range(done, width):
        sum_block((to, at + column), (rows, origin + column), stride, terms, how, 1)
