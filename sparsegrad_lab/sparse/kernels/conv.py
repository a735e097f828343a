"""A convolution's gradients, for a register's worth of input channels at a time.

A kept entry (channel, position) adds its patch of the input to that channel's weight gradient,
and that channel's filter to the patch's input gradient. On the `canvas`, a 3×3 patch is nine
registers. The entries are regrouped by channel within tiles of the canvas, so that a filter stays
in the registers and a tile in the cache. Threads take different slabs of the input's channels.
"""

from typing import Any

import numpy as np
from numba import uintp
from numpy import ndarray
from torch import Tensor

from sparsegrad_lab._internal.kernels.planes import (
    add_from,
    add_into,
    load_patch,
    store_patch,
    take,
)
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
from sparsegrad_lab._internal.kernels.simd import LANES
from sparsegrad_lab.meters.flops import add_flops
from sparsegrad_lab.sparse.geometry import Geometry
from sparsegrad_lab.sparse.kernels.canvas import PATCH, Places, Plan, lay_out, move
from sparsegrad_lab.sparse.kernels.entries import ENTRIES, Entries, listed, regroup
from sparsegrad_lab.sparse.picks import Selection

# Entries as `regroup` leaves them: where each list starts, their pixels, and their values.
Lists = tuple[ndarray, ndarray, ndarray]
IN_A_ROW = LANES * np.arange(PATCH, dtype=np.int64)
UNWANTED, NO_BIAS = np.empty((0, 0, 0), np.float32), np.empty(0, np.float32)


@inline
def _products(
    canvas: ndarray,
    taps: ndarray,
    filters: ndarray,
    lists: Lists,
    of_weight: bool,
    part: Any,
    size: int,
) -> None:
    """For `size` registers of each patch, from register `part` on."""
    (start, pixel, value), offsets = lists, take(taps, part, size)
    in_a_row = take(IN_A_ROW, 0, size)
    for channel in range(len(filters)):
        begin, end = uintp(start[channel]), uintp(start[channel + 1])
        if begin < end:
            at = channel * filters.shape[1] + part * LANES
            held = load_patch(filters, at, in_a_row)
            if of_weight:
                for j in range(begin, end):
                    held = add_from(canvas, pixel[j] * LANES, offsets, value[j], held)
                store_patch(filters, at, in_a_row, held)
            else:
                for j in range(begin, end):
                    add_into(canvas, pixel[j] * LANES, offsets, value[j], held)


@compiled
def _tile(canvas: ndarray, taps: ndarray, filters: ndarray, lists: Lists, of_weight: bool) -> None:
    """Adds the entries' patches to `filters`, or their filters to the patches."""
    done = 0
    while len(taps) - done >= PATCH:
        _products(canvas, taps, filters, lists, of_weight, done, PATCH)
        done += PATCH
    while len(taps) - done >= 4:
        _products(canvas, taps, filters, lists, of_weight, done, 4)
        done += 4
    for rest in range(done, len(taps)):
        _products(canvas, taps, filters, lists, of_weight, rest, 1)


@compiled
def _regroup(
    part: int,
    parts: int,
    plan: Plan,
    entries: Entries,
    corners: ndarray,
    channels: int,
    lists: Lists,
) -> None:
    (start, pixel, value), tiles = lists, (plan.shift, channels)
    for chunk in my_range(part, parts, len(start)):
        images = range(chunk * plan.chunk, min((chunk + 1) * plan.chunk, len(entries[1])))
        own = entries[0][images.start]
        regroup(entries, images, corners, plan.frame, tiles, start[chunk], pixel[own:], value[own:])
        for i in range(start.shape[1]):
            start[chunk, i] += own


@compiled
def _slabs(
    part: int, parts: int, plan: Plan, places: Places, lists: Lists, tensors: Any, room: ndarray
) -> None:
    (start, pixel, value), (x, weight, grad_x, grad_weight, others) = lists, tensors
    channels, depth, area = weight.shape
    outputs, slabs, each = channels // plan.groups, -(-depth // plan.width), plan.width * area
    flat, canvas = room[part, : outputs * each], room[part, outputs * each :]
    filters = flat.reshape(outputs, each)
    image_steps, filter_steps = (plan.frame * LANES, plan.pixels * LANES), (each, area * LANES)
    for job in my_range(part, parts, plan.groups * slabs * plan.shares):
        (group, slab), share = divmod(job // plan.shares, slabs), job % plan.shares
        low, high = slab * plan.width, min((slab + 1) * plan.width, depth)
        top, taps = group * outputs, places.taps[: -(-(high - low) // LANES) * area]
        mine = top, top + outputs, low, high
        for of_weight in (True, False):
            if not (grad_weight.size if of_weight else grad_x.size):
                continue
            canvas.fill(0)
            if of_weight:
                flat.fill(0)
            else:
                move(weight, mine, flat, places.of_filter, filter_steps, not of_weight)
            for chunk in my_range(share, plan.shares, len(start)):
                first, last = chunk * plan.chunk, min((chunk + 1) * plan.chunk, len(x))
                images = first, last, group * depth + low, group * depth + high
                if of_weight:
                    move(x, images, canvas, places.of_image, image_steps, of_weight)
                for tile in range(top, start.shape[1] - 1, channels):
                    _tile(canvas, taps, filters, (start[chunk, tile:], pixel, value), of_weight)
                if not of_weight:
                    move(grad_x, images, canvas, places.of_image, image_steps, of_weight)
                    canvas.fill(0)
            if of_weight:
                target = others[share - 1] if share else grad_weight
                move(target, mine, flat, places.of_filter, filter_steps, not of_weight)


@compiled
def _sum_channels(lists: Lists, sums: ndarray) -> None:
    start, _, value = lists
    for channel in range(len(sums)):
        total = 0.0
        for chunk in range(len(start)):
            for i in range(channel, start.shape[1] - 1, len(sums)):
                for j in range(uintp(start[chunk, i]), uintp(start[chunk, i + 1])):
                    total += value[j]
        sums[channel] = total


@kernel(
    f"UniTuple(int64, 7), UniTuple(int64[::1], 4), {ENTRIES}, {4 * 'float32[:, :, ::1], '}"
    "float32[::1], float32[::1]"
)
def _gradients(
    team: Team,
    numbers: tuple[int, ...],
    tables: tuple[ndarray, ...],
    entries: Entries,
    x: ndarray,
    weight: ndarray,
    grad_x: ndarray,  # each gradient is empty if it is not wanted
    grad_weight: ndarray,
    grad_bias: ndarray,
    room: ndarray,
) -> int:
    plan, places, channels, most = Plan(*numbers), Places(*tables), len(weight), len(entries[3])
    tiles, free = (plan.pixels - 1 >> plan.shift) + 1, len(room) - 2 * most
    start = np.empty((-(-len(x) // plan.chunk), tiles * channels + 1), np.int64)
    lists = start, room[free : free + most].view(np.int32), room[free + most :]
    spread(team, _regroup, (plan, entries, places.corners, channels, lists))
    of_threads = free - (plan.shares - 1) * weight.size
    others = room[of_threads:free].reshape((plan.shares - 1, *weight.shape))
    tensors = x, weight, grad_x, grad_weight, others
    spread(team, _slabs, (plan, places, lists, tensors, room[:of_threads].reshape(team[1], -1)))

    summed = grad_weight.reshape(-1)
    for first in range(of_threads, free, weight.size):
        for i in range(len(summed)):
            summed[i] += room[uintp(first + i)]
    _sum_channels(lists, grad_bias)
    count = 0
    for chunk in range(len(start)):
        count += start[chunk, -1] - start[chunk, 0]
    return count


def conv_gradients(
    kept: Selection, x: Tensor, weight: Tensor, geometry: Geometry, needs: tuple[bool, ...]
) -> tuple[Tensor | None, ...]:
    """The gradients of input, weight and bias, each if `needs` asks for it."""
    images, filters = array(x), array(weight)
    fan_in = filters.size // len(filters)
    crew = team(kept.count * fan_in)
    plan, places, floats = lay_out(images.shape, filters.shape, kept.g.shape, geometry, crew[1])
    entries, room = listed(kept, spare=floats + 2 * kept.count)

    grad_x = x.new_empty(*images.shape) if needs[0] else None
    grad_weight = x.new_empty(*filters.shape) if needs[1] else None
    grad_bias = x.new_empty(len(filters)) if needs[2] else None
    images, filters = (each.reshape(*each.shape[:2], -1) for each in (images, filters))
    count = _gradients(
        crew,
        plan,
        places,
        entries,
        images,
        filters,
        UNWANTED if grad_x is None else grad_x.numpy().reshape(images.shape),
        UNWANTED if grad_weight is None else grad_weight.numpy().reshape(filters.shape),
        NO_BIAS if grad_bias is None else grad_bias.numpy(),
        room,
    )
    add_flops(2 * count * fan_in * sum(needs[:2]))
    return grad_x, grad_weight, grad_bias
