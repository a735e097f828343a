"""A linear layer cut into a grid of tiles, each its own parameter and its own checkpoint.

The idea is from pytorch/pytorch issue 11944. That attempt defined each tile's function inside
a loop, so every replay saw the loop's *last* weight. Here the weight is an argument of the
checkpoint, and arguments are saved with it.

Tiling one linear layer saves no activation memory, because the layer only ever kept its input.
`GridMLP` is the form that does.
"""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sparsegrad_lab import _checks
from sparsegrad_lab._layers import OwnProducts, check_features, copy_of, init_like_linear
from sparsegrad_lab.checkpointing.checkpoint import checkpoint

MOST_SEGMENTS, MOST_TILES = 10_000_000, 100_000


def segments(total: int, max_length: int) -> list[int]:
    """Lengths that add up to `total`, none above `max_length`: segments(5, 2) is [2, 2, 1]."""
    total = _checks.integer("total", total, 0)
    max_length = _checks.integer("max_length", max_length, 1)
    what = f"the segments of total={total} with max_length={max_length}"
    _checks.at_most(what, -(-total // max_length), MOST_SEGMENTS, "make them longer")
    return [min(max_length, total - start) for start in range(0, total, max_length)]


def linear_from(weight: nn.Parameter, bias: nn.Parameter | None) -> nn.Linear:
    """An nn.Linear around these parameters. Built on "meta", it draws no random numbers."""
    linear = nn.Linear(weight.shape[1], weight.shape[0], bias=bias is not None, device="meta")
    linear.weight = weight
    linear.register_parameter("bias", bias)
    return linear


class GridLinear(OwnProducts):
    """y = x Wᵀ + b for x of shape (*, in_features), with W in tiles.

    No tile is larger than (out_segment, in_segment); None leaves that side whole. The tile for
    input segment i and output segment o is `weight_parameters[i * len(out_lengths) + o]`, and
    `bias_parameters[o]` is that output segment's bias.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        in_segment: int | None = None,
        out_segment: int | None = None,
        bias: bool = True,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.in_features = _checks.integer("in_features", in_features, 1)
        self.out_features = _checks.integer("out_features", out_features, 1)
        self.in_segment = _segment("in_segment", in_segment, in_features)
        self.out_segment = _segment("out_segment", out_segment, out_features)
        tiles = -(-in_features // self.in_segment) * -(-out_features // self.out_segment)
        what = f"the tiles for in_segment={in_segment} and out_segment={out_segment}"
        _checks.at_most(what, tiles, MOST_TILES, "make the segments longer")
        self.in_lengths = segments(in_features, self.in_segment)
        self.out_lengths = segments(out_features, self.out_segment)

        def empty(*shape: int) -> nn.Parameter:
            return nn.Parameter(torch.empty(shape, device=device, dtype=dtype))

        self.weight_parameters = nn.ParameterList(
            empty(rows, columns) for columns in self.in_lengths for rows in self.out_lengths
        )
        self.bias_parameters = nn.ParameterList(map(empty, self.out_lengths if bias else ()))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        # An output sums over all its tiles, so the scale comes from the whole layer's fan-in.
        init_like_linear(self.in_features, *self.parameters())

    def _tile_row(self, o: int) -> Iterator[Tensor]:
        """The tiles that feed output segment o, by input segment."""
        stride = len(self.out_lengths)
        return (self.weight_parameters[i * stride + o] for i in range(len(self.in_lengths)))

    def forward(self, input: Tensor) -> Tensor:
        check_features(input, "in_features", self.in_features)
        slices = input.split(self.in_lengths, dim=-1)
        outputs = []
        for o in range(len(self.out_lengths)):
            bias = self.bias_parameters[o] if self.bias_parameters else None
            total = None
            for x, tile in zip(slices, self._tile_row(o), strict=True):
                product = checkpoint(F.linear, x, tile, bias)
                total = product if total is None else total + product
                bias = None  # added once, with the first tile
            outputs.append(total)
        return torch.cat(outputs, dim=-1)  # type: ignore[arg-type]

    @staticmethod
    def from_linear(
        linear: nn.Linear, in_segment: int | None = None, out_segment: int | None = None
    ) -> "GridLinear":
        """A grid holding a copy of the layer's weights."""
        _checks.module("linear", linear, nn.Linear)
        weight, bias = linear.weight, linear.bias
        sizes = (linear.in_features, linear.out_features, in_segment, out_segment)
        grid = GridLinear(*sizes, bias=bias is not None, device="meta")
        grid.weight_parameters = nn.ParameterList(
            copy_of(tile, weight.requires_grad)
            for columns in weight.split(grid.in_lengths, dim=1)
            for tile in columns.split(grid.out_lengths)
        )
        if bias is not None:
            grid.bias_parameters = nn.ParameterList(
                copy_of(piece, bias.requires_grad) for piece in bias.split(grid.out_lengths)
            )
        return grid.train(linear.training)

    def to_linear(self) -> nn.Linear:
        """A plain layer holding a copy of the tiles."""

        def joined(pieces: list[Tensor], sources: nn.ParameterList) -> nn.Parameter:
            return nn.Parameter(torch.cat(pieces).detach(), any(p.requires_grad for p in sources))

        rows = [torch.cat([*self._tile_row(o)], dim=1) for o in range(len(self.out_lengths))]
        biases = self.bias_parameters
        bias = joined([*biases], biases) if biases else None
        return linear_from(joined(rows, self.weight_parameters), bias).train(self.training)

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"in_segment={self.in_segment}, out_segment={self.out_segment}, "
            f"bias={bool(self.bias_parameters)}"
        )


def _segment(name: str, length: int | None, whole: int) -> int:
    return whole if length is None else _checks.integer(name, length, 1)
