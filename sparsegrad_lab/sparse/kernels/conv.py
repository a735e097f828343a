"""A convolution's gradients, for a register's worth of input channels at a time.

A kept entry (channel, position) belongs to one *patch* of the input: the pixels under the filter.
It adds that patch to the channel's weight gradient, and the channel's filter to the patch's input
gradient. To do so with vectors, a thread copies its part of the input into a *buffer* in which the
channels come last. A 3×3 patch is then nine registers.

    slab    the input channels that a thread works on at a time
    plane   a register's worth of a slab's channels; the buffer holds one plane after another
    chunk   the images in the buffer, which lie under one another and share their padding
    tile    a run of the buffer's pixels that fits the cache

The entries are regrouped by tile and then by channel. So a tile stays in the cache, and a filter
in the registers. A 1-D signal is an image of one row, and a filter is copied like a small image.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numba import uintp
from numpy import ndarray
from torch import Tensor

from sparsegrad_lab._internal.kernels import check_shapes, runtime, simd
from sparsegrad_lab._internal.kernels.runtime import Floats, Floats3D, Ints, ceil_div, my_range
from sparsegrad_lab._internal.kernels.simd import LANES
from sparsegrad_lab.meters.flops import add_flops
from sparsegrad_lab.sparse.geometry import Geometry
from sparsegrad_lab.sparse.kernels.entries import Entries, Lists, list_entries, regroup
from sparsegrad_lab.sparse.selection import Selection

TILE_FLOATS = 2**14  # a smaller tile has too few entries for each filter
PATCH = 9  # registers that hold a filter; AVX2 has sixteen
UNWANTED, NO_BIAS = np.empty((0, 0, 0), np.float32), np.empty(0, np.float32)
# For Python's own True and False, Numba would compile the function that takes them twice.
TO_BUFFER, FROM_BUFFER = OF_WEIGHT, OF_INPUT = np.True_, np.False_
Shape = tuple[int, ...]


class Plan(NamedTuple):
    """How the work is cut up."""

    groups: int
    slab: int  # channels in a slab
    splits: int  # threads on one slab, each with its own chunks and its own weight gradient
    chunk: int  # images in a chunk
    frame: int  # pixels from one image to the next
    pixels: int  # in a plane
    shift: int  # a tile has 2**shift pixels


class Places(NamedTuple):
    """Where things lie in a buffer. The corners count pixels, and the others count floats."""

    corners: Ints  # for each position of the output, the pixel where its patch starts
    patch: Ints  # from a corner to each register of its patch
    image: Ints  # for each pixel of the first image
    filter: Ints  # for each pixel of the first filter, in the buffer of filters


@lru_cache(maxsize=256)
def _lay_out(x: Shape, weight: Shape, g: Shape, geometry: Geometry, threads: int) -> tuple:
    """Returns a `Plan` and `Places` as plain tuples, and how many floats the threads need."""
    (samples, _, *image), (channels, depth, *filter_), groups = x, weight, geometry.groups
    check_shapes(
        gradient=(g, geometry.output_shape(x, weight)),
        input=(x, (samples, depth * groups, *image)),
        weight=(weight, (channels // groups * groups, depth, *filter_)),
    )
    (height, width), (top, left) = (1, *image)[-2:], (0, *geometry.padding)[-2:]
    pitch = width + left  # pixels from one row to the next

    def grid(counts: Shape, steps: Shape) -> ndarray:
        (rows, columns), (down, across) = (1, *counts)[-2:], (1, *steps)[-2:]
        row, column = np.divmod(np.arange(rows * columns, dtype=np.int64), columns)
        return row * down * pitch + column * across

    def for_copy(pixels: ndarray) -> ndarray:
        return LANES * np.pad(pixels, (0, max(LANES - len(pixels), 0)), "edge")

    patch = grid(tuple(filter_), geometry.dilation)
    planes = max(min(PATCH // len(patch), ceil_div(depth, LANES)), 1)  # a small filter takes more
    slab, frame = planes * LANES, (height + top) * pitch
    tile = TILE_FLOATS // slab
    chunk = ceil_div(samples, ceil_div(samples, max(tile // frame, 1)))  # equal, and about a tile
    splits = min(ceil_div(threads, groups * ceil_div(depth, slab)), ceil_div(samples, chunk))
    pixels = chunk * frame + top * pitch + left

    plan = Plan(groups, slab, splits, chunk, frame, pixels, shift=tile.bit_length() - 1)
    places = Places(
        corners=grid(g[2:], geometry.stride),
        patch=LANES * np.concatenate([plane * pixels + patch for plane in range(planes)]),
        image=for_copy(grid((height, width), (1, 1)) + top * pitch + left),
        filter=for_copy(np.arange(len(patch), dtype=np.int64)),
    )
    buffers = threads * slab * (channels // groups * len(patch) + pixels)
    return (*plan,), (*places,), buffers + (splits - 1) * channels * depth * len(patch)


@runtime.compiled
def _copy(maps: Floats3D, box: Shape, buffer: Floats, layout: tuple, to_buffer: bool) -> None:
    """Copies maps[first:last, low:high] to the buffer or back, by transposing squares of LANES.

    `places` are those of one map's pixels, with the last repeated if they are fewer than LANES.
    """
    (first, last, low, high), (places, image_step, plane_step) = box, layout
    _, depth, count = maps.shape
    rows = simd.spaced(count, LANES)
    ahead = ceil_div(64, count) * depth * count  # the hardware cannot foresee a jump this long
    for image in range(first, last):
        for channel in range(low, high, LANES):
            origin = (image - first) * image_step + (channel - low) // LANES * plane_step
            at = (image * depth + channel) * count
            shape = min(high - channel, LANES), min(count, LANES)
            is_whole = shape[0] == LANES and shape[1] == LANES
            for block in range(0, count, LANES):
                for i in range(0, min(count - block, LANES) * shape[0], 16):
                    simd.prefetch(maps, at + ahead + block * shape[0] + i)
                left = max(min(block, count - LANES), 0)  # the last square may overlap
                pixels = simd.take(places, left, LANES)
                if to_buffer:
                    if is_whole:
                        square = simd.load_rows(maps, at + left, rows, LANES)
                    else:
                        square = simd.load_edge(maps, at + left, rows, shape)
                    simd.store_rows(buffer, origin, pixels, simd.transposed(square))
                else:
                    square = simd.transposed(simd.load_rows(buffer, origin, pixels, LANES))
                    if is_whole:
                        simd.store_rows(maps, at + left, rows, square)
                    else:
                        simd.store_edge(maps, at + left, rows, shape, square)


@runtime.inline
def _add_patches(operands: tuple, lists: Lists, of_weight: bool, first: int, size: int) -> None:
    """Does the work of `_multiply_tile` for `size` registers of each patch, from `first` on."""
    (buffer, patch, filters), (start, pixel, value) = operands, lists
    offsets, in_a_row = simd.take(patch, first, size), simd.spaced(LANES, size)
    for channel in range(len(filters)):
        begin, end = uintp(start[channel]), uintp(start[channel + 1])
        if begin < end:
            at = channel * filters.shape[1] + first * LANES
            held = simd.load_rows(filters, at, in_a_row, LANES)
            if of_weight:
                for j in range(begin, end):
                    rows = simd.load_rows(buffer, pixel[j] * LANES, offsets, LANES)
                    held = simd.add_scaled_rows(held, value[j], rows)
                simd.store_rows(filters, at, in_a_row, held)
            else:
                for j in range(begin, end):
                    simd.add_to_rows(buffer, pixel[j] * LANES, offsets, value[j], held)


@runtime.compiled
def _multiply_tile(operands: tuple, lists: Lists, of_weight: bool) -> None:
    """Adds each entry's patch to its filter if `of_weight`, and else its filter to its patch."""
    done, registers = 0, len(operands[1])
    while registers - done >= PATCH:
        _add_patches(operands, lists, of_weight, done, PATCH)
        done += PATCH
    while registers - done >= 4:
        _add_patches(operands, lists, of_weight, done, 4)
        done += 4
    for rest in range(done, registers):
        _add_patches(operands, lists, of_weight, rest, 1)


@runtime.compiled
def _multiply_slabs(
    part: int, parts: int, plan: Plan, places: Places, lists: Lists, tensors: tuple, work: ndarray
) -> None:
    """Computes the weight's gradient and then the input's, for each slab of this thread."""
    (start, pixel, value), (x, weight, grad_x, grad_weight, other_splits) = lists, tensors
    channels, depth, area = weight.shape
    outputs, slabs = channels // plan.groups, ceil_div(depth, plan.slab)  # in one group
    filter_floats = plan.slab * area
    filters, buffer = work[part, : outputs * filter_floats], work[part, outputs * filter_floats :]
    image_layout = places.image, plan.frame * LANES, plan.pixels * LANES
    filter_layout = places.filter, filter_floats, area * LANES
    for job in my_range(part, parts, plan.groups * slabs * plan.splits):
        (group, slab), split = divmod(job // plan.splits, slabs), job % plan.splits
        low, high = slab * plan.slab, min((slab + 1) * plan.slab, depth)
        patch = places.patch[: ceil_div(high - low, LANES) * area]
        operands = buffer, patch, filters.reshape(outputs, filter_floats)
        own_filters = group * outputs, (group + 1) * outputs, low, high
        own_channels = group * depth + low, group * depth + high
        tiles = range(group * outputs, start.shape[1] - 1, channels)  # the first list of each
        if grad_weight.size:
            buffer.fill(0)
            filters.fill(0)
            for chunk in my_range(split, plan.splits, len(start)):
                images = _images(plan, chunk, len(x)) + own_channels
                _copy(x, images, buffer, image_layout, TO_BUFFER)
                for tile in tiles:
                    _multiply_tile(operands, (start[chunk, tile:], pixel, value), OF_WEIGHT)
            target = other_splits[split - 1] if split else grad_weight
            _copy(target, own_filters, filters, filter_layout, FROM_BUFFER)
        if grad_x.size:
            _copy(weight, own_filters, filters, filter_layout, TO_BUFFER)
            for chunk in my_range(split, plan.splits, len(start)):
                buffer.fill(0)
                for tile in tiles:
                    _multiply_tile(operands, (start[chunk, tile:], pixel, value), OF_INPUT)
                images = _images(plan, chunk, len(x)) + own_channels
                _copy(grad_x, images, buffer, image_layout, FROM_BUFFER)


@runtime.compiled
def _images(plan: Plan, chunk: int, samples: int) -> tuple[int, int]:
    """Returns the first image of a chunk, and the one after its last."""
    return chunk * plan.chunk, min((chunk + 1) * plan.chunk, samples)


@runtime.compiled
def _sum_channels(lists: Lists, sums: Floats) -> None:
    """Sums each channel's entries, which gives the bias's gradient."""
    start, _, value = lists
    for channel in range(len(sums)):
        total = 0.0
        for chunk in range(len(start)):
            for i in range(channel, start.shape[1] - 1, len(sums)):
                for j in range(uintp(start[chunk, i]), uintp(start[chunk, i + 1])):
                    total += value[j]
        sums[channel] = total


@runtime.kernel
def _gradients(
    threads: int,
    numbers: tuple[int, int, int, int, int, int, int],  # a `Plan`
    tables: tuple[Ints, Ints, Ints, Ints],  # `Places`
    entries: Entries,
    x: Floats3D,
    weight: Floats3D,
    gradients: tuple[Floats3D, Floats3D, Floats],  # each is empty if it is not wanted
    work: Floats,  # the threads' buffers, the other splits' weight gradients, the regrouped entries
) -> int:
    """Fills in the gradients of input, weight and bias, and returns the number of entries."""
    plan, places, (grad_x, grad_weight, grad_bias) = Plan(*numbers), Places(*tables), gradients
    channels, most, tiles = len(weight), len(entries[3]), ceil_div(plan.pixels, 1 << plan.shift)
    lists_at = len(work) - 2 * most
    splits_at = lists_at - (plan.splits - 1) * weight.size
    start = np.empty((ceil_div(len(x), plan.chunk), tiles * channels + 1), np.int64)
    lists = start, work[lists_at : lists_at + most].view(np.int32), work[lists_at + most :]
    sizes = plan.chunk, plan.frame, plan.shift, channels
    runtime.spread(threads, regroup, (entries, places.corners, sizes, lists))

    other_splits = work[splits_at:lists_at].reshape((plan.splits - 1, *weight.shape))
    tensors = x, weight, grad_x, grad_weight, other_splits
    buffers = work[:splits_at].reshape(threads, -1)
    runtime.spread(threads, _multiply_slabs, (plan, places, lists, tensors, buffers))
    summed = grad_weight.reshape(-1)
    for first in range(splits_at, lists_at, weight.size):
        for i in range(len(summed)):
            summed[i] += work[uintp(first + i)]
    _sum_channels(lists, grad_bias)
    count = 0
    for chunk in range(len(start)):
        count += start[chunk, -1] - start[chunk, 0]
    return count


def conv_gradients(
    kept: Selection, x: Tensor, weight: Tensor, geometry: Geometry, needs: tuple[bool, ...]
) -> tuple[Tensor | None, ...]:
    """Returns the gradients of input, weight and bias, each if `needs` asks for it."""
    images, filters = runtime.array(x.float()), runtime.array(weight.float())
    fan_in = filters.size // len(filters)
    threads = runtime.threads_for(kept.count * fan_in)
    plan, places, floats = _lay_out(images.shape, filters.shape, kept.g.shape, geometry, threads)
    entries, work = list_entries(kept, spare=floats + 2 * kept.count)

    grad_x = runtime.empty(*images.shape) if needs[0] else None
    grad_weight = runtime.empty(*filters.shape) if needs[1] else None
    grad_bias = runtime.empty(len(filters)) if needs[2] else None
    images, filters = (each.reshape(*each.shape[:2], -1) for each in (images, filters))
    out = (
        UNWANTED if grad_x is None else grad_x.numpy().reshape(images.shape),
        UNWANTED if grad_weight is None else grad_weight.numpy().reshape(filters.shape),
        NO_BIAS if grad_bias is None else grad_bias.numpy(),
    )
    count = _gradients(threads, plan, places, entries, images, filters, out, work)
    add_flops(2 * count * fan_in * sum(needs[:2]))
    return grad_x, grad_weight, grad_bias
