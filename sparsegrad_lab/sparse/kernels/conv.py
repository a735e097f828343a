"""A convolution's gradients, as the same row sums over patches of the input.

With channels last, the part of a patch under one row of the filter is one *run* of consecutive
floats, so no patch is ever copied. A kept entry (channel, position) adds its patch to that
channel's weight gradient, and that channel's filter to the patch's input gradient.

Each group of channels counts as an image of its own, and a 1-D signal as an image of one row.
"""

import math

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from sparsegrad_lab._kernels import check_shapes
from sparsegrad_lab._kernels.runtime import (
    Team,
    array,
    compiled,
    empty,
    kernel,
    my_range,
    spread,
    team,
)
from sparsegrad_lab.meters.flops import add_flops
from sparsegrad_lab.sparse.geometry import Geometry
from sparsegrad_lab.sparse.kernels.entries import Entries, list_entries, transposed
from sparsegrad_lab.sparse.kernels.rows import sum_rows
from sparsegrad_lab.sparse.selection import Selection

CHUNK_FLOATS = 2**19  # of padded input at a time, so that the copy stays in the cache

# In both loops `images` is (images, pixels, in_channels), and `filters` is (groups, runs,
# out_channels, run length). A patch starts at a corner, and its runs `runs` pixels after that.


@compiled
def add_to_filters(
    part: int, parts: int, entries: Entries, runs: ndarray, images: ndarray, filters: ndarray
) -> None:
    """`entries` has a row per (image, channel), and corners for columns."""
    start, corner, value = entries
    (_, pixels, depth), (groups, _, channels, length) = images.shape, filters.shape
    for image in range(len(images)):
        for channel in my_range(part, parts, channels):
            row = image * channels + channel
            terms = corner, value, start[row], start[row + 1]
            for r in range(len(runs) if start[row] < start[row + 1] else 0):
                to = ((image % groups * len(runs) + r) * channels + channel) * length
                origin = (image * pixels + runs[r]) * depth
                sum_rows((filters, to), (images, origin), depth, terms, True, length)


@compiled
def add_to_images(
    part: int,
    parts: int,
    entries: Entries,
    corners: ndarray,
    runs: ndarray,
    images: ndarray,
    filters: ndarray,
) -> None:
    """`entries` has a row per (image, position), and channels for columns."""
    start, channel, value = entries
    (_, pixels, depth), (groups, _, channels, length) = images.shape, filters.shape
    for image in my_range(part, parts, len(images)):
        images[image].fill(0)
        for r in range(len(runs)):
            origin = (image % groups * len(runs) + r) * channels * length
            for position in range(len(corners)):
                row = image * len(corners) + position
                if start[row] < start[row + 1]:
                    terms = channel, value, start[row], start[row + 1]
                    to = (image * pixels + corners[position] + runs[r]) * depth
                    sum_rows((images, to), (filters, origin), length, terms, True, length)


@kernel(
    "float32[:, ::1], boolean[:, ::1], int64[::1], int64[::1], float32[:, :, ::1], "
    "float32[:, :, :, ::1], float32[:, :, :, ::1], float32[::1], float32[:, :, ::1]"
)
def _gradients(
    team: Team,
    g: ndarray,
    mask: ndarray,
    corners: ndarray,
    runs: ndarray,
    images: ndarray,  # holds the input on the way in, and its gradient on the way out
    filters: ndarray,  # empty if the input needs no gradient
    grad_filters: ndarray,  # empty if the weight needs none
    grad_bias: ndarray,
    room: ndarray,
) -> int:
    start, column, value = by_channel = list_entries(team, g, mask, room[0])
    for row in range(len(g)):
        for j in range(start[row], start[row + 1]):
            grad_bias[row % len(grad_bias)] += value[j]
    if grad_filters.size:
        corner = room[1, 0].view(np.int32)
        for j in range(start[-1]):
            corner[j] = corners[column[j]]
        spread(team, add_to_filters, ((start, corner, value), runs, images, grad_filters))
    if filters.size:
        by_position = transposed(team, by_channel, filters.shape[2], len(corners), room[1])
        spread(team, add_to_images, (by_position, corners, runs, images, filters))
    return start[-1]


def conv_gradients(
    kept: Selection, x: Tensor, weight: Tensor, geometry: Geometry, needs: tuple[bool, ...]
) -> tuple[Tensor | None, ...]:
    """The gradients of input, weight and bias, each if `needs` asks for it."""

    def pair(sizes: tuple[int, ...], first: int = 1) -> tuple[int, ...]:
        return (first, *sizes)[-2:]

    def pixels(counts: tuple[int, ...], steps: tuple[int, ...]) -> ndarray:
        rows, columns = (
            np.arange(n, dtype=np.int64) * step for n, step in zip(counts, pair(steps), strict=True)
        )
        return (rows[:, None] * (width + 2 * left) + columns).ravel()

    check_shapes(
        gradient=(kept.values.shape, geometry.output_shape(x, weight)),
        mask=(kept.mask.shape, kept.values.shape),
        input=(x.shape, (len(x), weight.shape[1] * geometry.groups, *x.shape[2:])),
    )
    (height, width), (top, left) = pair(x.shape[2:]), pair(geometry.padding, 0)
    groups, depth, taps = geometry.groups, weight.shape[1], pair(weight.shape[2:])
    cuts = 1 if geometry.dilation[-1] == 1 else taps[1]  # dilation cuts a run into its taps
    corners = pixels(pair(kept.mask.shape[2:]), geometry.stride)
    runs = pixels((taps[0], cuts), geometry.dilation)

    by_tap = weight.reshape(groups, -1, depth, taps[0], cuts, taps[1] // cuts)
    filters = by_tap.permute(0, 3, 4, 1, 5, 2).contiguous()
    grad_filters, grad_bias = torch.zeros_like(filters), weight.new_zeros(len(weight))
    sums = [
        array(t).reshape(groups, len(runs), by_tap.shape[1], -1)[: groups * wanted]
        for t, wanted in zip((filters, grad_filters), needs[:2], strict=True)
    ] + [array(grad_bias)]
    grad_x = x.new_empty(x.shape) if needs[0] else None

    frame = (height + 2 * top, width + 2 * left, depth)
    chunk, fan_in = max(CHUNK_FLOATS // (groups * math.prod(frame)), 8), weight[0].numel()
    for first in range(0, len(x), chunk):
        part = slice(first, first + chunk)
        padded = x.new_zeros(len(x[part]) * groups, *frame)
        inside = padded[:, top : top + height, left : left + width].permute(0, 3, 1, 2)
        if needs[1]:
            inside.copy_(x[part].reshape(inside.shape))
        g, mask = (array(t[part]).reshape(-1, len(corners)) for t in (kept.values, kept.mask))
        most, images = int(kept.K[part].sum()), array(padded.flatten(1, 2))
        crew = team(most * fan_in // 8)
        count = _gradients(crew, g, mask, corners, runs, images, *sums, empty(2, 2, most))
        add_flops(2 * count * fan_in * sum(needs[:2]))
        if grad_x is not None:
            grad_x[part].view(inside.shape).copy_(inside)

    grad_weight = grad_filters.permute(0, 3, 5, 1, 2, 4).reshape(weight.shape) if needs[1] else None
    return grad_x, grad_weight, grad_bias if needs[2] else None
