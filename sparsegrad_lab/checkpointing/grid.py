"""Layers that are cut into tiles, with a checkpoint around each tile.

`GridLinear` is the idea of pytorch/pytorch issue 11944. The code there defined each tile's
function inside a loop, so every replay saw the loop's *last* weight. Here the weight is an
argument of the checkpoint, and arguments are saved with it.

Tiling one linear layer saves no activation memory, because the layer only ever kept its input.
`GridMLP` does save some. Its elementwise activation lets the hidden units be split:

    down(act(up(x))) = bias + sum over slices s of act(x up[s]ᵀ + up_bias[s]) down[:, s]ᵀ

Each term is a checkpoint, so only one slice of the hidden layer exists at any moment, in forward
and in backward. One checkpoint around the whole block cannot do that: its replay brings the
whole hidden layer back at once. The price is a second pass through the first product.
"""

import copy
from functools import partial
from itertools import zip_longest
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.types import Device

from sparsegrad_lab._internal import checks
from sparsegrad_lab._internal.layers import OwnProducts, check_features, copy_of, init_like_linear
from sparsegrad_lab.checkpointing.replay.checkpoint import checkpoint

MOST_SEGMENTS, MOST_TILES = 10_000_000, 100_000


def segments(total: int, max_length: int) -> list[int]:
    """Returns lengths that add up to `total`, none above `max_length`: (5, 2) gives [2, 2, 1]."""
    total = checks.integer("total", total, 0)
    max_length = checks.integer("max_length", max_length, 1)
    what = f"the segments of total={total} with max_length={max_length}"
    checks.at_most(what, -(-total // max_length), MOST_SEGMENTS, "make them longer")
    return [min(max_length, total - start) for start in range(0, total, max_length)]


class GridLinear(OwnProducts):
    """Computes x Wᵀ + b for x of shape (*, in_features), with W cut into a grid of parameters.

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
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.in_features = checks.integer("in_features", in_features, 1)
        self.out_features = checks.integer("out_features", out_features, 1)
        self.in_segment = _segment("in_segment", in_segment, in_features)
        self.out_segment = _segment("out_segment", out_segment, out_features)
        tiles = -(-in_features // self.in_segment) * -(-out_features // self.out_segment)
        what = f"the tiles for in_segment={in_segment} and out_segment={out_segment}"
        checks.at_most(what, tiles, MOST_TILES, "make the segments longer")
        self.in_lengths = segments(in_features, self.in_segment)
        self.out_lengths = segments(out_features, self.out_segment)
        empty = partial(torch.empty, device=device, dtype=dtype)
        self.weight_parameters = nn.ParameterList(
            empty(rows, columns) for columns in self.in_lengths for rows in self.out_lengths
        )
        self.bias_parameters = nn.ParameterList(map(empty, self.out_lengths if bias else ()))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        # An output sums over all its tiles, so the scale comes from the whole layer's fan-in.
        init_like_linear(self.in_features, *self.parameters())

    def _tile_rows(self) -> list[list[Tensor]]:
        """Returns the tiles of each output segment, in the order of the input segments."""
        tiles, count = [*self.weight_parameters], len(self.out_lengths)
        return [tiles[o::count] for o in range(count)]

    def forward(self, input: Tensor) -> Tensor:
        check_features(input, "in_features", self.in_features)
        slices, outputs = input.split(self.in_lengths, dim=-1), []
        for tiles, bias in zip_longest(self._tile_rows(), self.bias_parameters):
            total = checkpoint(F.linear, slices[0], tiles[0], bias)
            for x, tile in zip(slices[1:], tiles[1:], strict=True):
                total = total + checkpoint(F.linear, x, tile)
            outputs.append(total)
        return torch.cat(outputs, dim=-1)

    @staticmethod
    def from_linear(
        linear: nn.Linear, in_segment: int | None = None, out_segment: int | None = None
    ) -> "GridLinear":
        """Returns a grid that holds a copy of the layer's weights."""
        checks.module("linear", linear, nn.Linear)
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
        """Returns a plain layer that holds a copy of the tiles."""

        def joined(pieces: list[Tensor], sources: nn.ParameterList) -> nn.Parameter:
            return nn.Parameter(torch.cat(pieces).detach(), any(p.requires_grad for p in sources))

        rows = [torch.cat(tiles, dim=1) for tiles in self._tile_rows()]
        biases = self.bias_parameters
        bias = joined([*biases], biases) if biases else None
        return _linear(joined(rows, self.weight_parameters), bias).train(self.training)

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"in_segment={self.in_segment}, out_segment={self.out_segment}, "
            f"bias={bool(self.bias_parameters)}"
        )


def _segment(name: str, length: int | None, whole: int) -> int:
    return whole if length is None else checks.integer(name, length, 1)


class GridMLP(OwnProducts):
    """Maps (*, features) to (*, features) through `hidden` units, `segment` of them at a time.

    `activation` is an elementwise module, GELU by default. The parameters are whole matrices,
    so a state dict loads whatever the segment.
    """

    up_bias: nn.Parameter | None
    down_bias: nn.Parameter | None

    def __init__(
        self,
        features: int,
        hidden: int,
        segment: int,
        *,
        activation: nn.Module | None = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.features = checks.integer("features", features, 1)
        self.hidden = checks.integer("hidden", hidden, 1)
        self.segment = checks.integer("segment", segment, 1)
        self.activation = nn.GELU() if activation is None else _elementwise(activation)

        def empty(*shape: int) -> nn.Parameter:
            return nn.Parameter(torch.empty(shape, device=device, dtype=dtype))

        self.up_weight, self.up_bias = empty(hidden, features), empty(hidden)
        self.down_weight, self.down_bias = empty(features, hidden), empty(features)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        for weight, bias in (self.up_weight, self.up_bias), (self.down_weight, self.down_bias):
            init_like_linear(weight.shape[1], *(p for p in (weight, bias) if p is not None))

    def forward(self, input: Tensor) -> Tensor:
        check_features(input, "features", self.features)
        ups = self.up_weight.split(self.segment)
        downs = self.down_weight.split(self.segment, dim=1)
        up_bias = self.up_bias  # It is read once, since reading a parametrized one computes it.
        biases = () if up_bias is None else up_bias.split(self.segment)
        total: Tensor | None = self.down_bias
        for up, bias, down in zip_longest(ups, biases, downs):
            term = checkpoint(_term, self.activation, input, up, bias, down)
            total = term if total is None else total.to(term.dtype) + term
        return cast(Tensor, total)

    @staticmethod
    def from_sequential(mlp: nn.Sequential, segment: int) -> "GridMLP":
        """Returns a tiled copy of Sequential(Linear(f, h), activation, Linear(h, f))."""
        checks.module("mlp", mlp, nn.Sequential)
        up, activation, down = mlp if len(mlp) == 3 else (None, None, None)
        if not (
            isinstance(up, nn.Linear)
            and isinstance(down, nn.Linear)
            and up.weight.shape == down.weight.shape[::-1]
        ):
            raise ValueError(f"mlp must be Linear(f, h), an activation, Linear(h, f), got {mlp}")
        sizes = up.in_features, up.out_features, segment
        grid = GridMLP(*sizes, activation=copy.deepcopy(activation), device="meta")
        grid.up_weight, grid.up_bias = _copies(up.weight, up.bias)
        grid.down_weight, grid.down_bias = _copies(down.weight, down.bias)
        return grid.train(mlp.training)

    def to_sequential(self) -> nn.Sequential:
        """Returns the plain block, which holds a copy of the weights."""
        up = _linear(*_copies(self.up_weight, self.up_bias))
        down = _linear(*_copies(self.down_weight, self.down_bias))
        return nn.Sequential(up, copy.deepcopy(self.activation), down).train(self.training)

    def extra_repr(self) -> str:
        return f"features={self.features}, hidden={self.hidden}, segment={self.segment}"


def _term(act: nn.Module, x: Tensor, up: Tensor, bias: Tensor | None, down: Tensor) -> Tensor:
    """Returns what one slice of the hidden units adds to the output."""
    return F.linear(act(F.linear(x, up, bias)), down)


def _copies(weight: Tensor, bias: Tensor | None) -> tuple[nn.Parameter, nn.Parameter | None]:
    """Returns new parameters with the same values, which are frozen if these are."""
    new_bias = None if bias is None else copy_of(bias, bias.requires_grad)
    return copy_of(weight, weight.requires_grad), new_bias


def _linear(weight: nn.Parameter, bias: nn.Parameter | None) -> nn.Linear:
    """Returns a layer with these parameters. It is built on "meta", to draw no random numbers."""
    linear = nn.Linear(weight.shape[1], weight.shape[0], device="meta")
    linear.weight = weight
    linear.register_parameter("bias", bias)
    return linear


def _elementwise(activation: nn.Module) -> nn.Module:
    """Returns the activation, after a test on slices. Softmax, GLU or a norm would fail it."""
    checks.module("activation", activation)
    on_cpu = copy.deepcopy(activation).to("cpu", torch.float32).eval()
    x = torch.linspace(-2, 3, 12).view(2, 6)
    try:
        pieces = [on_cpu(piece.clone()) for piece in x.split([2, 4], dim=1)]
        whole = on_cpu(x)
        same = whole.shape == x.shape and whole.allclose(torch.cat(pieces, dim=1), atol=1e-5)
    except (RuntimeError, ValueError):
        same = False
    if not same:
        raise ValueError(f"activation must be elementwise, like nn.GELU(), got {activation}")
    return activation
