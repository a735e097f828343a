"""Layouts: boolean (out_blocks, in_blocks) tensors that say which blocks exist.

Each builder keeps `density` of the blocks, rounded to a whole number and to at least one unless
the density is 0. The random ones follow `torch.manual_seed`.
"""

import torch
from torch import Tensor, nn

from sparsegrad_lab._internal import checks

__all__ = ["banded", "by_magnitude", "random", "small_world"]


def random(out_blocks: int, in_blocks: int, density: float) -> Tensor:
    """Returns a layout with blocks anywhere, and all rows equally full, give or take one."""
    order_in_row = _uniform(out_blocks, in_blocks).argsort(1)
    return _lowest(order_in_row + _uniform(out_blocks, 1), density)


def banded(out_blocks: int, in_blocks: int, density: float) -> Tensor:
    """Returns a layout of the blocks that are nearest to the diagonal."""
    return _nearest(_distances(out_blocks, in_blocks), density)


def small_world(out_blocks: int, in_blocks: int, density: float, *, rewire: float = 0.25) -> Tensor:
    """Returns a band joined into a ring, with a share `rewire` of it moved along the rows.

    As Watts and Strogatz showed, a few long jumps bring every block close to every other.
    """
    rewire = checks.fraction("rewire", rewire)
    distance, around = _distances(out_blocks, in_blocks), 2 * out_blocks * in_blocks
    ring = _nearest(distance.minimum(around - distance), density)
    stays = ring & (_uniform(out_blocks, in_blocks) >= rewire)
    # Each row is refilled: from outside the ring, and from inside only if there is no room.
    preference = torch.where(stays, -1, _uniform(out_blocks, in_blocks) + ring)
    return preference.argsort(1).argsort(1) < ring.sum(1, keepdim=True)


def by_magnitude(linear: nn.Linear, block_size: int, density: float) -> Tensor:
    """Returns a layout of the blocks of a trained layer that have the largest sum of squares."""
    blocks = blocks_of(linear, block_size).detach().cpu().double()
    return _lowest(-blocks.square().sum((2, 3)), density)


def blocks_of(linear: nn.Linear, block_size: int) -> Tensor:
    """Returns the layer's weight, seen as (out_blocks, in_blocks, b, b)."""
    checks.module("linear", linear, nn.Linear)
    rows = count_blocks("out_features", linear.out_features, block_size)
    columns = count_blocks("in_features", linear.in_features, block_size)
    return linear.weight.reshape(rows, block_size, columns, block_size).transpose(1, 2)


def count_blocks(name: str, size: int, block_size: int) -> int:
    """Returns size / block_size, and raises if that is not a positive whole number."""
    count, rest = divmod(size, checks.integer("block_size", block_size, 1))
    if rest or not count:
        raise ValueError(
            f"{name}={size} must be a multiple of block_size={block_size}, such as "
            f"{(count + 1) * block_size}; or choose a block size that divides it"
        )
    return count


def checked(layout: object) -> Tensor:
    """Returns a copy on the CPU of a layout that is given as a tensor, an array or lists."""
    wanted = "layout must be a 2-D boolean tensor of shape (out_blocks, in_blocks)"
    try:
        tensor = torch.as_tensor(layout, device="cpu")
    except (TypeError, ValueError, RuntimeError):
        raise TypeError(
            f"{wanted}, such as layouts.banded(8, 8, 0.25), got {layout!r:.80}"
        ) from None
    if tensor.dim() != 2 or not tensor.numel():
        raise ValueError(f"{wanted}, neither of them 0, got shape {tuple(tensor.shape)}")
    if tensor.dtype != torch.bool:
        raise ValueError(f"{wanted}, got dtype {tensor.dtype}; pass layout != 0")
    return tensor.to_dense().clone(memory_format=torch.contiguous_format)


def _shape(out_blocks: int, in_blocks: int) -> tuple[int, int]:
    return checks.integer("out_blocks", out_blocks, 1), checks.integer("in_blocks", in_blocks, 1)


def _uniform(out_blocks: int, in_blocks: int) -> Tensor:
    return torch.rand(_shape(out_blocks, in_blocks), dtype=torch.float64, device="cpu")


def _distances(out_blocks: int, in_blocks: int) -> Tensor:
    """Returns each block's distance from the diagonal, in units of 1 / (2 × rows × columns)."""
    rows, columns = (2 * torch.arange(n, device="cpu") + 1 for n in _shape(out_blocks, in_blocks))
    return (columns * out_blocks - rows[:, None] * in_blocks).abs()


def _nearest(distance: Tensor, density: float) -> Tensor:
    """Returns the nearest blocks. Steps of the golden ratio spread any ties over the rows."""
    rows = torch.arange(len(distance), dtype=torch.float64, device="cpu")
    return _lowest(distance + rows[:, None] * (5**0.5 - 1) / 2 % 1, density)


def _lowest(scores: Tensor, density: float) -> Tensor:
    """Returns a layout of the blocks with the lowest scores."""
    density = checks.fraction("density", density)
    count = max(round(density * scores.numel()), density > 0)
    rank = scores.flatten().argsort(stable=True).argsort()
    return rank.view(scores.shape) < count
