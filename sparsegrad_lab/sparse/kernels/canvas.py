"""Where a convolution's images and filters lie while its kernel works on them.

A *slab* of input channels is laid out pixel by pixel on a canvas, a register's worth of channels
to a *plane*. Images lie under one another there, and share their padding. A 1-D signal is an image
of one row, and a filter is moved like a small image.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy import ndarray

from sparsegrad_lab._internal.kernels import check_shapes
from sparsegrad_lab._internal.kernels.planes import from_canvas, take, to_canvas
from sparsegrad_lab._internal.kernels.runtime import compiled
from sparsegrad_lab._internal.kernels.simd import LANES, prefetch
from sparsegrad_lab.sparse.geometry import Geometry

TILE_FLOATS = 2**14  # a smaller tile has too few entries for each filter
PATCH = 9  # registers; AVX2 has sixteen
Shape = tuple[int, ...]


class Plan(NamedTuple):
    groups: int
    width: int  # input channels in a slab
    shares: int  # threads on one slab, each with its own images and its own weight gradient
    chunk: int  # images on the canvas
    frame: int  # pixels from one image to the next
    pixels: int  # in a plane
    shift: int  # log2 of the pixels in a tile


class Places(NamedTuple):
    """All but the corners count floats. The last two are as `move` needs them."""

    corners: ndarray  # for each position of the output, the pixel where its patch starts
    taps: ndarray  # from a corner to each register of its patch
    of_image: ndarray
    of_filter: ndarray


@lru_cache(maxsize=256)
def lay_out(
    x: Shape, weight: Shape, g: Shape, geometry: Geometry, threads: int
) -> tuple[tuple[int, ...], tuple[ndarray, ...], int]:
    """A `Plan` and `Places`, as plain tuples, and the floats that the threads need."""
    (samples, _, *image), (channels, depth, *filter_), groups = x, weight, geometry.groups
    check_shapes(
        gradient=(g, geometry.output_shape(x, weight)),
        input=(x, (samples, depth * groups, *image)),
        weight=(weight, (channels // groups * groups, depth, *filter_)),
    )
    (height, width), (top, left) = (1, *image)[-2:], (0, *geometry.padding)[-2:]
    pitch = width + left

    def grid(counts: Shape, steps: Shape) -> ndarray:
        (rows, columns), (down, across) = (1, *counts)[-2:], (1, *steps)[-2:]
        row, column = np.divmod(np.arange(rows * columns, dtype=np.int64), columns)
        return row * down * pitch + column * across

    def for_move(pixels: ndarray) -> ndarray:
        return LANES * np.pad(pixels, (0, max(LANES - len(pixels), 0)), "edge")

    patch = grid(tuple(filter_), geometry.dilation)
    planes = max(min(PATCH // len(patch), -(-depth // LANES)), 1)  # a small filter takes more
    frame, tile = (height + top) * pitch, TILE_FLOATS // (planes * LANES)
    chunks = -(-samples // max(tile // frame, 1))
    chunk, slabs = -(-samples // chunks), groups * -(-depth // (planes * LANES))
    shares = min(-(-threads // slabs), -(-samples // chunk))
    pixels = chunk * frame + top * pitch + left

    plan = Plan(groups, planes * LANES, shares, chunk, frame, pixels, tile.bit_length() - 1)
    places = Places(
        grid(g[2:], geometry.stride),
        LANES * np.concatenate([plane * pixels + patch for plane in range(planes)]),
        for_move(grid((height, width), (1, 1)) + top * pitch + left),
        for_move(np.arange(len(patch), dtype=np.int64)),
    )
    floats = threads * plan.width * (channels // groups * len(patch) + pixels)
    return (*plan,), (*places,), floats + (shares - 1) * channels * depth * len(patch)


@compiled
def move(
    maps: ndarray,
    slab: tuple[int, int, int, int],
    canvas: ndarray,
    places: ndarray,
    steps: tuple[int, int],
    inwards: bool,
) -> None:
    """Copies maps[first:last, low:high] to the canvas, or back.

    `places` are those of one map's pixels, with the last repeated if they are fewer than LANES.
    `steps` lead to the next image on the canvas, and to the next plane.
    """
    (first, last, low, high), (_, depth, count) = slab, maps.shape
    ahead = -(-64 // count) * depth * count  # the hardware cannot foresee a jump this long
    for image in range(first, last):
        for channel in range(low, high, LANES):
            origin = (image - first) * steps[0] + (channel - low) // LANES * steps[1]
            at = (image * depth + channel) * count
            shape = min(high - channel, LANES), min(count, LANES), count
            for block in range(0, count, LANES):
                for i in range(0, min(count - block, LANES) * shape[0], 16):
                    prefetch(maps, at + ahead + block * shape[0] + i)
                left = max(min(block, count - LANES), 0)  # the last block may overlap
                if inwards:
                    to_canvas(canvas, origin, take(places, left, LANES), maps, at + left, shape)
                else:
                    from_canvas(canvas, origin, take(places, left, LANES), maps, at + left, shape)
