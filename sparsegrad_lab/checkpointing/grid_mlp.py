"""Linear, activation, linear, computed one slice of the hidden units at a time.

An elementwise activation lets the hidden units be split:

    down(act(up(x))) = bias + sum over slices s of act(x up[s]ᵀ + up_bias[s]) down[:, s]ᵀ

Each term is a checkpoint, so only one slice of the hidden layer exists at any moment, in forward
and in backward. One checkpoint around the whole block cannot do that: its replay brings the
whole hidden layer back at once. The price is a second pass through the first product.
"""

import copy
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sparsegrad_lab import _checks
from sparsegrad_lab._layers import OwnProducts, check_features, copy_of, init_like_linear
from sparsegrad_lab.checkpointing.checkpoint import checkpoint
from sparsegrad_lab.checkpointing.grid import linear_from


class GridMLP(OwnProducts):
    """(*, features) to (*, features) through `hidden` units, `segment` of them at a time.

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
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.features = _checks.integer("features", features, 1)
        self.hidden = _checks.integer("hidden", hidden, 1)
        self.segment = _checks.integer("segment", segment, 1)
        self.activation = nn.GELU() if activation is None else _elementwise(activation)

        def empty(*shape: int) -> nn.Parameter:
            return nn.Parameter(torch.empty(shape, device=device, dtype=dtype))

        self.up_weight, self.up_bias = empty(hidden, features), empty(hidden)
        self.down_weight, self.down_bias = empty(features, hidden), empty(features)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        for weight, bias in self._linears():
            init_like_linear(weight.shape[1], *(p for p in (weight, bias) if p is not None))

    def _linears(self) -> list[tuple[Tensor, Tensor | None]]:
        return [(self.up_weight, self.up_bias), (self.down_weight, self.down_bias)]

    def forward(self, input: Tensor) -> Tensor:
        check_features(input, "features", self.features)
        ups = self.up_weight.split(self.segment)
        downs = self.down_weight.split(self.segment, dim=1)
        up_bias = self.up_bias  # once, since reading a parametrized one computes it
        biases = [None] * len(ups) if up_bias is None else up_bias.split(self.segment)
        total: Any = self.down_bias
        for up, bias, down in zip(ups, biases, downs, strict=True):
            term = checkpoint(_slice, self.activation, input, up, bias, down)
            total = term if total is None else total.to(term.dtype) + term
        return total

    @staticmethod
    def from_sequential(mlp: nn.Sequential, segment: int) -> "GridMLP":
        """A tiled copy of Sequential(Linear(f, h), activation, Linear(h, f))."""
        _checks.module("mlp", mlp, nn.Sequential)
        up, activation, down = mlp if len(mlp) == 3 else (None, None, None)
        if not (
            isinstance(up, nn.Linear)
            and isinstance(down, nn.Linear)
            and up.weight.shape == down.weight.shape[::-1]
        ):
            raise ValueError(f"mlp must be Linear(f, h), an activation, Linear(h, f), got {mlp}")
        activation = copy.deepcopy(activation)
        grid = GridMLP(
            up.in_features, up.out_features, segment, activation=activation, device="meta"
        )
        grid.up_weight, grid.up_bias = _copies(up.weight, up.bias)
        grid.down_weight, grid.down_bias = _copies(down.weight, down.bias)
        return grid.train(mlp.training)

    def to_sequential(self) -> nn.Sequential:
        """The plain block, holding a copy of the weights."""
        up, down = (linear_from(*_copies(*pair)) for pair in self._linears())
        return nn.Sequential(up, copy.deepcopy(self.activation), down).train(self.training)

    def extra_repr(self) -> str:
        return f"features={self.features}, hidden={self.hidden}, segment={self.segment}"


def _slice(
    activation: Callable[[Tensor], Tensor], x: Tensor, up: Tensor, bias: Tensor | None, down: Tensor
) -> Tensor:
    return F.linear(activation(F.linear(x, up, bias)), down)


def _copies(*parameters: Tensor | None) -> list[Any]:
    return [None if p is None else copy_of(p, p.requires_grad) for p in parameters]


def _elementwise(activation: nn.Module) -> nn.Module:
    """Softmax, GLU or a norm would give a wrong answer on slices, so try it on some first."""
    _checks.module("activation", activation)
    trial = copy.deepcopy(activation).to("cpu", torch.float32).eval()
    x = torch.linspace(-2, 3, 12).view(2, 6)
    try:
        pieces = [trial(piece.clone()) for piece in x.split([2, 4], dim=1)]
        whole = trial(x)
        same = whole.shape == x.shape and whole.allclose(torch.cat(pieces, dim=1), atol=1e-5)
    except (RuntimeError, ValueError):
        same = False
    if not same:
        raise ValueError(f"activation must be elementwise, like nn.GELU(), got {activation}")
    return activation
